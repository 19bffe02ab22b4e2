"""Converts between polars and the other kinds of frame that users work with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import polars as pl
import pyarrow as pa

from replay.errors import QueryError, SettingError, short_repr

if TYPE_CHECKING:
    import pandas as pd

Format = Literal["polars", "pandas", "arrow"]


def with_arrow_types(frame: pl.DataFrame) -> pl.DataFrame:
    """Arrow has no 128-bit integers."""
    wide = [name for name, dtype in zip(frame.columns, frame.dtypes, strict=True) if dtype in (pl.Int128, pl.UInt128)]
    return frame.cast(dict.fromkeys(wide, pl.Decimal(38, 0))) if wide else frame


def to_arrow(frame: pl.DataFrame) -> pa.Table:
    return with_arrow_types(frame).to_arrow()


def to_pandas(frame: pl.DataFrame) -> "pd.DataFrame":
    """A frame with memory of its own. Integers and booleans beside nulls get pandas' nullable types."""
    import pandas as pd

    frame, exact = with_arrow_types(frame), {}
    for position, series in enumerate(frame):
        dtype = series.dtype
        if (dtype.is_integer() or dtype == pl.Boolean) and series.has_nulls():
            nullable = pd.api.types.pandas_dtype("boolean" if dtype == pl.Boolean else str(dtype))
            exact[position, series.name] = nullable.__from_arrow__(series.to_arrow())
        elif dtype == pl.Time or (dtype.is_nested() and not _is_list_of_numbers(series)):
            # As NumPy objects these would lose large integers and nanoseconds.
            exact[position, series.name] = pd.arrays.ArrowExtensionArray(series.to_arrow())
    plain = frame.clone()
    for _, name in exact:
        plain.drop_in_place(name)
    result = plain.to_pandas() if plain.width else pd.DataFrame(index=range(frame.height))
    for (position, name), values in exact.items():
        result.insert(position, name, values)
    return result


def _is_list_of_numbers(series: pl.Series) -> bool:
    dtype = series.dtype
    if not (isinstance(dtype, pl.List) and dtype.inner.is_numeric()):
        return False
    return not series.to_arrow().values.null_count


def converter(format: Format) -> Callable[[pl.DataFrame], Any]:
    converters: dict[str, Callable[[pl.DataFrame], Any]] = {
        "polars": lambda frame: frame,
        "pandas": to_pandas,
        "arrow": to_arrow,
    }
    if format not in converters:
        raise SettingError(f"format must be 'polars', 'pandas' or 'arrow', not {short_repr(format)}.")
    return converters[format]


def to_polars(result: object) -> pl.DataFrame:
    """What a user's function returned, as a frame that the function cannot change later."""
    if isinstance(result, pl.LazyFrame):
        return result.collect()
    if isinstance(result, pl.DataFrame):
        return result.clone()
    if isinstance(result, pa.Table | pa.RecordBatch):
        return pl.DataFrame(result)
    if hasattr(result, "iloc") and hasattr(result, "columns"):
        frame: Any = result
        named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        return pl.from_pandas((frame.reset_index(named_levels) if named_levels else frame).copy())
    raise QueryError(
        f"The function must return a polars, pandas or Arrow frame, but it returned {type(result).__name__}."
    )
