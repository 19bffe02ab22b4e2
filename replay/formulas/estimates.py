"""Float estimates of the polars functions that do integer arithmetic inside, where it could wrap unseen.

These are sums, products and differences across columns or along lists, and all arithmetic on or in lists and structs.
A result that is far from its estimate has wrapped.
"""

import operator
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from replay.errors import QueryError
from replay.formulas.expressions import from_json, show, to_json
from replay.times.durations import duration_nanos
from replay.times.ticks import nanos_per_tick

type Scope = Callable[[pl.Expr], pl.Expr]
"""Turns an expression on `pl.element()` or `pl.field()` into one on the table."""

_UNARY: dict[str, Callable[..., Any]] = {"-({})": operator.neg, "abs({})": abs}
_BINARY: dict[str, Callable[..., Any]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} / {}": operator.truediv,
    "{} // {}": operator.floordiv,
    "{} ** {}": operator.pow,
}
_ACCUMULATING = re.compile(r"(list\.|arr\.|cum_|rolling_r?)?(sum|prod|product|diff)(_horizontal|_by)?")
# These can be called again on floats even if an operand holds a Python function, which has no JSON form.
_PLAIN_SUMS: dict[str, list[Callable[..., pl.Expr]]] = {
    "sum_horizontal": [pl.sum_horizontal, partial(pl.sum_horizontal, ignore_nulls=False)],
    "list.sum": [lambda lists: lists.list.sum()],
    "arr.sum": [lambda arrays: arrays.arr.sum()],
}
_DURATION_UNITS = ("1w", "1d", "1h", "1m", "1s", "1ms", "1us", "1ns")
_FIELD = "the checked field"


class Estimated(NamedTuple):
    """An expression that may wrap, and the same in floats."""

    shown: str
    result: pl.Expr
    estimate: pl.Expr


def table_scope(expr: pl.Expr) -> pl.Expr:
    """The scope outside all lists and structs."""
    return expr


def arithmetic_of(node: pl.Expr, operands: list[pl.Expr]) -> tuple[str, Callable[..., Any]] | None:
    """If the outermost step of `node` is an operator: how to print it, and how to apply it."""
    known = {1: _UNARY, 2: _BINARY}.get(len(operands), {})
    return next(((template, apply) for template, apply in known.items() if node.meta.eq(apply(*operands))), None)


def dtypes_of(node: pl.Expr, schema: pl.Schema) -> list[pl.DataType]:
    try:
        return pl.LazyFrame(schema=schema).select(node).collect_schema().dtypes()
    except pl.exceptions.PolarsError:  # pl.element() and pl.field() mean nothing outside their list or struct
        return []


def inner_scope(node: pl.Expr, operands: list[pl.Expr], outer: Scope) -> Scope | None:
    """The scope of all operands but the first, if they are evaluated inside the first one's lists or structs."""
    method = _method(node, operands)
    if method in ("list.eval", "list.agg", "arr.eval", "arr.agg"):
        lists = operands[0] if method.startswith("list") else operands[0].arr.to_list()
        return lambda inner: outer(lists.list.eval(inner))
    if method in ("struct.with_fields", "struct.eval"):
        return lambda inner: outer(operands[0].struct.with_fields(inner.alias(_FIELD)).struct.field(_FIELD))
    return None


def with_estimate(node: pl.Expr, operands: list[pl.Expr], scope: Scope | None, schema: pl.Schema) -> Estimated | None:
    """`node` beside its estimate. None if its outermost step cannot wrap, or is an operator on plain columns."""
    method, arithmetic, within = _method(node, operands), arithmetic_of(node, operands), scope or table_scope
    if not (arithmetic or _ACCUMULATING.fullmatch(method) or method.startswith("dt.")):
        return None
    dtypes = dtypes_of(within(node), schema)
    stored = [leaf.dtype for dtype in dtypes for leaf in leaves(pl.Series(dtype=dtype)) if can_wrap(leaf.dtype)]
    if not stored:
        return None
    floats = [each.to_physical() * pl.lit(1, pl.Float64) for each in operands]
    if arithmetic and (scope or any(dtype.is_nested() for dtype in dtypes)):
        kinds = [pl.Series(dtype=dtype) for each in operands for dtype in dtypes_of(within(each), schema)]
        ticks = {nanos_per_tick(leaf.dtype) for kind in kinds for leaf in leaves(kind) if leaf.dtype.is_temporal()}
        if len(ticks) > 1:  # polars gives the coarser unit, which has room.
            return None
        estimate = arithmetic[1](*floats)
    elif plain := next((call for call in _PLAIN_SUMS.get(method, []) if node.meta.eq(call(*operands))), None):
        estimate = plain(*floats)
    elif _ACCUMULATING.fullmatch(method):
        estimate = _with_operands(node, floats if method.endswith("horizontal") else floats[:1])
    elif method == "dt.duration" and not all(each.meta.is_literal() for each in operands):
        ticks_per_unit = (duration_nanos(unit) / nanos_per_tick(stored[0]) for unit in _DURATION_UNITS)
        estimate = sum(map(operator.mul, floats, ticks_per_unit, strict=True))
    elif re.fullmatch(r"dt\.(timestamp|total_[a-z]+seconds)", method):  # These give null for what does not fit.
        if all(
            dtype in (pl.Datetime, pl.Duration) and nanos_per_tick(dtype) == 1
            for dtype in dtypes_of(within(operands[0]), schema)
        ):
            return None
        estimate = node.cast(pl.Float64).fill_null(floats[0])
    else:
        return None
    return Estimated(show(node), within(node), within(estimate))


def can_wrap(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype in (pl.Datetime, pl.Duration)


def leaves(values: pl.Series) -> Iterator[pl.Series]:
    """The plain values inside any lists and structs."""
    if values.dtype == pl.Struct:
        for field in values.struct.unnest():
            yield from leaves(field)
    elif values.dtype.is_nested():
        yield from leaves(values.explode())
    else:
        yield values


def _method(node: pl.Expr, operands: list[pl.Expr]) -> str:
    """The name of the outermost call, such as `list.sum`, which polars prints after its first operand."""
    called = re.match(r"\.([\w.]+)\(", str(node).removeprefix(str(operands[0]))) if operands else None
    return called[1] if called else ""


def _with_operands(node: pl.Expr, firsts: list[pl.Expr]) -> pl.Expr:
    """The same call with the same options, on other first operands."""
    try:
        tree, *inputs = map(to_json, (node, *firsts))
    except pl.exceptions.PolarsError:
        raise QueryError(
            f"{show(node)} cannot be checked for integer overflow, as it takes the result of a Python function. "
            "Give that result a column of its own first, with update."
        ) from None
    if "Agg" in tree:
        tree["Agg"]["Sum"] = inputs[0]
    else:
        tree["Function"]["input"][: len(inputs)] = inputs
    return from_json(tree)
