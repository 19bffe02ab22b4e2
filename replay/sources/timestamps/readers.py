"""Choosing how to read a source's time column, in one way for all its rows."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal, get_args

import polars as pl

from replay.sources.timestamps.counts import (
    NANOS_PER_COUNT,
    NUMBER,
    count_nanos,
    epoch_unit,
    is_epoch_count,
    require_in_range,
    spells_date,
    unit_after_midnight,
)
from replay.sources.timestamps.spellings import NEEDS_A_DAY, Spelling, as_text, sample
from replay.sources.timestamps.strptime import Format
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY
from replay.times.faults import ColumnFault, refuse
from replay.times.instants import NANOS_PER_UNIT
from replay.times.zones import Zone, require_choice

PastMidnight = Literal["raise", "next_day", "same_day"]
Survey = Callable[[bool], Iterable[pl.DataFrame]]
"""Reads the stored time columns from the start. Given True, the extremes of integers may stand in for them."""
OnDays = Callable[[pl.DataFrame, pl.Series], pl.Series]
"""Puts a frame's times of day on the given dates."""

_TEXTS = (pl.String, pl.Categorical, pl.Enum, pl.Null)
# A file in order of symbols steps back at each one, by up to the 16 hours of a long trading day.
_MIDNIGHT_STEP_NS = -18 * 3600 * 10**9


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
        if self.unit is not None and self.unit not in NANOS_PER_COUNT:
            require_choice("unit", self.unit, ("s", "ms", "us", "ns"))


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


def time_readers(stored: pl.Schema, options: TimeOptions, survey: Survey, paths_have_days: bool) -> ReaderFor:
    """Choose how to read one time column, or a date column and a time-of-day column."""
    first, last, format = stored.names()[0], stored.names()[-1], options.format
    has_dates = first != last or stored[last] in (pl.Date, pl.Datetime) or bool(format and format.tells_date)
    if options.day and has_dates:
        raise ColumnFault("The times have dates already. Leave out date=.")
    if options.day or (paths_have_days and not has_dates and not _spells_dates(last, stored[last], options, survey)):
        dtype, on_days = _clock(last, stored[last], options, survey)
        return lambda _, day: TimeReader(dtype, _FromOneDay(on_days, day, options.past_midnight))
    if first == last:
        return _whole(last, stored[last], options, survey)
    if format and format.tells_date and format.tells_time:
        return _text(lambda frame: as_text(frame[first]) + " " + as_text(frame[last]), options, survey)
    date_format = format if format and format.tells_date else None
    days = _whole(first, stored[first], TimeOptions(format=date_format), survey)(survey, None)
    dtype, on_days = _clock(last, stored[last], replace(options, format=None) if date_format else options, survey)
    return lambda *_: TimeReader(dtype, lambda frame: on_days(frame, days.read(frame).dt.date()))


def _whole(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> ReaderFor:
    if dtype in (pl.Date, pl.Datetime):
        return lambda *_: _typed(column, dtype, options.zone)
    if dtype in (pl.Time, pl.Duration) or (options.format and not options.format.tells_date):
        raise ColumnFault(f"These are times of day alone. {NEEDS_A_DAY}")

    if _is_text(column, dtype, options, survey):
        return _text(lambda frame: as_text(frame[column]), options, survey)

    def unit_of(survey: Survey) -> str | None:
        def inferred(by_extremes: bool) -> str | None:
            first = _first_number(column, dtype, options, survey(by_extremes))
            return first and (options.unit or epoch_unit(first, (frame[column] for frame in survey(by_extremes))))

        with suppress(ColumnFault):  # The extremes may be strays, or wider than the values.
            return inferred(True)
        return inferred(False)

    times = pl.Datetime("ns", options.zone.name if options.zone else "UTC")

    def for_file(survey: Survey, _: date | None) -> TimeReader:
        unit = unit_of(survey)
        if unit is None and any(as_text(frame[column]).count() for frame in survey(False)):
            raise ColumnFault("These are dates, but the first file has counts since 1970. Write all in one way.")
        unit = unit or "ns"
        tick_ns = NANOS_PER_COUNT[unit] if dtype.is_integer() else None
        return TimeReader(times, lambda frame: count_nanos(frame[column], unit).cast(times), tick_ns)

    return for_file


def _is_text(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> bool:
    """Whether the values are spellings of dates, as 20240301 is, rather than counts since 1970."""
    first = _first_number(column, dtype, options, survey(True))
    if first is None or options.unit or not spells_date(first):
        return first is None
    return epoch_unit(first, (frame[column] for frame in survey(True))) is None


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


def _text(text_of: Callable[[pl.DataFrame], pl.Series], options: TimeOptions, survey: Survey) -> ReaderFor:
    spelling = Spelling(lambda: map(text_of, survey(False)), options.format, options.zone)
    return lambda *_: TimeReader(spelling.dtype, lambda frame: spelling.read(text_of(frame)))


def _clock(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> tuple[pl.Datetime, OnDays]:
    """Choose how to read times of day."""
    unit, may_pass_midnight = None, options.past_midnight == "next_day"
    if dtype not in (pl.Time, pl.Duration):
        if not _first_number(column, dtype, options, survey(True)):
            spelling = Spelling(
                lambda: (as_text(frame[column]) for frame in survey(False)), options.format, options.zone
            )
            return spelling.dtype, lambda frame, days: spelling.read(as_text(frame[column]), days)
        unit = unit_after_midnight(sample(frame[column] for frame in survey(False)), options.unit, may_pass_midnight)

    def on_days(frame: pl.DataFrame, days: pl.Series) -> pl.Series:
        values = frame[column]
        nanos = count_nanos(values, unit) if unit else values.cast(pl.Duration("ns")).to_physical()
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


def _spells_dates(column: str, dtype: pl.DataType, options: TimeOptions, survey: Survey) -> bool:
    """Whether the values have dates of their own, which then count instead of the date in the path."""
    if dtype in (pl.Time, pl.Duration) or options.format:
        return False
    if first := _first_number(column, dtype, options, survey(False)):
        return is_epoch_count(first, options.unit)
    return Spelling(lambda: (as_text(frame[column]) for frame in survey(False)), None, None).has_dates


def _first_number(column: str, dtype: pl.DataType, options: TimeOptions, frames: Iterable[pl.DataFrame]) -> str | None:
    """The column's first value, if the column is to be read as numbers."""
    if not (dtype.is_numeric() or dtype in _TEXTS):
        raise ColumnFault(f"Values of type {dtype} are not times. Name the time column with ts_column=.")
    if options.format:
        return None
    for values in (frame[column] for frame in frames):
        for first in as_text(values.head(1)).drop_nulls().to_list() or as_text(values).drop_nulls().head(1):
            return first if re.match(NUMBER, first) or dtype.is_numeric() else None
    return "0" if dtype.is_numeric() or options.unit else None
