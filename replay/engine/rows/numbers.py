"""Kernels work in int64 or float64. Which columns fit those, and how an overflow is noticed."""

from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array, inlined, writes
from replay.engine.rows.column import Column, column_of, flat_layout
from replay.errors import QueryError

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_LARGEST_GUESS = 2.0**63 - 1024
"""The largest float that is an int64."""
INT_STATE, FLOAT_STATE = writes(np.int64, 2), writes(np.float64, 2)
"""A row of numbers per key."""


def sortable[Bits: (int, Array)](bits: Bits) -> Bits:
    """Float bits as integers that sort as the floats do. It is its own inverse."""
    return bits ^ ((bits >> 63) & HIGHEST)  # type: ignore[no-any-return]


@inlined
def carry(one: int, other: int) -> int:
    """By how many times 2**64 the sum of two int64 differs from their wrapped sum."""
    total = np.int64(np.uint64(one) + np.uint64(other))
    return (((one ^ total) & (other ^ total)) >> 63) & ((other >> 63) | 1)  # type: ignore[return-value]


@inlined
def divided(wrapped: int, carried: int, count: int) -> tuple[Any, Any]:
    """The mean of `count` int64 whose sum is `wrapped + carried * 2**64`: rounded toward zero, and as a float."""
    if carried == 0:
        whole: Any = wrapped // count
        return whole + (wrapped < 0 and whole * count != wrapped), wrapped / count
    # A float gives all but the last digits. What that guess leaves over is small, so it is right even though it wraps.
    guess = np.int64(min(max((carried * 2.0**64 + wrapped) / count, -_LARGEST_GUESS), _LARGEST_GUESS))
    rest = np.int64(np.uint64(wrapped) - np.uint64(guess) * np.uint64(count))
    whole, rest = guess + rest // count, rest % count
    return whole + (whole < 0 and rest != 0), whole + rest / count


@inlined
def beats(value: Any, best: Any, largest: bool) -> Any:
    return (value > best if largest else value < best) | (best != best)  # any number beats NaN


def overflow_error(output: str, dtype: object) -> QueryError:
    return QueryError(f"The result in {output!r} does not fit {dtype}. Cast the column to Float64 first.")


def fits_int64(dtype: pl.DataType) -> bool:
    is_whole = dtype.is_integer() or dtype.is_temporal()
    return dtype == pl.Boolean or (is_whole and dtype != pl.UInt64 and flat_layout(dtype) is not None)


def real_type(dtype: pl.DataType) -> pl.DataType:
    return dtype if dtype.is_float() else pl.Float64()


def as_int64(series: pl.Series, name: str) -> Column:
    """Integers, times, or a decimal's digits."""
    narrowed = series.to_physical().cast(pl.Int64, strict=False)
    if narrowed.null_count() > series.null_count():
        raise QueryError(
            f"{name!r} is worked out in 64 bits, and a value of type {series.dtype} does not fit them."
            " Cast the column to Float64, or to fewer decimal places, first."
        )
    return column_of(narrowed)
