"""Sums, means, extremes and spreads over a window of time or of rows.

Each key's window is a queue made of two stacks. The older stack holds, at each entry, the aggregate from
there to the stack's end; the newer stack is summed up as it grows. No float is ever subtracted, so a NaN or a
huge value leaves no trace once it has left the window. Sums of integers are exact, and simply subtract what leaves.
"""

from typing import Any

import numba
import numpy as np
import polars as pl

from replay.engine.jit import (
    ALL_VALID,
    FLAG,
    FLOATS,
    INT,
    INTS,
    MASK,
    POSITIONS,
    Array,
    allocate,
    inlined,
    is_valid,
    kernel,
    writes,
)
from replay.engine.operators.windows.running import AVG, COUNT, MAX, MIN, STD, SUM
from replay.engine.operators.windows.windowed import Windowed
from replay.engine.rows.column import Column, column_of_numbers
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE, carry, divided, overflow_error
from replay.engine.state.rings import BASE, HEAD, SIZE, TAIL, Rings, look_ahead, make_room, slide

# A key's state goes on to say where the newer stack starts, and what it sums up to.
_MIDDLE, _NEWER_COUNT, _NEWER_FIRST, _NEWER_SECOND = range(4, 8)
_COUNT, _FIRST, _SECOND = range(3)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _like(_typing_context: Any, model: Any, value: Any) -> Any:
    """`value` in the type of `model`, so that no branch turns the integer kernel's sums into floats."""
    return model(model, value), lambda context, builder, _, given: context.cast(builder, given[1], value, model)


@inlined
def _combined(how: int, count: int, first: Any, second: Any, more: int, third: Any, fourth: Any) -> Any:
    """Two aggregates as one: a count with a sum, an extreme, or a mean and its squared spread."""
    if count == 0 or more == 0:
        return (count, first, second) if more == 0 else (more, third, fourth)
    if how in (MIN, MAX):
        takes_other = (third > first if how == MAX else third < first) or third != third
        return count + more, third if takes_other else first, second
    if how == STD:
        share, distance = more / (count + more), third - first
        squares = second + fourth + distance * distance * count * share
        return count + more, _like(first, first + distance * share), _like(first, squares)
    return count + more, first + third, second


@inlined
def _running_total(keys: Array, arena: Array, code: int, entry: int, old_head: int) -> tuple[Any, Any, Any]:
    """Add a new entry to a key's count, wrapped sum and carry, and subtract the entries that have left."""
    total, value = keys[code, _NEWER_FIRST], arena[entry, _FIRST]
    count, carried = keys[code, _NEWER_COUNT] + arena[entry, _COUNT], keys[code, _NEWER_SECOND] + carry(total, value)
    total = np.int64(np.uint64(total) + np.uint64(value))
    for number in range(old_head, keys[code, HEAD]):
        left = np.uint64(keys[code, BASE] + (number & (keys[code, SIZE] - 1)))
        total = np.int64(np.uint64(total) - np.uint64(arena[left, _FIRST]))
        count, carried = count - arena[left, _COUNT], carried - carry(total, arena[left, _FIRST])
    keys[code, _NEWER_COUNT], keys[code, _NEWER_FIRST], keys[code, _NEWER_SECOND] = count, total, carried
    return count, total, carried


_WINDOWS = (INT_STATE, INT_STATE, writes(np.int64), writes(np.bool_), INT, INT, INT, FLAG, POSITIONS, INTS, MASK)


