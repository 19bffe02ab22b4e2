"""From an `update_by` formula to the function that works it out."""

import math
from decimal import Decimal

import numpy as np
import polars as pl

from replay.engine.inputs import Inputs, require_function
from replay.engine.jit import NO_INTS, Array, positions
from replay.engine.node import Node
from replay.engine.operators.windows.rolling import Rolling
from replay.engine.operators.windows.running import (
    AVG,
    COUNT,
    MAX,
    MIN,
    STD,
    SUM,
    Cumulative,
    Delta,
    Ema,
    LookBack,
    Running,
)
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import BoxedColumn, Column
from replay.engine.rows.numbers import HIGHEST, as_int64, fits_int64, real_type
from replay.engine.state.heaps import QuantileSpec
from replay.engine.state.moments import correlation_type
from replay.engine.state.store import NOTHING, ColumnStore
from replay.errors import QueryError
from replay.formulas import Call, FixedDuration
from replay.times.ticks import nanos_per_tick

_STATISTICS = {"sum": SUM, "min": MIN, "max": MAX, "avg": AVG, "std": STD, "count": COUNT}
FUNCTIONS = (
    dict.fromkeys(["fill", "cum_sum", "cum_min", "cum_max"], "column")
    | dict.fromkeys(["lag", "delta"], "column[, rows]")
    | dict.fromkeys(["ema", *(f"rolling_{name}" for name in (*_STATISTICS, "median"))], "column, duration or rows")
    | {"rolling_quantile": "column, quantile, duration or rows", "rolling_corr": "column, column, duration or rows"}
)


def _length(call: Call, *, allows_time: bool) -> float:
    given = call.arguments[-1] if len(call.arguments) > 1 else 1
    length = given.nanos if isinstance(given, FixedDuration) and allows_time else given
    if not isinstance(length, int | (float if call.function == "ema" else int)) or not 0 < length <= HIGHEST:
        wanted = "a positive duration, such as '10s', or number of rows" if allows_time else "a positive number of rows"
        place = "third" if len(call.arguments) > 2 else "second"
        raise QueryError(f"The {place} argument of {call.function} in {call.output!r} must be {wanted}.")
    return length


def _width(call: Call, per_tick: int) -> int:
    """A window's length in rows, or in ticks of the time column, rounded up."""
    return -(-math.floor(_length(call, allows_time=True)) // per_tick)


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Boolean


def _result_type(call: Call, statistic: str, dtype: pl.DataType) -> pl.DataType:
    """The type of a cumulative or rolling statistic of a column."""
    match statistic:
        case "count":
            return pl.Int64()
        case "sum" if dtype.is_float() or dtype == pl.Duration:
            return dtype
        case "sum" if _is_number(dtype):
            return pl.Int64()
        case "avg" | "std" if _is_number(dtype):
            return real_type(dtype)
        case "min" | "max" if _is_number(dtype) or dtype.is_temporal():
            return dtype
    raise call.type_error(dtype)


class Window:
    """One function, with the column that it reads. Decimals pass through the kernels as whole numbers."""

    def __init__(self, call: Call, inputs: Inputs, parent: Node, time: str | None) -> None:
        require_function(call, FUNCTIONS, "update_by")
        family, _, statistic = call.function.partition("_")  # such as "rolling" and "sum"
        self.input, dtype = inputs.argument(call.arguments[0], call)
        self._others = [inputs.argument(call.arguments[1], call)] if statistic == "corr" else []
        self.copies_values = family in ("fill", "lag") or statistic in ("min", "max")
        self._decimal: pl.Decimal | None = None
        self._narrows = (
            statistic in ("sum", "min", "max") and dtype.is_numeric() and not (dtype.is_float() or fits_int64(dtype))
        )
        """Whether the values are decimals or wide integers, which the kernels get as int64."""
        if self._narrows:
            if isinstance(dtype, pl.Decimal):
                self._decimal = pl.Decimal(38, dtype.scale) if statistic == "sum" else dtype
            dtype = pl.Int64()
        uses_time = family in ("ema", "rolling") and isinstance(call.arguments[-1], FixedDuration)
        self.time = parent.require_time(time, call.function)[0] if uses_time else None
        per_tick = nanos_per_tick(parent.schema[self.time]) if self.time else 1
        self.function = self._function(call, dtype, per_tick)
        self.dtype = self._decimal or self.function.dtype

    def _function(self, call: Call, dtype: pl.DataType, per_tick: int) -> Running:
        (family, _, statistic), output, uses_time = call.function.partition("_"), call.output, self.time is not None
        if family in ("fill", "lag"):
            return LookBack(output, dtype, int(_length(call, allows_time=False)), fills=family == "fill")
        if family == "delta" and (dtype.is_numeric() or dtype.is_temporal()):
            return Delta(output, dtype, int(_length(call, allows_time=False)))
        if family == "ema" and _is_number(dtype):
            return Ema(output, real_type(dtype), _length(call, allows_time=True) / per_tick, uses_time=uses_time)
        if statistic in ("median", "quantile", "corr"):
            return self._quantile_or_correlation(call, dtype, _width(call, per_tick))
        exact = statistic != "std" and (statistic == "count" or fits_int64(dtype))
        dtype = _result_type(call, statistic, dtype)
        if family == "cum":
            return Cumulative(output, dtype, _STATISTICS[statistic])
        return Rolling(output, dtype, _STATISTICS[statistic], _width(call, per_tick), uses_time=uses_time, exact=exact)

    def _quantile_or_correlation(self, call: Call, dtype: pl.DataType, width: int) -> Running:
        """These are imported only now, which spares other queries the time to compile them."""
        if self._others:
            from replay.engine.operators.windows.rolling_correlation import RollingCorrelation

            dtype = correlation_type(call, dtype, self._others[0][1])
            return RollingCorrelation(call.output, dtype, width, uses_time=self.time is not None)
        from replay.engine.operators.windows.rolling_quantile import RollingQuantile

        return RollingQuantile(call.output, QuantileSpec(call, dtype), width, uses_time=self.time is not None)

    def of(self, rows: Batch, codes: Array, *, is_in_time_order: bool) -> Column:
        run = self.function.advance
        column = as_int64(rows.series(self.input), self.function.output) if self._narrows else rows.column(self.input)
        columns = [column, *(rows.column(name) for name, _ in self._others)]
        if self.time is None or is_in_time_order:
            result = run(codes, rows.times(self.time) if self.time else NO_INTS, *columns)
        else:
            times, order = rows.times(self.time), positions(rows.column(self.time).mask())
            order = order[np.argsort(times[order], kind="stable")]
            restored = np.full(rows.length, NOTHING, np.int32)  # a row with no time is in no window
            restored[order] = np.arange(len(order))
            in_order = run(codes[order], times[order], *(each.take(order) for each in columns))
            result = ColumnStore(self.function.dtype).pick(restored, in_order)
        if self._decimal is None:
            return result
        unit = pl.Series([Decimal(1).scaleb(-self._decimal.scale)])
        return BoxedColumn((result.series().cast(pl.Decimal(38, 0)) * unit).cast(self._decimal))
