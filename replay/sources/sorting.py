"""Putting segments into time order: merged in memory, after a sort on disk if they overlap too much for that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import polars as pl

from replay.sources.spool import Spool
from replay.times.ticks import nanos_per_tick

_MOST_FRAMES_HELD = 6
_FRAMES_SORTED_AT_ONCE = 3
_LEAST_SEGMENT_ROWS = 1024


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a source. A list of segments is in the source's order, which decides ties."""

    read: Callable[[], pl.DataFrame]
    """Reads the rows, stably sorted by time."""
    rows: int
    first_ns: int
    last_ns: int
    """No row lies outside these times, though none need lie on them."""


def in_time_order(frame: pl.DataFrame, time_column: str) -> pl.DataFrame:
    return frame if frame[time_column].is_sorted() else frame.sort(time_column, maintain_order=True)


def rows_until(times: pl.Series, last_ns: int) -> int:
    """How many of the sorted `times` are at or before `last_ns`."""
    ticks, last = times.to_physical(), last_ns // nanos_per_tick(times.dtype)
    if ticks.is_empty() or last < ticks[0]:
        return 0
    return len(ticks) if last >= ticks[-1] else ticks.search_sorted(last, side="right")


def bounds_ns(times: pl.Series) -> tuple[int, int]:
    """The first and last of the sorted `times`."""
    ticks = times.to_physical()
    return ticks[0] * nanos_per_tick(times.dtype), ticks[-1] * nanos_per_tick(times.dtype)


def merge_segments(segments: Sequence[Segment], time_column: str, frame_rows: int) -> Iterator[pl.DataFrame]:
    """Read the segments by their first times, and pass on the rows that no unread segment can precede."""
    if _most_rows_overlapping(segments) > _MOST_FRAMES_HELD * frame_rows:
        segments = list(_cut_on_disk(segments, time_column, _FRAMES_SORTED_AT_ONCE * frame_rows))
    order = sorted(range(len(segments)), key=lambda index: segments[index].first_ns)
    held: dict[int, pl.DataFrame] = {}
    fresh_rows = 0
    for index, upcoming in zip(order, [*order[1:], None], strict=False):
        held[index] = segments[index].read()
        fresh_rows += segments[index].rows
        if upcoming is not None and fresh_rows < frame_rows // 2:
            continue
        fresh_rows = 0
        ready = []
        for position in sorted(held):
            frame = held.pop(position)
            count = frame.height
            if upcoming is not None:
                # Of rows with the same time, those of the earlier segment go first.
                last_ns = segments[upcoming].first_ns - (position > upcoming)
                count = rows_until(frame[time_column], last_ns)
            if count:
                ready.append(frame.head(count))
            if count < frame.height:
                held[position] = frame.slice(count)
        if ready:
            merged = ready[0] if len(ready) == 1 else in_time_order(pl.concat(ready), time_column)
            ready.clear()
            yield from merged.iter_slices(frame_rows) if merged.height > 2 * frame_rows else [merged]


def _most_rows_overlapping(segments: Sequence[Segment]) -> int:
    events = [(segment.first_ns, index, False, segment.rows) for index, segment in enumerate(segments)]
    events += [(segment.last_ns, index, True, -segment.rows) for index, segment in enumerate(segments)]
    return max(accumulate(change for *_, change in sorted(events)), default=0)


def _cut_on_disk(segments: Sequence[Segment], time_column: str, rows_held: int) -> Iterator[Segment]:
    """The same rows in temporary segments so short that merging them holds about `rows_held` rows."""
    spool, ends = Spool(on_disk=True), list(accumulate(segment.rows for segment in segments))
    # The merge holds one short segment of each stretch that is sorted here.
    short_rows = max(rows_held // (ends[-1] // rows_held + 1), min(_LEAST_SEGMENT_ROWS, rows_held))
    for _, stretch in groupby(zip(segments, ends, strict=True), lambda pair: (pair[1] - 1) // rows_held):
        frame = in_time_order(pl.concat(segment.read() for segment, _ in stretch), time_column)
        for rows in frame.iter_slices(short_rows):
            yield Segment(spool.keep(rows), rows.height, *bounds_ns(rows[time_column]))
        del frame, rows
