"""From an input's stored rows to segments with known counts and times, reading as little as possible."""

from itertools import pairwise

import polars as pl

from replay.errors import SourceError
from replay.sources.inputs import Input, locating, place
from replay.sources.layout import Layout
from replay.sources.sorting.merge import Segment, bounds_ns, in_time_order, rows_until
from replay.sources.spool import Loader, Spool
from replay.sources.timestamps.readers import TimeReader
from replay.times.durations import MAX_NANOS
from replay.times.faults import ColumnFault

Window = tuple[int | None, int | None]


class TimedInput:
    """Reads an input's rows with real times, without null times, inside a window and in time order."""

    def __init__(self, file: Input, layout: Layout, reader: TimeReader, window: Window, spool: Spool) -> None:
        self._file, self._layout, self._reader, self._spool = file, layout, reader, spool
        self._start_ns = -MAX_NANOS if window[0] is None else window[0]
        self._end_ns = MAX_NANOS if window[1] is None else window[1]
        self._parsed: dict[int, Loader] = {}
        self._unread_bounds: dict[int, tuple[int, int]] = {}
        self._expected: dict[range, tuple[int, int, int]] = {}
        self._order: dict[int, tuple[int, int, int]] = {}
        """By the start of each span that was read: its first and last stored time, and its steps backwards."""
        self.null_rows = 0
        self.first_null = ""
        self.passes_end = False

    def whole(self) -> list[Segment]:
        """An input in memory as one segment, which is read now and held."""
        frame = self._trimmed(self._timed(range(1), is_first_reading=True), range(1))
        times = frame[self._layout.time_column]
        return [Segment(lambda _: frame, range(1), len(times), *bounds_ns(times))] if len(times) else []

    def segments(self) -> list[Segment]:
        """Go by the extremes where they put a segment inside or outside the window, and read the others' times."""
        inside, unknown = self._unread_bounds, []
        for index, extremes in enumerate(self._layout.extremes(self._file)):
            bounds = extremes and self._reader.bounds_ns(*extremes)
            if bounds and self._start_ns <= bounds[0] and bounds[1] <= self._end_ns:
                inside[index] = bounds
            elif bounds and bounds[0] > self._end_ns:
                self.passes_end = True
            elif not bounds or bounds[1] >= self._start_ns:
                unknown.append(index)
        found = [self._measure(span) for span in self._layout.spans(self._file, unknown)]
        for span in self._layout.spans(self._file, list(inside)):
            firsts, lasts = zip(*(inside[index] for index in span), strict=True)
            rows = sum(self._file.segment_rows[span.start : span.stop])
            found.append(Segment(self._read, span, rows, min(firsts), max(lasts)))
        self._expected = {each.span: (each.rows, each.first_ns, each.last_ns) for each in found if each}
        return sorted(filter(None, found), key=lambda segment: segment.span.start)

    def true_end(self, segment: Segment, end: int) -> int:
        """A segment's first (`end` 0) or last (1) time. Statistics only promise to lie at or beyond it."""
        claimed, outermost = (segment.first_ns, segment.last_ns)[end], (min, max)[end]
        if segment.span.start not in self._unread_bounds:
            return claimed
        index = outermost(segment.span, key=lambda at: self._unread_bounds[at][end])
        for span in range(index, index + 1), segment.span:
            times = self._timed(span, self._layout.stored_times)[self._layout.time_column]
            if (found := bounds_ns(times.gather([times.arg_min() or 0, times.arg_max() or 0]))[end]) == claimed:
                break
        return found

    def backward_steps(self) -> int:
        """How many of the rows read so far are earlier than the row before them."""
        spans = [order for _, order in sorted(self._order.copy().items())]
        return sum(steps for *_, steps in spans) + sum(after[0] < before[1] for before, after in pairwise(spans))

    def _measure(self, span: range) -> Segment | None:
        frame = self._timed(span, self._layout.stored_times, is_first_reading=True)
        if self._reader.is_read_once:
            self._parsed[span.start] = self._spool.keep(frame[[self._layout.time_column]])
        times = self._trimmed(frame[[self._layout.time_column]], span).to_series()
        return Segment(self._read, span, len(times), *bounds_ns(times)) if len(times) else None

    def _read(self, span: range) -> pl.DataFrame:
        frame, (rows, first_ns, last_ns) = self._trimmed(self._timed(span), span), self._expected[span]
        times = frame[self._layout.time_column]
        if len(times) != rows or not all(first_ns <= nanos <= last_ns for nanos in bounds_ns(times)):
            raise SourceError(
                f"The statistics of {self._file.path} do not match its times. Rewrite the file, "
                "or pass polars.read_parquet(path, use_statistics=False)."
            )
        return frame

    def _timed(self, span: range, columns: list[str] | None = None, is_first_reading: bool = False) -> pl.DataFrame:
        file, stored = self._file, self._layout.stored_times
        frame, first_row = self._layout.read(file, span, columns), sum(file.segment_rows[: span.start])
        with locating(stored, file.path, first_row):
            try:
                times = (
                    self._parsed[span.start]().to_series() if span.start in self._parsed else self._reader.read(frame)
                )
            except ColumnFault as fault:
                if fault.row is not None:  # Quote the row as it is stored, not as far as it was parsed.
                    values = (frame[name][fault.row] for name in stored)
                    fault.value = " ".join(map(str, values))
                raise
        if is_first_reading and times.has_nulls():
            row = first_row + times.is_null().arg_true()[0]
            self.first_null = self.first_null or f"{file.path or 'the frame'}{place(None, row)}"
            self.null_rows += times.null_count()
        return self._layout.with_times(frame, times)

    def _trimmed(self, frame: pl.DataFrame, span: range) -> pl.DataFrame:
        column = self._layout.time_column
        if frame[column].has_nulls():
            frame = frame.filter(frame[column].is_not_null())
        stored, ordered = frame[column].to_physical(), in_time_order(frame, column)
        if len(stored):
            steps = 0 if ordered is frame else int((stored[1:] < stored[:-1]).sum())
            self._order[span.start] = stored[0], stored[-1], steps
        if (self._start_ns, self._end_ns) == (-MAX_NANOS, MAX_NANOS):
            return ordered
        first, stop = (rows_until(ordered[column], nanos) for nanos in (self._start_ns - 1, self._end_ns))
        self.passes_end |= stop < ordered.height
        return ordered[first:stop]
