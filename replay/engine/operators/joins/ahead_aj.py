"""`aj` of a time that is a fixed distance ahead of the clock, as in a markout. It keeps one right row per key.

Left rows wait in a queue until the clock reaches their time, and show the latest right row meanwhile. They come in
time order and become final in that order, so the queue is a range of ids.
"""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    INT,
    INTS,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    kernel,
    writes,
)
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import LatestRows
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.store import RowStore
from replay.times.ticks import nanos_per_tick

_SPARE_SLOTS = 1024


@kernel((INTS, *[INT] * 5, POSITIONS, writes(np.int32), INT, writes(np.int32), writes(np.bool_)))
def _list_shown(
    times: Array,
    reached: int,
    first: int,
    waiting: int,
    first_new: int,
    first_open_on_left: int,
    put: Array,
    picks: Array,
    first_new_pick: int,
    slots: Array,
    final: Array,
) -> tuple[int, int, int, int]:
    """List the rows that are put, become final or have a new match, and move the waiting ones' picks to the front.

    Returns how many rows and picks that makes, and the slots that are now the first to wait and the first open one.
    """
    end, now_waiting = waiting + len(picks), waiting
    while now_waiting < end and times[now_waiting] <= reached:
        now_waiting += 1
    now_first, count, matched, next_put = min(now_waiting, first_open_on_left), 0, 0, 0
    for slot in range(first, end):
        is_put = next_put < len(put) and put[next_put] == slot
        next_put += is_put
        is_matched_anew = slot >= first_new or (slot >= waiting and picks[slot - waiting] >= first_new_pick)
        if is_put or is_matched_anew or slot < now_first:
            slots[count], final[count] = slot, slot < now_first
            count += 1
            if slot >= waiting:
                picks[matched] = picks[slot - waiting]
                matched += 1
    return count, matched, now_waiting, now_first


class AheadAj(Node):
    passes_rows_at_once = True

    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        """The left table may settle, if its keys and as-of times are fixed, and its rows become final in order."""
        super().__init__(label, left, right)
        assert spec.match is not None
        self.declare(
            schema=left.schema | spec.added,
            kind=Kind.SETTLES,
            order=left.order,
            time_column=left.time_column,
            clocks=left.clocks,
            bar_ends=spec.bar_ends,
            lineage=spec.lineage,
            timed_by=[left],
            backlog=Backlog(self._oldest_open, has_deadline=True),
            is_history=left.is_history,
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=False,
            path="tuned: one pass per cycle over the rows that wait, one right row per key",
        )
        self._keys, self._time = spec.left_keys, spec.match.left
        self._clock = min(left.clocks, default=self._time)
        self._nanos_per_tick, self._clock_nanos = (
            nanos_per_tick(left.schema[each]) for each in (self._time, self._clock)
        )
        self._right = LatestRows(right, spec)
        self._left_rows = RowStore(left.schema)
        self._joined = None if left.kind is Kind.APPENDS else RowStore(spec.added)
        """The matches, for rows whose time has come while they can still change on the left."""
        self._times, self._clock_times, self._codes = NO_INTS, NO_INTS, NO_POSITIONS
        self._id_of_slot_0 = -1
        self._first = self._first_waiting = self._first_open_on_left = self._end = 1
        """Slots: of the first open row, the first whose time is still to come, and so on."""
        spec.left_keys.space.users.append(None if spec.match.tolerance is None else self)

    def compute(self, tick: Tick) -> Change | None:
        self._keys.space.begin_cycle(tick.clock)
        left, right = self.inputs
        reached = HIGHEST if tick.ends_data else tick.clock // self._nanos_per_tick
        is_due = self._first_waiting < self._end and self._times[self._first_waiting] <= reached
        if left.change is None and right.change is None and not is_due:
            return None
        put, first_new = (NO_POSITIONS, self._end) if left.change is None else self._take_in(left.change)

        first, waiting, end = self._first, self._first_waiting, self._end
        picks = self._right.match(self._times[waiting:end], self._codes[waiting:end])
        slots, final = allocate(end - first, np.int32), allocate(end - first, np.bool_)
        count, matched, self._first_waiting, self._first = _list_shown(
            self._times, reached, first, waiting, first_new, self._first_open_on_left, put, picks,
            self._right.first_new, slots, final,
        )  # fmt: skip
        if not count:
            return None
        slots, joined = slots[:count], self._right.columns(picks[:matched])
        if self._joined is not None:
            self._joined.put(slots[count - matched :], Batch.of_columns(joined, matched), first_positions(matched))
            joined = dict(self._joined.take(slots).added)
        return Change(self._left_rows.take(slots).beside(joined), slots + np.int64(self._id_of_slot_0), final[:count])

    def _take_in(self, change: Change) -> tuple[Array, int]:
        """Hold the left rows, and return their slots and the first slot that is new."""
        rows = change.rows
        if self._end + rows.length > len(self._times):
            self._make_room(rows.length)
        slots, first_new = (change.ids - self._id_of_slot_0).astype(np.int32), self._end
        self._left_rows.put(slots, rows, first_positions(rows.length))
        self._end = end = max(first_new, slots.item(-1) + 1)
        new = slice(rows.length - (end - first_new), None)  # times and keys do not change
        self._times[first_new:end] = rows.times(self._time)[new]
        self._codes[first_new:end] = rows.codes(self._keys)[new]
        self._clock_times[first_new:end] = rows.times(self._clock)[new]
        self._first_open_on_left += int(np.count_nonzero(change.final))
        return slots, first_new

    def _make_room(self, rows: int) -> None:
        """Move the queue to the front, and leave as much room again as it takes, so that this is seldom needed."""
        held, moved_by = np.arange(self._first, self._end, dtype=np.int32), self._first - 1
        size = 1 + 2 * len(held) + rows + _SPARE_SLOTS
        arrays = [grown(array, size) for array in (self._times, self._clock_times, self._codes)]
        self._times, self._clock_times, self._codes = arrays
        for store in filter(None, (self._left_rows, self._joined)):
            store.reserve(len(self._times))
            store.put(held - moved_by, store.take(held), first_positions(len(held)))
        for array in arrays:
            array[held - moved_by] = array[held]
        self._id_of_slot_0 += moved_by
        self._first, self._first_waiting, self._first_open_on_left, self._end = (
            slot - moved_by for slot in (self._first, self._first_waiting, self._first_open_on_left, self._end)
        )

    def keys_in_use(self) -> Array:
        return np.concatenate([self._right.keys_in_use(), self._codes[self._first_waiting : self._end]])

    def _oldest_open(self) -> int | None:
        if self._first == self._end:
            return None
        return int(self._clock_times.item(self._first)) * self._clock_nanos
