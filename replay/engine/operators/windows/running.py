"""The `update_by` functions that carry a fixed amount of state per key. A null row stays null, as in polars."""

from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import (
    FLAG,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    MASK,
    POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    is_valid,
    kernel,
    writes,
)
from replay.engine.rows.column import Column, NumberColumns, column_of, flat_layout
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE, beats, carry, overflow_error
from replay.engine.state.group_state import GroupState, Undo
from replay.engine.state.store import NOTHING, ColumnStore
from replay.errors import QueryError

SUM, MIN, MAX, AVG, STD, COUNT = range(6)
"""The statistics that a kernel can be asked for."""
_MOST_LAGGED_VALUES = 500_000_000


class Running(GroupState):
    """Turns one column into another, row after row within each key."""

    uses_time = False

    def __init__(self, output: str, dtype: pl.DataType, number: type[np.number[Any]], width: int) -> None:
        super().__init__(number, width)
        self.output, self.dtype = output, dtype
        self._columns = NumberColumns(dtype)

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        """The results for rows that follow all those before. `times` is empty unless it `uses_time`.

        `others` are the further columns of a function that reads several.
        """
        raise NotImplementedError


@kernel(
    (INT_STATE, POSITIONS, INTS, MASK, INT, FLAG, writes(np.int64)),
    (FLOAT_STATE, POSITIONS, FLOATS, MASK, INT, FLAG, writes(np.float64)),
)
def _cumulate(state: Array, codes: Array, values: Array, valid: Array, statistic: int, exact: bool, out: Array) -> int:
    """A key's state is whether it has had a value, and its result so far. Returns non-zero if a sum has wrapped."""
    overflow = 0
    for row in range(len(codes)):
        code, value = np.uint32(codes[row]), values[row]
        if is_valid(valid, row):
            if statistic == SUM:
                if exact:
                    overflow |= carry(np.int64(state[code, 1]), np.int64(value))
                state[code, 1] += value
            elif beats(value, state[code, 1], statistic == MAX) or state[code, 0] == 0:
                state[code, 0], state[code, 1] = 1, value
        out[row] = state[code, 1]
    return overflow


class Cumulative(Running):
    def __init__(self, output: str, dtype: pl.DataType, statistic: int) -> None:
        super().__init__(output, dtype, np.float64 if dtype.is_float() else np.int64, 2)
        self._statistic = statistic

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, valid = allocate(len(codes), self.number), column.valid
        if _cumulate(
            self.state, codes, column.numbers(self.number), valid, self._statistic, self.number is np.int64, out
        ):
            raise overflow_error(self.output, self.dtype)
        return self._columns.of(out, valid)


@kernel((FLOAT_STATE, INT_STATE, POSITIONS, INTS, FLOATS, MASK, FLOAT, writes(np.float64)))
def _smooth(
    state: Array, int_state: Array, codes: Array, times: Array, values: Array, valid: Array, rate: float, out: Array
) -> None:
    """A key's state is whether it has begun, its average, and (in the int64 view) the time of its last value.

    NaN is skipped, or it would stay in the average for ever.
    """
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        if is_valid(valid, row) and values[row] == values[row]:
            elapsed = np.uint64(times[row] - int_state[code, 2]) if len(times) else np.uint64(1)
            if state[code, 0] == 0:
                state[code, 0], state[code, 1] = 1, values[row]
            else:
                kept = np.exp(-rate * elapsed)
                state[code, 1] = kept * state[code, 1] + (1 - kept) * values[row]
            int_state[code, 2] = times[row] if len(times) else 0
        out[row] = state[code, 1] if state[code, 0] else np.nan


class Ema(Running):
    """The weight of the past falls by a factor of e over `decay`, in ticks of the time column or in rows."""

    def __init__(self, output: str, dtype: pl.DataType, decay: float, *, uses_time: bool) -> None:
        super().__init__(output, dtype, np.float64, 3)
        self.uses_time, self._rate = uses_time, 1 / decay

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, valid = allocate(len(codes), np.float64), column.valid
        _smooth(self.state, self.state.view(np.int64), codes, times, column.numbers(np.float64), valid, self._rate, out)
        return self._columns.of(out, valid)


