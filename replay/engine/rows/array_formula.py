"""Operators on 64-bit numbers and times, as NumPy calls on a batch's own arrays.

polars plans a query for each call, which costs ten times the arithmetic of a small batch. So an expression that holds
only these operators is worked out here, in batches of every size. Types and overflow errors still come from polars.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from replay.engine.jit import ALL_VALID, Array, allocate
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, fits_int64
from replay.formulas import calls_user_function, operands_of, overflow_check
from replay.times.ticks import nanos_per_tick

type Values = tuple[Array, Array]
"""Numbers or flags, and which of them are not null."""
type ArrayFormula = Callable[[Batch], Values]

_DEEPEST = 16
"""Planning is a small part of a deeper expression's cost."""


class _Term(NamedTuple):
    dtype: pl.DataType
    of: ArrayFormula
    constant: float | None = None


def array_formula(
    expression: pl.Expr, schema: pl.Schema, check_overflow: Callable[[Batch], None]
) -> tuple[pl.DataType, ArrayFormula] | None:
    """The type and the function of an expression, or None if it needs polars. The check is called only in doubt."""
    if expression.meta.has_multiple_outputs() or calls_user_function(expression):
        return None
    no_rows = pl.LazyFrame(schema={name: schema[name] for name in expression.meta.root_names() if name in schema})

    def term(node: pl.Expr, depth: int) -> _Term | None:
        if not node.meta.root_names():
            may_wrap = not node.meta.is_literal() and overflow_check(node, schema)
            return _constant(node) if depth and not may_wrap else None
        if node.meta.is_column():
            return _column(name := node.meta.output_name(), schema[name])
        operands = operands_of(node, schema)
        step = _outermost(node, operands)
        if depth == _DEEPEST or (step is None and len(operands) != 1):
            return None
        terms = [found for each in operands if (found := term(each, depth + 1))]
        if len(terms) < len(operands):
            return None
        (dtype,) = no_rows.select(node).collect_schema().dtypes()
        is_known = step is not None or node.meta.eq(operands[0].cast(dtype))
        of = _apply(step, dtype, terms, check_overflow) if is_known else None
        return None if of is None else _Term(dtype, of)

    whole = term(expression.meta.undo_aliases(), 0)
    return None if whole is None else (whole.dtype, np.errstate(all="ignore")(whole.of))


def _number_type(dtype: pl.DataType) -> Any:
    return np.float64 if dtype == pl.Float64 else np.int64 if fits_int64(dtype) and dtype != pl.Boolean else None


def _constant(node: pl.Expr) -> _Term | None:
    try:
        series = pl.select(node).to_series()
    except pl.exceptions.PolarsError:  # it may lie in a part that polars never works out
        return None
    if (number := _number_type(series.dtype)) is None or len(series) != 1 or series.has_nulls():
        return None
    value = series.to_physical().item()
    values = np.array(value, number), ALL_VALID
    return _Term(series.dtype, lambda _: values, value)


def _column(name: str, dtype: pl.DataType) -> _Term | None:
    def read(rows: Batch) -> Values:
        column = rows.column(name)
        return column.numbers(number), column.valid

    return None if (number := _number_type(dtype)) is None else _Term(dtype, read)


def _both(valid: Array, other: Array) -> Array:
    return (valid & other if len(other) else valid) if len(valid) else other


def _has_nan(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(np.count_nonzero(values != values))


def _less(left: Array, right: Array) -> Any:
    """As in polars, NaN is the highest number, and equals itself."""
    return ~(left >= right) & (left == left) if _has_nan(right) else left < right


def _equal(left: Array, right: Array) -> Any:
    return (left == right) | ((left != left) & (right != right)) if _has_nan(right) else left == right


def _sign(values: Array, out: Array) -> Array:
    return np.copysign(np.sign(values), values, out=out, casting="unsafe")


_COMPARISONS: dict[Any, Callable[[Array, Array], Array]] = {
    operator.lt: _less,
    operator.gt: lambda left, right: _less(right, left),
    operator.le: lambda left, right: ~_less(right, left),
    operator.ge: lambda left, right: ~_less(left, right),
    operator.eq: _equal,
    operator.ne: lambda left, right: ~_equal(left, right),
}
_UNARY: dict[Any, Any] = {operator.neg: np.negative, abs: np.absolute, pl.Expr.sign: _sign, pl.Expr.sqrt: np.sqrt}
_BINARY: dict[Any, Any] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
}
_LOGIC = operator.and_, operator.or_


