"""Points in time: from what users write to nanoseconds since 1970, and back to text."""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from replay.errors import SettingError, short_repr
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND
from replay.times.zones import ZONE_ALIASES, ZoneRules, known_zone

Instant: TypeAlias = str | date | datetime | np.datetime64

NANOS_PER_UNIT = {"ns": 1, "us": 1000, "ms": 1000000}

_COUNTS_PER_NANO = {"ns": 1, "ps": 10**3, "fs": 10**6, "as": 10**9}
_EPOCH = datetime(1970, 1, 1)
_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3])(?::?([0-5][0-9]))?")
_ISO = re.compile(
    r"([0-9]{4})-([0-9]{2})-([0-9]{2})"
    r"(?:[Tt ]([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:\.(?P<fraction>[0-9]{1,9}))?)?"
    r"(?: ?(?P<offset>[Zz]|[+-][0-9:]{2,5}))?)?"
    r"(?: +(?P<name>[A-Za-z][A-Za-z0-9_+/-]{0,60}))?"
)
_HOW_TO_WRITE = "Write it like '2024-03-01 09:30:00' or '2024-03-01T14:30:00Z', or pass a datetime."
_FAR_YEAR = "its year is not between 1 and 9999."


class _UnusableError(Exception):
    """Why a value is not a time. The caller adds which value it was."""


def instant_nanos(value: object, zone: str | None, what: str = "time") -> int:
    """Nanoseconds since 1970 for `value`, to compare with data in `zone`. `what` names it in errors.

    A value with no zone of its own is read in `zone`. Data with no zone takes only such values.

    >>> instant_nanos("1970-01-01 01:00:01", "Europe/Paris")
    1000000000
    """
    nanos = unbounded_instant_nanos(value, zone, what)
    if abs(nanos) > MAX_NANOS:
        raise SettingError(
            f"Cannot use {value!r} as {what}: 64-bit nanoseconds reach only from 1678 to 2261. "
            "Use a time within those years."
        )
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
    try:
        wall, extra_ns, own_zone = _split(value)
        if own_zone is not None and zone is None:
            raise _UnusableError(
                "it has a time zone and the data has none. Leave the zone out, or give the data one with tz=."
            )
        offset = _utc_offset(wall, own_zone or _find_zone(zone or "UTC"))
    except _UnusableError as reason:
        raise SettingError(f"Cannot use {short_repr(value)} as {what}: {reason}") from None
    return (wall - _EPOCH - offset) // timedelta(microseconds=1) * 1000 + extra_ns


def format_instant(nanos: int, zone: str | None) -> str:
    """The local time in `zone`, with as many groups of three decimals as it needs.

    >>> format_instant(1_500_000_000, "Europe/Paris")
    '1970-01-01 01:00:01.500+01:00'
    """
    seconds, fraction_ns = divmod(int(nanos), NANOS_PER_SECOND)
    moment = _EPOCH + timedelta(seconds=seconds)
    if zone is not None:
        moment = moment.replace(tzinfo=UTC).astimezone(_find_zone(zone))
    text = moment.isoformat(" ")
    fraction = re.sub(r"(000)+$", "", f"{fraction_ns:09}")
    return text[:19] + (f".{fraction}" if fraction else "") + text[19:]


def _split(value: object) -> tuple[datetime, int, tzinfo | None]:
    """The wall time, the nanoseconds to add to it, and the value's own zone."""
    if isinstance(value, str):
        return _split_text(value.strip())
    if isinstance(value, datetime | np.datetime64) and value != value:
        raise _UnusableError(f"it is a missing value. {_HOW_TO_WRITE}")
    if isinstance(value, np.datetime64):
        return _split_numpy(value)
    if isinstance(value, datetime):
        if not 1 <= value.year <= 9999:  # pandas reaches further than its base class.
            raise _UnusableError(_FAR_YEAR)
        offset = value.utcoffset()
        wall = datetime.combine(value.date(), value.time())
        return wall, getattr(value, "nanosecond", 0), None if offset is None else timezone(offset)
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day), 0, None
    raise _UnusableError(f"it is not a date or a time. {_HOW_TO_WRITE}")


def _split_numpy(value: np.datetime64) -> tuple[datetime, int, tzinfo | None]:
    """In Python's integers, since NumPy wraps silently when it changes a far time's unit."""
    try:
        item = value.item()
    except OverflowError:  # NumPy 2.5 raises where earlier versions give the count
        raise _UnusableError(_FAR_YEAR) from None
    if not isinstance(item, int):
        return _split(item)
    unit, multiple = np.datetime_data(value.dtype)
    if unit not in _COUNTS_PER_NANO:
        raise _UnusableError(_FAR_YEAR)
    nanos, rest = divmod(item * multiple, _COUNTS_PER_NANO[unit])
    if rest:
        raise _UnusableError("it is not a whole number of nanoseconds. Round it.")
    try:
        return _EPOCH + timedelta(microseconds=nanos // 1000), nanos % 1000, None
    except OverflowError:
        raise _UnusableError(_FAR_YEAR) from None


def _split_text(text: str) -> tuple[datetime, int, tzinfo | None]:
    match = _ISO.fullmatch(text)
    if match is None or (match["offset"] and match["name"]):
        raise _UnusableError(f"it is not an ISO date or time. {_HOW_TO_WRITE}")
    year, month, day, hour, minute, second = (int(field or 0) for field in match.groups()[:6])
    try:
        wall = datetime(year, month, day, hour, minute, second)
    except ValueError as error:
        raise _UnusableError(f"{error}.") from None
    zone = match["offset"] or match["name"]
    return wall, int((match["fraction"] or "").ljust(9, "0")), _find_zone(zone) if zone else None


@lru_cache(maxsize=64)
def _find_zone(name: str) -> tzinfo:
    name = ZONE_ALIASES.get(name, name)
    if name == "UTC":
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if known_zone(name) != name:
        raise _UnusableError(
            f"{name!r} is not a time zone. Use a name like 'America/New_York' or an offset like '-05:00'."
        )
    return ZoneRules(name)


def _utc_offset(wall: datetime, zone: tzinfo) -> timedelta:
    before, after = (zone.utcoffset(wall.replace(fold=fold)) or timedelta(0) for fold in (0, 1))
    if before < after:
        raise _UnusableError(f"the clocks in {zone} skipped that time. Use a time before or after the change.")
    if before > after:
        first, second = (wall.replace(tzinfo=timezone(offset)).isoformat(" ") for offset in (before, after))
        raise _UnusableError(f"that time came twice in {zone}. Write '{first}' or '{second}'.")
    return before
