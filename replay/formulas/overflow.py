"""Turns integer and time arithmetic that would wrap around into an error.

polars has no checked arithmetic, and 128-bit integers are ten times slower. So the arithmetic stays as it is,
and a check runs beside it. The least and greatest value of each column nearly always prove that the results
fit; only if they do not are the rows looked at. Expressions on floats alone get no check.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any

import polars as pl

from replay.errors import QueryError
from replay.formulas.estimates import (
    Estimated,
    Scope,
    arithmetic_of,
    can_wrap,
    dtypes_of,
    inner_scope,
    leaves,
    table_scope,
    with_estimate,
)
from replay.formulas.expressions import is_row_wise, operands_of
from replay.times.ticks import nanos_per_tick

type _Range = tuple[float, float]
type _Input = Callable[[pl.DataFrame], pl.Series]


@dataclass(frozen=True)
class _Operation:
    """One step of arithmetic whose result is stored as an integer."""

    template: str
    apply: Callable[..., Any]
    arity: int
    dtype: pl.DataType
    least: int
    greatest: int


@dataclass(eq=False)
class _Branch:
    """A part of an expression that counts only in its parent's rows that pass `test`, and the arithmetic in it."""

    parent: _Branch | None
    test: pl.Expr
    program: list[_Operation | _Input] = field(default_factory=list)
    """The arithmetic in postfix order, for a stack."""
    estimated: list[Estimated] = field(default_factory=list)
    """The functions that do arithmetic inside. No bounds are known for them, so their rows are always looked at."""


def overflow_check(expr: pl.Expr, schema: pl.Schema) -> Callable[[pl.DataFrame], None] | None:
    """A function that raises if the arithmetic of `expr` does not fit its type in some row; None if it always does."""
    branches = _find_arithmetic(expr, schema)
    return partial(_check, branches) if any(branch.program or branch.estimated for branch in branches) else None


def _find_arithmetic(expr: pl.Expr, schema: pl.Schema) -> list[_Branch]:
    """The branches of `expr`, each after the one that holds it. The first is the whole."""
    branches = [_Branch(None, pl.lit(True))]
    pending: list[tuple[pl.Expr, _Branch, Scope | None]] = [(expr, branches[0], None)]
    while pending:
        node, branch, scope = pending.pop()
        operands = operands_of(node, schema)
        if estimated := with_estimate(node, operands, scope, schema):
            branch.estimated.append(estimated)
        if inner := inner_scope(node, operands, scope or table_scope):
            pending += [(operands[0], branch, scope), *((each, branch, inner) for each in operands[1:])]
            continue
        if scope:
            pending += [(each, branch, partial(_where, scope, test)) for each, test in _guarded_operands(node, schema)]
            continue
        # A selector stands for several columns, of which only some may be integers.
        outputs = len(dtypes_of(node, schema)) if node.meta.has_multiple_outputs() else 1
        columns = [column for column in range(outputs) if _operation(node, column, schema)]
        if columns and is_row_wise(node, schema):
            for column in columns:
                program, inputs = _flatten(node, column, schema)
                branch.program += program
            pending += [(each, branch, None) for each in inputs]
            continue
        for operand, test in _guarded_operands(node, schema):
            if test is not None:
                branches.append(_Branch(branch, pl.any_horizontal(test)))
            pending.append((operand, branch if test is None else branches[-1], None))
    return branches


def _where(scope: Scope, test: pl.Expr | None, inner: pl.Expr) -> pl.Expr:
    return scope(inner if test is None else pl.when(test).then(inner))


def _guarded_operands(node: pl.Expr, schema: pl.Schema) -> list[tuple[pl.Expr, pl.Expr | None]]:
    """The inputs of `node`, each with any test that it depends on: `X < 9 ? X * X : 0` is safe for every X."""
    inputs = operands_of(node, schema)
    match inputs:
        case [if_true, if_false, test] if node.meta.eq(pl.when(test).then(if_true).otherwise(if_false)):
            return [(test, None), (if_true, test), (if_false, test.ne_missing(True))]
        case [left, right] if node.meta.eq(left & right) and dtypes_of(left, schema) == [pl.Boolean]:
            return [(left, None), (right, left.ne_missing(False))]
        case [left, right] if node.meta.eq(left | right) and dtypes_of(left, schema) == [pl.Boolean]:
            return [(left, None), (right, left.ne_missing(True))]
    return [(each, None) for each in inputs]


def _flatten(root: pl.Expr, column: int, schema: pl.Schema) -> tuple[list[_Operation | _Input], list[pl.Expr]]:
    """The arithmetic at the top of `root` as a program, and the expressions that it starts from."""
    program, inputs, pending = [], [], [root]
    while pending:
        node = pending.pop()
        operation = _operation(node, column, schema)
        program.append(operation or _input(node, column))
        if operation:
            pending += operands_of(node, schema)
        else:
            inputs.append(node)
    return program[::-1], inputs


def _input(node: pl.Expr, column: int) -> _Input:
    """How to get the values of `node`. Columns and constants need no query, which would cost more than the check."""
    if node.meta.is_column():
        return operator.methodcaller("get_column", node.meta.output_name())
    if not (node.meta.root_names() or node.meta.has_multiple_outputs()):
        constant = pl.select(node).to_series()
        return lambda _: constant
    return lambda frame: (outputs := frame.select(node)).to_series(column % outputs.width)


