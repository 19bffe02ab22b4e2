"""A batch of rows as Kafka messages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl

from replay.errors import QueryError, require_column
from replay.outputs.json_rows import json_writer

Array = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Messages:
    lines: bytes
    """The values, as JSON Lines."""
    keys: pl.Series | None
    """Text or bytes."""
    millis: Array | None
    """The timestamps. With None, or where one is 0, the client takes the time of sending."""


def as_millis(times: npt.NDArray[np.datetime64]) -> Array:
    millis = times.astype("datetime64[ms]").view(np.int64)
    return np.where(np.isnat(times), 0, np.where(millis == 0, 1, millis))


def key_column(key: str, schema: Mapping[str, pl.DataType], table: str = "The table") -> pl.Expr:
    """A key is its value as text, and bytes stay bytes."""
    dtype = schema[require_column(key, schema, table)]
    if dtype.is_nested() or dtype == pl.Duration:
        raise QueryError(f"Column {key!r} cannot be the key, since it is a {dtype}. Use one of text or numbers.")
    column = pl.nth(list(schema).index(key))
    return column if dtype == pl.Binary else column.cast(pl.String)


def message_packer(
    schema: Mapping[str, pl.DataType], key: str | None, time_column: str | None
) -> Callable[[pl.DataFrame], tuple[Messages, int]]:
    """It avoids expressions where it can, since one costs more than all the rest of a small cycle."""
    as_json, as_key = json_writer(schema), None if key is None else key_column(key, schema)
    is_text = key is not None and schema[key] in (pl.String, pl.Binary)

    def pack(frame: pl.DataFrame) -> tuple[Messages, int]:
        lines, keys, millis = as_json(frame), None, None
        if key is not None:
            keys = frame.get_column(key) if is_text else frame.select(as_key).to_series()
        if time_column is not None:
            millis = as_millis(frame.get_column(time_column).to_numpy())
        return Messages(lines, keys, millis), len(lines)

    pack(pl.DataFrame(schema=schema))  # so that no cycle is charged for the first use
    return pack
