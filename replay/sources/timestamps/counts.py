"""Timestamps written as numbers: counts since 1970 or since midnight."""

import re
from collections.abc import Iterable, Iterator

import polars as pl

from replay.sources.timestamps.spellings import as_text, format_offers, offer
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, NANOS_PER_SECOND
from replay.times.faults import OUT_OF_RANGE, ColumnFault, refuse, refuse_lost
from replay.times.instants import NANOS_PER_UNIT, format_instant

NANOS_PER_COUNT = {"s": NANOS_PER_SECOND, **NANOS_PER_UNIT, "µs": 1000, "μs": 1000}
NUMBER = r"^[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]+)?$"

UNITS = ("s", "ms", "us", "ns")
# The years 1980 to 2100. They span less than a factor of 1,000, so a number fits one unit at most.
_PLAUSIBLE_NS = (315_532_800e9, 4_102_444_800e9)
_CLOCK_FORMATS = ("%H", "%H.%M", "%H%M", "%H%M%S", "%H%M%S%f", "%H%M%S.%f")
_DATE_FORMATS = ("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S%f")
DIGITS_OF_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\.?\d+)?)?)?)?$"


def count_nanos(values: pl.Series, unit: str) -> pl.Series:
    """Counts of `unit` as nanoseconds. Decimals are read by their digits, so 0.1 s is exact."""
    per_count = NANOS_PER_COUNT[unit]
    if values.dtype.is_integer():
        require_in_range(values, per_count)
        return values.cast(pl.Int64) * per_count
    text = as_text(values)
    billionths = text.str.replace(",", ".", literal=True).cast(pl.Decimal(38, 9), strict=False).to_physical()
    refuse_lost(billionths, text, "is not a number, unlike the first time. Spell all the times in one way.")
    nanos = billionths // pl.Series([NANOS_PER_SECOND // per_count])
    refuse(nanos.abs() > MAX_NANOS, text, f"{unit} since 1970 {OUT_OF_RANGE}")
    return nanos.cast(pl.Int64)


def require_in_range(counts: pl.Series, per_count: int) -> None:
    """Raise unless the integer `counts` fit in 64 bits as nanoseconds."""
    limit = MAX_NANOS // per_count
    if any(isinstance(count, int) and abs(count) > limit for count in (counts.min(), counts.max())):
        unit = next(unit for unit in UNITS if NANOS_PER_COUNT[unit] == per_count)
        refuse(counts.cast(pl.Int128).abs() > limit, counts, f"{unit} since 1970 {OUT_OF_RANGE}")


def epoch_unit(first: str, survey: Iterable[pl.Series]) -> str | None:
    """The one unit in which a column's numbers are plausible times, or None if they spell dates."""
    spells_dates = all_spell_dates = bool(re.match(DIGITS_OF_DATE, first))
    examples: dict[str, float] = {}
    total, plausible, greatest = 0, 0, 0.0
    for values in survey:
        numbers = _magnitudes(values)
        total += len(numbers)
        greatest = max([greatest, *numbers.abs().top_k(1)])
        all_spell_dates = all_spell_dates and as_text(values).str.contains(DIGITS_OF_DATE).all()
        for unit in UNITS:
            fits = (numbers * NANOS_PER_COUNT[unit]).is_between(*_PLAUSIBLE_NS)
            if count := int(fits.sum()):
                plausible += count
                examples.setdefault(unit, numbers[fits.arg_max() or 0])
    if spells_dates and not examples:
        return None
    if len(examples) > 1:
        mixed = " and ".join(f"{unit} ({number:.0f})" for unit, number in examples.items())
        raise ColumnFault(f"The numbers seem to mix units: {mixed}. Correct them, or give each unit its own file.")
    if all_spell_dates:
        offers = [*format_offers(pl.Series([first]), _DATE_FORMATS), *_unit_offers(first, examples)]
        raise ColumnFault(f"{first} could be the digits of a date and time, or a count since 1970. {offer(offers)}")
    # A few strays, such as a zero for an unknown time, do not put the unit in doubt.
    if 2 * plausible < total:
        fitting = [unit for unit in UNITS if greatest * NANOS_PER_COUNT[unit] <= MAX_NANOS]
        raise ColumnFault(
            f"The unit of numbers such as {first} is not clear. {offer(_unit_offers(first, fitting))} "
            "For times after midnight pass date=, and for the digits of a date pass format=. "
            "A spreadsheet's day numbers must be saved as dates instead."
        )
    return next(iter(examples), "ns")


