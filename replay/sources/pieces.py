"""From a source's groups of rows to pieces with exact counts and bounds, reading as little as possible."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from replay.errors import SourceError
from replay.sources.layout import Layout, first_row
from replay.sources.ordering import Piece, bounds_ns, in_time_order, rows_until
from replay.sources.parts import Part, place
from replay.times.column import TimeReader

Bounds = tuple[int | None, int | None]


@dataclass
class _Run:
    """Consecutive groups of one part, and what of them lies in the window."""

    part: Part
    groups: range
    rows: int
    first_ns: int
    last_ns: int


class Cutter:
    """Reads a source's rows with real times, without null times, inside a window and in time order."""

    def __init__(self, layout: Layout, reader: TimeReader, window: Bounds) -> None:
        self._layout = layout
        self._reader = reader
        self._start_ns, self._end_ns = window
        self.null_rows = 0
        self.first_null = ""
        """Where the first null time is."""
        self.passes_end = False
        """Whether any row lies after the window."""

    def read_once(self, part: Part, groups: range, columns: list[str] | None = None) -> pl.DataFrame:
        """Read groups for the first time, which counts their null times."""
        frame = self._timed(part, groups, columns)
        times = frame[self._layout.time_column]
        if times.has_nulls() and not self.null_rows:
            row = first_row(part, groups) + times.is_null().arg_true()[0]
            self.first_null = f"{part.path or 'the frame'}{place(None, row)}"
        self.null_rows += times.null_count()
        return self._trimmed(frame)

    def pieces(self, piece_rows: int) -> list[Piece]:
        runs: list[_Run] = []
        for part, group, extremes in self._layout.groups():
            run = self._measure(part, group, self._reader.bounds_ns(*extremes) if extremes else None)
            if run is None:
                continue
            last = runs[-1] if runs else None
            # Fewer and larger reads are faster.
            if last and last.part is part and last.groups.stop == group.start and last.rows + run.rows <= piece_rows:
                last.groups = range(last.groups.start, group.stop)
                last.rows += run.rows
                last.first_ns, last.last_ns = min(last.first_ns, run.first_ns), max(last.last_ns, run.last_ns)
            else:
                runs.append(run)
        return [Piece(run.rows, run.first_ns, run.last_ns, partial(self._read_run, run)) for run in runs]

    def _measure(self, part: Part, group: range, known: tuple[int, int] | None) -> _Run | None:
        if known:
            first_ns, last_ns = known
            start_ns = first_ns if self._start_ns is None else self._start_ns
            end_ns = last_ns if self._end_ns is None else self._end_ns
            self.passes_end |= last_ns > end_ns
            if last_ns < start_ns or end_ns < first_ns:
                return None
            if start_ns <= first_ns and last_ns <= end_ns:
                return _Run(part, group, part.group_rows[group.start], first_ns, last_ns)
        times = self.read_once(part, group, self._layout.time_inputs)[self._layout.time_column]
        return _Run(part, group, len(times), *bounds_ns(times)) if len(times) else None

    def _read_run(self, run: _Run) -> pl.DataFrame:
        frame = self._trimmed(self._timed(run.part, run.groups))
        times = frame[self._layout.time_column]
        if len(times) != run.rows or bounds_ns(times) != (run.first_ns, run.last_ns):
            raise SourceError(
                f"{run.part.path} has changed since add_table, or its statistics are wrong. "
                "Add it again once it is complete, or rewrite it."
            )
        return frame

    def _timed(self, part: Part, groups: range, columns: list[str] | None = None) -> pl.DataFrame:
        frame = self._layout.read(part, groups, columns)
        with self._layout.locating_times(part, groups):
            return self._layout.with_times(frame, self._reader.read(frame))

    def _trimmed(self, frame: pl.DataFrame) -> pl.DataFrame:
        column = self._layout.time_column
        if frame[column].has_nulls():
            frame = frame.filter(frame[column].is_not_null())
        frame = in_time_order(frame, column)
        if self._end_ns is not None:
            rows = rows_until(frame[column], self._end_ns)
            self.passes_end |= rows < frame.height
            frame = frame.head(rows)
        if self._start_ns is not None:
            frame = frame.slice(rows_until(frame[column], self._start_ns - 1))
        return frame
