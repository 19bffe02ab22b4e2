"""The `update_by` functions over a window of time or of rows.

Each key's window is a queue made of two stacks. The older stack holds, at each entry, the aggregate from
there to the stack's end; the newer stack is summed up as it grows. Nothing is ever subtracted, so a NaN or a
huge value leaves no trace once it has left the window.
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
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    grown,
    inlined,
    is_valid,
    kernel,
    positions,
    prefetch,
    writes,
)
from replay.engine.operators.windows.running import MAX, MIN, SUM, Running
from replay.engine.rows.column import Column, column_of_numbers
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE, carry, divided, overflow_error
from replay.engine.state.group_state import Undo

AVG, STD, COUNT = range(3, 6)

# Each key's queue is a ring buffer within one shared array, the arena. A key's state says where its ring lies,
# where the older stack starts, the newer stack starts and the queue ends, and what the newer stack sums up to.
_BASE, _SIZE, _HEAD, _MIDDLE, _TAIL, _NEWER_COUNT, _NEWER_FIRST, _NEWER_SECOND = range(8)
_TIME, _COUNT, _FIRST, _SECOND = range(4)
_TOP, _OVERFLOW = range(2)
_FIRST_RING_SIZE = 4
_AHEAD = 6


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _like(_typing_context: Any, model: Any, value: Any) -> Any:
    """`value` in the type of `model`, so that no branch turns the integer kernel's sums into floats."""
    return model(model, value), lambda context, builder, _, given: context.cast(builder, given[1], value, model)


@inlined
def _combined(how: int, exact: bool, count: int, first: Any, second: Any, more: int, third: Any, fourth: Any) -> Any:
    """Two aggregates as one: a count with a sum and its carry, an extreme, or a mean and its squared spread."""
    if count == 0 or more == 0:
        return (count, first, second) if more == 0 else (more, third, fourth)
    if how in (MIN, MAX):
        takes_other = (third > first if how == MAX else third < first) or third != third
        return count + more, third if takes_other else first, second
    if how == STD:
        share, distance = more / (count + more), third - first
        squares = second + fourth + distance * distance * count * share
        return count + more, _like(first, first + distance * share), _like(first, squares)
    return (count + more, first + third, second + fourth + (carry(np.int64(first), np.int64(third)) if exact else 0))


@inlined
def _relocate(keys: Array, arena: Array, code: int, base: int, size: int) -> None:
    for position in range(keys[code, _HEAD], keys[code, _TAIL]):
        for field in range(4):
            old = keys[code, _BASE] + (position & (keys[code, _SIZE] - 1))
            arena[base + (position & (size - 1)), field] = arena[old, field]
    keys[code, _BASE], keys[code, _SIZE] = base, size


@kernel((INT_STATE, INT_STATE, POSITIONS, INT))
def _copy_rings(keys: Array, arena: Array, codes: Array, top: int) -> None:
    for code in codes:
        _relocate(keys, arena, code, top, keys[code, _SIZE])
        top += keys[code, _SIZE]


_WINDOWS = (INT_STATE, INT_STATE, writes(np.int64), INT, INT, INT, FLAG, POSITIONS, INTS, MASK)