def is_epoch_count(number: str, unit: str | None) -> bool:
    """Whether a number is a time between 1980 and 2100, in `unit` or else in any."""
    (least, most), count = _PLAUSIBLE_NS, float(number.replace(",", "."))
    return any(least <= count * NANOS_PER_COUNT[each] <= most for each in ([unit] if unit else UNITS))


def unit_after_midnight(values: pl.Series, unit: str | None, may_pass_midnight: bool) -> str:
    """The unit of a sample of counts after midnight, unless they may be the digits of a clock instead."""
    numbers = _magnitudes(values)
    if numbers.is_empty():
        return unit or "s"
    least, greatest, per_count = min(numbers), max(numbers), NANOS_PER_COUNT[unit or "s"]
    formats = list(format_offers(values, _CLOCK_FORMATS))
    is_late = greatest * per_count > NANOS_PER_DAY * (1 + may_pass_midnight)
    # 083000 has more digits than a day's count of seconds needs.
    is_doubtful = values.str.contains(f"^0[0-9]{{{len(str(NANOS_PER_DAY // per_count))}}}").any()
    is_doubtful = is_doubtful and not may_pass_midnight
    is_whole = (numbers % 1 == 0).all()
    # Hours, minutes and a spreadsheet's fractions of a day would all pass for the first seconds of the day.
    is_early = unit is None and 0 < greatest <= (24 * 60 if is_whole else 24)
    if unit is None:
        # The digits of a clock leave out 60 to 99. A few counts with fractions, within one minute, show nothing.
        is_doubtful = least // 100 < greatest // 100 or (greatest >= 100 and is_whole)
    if not (is_late or is_early or (formats and is_doubtful)):
        return unit or "s"
    units = [each for each in UNITS if greatest * NANOS_PER_COUNT[each] <= NANOS_PER_DAY and each != unit]
    offers = [*formats, *_unit_offers(values[0], units, len("1970-01-01 "))]
    if unit and NANOS_PER_DAY < greatest * per_count <= 2 * NANOS_PER_DAY:
        offers.append("past_midnight='next_day' for a count that runs on into the next day")
    if is_epoch_count(values[0], None):
        offers.append("date=None for a count since 1970")
    value = values[values.str.len_bytes().arg_max() or 0] if is_late else values[0]
    problem = f"lie past the end of the day as {unit or 's'} after midnight" if is_late else "read in more than one way"
    others = " Minutes or fractions of a day must be saved as times instead." * is_early
    raise ColumnFault(f"Numbers such as {value} {problem}. The first is {values[0]}. {offer(offers)}{others}")


def _unit_offers(first: str, units: Iterable[str], skipped: int = 0) -> Iterator[str]:
    """Each unit with what it makes of `first`, less the `skipped` leading characters."""
    for unit in units:
        yield f"unit={unit!r} for {format_instant(count_nanos(pl.Series([first]), unit)[0], None)[skipped:]}"


def _magnitudes(values: pl.Series) -> pl.Series:
    if not values.dtype.is_numeric():
        text = as_text(values)
        rounded = text.filter(text.str.contains(r"^\d[.,]\d{1,8}[eE]"))
        if len(rounded) and len(rounded) == text.count():
            raise ColumnFault(
                f"Numbers such as {rounded[0]} were rounded when they were saved, as spreadsheets do. "
                "Save all their digits, or pass unit= to take them as they are."
            )
        values = text.str.replace(",", ".", literal=True)
    return values.cast(pl.Float64, strict=False).drop_nulls().drop_nans()
