"""Which columns are read from a source's parts, and what becomes of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import polars as pl

from replay.errors import SourceError, require_column
from replay.sources.parts import Extremes, Part, Request, locating, reading
from replay.sources.schemas import conform, shared_schema
from replay.sources.time_column import find_time_columns

_SAMPLE_ROWS = 20


class Layout:
    """The parts of a source, seen as one table of the wanted columns."""

    def __init__(self, parts: Sequence[Part], request: Request) -> None:
        # A file without rows says nothing reliable about its columns.
        self.parts = [part for part in parts if any(part.group_rows)] or [max(parts, key=lambda part: len(part.schema))]
        first = self.parts[0]
        subject = str(first.path or "The source")
        self.time_inputs: list[str] = []
        self.time_column = ""
        if request.time_columns:
            self.time_inputs, self.time_column = find_time_columns(
                request.time_columns, first.schema, self._sample, subject
            )
        available = list(dict.fromkeys(name for part in self.parts for name in part.schema))
        wanted = available
        if request.columns is not None:
            known = [*available, self.time_column] if self.time_column else available
            named = [require_column(name, dict.fromkeys(known), subject, SourceError) for name in request.columns]
            unnamed_times = [name for name in self.time_inputs if name not in named]
            wanted = [name for name in dict.fromkeys(unnamed_times + named) if name in available]
        self.schema = shared_schema(self.parts, wanted)

    def read(self, part: Part, groups: range, columns: list[str] | None = None) -> pl.DataFrame:
        with reading(part.path):
            return conform(part.read(groups, columns or self.schema.names()), self.schema)

    def with_times(self, frame: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
        """`frame` with `times` as its time column."""
        if len(self.time_inputs) == 1 and self.time_inputs[0] != self.time_column:
            frame = frame.rename({self.time_inputs[0]: self.time_column})
        if self.time_column in frame:
            return frame.clone().replace_column(frame.get_column_index(self.time_column), times.alias(self.time_column))
        return pl.DataFrame([times.alias(self.time_column), *frame])

    def groups(self) -> Iterator[tuple[Part, range, Extremes | None]]:
        """Each group that has rows, with its stored time extremes if they are known without reading."""
        for part, extremes in zip(self.parts, self._extremes, strict=True):
            for index, rows in enumerate(part.group_rows):
                if rows:
                    yield part, range(index, index + 1), extremes[index] if extremes else None

    def survey(self) -> Iterator[pl.DataFrame]:
        """The stored time columns, group by group. Known extremes of integers save reading them."""
        column = self.time_inputs[0]
        for part, group, extremes in self.groups():
            if extremes and self.schema[column].is_integer():
                yield pl.DataFrame({column: extremes}, {column: self.schema[column]})
            else:
                yield self.read(part, group, self.time_inputs)

    @contextmanager
    def locating_times(self, part: Part, groups: range) -> Iterator[None]:
        with locating(self.time_inputs, part.path, first_row(part, groups)):
            yield

    @cached_property
    def _extremes(self) -> list[Sequence[Extremes | None] | None]:
        column = self.time_inputs[0]
        return [
            part.extremes(column)
            if part.extremes and len(self.time_inputs) == 1 and part.schema[column] == self.schema[column]
            else None
            for part in self.parts
        ]

    def _sample(self) -> pl.DataFrame:
        first = self.parts[0]
        if not any(first.group_rows):
            return first.schema.to_frame()
        with reading(first.path):
            return first.read(range(1), first.schema.names()).head(_SAMPLE_ROWS)


def first_row(part: Part, groups: range) -> int:
    return sum(part.group_rows[: groups.start])