def _outermost(node: pl.Expr, operands: list[pl.Expr]) -> Any:
    steps = {1: [*_UNARY], 2: [*_BINARY, *_COMPARISONS, *_LOGIC]}.get(len(operands), [])
    return next((step for step in steps if node.meta.eq(step(*operands))), None)


def _apply(step: Any, dtype: pl.DataType, terms: list[_Term], check: Callable[[Batch], None]) -> ArrayFormula | None:
    """A step of None is a cast."""
    dtypes, number = [term.dtype for term in terms], _number_type(dtype)
    if step in _LOGIC or pl.Boolean in dtypes:
        return _logic(step, *terms) if step in _LOGIC and dtypes == [pl.Boolean] * 2 else None
    if any(each.is_temporal() for each in dtypes):
        units = {nanos_per_tick(each) if each in (pl.Datetime, pl.Duration) else None for each in dtypes}
        if None in units or len(units) > 1 or step not in (operator.add, operator.sub, *_COMPARISONS):
            return None
    elif dtype not in (pl.Float64, pl.Int64) and step not in _COMPARISONS:
        return None
    if step in _COMPARISONS:
        return _comparison(_COMPARISONS[step], *terms)
    if step is None:
        return _widened(terms[0], number) if dtypes[0].is_integer() else None
    if step is operator.truediv and (divisor := terms[1].constant) is not None:
        with np.errstate(all="ignore"):  # polars multiplies by the reciprocal, and the last digit must agree
            reciprocal = np.array(1 / np.float64(divisor)), ALL_VALID
        step, terms = operator.mul, [terms[0], _Term(dtype, lambda _: reciprocal)]
    return _arithmetic(step, number, [term.of for term in terms], check)


def _widened(term: _Term, number: Any) -> ArrayFormula:
    def of(rows: Batch) -> Values:
        values, valid = term.of(rows)
        return values.astype(number, copy=False), valid

    return of


def _comparison(compare: Callable[[Array, Array], Array], left: _Term, right: _Term) -> ArrayFormula:
    def of(rows: Batch) -> Values:
        (one, valid), (other, other_valid) = left.of(rows), right.of(rows)
        return compare(one, other), _both(valid, other_valid)

    return of


def _logic(step: Any, left: _Term, right: _Term) -> ArrayFormula:
    """One side that is true decides an `or`, and one that is false an `and`, even if the other is null."""
    decisive = step is operator.or_

    def of(rows: Batch) -> Values:
        (one, valid), (other, other_valid) = left.of(rows), right.of(rows)
        if len(known := _both(valid, other_valid)):
            known = known | _both(valid, one == decisive) | _both(other_valid, other == decisive)
        return step(one, other), known

    return of


def _arithmetic(step: Any, number: Any, operands: list[ArrayFormula], check: Callable[[Batch], None]) -> ArrayFormula:
    ufunc, bound = (_UNARY | _BINARY)[step], operator.mul if step is operator.mul else operator.add
    first, second = operands[0], operands[1] if len(operands) > 1 else None

    def of(rows: Batch) -> Values:
        one, valid = first(rows)
        if second is None:
            if number is np.int64 and _magnitude(one) > HIGHEST:
                check(rows)
            return ufunc(one, allocate(rows.length, number)), valid
        other, other_valid = second(rows)
        if number is np.int64 and bound(_magnitude(one), _magnitude(other)) > HIGHEST:
            check(rows)
        return ufunc(one, other, allocate(rows.length, number)), _both(valid, other_valid)

    return of


def _magnitude(integers: Array) -> int:
    if integers.size < 2:
        return abs(integers.item()) if integers.size else 0
    return max(-integers.item(integers.argmin()), integers.item(integers.argmax()))  # type: ignore[no-any-return]
