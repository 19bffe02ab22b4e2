"""What a correlation remembers of its pairs of values.

That is their count, one of the pairs, the means' distances from that pair, and the sums of squares and of products
about the means. Measuring from one of the pairs means that a large level, such as a price's, costs no digits.
"""

from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array, inlined
from replay.engine.rows.numbers import real_type
from replay.formulas import Call

type Moments = tuple[Any, ...]
MOMENTS = 8


@inlined
def of_pair(x: float, y: float, is_present: bool) -> Moments:
    return np.float64(is_present), x, y, 0.0, 0.0, 0.0, 0.0, 0.0


@inlined
def loaded(state: Array, row: int, first: int) -> Moments:
    fields = state[row, first:]
    return fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7]


@inlined
def store(state: Array, row: int, first: int, moments: Moments) -> None:
    for field in range(MOMENTS):
        state[row, first + field] = moments[field]


@inlined
def combined(one: Moments, other: Moments) -> Moments:
    count, x, y, mean_x, mean_y, xx, yy, xy = one
    if count == 0 or other[0] == 0:
        return other if count == 0 else one
    share = other[0] / (count + other[0])
    dx, dy, weight = (other[1] - x) + (other[3] - mean_x), (other[2] - y) + (other[4] - mean_y), count * share
    xx, yy, xy = xx + other[5] + dx * dx * weight, yy + other[6] + dy * dy * weight, xy + other[7] + dx * dy * weight
    return count + other[0], x, y, mean_x + dx * share, mean_y + dy * share, xx, yy, xy


@inlined
def correlation(moments: Moments) -> Any:
    """NaN if either value is constant. Rounding never takes it past 1."""
    result = moments[7] / (np.sqrt(moments[5]) * np.sqrt(moments[6]))
    return np.sign(result) if abs(result) > 1 else result


def correlation_type(call: Call, one: pl.DataType, other: pl.DataType) -> pl.DataType:
    if not all(each.is_numeric() or each == pl.Boolean for each in (one, other)):
        raise call.type_error(one, other)
    return real_type(one) if one == other else pl.Float64()
