"""Time zones. Their rules come from polars alone.

Python's `zoneinfo` reads another copy of the zone database, which may be older or newer. Columns follow polars'
copy, so literals, `start=`, buckets, messages and charts must too, or they could be an hour apart.
"""

from bisect import bisect_right
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import cache
from typing import Literal, cast, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.errors import SettingError
from replay.times.durations import NANOS_PER_DAY, NANOS_PER_SECOND, SECONDS_PER_DAY
from replay.times.faults import refuse, require_choice

Ambiguous = Literal["raise", "earliest", "latest"]
Nonexistent = Literal["raise", "shift", "null"]

EPOCH = datetime(1970, 1, 1)
LAST_RULED_YEAR = 2099
"""After this year polars stops the clock changes, and keeps each zone at its last offset."""

_DAY = timedelta(days=1)
_DAYS_SEARCHED = (-46_000, 50_000)  # From 1844 to 2106: all the clock changes that polars knows.

# Deephaven's short names, so that its formulas port unchanged.
ZONE_ALIASES = {
    "ET": "America/New_York",
    "NY": "America/New_York",
    "CT": "America/Chicago",
    "MT": "America/Denver",
    "PT": "America/Los_Angeles",
    "LON": "Europe/London",
    "JP": "Asia/Tokyo",
    "Z": "UTC",
    "z": "UTC",
}

_WINTER_TIMES = {"EST": ("Etc/GMT+5", "America/New_York"), "MST": ("Etc/GMT+7", "America/Denver")}
"""IANA zones with one offset, which people take for a place that has daylight saving: a clearer name, and the place."""


def known_zone(name: str) -> str | None:
    """The name that polars gives this zone, or None if it has no such zone."""
    try:
        return cast(pl.Datetime, pl.Series(dtype=pl.Datetime("ms")).dt.replace_time_zone(name).dtype).time_zone
    except TypeError, ValueError, pl.exceptions.PolarsError:
        return None


