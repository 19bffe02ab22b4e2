"""Frames of pandas, polars and Arrow, as polars frames that their owner cannot change."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import polars as pl
import pyarrow as pa

from replay.errors import SourceError
from replay.sources.parts import Request, reading

UNNAMED_INDEX = "__index_level_0__"
_FIXED_OFFSET = re.compile(r"[+-]\d\d:?\d\d")


def is_instance(source: object, module: str, class_name: str) -> bool:
    """`isinstance` without the import: nobody holds an object of a library that is not loaded."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], class_name))


def time_index_name(source: Any, unless_column: str) -> str | None:
    """The name of a pandas frame's DatetimeIndex, unless the frame has the given column."""
    if not is_instance(source, "pandas", "DataFrame") or source.index.dtype.kind != "M":
        return None
    has_column = any(str(name).casefold() == unless_column.casefold() for name in source.columns)
    return None if has_column or source.index.name is None else str(source.index.name)


def private_frame(source: Any, request: Request) -> pl.DataFrame:
    """The rows of a frame or Arrow stream."""
    if isinstance(source, pl.DataFrame):
        return source.clone()
    with reading(None):
        if is_instance(source, "pandas", "DataFrame"):
            return from_arrow(_pandas_as_arrow(source, request))
        if hasattr(source, "__arrow_c_stream__"):
            return from_arrow(pa.table(source))
    raise SourceError(
        f"A {type(source).__name__} cannot be replayed. Pass a pandas or polars frame, an Arrow table, "
        "stream or dataset, a DuckDB relation, or the path of a file or folder."
    )


def from_arrow(table: pa.Table) -> pl.DataFrame:
    """Convert without copying where the layouts agree."""
    require_distinct(table.column_names)
    for index, field in enumerate(table.schema):
        if has_fixed_offset(field):
            in_utc = table.column(index).cast(pa.timestamp(field.type.unit, "UTC"))
            table = table.set_column(index, field.name, in_utc)
    frame = pl.from_arrow(table, rechunk=False)
    assert isinstance(frame, pl.DataFrame)
    for position, column in enumerate(table.columns):
        series = frame.to_series(position)
        if series.dtype == pl.Categorical and column.type.ordered and column.num_chunks:
            levels = column.unify_dictionaries().chunk(0).dictionary.to_pylist()
            frame.replace_column(position, series.cast(pl.String).cast(pl.Enum(levels)))
    return frame


def has_fixed_offset(field: pa.Field) -> bool:
    """polars knows zones by name alone, so times with an offset such as +05:30 are shown in UTC."""
    return pa.types.is_timestamp(field.type) and bool(_FIXED_OFFSET.fullmatch(field.type.tz or ""))


def require_distinct(names: Iterable[str], where: str = "") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SourceError(f"{count} columns{where} are named {name!r}. Give each its own name.")


def _pandas_as_arrow(frame: Any, request: Request) -> pa.Table:
    columns = [(str(name), values) for name, values in frame.items()]
    taken = {name.casefold() for name, _ in columns}
    lacks_time = any(name.casefold() not in taken for name in request.time_columns)
    levels = []
    for position, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(position)
        if name is not None and str(name).casefold() not in taken:
            levels.append((str(name), level))
        elif name is None and lacks_time and level.dtype.kind == "M":
            levels.append((UNNAMED_INDEX, level))
    require_distinct(name for name, _ in levels + columns)
    by_name = dict(levels + columns)
    return pa.table({name: _copied(name, by_name[name]) for name in request.narrow(list(by_name))})


def _copied(name: str, values: Any) -> pa.Array:
    try:
        # Arrow would otherwise share NumPy's buffers, which pandas changes in place.
        array = pa.array(values.copy(deep=True), from_pandas=True)
        if values.dtype == object and pa.types.is_timestamp(array.type):
            # Arrow reads Timestamp objects to the microsecond only.
            exact = sys.modules["pandas"].to_datetime(values, utc=array.type.tz is not None)
            return pa.array(exact).cast(pa.timestamp(exact.array.unit, array.type.tz))
        return array
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise SourceError(
            f"Column {name!r} has no one Arrow type: {error}. Convert it with astype(), or leave it out with columns=."
        ) from error
