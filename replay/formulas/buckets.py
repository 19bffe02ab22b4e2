"""Time buckets `[start, end)` that follow the local clock.

A bucket starts whenever the local clock shows a multiple of the period, counted from 1970, or jumps over
one. So the repeated autumn hour has minute and hour buckets of its own. A period of whole days starts only
the first time that the clock gets there, so it is always whole local days.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.errors import QueryError
from replay.formulas.expressions import OWN_FUNCTION
from replay.times.durations import NANOS_PER_DAY, format_duration
from replay.times.ticks import nanos_per_tick
from replay.times.zones import offset_changes

_MAX_PERIOD_NS = 3660 * NANOS_PER_DAY


def bucket_start(column: pl.Expr, dtype: pl.DataType, period_ns: int, offset_ns: int = 0) -> pl.Expr:
    """The start of each value's bucket, which is at or before the value. `offset_ns` delays the grid."""
    return _bucket_edge(column, dtype, period_ns, offset_ns, buckets_ahead=0)


def bucket_end(column: pl.Expr, dtype: pl.DataType, period_ns: int, offset_ns: int = 0) -> pl.Expr:
    """The end of each value's bucket, which is always after the value."""
    return _bucket_edge(column, dtype, period_ns, offset_ns, buckets_ahead=1)


def _bucket_edge(column: pl.Expr, dtype: pl.DataType, period_ns: int, offset_ns: int, buckets_ahead: int) -> pl.Expr:
    grid, ticks = bucket_grid(dtype, period_ns, offset_ns), column.cast(pl.Int64)
    if len(grid.run_ends):
        find_edges = _keeping_nulls(partial(grid.edges, buckets_ahead))
        return ticks.alias(OWN_FUNCTION).map_batches(find_edges, pl.Int64, is_elementwise=True).cast(dtype)
    return _edges(ticks, grid.lengths.item(), grid.phases.item(), buckets_ahead).cast(dtype)


def _edges[Ticks: (pl.Expr, NDArray[np.int64])](ticks: Ticks, length: Any, phase: Any, buckets_ahead: int) -> Ticks:
    shifted = ticks - phase if np.any(phase) else ticks  # saves a pass over the rows in the usual case
    return shifted // length * length + (phase + buckets_ahead * length)  # type: ignore[no-any-return]


