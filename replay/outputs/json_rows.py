"""Rows as JSON, a batch at a time: the one spelling that `replay play`, commands and Kafka all get."""

import io
from collections.abc import Callable, Mapping

import polars as pl

from replay.errors import QueryError, ReplayError


def json_columns(schema: Mapping[str, pl.DataType], error: type[ReplayError], remedy: str) -> list[pl.Expr]:
    """The columns in types that JSON can hold. It has no bytes, so they become base64."""
    for name, dtype in schema.items():
        if dtype != pl.Binary and _holds_bytes(dtype):
            raise error(f"Column {name!r} nests bytes, which JSON cannot hold. Leave it out with {remedy}.")
    return [
        pl.nth(number).bin.encode("base64") if dtype == pl.Binary else pl.nth(number)
        for number, dtype in enumerate(schema.values())
    ]


def _holds_bytes(dtype: object) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_holds_bytes(field.dtype) for field in dtype.fields)
    return _holds_bytes(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else dtype == pl.Binary


def json_lines(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    frame.write_ndjson(buffer)
    return buffer.getvalue()


def json_writer(schema: Mapping[str, pl.DataType]) -> Callable[[pl.DataFrame], bytes]:
    """For the batches of a live table."""
    columns = json_columns(schema, QueryError, "drop_columns")
    json_lines(pl.DataFrame(schema=schema))  # so that no cycle is charged for the first use
    return (lambda frame: json_lines(frame.select(columns))) if pl.Binary in schema.values() else json_lines
