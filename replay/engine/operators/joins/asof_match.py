"""The as-of columns of a join, and the int64 scale on which their values are compared."""

import math
import sys
from typing import TypeGuard

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, as_int64, sortable
from replay.engine.state.keys import Key
from replay.errors import QueryError, short_repr
from replay.times.durations import duration_nanos
from replay.times.ticks import nanos_per_tick


def _family(dtype: pl.DataType) -> str | None:
    if isinstance(dtype, pl.Datetime):
        return "zoned" if dtype.time_zone else "naive"
    if dtype.is_temporal():
        return "naive" if dtype == pl.Date else dtype.base_type().__name__
    return "number" if dtype.is_numeric() else None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, np.timedelta64)


class AsOfMatch:
    def __init__(self, left: Key, right: Key, forward: bool, strict: bool, tolerance: object) -> None:
        (self.left, left_type), (self.right, right_type) = left, right
        self.forward, self.strict = forward, strict
        family = _family(left_type)
        if family is None or family != _family(right_type):
            raise QueryError(
                f"The as-of match cannot compare {self.left!r} ({left_type}) with {self.right!r} ({right_type})."
                " The last of `on` must be two times (both with a zone, or neither) or two numbers."
            )
        self.nanos_per_value = min(nanos_per_tick(left_type), nanos_per_tick(right_type))
        """Times are compared in the finer of their two units."""
        self.left_scale = nanos_per_tick(left_type) // self.nanos_per_value
        self.right_scale = nanos_per_tick(right_type) // self.nanos_per_value
        self._is_number = family == "number"
        self._is_real = self._is_number and not (left_type.is_integer() and right_type.is_integer())
        self.tolerance = self._read_tolerance(tolerance)

    def _read_tolerance(self, tolerance: object) -> float | None:
        if tolerance is None:
            return None
        if not self._is_number:
            amount: float = duration_nanos(tolerance, "tolerance") // self.nanos_per_value
        elif _is_number(tolerance) and abs(tolerance) <= sys.float_info.max:
            amount = float(tolerance) if self._is_real else min(math.floor(tolerance), HIGHEST)
        else:
            raise QueryError(
                f"{self.left!r} is a number, so tolerance must be a number too, not {short_repr(tolerance)}."
            )
        if amount < 0:
            raise QueryError(f"tolerance is a distance and cannot be negative, but it is {tolerance!r}.")
        return amount

    def values(self, rows: Batch, *, on_left: bool) -> tuple[Array, Array]:
        """Each row's value, and whether it has one: null and NaN match nothing."""
        values, valid = self.values_and_validity(rows, on_left=on_left)
        return values, valid if len(valid) else np.ones(len(values), np.bool_)

    def values_and_validity(self, rows: Batch, *, on_left: bool) -> tuple[Array, Array]:
        """Like `values`, with `ALL_VALID` if every row has one."""
        name, scale = (self.left, self.left_scale) if on_left else (self.right, self.right_scale)
        if self._is_real:
            reals = rows.series(name).cast(pl.Float64).to_numpy() + 0.0  # adding zero makes -0.0 positive
            return sortable(reals.view(np.int64)), ~np.isnan(reals)
        column = as_int64(rows.series(name), name) if self._is_number else rows.column(name)
        ticks, valid = column.numbers(np.int64), column.valid
        if scale > 1 and (np.abs(ticks[column.mask()]) > HIGHEST // scale).any():
            raise QueryError(f"{name!r} has times too far from 1970 for the other table's unit. Give both one unit.")
        return ticks * scale if scale > 1 else ticks, valid

    def is_too_far(self, left: Array, right: Array) -> Array:
        assert self.tolerance is not None
        if self._is_real:
            with np.errstate(invalid="ignore"):
                return np.abs(sortable(left).view(np.float64) - sortable(right).view(np.float64)) > self.tolerance
        return (right - left if self.forward else left - right).view(np.uint64) > self.tolerance

    def last_match_of(self, left: Array) -> Array:
        """The highest right time that could match each left time."""
        if not self.forward:
            return left
        if self.tolerance is None:
            return np.full(len(left), HIGHEST)
        return np.minimum(left, HIGHEST - self.tolerance) + self.tolerance
