"""Wraps a user's function so that the engine sees one from polars frame to polars frame."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from replay.engine.graph import UserCodeError
from replay.errors import QueryError
from replay.outputs.formats import Format, converter, to_polars


def name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise QueryError(f"Expected a function that takes a batch, but got {type(function).__name__}.")
    name: str = getattr(function, "__name__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise QueryError(f"{name} has a yield in it, so calling it would run none of its code. Use return instead.")
    return name


def _with_nan_restored(returned: pl.DataFrame, result: Any, given: pl.DataFrame) -> pl.DataFrame:
    """pandas has one marker for NaN and null, which reads as null. A value that went in as NaN comes out as NaN.

    The result's index tells which given row each of its rows was, as long as the column's other values agree.
    """
    blank = [series for series in returned if series.dtype.is_float() and series.has_nulls()]
    with_nan = [series for series in given if series.dtype.is_float() and series.is_nan().any()] if blank else []
    if not with_nan:
        return returned
    rows = result.index.to_numpy()
    has_rows = rows.dtype.kind == "i" and rows.min() >= 0 and rows.max() < given.height
    for after in blank:
        for before in sorted(with_nan, key=lambda series: series.name != after.name):
            is_namesake = before.name == after.name
            if has_rows:
                then = before.gather(rows).cast(after.dtype)
                now, missing = then.fill_nan(None), after.is_null()
                # A column that keeps its name may have new values, as long as it has the same gaps.
                if now.equals(after) or (is_namesake and now.is_null().equals(missing)):
                    returned = returned.with_columns(then.zip_with(missing, after).alias(after.name))
                    break
            if is_namesake and not before.has_nulls():
                returned = returned.with_columns(after.fill_null(np.nan))
                break
    return returned


def _with_nan_in_lists(returned: pl.DataFrame, given: pl.DataFrame) -> pl.DataFrame:
    """Lists of floats that hold no null go to pandas as NumPy arrays, so a gap that comes back in one was NaN."""
    for before in given:
        dtype = before.dtype
        is_passed = isinstance(dtype, pl.List) and dtype.inner.is_float() and returned.schema.get(before.name) == dtype
        if is_passed and not before.to_arrow().values.null_count:
            returned = returned.with_columns(returned[before.name].list.eval(pl.element().fill_null(np.nan)))
    return returned


class BatchFunction:
    def __init__(self, name: str, function: Callable[[Any], Any], format: Format, given: pl.Schema) -> None:
        self._name, self._function, self._convert, self._given = name, function, converter(format), given
        self._format, self._through_pandas = format, format == "pandas"
        self._convert(pl.DataFrame(schema=given))  # so that no cycle is charged for importing pandas

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        batch = self._convert(frame)
        try:
            result = self._function(batch)
        except BaseException as error:
            raise UserCodeError(error) from None
        try:
            returned = to_polars(result)
            if self._through_pandas and hasattr(result, "iloc"):
                return _with_nan_in_lists(_with_nan_restored(returned, result, frame), frame)
            return returned
        except QueryError:
            raise
        except (ValueError, TypeError, pa.ArrowException, pl.exceptions.PolarsError) as error:
            raise QueryError(f"What {self._name} returned cannot be made a table: {error}") from error

    def output_schema(self, declared: Mapping[str, Any] | None) -> pl.Schema:
        """The declared schema, or else what the function makes of an empty batch: real rows would be peeking."""
        if declared is not None:
            try:
                return pl.Schema(declared)
            except (TypeError, ValueError) as error:
                raise QueryError(
                    f"schema must map names to polars types, as in {{'Price': pl.Float64}}: {error}"
                ) from error
        try:
            found = self(pl.DataFrame(schema=self._given)).schema
        except UserCodeError as failure:
            remedy = "Fix it, or if it needs rows, declare its output with schema={...}."
            if not isinstance(failure.error, IndexError | ZeroDivisionError):  # these come of having no rows
                others = " or ".join(f"format={each!r}" for each in get_args(Format) if each != self._format)
                remedy = f"The batch is a frame of {self._format}: if it expects another kind, pass {others}. {remedy}"
            raise QueryError(
                f"{self._name} was called on an empty batch to learn its output columns, and raised"
                f" {failure.error!r}. {remedy}"
            ) from failure.error
        if not self._through_pandas:
            return found
        # A column that comes back as it went in keeps its type, which an empty pandas column may not show.
        echo = to_polars(self._convert(pl.DataFrame(schema=self._given))).schema
        return pl.Schema(
            {name: self._given[name] if echo.get(name) == dtype else dtype for name, dtype in found.items()}
        )
