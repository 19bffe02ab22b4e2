"""Choosing how to read a source's time column, in one way for all its rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import reduce
from typing import Literal, get_args

import polars as pl

from replay.sources.timestamps import counts
from replay.sources.timestamps.spellings import NEEDS_A_DAY, Spelling, as_text, sample
from replay.sources.timestamps.strptime import Format
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, NANOS_PER_HOUR
from replay.times.faults import ColumnFault, refuse, require_choice
from replay.times.instants import NANOS_PER_UNIT
from replay.times.zones import Zone

PastMidnight = Literal["raise", "next_day", "same_day"]
Survey = Callable[[str, bool], Iterable[pl.Series]]
"""Reads a stored column of one input from the start. Given True, the extremes of integers may stand in for them."""
OnDays = Callable[[pl.DataFrame, pl.Series], pl.Series]
"""Puts a frame's times of day on the given dates."""

# A file in order of symbols steps back at each one, by up to the 16 hours of a long trading day.
_MIDNIGHT_STEP_NS = -18 * NANOS_PER_HOUR


@dataclass(frozen=True)
class TimeOptions:
    """What the caller has said about the times."""

    unit: str | None = None
    format: Format | None = None
    zone: Zone | None = None
    day: date | None = None
    past_midnight: PastMidnight = "raise"

    def __post_init__(self) -> None:
        require_choice("past_midnight", self.past_midnight, get_args(PastMidnight))
        if self.unit is not None and self.unit not in counts.NANOS_PER_COUNT:
            require_choice("unit", self.unit, counts.UNITS)


@dataclass(frozen=True)
class StoredTimes:
    """A time column as some inputs store it."""

    name: str
    dtype: pl.DataType
    surveys: Sequence[Survey]

    def values(self, extremes_suffice: bool = False) -> Iterator[pl.Series]:
        return (values for survey in self.surveys for values in survey(self.name, extremes_suffice))

    def texts(self) -> Iterator[pl.Series]:
        return map(as_text, self.values())

    def first_number(self, options: TimeOptions, extremes_suffice: bool = True) -> str | None:
        """The first value, if the column is to be read as numbers."""
        is_numeric = self.dtype.is_numeric()
        if not (is_numeric or self.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null)):
            raise ColumnFault(f"Values of type {self.dtype} are not times. Name the time column with ts_column=.")
        if options.format:
            return None
        for values in self.values(extremes_suffice):
            for first in as_text(values.head(1)).drop_nulls().to_list() or as_text(values).drop_nulls().head(1):
                return first if is_numeric or re.match(counts.NUMBER, first) else None
        return "0" if is_numeric or options.unit else None


@dataclass(frozen=True)
class TimeReader:
    """Turns the stored time columns of one input's frames into datetimes. Missing times stay null."""

    dtype: pl.Datetime
    read: Callable[[pl.DataFrame], pl.Series]
    stored_tick_ns: int | None = None
    """The length of one stored integer, if those count from 1970."""
    stored_zone: Zone | None = None
    """The zone whose wall clock the stored integers follow, if they are shifted on reading."""

    @property
    def is_read_once(self) -> bool:
        """Whether `read` is slow or depends on earlier rows, so that it must see each frame once, in order."""
        return self.stored_tick_ns is None

    def bounds_ns(self, least: int, greatest: int) -> tuple[int, int] | None:
        """The times of two stored integers, if all between them are sure to read well and in order."""
        if self.stored_tick_ns is None:
            return None
        first_ns, last_ns = least * self.stored_tick_ns, greatest * self.stored_tick_ns
        if max(-first_ns, last_ns) > MAX_NANOS - NANOS_PER_DAY:
            return None
        offset_ns = self.stored_zone.steady_offset_ns(first_ns, last_ns) if self.stored_zone else 0
        return None if offset_ns is None else (first_ns - offset_ns, last_ns - offset_ns)


ReaderFor = Callable[[Survey, date | None], TimeReader]
"""The reader for one input, given its own rows and day."""


def time_readers(columns: list[StoredTimes], options: TimeOptions, paths_have_days: bool) -> ReaderFor:
    """Choose how to read one time column, or a date column and a time-of-day column."""
    first, last, format = columns[0], columns[-1], options.format
    has_dates = len(columns) > 1 or last.dtype in (pl.Date, pl.Datetime) or bool(format and format.tells_date)
    if options.day and has_dates:
        raise ColumnFault("The times have dates already. Leave out date=.")
    if options.day or (paths_have_days and not has_dates and not _spells_dates(last, options)):
        dtype, on_days = _clock(last, options)
        return lambda _, day: TimeReader(dtype, _FromOneDay(on_days, day, options.past_midnight))
    if len(columns) == 1:
        return _whole(last, options)
    if format and format.tells_date and format.tells_time:
        return _text(columns, options)
    date_format = format if format and format.tells_date else None
    days_for = _whole(first, TimeOptions(format=date_format))
    dtype, on_days = _clock(last, replace(options, format=None) if date_format else options)

    def for_file(survey: Survey, _: date | None) -> TimeReader:
        days = days_for(survey, None)
        return TimeReader(dtype, lambda frame: on_days(frame, days.read(frame).dt.date()))

    return for_file


