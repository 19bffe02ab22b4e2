"""Placing wall-clock times in a time zone."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, cast, get_args
from zoneinfo import ZoneInfo

import polars as pl

from replay.errors import SettingError
from replay.times.faults import refuse

Ambiguous = Literal["raise", "earliest", "latest"]
Nonexistent = Literal["raise", "shift", "null"]

_DAY = timedelta(days=1)
# No zone has changed its offset and changed it back within this time.
_SHORTEST_SEASON = timedelta(days=7)
# After this year polars stops changing the clocks, and Python does not.
_LAST_YEAR_OF_RULES = 2099


@dataclass(frozen=True)
class Zone:
    """A time zone, with what to do about the local times that daylight saving repeats or skips."""

    name: str
    ambiguous: Ambiguous = "raise"
    nonexistent: Nonexistent = "raise"

    def __post_init__(self) -> None:
        try:
            ZoneInfo(self.name)
            # polars has a list of its own, without such files of the system's as "localtime".
            pl.Series(dtype=pl.Datetime("ns")).dt.replace_time_zone(self.name)
        except (KeyError, ValueError, OSError, pl.exceptions.ComputeError):
            raise SettingError(
                f"tz={self.name!r} is not a time zone. Use an IANA name such as 'America/New_York' or 'UTC'."
            ) from None
        require_choice("ambiguous", self.ambiguous, get_args(Ambiguous))
        require_choice("nonexistent", self.nonexistent, get_args(Nonexistent))

    def apply(self, times: pl.Series) -> pl.Series:
        """Show zoned times in this zone, and read naive ones as its wall clock."""
        if isinstance(times.dtype, pl.Datetime) and (times.dtype.time_zone or self.name == "UTC"):
            return times.dt.convert_time_zone(self.name)
        return self._localise(times)

    def _localise(self, wall: pl.Series) -> pl.Series:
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
        """The UTC offset between two wall times, or None if it may change in or near that stretch."""
        first, last = (
            datetime(1970, 1, 1) + timedelta(microseconds=nanos // 1000) for nanos in (first_wall_ns, last_wall_ns)
        )
        if last.year >= _LAST_YEAR_OF_RULES:
            return None
        offsets = {ZoneInfo(self.name).utcoffset(moment) for moment in (first - _DAY, last + _DAY)}
        offset = offsets.pop()
        if offset is None or offsets or (last - first > _SHORTEST_SEASON and self.name != "UTC"):
            return None
        return offset // timedelta(microseconds=1) * 1000

    def _place(self, wall: pl.Series, ambiguous: Literal["earliest", "latest", "null"]) -> pl.Series:
        return wall.dt.replace_time_zone(self.name, ambiguous=ambiguous, non_existent="null")


def require_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise SettingError(f"{option}={value!r} is not one of {', '.join(map(repr, choices))}.")
