"""The columns that an operator works out for each group of rows, whatever makes a group."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from replay.engine.inputs import Inputs, require_function, require_new
from replay.engine.jit import Array
from replay.engine.node import Node
from replay.engine.operators.groups.accumulators import Accumulator, accumulator
from replay.engine.parallel import map_in_parallel
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.engine.state.keys import Key
from replay.engine.state.moments import MOMENTS, correlation_type
from replay.engine.state.store import RowStore
from replay.errors import QueryError
from replay.formulas import Call

AGGREGATES = (
    {"count": "[column]", "wavg": "column, weight"}
    | dict.fromkeys(["sum", "min", "max", "avg", "var", "std", "first", "last", "count_distinct", "median"], "column")
    | {"quantile": "column, quantile", "corr": "column, column"}
)


def _accumulator(call: Call, inputs: Inputs) -> Accumulator:
    """Quantiles and correlations are imported only now, which spares other queries the time to compile them."""
    if call.function in ("median", "quantile"):
        from replay.engine.operators.groups.quantile import Quantile

        return Quantile(call, *inputs.argument(call.arguments[0], call))
    if call.function == "corr":
        from replay.engine.operators.groups.correlation import Correlation

        (x, x_type), (y, y_type) = (inputs.argument(argument, call) for argument in call.arguments)
        return Correlation(call, correlation_type(call, x_type, y_type), np.float64, MOMENTS, x, y)
    return accumulator(call, inputs)


class Aggregates:
    """Each column is an accumulator's result, or a value of the group's first or last row, which the operator picks."""

    def __init__(self, parent: Node, leading: Sequence[Key] = ()) -> None:
        """`leading` are the first columns, whose values the operator gives."""
        self.inputs = Inputs(parent)
        self.schema = dict(leading)
        self.firsts: dict[str, str] = {}
        self.lasts: dict[str, str] = {}
        self.accumulators: dict[str, Accumulator] = {}
        self.copies: dict[str, str | None] = {}
        """For each result that is one of its input's values, that input."""

    def add_first(self, name: str, column: str) -> None:
        self._add_copy(self.firsts, name, self.inputs.column(column))

    def add_last(self, name: str, column: str) -> None:
        self._add_copy(self.lasts, name, self.inputs.column(column))

    def add_calls(self, calls: Sequence[Call]) -> None:
        for call in calls:
            require_function(call, AGGREGATES, "An aggregation")
            if call.function in ("first", "last"):
                original, _ = self.inputs.argument(call.arguments[0], call)
                self._add_copy(self.firsts if call.function == "first" else self.lasts, call.output, original)
                continue
            require_new(call.output, self.schema)
            added = self.accumulators[call.output] = _accumulator(call, self.inputs)
            self.schema[call.output] = added.dtype
            if call.function in ("min", "max"):
                self.copies[call.output] = added.inputs[0]
        if not self.schema:
            raise QueryError("There is nothing to aggregate. Give at least one aggregate, such as 'N=count()'.")

    def _add_copy(self, copies: dict[str, str], name: str, original: str) -> None:
        require_new(name, self.schema)
        copies[name] = self.copies[name] = original
        self.schema[name] = self.inputs.schema[original]

    @cached_property
    def first_store(self) -> RowStore:
        return RowStore({original: self.inputs.schema[original] for original in self.firsts.values()})

    @cached_property
    def last_store(self) -> RowStore:
        return RowStore({original: self.inputs.schema[original] for original in self.lasts.values()})

    @cached_property
    def accumulated(self) -> set[str]:
        """The columns that `fold` reads."""
        return {name for each in self.accumulators.values() for name in each.inputs}

    def reserve(self, groups: int) -> None:
        self.first_store.reserve(groups)
        self.last_store.reserve(groups)
        for each in self.accumulators.values():
            each.reserve(groups)

    def fold(self, groups: Array, rows: Batch) -> None:
        map_in_parallel(lambda each: each.fold(groups, rows), self.accumulators.values(), len(groups))

    def clear(self, groups: Array) -> None:
        for each in self.accumulators.values():
            each.clear(groups)

    def rows(
        self, groups: Array, leading: Mapping[str, Column], *, firsts: Batch | None = None, lasts: Batch | None = None
    ) -> Batch:
        """The results of these groups. `firsts` and `lasts` are their end rows, if those are not the stored ones."""
        columns: dict[str, Any] = dict.fromkeys(self.schema)
        columns.update(leading)
        if self.firsts:
            firsts = firsts or self.first_store.take(groups)
            for name, original in self.firsts.items():
                columns[name] = firsts.column(original)
        if self.lasts:
            lasts = lasts or self.last_store.take(groups)
            for name, original in self.lasts.items():
                columns[name] = lasts.column(original)
        for name, each in self.accumulators.items():
            columns[name] = each.finish(groups)
        return Batch.of_columns(columns, len(groups))

    def state_bytes(self) -> int:
        stores = self.first_store.state_bytes() + self.last_store.state_bytes()
        return stores + sum(each.state_bytes() for each in self.accumulators.values())
