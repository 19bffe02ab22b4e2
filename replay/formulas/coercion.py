"""Bringing terms to one type: text read as times, and times brought to one unit and zone."""

import re
from collections.abc import Sequence

import polars as pl

from replay.errors import FormulaError
from replay.formulas.terms import (
    UNITS_COARSE_TO_FINE,
    Computed,
    Constant,
    FixedDuration,
    Kind,
    Moment,
    Term,
    TimeUnit,
    cast,
    constant_value,
    describe,
    kind_of,
    moment_in_zone,
)
from replay.times.durations import duration_nanos

TEMPORAL_KINDS: tuple[Kind, ...] = ("time", "time of day", "duration")

_DATE_START = re.compile(r"[0-9]{4}-")
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9])(?:\.([0-9]{1,9}))?)?")
_LOOKS_TEMPORAL = re.compile(r"[+-]?(?:\.?[0-9].|PT?-?[0-9])")


def read_as_temporal(term: Term) -> Term:
    """Constant text as the time, time of day or duration that it spells. Other terms are unchanged."""
    text = constant_value(term)
    if not isinstance(text, str):
        return term
    text = text.strip()
    if _DATE_START.match(text):
        return Constant(Moment(text))
    if match := _TIME_OF_DAY.fullmatch(text):
        hour, minute, second, fraction = match.groups("0")
        nanos = duration_nanos(f"{hour}h{minute}m{second}.{fraction}s")
        return Computed(pl.lit(nanos, pl.Int64).cast(pl.Time), pl.Time())
    if is_plain_text(term):
        raise FormulaError(f"{text!r} is not a time or a duration. Write it like '2024-03-01 09:30', '09:30' or '5m'.")
    return Constant(FixedDuration(duration_nanos(text, "a duration")))


def is_plain_text(term: Term) -> bool:
    """Whether `term` is constant text that does not even start like a time or a duration."""
    text = constant_value(term)
    return isinstance(text, str) and not _LOOKS_TEMPORAL.match(text.strip())


def resolve_quoted(term: Term) -> Term:
    """Decide what single-quoted text is when nothing beside it does: a time if it looks like one."""
    if isinstance(term, Constant) and term.quoted and not is_plain_text(term):
        return read_as_temporal(term)
    return term


def read_together(terms: Sequence[Term]) -> list[Term]:
    """Read constant text in the light of the other terms: as text beside text, as times beside times."""
    if any(isinstance(term, Computed) and kind_of(term) == "text" for term in terms):
        return list(terms)
    resolved = [resolve_quoted(term) for term in terms]
    if any(kind_of(term) in TEMPORAL_KINDS for term in resolved):
        return [read_as_temporal(term) for term in resolved]
    return resolved


def common_kind(terms: Sequence[Term], action: str) -> Kind:
    """The one kind that `terms` share, nulls aside. `action` is the verb for the error if they differ."""
    typed = [term for term in terms if kind_of(term) != "null"]
    for term in typed:
        if kind_of(term) != kind_of(typed[0]):
            raise mismatch(f"Cannot {action} {describe(typed[0])} with {describe(term)}.", typed[0], term)
    return kind_of(typed[0]) if typed else "null"


def mismatch(problem: str, left: Term, right: Term) -> FormulaError:
    """An error for two values that do not go together: `problem`, then the usual remedy."""
    kinds = {kind_of(left), kind_of(right)}
    if "number" in kinds and kinds.intersection(TEMPORAL_KINDS):
        remedy = "A bare number has no unit: write a duration like '5s', or a time like '2024-03-01 09:30'."
    else:
        remedy = "Convert one of them with a cast such as (double) or (String)."
    return FormulaError(f"{problem} {remedy}")


def unify(terms: Sequence[Term], action: str) -> list[Term]:
    """`terms`, which must be of one kind, in types that polars combines without loss."""
    terms = read_together(terms)
    kind = common_kind(terms, action)
    if kind in ("time", "duration") and not all(term.dtype in (pl.Date, pl.Null) for term in terms):
        return align_times(terms)
    if kind == "text":
        # Enums and categories from different sources cannot meet in polars, and strings always can.
        return [cast(term, pl.String()) for term in terms]
    return terms


def align_times(terms: Sequence[Term]) -> list[Term]:
    """Times in one zone, and times and durations in the finest unit among them. Dates become midnights."""
    zone = _common_zone(terms)
    zoned = [_in_zone(term, zone) for term in terms]
    units = {term.dtype.time_unit for term in zoned if isinstance(term.dtype, pl.Datetime | pl.Duration)}
    unit = max(units, key=UNITS_COARSE_TO_FINE.index)
    return [in_unit(term, unit) for term in zoned]


def in_unit(term: Term, unit: TimeUnit) -> Term:
    if isinstance(term.dtype, pl.Datetime):
        return cast(term, pl.Datetime(unit, term.dtype.time_zone))
    return cast(term, pl.Duration(unit)) if term.dtype == pl.Duration else term


def time_of_day(term: Term) -> Term:
    """The local time of day of a datetime. Other terms are unchanged."""
    if term.dtype == pl.Datetime:
        return Computed(term.expr.dt.time(), pl.Time())
    return term


def _common_zone(terms: Sequence[Term]) -> str | None:
    """The first column's zone. Constants follow the columns, and decide only when there are none."""
    columns = [term.dtype for term in terms if isinstance(term, Computed)]
    zones = [dtype.time_zone for dtype in columns if isinstance(dtype, pl.Datetime)]
    if None in zones and any(zones):
        raise FormulaError(
            "One of these times has a time zone and the other has none. Give both a zone, with tz= in "
            "add_table or with dt.replace_time_zone in a polars expression."
        )
    if zones:
        return zones[0]
    moments = [value for value in map(constant_value, terms) if isinstance(value, Moment)]
    return "UTC" if any(moment.own_zone() for moment in moments) else None


def _in_zone(term: Term, zone: str | None) -> Term:
    value, dtype = constant_value(term), term.dtype
    if isinstance(value, Moment):
        return moment_in_zone(value, zone)
    if dtype == pl.Date:
        midnight = term.expr.cast(pl.Datetime("ms")).dt.replace_time_zone(zone, ambiguous="earliest")
        return Computed(midnight, pl.Datetime("ms", zone))
    if isinstance(dtype, pl.Datetime) and zone and dtype.time_zone != zone:
        return Computed(term.expr.dt.convert_time_zone(zone), pl.Datetime(dtype.time_unit, zone))
    return term
