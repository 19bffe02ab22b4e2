"""From an input's stored rows to segments with known counts and times, reading as little as possible."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise

import polars as pl

from replay.errors import SourceError
from replay.sources.inputs import Extremes, Input, locating, place, reading
from replay.sources.layout import Layout
from replay.sources.sharing import guarded
from replay.sources.sorting import Segment, bounds_ns, in_time_order, rows_until
from replay.sources.spool import Loader, Spool
from replay.sources.timestamps.readers import TimeReader
from replay.times.durations import MAX_NANOS
from replay.times.faults import ColumnFault
from replay.times.zones import require_ruled


class TimedInput:
    """Reads an input's rows with real times, without null times, inside a window and in time order."""

    reader: TimeReader
    """Chosen from the surveys of all the inputs."""

    def __init__(self, file: Input, layout: Layout, spool: Spool) -> None:
        self.file, self._layout, self._spool = file, layout, spool
        self.start_ns, self.end_ns = -MAX_NANOS, MAX_NANOS
        self.passes_end = False
        self.nulls: dict[str, int] = {}
        """How many null times each span has, by the place of its first."""
        self._starts = [0, *accumulate(file.segment_rows)]
        self._parsed: dict[int, Loader] = {}
        self._order: dict[int, tuple[int, int, int]] = {}
        """By the start of each span that was read: its first and last stored time, and its steps backwards."""
        column, *others = layout.stored_times
        with reading(file.path):
            is_as_stored = not others and file.schema[column] == layout.schema[column]
            known = file.extremes(column) if file.extremes and is_as_stored else None
        self._extremes: Sequence[Extremes | None] = known or [None] * len(file.segment_rows)

    def survey(self, column: str, extremes_suffice: bool) -> Iterator[pl.Series]:
        """A stored time column, frame by frame. If allowed, known extremes stand in for integers."""
        if extremes_suffice and self._layout.schema[column].is_integer() and all(self._extremes):
            yield pl.Series([bound for pair in self._extremes for bound in pair or ()], dtype=self.file.schema[column])
        else:
            spans = self._spans(range(len(self._extremes)))
            yield from (self._layout.read(self.file, span, [column]).to_series() for span in spans)

    def whole(self) -> tuple[list[Segment], Callable[[], None]]:
        """A frame of the user's as one segment, which is read now and held, and the check that it is unchanged."""
        frame, require_unchanged = guarded(self._read(range(1)), may_share=not self.file.is_mutable)
        times = frame[self._layout.time_column]
        return [Segment(lambda: frame, len(times), *bounds_ns(times))] if len(times) else [], require_unchanged

    def claimed_bounds(self) -> dict[int, Extremes]:
        """Bounds on the times of each stored segment whose extremes tell them."""
        bounds = {index: pair and self.reader.bounds_ns(*pair) for index, pair in enumerate(self._extremes)}
        return {index: pair for index, pair in bounds.items() if pair}

    def true_bounds(self, index: int) -> Extremes:
        times = self._timed(range(index, index + 1), self._layout.stored_times)[self._layout.time_column]
        return bounds_ns(times.gather([times.arg_min() or 0, times.arg_max() or 0]))

    def is_inside(self, bounds: Extremes) -> bool:
        return self.start_ns <= bounds[0] and bounds[1] <= self.end_ns

    def segments(self, bounds: dict[int, Extremes]) -> list[Segment]:
        """Go by `bounds` where they put a segment inside or outside the window, and read the others' times."""
        inside = [index for index, pair in bounds.items() if self.is_inside(pair)]
        outside = [index for index, (first, last) in bounds.items() if last < self.start_ns or first > self.end_ns]
        self.passes_end = any(first > self.end_ns for first, _ in bounds.values())
        found = {}
        for span in self._spans(sorted(set(range(len(self._extremes))) - {*inside, *outside})):
            if len(times := self._read(span, self._layout.stored_times)[self._layout.time_column]):
                found[span] = len(times), *bounds_ns(times)
        for span in self._spans(inside):
            firsts, lasts = zip(*(bounds[index] for index in span), strict=True)
            found[span] = self._starts[span.stop] - self._starts[span.start], min(firsts), max(lasts)
        spans = sorted(found, key=lambda span: span.start)
        return [Segment(partial(self._read_expecting, span, *found[span]), *found[span]) for span in spans]

    def backward_steps(self) -> int:
        """How many of the rows read so far are earlier than the row before them."""
        spans = [order for _, order in sorted(self._order.copy().items())]
        return sum(steps for *_, steps in spans) + sum(after[0] < before[1] for before, after in pairwise(spans))

    def _spans(self, indices: Iterable[int]) -> Iterator[range]:
        """The given segments, with neighbours joined up to the size of a frame, since larger reads are faster."""
        starts, size = self._starts, self._layout.frame_rows
        # An index less its position in the list is the same for neighbours.
        for _, pairs in groupby(enumerate(indices), lambda at: (at[1] - at[0], (starts[at[1] + 1] - 1) // size)):
            joined = [index for _, index in pairs]
            if starts[joined[0]] < starts[joined[-1] + 1]:
                yield range(joined[0], joined[-1] + 1)

    def _read_expecting(self, span: range, rows: int, first_ns: int, last_ns: int) -> pl.DataFrame:
        frame = self._read(span)
        times = frame[self._layout.time_column]
        if len(times) != rows or not all(first_ns <= nanos <= last_ns for nanos in bounds_ns(times)):
            raise SourceError(
                f"The statistics of {self.file.path} do not match its times. Rewrite the file, "
                "or pass polars.read_parquet(path, use_statistics=False)."
            )
        return frame

    def _read(self, span: range, columns: list[str] | None = None) -> pl.DataFrame:
        frame, column = self._timed(span, columns), self._layout.time_column
        if frame[column].has_nulls():
            row = self._starts[span.start] + frame[column].is_null().arg_true()[0]
            self.nulls[f"{self.file.path or 'the frame'}{place(None, row)}"] = frame[column].null_count()
            frame = frame.filter(frame[column].is_not_null())
        stored, ordered = frame[column].to_physical(), in_time_order(frame, column)
        if len(stored):
            steps = 0 if ordered is frame else int((stored[1:] < stored[:-1]).sum())
            self._order[span.start] = stored[0], stored[-1], steps
        if self.is_inside((-MAX_NANOS, MAX_NANOS)):
            return ordered
        first, stop = (rows_until(ordered[column], nanos) for nanos in (self.start_ns - 1, self.end_ns))
        self.passes_end |= stop < ordered.height
        return ordered[first:stop]

    def _timed(self, span: range, columns: list[str] | None) -> pl.DataFrame:
        frame, stored = self._layout.read(self.file, span, columns), self._layout.stored_times
        if span.start in self._parsed:
            return self._layout.with_times(frame, self._parsed[span.start]().to_series())
        with locating(stored, self.file.path, self._starts[span.start]):
            try:
                times = self.reader.read(frame)
                require_ruled(times)
            except ColumnFault as fault:
                if fault.row is not None:  # Quote the row as it is stored, not as far as it was parsed.
                    fault.value = " ".join(str(frame[name][fault.row]) for name in stored)
                raise
        if columns and self.reader.is_read_once:
            self._parsed[span.start] = self._spool.keep(times.to_frame())
        return self._layout.with_times(frame, times)


def segments_of(inputs: Sequence[TimedInput]) -> list[Segment]:
    """The segments of all the inputs. The outermost bounds are the first and last times themselves."""
    bounds = {each: each.claimed_bounds() for each in inputs}
    inside = [(each, index) for each in inputs for index, pair in bounds[each].items() if each.is_inside(pair)]
    # Statistics only promise to lie at or beyond the values, so segments are read until the outermost has been.
    unread = set(inside)
    for end, outermost in enumerate((min, max)):
        while inside and (found := outermost(inside, key=lambda at: bounds[at[0]][at[1]][end])) in unread:
            unread.remove(found)
            bounds[found[0]][found[1]] = found[0].true_bounds(found[1])
    return [segment for each in inputs for segment in each.segments(bounds[each])]
