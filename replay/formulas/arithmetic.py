"""Arithmetic and casts. Narrow operands are widened first, so that results are exact up to 64 bits."""

import operator
from collections.abc import Callable
from fractions import Fraction
from math import isfinite
from typing import Any

import polars as pl

from replay.errors import FormulaError
from replay.formulas.coercion import (
    align_times,
    common_kind,
    in_unit,
    is_plain_text,
    mismatch,
    read_together,
    resolve_quoted,
)
from replay.formulas.terms import (
    DECIMAL_DIGITS,
    Computed,
    Constant,
    FixedDuration,
    Moment,
    Term,
    cast,
    constant_value,
    describe,
    kind_of,
    require_kind,
)
from replay.times.durations import NANOS_PER_DAY

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
}
_TIME_OPERATIONS = {
    ("time", "+", "duration"),
    ("duration", "+", "time"),
    ("time", "-", "duration"),
    ("time", "-", "time"),
    ("duration", "+", "duration"),
    ("duration", "-", "duration"),
    ("duration", "/", "duration"),
    ("duration", "%", "duration"),
}
_SCALINGS = {("duration", "*", "number"), ("number", "*", "duration"), ("duration", "/", "number")}
_CASTS: dict[str, pl.DataType] = {
    "byte": pl.Int8(),
    "short": pl.Int16(),
    "int": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "boolean": pl.Boolean(),
    "String": pl.String(),
}
_MAX_PRODUCT_SCALE = 20  # Leaves 18 digits before the point.


def calculate(symbol: str, left: Term, right: Term) -> Constant | pl.Expr:
    """`left symbol right`. Constants stay constants, so that `5 * MINUTE` can be a bucket's period."""
    if not (symbol == "+" and (is_plain_text(left) or is_plain_text(right))):
        left, right = read_together([left, right])
    if folded := _fold(symbol, constant_value(left), constant_value(right)):
        return folded
    kinds = kind_of(left), kind_of(right)
    if symbol == "+" and "text" in kinds:
        return _as_text(left).expr + _as_text(right).expr
    left, right = _operands(symbol, left, right)
    if symbol == "%" and kind_of(left) == "duration":  # polars has no remainder of durations
        return (left.expr.to_physical() % right.expr.to_physical()).cast(left.dtype)
    result: pl.Expr = _OPERATORS[symbol](left.expr, right.expr)
    return result


def apply_prefix(symbol: str, term: Term) -> Term | pl.Expr:
    if symbol == "!":
        return ~require_kind(term, "boolean", "!").expr
    term = resolve_quoted(term)
    if kind_of(term) != "duration":
        term = require_kind(term, "number", f"The sign {symbol}")
    if symbol == "+":
        return term
    return _fold("*", constant_value(term), -1) or -widen(term, signed=True).expr


def convert(type_name: str, term: Term) -> Term:
    """A cast such as `(int)`. Times and durations become numbers as nanoseconds, whatever their unit."""
    dtype, term = _CASTS[type_name], resolve_quoted(term)
    if dtype == pl.String:
        return _as_text(term)
    # polars refuses these casts only once there is a row, which would be in the middle of a run.
    if dtype == pl.Boolean and kind_of(term) not in ("number", "boolean", "null"):
        raise FormulaError(f"Cannot convert {describe(term)} to a boolean. Compare it instead, as in X == `yes`.")
    if term.dtype == pl.Binary:
        raise FormulaError("Cannot convert bytes to a number. Cast them to text first, as in (long) (String) X.")
    if kind_of(term) in ("time", "duration"):
        term = in_unit(align_times([term])[0], "ns")
    elif kind_of(term) == "text":
        term = cast(term, pl.String())  # polars casts categories to nothing but text.
    return Computed(_require_not_nested(term).expr.cast(dtype), dtype)


def widen(term: Term, *, signed: bool) -> Term:
    """Integers as 64 bits, so that `BidSize - AskSize` does not wrap on narrow or unsigned columns."""
    if term.dtype == pl.UInt128:
        return cast(term, pl.Int128())
    is_wide = term.dtype == pl.Int128 or (term.dtype == pl.UInt64 and not signed)
    return cast(term, pl.Int64()) if term.dtype.is_integer() and not is_wide else term


