"""One schema for all the files of a recording."""

from collections.abc import Sequence

import polars as pl

from replay.errors import SourceError
from replay.sources.inputs import Input, place, reading
from replay.times.ticks import common_datetime

_TEXTS = (pl.String, pl.Categorical, pl.Enum)


def shared_schema(inputs: Sequence[Input], columns: Sequence[str]) -> pl.Schema:
    """The types that `columns` would have if the inputs were one file."""
    return pl.Schema({column: _shared_type(inputs, column) for column in columns})


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Cast the columns whose types are not those of `schema`."""
    casts = [_cast(column, schema[column.name]) for column in frame if column.dtype != schema[column.name]]
    return frame.with_columns(casts) if casts else frame


def _cast(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.null_count() == len(column):
        return pl.Series(column.name, dtype=dtype).clear(len(column))
    return column.cast(dtype)


def _shared_type(inputs: Sequence[Input], column: str) -> pl.DataType:
    holder = next(file for file in inputs if column in file.schema)
    for file in inputs:
        if column not in file.schema:
            raise SourceError(
                f"{file.path} has no column {column!r}, which {holder.path} has. "
                "Name the columns that all the files share with columns=."
            )
    dtype = _widest([file.schema[column] for file in inputs])
    if dtype is not None:
        return dtype
    # A writer has to make up a type for a column that holds nothing.
    filled = [file for file in inputs if _has_values(file, column)] or [holder]
    dtype = filled[0].schema[column]
    for file in filled:
        wider = _widest([dtype, file.schema[column]])
        if wider is None:
            raise SourceError(
                f"Column {column!r}{place(filled[0].path)} is {filled[0].schema[column]}, but that"
                f"{place(file.path)} is {file.schema[column]}. Write the files with one type, "
                "or leave the column out with columns=."
            )
        dtype = wider
    return dtype


def _has_values(file: Input, column: str) -> bool:
    with reading(file.path):
        return any(file.read(range(at, at + 1), [column])[column].count() for at in range(len(file.segment_rows)))


def _widest(dtypes: list[pl.DataType]) -> pl.DataType | None:
    """The type that holds the values of all `dtypes`, or None if they are not of one kind."""
    distinct = [dtype for dtype in dict.fromkeys(dtypes) if dtype != pl.Null] or [pl.Null()]
    if len(distinct) == 1:
        return distinct[0]
    if all(dtype in _TEXTS for dtype in distinct):
        return pl.String()
    if all(dtype.is_numeric() for dtype in distinct):
        empties = [pl.DataFrame(schema={"value": dtype}) for dtype in distinct]
        return pl.concat(empties, how="vertical_relaxed").dtypes[0]
    if times := common_datetime(distinct):
        return times
    lists = [dtype.inner for dtype in distinct if isinstance(dtype, pl.List)]
    if len(lists) == len(distinct):
        inner = _widest([dtype if isinstance(dtype, pl.DataType) else dtype() for dtype in lists])
        return None if inner is None else pl.List(inner)
    return None
