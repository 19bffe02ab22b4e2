"""Aggregates per key and time bucket. A bar is final once its table has settled up to the bucket's end."""

import math
from collections.abc import Sequence

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    ALL_VALID,
    INT,
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    is_valid,
    kernel,
    new_positions,
    prefetch,
    writes,
)
from replay.engine.lateness import Lateness
from replay.engine.lineage import Ids
from replay.engine.node import Node, Tick
from replay.engine.operators.groups.aggregate import NO_ID, Grouping
from replay.engine.operators.groups.span_history import SpanHistory
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, NumberColumns, take
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.dictionary import Dictionary
from replay.engine.state.keys import KeyReaders
from replay.engine.state.pool import Pool
from replay.engine.state.slots import Slots
from replay.engine.state.store import RowStore
from replay.errors import QueryError
from replay.formulas import Call, bucket_grid
from replay.times.durations import NANOS_PER_SECOND
from replay.times.ticks import nanos_per_tick

NO_END = HIGHEST
"""The end of the bucket that holds null times."""
_BUCKET, _BAR = range(2)
_AHEAD = 16


@kernel((INTS, MASK, INT, writes(np.int32)))
def _run_starts(ticks: Array, valid: Array, grain: int, starts: Array) -> int:
    """List the rows that start a run: those whose `ticks // grain` differs from the row before's."""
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


@kernel((POSITIONS, POSITIONS, INTS, POSITIONS, writes(np.int32, 2), writes(np.int32), *[writes(np.int64)] * 2))
def _find_bars(
    codes: Array,
    buckets: Array,
    run_ends: Array,
    run_lengths: Array,
    latest: Array,
    bars: Array,
    pairs: Array,
    ends: Array,
) -> int:
    """Give each row its key's latest bar, and return how many rows had none for their bucket.

    Each of those adds a (bucket, key) to `pairs`. Until `_fill_in`, the bar of `pairs[place]` is called `~place`.
    """
    count = row = 0
    for run in range(len(buckets)):
        bucket = buckets[run]
        for _ in range(run_lengths[run]):
            prefetch(latest, codes[min(row + _AHEAD, len(codes) - 1)])
            code = np.uint32(codes[np.uint64(row)])
            is_new = latest[code, _BUCKET] != bucket
            pairs[np.uint64(count)], ends[np.uint64(count)] = (np.int64(bucket) << 32 | code, run_ends[run])
            bar = ~count if is_new else latest[code, _BAR]
            latest[code, _BUCKET], latest[code, _BAR], bars[np.uint64(row)] = bucket, bar, bar
            count += is_new
            row += 1
    return count


@kernel((INTS, POSITIONS, writes(np.int32, 2), writes(np.int32)))
def _fill_in(pairs: Array, found: Array, latest: Array, bars: Array) -> None:
    """Replace each `~place` that `_find_bars` gave out by the bar `found[place]`."""
    for place in range(len(pairs)):
        prefetch(latest, np.uint32(pairs[min(place + _AHEAD, len(pairs) - 1)]))
        latest[np.uint32(pairs[place]), _BAR] = found[place]
    for row in range(len(bars)):
        bar, listed = bars[row], found[np.uint32(max(~bars[row], 0))]
        bars[row] = bar if bar >= 0 else listed


@kernel((POSITIONS, INTS, writes(np.int64), writes(np.bool_), writes(np.int32, 2)))
def _forget(bars: Array, pairs: Array, ids: Array, has_rows_after_start: Array, latest: Array) -> None:
    for bar in bars:
        ids[bar], has_rows_after_start[bar], code = NO_ID, False, np.uint32(pairs[bar])
        if latest[code, _BAR] == bar:  # an emptied bar may get rows again
            latest[code, _BUCKET] = 0


def closing_bars_behind(table: Node, time: str) -> Bars | None:
    """The bars whose ends this column holds, if they close by `lateness` and only row-wise steps lie between."""
    while not isinstance(table, Bars):
        lineage, parent = table.lineage, table.parents[0] if len(table.parents) == 1 else None
        is_row_wise = lineage.keys is None and not lineage.is_presumed
        is_fill = isinstance(parent, Bars) and lineage.ids is Ids.NEW
        if parent is None or time not in lineage.copies or not (is_row_wise or is_fill):
            return None
        table, time = parent, lineage.copies[time]
    return table if table.closes and time == table.time_column else None