@kernel((INT_STATE, writes(np.int32), POSITIONS, MASK, INT, FLAG, *[writes(np.int32)] * 3))
def _look_back(
    seen: Array,
    ring: Array,
    codes: Array,
    valid: Array,
    rows_back: int,
    fills: bool,
    picks: Array,
    slots: Array,
    rows: Array,
) -> int:
    """Pick each row's earlier value, from this batch or from the store, where each key has `rows_back` slots.

    `ring` holds, for a slot that this batch overwrites, that row plus one, and is left all zero. Those slots
    and rows are listed in `slots` and `rows`, and their number is returned.
    """
    listed = 0
    for row in range(len(codes)):
        slot = code = np.int64(np.uint32(codes[row]))
        if rows_back > 1:
            slot = code * rows_back + seen[code, 0]
            seen[code, 0] = seen[code, 0] + 1 if seen[code, 0] + 1 < rows_back else 0
        before = ring[np.uint64(slot)] - 1
        slots[np.uint32(listed)] = slot
        if fills:
            picks[row] = row if is_valid(valid, row) else (before if before >= 0 else ~slot)
            ring[np.uint64(slot)] = max(picks[row], NOTHING) + 1
            listed += (before < 0) & (picks[row] >= 0)
        else:
            picks[row], ring[np.uint64(slot)] = before if before >= 0 else ~slot, row + 1
            listed += before < 0
    for position in range(listed):
        rows[position], ring[slots[position]] = ring[slots[position]] - 1, 0
    return listed


class LookBack(Running):
    """`lag`, and `fill`, which looks back to the last value that is not null. Both take any type."""

    def __init__(self, output: str, dtype: pl.DataType, rows_back: int = 1, *, fills: bool = False) -> None:
        super().__init__(output, dtype, np.int64, 1)
        self._rows_back, self._fills = rows_back, fills
        self._ring = np.zeros(0, np.int32)
        self._is_on_trial = False
        self._store = ColumnStore(dtype)

    def reserve(self, codes: int) -> None:
        if codes * self._rows_back > _MOST_LAGGED_VALUES:
            raise QueryError(
                f"{self.output!r} would keep {self._rows_back:,} rows for each of {codes:,} keys, and the limit is"
                f" {_MOST_LAGGED_VALUES:,} in all. Use a shorter lag."
            )
        super().reserve(codes)
        self._ring = grown(self._ring, codes * self._rows_back)
        self._store.reserve(codes * self._rows_back)

    def checkpoint(self, groups: Array) -> Undo:
        """Until the undo, no value is written to the store, so there is none to take back."""
        restore_state, self._is_on_trial = super().checkpoint(groups), True

        def undo() -> None:
            restore_state()
            self._is_on_trial = False

        return undo

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        picks = allocate(len(codes), np.int32)
        slots, rows = np.empty((2, min(len(codes), len(self._ring)) + 1), np.int32)
        listed = _look_back(
            self.state, self._ring, codes, column.valid, self._rows_back, self._fills, picks, slots, rows
        )
        result = self._store.pick(picks, column)
        if not self._is_on_trial:
            self._store.put(slots[:listed], column, rows[:listed])
        return result

    def clear(self, codes: Array) -> None:
        super().clear(codes)
        slots = (codes[:, None] * self._rows_back + first_positions(self._rows_back)).ravel()
        self._store.put(slots, self._store.pick(np.array([NOTHING], np.int32)), np.zeros_like(slots))

    def state_bytes(self) -> int:
        return super().state_bytes() + self._ring.nbytes + self._store.state_bytes()


class Delta(LookBack):
    def __init__(self, output: str, dtype: pl.DataType, rows_back: int) -> None:
        super().__init__(output, dtype, rows_back)
        # A difference can be negative, or too large for a narrow type.
        self._integer_type = (
            (pl.Int64() if dtype != pl.UInt64 and flat_layout(dtype) else pl.Int128()) if dtype.is_integer() else None
        )
        empty = column_of(pl.Series(dtype=dtype))
        self.dtype = self._difference(empty, empty).dtype

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        before = super().advance(codes, times, column)
        if self._integer_type != pl.Int64:
            return column_of(self._difference(column, before))
        one, other, valid = column.numbers(np.int64), before.numbers(np.int64), column.mask() & before.mask()
        change = one - other
        if (((one ^ other) & (one ^ change) < 0) & valid).any():
            raise overflow_error(self.output, self.dtype)
        return self._columns.of(change, valid)

    def _difference(self, now: Column, before: Column) -> pl.Series:
        one, other = now.series(), before.series()
        if self._integer_type is None or one.dtype == self._integer_type:
            return one - other
        return one.cast(self._integer_type) - other.cast(self._integer_type)
