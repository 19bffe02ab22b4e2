"""`raj` on two clock columns. Its state is the left rows that still wait for a match."""

import numpy as np

from replay.engine.change import Change, Kind, RowsById
from replay.engine.jit import (
    ALL_VALID,
    FLAG,
    NO_POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    kernel,
    positions,
    writes,
)
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import SIDE, times_and_codes
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST, LOWEST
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

        # The rows that have done waiting come first, and then the new ones.
        is_final = np.ones(len(slots) + len(picks), np.bool_)
        np.logical_or(picks != NOTHING, left_times <= expired_through, out=is_final[len(slots) :])
        rows, ids = self._with_new_rows(slots, left)
        self._waiting.slots.release(slots)
        if left is not None and len(waits := positions(~is_final[len(slots) :])):
            slots = self._waiting.put(left.ids_at(waits), left.rows, waits)
            self._queues.reserve(self._waiting.slots.capacity, size)
            self._queues.push(slots, take(left_codes, waits), take(left_times, waits))
        return Change(self._joined(rows, np.concatenate([take(first_rows, causes), picks]), right), ids, is_final)

    def _with_new_rows(self, slots: Array, left: Change | None) -> tuple[Batch, Array]:
        """The rows in these slots and those of the change, and their ids."""
        store, ids = self._waiting.store, self._waiting.slots.ids[slots]
        if left is None or not len(slots):
            return (store.take(slots), ids) if left is None else (left.rows, left.ids)
        picks = np.concatenate([~slots, first_positions(left.rows.length)])
        columns = {name: each.pick(picks, left.rows.column(name), ALL_VALID) for name, each in store.columns.items()}
        return Batch.of_columns(columns, len(picks)), np.concatenate([ids, left.ids])

    def _expired_through(self, tick: Tick) -> int:
        """The latest left time for which no match can come any more."""
        tolerance = self._as_of.tolerance
        if tick.ends_data or tolerance is None:
            return HIGHEST if tick.ends_data else LOWEST
        return max((tick.clock - int(tolerance) * self._as_of.nanos_per_value) // self._nanos_per_tick, LOWEST)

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
        return self._queues.codes()

    def _oldest_waiting(self) -> int | None:
        oldest = self._queues.oldest_time
        return None if oldest is None else oldest * self._nanos_per_tick
