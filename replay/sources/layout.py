"""A source's inputs as one table: which columns are read, in which types, and which hold the time."""

import re
from collections.abc import Sequence

import polars as pl

from replay.errors import SourceError, require_column
from replay.sources.formats.frames import UNNAMED_INDEX
from replay.sources.inputs import Input, Request, frame_rows, place
from replay.sources.long_integers import first_rounded
from replay.times.ticks import common_datetime

DEFAULT_TIME_COLUMN = "Timestamp"

# What pandas and DuckDB call an index or a first column that has no name.
_UNNAMED = re.compile(rf"|column0+|Unnamed: 0|{UNNAMED_INDEX}")
_TIME_NAME = re.compile(r"time|date|epoch|stamp|(^|_)(ts|dt)($|_)|_(at|on)$", re.IGNORECASE)
_TIME_TEXT = r"\d:\d\d|\d[-/.]\w+[-/.]\d"
_SAMPLE_ROWS = 20


class Layout:
    def __init__(self, inputs: Sequence[Input], request: Request) -> None:
        # A file without rows says nothing reliable about its columns.
        self.inputs = [file for file in inputs if any(file.segment_rows)] or [max(inputs, key=lambda f: len(f.schema))]
        self.stored_times = [_time_column(name, self.inputs[0]) for name in request.time_columns]
        """The one or two columns that `time_column` is made from."""
        self.time_column = self.stored_times[-1] if self.stored_times else ""
        if len(self.stored_times) > 1 and DEFAULT_TIME_COLUMN not in self.inputs[0].schema:
            self.time_column = DEFAULT_TIME_COLUMN
        elif len(self.stored_times) == 1 and _UNNAMED.fullmatch(self.time_column):
            self.time_column = request.time_columns[0] or DEFAULT_TIME_COLUMN
        wanted = available = list(dict.fromkeys(name for file in self.inputs for name in file.schema))
        if request.columns is not None:
            known = dict.fromkeys([*available, self.time_column] if self.time_column else available)
            subject = str(self.inputs[0].path or "The source")
            named = [require_column(name, known, subject, SourceError) for name in request.columns]
            unnamed_times = [name for name in self.stored_times if name not in named]
            wanted = [name for name in unnamed_times + named if name in available]
        self.schema = pl.Schema({name: self._shared_type(name) for name in wanted})
        self.frame_rows = frame_rows(self.schema, max(file.row_bytes for file in self.inputs))

    def read(self, file: Input, span: range, columns: list[str] | None = None) -> pl.DataFrame:
        frame = file.read(span, columns or self.schema.names())
        for name, dtype in frame.schema.items():
            if dtype != self.schema[name]:
                frame = frame.with_columns(_widened(frame[name], self.schema[name], file))
        return frame

    def with_times(self, frame: pl.DataFrame, times: pl.Series) -> pl.DataFrame:
        """`frame` with `times` as its time column."""
        if len(self.stored_times) == 1 and self.stored_times[0] != self.time_column:
            frame = frame.rename({self.stored_times[0]: self.time_column})
        if self.time_column in frame:
            return frame.clone().replace_column(frame.get_column_index(self.time_column), times.alias(self.time_column))
        return pl.DataFrame([times.alias(self.time_column), *frame])

    def _shared_type(self, column: str) -> pl.DataType:
        """The type that a column would have if the inputs were one file."""
        holder = next(file for file in self.inputs if column in file.schema)
        if lacking := next((file for file in self.inputs if column not in file.schema), None):
            raise SourceError(
                f"{lacking.path} has no column {column!r}, which {holder.path} has. "
                "Name the columns that all the files share with columns=."
            )
        if dtype := _widest([file.schema[column] for file in self.inputs]):
            return dtype
        # A writer has to make up a type for a column that holds nothing.
        first, *others = [file for file in self.inputs if _has_values(file, column)] or [holder]
        if dtype := _widest([file.schema[column] for file in (first, *others)]):
            return dtype
        odd = next((file for file in others if not _widest([first.schema[column], file.schema[column]])), others[-1])
        raise SourceError(
            f"Column {column!r}{place(first.path)} is {first.schema[column]}, but that{place(odd.path)} is "
            f"{odd.schema[column]}. Write the files with one type, or leave the column out with columns=."
        )


def _widened(values: pl.Series, dtype: pl.DataType, file: Input) -> pl.Series:
    if not values.count():  # An empty column's type is made up, and may have no cast to the others'.
        return pl.Series(values.name, dtype=dtype).clear(len(values))
    if integer := first_rounded(values, dtype):
        raise SourceError(
            f"Column {values.name!r}{place(file.path)} holds {integer}, which the floats of the other files would"
            " round. Write the files with one type, or leave the column out with columns=."
        )
    return values.cast(dtype)


def _has_values(file: Input, column: str) -> bool:
    return any(file.read(range(at, at + 1), [column])[column].count() for at in range(len(file.segment_rows)))


def _widest(dtypes: list[pl.DataType]) -> pl.DataType | None:
    """The type that holds the values of all `dtypes`, or None if they are not of one kind."""
    distinct = [dtype for dtype in dict.fromkeys(dtypes) if dtype != pl.Null] or [pl.Null()]
    if len(distinct) == 1:
        return distinct[0]
    if all(dtype in (pl.String, pl.Categorical, pl.Enum) for dtype in distinct):
        return pl.String()
    if all(dtype.is_numeric() for dtype in distinct):
        return pl.concat([pl.DataFrame(schema={"": dtype}) for dtype in distinct], how="vertical_relaxed").dtypes[0]
    if all(dtype == pl.List for dtype in distinct):
        inner = _widest([dtype.inner for dtype in distinct])  # type: ignore[attr-defined]
        return inner and pl.List(inner)
    return common_datetime(distinct)


def _time_column(name: str, file: Input) -> str:
    """The column of that name in any letter case, or else an unnamed one that holds times."""
    alike = [column for column in file.schema if column.casefold() == name.casefold()]
    if name in alike or len(alike) == 1:
        return name if name in alike else alike[0]
    sample = file.read(range(1), file.schema.names()) if any(file.segment_rows) else file.schema.to_frame()
    holding_times = [column.name for column in sample.head(_SAMPLE_ROWS) if _holds_times(column)]
    for column in filter(_UNNAMED.fullmatch, holding_times):
        if name == DEFAULT_TIME_COLUMN or _UNNAMED.fullmatch(name) or column == UNNAMED_INDEX:
            return column
    try:
        return require_column(name, file.schema, str(file.path or "The source"), SourceError)
    except SourceError as error:
        likely = [f"ts_column={each!r}" for each in file.schema if each in holding_times or _TIME_NAME.search(each)]
        advice = " or ".join(likely) or "its name as ts_column="
        raise SourceError(f"{error} To name the time column, pass {advice}.") from None


def _holds_times(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.count() > 0 and column.str.contains(_TIME_TEXT).all()
    return column.dtype in (pl.Datetime, pl.Date, pl.Time)
