"""`raj` on two clock columns. Its state is the left rows that still wait for a match."""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    ALL_VALID,
    FLAG,
    INT,
    INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    grown,
    kernel,
    writes,
)
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import SIDE, times_and_codes
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.by_id import RowsById
from replay.engine.state.queues import Queues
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


@kernel((*[POSITIONS] * 4, INTS, INT, INTS, INT, writes(np.int32), writes(np.int32), writes(np.int64)))
def _arrange(
    slots: Array,
    causes: Array,
    first_rows: Array,
    picks: Array,
    times: Array,
    expired_through: int,
    id_of_slot: Array,
    first_id: int,
    left_picks: Array,
    right_picks: Array,
    ids: Array,
) -> tuple[int, int]:
    """List the rows that have done waiting, then the new ones that are final, and then those that must wait.

    Returns how many are final, and how many have no match.
    """
    unmatched = 0
    for at, slot in enumerate(slots):
        left_picks[at], right_picks[at], ids[at] = ~slot, first_rows[causes[at]], id_of_slot[slot]
        unmatched += right_picks[at] == NOTHING
    finals = len(slots)
    for row in range(len(picks)):
        finals += (picks[row] != NOTHING) | (times[row] <= expired_through)
        unmatched += picks[row] == NOTHING
    next_final, next_open = len(slots), finals
    for row in range(len(picks)):
        is_final = (picks[row] != NOTHING) | (times[row] <= expired_through)
        place = np.uint64(next_open + is_final * (next_final - next_open))  # a branch could not be predicted
        left_picks[place], right_picks[place], ids[place] = row, picks[row], first_id + row
        next_final, next_open = next_final + is_final, next_open + (not is_final)
    return finals, unmatched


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
        self._earliest = NO_POSITIONS
        self._waiting, self._queues = RowsById(left.schema, can_find=False), Queues()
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
        self._earliest = grown(self._earliest, size, NOTHING)
        self._queues.reserve(self._waiting.slots.capacity, size)

        picks = allocate(len(left_times), np.int32)
        codes, first_rows = np.empty((2, min(len(right_times), size) + 1), np.int32)
        listed = _match(
            left_times, as_of.left_scale, left_codes, right_times, as_of.right_scale, right_codes,
            as_of.strict, self._earliest, picks, codes, first_rows,
        )  # fmt: skip
        first_rows[listed], expired_through = NOTHING, self._expired_through(tick)
        slots, causes = self._queues.pop(codes[:listed], expired_through)
        if left is None and not len(slots):
            return None

        waiting, length = self._waiting, len(slots) + len(picks)
        left_picks, right_picks = allocate(2 * length, np.int32).reshape(2, -1)
        ids, first_id = allocate(length, np.int64), 0
        if left is not None and len(picks):
            first_id = left.ids.item(0) if left.first_id is None else left.first_id
        finals, unmatched = _arrange(
            slots, causes, first_rows, picks, left_times, expired_through, waiting.slots.ids, first_id,
            left_picks, right_picks, ids,
        )  # fmt: skip
        is_final = np.zeros(length, np.bool_)
        is_final[:finals] = True
        if left is None:
            rows = waiting.store.take(slots)
        elif finals == length and not len(slots):
            rows = left.rows
        else:
            stores = waiting.store.columns.items()
            columns = {name: store.pick(left_picks, left.rows.column(name), ALL_VALID) for name, store in stores}
            rows = Batch.of_columns(columns, length)
        waiting.slots.release(slots)
        if left is not None and len(waits := left_picks[finals:]):
            slots = waiting.put(ids[finals:], left.rows, waits)
            self._queues.reserve(waiting.slots.capacity, size)
            self._queues.push(slots, waits, left_codes, left_times)
        return Change(self._joined(rows, right_picks, right, unmatched), ids, is_final)

    def _expired_through(self, tick: Tick) -> int:
        """The latest left time for which no match can come any more."""
        tolerance = self._as_of.tolerance
        if tick.ends_data or tolerance is None:
            return HIGHEST if tick.ends_data else LOWEST
        return max((tick.clock - int(tolerance) * self._as_of.nanos_per_value) // self._nanos_per_tick, LOWEST)

    def _joined(self, left: Batch, picks: Array, right: Batch | None, unmatched: int) -> Batch:
        as_of = self._as_of
        if right is not None and as_of.tolerance is not None:
            matched = right.times(as_of.right)[picks] * as_of.right_scale
            picks = np.where(as_of.is_too_far(left.times(as_of.left) * as_of.left_scale, matched), NOTHING, picks)
        found = picks != NOTHING if unmatched or as_of.tolerance is not None else ALL_VALID
        return left.beside(
            {
                name: self._nulls.columns[name].pick(picks, None if right is None else right.column(original), found)
                for name, original in self._spec.joins.items()
            }
        )

    def keys_in_use(self) -> Array:
        return self._queues.codes()

    def _oldest_waiting(self) -> int | None:
        oldest = self._queues.oldest_time
        return None if oldest is None else oldest * self._nanos_per_tick
