"""The aggregates whose result does not depend on the order of the rows. Nulls are skipped, as in polars."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from replay.engine.inputs import Inputs
from replay.engine.jit import (
    ALL_VALID,
    FLAG,
    FLOATS,
    INT,
    INTS,
    MASK,
    NO_INTS,
    POSITIONS,
    Array,
    first_positions,
    grown,
    is_valid,
    kernel,
    positions,
    reads,
    writes,
)
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import BoxedColumn, Column, NumberColumns, column_of
from replay.engine.rows.numbers import (
    FLOAT_STATE,
    INT_STATE,
    carry,
    divided,
    fits_int64,
    overflow_error,
    real_type,
)
from replay.engine.state.dictionary import Dictionary
from replay.engine.state.group_state import GroupState, Undo
from replay.engine.state.keys import KeyReaders
from replay.engine.state.store import NOTHING, ColumnStore
from replay.formulas import Call

_NO_FLOATS = np.empty(0, np.float64)


@kernel((INT_STATE, POSITIONS, MASK))
def _count(state: Array, groups: Array, valid: Array) -> None:
    for row in range(len(groups)):
        group, present = np.uint32(groups[row]), is_valid(valid, row)
        state[group, 0] += present


@kernel((INT_STATE, POSITIONS, INTS, MASK))
def _sum_exactly(state: Array, groups: Array, values: Array, valid: Array) -> None:
    """The state is a wrapped sum, how often it has wrapped, and, if there is a third field, the count."""
    for row in range(len(groups)):
        group = np.uint32(groups[row])
        value = values[row] if is_valid(valid, row) else 0
        overflow = carry(state[group, 0], value)
        if overflow:
            state[group, 1] += overflow
        state[group, 0] += value
        if state.shape[1] > 2:
            state[group, 2] += is_valid(valid, row)


@kernel((reads(np.int64, 2), writes(np.int64), writes(np.float64)))
def _means(sums: Array, whole: Array, real: Array) -> None:
    for group in range(len(whole)):
        count = max(sums[2, group], 1)
        whole[group], real[group] = divided(sums[0, group], sums[1, group], count)


@kernel(*[(FLOAT_STATE, POSITIONS, FLOATS, MASK, weights) for weights in (FLOATS, INTS)])
def _sum(state: Array, groups: Array, values: Array, valid: Array, weights: Array) -> None:
    for row in range(len(groups)):
        if is_valid(valid, row):
            group = np.uint32(groups[row])
            state[group, 0] += 1
            if len(weights):
                state[group, 1] += values[row] * weights[row]
                state[group, 2] += weights[row]
            else:
                state[group, 1] += values[row]


@kernel((FLOAT_STATE, POSITIONS, FLOATS, MASK))
def _spread(state: Array, groups: Array, values: Array, valid: Array) -> None:
    """Welford's method, on each value's distance from the group's first, so that a large level costs no digits."""
    for row in range(len(groups)):
        if is_valid(valid, row):
            group = np.uint32(groups[row])
            count = state[group, 0] = state[group, 0] + 1
            if count == 1:
                state[group, 3] = values[row]
            value = values[row] - state[group, 3]
            distance = value - state[group, 1]
            state[group, 1] += distance * (1 / count)
            state[group, 2] += distance * (value - state[group, 1])


@kernel((INT_STATE, POSITIONS, INTS, MASK, FLAG), (FLOAT_STATE, POSITIONS, FLOATS, MASK, FLAG))
def _extreme(state: Array, groups: Array, values: Array, valid: Array, largest: bool) -> None:
    for row in range(len(groups)):
        group = np.uint32(groups[row])
        if is_valid(valid, row):
            value = values[row]
            if state[group, 0] == 0:
                state[group, 0], state[group, 1] = 1, value
            # These pass over NaN, and compile to no branch.
            state[group, 1] = np.fmax(state[group, 1], value) if largest else np.fmin(state[group, 1], value)


@kernel((FLOAT_STATE, POSITIONS, INT, writes(np.float64), writes(np.bool_)))
def _divide(state: Array, groups: Array, divisor: int, means: Array, valid: Array) -> None:
    for position, group in enumerate(groups):
        means[position], valid[position] = state[group, 1] / state[group, divisor], state[group, 0] > 0


class Accumulator(GroupState):
    def __init__(self, call: Call, dtype: pl.DataType, number: type[np.number[Any]], width: int, *inputs: str) -> None:
        super().__init__(number, width)
        self.call, self.dtype, self.inputs = call, dtype, inputs
        self._columns = NumberColumns(dtype)

    def fold(self, groups: Array, rows: Batch) -> None:
        raise NotImplementedError

    def finish(self, groups: Array) -> Column:
        raise NotImplementedError

    def _read(self, rows: Batch) -> tuple[Array, Array]:
        column = rows.column(self.inputs[0])
        return column.numbers(self.number), column.valid