@kernel(
    (*_WINDOWS, INT_STATE, INT_STATE, INTS, writes(np.int64), writes(np.float64), writes(np.bool_)),
    (*_WINDOWS, FLOAT_STATE, FLOAT_STATE, FLOATS, writes(np.float64), writes(np.float64), writes(np.bool_)),
)
def _roll(
    keys: Array,
    arena: Array,
    status: Array,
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
    """Returns the row at which it stopped for lack of arena, or else the number of rows.

    `key_values` and `arena_values` view `keys` and `arena` in the values' type, and `means` views `out` as floats.
    """
    zero = _like(key_values[0, 0], 0)
    for row in range(first_row, len(codes)):
        if row + 2 * _AHEAD < len(codes):  # the windows of many keys outgrow the cache
            prefetch(keys, codes[row + 2 * _AHEAD])
            code = np.uint32(codes[row + _AHEAD])
            base, wrap = keys[code, _BASE], keys[code, _SIZE] - 1
            for position in (keys[code, _HEAD], keys[code, _HEAD] + 2, keys[code, _TAIL]):
                prefetch(arena, base + (position & wrap))
        code = np.uint32(codes[row])
        if keys[code, _TAIL] - keys[code, _HEAD] == keys[code, _SIZE]:
            size = max(2 * keys[code, _SIZE], _FIRST_RING_SIZE)
            if status[_TOP] + size > len(arena):
                return row
            _relocate(keys, arena, code, status[_TOP], size)
            status[_TOP] += size
        base, wrap, head, tail = (keys[code, _BASE], keys[code, _SIZE] - 1, keys[code, _HEAD], keys[code, _TAIL])
        time, present = times[row] if len(times) else tail, np.int64(is_valid(valid, row))
        entry = np.uint64(base + (tail & wrap))
        arena[entry, _TIME], arena[entry, _COUNT], arena_values[entry, _FIRST] = time, present, values[row]
        keys[code, _TAIL] = tail + 1
        while np.uint64(time - arena[np.uint64(base + (head & wrap)), _TIME]) >= np.uint64(width):
            head += 1
        keys[code, _HEAD] = head

        if head > keys[code, _MIDDLE]:
            count, first, second = 0, zero, zero
            for position in range(tail, head - 1, -1):
                entry = np.uint64(base + (position & wrap))
                more, third = arena[entry, _COUNT], arena_values[entry, _FIRST]
                count, first, second = _combined(how, exact, count, first, second, more, third, zero)
                arena[entry, _COUNT], arena_values[entry, _FIRST], arena_values[entry, _SECOND] = (count, first, second)
            keys[code, _MIDDLE], keys[code, _NEWER_COUNT] = tail + 1, 0
        else:
            count = keys[code, _NEWER_COUNT]
            first, second = key_values[code, _NEWER_FIRST], key_values[code, _NEWER_SECOND]
            count, first, second = _combined(how, exact, count, first, second, present, values[row], zero)
            keys[code, _NEWER_COUNT] = count
            key_values[code, _NEWER_FIRST], key_values[code, _NEWER_SECOND] = first, second
            if head < keys[code, _MIDDLE]:
                entry = np.uint64(base + (head & wrap))
                more, third, fourth = (arena[entry, _COUNT], arena_values[entry, _FIRST], arena_values[entry, _SECOND])
                count, first, second = _combined(how, exact, count, first, second, more, third, fourth)

        out_valid[row] = count > (how == STD)
        if how == STD:
            out[row] = np.sqrt(second / (count - 1))
        elif how == AVG:
            means[row] = divided(np.int64(first), np.int64(second), count)[1] if exact and count else first / count
        else:
            out[row] = count if how == COUNT else (first if count else zero)
            if exact and how == SUM and count and second != 0:
                status[_OVERFLOW] = 1
    return len(codes)


@kernel((POSITIONS, INTS, writes(np.int32), writes(np.int64), writes(np.bool_)))
def _share_ties(codes: Array, times: Array, later: Array, out: Array, out_valid: Array) -> None:
    """Rows of one key at one time have one window, which is complete at the last of them."""
    stop = len(codes)
    while stop:
        start = stop - 1
        while start and times[start - 1] == times[start]:
            start -= 1
        if stop - start > 1:
            for row in range(start, stop):
                later[codes[row]] = row
            for row in range(start, stop):
                out[row], out_valid[row] = out[later[codes[row]]], out_valid[later[codes[row]]]
        stop = start


class Rolling(Running):
    """The window is (time - width, time], in ticks of the time column or in rows."""

    def __init__(self, output: str, dtype: pl.DataType, how: int, width: int, *, uses_time: bool, exact: bool) -> None:
        super().__init__(output, dtype, np.int64, 8)
        self.number = np.int64 if exact else np.float64
        self.uses_time, self._how, self._width = uses_time, how, width
        self._arena = np.zeros((64, 4), np.int64)
        self._status = np.zeros(2, np.int64)
        self._later = np.zeros(0, np.int32)

    def advance(self, codes: Array, times: Array, column: Column) -> Column:
        out, out_valid = allocate(len(codes), self.number), allocate(len(codes), np.bool_)
        values = out if self._how == COUNT else column.numbers(self.number)  # a count reads no values
        means = out.view(np.float64)
        exact, valid, row = self.number is np.int64, column.valid, 0
        while True:
            views = self.state.view(self.number), self._arena.view(self.number)
            settings = self._status, row, self._width, self._how, exact
            row = _roll(self.state, self._arena, *settings, codes, times, valid, *views, values, out, means, out_valid)
            if row == len(codes):
                break
            self._arena = grown(self._arena, len(self._arena) + 1)
        if self._status[_OVERFLOW]:
            raise overflow_error(self.output, self.dtype)
        if self.uses_time:
            self._later = grown(self._later, len(self.state))
            _share_ties(codes, times, self._later, out.view(np.int64), out_valid)
        results = means if self._how == AVG else out
        return column_of_numbers(self.dtype, results, ALL_VALID if self._how in (SUM, COUNT) else out_valid)

    def checkpoint(self, groups: Array) -> Undo:
        """The trial works on copies of the rings, at the top of the arena."""
        restore_state = super().checkpoint(groups)
        top = self._copy_to_top(groups)

        def undo() -> None:
            restore_state()
            self._status[_TOP] = top

        return undo

    def _copy_to_top(self, groups: Array) -> int:
        """Move these keys' rings to the unused end of the arena, and return where that began."""
        top: int = self._status.item(_TOP)
        self._status[_TOP] += self.state[groups, _SIZE].sum()
        self._arena = grown(self._arena, self._status[_TOP])
        _copy_rings(self.state, self._arena, groups, top)
        return top

    def drop_expired(self) -> Array:
        """Forget the keys whose time window no later row can reach, and return the others."""
        keys = positions(self.state[:, _SIZE] > 0)
        if not len(keys):
            return NO_POSITIONS
        base, size, tail = (self.state[keys, field] for field in (_BASE, _SIZE, _TAIL))
        newest = self._arena[base + ((tail - 1) & (size - 1)), _TIME]
        is_expired = (newest.max() - newest).view(np.uint64) >= self._width
        self.clear(keys[is_expired])
        keys = keys[~is_expired]
        start = self._copy_to_top(keys)
        self._status[_TOP] -= start
        self._arena[: self._status[_TOP]] = self._arena[start : start + self._status[_TOP]]
        self.state[keys, _BASE] -= start
        return keys  # type: ignore[no-any-return]

    def state_bytes(self) -> int:
        return super().state_bytes() + self._arena.nbytes
