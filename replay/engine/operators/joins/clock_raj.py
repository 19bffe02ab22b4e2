"""`raj` on two clock columns. Its state is the left rows that still wait for a match."""

import numpy as np

from replay.engine.change import Change, Kind, RowsById, concat_changes
from replay.engine.jit import FLAG, NO_POSITIONS, Array, allocate, grown, kernel, positions, writes
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import SIDE, times_and_codes
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.sorted_index import SortedIndex
from replay.engine.state.store import NOTHING, RowStore
from replay.times.ticks import nanos_per_tick


@kernel((*SIDE, *SIDE, FLAG, *[writes(np.int32)] * 4))
def _match(
    left_times: Array,
    left_scale: int,
    left_codes: Array,
    right_times: Array,
    right_scale: int,
    right_codes: Array,
    strict: bool,
    earliest: Array,
    picks: Array,
    codes: Array,
    first_rows: Array,
) -> int:
    """Pick a right row for each left row, from the back, and list each key's first right row."""
    right, listed = len(right_times) - 1, 0
    for left in range(len(left_times) - 1, -2, -1):
        reach = left_times[left] * left_scale + strict if left >= 0 else LOWEST
        while right >= 0 and right_times[np.uint64(right)] * right_scale >= reach:
            code = codes[np.uint32(listed)] = np.uint32(right_codes[np.uint64(right)])
            listed += earliest[code] == NOTHING
            earliest[code] = right
            right -= 1
        if left >= 0:
            picks[left] = earliest[np.uint32(left_codes[left])]
    for position in range(listed):
        first_rows[position], earliest[codes[position]] = earliest[codes[position]], NOTHING
    return listed


class ClockRaj(Node):
    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        assert spec.match is not None
        self.declare(
            schema=left.schema | spec.added,
            kind=Kind.SETTLES,
            order=left.order,
            time_column=left.time_column,
            clocks=frozenset([spec.match.left]),
            bar_ends=spec.bar_ends,
            timed_by=[left],
            backlog=Backlog(self._oldest_waiting, has_deadline=spec.match.tolerance is not None),
            is_history=left.is_history,
            lineage=spec.lineage,
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=True,
            path="tuned: one pass per cycle, holds the rows that wait",
        )
        self._spec, self._as_of = spec, spec.match
        self._nanos_per_tick = nanos_per_tick(left.schema[spec.match.left])
        self._nulls = RowStore(spec.added)
        self._earliest = self._first_row = self._code_of = NO_POSITIONS
        self._waiting = RowsById(left.schema)
        self._by_key = SortedIndex()
        self._by_time = Deadlines()
        spec.left_keys.space.users.append(self)

    def compute(self, tick: Tick) -> Change | None:
        spec, as_of = self._spec, self._as_of
        space = spec.left_keys.space
        space.begin_cycle(tick.clock)
        left, right_change = (each.change for each in self.inputs)
        right = None if right_change is None else right_change.rows
        left_times, left_codes = times_and_codes(None if left is None else left.rows, as_of.left, spec.left_keys)
        right_times, right_codes = times_and_codes(right, as_of.right, spec.right_keys)
        size = space.size
        self._earliest, self._first_row = grown(self._earliest, size, NOTHING), grown(self._first_row, size)
        self._by_key.reserve(size)

        picks = allocate(len(left_times), np.int32)
        codes, first_rows = np.empty((2, min(len(right_times), size) + 1), np.int32)
        listed = _match(
            left_times, as_of.left_scale, left_codes, right_times, as_of.right_scale, right_codes,
            as_of.strict, self._earliest, picks, codes, first_rows,
        )  # fmt: skip
        codes, first_rows = codes[:listed], first_rows[:listed]
        expired_through = self._expired_through(tick)

        changes = []
        answered = self._by_key.members(codes)
        if len(answered):
            self._first_row[codes] = first_rows
            changes.append(self._settled(answered, take(self._first_row, take(self._code_of, answered)), right))
        expired = self._waiting.find(self._by_time.pop_through(expired_through))
        if len(expired):
            changes.append(self._settled(expired, np.full(len(expired), NOTHING, np.int32), None))
        if left is not None:
            waits = (picks == NOTHING) & (left_times > expired_through)
            self._wait(left, positions(waits), left_times, left_codes)
            changes.append(Change(self._joined(left.rows, picks, right), left.ids, ~waits))
        self._by_time.earliest(self._waiting.slots.find)  # drops the deadlines of rows that have been matched
        return concat_changes(changes, self.schema) if changes else None

    def _expired_through(self, tick: Tick) -> int:
        """The latest left time for which no match can come any more."""
        tolerance = self._as_of.tolerance
        if tick.ends_data or tolerance is None:
            return HIGHEST if tick.ends_data else LOWEST
        return max((tick.clock - int(tolerance) * self._as_of.nanos_per_value) // self._nanos_per_tick, LOWEST)

    def _wait(self, left: Change, rows: Array, times: Array, codes: Array) -> None:
        ids, codes = left.ids_at(rows), codes[rows]
        slots = self._waiting.put(ids, left.rows, rows)
        self._code_of = grown(self._code_of, self._waiting.slots.capacity)
        self._code_of[slots] = codes
        self._by_key.insert(codes, ids, ids, slots)
        self._by_time.add(times[rows], ids)

    def _settled(self, slots: Array, picks: Array, right: Batch | None) -> Change:
        ids = self._waiting.slots.ids[slots]
        rows = self._joined(self._waiting.store.take(slots), picks, right)
        self._by_key.remove(self._code_of[slots], ids, ids)
        self._waiting.slots.release(slots)
        return Change(rows, ids)

    def _joined(self, left: Batch, picks: Array, right: Batch | None) -> Batch:
        as_of = self._as_of
        if right is not None and as_of.tolerance is not None:
            matched = right.times(as_of.right)[picks] * as_of.right_scale
            picks = np.where(as_of.is_too_far(left.times(as_of.left) * as_of.left_scale, matched), NOTHING, picks)
        found = picks != NOTHING
        return left.beside(
            {
                name: self._nulls.columns[name].pick(picks, None if right is None else right.column(original), found)
                for name, original in self._spec.joins.items()
            }
        )

    def keys_in_use(self) -> Array:
        return self._code_of[self._waiting.slots.in_use()]

    def _oldest_waiting(self) -> int | None:
        oldest = self._by_time.earliest(self._waiting.slots.find)
        return None if oldest is None else oldest * self._nanos_per_tick
