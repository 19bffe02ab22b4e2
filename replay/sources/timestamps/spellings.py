"""Timestamps written as text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from functools import cached_property

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from replay.sources.timestamps.dates import only_order, readings
from replay.sources.timestamps.strptime import OFFSET, Format
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, NANOS_PER_MINUTE, NANOS_PER_SECOND
from replay.times.faults import OUT_OF_RANGE, ColumnFault, refuse, refuse_lost
from replay.times.instants import format_instant
from replay.times.zones import Zone

NEEDS_A_DAY = "Pass date=, put {date} in the path, or name a date column too, as in ts_column=('Date', 'Time')."

MISSING_WORDS = ["", "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NAN", "NaT", "<NA>", "\\N", "-"]
MISSING_WORDS += ["NULL", "Null", "null", "None", "none"]
_IS_MISSING = pl.first().is_in(MISSING_WORDS)

_ANY_CLOCK = rf"""(?x:
        (?: ^ | \s*[,-]?\s+(?:at\s+)? | [TD_:-] )
        (?P<hour>[0-9]{{1,2}}) : (?P<minute>[0-9]{{2}})
        (?: : (?P<second>[0-9]{{2}}) (?: [.,] (?P<fraction>[0-9]*) )? )?
        (?: \s* (?P<half>[AP]) \.?M\.? )?
        \s* (?P<utc> Z | UTC | GMT )?
        (?: {OFFSET} (?: \[[^\]]+\] )? )?
        (?: \s+ (?P<year>[0-9]{{4}}) )?
    )?"""
_WITHOUT_COLONS = (
    r"^([0-9]{8}[T _-]?|[0-9]{4}-[0-9]{2}-[0-9]{2}[T _])([0-9]{2})([0-9]{2})"
    r"(?:([0-9]{2})[.,]?([0-9]*))?($|[Z+ -])"
)
_UNREADABLE = "is not a date and time in a known spelling. Correct it, or describe it with format=."
_SAMPLE_VALUES = 200


def as_text(values: pl.Series) -> pl.Series:
    """Trimmed text, with the usual words for a missing value as nulls."""
    text = values.cast(pl.String).str.strip_chars()
    if values.dtype.is_float():
        text = text.str.strip_suffix(".0")
    return without_missing(text)


def without_missing(text: pl.Series) -> pl.Series:
    is_missing = text.to_frame("text").select(_IS_MISSING).to_series()
    return text.set(is_missing.fill_null(False), None) if is_missing.any() else text


def sample(survey: Iterable[pl.Series]) -> pl.Series:
    """Values to try a reading on: the first, some from all over, and the extremes by length and by order."""
    found = [pl.Series(dtype=pl.String)]
    for values in survey:
        if len(values := values.drop_nulls() if values.dtype.is_numeric() else as_text(values).drop_nulls()):
            keys = [values] if values.dtype.is_numeric() else [values, values.str.len_bytes(), values.str.zfill(24)]
            ends = [row or 0 for key in keys for row in (key.arg_min(), key.arg_max())]
            found.append(as_text(values.gather([*range(0, len(values), len(values) // _SAMPLE_VALUES + 1), *ends])))
    return pl.concat(found).drop_nulls()


def iso_times(text: pa.Array) -> pa.Array | None:
    """The times, if all are plain ISO 8601 dates with times, which Arrow reads far faster than any pattern."""
    head = text.drop_null()[:1] if text.null_count else text[:1]
    for zone in None, "UTC":
        with suppress(pa.ArrowInvalid):
            if len(head.cast(pa.timestamp("ns", zone))) and pc.min(pc.binary_length(text)).as_py() > len("2024-03-01"):
                return text.cast(pa.timestamp("ns", zone))
    return None


class Spelling:
    """Reads the text of one column, of which `survey` gives all."""

    def __init__(self, survey: Callable[[], Iterable[pl.Series]], format: Format | None, zone: Zone | None) -> None:
        self._survey, self._format, self._zone = survey, format, zone
        self._width = _width_with_zeros(survey, format)
        firsts = (values for text in survey() if len(values := text.drop_nulls().head(1)))
        first = self._fields(next(firsts, pl.Series([""])))
        self._has_offsets, self.has_dates = first["offset_ns"].count() > 0, bool(first["date"][0])
        self.dtype = pl.Datetime("ns", zone.name if zone else "UTC" if self._has_offsets else None)

    def read(self, text: pl.Series, days: pl.Series | None = None) -> pl.Series:
        """With `days`, the text holds times of day."""
        if not self._format:
            iso = iso_times((text if days is None else days.cast(pl.String) + " " + text).to_arrow())
            if iso is not None and bool(iso.type.tz) == self._has_offsets:
                return self._zone.apply(pl.Series(iso)) if self._zone else pl.Series(iso)
        fields = self._fields(text)
        if days is None:
            refuse(fields["date"] == "", text, f"is a time of day alone. {NEEDS_A_DAY}")
            days = self._days(fields["date"])
        else:
            problem = "has a date already. Leave out date=, or the date column of the pair."
            refuse((fields["date"] != "") & fields["has_clock"], text, problem)
            fields = fields.with_columns(pl.when(pl.col("date") == "").then("clock_ns"))
            text = text.set(days.is_null(), None) if len(days) == len(text) else text
        wall_ns = days.to_physical().cast(pl.Int128) * pl.Series([NANOS_PER_DAY]) + fields["clock_ns"]
        refuse_lost(wall_ns, text, f"does not match format={self._format.text!r}." if self._format else _UNREADABLE)
        nanos = wall_ns - fields["offset_ns"].fill_null(0)
        refuse(nanos.abs() > MAX_NANOS, text, OUT_OF_RANGE)
        times = nanos.cast(pl.Int64).cast(pl.Datetime("ns"))
        has_offset = fields["offset_ns"].is_not_null()
        if self._zone is None:
            refuse(
                (has_offset != self._has_offsets) & text.is_not_null(),
                text,
                f"has {'no' if self._has_offsets else 'a'} UTC offset, unlike the first time. "
                "Name the zone that the times without one are in, such as tz='UTC'.",
            )
            return times.dt.replace_time_zone(self.dtype.time_zone)
        absolute = self._zone.apply(times.dt.replace_time_zone("UTC"))
        return absolute.zip_with(has_offset, self._zone.apply(times.set(has_offset, None)))

    def _fields(self, text: pl.Series) -> pl.DataFrame:
        return _fields(text.str.zfill(self._width) if self._width else text, self._format)

    def _days(self, dates: pl.Series) -> pl.Series:
        distinct = dates.drop_nulls().unique()
        days = pl.Series(list(map(self._format.day if self._format else self._day, distinct)), dtype=pl.Date)
        return dates.replace_strict(distinct, days, default=None, return_dtype=pl.Date)

    def _day(self, text: str) -> date | None:
        found = readings(text)
        return found.get("") or (found.get(self._order) if found else None)

    @cached_property
    def _order(self) -> str:
        distinct = (self._fields(text)["date"].drop_nulls().unique(maintain_order=True) for text in self._survey())
        return only_order(text for dates in distinct for text in dates)


def _width_with_zeros(survey: Callable[[], Iterable[pl.Series]], format: Format | None) -> int:
    """How many digits to pad the values to, since a number such as 93000 for %H%M%S has lost a leading zero."""
    if not (format and format.digits) or format.codes[0] == "Y" or (values := sample(survey())).is_empty():
        return 0
    longest: int = max(values.str.len_bytes())
    has_zeros = values.str.contains("^0.").any()
    if format.codes == ["H", "M", "S"] and longest in (3, 4):
        offers = offer(format_offers(values, ["%H%M"] if has_zeros else ["%H%M", "%M%S"]))
        raise ColumnFault(f"Numbers such as {values[0]} have too few digits for {format.text!r}. {offers}")
    if has_zeros or "f" not in format.codes:
        return 0 if has_zeros else format.digits
    # The fraction may have any length, so only the values can tell whether the longest has lost a zero too.
    return longest + _fields(values.str.zfill(longest), format)["clock_ns"].has_nulls()


def format_offers(values: pl.Series, formats: Iterable[str]) -> Iterator[str]:
    """The formats that read all of `values`, each with what it makes of the first."""
    for format in map(Format, formats):
        with suppress(ColumnFault):
            days = None if format.tells_date else pl.Series([date(1970, 1, 1)])
            first = format_instant(Spelling(lambda: [values], format, None).read(values, days).to_physical()[0], None)
            yield f"format={format.text!r} for {first if days is None else first.split()[1]}"


def offer(offers: Iterable[str]) -> str:
    return f"Pass {choices}." if (choices := " or ".join(offers)) else "No reading fits them all."


def _fields(text: pl.Series, format: Format | None) -> pl.DataFrame:
    """The date's text, the time of day (null if impossible) and the UTC offset (null if absent)."""
    pattern = format.pattern if format else "(?P<date>.*?)"
    if not (format and format.tells_time):
        pattern += _ANY_CLOCK
        if text.str.contains(_WITHOUT_COLONS).any():
            text = text.str.replace(_WITHOUT_COLONS, "${1}|${2}:${3}:${4}.${5}${6}")
            text = text.str.replace(r"[T _-]?\|", " ").str.replace(":.", "", literal=True)
    found = text.to_frame("text").lazy().select(pl.first().str.extract_groups(f"(?i)^{pattern}$")).unnest("text")
    names = found.collect_schema().names()

    def field(name: str, absent: str | None = None) -> pl.Expr:
        return pl.col(name) if name in names else pl.lit(absent, pl.String)

    date_text = field("date") + (" " + field("year")).fill_null("")
    if format:
        is_match = pl.col(names[0]).is_not_null()
        date_fields = [pl.col(f"date_{code}") for code in format.date_codes] or [pl.when(is_match).then(pl.lit(""))]
        date_text = pl.concat_str(date_fields, separator="|")
    numbers = ("hour", "minute", "second", "offset_hours", "offset_minutes")
    hour, minute, second, offset_hours, offset_minutes = (field(name).cast(pl.Int64).fill_null(0) for name in numbers)
    fraction_ns = field("fraction").fill_null("").str.pad_end(9, "0").str.head(9).cast(pl.Int64)
    half = field("half", "A" if format and "I" in format.codes else None).str.to_uppercase()
    hour_of_day = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "P"))
    clock_ns = (hour_of_day * 60 + minute) * NANOS_PER_MINUTE + second * NANOS_PER_SECOND + fraction_ns
    is_real = (minute < 60) & (second < 60) & (clock_ns < NANOS_PER_DAY + (format is None))  # ISO has 24:00
    is_real &= (offset_hours < 24) & (offset_minutes < 60)
    offset_ns = (offset_hours * 60 + offset_minutes) * NANOS_PER_MINUTE
    has_offset = field("sign").is_not_null() | field("utc").is_not_null()
    return found.select(
        date=date_text,
        has_clock=field("hour").is_not_null(),
        clock_ns=pl.when(is_real & date_text.is_not_null()).then(clock_ns),
        offset_ns=pl.when(field("sign") == "-").then(-offset_ns).when(has_offset).then(offset_ns),
    ).collect()
