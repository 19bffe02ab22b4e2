"""`aj` of a time that is a fixed distance ahead of the clock, as in a markout. It keeps one right row per key.

Left rows wait in a queue until the clock reaches their time, and show the latest right row meanwhile. They come in
time order and become final in that order, so the queue is a range of ids.
"""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, first_positions, grown, positions
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import LatestRows
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.store import RowStore
from replay.times.ticks import nanos_per_tick

_SPARE_SLOTS = 1024


class AheadAj(Node):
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
        self._left_rows, self._joined = RowStore(left.schema), RowStore(spec.added)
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
        times = self._times[waiting:end]
        picks = self._right.match(times, self._codes[waiting:end])
        is_shown = np.zeros(end - first, np.bool_)
        is_rematched = np.greater_equal(picks, self._right.first_new, out=is_shown[waiting - first :])
        is_rematched[first_new - waiting :] = True
        if len(rows := positions(is_rematched)):
            matched = Batch.of_columns(self._right.columns(picks[rows]), len(rows))
            self._joined.put(rows + waiting, matched, first_positions(len(rows)))

        self._first_waiting += int(times.searchsorted(reached, "right"))
        self._first = min(self._first_waiting, self._first_open_on_left)
        is_shown[: self._first - first] = is_shown[put - first] = True
        if not len(slots := positions(is_shown) + first):
            return None
        shown = self._left_rows.take(slots).beside(self._joined.take(slots).added)
        return Change(shown, slots + np.int64(self._id_of_slot_0), slots < self._first)

    def _take_in(self, change: Change) -> tuple[Array, int]:
        """Hold the left rows, and return their slots and the first slot that is new."""
        rows = change.rows
        if self._end + rows.length > len(self._times):
            self._make_room(rows.length)
        slots, first_new = (change.ids - self._id_of_slot_0).astype(np.int32), self._end
        self._left_rows.put(slots, rows, first_positions(rows.length))
        self._times[slots], self._codes[slots] = rows.times(self._time), rows.codes(self._keys)
        self._clock_times[slots] = rows.times(self._clock)
        self._end = max(self._end, slots.item(-1) + 1)
        self._first_open_on_left += int(np.count_nonzero(change.final))
        return slots, first_new

    def _make_room(self, rows: int) -> None:
        """Move the queue to the front, and leave as much room again as it takes, so that this is seldom needed."""
        held, moved_by = np.arange(self._first, self._end, dtype=np.int32), self._first - 1
        size = 1 + 2 * len(held) + rows + _SPARE_SLOTS
        arrays = [grown(array, size) for array in (self._times, self._clock_times, self._codes)]
        self._times, self._clock_times, self._codes = arrays
        for store in (self._left_rows, self._joined):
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
