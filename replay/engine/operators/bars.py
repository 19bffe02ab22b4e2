"""Aggregates per key and time bucket. A bar is final once its table has settled up to the bucket's end."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.batch import Batch
from replay.engine.change import Change, Kind
from replay.engine.column import column_of, column_of_numbers
from replay.engine.dictionary import Dictionary
from replay.engine.formulas import Call, bucket_end
from replay.engine.jit import (
    INT,
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    Array,
    allocate,
    grown,
    is_valid,
    kernel,
    writes,
)
from replay.engine.keys import KeyReaders
from replay.engine.node import Node, Tick
from replay.engine.operators.aggregate import NO_ID, Aggregate
from replay.engine.operators.asof_match import nanos_per_tick
from replay.engine.order import hidden_name
from replay.engine.slots import Slots
from replay.engine.sorted_index import HIGHEST
from replay.times.durations import NANOS_PER_SECOND

_NO_END = HIGHEST
"""The end of the bucket that holds null times."""


@kernel((INTS, MASK, INT, writes(np.int32)))
def _run_starts(ticks: Array, valid: Array, grain: int, starts: Array) -> int:
    """List the rows whose time is not in the same grain as that of the row before."""
    count = low = high = 0
    for row in range(len(ticks)):
        if not is_valid(valid, row):
            low = high = 0
        elif low <= ticks[row] < high:
            continue
        else:
            low = ticks[row] - ticks[row] % grain
            high = low + grain
        starts[count] = row
        count += 1
    return count


class Bars(Aggregate):
    runs_every_cycle = True

    def __init__(
        self,
        label: str,
        parent: Node,
        period_ns: int,
        calls: Sequence[Call],
        by: Sequence[str],
        time: str | None,
        readers: KeyReaders,
    ) -> None:
        self._time, self._time_type = parent.require_time(time, "bars")
        self._end_column = hidden_name()
        self._bucket_end = bucket_end(pl.col("time"), self._time_type, period_ns)
        super().__init__(label, parent, calls, by, readers)
        self._closes = parent.follows_clock(self._time)
        self.kind, self.time_column = Kind.SETTLES, self._time
        self.clocks = frozenset([self._time] if self._closes else [])
        self._nanos_per_tick = nanos_per_tick(self._time_type)
        # Zones are offset by whole seconds, so no bucket's edge falls inside one of these.
        self._grain = max(math.gcd(period_ns, NANOS_PER_SECOND) // self._nanos_per_tick, 1)
        self._known_bucket = (0, 0)
        self._bucket_codes = Dictionary()
        self._open = Slots()
        self._end_of = self._ids_open_at_start = NO_INTS
        self._earliest_end = _NO_END

    def _add_leading_columns(self) -> None:
        self._inputs.schema[self._end_column] = self._time_type
        self._add_copy(self._firsts, self._time, self._end_column)

    def step(self, tick: Tick) -> Change | None:
        change, touched = self.inputs[0].change, NO_POSITIONS
        if change is not None:
            rows, groups = self._grouped(change.rows)
            touched = self._take_in(change, rows, groups)
        closed_through = self.frontier(tick) // self._nanos_per_tick if self._closes else -HIGHEST
        if tick.is_last:
            closed_through = _NO_END
        closing = NO_POSITIONS
        if self._earliest_end <= closed_through:
            groups = self._open.in_use()
            ends = self._end_of[groups]
            closing = groups[ends <= closed_through]
            self._earliest_end = int(ends[ends > closed_through].min(initial=_NO_END))
            touched = self._finder.ends(np.concatenate([touched, closing]), self._open.capacity)[0]

        result = None
        if len(touched):
            groups, rows, ids, removed = self._results(touched)
            result = Change(
                rows, ids, self._end_of[groups] <= closed_through if len(closing) else False, removed
            )
            self._close(
                closing if self._held is None else np.union1d(closing, touched[self._ids[touched] == NO_ID])
            )
        if tick.is_history:
            groups = self._open.in_use()
            self._ids_open_at_start = self._ids[
                groups[self._end_of[groups] > (tick.clock + 1) // self._nanos_per_tick]
            ]
        return result

    def _grouped(self, rows: Batch) -> tuple[Batch, Array]:
        """The rows with their bucket's end beside them, and the open bar that each belongs to."""
        run_ends, run_lengths = self._bucket_runs(rows)
        buckets = self._bucket_codes.encode_integers(run_ends).astype(np.int64) << 32
        keys = allocate(rows.length, np.int64)
        np.bitwise_or(buckets.repeat(run_lengths), rows.codes(self._keys), out=keys)
        groups, ends = self._open.assign(keys), run_ends.repeat(run_lengths)
        self._reserve(self._open.capacity)
        self._end_of = grown(self._end_of, self._open.capacity)
        self._end_of[groups] = ends
        self._earliest_end = int(run_ends.min(initial=self._earliest_end))
        column = column_of_numbers(self._time_type, ends, rows.column(self._time).valid)
        return self._inputs.added_to(rows).beside({self._end_column: column}), groups

    def _bucket_runs(self, rows: Batch) -> tuple[Array, Array]:
        """The bucket end and the length of each run of rows. Zone rules are slow, so each run is one lookup."""
        times, starts = rows.column(self._time), allocate(rows.length + 1, np.int32)
        count = _run_starts(rows.times(self._time), times.valid, self._grain, starts)
        starts[count] = rows.length
        lengths, starts = starts[1 : count + 1] - starts[:count], starts[:count]
        ticks, (known_from, known_end) = rows.times(self._time)[starts], self._known_bucket
        if not count or (not len(times.valid) and known_from <= ticks.min() and ticks.max() < known_end):
            return np.full(count, known_end), lengths
        found = column_of(times.take(starts).series("time").to_frame().select(self._bucket_end).to_series())
        ends = np.where(found.mask(), found.numbers(np.int64), _NO_END)
        if ends[-1] != _NO_END:
            self._known_bucket = ticks[-1], ends[-1]
        return ends, lengths

    def _close(self, groups: Array) -> None:
        if not len(groups):
            return
        if self._held is not None:
            self._held.drop(self._held.members(groups))
        for each in self._accumulators.values():
            each.clear(groups)
        self._ids[groups] = NO_ID
        self._open.release(groups)

    def is_live(self, ids: Array) -> Array:
        return super().is_live(ids) | np.isin(ids, self._ids_open_at_start)  # type: ignore[no-any-return]
