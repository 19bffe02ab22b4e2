"""Comparisons and `in`."""

import operator
from collections.abc import Callable, Sequence
from decimal import Decimal

import polars as pl

from replay.errors import FormulaError
from replay.formulas.coercion import (
    TEMPORAL_KINDS,
    common_kind,
    read_as_temporal,
    read_together,
    time_of_day,
    unify,
)
from replay.formulas.terms import (
    Computed,
    Constant,
    FixedDuration,
    Moment,
    Term,
    cast,
    constant_value,
    kind_of,
    require_kind,
)
from replay.times.ticks import nanos_per_tick

_OPERATORS: dict[str, Callable[[pl.Expr, pl.Expr | int], pl.Expr]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def compare(symbol: str, left: Term, right: Term) -> pl.Expr:
    if isinstance(left, Constant) and (isinstance(right, Computed) or left.value is None):
        return _compare(_MIRRORED.get(symbol, symbol), right, left)
    return _compare(symbol, left, right)


def is_among(subject: Term, members: Sequence[Term], *, ignore_case: bool) -> pl.Expr:
    """Whether `subject` equals any of `members`, by the same rules as `==`."""
    if ignore_case:
        subject, members = _lower_case(subject), [_lower_case(member) for member in members]
    if kind_of(subject) in TEMPORAL_KINDS:
        members = [read_as_temporal(member) for member in members]
    keys = [_lookup_key(subject, member) for member in members]
    tests = [compare("==", subject, member) for member, key in zip(members, keys, strict=True) if key is None]
    found = [key for key in keys if key is not None]
    if found or not tests:
        tests.append(_look_up(subject, found))
    return join_all(operator.or_, tests)


def join_all(join: Callable[[pl.Expr, pl.Expr], pl.Expr], tests: Sequence[pl.Expr]) -> pl.Expr:
    """Join in a balanced tree, so that a long chain does not become a deep expression."""
    if len(tests) == 1:
        return tests[0]
    middle = len(tests) // 2
    return join(join_all(join, tests[:middle]), join_all(join, tests[middle:]))


def _compare(symbol: str, left: Term, right: Term) -> pl.Expr:
    if constant_value(right) is None:
        if symbol not in ("==", "!="):
            # Deephaven sorts null below every value; here the test would be null, and so keep no row.
            raise FormulaError(
                "Null is neither less nor greater than a value. Write !isNull(X) for the rows that have a value, "
                "or isNull(X) for the others."
            )
        return left.expr.is_null() if symbol == "==" else left.expr.is_not_null()
    left, right = read_together([left, right])
    if "time of day" in (kind_of(left), kind_of(right)):
        left, right = time_of_day(left), time_of_day(right)
    kind = common_kind([left, right], "compare")
    if (nanos := _constant_nanos(left, right)) is not None:
        return _compare_ticks(symbol, left, nanos)
    # Categories are tested against one string as they are, which is far quicker than decoding them.
    if not (kind == "text" and isinstance(right, Constant) and symbol in ("==", "!=")):
        left, right = unify([left, right], "compare")
    return _OPERATORS[symbol](left.expr, right.expr)


def _constant_nanos(column: Term, constant: Term) -> int | None:
    """The nanoseconds of a constant time or duration on the scale of `column`, if the two fit."""
    value, dtype = constant_value(constant), column.dtype
    if isinstance(value, FixedDuration) and dtype == pl.Duration:
        return value.nanos
    if isinstance(value, Moment) and isinstance(column, Computed) and kind_of(column) == "time":
        return value.nanos(dtype.time_zone if isinstance(dtype, pl.Datetime) else None)
    return None


def _compare_ticks(symbol: str, column: Term, nanos: int) -> pl.Expr:
    """Compare as integers, which is exact even if the constant is finer than the column's unit."""
    ticks = column.expr.to_physical()
    whole, remainder = divmod(nanos, nanos_per_tick(column.dtype))
    if not remainder:
        return _OPERATORS[symbol](ticks, whole)
    if symbol in ("==", "!="):  # No row is equal, and null rows must still give null.
        return ticks != ticks if symbol == "==" else ticks == ticks
    return ticks <= whole if symbol in ("<", "<=") else ticks > whole


def _lookup_key(subject: Term, member: Term) -> str | int | float | None:
    """`member` as a key for one hash lookup, or None if it needs a comparison of its own."""
    value, dtype = constant_value(member), subject.dtype
    if isinstance(subject, Constant) or isinstance(value, bool):
        return None
    if isinstance(value, str) and kind_of(subject) == "text":
        return value
    if isinstance(value, int | float | Decimal) and dtype.is_float():
        return float(value)
    if isinstance(value, int | float) and dtype.is_integer() and value % 1 == 0:
        return int(value)
    if (nanos := _constant_nanos(subject, member)) is not None:
        whole, remainder = divmod(nanos, nanos_per_tick(dtype))
        return None if remainder else whole
    return None


def _look_up(subject: Term, keys: list[str | int | float]) -> pl.Expr:
    if kind_of(subject) == "text" or not keys:
        return subject.expr.is_in(keys)
    stored = pl.Series(dtype=subject.dtype).to_physical().dtype
    # A key that the column's type cannot hold matches nothing.
    values = pl.Series(keys, dtype=stored, strict=False).drop_nulls()
    return subject.expr.to_physical().is_in(pl.lit(values.to_list(), pl.List(stored)))


def _lower_case(term: Term) -> Term:
    value = constant_value(term)
    if value is None:
        return term
    if isinstance(value, str):
        return Constant(value.lower())
    text = cast(require_kind(term, "text", "icase"), pl.String())
    return Computed(text.expr.str.to_lowercase(), pl.String())