class Bars(Grouping):
    def __init__(
        self,
        label: str,
        parent: Node,
        period_ns: int,
        calls: Sequence[Call],
        by: Sequence[str],
        time: str | None,
        readers: KeyReaders,
        *,
        offset_ns: int,
        lateness: object,
    ) -> None:
        self._time, self._time_type = parent.require_time(time, "bars")
        self._reads_ends = self._time in parent.bar_ends
        """Whether the times are ends of smaller bars. Each then belongs to the bucket that it closes."""
        if self._reads_ends and not parent.bar_ends[self._time]:
            raise QueryError(
                f"It is unclear which values of {self._time!r} are the ends of bars, and an end falls into another"
                " bucket than an event at the same time. Make bars of each table before merging them, and rename or"
                " shift a bar's time with update or view rather than in map_batches."
            )
        self.grid = bucket_grid(self._time_type, period_ns, offset_ns)
        super().__init__(label, parent, calls, by, readers, [(self._time, self._time_type)])
        self._history = SpanHistory(parent.is_history)
        self._on_clock = parent.follows_clock(self._time)
        self._lateness: Lateness | None = None
        self._finer_bars: Bars | None = None if self._on_clock else closing_bars_behind(parent, self._time)
        """The bars that these are made of, if those close by `lateness`. These then close with them."""
        if lateness is not None and self._finer_bars is None:
            self._lateness = Lateness(parent, self._time, nanos_per_tick(self._time_type), lateness)
        self.closes: bool = self._on_clock or self._lateness is not None or self._finer_bars is not None
        """Whether a bar can be final before the data ends."""
        self.delay_ns: int = 0 if self._on_clock or self._lateness is None else self._lateness.nanos
        """How long after its end a bar closes."""
        if self._finer_bars is not None:
            self.delay_ns = self._finer_bars.delay_ns
        self.declare(
            schema=self._aggregates.schema,
            kind=Kind.SETTLES,
            order=parent.order,
            time_column=self._time,
            clocks=frozenset([self._time] if self._on_clock else []),
            bar_ends=parent.bar_ends_in(self._aggregates.copies) | {self._time: True},
            timed_by=[parent],
            backlog=None,
            is_history=self._history,
            lineage=self._lineage(by, Ids.KEPT),
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=not self._aggregates.inputs.calls_python,
            path=self._path,
        )
        if self._on_clock:
            parent.require_clock()
        self._time_columns = NumberColumns(self._time_type)
        self._nanos_per_tick = nanos_per_tick(self._time_type)
        # Zones are offset by whole seconds, so every bucket edge is a multiple of this many ticks.
        self._grain = max(math.gcd(period_ns, offset_ns, NANOS_PER_SECOND) // self._nanos_per_tick, 1)
        self._known_bucket = (0, 0)
        """A range of ticks within one bucket, up to its end. Most batches lie in it, and need no division."""
        self._bucket_codes = Dictionary()
        self._is_sorted = self._on_clock and self._held is None
        self._open = Pool() if self._is_sorted else Slots()  # in time order, no row returns to an earlier bar
        """The open bars. The id of each is its bucket's code in the high 32 bits, and its key's in the low."""
        self._latest = np.zeros((0, 2), np.int32)
        """By key: the bucket and the bar of its latest row."""
        self._end_of = NO_INTS
        self._has_rows_after_start = np.zeros(0, np.bool_)
        self._earliest_end = NO_END
        self._keys.space.users.append(self)

    def _leading_columns(self, groups: Array) -> dict[str, Column]:
        ends = take(self._end_of, groups)
        return {self._time: self._time_columns.of(ends, ALL_VALID if self._on_clock else ends != NO_END)}

    def empty_bar(self) -> Batch:
        """One row with the aggregates of an empty bar, and nulls for the rest."""
        self._reserve(1)
        unused = np.zeros(1, np.int32)
        columns = {name: each.finish(unused) for name, each in self._aggregates.accumulators.items()}
        return RowStore(self.schema).take(unused, or_null=True).beside(columns)

    def closed_through(self, tick: Tick) -> int:
        """The latest end of a bucket that can get no more rows, in the time column's unit."""
        if tick.ends_data:
            return NO_END
        if not self.closes:
            return -HIGHEST
        if self._finer_bars is not None:
            return self._finer_bars.closed_through(tick)
        return max(self.frontier(tick) - self.delay_ns, -HIGHEST) // self._nanos_per_tick

    def compute(self, tick: Tick) -> Change | None:
        change, touched = self.inputs[0].change, NO_POSITIONS
        if change is not None:
            self._keys.space.begin_cycle(tick.clock)
            if self._lateness is not None:
                rows = change.rows
                self._lateness.require_kept(rows, rows.times(self._time), rows.column(self._time).valid)
            bars = self._bars_of(change.rows)
            touched, lasts = self._take_in(change, self._aggregates.inputs.added_to(change.rows), bars)
            if tick.start is not None and not self._on_clock:
                self._has_rows_after_start[bars[~self.parents[0].is_history(change.ids)]] = True
            if lasts is not None and self._aggregates.lasts:  # a bar may close in a cycle that brings it no row
                self._aggregates.last_store.put(touched, lasts, first_positions(len(touched)))
        closed_through, closing = self.closed_through(tick), NO_POSITIONS
        if self._earliest_end <= closed_through:
            groups = self._open.in_use()
            ends = take(self._end_of, groups)
            is_closing = ends <= closed_through
            closing = groups[is_closing]
            self._earliest_end = int(ends[~is_closing].min(initial=NO_END))
            touched = np.concatenate([closing, touched[take(self._end_of, touched) > closed_through]])

        result = None
        if len(touched):
            groups, rows, ids, removed = self._results(touched)
            result = Change(rows, ids, take(self._end_of, groups) <= closed_through if len(closing) else False, removed)
            if tick.start is not None:
                ends_later = self._end_of[groups] > tick.start // self._nanos_per_tick
                self._history.note(ids, goes_on=ends_later | self._has_rows_after_start[groups])
            self._close(closing if self._held is None else np.union1d(closing, touched[self._ids[touched] == NO_ID]))
        return result

    def _bars_of(self, rows: Batch) -> Array:
        """The open bar that each row belongs to."""
        run_ends, run_lengths = self._bucket_runs(rows)
        if self._bucket_codes.is_crowded:
            self._bucket_codes.keep(self._open.ids[self._open.in_use()] >> 32)
        codes, buckets = rows.codes(self._keys), self._bucket_codes.encode_integers(run_ends)
        self._latest = grown(self._latest, self._keys.space.size)
        bars = new_positions(rows.length)
        most_pairs = min(rows.length, len(buckets) * len(self._latest)) + 1
        pairs, ends = allocate(2 * most_pairs, np.int64).reshape(2, -1)
        if count := _find_bars(codes, buckets, run_ends, run_lengths, self._latest, bars, pairs, ends):
            found = self._open.assign(pairs[:count])
            _fill_in(pairs[:count], found, self._latest, bars)
            self._reserve(self._open.capacity)
            self._end_of = grown(self._end_of, self._open.capacity)
            self._has_rows_after_start = grown(self._has_rows_after_start, self._open.capacity)
            self._end_of[found] = ends[:count]
            self._earliest_end = int(run_ends.min(initial=self._earliest_end))
        return bars

    def _bucket_runs(self, rows: Batch) -> tuple[Array, Array]:
        """The bucket end and the length of each run of rows. Division is slow, so it is done once for each run."""
        times, ticks, (known_from, known_end) = rows.column(self._time), rows.times(self._time), self._known_bucket
        if not rows.length:
            return NO_INTS, NO_POSITIONS
        if self._reads_ends:
            ticks = ticks - 1
        low, high = (ticks[0], ticks[-1]) if self._is_sorted else (ticks.min(), ticks.max())
        if known_from <= low and high < known_end and not len(times.valid):
            return np.array([known_end]), np.array([rows.length], np.int32)
        starts = new_positions(rows.length + 1)
        count = _run_starts(ticks, times.valid, self._grain, starts)
        starts[count] = rows.length
        lengths, starts = starts[1 : count + 1] - starts[:count], starts[:count]
        ends = self.grid.edges(1, take(ticks, starts))
        if len(times.valid):
            ends[~times.valid[starts]] = NO_END
        if ends[-1] != NO_END:
            self._known_bucket = ticks[starts[-1]], ends[-1]
        return ends, lengths

    def _close(self, groups: Array) -> None:
        if not len(groups):
            return
        if self._held is not None:
            self._held.drop(self._held.members(groups))
        self._aggregates.clear(groups)
        _forget(groups, self._open.ids, self._ids, self._has_rows_after_start, self._latest)
        self._open.release(groups)

    def keys_in_use(self) -> Array:
        return self._open.ids[self._open.in_use()] & 0xFFFFFFFF
