"""Frames of pandas, polars and Arrow, as polars frames."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import polars as pl
import pyarrow as pa

from replay.errors import SourceError
from replay.sources.inputs import Input, Request

UNNAMED_INDEX = "__index_level_0__"

# polars knows zones by name alone. These have the offsets, in minutes, that are not whole hours.
_ZONES_BY_OFFSET = {
    -570: "Pacific/Marquesas",
    -210: "America/St_Johns",
    -150: "America/St_Johns",
    210: "Asia/Tehran",
    270: "Asia/Kabul",
    330: "Asia/Kolkata",
    345: "Asia/Kathmandu",
    390: "Asia/Yangon",
    525: "Australia/Eucla",
    570: "Australia/Darwin",
    630: "Australia/Adelaide",
    765: "Pacific/Chatham",
    825: "Pacific/Chatham",
    **{60 * hours: f"Etc/GMT{-hours:+}" if hours else "UTC" for hours in range(-12, 15)},
}


def is_instance(source: object, module: str, class_name: str) -> bool:
    """`isinstance` without the import: nobody holds an object of a library that is not loaded."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], class_name))


def time_index_name(source: Any, unless_column: str) -> str | None:
    """The name of a pandas frame's DatetimeIndex, unless the frame has the given column."""
    if not is_instance(source, "pandas", "DataFrame") or source.index.dtype.kind != "M":
        return None
    has_column = any(str(name).casefold() == unless_column.casefold() for name in source.columns)
    return None if has_column or source.index.name is None else str(source.index.name)


def open_frame(source: Any, request: Request) -> Input:
    """A frame or Arrow stream."""
    if is_pandas := is_instance(source, "pandas", "DataFrame"):
        frame = from_arrow(_pandas_as_arrow(source, request), request)
    elif hasattr(source, "__arrow_c_stream__"):
        frame = source if isinstance(source, pl.DataFrame) else from_arrow(_read_stream(source), request)
    else:
        raise SourceError(
            f"A {type(source).__name__} cannot be replayed. Pass a pandas or polars frame, an Arrow table, "
            "stream or dataset, a DuckDB relation, or the path of a file or folder."
        )
    return Input(None, frame.schema, [frame.height], lambda _, names: frame[names], is_frame=True, is_mutable=is_pandas)


def _read_stream(source: Any) -> pa.Table:
    try:
        return pa.table(source)
    except pa.ArrowInvalid as error:
        if "non-struct" not in str(error):
            raise
        raise SourceError(
            f"This {type(source).__name__} is one column, not a table. Pass a frame that holds it, such as"
            " frame[['Timestamp', 'Price']] or series.to_frame()."
        ) from None


def from_arrow(table: pa.Table, request: Request) -> pl.DataFrame:
    """Convert without copying where the layouts agree."""
    require_distinct(table.column_names)
    offsets = {
        at: minutes for at, field in enumerate(table.schema) if (minutes := fixed_offset_minutes(field)) is not None
    }
    for position, minutes in offsets.items():
        field = table.field(position)
        named = pa.timestamp(field.type.unit, _ZONES_BY_OFFSET.get(minutes, "UTC"))
        table = table.set_column(position, field.name, table.column(position).cast(named))
    frame = pl.from_arrow(table, rechunk=False)
    assert isinstance(frame, pl.DataFrame)
    for position, column in enumerate(table.columns):
        series = frame.to_series(position)
        if series.dtype == pl.Categorical and column.type.ordered and column.num_chunks:
            levels = column.unify_dictionaries().chunk(0).dictionary.to_pylist()
            frame.replace_column(position, series.cast(pl.String).cast(pl.Enum(levels)))
        elif offsets.get(position, 0) % 60 and request.zone is None:
            shown = (series.dt.base_utc_offset() + series.dt.dst_offset()).dt.total_minutes()
            if (shown != offsets[position]).any():
                raise SourceError(
                    f"Column {series.name!r} is at a fixed offset that no named zone keeps on its dates, and polars "
                    "knows only named zones. Name the zone to show the times in, such as tz='UTC'."
                )
    return frame


def fixed_offset_minutes(field: pa.Field) -> int | None:
    match = pa.types.is_timestamp(field.type) and re.fullmatch(r"([+-])(\d\d):?(\d\d)", field.type.tz or "")
    return int(match[1] + "1") * (60 * int(match[2]) + int(match[3])) if match else None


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
    return pa.table({name: _as_arrow(name, by_name[name]) for name in request.narrow(list(by_name))})


def _as_arrow(name: str, values: Any) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
        if values.dtype == object and pa.types.is_timestamp(array.type):
            # Arrow reads Timestamp objects to the microsecond only.
            exact = sys.modules["pandas"].to_datetime(values, utc=array.type.tz is not None)
            return pa.array(exact).cast(pa.timestamp(exact.array.unit, array.type.tz))
        return array
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise SourceError(
            f"Column {name!r} has no one Arrow type: {error}. Convert it with astype(), or leave it out with columns=."
        ) from error
