"""The exact quantile of a queue of values, at a cost of O(log n) for each value that joins or leaves.

The values up to the quantile are in one heap and the others in a second, so the two to interpolate between are at
the tops. Both heaps lie in the queue's ring: the upper one from the front, and the lower one from the back. That one
holds its values with their bits flipped, which reverses their order, so one routine serves both.

Each place in a ring has three fields. `VALUE` and `_NUMBER` are a heap's node: a value, and the number of its entry in
the queue. `_WHERE` belongs to the queue's entry at that place, and says which node has its value. The last two take
32 bits each, and are read through `links`, which is `entries` viewed as int32.

A heap is named by 0 (upper) or -1 (lower), so `x ^ heap` flips the bits of a value or an index for the lower one alone.
"""

from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array, inlined, writes
from replay.engine.rows.column import Column, column_of_numbers
from replay.engine.rows.numbers import HIGHEST, INT_STATE, real_type, sortable
from replay.engine.state.rings import BASE, SIZE
from replay.errors import QueryError
from replay.formulas import Call

KEY_FIELDS, ENTRY_FIELDS = 6, 2
HEAPS = (INT_STATE, INT_STATE, writes(np.int32, 2), writes(np.int64))
"""The keys' state, the rings' entries, their `links`, and the rings' top."""
_UPPER_COUNT, _LOWER_COUNT = 4, 5
VALUE, _NUMBER, _WHERE = 0, 2, 3
_NOWHERE = 2**31 - 1
_INFINITY, _NAN = 0x7FF << 52, 0xFFF << 51


_sortable = inlined(sortable)


@inlined
def _place(entries: Array, links: Array, base: int, mask: int, where: int, value: int, number: int) -> None:
    place = np.uint64(base + (where & mask))
    entries[place, VALUE], links[place, _NUMBER] = value, number
    links[np.uint64(base + (number & mask)), _WHERE] = where


@inlined
def _sift(entries: Array, links: Array, base: int, mask: int, heap: int, count: int, hole: int, moved: Any) -> None:
    """Put a value and its number into a hole in a heap of `count`, and move it up or down to where it belongs."""
    (value, number), start = moved, hole
    while hole:
        parent = np.uint64(base + ((((hole - 1) >> 1) ^ heap) & mask))
        if entries[parent, VALUE] <= value:
            break
        _place(entries, links, base, mask, hole ^ heap, entries[parent, VALUE], links[parent, _NUMBER])
        hole = (hole - 1) >> 1
    while hole >= start and 2 * hole + 1 < count:
        child, other = 2 * hole + 1, min(2 * hole + 2, count - 1)
        first, second = np.uint64(base + ((child ^ heap) & mask)), np.uint64(base + ((other ^ heap) & mask))
        child += entries[second, VALUE] < entries[first, VALUE]
        least = np.uint64(base + ((child ^ heap) & mask))
        if entries[least, VALUE] >= value:
            break
        _place(entries, links, base, mask, hole ^ heap, entries[least, VALUE], links[least, _NUMBER])
        hole = child
    _place(entries, links, base, mask, hole ^ heap, value, number)


@inlined
def _push(keys: Array, entries: Array, links: Array, code: int, heap: int, value: int, number: int) -> None:
    count = keys[code, _UPPER_COUNT - heap] = keys[code, _UPPER_COUNT - heap] + 1
    _sift(entries, links, keys[code, BASE], keys[code, SIZE] - 1, heap, count, count - 1, (value ^ heap, number))


@inlined
def ordered(value: int, is_real: bool) -> int:
    """A value's bits as an integer that sorts as it does. NaN sorts after every number, as in polars."""
    return (_NAN if value & HIGHEST > _INFINITY else _sortable(value)) if is_real else value


@inlined
def held(keys: Array, code: int) -> int:
    """The number of values in a key's heaps."""
    return keys[code, _LOWER_COUNT] + keys[code, _UPPER_COUNT]  # type: ignore[no-any-return]