def bucket_grid(dtype: pl.DataType, period_ns: int, offset_ns: int = 0) -> Grid:
    """The buckets of this period for a column of this type."""
    if dtype not in (pl.Datetime, pl.Duration, pl.Date):
        raise QueryError(f"Time buckets need a datetime, date or duration column, not {dtype}. Convert it first.")
    tick_ns = nanos_per_tick(dtype)
    if not 0 < period_ns <= _MAX_PERIOD_NS:
        raise QueryError(
            f"A bucket cannot last {format_duration(period_ns)}. Use a period above zero, up to ten years."
        )
    if period_ns % tick_ns or offset_ns % tick_ns:
        raise QueryError(
            f"The column counts in steps of {format_duration(tick_ns)}, too coarse for these buckets. "
            "Use a whole number of steps, or cast the column to a finer unit."
        )
    offset_ns %= period_ns
    zone = dtype.time_zone if isinstance(dtype, pl.Datetime) else None
    if zone is None or not any(offset % period_ns for offset in offset_changes(zone)[1]):
        return Grid(np.empty(0, np.int64), np.array([period_ns // tick_ns]), np.array([offset_ns // tick_ns]))
    return _local_grid(zone, period_ns, offset_ns, tick_ns)


@dataclass(frozen=True, eq=False)
class Grid:
    """Runs of equal buckets, in ticks. A bucket that spans a clock change is a run of its own."""

    run_ends: NDArray[np.int64]  # One fewer than the runs: the first and last go on for ever.
    lengths: NDArray[np.int64]
    phases: NDArray[np.int64]  # A run's buckets start at its phase plus multiples of its length.

    def edges(self, buckets_ahead: int, ticks: NDArray[np.int64]) -> NDArray[np.int64]:
        """The start of each time's bucket, or with `buckets_ahead` 1 its end."""
        first, last = self.run_ends.searchsorted([ticks.min(), ticks.max()], side="right")
        # Nearly every batch lies within one run, and then no row needs a search.
        run = first if first == last else self.run_ends.searchsorted(ticks, side="right")
        return _edges(ticks, self.lengths[run], self.phases[run], buckets_ahead)

    def end_after(self, tick: int) -> int:
        return int(self.edges(1, np.array([tick]))[0])

    def ends_between(self, after: int, through: int) -> NDArray[np.int64]:
        """The bucket ends in `(after, through]`."""
        parts = [np.empty(0, np.int64)]
        while after < through:
            run, first = self.run_ends.searchsorted(after, side="right"), self.end_after(after)
            after = min([through, *self.run_ends[run : run + 1].tolist()])
            # Given a step, NumPy would count the values in floats, and miss the last of a long run.
            length = self.lengths.item(run)
            parts.append(first + length * np.arange((after - first) // length + 1))
        return np.concatenate(parts)


def _keeping_nulls(kernel: Callable[[NDArray[np.int64]], NDArray[np.int64]]) -> Callable[[pl.Series], pl.Series]:
    def run(ticks: pl.Series) -> pl.Series:
        if ticks.null_count() == len(ticks):
            return ticks
        if not ticks.has_nulls():
            return pl.Series(kernel(ticks.to_numpy()))
        return pl.Series(kernel(ticks.fill_null(0).to_numpy())).set(ticks.is_null(), None)

    return run


@lru_cache(maxsize=256)
def _local_grid(zone: str, period_ns: int, offset_ns: int, tick_ns: int) -> Grid:
    """The buckets of a zone: one run for each stretch with one offset, and one bucket across each clock change."""
    stretches = _offset_stretches(zone)
    lengths: dict[int, int | None] = {}  # By run start. None marks one bucket that lasts until the next run.
    latest_wall_time = stretches[0][0] - NANOS_PER_DAY
    for number, ((begin, utc_offset), (end, _)) in enumerate(pairwise(stretches)):
        phase = offset_ns - utc_offset
        # The first instant, at this offset, whose wall time the clock has not shown before.
        first_new_instant = latest_wall_time - utc_offset if number else begin
        if _round_up(first_new_instant, period_ns, phase) < begin:
            lengths[begin] = None
        is_whole_days = period_ns % NANOS_PER_DAY == 0
        first = _round_up(max(begin, first_new_instant) if is_whole_days else begin, period_ns, phase)
        last = _round_up(end, period_ns, phase) - period_ns
        if first <= last:
            lengths[first] = period_ns
            lengths[last] = None
        latest_wall_time = max(latest_wall_time, end + utc_offset)
    runs = [
        (start // tick_ns, (lengths[start] or following - start) // tick_ns)
        for start, following in pairwise(sorted(lengths))
    ]
    starts, run_lengths = np.array(runs, dtype=np.int64).T
    phases = starts % run_lengths
    # A change of the clocks by whole periods leaves the buckets as they were.
    is_new = np.append(True, (np.diff(run_lengths) != 0) | (np.diff(phases) != 0))
    return Grid(starts[is_new][1:], run_lengths[is_new], phases[is_new])


def _round_up(nanos: int, period_ns: int, phase_ns: int) -> int:
    return nanos + (phase_ns - nanos) % period_ns


def _offset_stretches(zone: str) -> list[tuple[int, int]]:
    """When each offset from UTC began, and the offset, in nanoseconds. The last entry closes the list."""
    changes, offsets = offset_changes(zone)
    # The margin gives the first and last stretch a regular run, however long the period.
    margin = 3 * _MAX_PERIOD_NS
    begins = [min(changes, default=0) - margin, *changes, max(changes, default=0) + margin]
    return list(zip(begins, [*offsets, offsets[-1]], strict=True))
