"""The user's own function as an operator."""

from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from replay.engine.batch import Batch
from replay.engine.change import Change, Kind
from replay.engine.jit import NO_POSITIONS, Array
from replay.engine.node import Node, Tick
from replay.errors import QueryError

_ALIKE = ({pl.Categorical, pl.Enum}, {pl.Date, pl.Datetime})


def _described(schema: Mapping[str, pl.DataType]) -> str:
    return "{" + ", ".join(f"{name}: {dtype}" for name, dtype in schema.items()) + "}"


def _converted(series: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    """The series as `dtype`, if it differs only as pandas makes one column differ from batch to batch."""
    if series.dtype == dtype:
        return series
    if series.null_count() == len(series):
        return pl.Series(series.name, dtype=dtype).clear(len(series))
    kinds = {each.base_type() for each in (series.dtype, dtype)}
    if (series.dtype.is_numeric() and dtype.is_numeric()) or kinds in _ALIKE or len(kinds) == 1:
        try:
            converted = series.cast(dtype)
            return converted if converted.cast(series.dtype).equals(series) else None
        except pl.exceptions.PolarsError:
            return None
    return None


class MapBatches(Node):
    path = "your function, once per cycle"
    is_stateless = True

    def __init__(
        self,
        label: str,
        parent: Node,
        function: Callable[[pl.DataFrame], pl.DataFrame],
        schema: pl.Schema,
        *,
        keeps_time: bool,
        converts: bool,
    ) -> None:
        """`converts` accepts another type for a column if no value changes in the cast."""
        super().__init__(label, parent)
        self._function = function
        self._output = schema
        self._names, self._dtypes = schema.names(), schema.dtypes()
        self._converts = converts
        self.schema = dict(schema) | parent.hidden
        time = parent.time_column or ""
        self.time_column = time if isinstance(schema.get(time), pl.Datetime) else None
        keeps_time = keeps_time and time in parent.clocks and schema.get(time) == parent.schema[time]
        self.clocks = frozenset([time] if keeps_time else [])
        self._clock_is_relied_on = self._clock_is_broken = False
        self._needs_row_identity = parent.kind is not Kind.APPENDS or bool(parent.order.keys)
        self._made = 0

    def step(self, tick: Tick) -> Change | None:
        change = self.inputs[0].change
        assert change is not None
        given = self.parents[0].shown(change.rows)
        if self._needs_row_identity:
            frame, kept = self._traced(given, 0)
            if self.order.keys:
                frame = frame.hstack([change.rows.column(name).take(kept).series(name) for name in self.hidden])
        else:
            frame, kept = self._called(given), NO_POSITIONS
        rows = Batch.of_frame(frame)
        self._check_clock(change.rows, rows, kept)
        if self.kind is Kind.APPENDS:
            self._made += rows.length
            return Change(rows, self._made - rows.length) if rows.length else None
        ids = change.ids
        return Change(rows, ids[kept], change.final[kept], np.concatenate([change.removed, np.delete(ids, kept)]))

    def _traced(self, given: pl.DataFrame, offset: int) -> tuple[pl.DataFrame, Array]:
        """The result, and the input row behind each of its rows. Halving finds the rows that a filter drops."""
        result = self._called(given) if given.height else pl.DataFrame(schema=self._output)
        if result.height in (0, given.height):
            return result, np.arange(offset, offset + result.height, dtype=np.int32)
        if result.height > given.height:
            raise QueryError(
                "The function made several rows from one, and the rows of this table can change or are sorted,"
                " so each must stay one row. Apply it before the step that changes or sorts them."
            )
        half = given.height // 2
        first, first_kept = self._traced(given[:half], offset)
        second, second_kept = self._traced(given[half:], offset + half)
        return first.vstack(second), np.concatenate([first_kept, second_kept])

    def _called(self, given: pl.DataFrame) -> pl.DataFrame:
        result = self._function(given.clone())
        if result.columns == self._names and result.dtypes == self._dtypes:
            return result
        if not result.height:
            return pl.DataFrame(schema=self._output)
        if sorted(result.columns) == sorted(self._output):
            columns = [
                _converted(result[name], dtype)
                for name, dtype in self._output.items()
                if self._converts or result[name].dtype in (dtype, pl.Null)
            ]
            if len(columns) == result.width and all(column is not None for column in columns):
                return pl.DataFrame(columns)
        raise QueryError(
            f"The function's output schema changed from {_described(self._output)} to {_described(result.schema)}."
            " Make it return the same columns and types for every batch. If it does, and only an empty batch"
            " misleads, declare them with map_batches(..., schema={...})."
        )

    def _check_clock(self, given: Batch, result: Batch, kept: Array) -> None:
        for name in self.clocks if result.length else ():
            if result.length == given.length and result.series(name).equals(given.series(name)):
                continue
            column = result.column(name)
            before, after = given.times(name), column.numbers(np.int64)
            if self._needs_row_identity:
                holds = np.array_equal(before[kept], after)
            else:
                holds = before[0] <= after[0] and after[-1] <= before[-1] and bool((after[1:] >= after[:-1]).all())
            if not (holds and column.valid.all()):
                self._clock_is_broken = True
        self._require_clock()

    def rely_on_clocks(self) -> None:
        super().rely_on_clocks()
        self._require_clock(relied_on=True)
        self._clock_is_relied_on = True

    def _require_clock(self, relied_on: bool = False) -> None:
        if self._clock_is_broken and (relied_on or self._clock_is_relied_on):
            raise QueryError(
                f"The function in {self.label} changed or reordered {self.time_column!r}, which a later step"
                " expects in clock order. Leave the times as they are, or pass keeps_time=False."
            )
