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
from replay.engine.rows.column import Column
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE, carry, divided, overflow_error
from replay.engine.state.rings import BASE, HEAD, SIZE, TAIL, Rings, make_room, prefetch_rings, slide

# A partial aggregate is a count, a value and an extra. The value is a sum, an extreme or a mean. The extra is the sum
# of squared deviations for STD, and for an exact sum the number of times that it has wrapped.
_COUNT, _VALUE, _EXTRA = range(3)
# After its ring's fields, a key has the number of the newer stack's first entry, and that stack's aggregate.
_MIDDLE, _NEWER_COUNT, _NEWER_VALUE, _NEWER_EXTRA = range(4, 8)
_KEY_FIELDS, _ENTRY_FIELDS = 8, 4


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _like(_typing_context: Any, model: Any, given: Any) -> Any:
    """`given` in the type of `model`, so that no branch turns the integer kernel's sums into floats."""
    return model(model, given), lambda context, builder, _, arguments: context.cast(builder, arguments[1], given, model)


@inlined
def _combined(statistic: int, count: int, value: Any, extra: Any, count2: int, value2: Any, extra2: Any) -> Any:
    """Two partial aggregates as one."""
    if count == 0 or count2 == 0:
        return (count, value, extra) if count2 == 0 else (count2, value2, extra2)
    if statistic in (MIN, MAX):
        takes_other = (value2 > value if statistic == MAX else value2 < value) or value2 != value2
        return count + count2, value2 if takes_other else value, extra
    if statistic == STD:
        share, distance = count2 / (count + count2), value2 - value
        squares = extra + extra2 + distance * distance * count * share
        return count + count2, _like(value, value + distance * share), _like(value, squares)
    return count + count2, value + value2, extra


@inlined
def _running_total(keys: Array, entries: Array, code: int, entry: int, old_head: int) -> tuple[Any, Any, Any]:
    """Add a new entry to a key's count, wrapped sum and carry, and subtract the entries that have left."""
    total, added = keys[code, _NEWER_VALUE], entries[entry, _VALUE]
    count, carried = keys[code, _NEWER_COUNT] + entries[entry, _COUNT], keys[code, _NEWER_EXTRA] + carry(total, added)
    total = np.int64(np.uint64(total) + np.uint64(added))
    for number in range(old_head, keys[code, HEAD]):
        leaving = np.uint64(keys[code, BASE] + (number & (keys[code, SIZE] - 1)))
        total = np.int64(np.uint64(total) - np.uint64(entries[leaving, _VALUE]))
        count, carried = count - entries[leaving, _COUNT], carried - carry(total, entries[leaving, _VALUE])
    keys[code, _NEWER_COUNT], keys[code, _NEWER_VALUE], keys[code, _NEWER_EXTRA] = count, total, carried
    return count, total, carried


_WINDOWS = (INT_STATE, INT_STATE, writes(np.int64), writes(np.bool_), INT, INT, INT, FLAG, POSITIONS, INTS, MASK)


