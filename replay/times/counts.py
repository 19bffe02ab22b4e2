"""Timestamps written as numbers: counts since 1970 or since midnight."""

from collections.abc import Iterable

import polars as pl

from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND, SECONDS_PER_DAY
from replay.times.faults import OUT_OF_RANGE, ColumnFault, refuse, refuse_lost
from replay.times.instants import NANOS_PER_UNIT, format_instant
from replay.times.spellings import as_text

NANOS_PER_COUNT = {"s": NANOS_PER_SECOND, **NANOS_PER_UNIT, "µs": 1000, "μs": 1000}
NUMBER = r"^[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]+)?$"

_UNITS = ("s", "ms", "us", "ns")
# The years 1980 to 2100. They span less than a factor of 1,000, so a number fits one unit at most.
_PLAUSIBLE_NS = (315_532_800e9, 4_102_444_800e9)
_DIGITS_OF_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\.?\d+)?)?)?)?$"


def count_nanos(values: pl.Series, unit: str) -> pl.Series:
    """Counts of `unit` as nanoseconds. Decimals are read by their digits, so 0.1 s is exact."""
    per_count = NANOS_PER_COUNT[unit]
    if values.dtype.is_integer():
        require_in_range(values, per_count)
        return values.cast(pl.Int64) * per_count
    text = as_text(values)
    billionths = _pointed(text).cast(pl.Decimal(38, 9), strict=False).to_physical()
    refuse_lost(billionths, text, "is not a number, unlike the first time. Spell all the times in one way.")
    nanos = billionths // pl.Series([NANOS_PER_SECOND // per_count])
    refuse(nanos.abs() > MAX_NANOS, text, f"{unit} since 1970 {OUT_OF_RANGE}")
    return nanos.cast(pl.Int64)


def require_in_range(counts: pl.Series, per_count: int) -> None:
    """Raise unless the integer `counts` fit in 64 bits as nanoseconds."""
    limit = MAX_NANOS // per_count
    extremes = (counts.min(), counts.max())
    if any(isinstance(count, int) and abs(count) > limit for count in extremes):
        unit = next(unit for unit in _UNITS if NANOS_PER_COUNT[unit] == per_count)
        refuse(counts.cast(pl.Int128).abs() > limit, counts, f"{unit} since 1970 {OUT_OF_RANGE}")


def epoch_unit(first: str, batches: Iterable[pl.Series]) -> str | None:
    """The one unit in which a column's numbers are plausible times, or None if they spell dates."""
    spells_dates = all_spell_dates = pl.Series([first]).str.contains(_DIGITS_OF_DATE).all()
    examples: dict[str, float] = {}
    total = plausible = 0
    for values in batches:
        numbers = _magnitudes(values)
        total += len(numbers)
        all_spell_dates = all_spell_dates and as_text(values).str.contains(_DIGITS_OF_DATE).all()
        for unit in _UNITS:
            fitting = numbers.filter((numbers * NANOS_PER_COUNT[unit]).is_between(*_PLAUSIBLE_NS))
            plausible += len(fitting)
            if len(fitting):
                examples.setdefault(unit, fitting[0])
    if spells_dates and not examples:
        return None
    if len(examples) > 1:
        mixed = " and ".join(f"{unit} ({number:.0f})" for unit, number in examples.items())
        raise ColumnFault(f"The numbers seem to mix units: {mixed}. Correct them, or pass unit=.")
    if all_spell_dates:
        raise ColumnFault(
            f"{first} could be the digits of a date and time, or a count since 1970. "
            f"Pass format=, such as format='%Y%m%d%H%M%S', or unit={next(iter(examples))!r}."
        )
    # A few strays, such as a zero for an unknown time, do not put the unit in doubt.
    if 2 * plausible < total:
        raise ColumnFault(
            f"The unit of numbers such as {first} is not clear. Pass {_epoch_readings(first)}. "
            "For times after midnight pass date=, and for the digits of a date pass format=. "
            "A spreadsheet's day numbers must be saved as dates instead."
        )
    return next(iter(examples), "ns")


def unit_after_midnight(batches: Iterable[pl.Series]) -> str:
    """Seconds, if a column's numbers can be seconds after midnight."""
    for values in batches:
        numbers = _magnitudes(values)
        doubtful = [f"{number:.0f}" for number in numbers.filter(numbers > SECONDS_PER_DAY).head(1)]
        if values.dtype == pl.String:
            doubtful += values.filter(values.str.contains(r"^\s*0\d")).head(1).to_list()
        if doubtful:
            raise ColumnFault(
                f"{doubtful[0]} is not a count of seconds after midnight. Pass unit='ms', 'us' or 'ns' for "
                "a finer count, or format='%H%M%S' for the digits of a time of day."
            )
    return "s"


def _pointed(text: pl.Series) -> pl.Series:
    return text.str.replace(",", ".", literal=True)


def _magnitudes(values: pl.Series) -> pl.Series:
    if not values.dtype.is_numeric():
        text = as_text(values)
        rounded = text.filter(text.str.contains(r"^\d[.,]\d{1,8}[eE]"))
        if len(rounded) and len(rounded) == text.count():
            raise ColumnFault(
                f"Numbers such as {rounded[0]} were rounded when they were saved, as spreadsheets do. "
                "Save all their digits, or pass unit= to take them as they are."
            )
        values = _pointed(text)
    return values.cast(pl.Float64, strict=False).drop_nulls().drop_nans()


def _epoch_readings(first: str) -> str:
    number = float(first.replace(",", "."))
    choices = [
        f"unit={unit!r} for {format_instant(int(nanos), None)}"
        for unit in _UNITS
        if abs(nanos := number * NANOS_PER_COUNT[unit]) <= MAX_NANOS
    ]
    return " or ".join(choices) or "unit="