@kernel(
    (*_WINDOWS, INT_STATE, INT_STATE, INTS, writes(np.int64), writes(np.float64), writes(np.bool_)),
    (*_WINDOWS, FLOAT_STATE, FLOAT_STATE, FLOATS, writes(np.float64), writes(np.float64), writes(np.bool_)),
)
def _roll(
    keys: Array,
    arena: Array,
    top: Array,
    overflow: Array,
    first_row: int,
    width: int,
    how: int,
    exact: bool,
    codes: Array,
    times: Array,
    valid: Array,
    key_values: Array,
    arena_values: Array,
    values: Array,
    out: Array,
    means: Array,
    out_valid: Array,
) -> int:
    """Returns the row at which it stopped for lack of room, or else the number of rows.

    `key_values` and `arena_values` view `keys` and `arena` in the values' type, and `means` views `out` as floats.
    """
    zero = _like(key_values[0, 0], 0)
    for row in range(first_row, len(codes)):
        look_ahead(keys, arena, codes, row)
        code = np.uint32(codes[row])
        if not make_room(keys, arena, top, code, False):
            return row
        old_head, present = keys[code, HEAD], np.int64(is_valid(valid, row))
        entry = slide(keys, arena, code, times, row, width)
        arena[entry, _COUNT], arena_values[entry, _FIRST] = present, values[row] if present else zero
        base, wrap, head, tail = keys[code, BASE], keys[code, SIZE] - 1, keys[code, HEAD], keys[code, TAIL] - 1

        if exact and how != MIN and how != MAX:
            count, total, carried = _running_total(keys, arena, code, entry, old_head)
            first, second = _like(zero, total), _like(zero, carried)
        elif head > keys[code, _MIDDLE]:
            count, first, second = 0, zero, zero
            for position in range(tail, head - 1, -1):
                entry = np.uint64(base + (position & wrap))
                more, third = arena[entry, _COUNT], arena_values[entry, _FIRST]
                count, first, second = _combined(how, count, first, second, more, third, zero)
                arena[entry, _COUNT], arena_values[entry, _FIRST], arena_values[entry, _SECOND] = (count, first, second)
            keys[code, _MIDDLE], keys[code, _NEWER_COUNT] = tail + 1, 0
        else:
            count = keys[code, _NEWER_COUNT]
            first, second = key_values[code, _NEWER_FIRST], key_values[code, _NEWER_SECOND]
            count, first, second = _combined(how, count, first, second, present, values[row], zero)
            keys[code, _NEWER_COUNT] = count
            key_values[code, _NEWER_FIRST], key_values[code, _NEWER_SECOND] = first, second
            if head < keys[code, _MIDDLE]:
                entry = np.uint64(base + (head & wrap))
                more, third, fourth = (arena[entry, _COUNT], arena_values[entry, _FIRST], arena_values[entry, _SECOND])
                count, first, second = _combined(how, count, first, second, more, third, fourth)

        out_valid[row] = count > (how == STD)
        if how == STD:
            out[row] = np.sqrt(second / (count - 1))
        elif how == AVG:
            means[row] = divided(np.int64(first), np.int64(second), count)[1] if exact and count else first / count
        else:
            out[row] = count if how == COUNT else (first if count else zero)
            if exact and how == SUM and count and second != 0:
                overflow[0] = True
    return len(codes)


class Rolling(Windowed):
    def __init__(self, output: str, dtype: pl.DataType, how: int, width: int, *, uses_time: bool, exact: bool) -> None:
        super().__init__(output, dtype, 8, Rings(4, whole=False), width, uses_time=uses_time)
        self.number = np.int64 if exact else np.float64
        self._how, self._overflow = how, np.zeros(1, np.bool_)

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, out_valid = allocate(len(codes), self.number), allocate(len(codes), np.bool_)
        values = out if self._how == COUNT else column.numbers(self.number)  # a count reads no values
        means, rings = out.view(np.float64), self._rings
        given = self._width, self._how, self.number is np.int64, codes, times, column.valid

        def roll(row: int) -> int:
            state = self.state, rings.entries, rings.top, self._overflow
            views = self.state.view(self.number), rings.entries.view(self.number)
            return _roll(*state, row, *given, *views, values, out, means, out_valid)  # type: ignore[no-any-return]

        self._run(roll, codes, times, out, out_valid)
        if self._overflow[0]:
            raise overflow_error(self.output, self.dtype)
        results = means if self._how == AVG else out
        return column_of_numbers(self.dtype, results, ALL_VALID if self._how in (SUM, COUNT) else out_valid)