@kernel(
    (*_WINDOWS, INT_STATE, INT_STATE, INTS, writes(np.int64), writes(np.float64), writes(np.bool_)),
    (*_WINDOWS, FLOAT_STATE, FLOAT_STATE, FLOATS, writes(np.float64), writes(np.float64), writes(np.bool_)),
)
def _roll(
    keys: Array,
    entries: Array,
    top: Array,
    overflow: Array,
    first_row: int,
    width: int,
    statistic: int,
    exact: bool,
    codes: Array,
    times: Array,
    valid: Array,
    typed_keys: Array,
    typed_entries: Array,
    values: Array,
    out: Array,
    means: Array,
    out_valid: Array,
) -> int:
    """Returns the row at which it stopped for lack of room, or else the number of rows.

    `typed_keys` and `typed_entries` are `keys` and `entries` viewed in the values' type. `means` is `out` as floats.
    """
    zero = _like(typed_keys[0, 0], 0)
    for row in range(first_row, len(codes)):
        prefetch_rings(keys, entries, codes, row)
        code = np.uint32(codes[row])
        if not make_room(keys, entries, top, code, False):
            return row
        old_head, present = keys[code, HEAD], np.int64(is_valid(valid, row))
        entry = slide(keys, entries, code, times, row, width)
        entries[entry, _COUNT], typed_entries[entry, _VALUE] = present, values[row] if present else zero
        base, mask, head, tail = keys[code, BASE], keys[code, SIZE] - 1, keys[code, HEAD], keys[code, TAIL] - 1

        if exact and statistic != MIN and statistic != MAX:
            count, total, carried = _running_total(keys, entries, code, entry, old_head)
            value, extra = _like(zero, total), _like(zero, carried)
        elif head > keys[code, _MIDDLE]:  # the older stack has run out, so the whole window becomes it
            count, value, extra = 0, zero, zero
            for position in range(tail, head - 1, -1):
                entry = np.uint64(base + (position & mask))
                count2, value2 = entries[entry, _COUNT], typed_entries[entry, _VALUE]
                count, value, extra = _combined(statistic, count, value, extra, count2, value2, zero)
                entries[entry, _COUNT] = count
                typed_entries[entry, _VALUE], typed_entries[entry, _EXTRA] = value, extra
            keys[code, _MIDDLE], keys[code, _NEWER_COUNT] = tail + 1, 0
        else:
            count = keys[code, _NEWER_COUNT]
            value, extra = typed_keys[code, _NEWER_VALUE], typed_keys[code, _NEWER_EXTRA]
            count, value, extra = _combined(statistic, count, value, extra, present, values[row], zero)
            keys[code, _NEWER_COUNT] = count
            typed_keys[code, _NEWER_VALUE], typed_keys[code, _NEWER_EXTRA] = value, extra
            if head < keys[code, _MIDDLE]:
                entry = np.uint64(base + (head & mask))
                count2 = entries[entry, _COUNT]
                value2, extra2 = typed_entries[entry, _VALUE], typed_entries[entry, _EXTRA]
                count, value, extra = _combined(statistic, count, value, extra, count2, value2, extra2)

        out_valid[row] = count > (statistic == STD)
        if statistic == STD:
            out[row] = np.sqrt(extra / (count - 1))
        elif statistic == AVG:
            means[row] = divided(np.int64(value), np.int64(extra), count)[1] if exact and count else value / count
        else:
            out[row] = count if statistic == COUNT else (value if count else zero)
            if exact and statistic == SUM and count and extra != 0:
                overflow[0] = True
    return len(codes)


class Rolling(Windowed):
    def __init__(
        self, output: str, dtype: pl.DataType, statistic: int, width: int, *, uses_time: bool, exact: bool
    ) -> None:
        super().__init__(output, dtype, _KEY_FIELDS, Rings(_ENTRY_FIELDS, moves_all=False), width, uses_time=uses_time)
        self.number = np.int64 if exact else np.float64
        self._statistic, self._overflow = statistic, np.zeros(1, np.bool_)

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, out_valid = allocate(len(codes), self.number), allocate(len(codes), np.bool_)
        values = out if self._statistic == COUNT else column.numbers(self.number)  # a count reads no values
        means, rings = out.view(np.float64), self._rings
        given = self._width, self._statistic, self.number is np.int64, codes, times, column.valid

        def roll(row: int) -> int:
            state = self.state, rings.entries, rings.top, self._overflow
            views = self.state.view(self.number), rings.entries.view(self.number)
            return _roll(*state, row, *given, *views, values, out, means, out_valid)  # type: ignore[no-any-return]

        self._run(roll, codes, times, out, out_valid)
        if self._overflow[0]:
            raise overflow_error(self.output, self.dtype)
        results = means if self._statistic == AVG else out
        return self._columns.of(results, ALL_VALID if self._statistic in (SUM, COUNT) else out_valid)
