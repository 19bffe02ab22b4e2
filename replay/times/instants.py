"""Points in time: from what users write to nanoseconds since 1970, and back to text."""

import re
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache

import numpy as np

from replay.errors import SettingError
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND
from replay.times.faults import using
from replay.times.zones import EPOCH, LAST_RULED_YEAR, ZONE_ALIASES, ZoneRules, keeps_changing, known_zone

type Instant = str | date | datetime | np.datetime64

NANOS_PER_UNIT = {"ns": 1, "us": 1000, "ms": 1000000}

_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3])(?::?([0-5][0-9]))?(?::([0-5][0-9]))?")
_ISO = re.compile(
    r"(-[0-9]{3,30}|[0-9]{4,30})-([0-9]{2})-([0-9]{2})"
    r"(?:[Tt ]([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:\.(?P<fraction>[0-9]{1,9})0*)?)?"
    r"(?: ?(?P<offset>[Zz]|[+-][0-9:]{2,8}))?)?"
    r"(?: +(?P<name>[A-Za-z][A-Za-z0-9_+/-]{0,60}))?"
)
_HOW_TO_WRITE = "Write it like '2024-03-01 09:30:00' or '2024-03-01T14:30:00Z', or pass a datetime."


def instant_nanos(value: object, zone: str | None, what: str = "time") -> int:
    """Nanoseconds since 1970 for `value`, to compare with data in `zone`. `what` names it in errors.

    A value with no zone of its own is read in `zone`. Data with no zone takes only such values.

    >>> instant_nanos("1970-01-01 01:00:01", "Europe/Paris")
    1000000000
    """
    nanos = unbounded_instant_nanos(value, zone, what)
    with using(value, what):
        if abs(nanos) > MAX_NANOS:
            raise ValueError("64-bit nanoseconds reach only from 1678 to 2261. Use a time within those years.")
    return nanos


def window_nanos(start: object, end: object, zone: str | None) -> tuple[int | None, int | None]:
    """The bounds of a replay, either of which may be None."""
    first = None if start is None else instant_nanos(start, zone, "start")
    last = None if end is None else instant_nanos(end, zone, "end")
    if first is not None and last is not None and first > last:
        raise SettingError(f"start ({start}) is after end ({end}). Swap them.")
    return first, last


def unbounded_instant_nanos(value: object, zone: str | None, what: str = "time") -> int:
    """As `instant_nanos`, for any year from 1 to 9999. The result may not fit in 64 bits."""
    with using(value, what):
        match = _ISO.fullmatch(_as_text(value))
        if match is None or (match["offset"] and match["name"]):
            raise ValueError(f"it is not an ISO date or time. {_HOW_TO_WRITE}")
        year, month, day, hour, minute, second = (int(field or 0) for field in match.groups()[:6])
        if not 1 <= year <= 9999:
            raise ValueError("its year is not between 1 and 9999.")
        wall, own_zone = datetime(year, month, day, hour, minute, second), match["offset"] or match["name"]
        rules = _find_zone(own_zone or zone or "UTC")
        if own_zone and zone is None:
            raise ValueError("it has a time zone and the data has none. Leave it out, or give the data one with tz=.")
        seconds = (wall - EPOCH - _utc_offset(wall, rules)) // timedelta(seconds=1)
    return seconds * NANOS_PER_SECOND + int((match["fraction"] or "").ljust(9, "0"))


def format_instant(nanos: int, zone: str | None) -> str:
    """The local time in `zone`, with as many groups of three decimals as it needs.

    >>> format_instant(1_500_000_000, "Europe/Paris")
    '1970-01-01 01:00:01.500+01:00'
    """
    seconds, fraction_ns = divmod(int(nanos), NANOS_PER_SECOND)
    moment = EPOCH + timedelta(seconds=seconds)
    if zone is not None:
        moment = moment.replace(tzinfo=UTC).astimezone(_find_zone(zone))
    text = moment.isoformat(" ")
    fraction = re.sub(r"(000)+$", "", f"{fraction_ns:09}")
    return text[:19] + (f".{fraction}" if fraction else "") + text[19:]


def _as_text(value: object) -> str:
    """Text keeps every digit and any year, whereas NumPy wraps silently when it changes a far time's unit."""
    if not isinstance(value, str | date | np.datetime64):
        raise ValueError(f"it is not a date or a time. {_HOW_TO_WRITE}")
    if value != value:
        raise ValueError(f"it is a missing value. {_HOW_TO_WRITE}")
    if isinstance(value, np.datetime64):
        return str(value) + {"Y": "-01-01", "M": "-01", "h": ":00"}.get(np.datetime_data(value.dtype)[0], "")
    return value.isoformat() if isinstance(value, date) else value.strip()


@lru_cache(maxsize=64)
def _find_zone(name: str) -> tzinfo:
    name = ZONE_ALIASES.get(name, name)
    if name == "UTC":
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0), seconds=int(match[4] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if known_zone(name) != name:
        raise ValueError(f"{name!r} is not a time zone. Use a name like 'America/New_York' or an offset like '-05:00'.")
    return ZoneRules(name)


def _utc_offset(wall: datetime, zone: tzinfo) -> timedelta:
    before, after = (zone.utcoffset(wall.replace(fold=fold)) or timedelta(0) for fold in (0, 1))
    if before < after:
        raise ValueError(f"the clocks in {zone} skipped that time. Use a time before or after the change.")
    if before > after:
        first, second = (wall.replace(tzinfo=timezone(offset)).isoformat(" ") for offset in (before, after))
        raise ValueError(f"that time came twice in {zone}. Write '{first}' or '{second}'.")
    if wall.year > LAST_RULED_YEAR and isinstance(zone, ZoneRules) and keeps_changing(zone.name):
        # A year with the same calendar tells the true offset. Where polars agrees, as on 9999-12-31, all is well.
        twin = next(year for year in range(LAST_RULED_YEAR, 0, -1) if monthrange(year, 2) == monthrange(wall.year, 2))
        if (offset := zone.utcoffset(wall.replace(year=twin)) or timedelta(0)) != before:
            exact = wall.replace(tzinfo=timezone(offset))
            raise ValueError(f"polars knows no daylight saving in {zone} after {LAST_RULED_YEAR}. Write '{exact}'.")
    return before