@inlined
def add(keys: Array, entries: Array, links: Array, code: int, number: int, value: int, is_real: bool) -> None:
    """Give the queue's entry `number` a value."""
    value = ordered(value, is_real)
    lower_top = ~entries[np.uint64(keys[code, BASE] + keys[code, SIZE] - 1), VALUE]
    heap = -np.int64((keys[code, _LOWER_COUNT] > 0) & (value < lower_top))
    _push(keys, entries, links, code, heap, value, number & _NOWHERE)


@inlined
def add_null(keys: Array, links: Array, code: int, number: int) -> None:
    links[np.uint64(keys[code, BASE] + (number & (keys[code, SIZE] - 1))), _WHERE] = _NOWHERE


@inlined
def remove(keys: Array, entries: Array, links: Array, code: int, number: int) -> None:
    """Take the value of the queue's entry `number` out of the heaps."""
    base, mask = keys[code, BASE], keys[code, SIZE] - 1
    where = np.int64(links[np.uint64(base + (number & mask)), _WHERE])
    if where != _NOWHERE:
        heap = where >> 63
        count = keys[code, _UPPER_COUNT - heap] = keys[code, _UPPER_COUNT - heap] - 1
        last = np.uint64(base + ((count ^ heap) & mask))
        if where ^ heap < count:
            _sift(entries, links, base, mask, heap, count, where ^ heap, (entries[last, VALUE], links[last, _NUMBER]))


@inlined
def balance(keys: Array, entries: Array, links: Array, code: int, q: float) -> float:
    """Move values between the heaps until the quantile lies between their tops. Returns how far along it lies."""
    place = (held(keys, code) - 1) * q
    rank = np.int64(place)
    while keys[code, _LOWER_COUNT] != rank + 1:
        heap = -np.int64(keys[code, _LOWER_COUNT] > rank + 1)
        top = np.uint64(keys[code, BASE] + (heap & (keys[code, SIZE] - 1)))
        value, number = entries[top, VALUE] ^ heap, np.int64(links[top, _NUMBER])
        remove(keys, entries, links, code, number)
        _push(keys, entries, links, code, ~heap, value, number)
    return place - rank  # type: ignore[no-any-return]


@inlined
def quantile(keys: Array, entries: Array, links: Array, code: int, q: float, is_real: bool) -> tuple[Any, bool]:
    """The bits of the quantile, and whether there is one."""
    if held(keys, code) == 0:
        return 0, False
    base, mask, fraction = keys[code, BASE], keys[code, SIZE] - 1, balance(keys, entries, links, code, q)
    lower = ~entries[np.uint64(base + mask), VALUE]
    upper = entries[np.uint64(base), VALUE] if fraction > 0 else lower
    return interpolated(lower, upper, fraction, is_real), True


@inlined
def interpolated(lower: int, upper: int, fraction: float, is_real: bool) -> Any:
    """The bits of the value that lies part of the way between two `ordered` ones."""
    if not is_real:
        return lower + np.int64(np.uint64(fraction * np.uint64(upper - lower)))
    low, high = np.int64(_sortable(lower)).view(np.float64), np.int64(_sortable(upper)).view(np.float64)
    return np.float64(low if lower == upper else low + fraction * (high - low)).view(np.int64)


class QuantileSpec:
    """The arguments of a median or quantile, and how its values pass through the kernels: as times or as floats."""

    def __init__(self, call: Call, dtype: pl.DataType) -> None:
        q = 0.5 if call.function.endswith("median") else call.arguments[1]
        if not isinstance(q, int | float) or not 0 <= q <= 1:
            raise QueryError(
                f"The second argument of {call.function} in {call.output!r} must be a number from 0 to 1, such as 0.99."
            )
        self.q, self.is_real = float(q), dtype.is_numeric() or dtype == pl.Boolean
        if not self.is_real and dtype not in (pl.Datetime, pl.Duration, pl.Time):
            raise call.type_error(dtype)
        self.dtype = real_type(dtype) if self.is_real else dtype

    def bits(self, column: Column) -> Array:
        return column.numbers(np.float64).view(np.int64) if self.is_real else column.numbers(np.int64)

    def column(self, bits: Array, valid: Array) -> Column:
        return column_of_numbers(self.dtype, bits.view(np.float64) if self.is_real else bits, valid)
