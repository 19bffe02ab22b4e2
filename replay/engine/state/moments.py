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
    """The moments of two sets of pairs together, by Chan's parallel formula."""
    count, x, y, mean_x, mean_y, xx, yy, xy = one
    count2, x2, y2, mean_x2, mean_y2, xx2, yy2, xy2 = other
    if count == 0 or count2 == 0:
        return other if count == 0 else one
    share = count2 / (count + count2)
    dx, dy, weight = (x2 - x) + (mean_x2 - mean_x), (y2 - y) + (mean_y2 - mean_y), count * share
    xx, yy, xy = xx + xx2 + dx * dx * weight, yy + yy2 + dy * dy * weight, xy + xy2 + dx * dy * weight
    return count + count2, x, y, mean_x + dx * share, mean_y + dy * share, xx, yy, xy


@inlined
def correlation(moments: Moments) -> Any:
    """NaN if either value is constant. Rounding never takes it past 1."""
    xx, yy, xy = moments[5], moments[6], moments[7]
    result = xy / (np.sqrt(xx) * np.sqrt(yy))
    return np.sign(result) if abs(result) > 1 else result


def correlation_type(call: Call, one: pl.DataType, other: pl.DataType) -> pl.DataType:
    if not all(each.is_numeric() or each == pl.Boolean for each in (one, other)):
        raise call.type_error(one, other)
    return real_type(one) if one == other else pl.Float64()
