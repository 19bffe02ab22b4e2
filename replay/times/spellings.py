"""Timestamps written as text."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from functools import cached_property

import polars as pl
import pyarrow as pa

from replay.times.calendar_dates import needs_order, only_order, readings
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, NANOS_PER_MINUTE, NANOS_PER_SECOND
from replay.times.faults import OUT_OF_RANGE, ColumnFault, refuse, refuse_lost
from replay.times.zones import Zone

_MISSING_WORDS = ["", "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NAN", "NaT", "<NA>", "\\N", "-"]
_MISSING_WORDS += ["NULL", "Null", "null", "None", "none"]

_TIMESTAMP = r"""(?xi)^
    (?P<date>.*?)
    (?:
        (?: ^ | \s*[,-]?\s+(?:at\s+)? | [TD_:-] )
        (?P<hour>[0-9]{1,2}) : (?P<minute>[0-9]{2})
        (?: : (?P<second>[0-9]{2}) (?: [.,] (?P<fraction>[0-9]*) )? )?
        (?: \s* (?P<half>[AP]) \.?M\.? )?
        \s* (?P<utc> Z | UTC | GMT )?
        (?: (?P<sign>[+-]) (?P<offset_hours>[0-9]{1,2}) (?: :? (?P<offset_minutes>[0-9]{2}) )?
            (?: \[[^\]]+\] )? )?
        (?: \s+ (?P<year>[0-9]{4}) )?
    )?$"""
_WITHOUT_COLONS = (
    r"^([0-9]{8}[T _-]?|[0-9]{4}-[0-9]{2}-[0-9]{2}[T _])([0-9]{2})([0-9]{2})"
    r"(?:([0-9]{2})[.,]?([0-9]*))?($|[Z+ -])"
)
_UNREADABLE = (
    "is not a date and time in a known spelling. Correct it, or pass format=, such as format='%d/%m/%Y %H:%M:%S'."
)


def tells_date(format: str) -> bool:
    return bool(re.search(r"%[-_0]?[YyGFDxcs+]", format))


def tells_time(format: str) -> bool:
    return bool(re.search(r"%[-_0]?[HIklTRXrcs+]", format))


def as_text(values: pl.Series) -> pl.Series:
    """Trimmed text, with the usual words for a missing value as nulls."""
    text = values.cast(pl.String).str.strip_chars()
    if values.dtype.is_float():
        text = text.str.strip_suffix(".0")
    return without_missing(text)


def without_missing(text: pl.Series) -> pl.Series:
    is_missing = text.is_in(_MISSING_WORDS)
    return text.set(is_missing.fill_null(False), None) if is_missing.any() else text


class Spelling:
    """Reads the text of one column, of which `survey` gives all and `first` is the first value."""

    def __init__(
        self, first: str, survey: Callable[[], Iterable[pl.Series]], format: str | None, zone: Zone | None
    ) -> None:
        self._survey = survey
        self._zone = zone
        self._format = format and _for_polars(format)
        if self._format and tells_time(self._format):
            self._has_offsets = bool(re.search(r"%(:*z|#z|\+|s)", self._format))
        else:
            self._has_offsets = _split(pl.Series([first]))["offset_ns"].count() > 0
        self.zone_name = zone.name if zone else "UTC" if self._has_offsets else None

    def read(self, text: pl.Series) -> pl.Series:
        if self._format and tells_time(self._format):
            return self._zoned(self._by_format(text, self._format))
        # Arrow reads plain ISO 8601 many times faster than the general rules do, but some versions wrap far years.
        if not self._format and str(text.min()) >= "1678" and str(text.max()) < "2262":
            with suppress(pa.ArrowInvalid):
                iso = text.to_arrow().cast(pa.timestamp("ns", "UTC" if self._has_offsets else None))
                return self._zoned(pl.Series(iso))
        return self._by_fields(text)

    def _zoned(self, times: pl.Series) -> pl.Series:
        return self._zone.apply(times) if self._zone else times

    def _by_format(self, text: pl.Series, format: str) -> pl.Series:
        zone = "UTC" if self._has_offsets else None
        if "%H" in format and "%M" not in format:  # polars wants minutes with an hour.
            text, format = text + ":00", format + ":%M"
        # Nanoseconds would wrap around silently, so the range is checked in a coarser unit.
        try:
            coarse = text.str.to_datetime(format, time_unit="us", time_zone=zone, strict=False)
        except pl.exceptions.ComputeError as error:
            raise ColumnFault(f"format={format!r} cannot be used. {str(error).splitlines()[0]}") from None
        refuse_lost(coarse, text, f"does not match format={format!r}.")
        refuse(coarse.to_physical().abs() > MAX_NANOS // 1000, text, OUT_OF_RANGE)
        return text.str.to_datetime(format, time_unit="ns", time_zone=zone)

    def _by_fields(self, text: pl.Series) -> pl.Series:
        fields = _split(text)
        refuse(fields["date"] == "", text, "is a time of day alone. Pass date=, or ts_column=('Date', 'Time').")
        days = pl.lit(self._days(fields["date"])).to_physical().cast(pl.Int128)
        wall_ns = fields.select(days * NANOS_PER_DAY + pl.col("clock_ns")).to_series()
        refuse_lost(wall_ns, text, f"does not match format={self._format!r}." if self._format else _UNREADABLE)
        nanos = wall_ns - fields["offset_ns"].fill_null(0)
        refuse(nanos.abs() > MAX_NANOS, text, OUT_OF_RANGE)
        times = nanos.cast(pl.Int64).cast(pl.Datetime("ns"))
        has_offset = fields["offset_ns"].is_not_null()
        if self._zone is None:
            refuse(
                (has_offset != self._has_offsets) & text.is_not_null(),
                text,
                f"has {'no' if self._has_offsets else 'a'} UTC offset, unlike the first time. "
                "Pass tz= to say which zone the times without one are in.",
            )
            return times.dt.replace_time_zone(self.zone_name)
        absolute = self._zone.apply(times.dt.replace_time_zone("UTC"))
        return absolute.zip_with(has_offset, self._zone.apply(times.set(has_offset, None)))

    def _days(self, dates: pl.Series) -> pl.Series:
        if self._format:
            return dates.str.to_date(self._format, strict=False)
        distinct = dates.drop_nulls().unique()
        days = pl.Series([self._day(text) for text in distinct], dtype=pl.Date)
        return dates.replace_strict(distinct, days, default=None, return_dtype=pl.Date)

    def _day(self, text: str) -> date | None:
        found = readings(text)
        return found.get(self._order) if found and needs_order(text) else next(iter(found.values()), None)

    @cached_property
    def _order(self) -> str:
        batches = (_split(text)["date"].drop_nulls().unique(maintain_order=True) for text in self._survey())
        return only_order(text for dates in batches for text in dates)


def _for_polars(format: str) -> str:
    """Python's %f is a fraction of a second; that of polars is a count of nanoseconds."""
    return format.replace(".%f", "%.f").replace("%f", "%6f")


