"""`aj` on two clock columns: one pass over both batches, with the last right row of each key as its state.

Rows with equal times are released together, so a known row is always earlier than every new left row. It is
read where it lies for as long as the right table stays in one block, and only then copied into the store.
"""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    ALL_VALID,
    FLAG,
    INT,
    INTS,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    grown,
    kernel,
    positions,
    writes,
)
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.rows.batch import Batch, Block
from replay.engine.rows.column import Column, take
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.keys import KeyReader
from replay.engine.state.store import NOTHING, ColumnStore, RowStore

NO_TOLERANCE = -1
SIDE = (INTS, INT, POSITIONS)
"""A batch's times, their scale and its key codes."""


@kernel((*SIDE, *SIDE, INT, FLAG, INT, writes(np.int32), writes(np.int64), writes(np.int32), INT, writes(np.int32)))
def _match(
    left_times: Array,
    left_scale: int,
    left_codes: Array,
    right_times: Array,
    right_scale: int,
    right_codes: Array,
    first_row: int,
    strict: bool,
    tolerance: int,
    latest: Array,
    latest_time: Array,
    unstored: Array,
    listed: int,
    picks: Array,
) -> tuple[int, int]:
    """Pick a right row for each left row, and add to `unstored` the keys whose last row is now in this block.

    Returns how many keys `unstored` lists, and how many left rows have no match.
    """
    right, rights, unmatched = np.uint64(0), np.uint64(len(right_times)), 0
    for left in range(len(picks) + 1):
        reach = left_times[left] * left_scale - strict if left < len(picks) else HIGHEST
        while right < rights and right_times[right] * right_scale <= reach:
            code = unstored[np.uint32(listed)] = np.uint32(right_codes[right])
            listed += latest[code] < 0
            latest[code] = first_row + np.int64(right)
            if tolerance != NO_TOLERANCE:
                latest_time[code] = right_times[right] * right_scale
            right += np.uint64(1)
        if left < len(picks):
            code = np.uint32(left_codes[left])
            is_near = tolerance == NO_TOLERANCE or np.uint64(reach + strict - latest_time[code]) <= np.uint64(tolerance)
            picks[left] = latest[code] if is_near else NOTHING
    for left in range(len(picks)):
        unmatched += picks[left] == NOTHING
    return listed, unmatched


def times_and_codes(rows: Batch | None, time: str, keys: KeyReader) -> tuple[Array, Array]:
    return (NO_INTS, NO_POSITIONS) if rows is None else (rows.times(time), rows.codes(keys))


def _final_rows(change: Change | None, node: Node) -> Batch | None:
    """The rows that became final, of a table whose frontier is the clock, in time order."""
    if change is None or node.kind is Kind.APPENDS:
        return None if change is None else change.rows
    rows = positions(change.final)
    return change.rows.take(rows[np.argsort(change.ids[rows])], node.schema) if len(rows) else None


class ClockAj(Node):
    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        assert spec.match is not None
        self.declare(
            schema=left.schema | spec.added,
            kind=left.kind,
            order=left.order,
            time_column=left.time_column,
            clocks=left.clocks,
            bar_ends=spec.bar_ends,
            timed_by=[left],
            backlog=None,
            is_history=left.is_history,
            lineage=spec.lineage,
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="tuned: one pass per cycle, one row per key",
        )
        self._spec, self._as_of = spec, spec.match
        self._tolerance = NO_TOLERANCE if spec.match.tolerance is None else spec.match.tolerance
        self._store = RowStore(spec.added)
        self._columns: list[tuple[str, ColumnStore, Column | None]] = [
            (name, store, None) for name, store in self._store.columns.items()
        ]
        """For each new column, the two places that a pick can name: the store, and the right table's column."""
        self._block: Block | None = None
        self._latest, self._latest_time = NO_POSITIONS, NO_INTS
        """By key, the pick of its last right row; and that row's time, if there is a tolerance."""
        self._unstored, self._listed = NO_POSITIONS, 0
        """The keys whose pick names a row of the block, and how many they are."""
        spec.left_keys.space.users.append(None if spec.match.tolerance is None else self)

    def compute(self, tick: Tick) -> Change | None:
        spec, as_of = self._spec, self._as_of
        space = spec.left_keys.space
        space.begin_cycle(tick.clock)
        left_input, right_input = self.inputs
        change, right = left_input.change, _final_rows(right_input.change, right_input)
        left_times, left_codes = times_and_codes(None if change is None else change.rows, as_of.left, spec.left_keys)
        right_times, right_codes = times_and_codes(right, as_of.right, spec.right_keys)
        first_row = 0
        if right is not None:
            is_same_block = self._block is not None and right.block is self._block and not right.added
            first_row = right.start if is_same_block else self._move_on_to(right)
        if space.size >= len(self._latest):
            self._reserve(space.size + 1)

        picks = allocate(len(left_times), np.int32)
        self._listed, unmatched = _match(
            left_times, as_of.left_scale, left_codes, right_times, as_of.right_scale, right_codes, first_row,
            as_of.strict, self._tolerance, self._latest, self._latest_time, self._unstored, self._listed, picks,
        )  # fmt: skip
        if change is None:
            return None
        found, added = picks != NOTHING if unmatched else ALL_VALID, {}
        for name, store, column in self._columns:
            added[name] = store.pick(picks, column, found)
        return change.with_rows(change.rows.beside(added))

    def keys_in_use(self) -> Array:
        """Later left rows are later than every known right row, so a key that is too old for the newest is done."""
        keys = positions(self._latest != NOTHING)
        if not len(keys):
            return keys
        times = self._latest_time[keys]
        return keys[(times.max() - times).view(np.uint64) <= self._tolerance]  # type: ignore[no-any-return]

    def _reserve(self, size: int) -> None:
        self._latest, self._latest_time = grown(self._latest, size, NOTHING), grown(self._latest_time, size)
        self._unstored = grown(self._unstored, size)
        self._store.reserve(len(self._latest))

    def _move_on_to(self, right: Batch) -> int:
        """Store the rows still needed from the last right block, and return where `right` starts in the next."""
        codes = self._unstored[: self._listed]
        rows = take(self._latest, codes)
        for _, store, column in self._columns:
            if column is not None:
                store.put(codes, column, rows)
        self._latest[codes], self._listed = ~codes, 0
        self._block = None if right.added else right.block
        whole = right if self._block is None else self._block
        self._columns = [(name, store, whole.column(self._spec.joins[name])) for name, store, _ in self._columns]
        return 0 if self._block is None else right.start