def _operation(node: pl.Expr, column: int, schema: pl.Schema) -> _Operation | None:
    """The outermost step of `node`, if it can wrap in this one of its output columns."""
    operands = operands_of(node, schema)
    if (arithmetic := arithmetic_of(node, operands)) is None:
        return None

    def dtype_of(expr: pl.Expr) -> pl.DataType:
        dtypes = dtypes_of(expr, schema) or [pl.Null()]
        return dtypes[column % len(dtypes)]

    dtype = dtype_of(node)
    if dtype in (pl.Datetime, pl.Duration):
        # Formulas bring times to one unit first. Ticks of different units cannot be added as they are.
        if {nanos_per_tick(each) for each in map(dtype_of, operands) if each.is_temporal()} != {nanos_per_tick(dtype)}:
            return None
    elif not dtype.is_integer():
        return None
    return _Operation(*arithmetic, len(operands), dtype, *_limits(dtype))


@cache
def _limits(dtype: pl.DataType) -> tuple[int, int]:
    stored: Any = dtype if dtype.is_integer() else pl.Int64
    return pl.select(least=stored.min(), greatest=stored.max()).row(0)


def _check(branches: list[_Branch], frame: pl.DataFrame) -> None:
    doubtful = [branch for branch in branches if branch.estimated or not _surely_fits(branch, frame)]
    rows: dict[_Branch | None, pl.DataFrame] = {None: frame}
    for branch in branches[: branches.index(doubtful[-1]) + 1] if doubtful else ():
        rows[branch] = rows[branch.parent].filter(branch.test)
    for branch in doubtful:
        if rows[branch].height:
            _evaluate(branch, rows[branch], lambda values: values, _exact_result)
            for estimated in reversed(branch.estimated):
                _check_estimate(estimated, rows[branch])


def _surely_fits(branch: _Branch, frame: pl.DataFrame) -> bool:
    try:
        _evaluate(branch, frame, _range_of, _result_range)
    except ArithmeticError, pl.exceptions.PolarsError:  # a cast may fail in rows that the branch does not take
        return False
    return True


def _evaluate(branch: _Branch, frame: pl.DataFrame, read: Callable[..., Any], calculate: Callable[..., Any]) -> None:
    stack: list[Any] = []
    for step in branch.program:
        if isinstance(step, _Operation):
            stack[-step.arity :] = [calculate(step, stack[-step.arity :])]
        else:
            stack.append(read(step(frame)))


def _range_of(values: pl.Series) -> _Range:
    numbers: Any = values.cast(pl.Int64) if values.dtype.is_temporal() else values
    return float(numbers.min() or 0), float(numbers.max() or 0)


def _result_range(operation: _Operation, operands: list[_Range]) -> _Range:
    """Bounds on the results. Raises ArithmeticError if they do not prove that every result fits."""
    # The extremes lie at the ends of the operands' ranges, or at zero.
    candidates = [(low, high, 0.0) if low < 0 < high else (low, high) for low, high in operands]
    results = [operation.apply(*values) for values in product(*candidates)]
    # Beyond 2**53 the floats are rounded, so the bounds are widened by more than that can have changed them.
    largest = max(abs(value) for values in (*operands, results) for value in values)
    slack = largest * 1e-14 if largest >= 2**53 else 0
    low, high = min(results) - slack, max(results) + slack
    if not operation.least <= low <= high <= operation.greatest or math.isnan(sum(results)):
        raise OverflowError
    return low, high


def _exact_result(operation: _Operation, operands: list[pl.Series]) -> pl.Series:
    result = operation.apply(*map(pl.lit, operands)).cast(operation.dtype, strict=False)
    estimate = operation.apply(*(pl.lit(each).to_physical().cast(pl.Float64) for each in operands))
    results, estimates = pl.select(result=result, estimate=estimate)
    if (row := _first_wrapped(results, estimates)) is not None:
        values = (each[row if len(each) > 1 else 0] for each in operands)
        raise _overflow(operation.template.format(*values), operation.dtype)
    return results


def _check_estimate(estimated: Estimated, frame: pl.DataFrame) -> None:
    def values(expr: pl.Expr) -> list[pl.Series]:
        return [leaf for column in frame.select(expr) for leaf in leaves(column)]

    for results, estimates in zip(values(estimated.result), values(estimated.estimate), strict=True):
        if can_wrap(results.dtype) and _first_wrapped(results, estimates) is not None:
            raise _overflow(estimated.shown, results.dtype)


def _first_wrapped(results: pl.Series, estimates: pl.Series) -> int | None:
    """A result that has wrapped is far from the same sum done in floats, or is null though that is a number."""
    least, greatest = _limits(results.dtype)
    is_far = (estimates - results.to_physical().cast(pl.Float64)).abs() > (greatest - least) / 2
    is_wrong = is_far.fill_null(estimates.is_finite())
    return is_wrong.arg_true()[0] if is_wrong.any() else None


def _overflow(step: str, dtype: pl.DataType) -> QueryError:
    remedy = (
        "Cast an operand to a type with room for it: (double) X in a formula, or .cast(pl.Float64) in polars."
        if dtype.is_integer()
        else "Leave such rows out with where, or cast the times to a coarser unit."
    )
    return QueryError(f"{step} overflows {dtype}. {remedy}")