def _operands(symbol: str, left: Term, right: Term) -> list[Term]:
    """The operands in types for which polars gives the right result, or an error if they cannot be combined."""
    kinds = kind_of(left), kind_of(right)
    operation = (kinds[0], symbol, kinds[1])
    if any(isinstance(value, int) and value < 0 for value in map(constant_value, (left, right))):
        # polars would make this cast itself, but with a null for each value that does not fit.
        left, right = (cast(term, pl.Int64()) if term.dtype == pl.UInt64 else term for term in (left, right))
    if symbol in "&|":
        common_kind([left, right], f"use {symbol} on")
        if all(term.dtype.is_integer() or term.dtype == pl.Boolean for term in (left, right)):
            return [left, right]
        raise FormulaError(f"{symbol} needs two booleans or two integers. Compare or cast the values first.")
    if set(kinds) <= {"number", "null"}:
        return _numbers(symbol, left, right)
    if operation in _TIME_OPERATIONS:
        keeps_date = _is_date_and_whole_days(left, right) or _is_date_and_whole_days(right, left)
        return [left, right] if keeps_date else align_times([left, right])
    if operation in _SCALINGS:
        return [in_unit(term if term.dtype == pl.Duration else _decimal_as_float(term), "ns") for term in (left, right)]
    if operation == ("time of day", "-", "time of day"):
        return [left, right]
    raise mismatch(f"Cannot work out {describe(left)} {symbol} {describe(right)}.", left, right)


def _numbers(symbol: str, left: Term, right: Term) -> list[Term]:
    left, right = (widen(require_kind(term, "number", symbol), signed=symbol == "-") for term in (left, right))
    if symbol == "/":
        return [_decimal_as_float(left), _decimal_as_float(right)]
    if symbol == "*" and isinstance(left.dtype, pl.Decimal) and isinstance(right.dtype, pl.Decimal):
        # polars rounds a product to the larger of the two scales.
        scale = max(left.dtype.scale, min(left.dtype.scale + right.dtype.scale, _MAX_PRODUCT_SCALE))
        return [cast(left, pl.Decimal(DECIMAL_DIGITS, scale)), right]
    return [left, right]


def _as_text(term: Term) -> Term:
    if kind_of(term) == "duration":  # polars has no cast for these.
        return Computed(term.expr.dt.to_string("iso"), pl.String())
    return cast(_require_not_nested(term), pl.String())


def _require_not_nested(term: Term) -> Term:
    if term.dtype.is_nested():  # polars would cast each field of a struct, and keep the struct.
        raise FormulaError(f"Cannot convert {describe(term)}. Take a value out of it with a polars expression.")
    return term


def _decimal_as_float(number: Term) -> Term:
    return cast(number, pl.Float64()) if number.dtype.is_decimal() else number


def _is_date_and_whole_days(left: Term, right: Term) -> bool:
    span = constant_value(right)
    return left.dtype == pl.Date and isinstance(span, FixedDuration) and span.nanos % NANOS_PER_DAY == 0


def _fold(symbol: str, left: object, right: object) -> Constant | None:
    """The result as a constant, if both operands are constants that Python can combine."""
    operate = _OPERATORS[symbol]
    if isinstance(left, bool) or isinstance(right, bool):
        return None
    match left, symbol, right:
        case int() | float(), "+" | "-" | "*", int() | float():
            return Constant(operate(left, right))
        case FixedDuration(nanos), "+" | "-", FixedDuration(other):
            return Constant(FixedDuration(operate(nanos, other)))
        case Moment(text, shift_ns), "+" | "-", FixedDuration(nanos):
            return Constant(Moment(text, operate(shift_ns, nanos)))
        case FixedDuration(nanos), "*" | "/", int() | float() as factor if isfinite(factor) and (
            factor or symbol == "*"
        ):
            return Constant(FixedDuration(round(operate(nanos, Fraction(factor)))))
        case (int() | float(), "*", FixedDuration()) | (FixedDuration(), "+", Moment()):
            return _fold(symbol, right, left)
    return None
