"""Integers beyond ±2**53, which would be rounded if their column became one of floats."""

from collections.abc import Iterator
from typing import Any

import polars as pl

EXACT_IN_FLOAT = 2**53


def float_parts(values: pl.Series, dtype: Any) -> Iterator[pl.Series]:
    """The numbers in `values`, at any depth of lists and structs, that are floats once it is widened to `dtype`."""
    if values.dtype == pl.Struct:
        for field in values.struct.unnest():
            yield from float_parts(field, dtype.to_schema()[field.name])
    elif values.dtype == pl.List:
        yield from float_parts(values.explode(), dtype.inner)
    elif values.dtype.is_numeric() and dtype.is_float():
        yield values


def is_long(numbers: pl.Series) -> pl.Series:
    """Includes 2**53 itself, since that is what the next integer is rounded to."""
    return numbers.cast(pl.Float64).abs() >= EXACT_IN_FLOAT


def first_rounded(values: pl.Series, dtype: pl.DataType) -> object:
    """The first integer in `values` that is too long for the floats of `dtype`, or None."""
    exact = (part for part in float_parts(values, dtype) if not part.dtype.is_float())
    return next((each for part in exact for each in part.filter(is_long(part)) if abs(each) > EXACT_IN_FLOAT), None)
