"""Working out row-wise polars expressions on a batch, at the least cost for a small one."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.rows.array_formula import ArrayFormula, array_formula
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, NumberColumns, column_of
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
    """Expressions that do not read each other's results."""

    def __init__(self, expressions: Sequence[pl.Expr], schema: pl.Schema) -> None:
        self._copies = {each.meta.output_name(): name for each in expressions if (name := copied_column(each))}
        self._on_arrays: dict[str, tuple[NumberColumns, ArrayFormula]] = {}
        others = []
        for each in (each for each in expressions if not copied_column(each)):
            if found := array_formula(each, schema, _exact_check(each, schema)):
                self._on_arrays[each.meta.output_name()] = NumberColumns(found[0]), found[1]
            else:
                others.append(each)
        self._in_polars = _InPolars(others, schema) if others else None
        self._order = pl.DataFrame(schema=schema).select(expressions).columns

    def columns(self, rows: Batch) -> dict[str, Column]:
        found: dict[str, Any] = dict.fromkeys(self._order)
        for name, original in self._copies.items():
            found[name] = rows.column(original)
        for name, (columns, formula) in self._on_arrays.items():
            found[name] = columns.of(*formula(rows))
        if self._in_polars is not None:
            found |= self._in_polars.columns(rows)
        return found

    def passes(self, rows: Batch) -> Array:
        """Where the only expression, a condition, is true."""
        for _, formula in self._on_arrays.values():
            flags, valid = formula(rows)
            return flags & valid if len(valid) else flags
        series = self.columns(rows).popitem()[1].series()
        return (series.fill_null(False) if series.has_nulls() else series).to_numpy()


def _exact_check(expression: pl.Expr, schema: pl.Schema) -> Callable[[Batch], None]:
    """Raises if the expression overflows in a batch. Few ever need it, so it is built when first called."""
    built = cache(partial(overflow_check, expression, schema))

    def check(rows: Batch) -> None:
        if check_frame := built():
            check_frame(rows.frame_of(list(dict.fromkeys(columns_read(expression, schema)))))

    return check


class _InPolars:
    """One call for all the expressions, which is shown only the columns that they read."""

    def __init__(self, expressions: Sequence[pl.Expr], schema: pl.Schema) -> None:
        self._expressions = expressions
        read = {name for each in expressions for name in columns_read(each, schema)}
        self._inputs = [name for name in schema if name in read] or schema.names()[:1]  # constants need a height
        self._checks = [check for each in expressions if (check := overflow_check(each, schema))]
        self._outputs = pl.DataFrame(schema=schema).select(expressions).columns
        # polars passes operands to its threads, which trebles a small call's cost, unless each has an expression.
        missing = pl.thread_pool_size() - len(expressions)
        padding = [pl.first().alias(hidden_name()) for _ in range(missing if missing <= _MOST_PADDING else 0)]
        self._padded = [*expressions, *padding]

    def columns(self, rows: Batch) -> dict[str, Column]:
        # polars divides by a constant through its reciprocal, except in a chunk of one row. The last digit would then
        # depend on the step, so no such chunk is shown to it.
        frame = (rows.take(_TWICE, self._inputs) if rows.length == 1 else rows).frame_of(self._inputs).rechunk()
        is_small = rows.length < THREADED_FROM_ROWS
        results = frame.with_columns_seq(self._padded) if is_small else frame.with_columns(self._expressions)
        for check in self._checks if rows.length else ():
            check(frame)
        found = {name: column_of(results.get_column(name)) for name in self._outputs}
        return {name: column.slice(0, 1) for name, column in found.items()} if rows.length == 1 else found