@cache
def offset_changes(zone: str) -> tuple[list[int], list[int]]:
    """The instants at which a zone's clocks change, and its offsets from UTC, in nanoseconds.

    There is one more offset than there are changes: offset `n` holds up to change `n`.
    """

    def offsets(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        wall = pl.Series(seconds * 1000).cast(pl.Datetime("ms", zone)).dt.replace_time_zone(None)
        return np.asarray(wall.to_physical().to_numpy() // 1000 - seconds, dtype=np.int64)

    if zone == "UTC":
        return [], [0]
    # polars does not list the changes, so find the days on which the offset differs, and bisect those.
    days = np.arange(*_DAYS_SEARCHED, dtype=np.int64) * SECONDS_PER_DAY
    daily = offsets(days)
    changed = np.flatnonzero(np.diff(daily))
    before, after = days[changed], days[changed + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_unchanged = offsets(middle) == daily[changed]
        before, after = np.where(is_unchanged, middle, before), np.where(is_unchanged, after, middle)
    return (after * NANOS_PER_SECOND).tolist(), (np.append(daily[changed], daily[-1]) * NANOS_PER_SECOND).tolist()


def require_ruled(times: pl.Series) -> None:
    """Refuse times whose wall clock polars may have wrong, because their zone has daylight saving for ever."""
    zone = cast(pl.Datetime, times.dtype).time_zone or "UTC"
    if zone == "UTC" or (latest := times.arg_max()) is None:
        return
    if times[latest : latest + 1].dt.year()[0] > LAST_RULED_YEAR and keeps_changing(zone):
        refuse(
            times.dt.year() > LAST_RULED_YEAR,
            times,
            f"lies after {LAST_RULED_YEAR}, where polars knows no daylight saving for {zone}. "
            "Correct the row, or pass a zone with one offset, such as tz='UTC'.",
        )


def keeps_changing(zone: str) -> bool:
    """Whether the zone's clocks still change in the last year that polars has rules for."""
    return max(offset_changes(zone)[0], default=0) > _nanos_since_1970(datetime(LAST_RULED_YEAR, 1, 1))


class ZoneRules(tzinfo):
    """A zone for Python's datetimes, like `ZoneInfo`, but with the rules of polars."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._changes, self._offsets = offset_changes(name)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ZoneRules, (self.name,)

    def __str__(self) -> str:
        return self.name

    def tzname(self, wall: datetime | None) -> str:
        return self.name

    def dst(self, wall: datetime | None) -> None:
        return None

    def utcoffset(self, wall: datetime | None) -> timedelta | None:
        """For a time that the clocks skip or repeat, `fold` 0 gives the offset before the change and 1 that after."""
        if wall is None:
            return None
        wall_ns, reached_at = _nanos_since_1970(wall), min if wall.fold else max
        changes, offsets = self._changes, self._offsets
        passed = bisect_right(
            range(len(changes)), wall_ns, key=lambda change: changes[change] + reached_at(offsets[change : change + 2])
        )
        return timedelta(microseconds=offsets[passed] // 1000)

    def fromutc(self, utc: datetime) -> datetime:
        offset = timedelta(microseconds=self._offsets[bisect_right(self._changes, _nanos_since_1970(utc))] // 1000)
        wall = utc + offset
        return wall if self.utcoffset(wall) == offset else wall.replace(fold=1)


def _nanos_since_1970(moment: datetime) -> int:
    return (moment.replace(tzinfo=None) - EPOCH) // timedelta(microseconds=1) * 1000


@dataclass(frozen=True)
class Zone:
    """A time zone, with what to do about the local times that daylight saving repeats or skips."""

    name: str
    ambiguous: Ambiguous = "raise"
    nonexistent: Nonexistent = "raise"

    def __post_init__(self) -> None:
        if known_zone(self.name) != self.name:
            raise SettingError(
                f"tz={self.name!r} is not a time zone. Use an IANA name such as 'America/New_York' or 'UTC'."
            )
        require_choice("ambiguous", self.ambiguous, get_args(Ambiguous))
        require_choice("nonexistent", self.nonexistent, get_args(Nonexistent))

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.name not in _WINTER_TIMES:
            return ()
        fixed, place = _WINTER_TIMES[self.name]
        return (
            f"The zone {self.name!r} has no daylight saving, so in summer it is an hour behind {place!r}. Give that"
            f" zone for local times, or {fixed!r} if the offset is fixed.",
        )

    def apply(self, wall: pl.Series) -> pl.Series:
        """Show zoned times in this zone, and read naive ones as its wall clock."""
        if isinstance(wall.dtype, pl.Datetime) and (wall.dtype.time_zone or self.name == "UTC"):
            return wall.dt.convert_time_zone(self.name)
        times = self._place(wall, "null" if self.ambiguous == "raise" else self.ambiguous)
        if times.null_count() == wall.null_count():
            return times
        skipped = self._place(wall, "earliest").is_null() & wall.is_not_null()
        refuse(
            times.is_null() & wall.is_not_null() & ~skipped,
            wall,
            f"happens twice in {self.name}, as the clocks go back. Pass ambiguous='earliest' or "
            "ambiguous='latest' to choose, or record UTC offsets.",
        )
        if self.nonexistent == "raise":
            refuse(
                skipped,
                wall,
                f"never happens in {self.name}, as the clocks go forward. Check tz=, or pass "
                "nonexistent='shift' to read it by the earlier offset, or nonexistent='null' with "
                "on_null='drop' to leave it out.",
            )
        if self.nonexistent == "shift":
            day = pl.Series([_DAY]).cast(pl.Duration(cast(pl.Datetime, wall.dtype).time_unit))
            return times.zip_with(~skipped, self._place(wall - day, "earliest") + day)
        return times

    def steady_offset_ns(self, first_wall_ns: int, last_wall_ns: int) -> int | None:
        """The UTC offset between two wall times, or None if it changes within a day of them."""
        changes, offsets = offset_changes(self.name)
        first, last = (
            bisect_right(changes, nanos) for nanos in (first_wall_ns - NANOS_PER_DAY, last_wall_ns + NANOS_PER_DAY)
        )
        return offsets[first] if first == last else None

    def _place(self, wall: pl.Series, ambiguous: Literal["earliest", "latest", "null"]) -> pl.Series:
        return wall.dt.replace_time_zone(self.name, ambiguous=ambiguous, non_existent="null")
