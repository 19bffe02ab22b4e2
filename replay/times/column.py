"""Reading a table's time column batch by batch, in one way that is chosen for the whole column."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime

import polars as pl

from replay.errors import SettingError
from replay.times.calendar_dates import readings
from replay.times.counts import NANOS_PER_COUNT, NUMBER, count_nanos, epoch_unit, require_in_range, unit_after_midnight
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY
from replay.times.faults import ColumnFault, refuse
from replay.times.instants import NANOS_PER_UNIT
from replay.times.spellings import Spelling, as_text, tells_date, tells_time
from replay.times.zones import Zone, require_choice

Survey = Callable[[], Iterable[pl.DataFrame]]
"""Reads the stored time columns from the start. Integers may be stood in for by their extremes."""

_TEXTS = (pl.String, pl.Categorical, pl.Enum, pl.Null)


@dataclass(frozen=True)
class TimeOptions:
    """What the caller has said about the times."""

    unit: str | None = None
    format: str | None = None
    zone: Zone | None = None
    day: date | None = None

    def __post_init__(self) -> None:
        if self.unit is not None and self.unit not in NANOS_PER_COUNT:
            require_choice("unit", self.unit, ("s", "ms", "us", "ns"))
        if self.format is not None and not (tells_date(self.format) or tells_time(self.format)):
            raise SettingError(
                f"format={self.format!r} has neither a year nor an hour. "
                "Use the codes of strptime, such as format='%d/%m/%Y %H:%M:%S'."
            )


@dataclass(frozen=True)
class TimeReader:
    """Turns the stored time columns of a batch into datetimes. Missing times stay null."""

    dtype: pl.Datetime
    read: Callable[[pl.DataFrame], pl.Series]
    stored_tick_ns: int | None = None
    """The length of one stored integer, if those count from 1970."""
    stored_zone: Zone | None = None
    """The zone whose wall clock the stored integers follow, if they are shifted on reading."""

    def bounds_ns(self, least: int, greatest: int) -> tuple[int, int] | None:
        """The times of two stored integers, if all between them are sure to read well and in order."""
        if self.stored_tick_ns is None:
            return None
        first_ns, last_ns = least * self.stored_tick_ns, greatest * self.stored_tick_ns
        if max(-first_ns, last_ns) > MAX_NANOS - NANOS_PER_DAY:
            return None
        offset_ns = self.stored_zone.steady_offset_ns(first_ns, last_ns) if self.stored_zone else 0
        return None if offset_ns is None else (first_ns - offset_ns, last_ns - offset_ns)


def parse_day(value: object) -> date | None:
    """The `date=` option as a date."""
    if value is None:
        return None
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    days = set(readings(str(value)).values())
    if len(days) != 1:
        raise SettingError(f"date={value!r} is not one clear date. Write it like '2024-03-01'.")
    return days.pop()


def time_reader(stored: pl.Schema, options: TimeOptions, survey: Survey) -> TimeReader:
    """Choose how to read one time column, or a date column and a time-of-day column."""
    first, last = stored.names()[0], stored.names()[-1]
    if options.day is not None:
        if first != last or stored[last] in (pl.Date, pl.Datetime):
            raise ColumnFault("The times have dates already. Leave out date=.")
        midnight = pl.Series([options.day]).cast(pl.Datetime("ms"))
        return _on_days(lambda _: midnight, last, stored[last], options, survey)
    if first == last:
        return _whole(last, stored[last], options, survey)
    if options.format and tells_date(options.format) and tells_time(options.format):
        return _text(lambda frame: as_text(frame[first]) + " " + as_text(frame[last]), options, survey)
    date_format = options.format if options.format and tells_date(options.format) else None
    days = _whole(first, stored[first], TimeOptions(format=date_format), survey)
    clock_options = replace(options, format=None) if date_format else options
    return _on_days(days.read, last, stored[last], clock_options, survey)


def _whole(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> TimeReader:
    if dtype in (pl.Date, pl.Datetime):
        return _typed(column, dtype, options.zone)
    if dtype in (pl.Time, pl.Duration) or (options.format and not tells_date(options.format)):
        raise ColumnFault("These are times of day alone. Pass date=, or ts_column=('Date', 'Time').")
    first = _first_number(column, dtype, options, survey)
    unit = first and (options.unit or epoch_unit(first, (frame[column] for frame in survey())))
    if not unit:
        return _text(lambda frame: _digits(frame[column], options.format), options, survey)
    times = pl.Datetime("ns", options.zone.name if options.zone else "UTC")
    tick_ns = NANOS_PER_COUNT[unit] if dtype.is_integer() else None
    return TimeReader(times, lambda frame: count_nanos(frame[column], unit).cast(times), tick_ns)


def _typed(column: str, dtype: pl.DataType, zone: Zone | None) -> TimeReader:
    stored = dtype if isinstance(dtype, pl.Datetime) else pl.Datetime("ms")
    tick_ns = NANOS_PER_UNIT[stored.time_unit]

    def read(frame: pl.DataFrame) -> pl.Series:
        times = frame[column].cast(stored)
        # The flag spares every later question about order or extremes a pass over the column.
        if not times.has_nulls() and times.is_sorted():
            times = times.set_sorted()
        if tick_ns > 1:
            require_in_range(times.to_physical(), tick_ns)
        return zone.apply(times) if zone else times

    return TimeReader(
        pl.Datetime(stored.time_unit, zone.name if zone else stored.time_zone),
        read,
        NANOS_PER_DAY if dtype == pl.Date else tick_ns,
        None if stored.time_zone else zone,
    )


def _text(text_of: Callable[[pl.DataFrame], pl.Series], options: TimeOptions, survey: Survey) -> TimeReader:
    first = _first(map(text_of, survey())) or ""
    spelling = Spelling(first, lambda: map(text_of, survey()), options.format, options.zone)
    return TimeReader(pl.Datetime("ns", spelling.zone_name), lambda frame: spelling.read(text_of(frame)))


def _on_days(
    days_of: Callable[[pl.DataFrame], pl.Series], column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey
) -> TimeReader:
    """Times of day, each on the day that `days_of` gives for its row."""
    unit = None
    if dtype not in (pl.Time, pl.Duration):
        if not _first_number(column, dtype, options, survey):

            def text_of(frame: pl.DataFrame) -> pl.Series:
                return days_of(frame).dt.date().cast(pl.String) + " " + _digits(frame[column], options.format)

            return _text(text_of, replace(options, format=options.format and f"%F {options.format}"), survey)
        unit = options.unit or unit_after_midnight(frame[column] for frame in survey())

    def read(frame: pl.DataFrame) -> pl.Series:
        values = frame[column]
        nanos = count_nanos(values, unit) if unit else values.cast(pl.Duration("ns")).to_physical()
        # A session may run on past the next midnight.
        refuse(~nanos.is_between(0, 2 * NANOS_PER_DAY), values, "is not a time of day. Check unit=.")
        wall = days_of(frame).dt.date().cast(pl.Datetime("ns")) + nanos.cast(pl.Duration("ns"))
        return options.zone.apply(wall) if options.zone else wall

    return TimeReader(pl.Datetime("ns", options.zone.name if options.zone else None), read)


def _first_number(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> str | None:
    """The column's first value, if the column is to be read as numbers."""
    if not (dtype.is_numeric() or dtype in _TEXTS):
        raise ColumnFault(f"Values of type {dtype} are not times. Name the time column with ts_column=.")
    if options.format:
        return None
    first = _first(as_text(frame[column].drop_nulls().head(1)) for frame in survey())
    first = first or _first(as_text(frame[column]) for frame in survey())
    if first is None:
        return "0" if dtype.is_numeric() or options.unit else None
    return first if dtype.is_numeric() or re.match(NUMBER, first) else None


def _first(batches: Iterable[pl.Series]) -> str | None:
    return next((str(text) for batch in batches for text in batch.drop_nulls().head(1)), None)


def _digits(values: pl.Series, format: str | None) -> pl.Series:
    """The values as text, with the leading zeros that a number such as 93000 for %H%M%S has lost."""
    if not format or not re.fullmatch(r"(%[YymdHMS]|%[369]f)+", format):
        return as_text(values)
    fractions = re.sub(r"%([369])f", lambda digits: "0" * int(digits[1]), format)
    return as_text(values).str.zfill(len(datetime(2000, 1, 1).strftime(fractions)))