def _split(text: pl.Series) -> pl.DataFrame:
    """The date's text, the time of day (null if impossible) and the UTC offset (null if absent)."""
    if text.str.contains(_WITHOUT_COLONS).any():
        text = text.str.replace(_WITHOUT_COLONS, "${1}|${2}:${3}:${4}.${5}${6}")
        text = text.str.replace(r"[T _-]?\|", " ").str.replace(":.", "", literal=True)
    hour, minute, second, offset_hours, offset_minutes = (
        pl.col(name).cast(pl.Int64).fill_null(0)
        for name in ("hour", "minute", "second", "offset_hours", "offset_minutes")
    )
    fraction_ns = pl.col("fraction").fill_null("").str.pad_end(9, "0").str.head(9).cast(pl.Int64)
    half = pl.col("half").str.to_uppercase()
    hour_of_day = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (half == "P"))
    clock_ns = (hour_of_day * 60 + minute) * NANOS_PER_MINUTE + second * NANOS_PER_SECOND + fraction_ns
    is_real = (minute < 60) & (second < 60) & (clock_ns <= NANOS_PER_DAY)
    is_real &= (offset_hours < 24) & (offset_minutes < 60)
    offset_ns = (offset_hours * 60 + offset_minutes) * NANOS_PER_MINUTE
    has_offset = pl.col("sign").is_not_null() | pl.col("utc").is_not_null()
    return (
        text.str.extract_groups(_TIMESTAMP)
        .struct.unnest()
        .select(
            date=pl.col("date") + (" " + pl.col("year")).fill_null(""),
            clock_ns=pl.when(is_real).then(clock_ns),
            offset_ns=pl.when(pl.col("sign") == "-").then(-offset_ns).when(has_offset).then(offset_ns),
        )
    )