def _whole(column: StoredTimes, options: TimeOptions) -> ReaderFor:
    if column.dtype in (pl.Date, pl.Datetime):
        return lambda *_: _typed(column.name, column.dtype, options.zone)
    if column.dtype in (pl.Time, pl.Duration) or (options.format and not options.format.tells_date):
        raise ColumnFault(f"These are times of day alone. {NEEDS_A_DAY}")
    first = column.first_number(options)
    # A number may spell a date, as 20240301 does.
    if first is None or (re.match(counts.DIGITS_OF_DATE, first) and not _epoch_unit(column, options)):
        return _text([column], options)
    times = pl.Datetime("ns", options.zone.name if options.zone else "UTC")

    def for_file(survey: Survey, _: date | None) -> TimeReader:
        own = replace(column, surveys=[survey])
        if not (found := _epoch_unit(own, options)) and any(map(pl.Series.count, own.texts())):
            raise ColumnFault("These are dates, but the first file has counts since 1970. Write all in one way.")
        unit = found or "ns"
        tick_ns = counts.NANOS_PER_COUNT[unit] if column.dtype.is_integer() else None
        return TimeReader(times, lambda frame: counts.count_nanos(frame[column.name], unit).cast(times), tick_ns)

    return for_file


def _epoch_unit(column: StoredTimes, options: TimeOptions, by_extremes: bool = True) -> str | None:
    try:
        first = column.first_number(options, by_extremes)
        return first and (options.unit or counts.epoch_unit(first, column.values(by_extremes)))
    except ColumnFault:
        if not by_extremes:
            raise
    return _epoch_unit(column, options, False)  # The extremes may be strays, or wider than the values.


def _typed(column: str, dtype: pl.DataType, zone: Zone | None) -> TimeReader:
    stored = dtype if isinstance(dtype, pl.Datetime) else pl.Datetime("ms")
    tick_ns = NANOS_PER_UNIT[stored.time_unit]

    def read(frame: pl.DataFrame) -> pl.Series:
        times = frame[column].cast(stored)
        # The flag spares every later question about order or extremes a pass over the column.
        if not times.has_nulls() and times.is_sorted():
            times = times.set_sorted()
        if tick_ns > 1:
            counts.require_in_range(times.to_physical(), tick_ns)
        return zone.apply(times) if zone else times

    return TimeReader(
        pl.Datetime(stored.time_unit, zone.name if zone else stored.time_zone),
        read,
        NANOS_PER_DAY if dtype == pl.Date else tick_ns,
        None if stored.time_zone else zone,
    )


def _text(columns: list[StoredTimes], options: TimeOptions) -> ReaderFor:
    def joined(parts: Iterable[pl.Series]) -> pl.Series:
        return reduce(lambda dates, times: dates + " " + times, map(as_text, parts))

    spelling = Spelling(
        lambda: map(joined, zip(*map(StoredTimes.values, columns), strict=True)), options.format, options.zone
    )
    return lambda *_: TimeReader(spelling.dtype, lambda frame: spelling.read(joined(frame[c.name] for c in columns)))


def _clock(column: StoredTimes, options: TimeOptions) -> tuple[pl.Datetime, OnDays]:
    """Choose how to read times of day."""
    unit, may_pass_midnight = None, options.past_midnight == "next_day"
    if column.dtype not in (pl.Time, pl.Duration):
        if not column.first_number(options):
            spelling = Spelling(column.texts, options.format, options.zone)
            return spelling.dtype, lambda frame, days: spelling.read(as_text(frame[column.name]), days)
        unit = counts.unit_after_midnight(sample(column.values()), options.unit, may_pass_midnight)

    def on_days(frame: pl.DataFrame, days: pl.Series) -> pl.Series:
        values = frame[column.name]
        nanos = counts.count_nanos(values, unit) if unit else values.cast(pl.Duration("ns")).to_physical()
        refuse(~nanos.is_between(0, 2 * NANOS_PER_DAY), values, "is not a time of day. Correct or remove the row.")
        if not may_pass_midnight:
            refuse(nanos > NANOS_PER_DAY, values, "lies past the end of the day. Pass past_midnight='next_day'.")
        wall = days.cast(pl.Datetime("ns")) + nanos.cast(pl.Duration("ns"))
        return options.zone.apply(wall) if options.zone else wall

    return pl.Datetime("ns", options.zone.name if options.zone else None), on_days


class _FromOneDay:
    """Reads one file's times of day, frame after frame, and notices when they start again after midnight."""

    def __init__(self, on_days: OnDays, day: date | None, past_midnight: PastMidnight) -> None:
        self._on_days, self._past_midnight = on_days, past_midnight
        self._day = pl.Series([day], dtype=pl.Date)
        self._last_ns: int | None = None
        self._days_passed = 0

    def __call__(self, frame: pl.DataFrame) -> pl.Series:
        times = self._on_days(frame, self._day)
        if self._past_midnight == "same_day" or not times.count():
            return times
        nanos = pl.concat([pl.Series([self._last_ns], dtype=pl.Int64), times.to_physical()]).forward_fill()
        is_new_day = (nanos.diff()[1:] < _MIDNIGHT_STEP_NS).fill_null(False)
        self._last_ns = nanos[-1]
        if self._past_midnight == "raise":
            problem = "comes after a time late in the day. Pass past_midnight='next_day' if the file runs on past "
            refuse(is_new_day, times, problem + "midnight, or past_midnight='same_day' if it is not in time order.")
            return times
        passed = is_new_day.cum_sum().cast(pl.Int32) + self._days_passed
        self._days_passed = passed[-1]
        return self._on_days(frame, (self._day.to_physical() + passed).cast(pl.Date)) if passed[-1] else times


def _spells_dates(column: StoredTimes, options: TimeOptions) -> bool:
    """Whether the values have dates of their own, which then count instead of the date in the path."""
    if column.dtype in (pl.Time, pl.Duration) or options.format:
        return False
    first = column.first_number(options, extremes_suffice=False)
    return counts.is_epoch_count(first, options.unit) if first else Spelling(column.texts, None, None).has_dates
