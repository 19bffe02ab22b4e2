"""The right side of an `aj` on the clock: one pass over both batches, with the last right row of each key as state.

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
    grown,
    kernel,
    new_positions,
    positions,
    writes,
)
from replay.engine.node import Node
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.parallel import map_in_parallel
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


class LatestRows:
    def __init__(self, right: Node, spec: JoinSpec) -> None:
        assert spec.match is not None
        self._right = right.producer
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
        self._unmatched = self.first_new = 0
        """`first_new` is the lowest pick that names a row of this cycle."""

    def match(self, left_times: Array, left_codes: Array) -> Array:
        """Take in the right table's change, and pick a row for each left row. Left times must rise."""
        spec, as_of = self._spec, self._as_of
        space, right = spec.left_keys.space, _final_rows(self._right.change, self._right)
        right_times, right_codes = times_and_codes(right, as_of.right, spec.right_keys)
        first_row = 0
        if right is not None:
            is_same_block = self._block is not None and right.block is self._block and not right.added
            first_row = right.start if is_same_block else self._move_on_to(right)
        if space.size >= len(self._latest):
            self._reserve(space.size + 1)

        picks = new_positions(len(left_times))
        self._listed, self._unmatched = _match(
            left_times, as_of.left_scale, left_codes, right_times, as_of.right_scale, right_codes, first_row,
            as_of.strict, self._tolerance, self._latest, self._latest_time, self._unstored, self._listed, picks,
        )  # fmt: skip
        self.first_new = HIGHEST if right is None else first_row
        return picks

    def columns(self, picks: Array) -> dict[str, Column]:
        """The joined values for some of the picks of this cycle."""
        found = picks != NOTHING if self._unmatched else ALL_VALID
        return dict(
            map_in_parallel(lambda each: (each[0], each[1].pick(picks, each[2], found)), self._columns, len(picks))
        )

    def state_bytes(self) -> int:
        arrays = self._latest, self._latest_time, self._unstored
        return self._store.state_bytes() + self._spec.state_bytes() + sum(each.nbytes for each in arrays)

    def keys_in_use(self) -> Array:
        """Later left rows are later than every known right row, so a key that is too old for the newest is done."""
        keys = positions(self._latest != NOTHING)
        if not len(keys):
            return keys
        times = self._latest_time[keys]
        return keys[(times.max() - times).view(np.uint64) <= self._tolerance]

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
