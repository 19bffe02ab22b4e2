"""Which columns are read from a source's inputs, and what becomes of them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import polars as pl

from replay.errors import SourceError, require_column
from replay.sources.inputs import Extremes, Input, Request, frame_rows, reading
from replay.sources.schemas import conform, shared_schema
from replay.sources.timestamps.finding import find_time_columns

_SAMPLE_ROWS = 20


class Layout:
    """The inputs of a source, seen as one table of the wanted columns."""

    def __init__(self, inputs: Sequence[Input], request: Request) -> None:
        # A file without rows says nothing reliable about its columns.
        self.inputs = [file for file in inputs if any(file.segment_rows)] or [max(inputs, key=lambda f: len(f.schema))]
        subject = str(self.inputs[0].path or "The source")
        self.stored_times: list[str] = []
        """The one or two columns that `time_column` is made from."""
        self.time_column = ""
        if request.time_columns:
            self.stored_times, self.time_column = find_time_columns(
                request.time_columns, self.inputs[0].schema, self._sample, subject
            )
        wanted = available = list(dict.fromkeys(name for file in self.inputs for name in file.schema))
        if request.columns is not None:
            known = [*available, self.time_column] if self.time_column else available
            named = [require_column(name, dict.fromkeys(known), subject, SourceError) for name in request.columns]
            unnamed_times = [name for name in self.stored_times if name not in named]
            wanted = [name for name in dict.fromkeys(unnamed_times + named) if name in available]
        self.schema = shared_schema(self.inputs, wanted)
        self.frame_rows = frame_rows(self.schema, max(file.row_bytes for file in self.inputs))
        self._extremes: dict[Input, Sequence[Extremes | None]] = {}

    def read(self, file: Input, span: range, columns: list[str] | None = None) -> pl.DataFrame:
        with reading(file.path):
            return conform(file.read(span, columns or self.schema.names()), self.schema)

    def with_times(self, frame: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
        """`frame` with `times` as its time column."""
        if len(self.stored_times) == 1 and self.stored_times[0] != self.time_column:
            frame = frame.rename({self.stored_times[0]: self.time_column})
        if self.time_column in frame:
            return frame.clone().replace_column(frame.get_column_index(self.time_column), times.alias(self.time_column))
        return pl.DataFrame([times.alias(self.time_column), *frame])

    def extremes(self, file: Input) -> Sequence[Extremes | None]:
        """Bounds on the stored times of each segment, where they are known without reading it."""
        if file not in self._extremes:
            column, *others = self.stored_times
            is_as_stored = not others and file.schema[column] == self.schema[column]
            with reading(file.path):
                known = file.extremes(column) if file.extremes and is_as_stored else None
            self._extremes[file] = known or [None] * len(file.segment_rows)
        return self._extremes[file]

    def spans(self, file: Input, indices: Sequence[int]) -> Iterator[range]:
        """The given segments, with neighbours joined up to the size of a frame, since larger reads are faster."""
        ends = list(accumulate(file.segment_rows))
        # An index less its position in the list is the same for neighbours.
        for _, pairs in groupby(enumerate(indices), lambda at: (at[1] - at[0], (ends[at[1]] - 1) // self.frame_rows)):
            joined = [index for _, index in pairs]
            if any(file.segment_rows[index] for index in joined):
                yield range(joined[0], joined[-1] + 1)

    def survey(self, inputs: Sequence[Input], extremes_suffice: bool = False) -> Iterator[pl.DataFrame]:
        """The stored time columns, frame by frame. If allowed, known extremes stand in for integers."""
        column = self.stored_times[0]
        for file in inputs:
            if extremes_suffice and self.schema[column].is_integer() and all(self.extremes(file)):
                bounds = [bound for pair in self.extremes(file) for bound in pair or ()]
                yield pl.DataFrame({column: bounds}, {column: self.schema[column]})
            else:
                spans = self.spans(file, range(len(file.segment_rows)))
                yield from (self.read(file, span, self.stored_times) for span in spans)

    def _sample(self) -> pl.DataFrame:
        first = self.inputs[0]
        if not any(first.segment_rows):
            return first.schema.to_frame()
        with reading(first.path):
            return first.read(range(1), first.schema.names()).head(_SAMPLE_ROWS)