class Count(Accumulator):
    def fold(self, groups: Array, rows: Batch) -> None:
        _count(self.state, groups, rows.column(self.inputs[0]).valid if self.inputs else ALL_VALID)

    def finish(self, groups: Array) -> Column:
        return self._columns.of(self.fields(groups)[0])


class ExactSum(Count):
    def fold(self, groups: Array, rows: Batch) -> None:
        _sum_exactly(self.state, groups, *self._read(rows))

    def finish(self, groups: Array) -> Column:
        sums = self.fields(groups)
        if np.count_nonzero(sums[1]):
            raise overflow_error(self.call.output, self.dtype)
        return self._columns.of(sums[0])


class ExactMean(ExactSum):
    """Of integers or times, from their 128-bit sum. A mean time is rounded toward zero, to a whole tick."""

    def finish(self, groups: Array) -> Column:
        sums, whole, real = self.fields(groups), np.empty(len(groups), np.int64), np.empty(len(groups))
        _means(sums, whole, real)
        return self._columns.of(real if self.dtype.is_float() else whole, sums[2] > 0)


class RealSum(Accumulator):
    """`sum`, `avg` and `wavg`, from the count, the weighted sum and the sum of the weights."""

    has_whole_weights = False

    def fold(self, groups: Array, rows: Batch) -> None:
        (values, valid), weights = self._read(rows), _NO_FLOATS
        if len(self.inputs) > 1:
            column = rows.column(self.inputs[1])
            weights = column.numbers(np.int64 if self.has_whole_weights else np.float64)
            if len(column.valid):
                valid = valid & column.valid if len(valid) else column.valid
        _sum(self.state, groups, values, valid, weights)

    def finish(self, groups: Array) -> Column:
        if self.call.function == "sum":
            return self._columns.of(self.fields(groups)[1])
        means, valid = np.empty(len(groups)), np.empty(len(groups), np.bool_)
        _divide(self.state, groups, 2 if len(self.inputs) > 1 else 0, means, valid)
        return self._columns.of(means, valid)


class Spread(Accumulator):
    def fold(self, groups: Array, rows: Batch) -> None:
        _spread(self.state, groups, *self._read(rows))

    def finish(self, groups: Array) -> Column:
        count, _, squares, _ = self.fields(groups)
        variance = squares / np.maximum(count - 1, 1)
        return self._columns.of(np.sqrt(variance) if self.call.function == "std" else variance, count > 1)


class Extreme(Accumulator):
    def fold(self, groups: Array, rows: Batch) -> None:
        _extreme(self.state, groups, *self._read(rows), self.call.function == "max")

    def finish(self, groups: Array) -> Column:
        seen, best = self.fields(groups)
        return self._columns.of(best, seen > 0)


class CountDistinct(Count):
    """Null counts as a value. It remembers each (group, value) pair that it has seen.

    A group's number is used again once its bar has closed, so pairs hold a serial number that never is.
    """

    def __init__(self, call: Call, name: str, dtype: pl.DataType) -> None:
        super().__init__(call, pl.Int64(), np.int64, 2, name)
        self._values = KeyReaders().for_groups([(name, dtype)], self)
        self._pairs = Dictionary()
        self._seen = np.zeros(0, np.bool_)
        self._last_added = NO_INTS
        self._serials = 0

    def fold(self, groups: Array, rows: Batch) -> None:
        if self._pairs.is_crowded:
            self._forget_closed_groups()
        unnumbered = np.unique(groups[self.state[groups, 1] == 0])
        self.state[unnumbered, 1] = np.arange(len(unnumbered)) + self._serials + 1
        self._serials += len(unnumbered)
        pairs = self._pairs.encode_integers(self.state[groups, 1] << 32 | rows.codes(self._values))
        self._seen = grown(self._seen, self._pairs.size)
        unseen = ~self._seen[pairs]
        self._last_added, first = np.unique(pairs[unseen], return_index=True)
        self._seen[self._last_added] = True
        _count(self.state, groups[unseen][first], ALL_VALID)

    def codes_of(self, rows: Batch) -> tuple[Array, int]:
        """For use in place of `fold`: a code for each row's value, good until the next call, and a bound on them."""
        self._serials += 1
        self._values.space.begin_cycle(self._serials)
        return rows.codes(self._values), self._values.space.size

    def _forget_closed_groups(self) -> None:
        seen = positions(self._seen)
        self._seen[seen] = np.isin(self._pairs.integers(seen) >> 32, self.state[:, 1])
        self._pairs.keep(positions(self._seen))
        self._values.space.free_unused()

    def keys_in_use(self) -> Array:
        return self._pairs.integers(positions(self._seen)) & 0xFFFFFFFF

    def checkpoint(self, groups: Array) -> Undo:
        counts = self.state[groups, 0]

        def undo() -> None:
            self.state[groups, 0], self._seen[self._last_added] = counts, False

        return undo

    def state_bytes(self) -> int:
        return super().state_bytes() + self._seen.nbytes + self._pairs.state_bytes() + self._values.state_bytes()


