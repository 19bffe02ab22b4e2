"""Working out row-wise polars expressions on a batch, at the least cost for a small one."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, column_of
from replay.engine.rows.order import hidden_name
from replay.formulas import overflow_check

_TWICE = np.zeros(2, np.int32)
THREADED_FROM_ROWS = 10_000
"""For fewer rows, the threads of polars cost more than they save."""
_MOST_PADDING = 8
"""With more threads than this, the padding would cost what it saves."""


def copied_column(expression: pl.Expr) -> str | None:
    """The column that the expression only copies, if that is all it does."""
    bare = expression.meta.undo_aliases()
    return bare.meta.output_name() if bare.meta.is_column() else None


def columns_read(expression: pl.Expr, schema: pl.Schema) -> list[str]:
    """All the columns, if the expression holds a selector."""
    return schema.names() if expression.meta.has_multiple_outputs() else expression.meta.root_names()


class RowWise:
    """Expressions that do not read each other's results. Only the columns that they read are shown to polars."""

    def __init__(self, expressions: Sequence[pl.Expr], schema: pl.Schema) -> None:
        self._copies = {each.meta.output_name(): name for each in expressions if (name := copied_column(each))}
        self._expressions = [each for each in expressions if not copied_column(each)]
        read = {name for each in self._expressions for name in columns_read(each, schema)}
        self._inputs = [name for name in schema if name in read] or schema.names()[:1]  # constants need a height
        self._checks = [check for each in self._expressions if (check := overflow_check(each, schema))]
        sample = pl.DataFrame(schema=schema)
        self._outputs = sample.select(self._expressions).columns
        self._order = sample.select(expressions).columns
        # polars passes operands to its threads, which trebles a small call's cost, unless each has an expression.
        missing = pl.thread_pool_size() - len(self._expressions)
        padding = [pl.first().alias(hidden_name()) for _ in range(missing if missing <= _MOST_PADDING else 0)]
        self._padded = [*self._expressions, *padding]

    def columns(self, rows: Batch) -> dict[str, Column]:
        found = {name: rows.column(original) for name, original in self._copies.items()}
        if not self._expressions:
            return found
        # polars divides by a constant through its reciprocal, except in a chunk of one row. The last digit would then
        # depend on the step, so no such chunk is shown to it.
        frame = (rows.take(_TWICE, self._inputs) if rows.length == 1 else rows).frame_of(self._inputs).rechunk()
        is_small = rows.length < THREADED_FROM_ROWS
        results = frame.with_columns_seq(self._padded) if is_small else frame.with_columns(self._expressions)
        for check in self._checks if rows.length else ():
            check(frame)
        for name in self._outputs:
            column = column_of(results.get_column(name))
            found[name] = column.slice(0, 1) if rows.length == 1 else column
        return {name: found[name] for name in self._order} if self._copies else found
