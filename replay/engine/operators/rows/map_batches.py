"""The user's own function as an operator."""

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter, concat_changes
from replay.engine.jit import NO_POSITIONS, Array, positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.rows.tracing import in_given_order, rows_kept
from replay.engine.rows.batch import Batch
from replay.engine.state.by_id import OpenIds
from replay.errors import QueryError

_ALIKE = ({pl.Categorical, pl.Enum}, {pl.Date, pl.Datetime})


def _spelling(dtype: pl.DataType) -> str:
    return re.sub(r"(?<![\w'/])(?!None)(?=[A-Z])", "pl.", repr(dtype))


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


def _bar_ends(parent: Node, schema: pl.Schema, kept_times: list[str]) -> dict[str, bool]:
    """If the function may have renamed or moved a bar's end, it is unknown what its other times mean."""
    kept = parent.bar_ends_in({name: name for name in kept_times})
    if len(kept) == len(parent.bar_ends):
        return kept
    unknown = (name for name, dtype in schema.items() if dtype == pl.Datetime)
    return {name: False for name in unknown if name in parent.bar_ends or name not in parent.schema} | kept


class MapBatches(Node):
    """From a table that settles, the function gets only the final rows, and the result has no others."""

    def __init__(
        self,
        label: str,
        parent: Node,
        function: Callable[[pl.DataFrame], pl.DataFrame],
        schema: pl.Schema,
        *,
        keeps_time: bool,
        converts: bool,
        is_guess: bool,
    ) -> None:
        """`converts` accepts another type for a column if no value changes in the cast.

        A schema that `is_guess` gives way to the first real batch's, if nothing has been built on it.
        """
        super().__init__(label, parent)
        self._function = function
        self._output = schema
        self._names, self._dtypes = schema.names(), schema.dtypes()
        self._converts, self._is_guess = converts, is_guess
        self._clock_is_required = self._clock_is_broken = self._has_made_rows = False
        # Rows that become final in the table's order can be numbered afresh, so the function may return any rows.
        settles_in_order = parent.settles_promptly and parent.frontier_is_clock and not parent.order.keys
        self._needs_row_identity = not settles_in_order
        self._counter, self._open = RowCounter(), OpenIds(parent.is_history)
        time = parent.time_column or ""
        times = [name for name, dtype in schema.items() if dtype == pl.Datetime and (keeps_time or name != time)]
        on_clock = time in times and parent.follows_clock(time) and schema[time] == parent.schema[time]
        renumbers = settles_in_order or parent.kind is Kind.APPENDS
        self.declare(
            schema=dict(schema) | parent.hidden,
            kind=parent.kind,
            order=parent.order,
            time_column=time if isinstance(schema.get(time), pl.Datetime) else None,
            clocks=frozenset([time] if on_clock else []),
            bar_ends=_bar_ends(parent, schema, times),
            timed_by=[parent],
            backlog=None,
            is_history=self._counter.is_history if renumbers else parent.is_history,
            lineage=Lineage(
                unchanged(schema.keys() & parent.schema.keys()),
                keys=None,
                ids=Ids.RENUMBERED if renumbers else Ids.KEPT,
                is_presumed=True,
            ),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=False,
            path="your function, once per cycle",
        )

    def compute(self, tick: Tick) -> Change | None:
        change, parent = self.incoming, self.parents[0]
        if self.kind is not Kind.SETTLES:
            return self._numbered(*self._mapped(change), change, tick.is_history)
        if tick.is_cut_short:
            self.rows_held_back = self._open.count_after(change)
        ids, final = change.ids, positions(change.final)
        final = final[np.argsort(ids[final])]
        # A bar that ends exactly at `start` is history, though it closes in the first cycle after it.
        is_history = parent.is_history(ids[final])
        batches = [
            (change.take(rows, parent.schema), flag) for flag in (True, False) if len(rows := final[is_history == flag])
        ]
        mapped = [(*self._mapped(batch), batch, flag) for batch, flag in batches]
        results = [result for each in mapped if (result := self._numbered(*each)) is not None]
        return concat_changes(results, self.schema) if results else None

    def _mapped(self, change: Change) -> tuple[Batch, Array]:
        """The function's result, and the input row behind each of its rows if that is needed."""
        given = self.parents[0].shown(change.rows)
        if self._needs_row_identity:
            frame, kept = self._traced(given, 0)
            if self.order.keys:
                frame = frame.hstack([change.rows.column(name).take(kept).series(name) for name in self.hidden])
        else:
            frame, kept = self._called(given), NO_POSITIONS
        rows = Batch.of_frame(frame)
        self._check_clock(change.rows, rows, kept)
        self._has_made_rows |= rows.length > 0
        return rows, kept

    def _numbered(self, rows: Batch, kept: Array, given: Change, is_history: bool) -> Change | None:
        if self.kind is Kind.APPENDS or not self._needs_row_identity:
            return self._counter.appended(rows, is_history)
        ids = given.ids
        return Change(rows, ids[kept], given.final[kept], np.concatenate([given.removed, np.delete(ids, kept)]))

    def _traced(self, given: pl.DataFrame, offset: int) -> tuple[pl.DataFrame, Array]:
        """The result, and the input row behind each of its rows. If that is unclear, each half is tried alone."""
        result = self._called(given) if given.height else pl.DataFrame(schema=self._output)
        if not result.height:
            return result, NO_POSITIONS
        if result.height == given.height and (aligned := in_given_order(result, given)) is not None:
            return aligned, np.arange(offset, offset + result.height, dtype=np.int32)
        if result.height > given.height:
            raise QueryError(
                "The function made several rows from one, and the rows of this table can change or are sorted,"
                " so each must stay one row. Apply it before the operation that changes or sorts them."
            )
        for time in self.clocks if self.kind is Kind.SETTLES else ():
            if (kept := rows_kept(result, given, time)) is not None:
                return result, kept + offset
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
        changes = [f"{name!r} is missing" for name in self._output if name not in result.columns]
        columns = {}
        for series in result:
            dtype = self._output.get(series.name)
            may_convert = dtype is not None and (self._converts or series.dtype in (dtype, pl.Null))
            columns[series.name] = _converted(series, dtype) if may_convert and dtype is not None else None
            if columns[series.name] is None:
                changes.append(f"{series.name!r} is " + ("new" if dtype is None else f"{series.dtype}, not {dtype}"))
        if not changes:
            return pl.DataFrame([columns[name] for name in self._output])
        is_misled = self._is_guess and not self._has_made_rows
        if is_misled and not (self.has_readers or self._needs_row_identity):
            self._adopt(result.schema)
            return result
        remedy = "Make it return the same columns and types for every batch."
        if is_misled:
            spelt = ", ".join(f"{name!r}: {_spelling(dtype)}" for name, dtype in result.schema.items())
            remedy = f"The empty batch on which it was first tried may have misled. Declare schema={{{spelt}}}."
        raise QueryError(f"The function's output schema changed: {'; '.join(changes)}. {remedy}")

    def _adopt(self, schema: pl.Schema) -> None:
        self.clocks = frozenset(name for name in self.clocks if schema.get(name) == self._output[name])
        if not isinstance(schema.get(self.time_column or ""), pl.Datetime):
            self.time_column = None
        self._output, self.schema = schema, dict(schema)
        self._names, self._dtypes = schema.names(), schema.dtypes()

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
        self._refuse_broken_clock(self._clock_is_required)

    def on_clock_required(self) -> None:
        self._refuse_broken_clock(True)
        self._clock_is_required = True

    def _refuse_broken_clock(self, is_required: bool) -> None:
        if self._clock_is_broken and is_required:
            raise QueryError(
                f"The function in {self.label} changed or reordered {self.time_column!r}, which a later operation"
                " expects in clock order. Leave the times as they are, or pass keeps_time=False."
            )
