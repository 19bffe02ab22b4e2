"""Specifications like "Vwap=wavg(Price, Size)", for the operators that look across rows."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from replay.errors import FormulaError, QueryError, SettingError
from replay.formulas.expressions import check_row_wise, polars_errors, remedy_for, show
from replay.formulas.functions import is_row_function
from replay.formulas.parameters import Parameters
from replay.formulas.syntax import Syntax, error_at, parse, split_assignment
from replay.formulas.terms import FixedDuration, constant_value
from replay.formulas.translator import Translator
from replay.times.durations import duration_nanos

type Argument = pl.Expr | int | float | FixedDuration

_EQUIVALENTS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "sum": pl.Expr.sum,
    "min": pl.Expr.min,
    "max": pl.Expr.max,
    "avg": pl.Expr.mean,
    "var": pl.Expr.var,
    "std": pl.Expr.std,
    "median": pl.Expr.median,
    "first": pl.Expr.first,
    "last": pl.Expr.last,
    "count": pl.Expr.count,
    "count_distinct": pl.Expr.n_unique,
    "cum_sum": pl.Expr.cum_sum,
    "cum_min": pl.Expr.cum_min,
    "cum_max": pl.Expr.cum_max,
    "fill": pl.Expr.forward_fill,
    "delta": pl.Expr.diff,
}


@dataclass(frozen=True)
class Call:
    """`output = function(*arguments)`. The operator that runs it checks the name and the arguments."""

    output: str
    function: str
    arguments: tuple[Argument, ...]

    def type_error(self, *dtypes: pl.DataType) -> QueryError:
        """The error for columns of types that the function does not take."""
        return QueryError(
            f"{self.function} in {self.output!r} cannot be taken of {' and '.join(map(str, dtypes))}."
            f" Cast {'them to numbers' if len(dtypes) > 1 else 'the column to a number'} first."
        )


def call_from_text(text: str, schema: pl.Schema, parameters: Parameters) -> Call:
    output, start = split_assignment(text)
    node = parse(text, start)
    if node.kind != "call":
        reason = (
            "Expected one call, like Volume=sum(Size). Put arithmetic inside the call, or in an update that follows."
        )
        raise error_at(text, node.position, reason)
    _refuse_nested_calls(text, node, node.token)
    translator = Translator(text, schema, parameters)
    arguments = tuple(_argument(translator, child) for child in node.children)
    return Call(output or _default_output(text, node.token, arguments), node.token, arguments)


def call_from_expression(expr: pl.Expr, schema: pl.Schema) -> Call:
    with polars_errors(f"Cannot use {show(expr)}", schema):
        outputs = pl.LazyFrame(schema=schema).select(expr).collect_schema().names()
        equivalent = _equivalent(expr.meta.undo_aliases(), schema)
    if len(outputs) != 1:
        raise FormulaError(f"{show(expr)} gives {len(outputs)} columns. Pass one expression for each column.")
    if equivalent is None:
        raise FormulaError(
            f"{show(expr)} cannot be computed a cycle at a time. The outermost call must be pl.len(), pl.corr(), "
            "quantile(q, 'linear') or one of sum, min, max, mean, median, var, std, first, last, count, n_unique, "
            "cum_sum, cum_min, cum_max, forward_fill, shift and diff, with default options. Do further arithmetic in "
            "an update that follows, group with by=, or write a string like 'Vwap=wavg(Price, Size)'."
        )
    function, arguments = equivalent
    for argument in arguments:
        if isinstance(argument, pl.Expr):
            check_row_wise(argument, schema, " Do that in an earlier step, and use its column here.")
    return Call(outputs[0], function, arguments)


def _refuse_nested_calls(text: str, node: Syntax, outer: str) -> None:
    """The usual advice, to use update_by or agg_by, would name the method that the user is calling."""
    for child in node.children:
        _refuse_nested_calls(text, child, outer)
        is_across_rows = child.kind == "call" and not is_row_function(child.token)
        if is_across_rows and (method := re.match(r"Use (update_by|agg_by)", remedy_for(child.token) or "")):
            reason = (
                f"{child.token}() looks at other rows, so it cannot be inside {outer}(). First give it a column of its"
                f" own, as in {method[1]}('Inner={child.token}(...)', by). Then use that column in"
                f" {'update' if is_row_function(outer) else 'a second step'}."
            )
            raise error_at(text, child.position, reason)


def _argument(translator: Translator, node: Syntax) -> Argument:
    term = translator.translate(node)
    value = constant_value(term)
    if isinstance(value, int | float | FixedDuration) and not isinstance(value, bool):
        return value
    if isinstance(value, str):
        with suppress(SettingError):
            return FixedDuration(duration_nanos(value))
    return translator.finish(node, term).expr


def _default_output(text: str, function: str, arguments: tuple[Argument, ...]) -> str:
    inputs = {name for item in arguments if isinstance(item, pl.Expr) for name in item.meta.root_names()}
    if len(inputs) > 1:
        raise FormulaError(f"{text!r} reads several columns, so it needs a name. Write 'Name={text.strip()}'.")
    return inputs.pop() if inputs else function


def _equivalent(expr: pl.Expr, schema: pl.Schema) -> tuple[str, tuple[Argument, ...]] | None:
    """Our function and its arguments, found by rebuilding `expr` from its inputs until one is equal."""
    if expr.meta.eq(pl.len()):
        return "count", ()
    inputs = expr.meta.pop(schema=schema)
    for inner in inputs:
        for function, rebuild in _EQUIVALENTS.items():
            if expr.meta.eq(rebuild(inner)):
                return function, (inner,)
        if expr.meta.eq(inner.len()):
            return "count", ()
        for other in inputs:
            if other.meta.is_literal() and expr.meta.eq(inner.shift(other)):
                return "lag", (inner, pl.select(other).item())
            if other.meta.is_literal() and expr.meta.eq(inner.quantile(other, "linear")):
                return "quantile", (inner, pl.select(other).item())
            if expr.meta.eq(pl.corr(inner, other)):
                return "corr", (inner, other)
    return None
