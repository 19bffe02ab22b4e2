"""`aj` on two clock columns: one pass over both batches, with the last right row of each key as its state.

Rows with equal times are released together, so a stored row is always earlier than every new left row.
"""

import numpy as np

from replay.engine.batch import Batch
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
from replay.engine.node import Node, RowKeeping, Tick
from replay.engine.operators.join_spec import JoinSpec
from replay.engine.store import NOTHING, RowStore

NO_TOLERANCE = -1
SIDE = (INTS, INT, POSITIONS)
"""A batch's times, their scale and its key codes."""


@kernel((*SIDE, *SIDE, FLAG, INT, writes(np.int32), writes(np.int64), *[writes(np.int32)] * 3))
def _match(
    left_times: Array,
    left_scale: int,
    left_codes: Array,
    right_times: Array,
    right_scale: int,
    right_codes: Array,
    strict: bool,
    tolerance: int,
    latest: Array,
    latest_time: Array,
    picks: Array,
    new_codes: Array,
    new_rows: Array,
) -> tuple[int, int]:
    """Pick a right row for each left row, and list each key's last right row. Returns (listed, unmatched)."""
    right, rights = np.uint64(0), np.uint64(len(right_times))
    for left in range(len(left_times)):
        reach = left_times[left] * left_scale - strict
        while right < rights and right_times[right] * right_scale <= reach:
            latest[np.uint32(right_codes[right])] = right
            right += np.uint64(1)
        picks[left] = latest[np.uint32(left_codes[left])]
    for row in range(right, rights):
        latest[np.uint32(right_codes[row])] = row

    if tolerance != NO_TOLERANCE:
        for left in range(len(picks)):
            pick = picks[left]
            time = right_times[pick] * right_scale if pick >= 0 else latest_time[~pick]
            if np.uint64(left_times[left] * left_scale - time) > np.uint64(tolerance):
                picks[left] = NOTHING
    unmatched = 0
    for left in range(len(picks)):
        unmatched += picks[left] == NOTHING

    listed = 0
    for row in range(len(right_codes)):
        new_rows[np.uint32(listed)] = row
        listed += latest[np.uint32(right_codes[row])] == row
    for position in range(listed):
        code = new_codes[position] = right_codes[new_rows[position]]
        latest[code], latest_time[code] = ~code, right_times[new_rows[position]] * right_scale
    return listed, unmatched


def final_rows(change: Change | None, node: Node) -> Batch | None:
    """The rows of a punctual table that became final, in time order."""
    if change is None or node.kind is Kind.APPENDS:
        return None if change is None else change.rows
    rows = positions(change.final)
    return change.rows.take(rows[np.argsort(change.ids[rows])], node.schema) if len(rows) else None


class ClockAj(RowKeeping):
    path = "tuned: one pass per cycle, one row per key"

    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        assert spec.match is not None
        self.schema |= spec.added
        self._spec, self._as_of = spec, spec.match
        self._tolerance = NO_TOLERANCE if spec.match.tolerance is None else spec.match.tolerance
        self._store = RowStore(spec.added)
        self._columns = [(name, source, self._store.columns[name]) for name, source in spec.joins.items()]
        self._latest, self._latest_time = NO_POSITIONS, NO_INTS
        self._reserve(spec.left_keys.space.size)

    def _reserve(self, size: int) -> None:
        self._latest, self._latest_time = grown(self._latest, size, NOTHING), grown(self._latest_time, size)
        self._new_codes, self._new_rows = np.empty((2, len(self._latest)), np.int32)
        self._store.reserve(size)

    def step(self, tick: Tick) -> Change | None:
        spec, as_of = self._spec, self._as_of
        left_input, right_input = self.inputs
        change, right = left_input.change, final_rows(right_input.change, right_input)
        left_times = right_times = NO_INTS
        left_codes = right_codes = NO_POSITIONS
        if change is not None:
            left_times, left_codes = change.rows.times(as_of.left), change.rows.codes(spec.left_keys)
        if right is not None:
            right_times, right_codes = right.times(as_of.right), right.codes(spec.right_keys)
        if spec.left_keys.space.size > len(self._latest):
            self._reserve(spec.left_keys.space.size)

        picks = allocate(len(left_times), np.int32)
        listed, unmatched = _match(
            left_times, as_of.left_scale, left_codes, right_times, as_of.right_scale, right_codes,
            as_of.strict, self._tolerance, self._latest, self._latest_time, picks, self._new_codes, self._new_rows,
        )  # fmt: skip
        found = picks != NOTHING if unmatched else ALL_VALID
        codes, rows = self._new_codes[:listed], self._new_rows[:listed]
        added = {}
        for name, source, store in self._columns:
            fresh = None if right is None else right.column(source)
            if change is not None:
                added[name] = store.pick(picks, fresh, found)
            if fresh is not None:
                store.put(codes, fresh, rows)
        return None if change is None else change.with_rows(change.rows.beside(added))