class Combined(Accumulator):
    """`sum`, `min` and `max` of types that kernels cannot read: polars combines the new values with the old."""

    def __init__(self, call: Call, name: str, dtype: pl.DataType) -> None:
        self._is_sum = call.function == "sum"
        if self._is_sum and isinstance(dtype, pl.Decimal):
            dtype = pl.Decimal(38, dtype.scale)
        super().__init__(call, dtype, np.int64, 0, name)
        self._store = ColumnStore(dtype)

    def reserve(self, groups: int) -> None:
        self._store.reserve(groups)

    def fold(self, groups: Array, rows: Batch) -> None:
        touched = np.unique(groups)
        values = pl.concat([self._store.pick(~touched).series(), rows.series(self.inputs[0]).cast(self.dtype)])
        grouped = pl.DataFrame({"group": np.concatenate([touched, groups]), "value": values}).group_by("group")
        value = pl.col("value")
        if self._is_sum:
            # polars wraps silently, which shows as a total far from the approximate one.
            totals = grouped.agg(
                value.sum(), rough=value.cast(pl.Float64).sum(), size=value.cast(pl.Float64).abs().sum()
            )
            if totals.select(((value.cast(pl.Float64) - pl.col("rough")).abs() > pl.col("size") * 1e-6).any()).item():
                raise overflow_error(self.call.output, self.dtype)
        else:
            totals = grouped.agg(value.max() if self.call.function == "max" else value.min())
        self._put(totals["group"].to_numpy(), column_of(totals["value"]))

    def finish(self, groups: Array) -> Column:
        values = self._store.pick(~groups)
        return BoxedColumn(values.series().fill_null(strategy="zero")) if self._is_sum else values

    def checkpoint(self, groups: Array) -> Undo:
        return partial(self._put, groups, self._store.pick(~groups))

    def clear(self, groups: Array) -> None:
        self._put(groups, self._store.pick(np.full_like(groups, NOTHING)))

    def _put(self, groups: Array, values: Column) -> None:
        self._store.put(groups, values, first_positions(len(groups)))

    def state_bytes(self) -> int:
        return self._store.state_bytes()


def accumulator(call: Call, inputs: Inputs) -> Accumulator:
    function = call.function
    arguments = [inputs.argument(argument, call) for argument in call.arguments]
    names = [name for name, _ in arguments]
    if function == "count":
        return Count(call, pl.Int64(), np.int64, 1, *names)
    dtype = arguments[0][1]
    is_number = all(each.is_numeric() or each == pl.Boolean for _, each in arguments)
    if function == "count_distinct":
        return CountDistinct(call, names[0], dtype)
    if function in ("min", "max") and (fits_int64(dtype) or dtype.is_float()):
        return Extreme(call, dtype, np.float64 if dtype.is_float() else np.int64, 2, *names)
    if function in ("min", "max") and not (dtype.is_nested() or dtype == pl.Object):
        return Combined(call, names[0], dtype)
    if function == "sum" and (is_number or dtype == pl.Duration) and not dtype.is_float():
        if fits_int64(dtype):
            return ExactSum(call, pl.Int64() if is_number else dtype, np.int64, 2, *names)
        return Combined(call, names[0], dtype)
    if function == "avg" and fits_int64(dtype) and (is_number or dtype in (pl.Duration, pl.Datetime)):
        return ExactMean(call, pl.Float64() if is_number else dtype, np.int64, 3, *names)
    if function in ("sum", "avg", "wavg") and is_number:
        total = RealSum(call, real_type(dtype), np.float64, 3, *names)
        total.has_whole_weights = fits_int64(arguments[-1][1])
        return total
    if function in ("var", "std") and is_number:
        return Spread(call, real_type(dtype), np.float64, 4, *names)
    raise call.type_error(*(each for _, each in arguments))
