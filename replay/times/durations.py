"""Durations: from what users write to exact nanoseconds, and back to short text."""

import math
import re
from datetime import timedelta
from fractions import Fraction

import numpy as np

from replay.times.faults import using

type Duration = str | timedelta | np.timedelta64

NANOS_PER_SECOND = 10**9
NANOS_PER_MINUTE = 60 * NANOS_PER_SECOND
NANOS_PER_HOUR = 60 * NANOS_PER_MINUTE
NANOS_PER_DAY = 24 * NANOS_PER_HOUR
SECONDS_PER_DAY = NANOS_PER_DAY // NANOS_PER_SECOND
MAX_NANOS = 2**63 - 1

_SPELLINGS: dict[int | Fraction, str] = {
    Fraction(1, 10**3): "ps",
    1: "ns nanosecond nanoseconds",
    10**3: "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s microsecond microseconds",
    10**6: "ms millisecond milliseconds",
    NANOS_PER_SECOND: "s sec secs second seconds",
    NANOS_PER_MINUTE: "m min mins minute minutes",
    NANOS_PER_HOUR: "h hr hrs hour hours",
    NANOS_PER_DAY: "d D day days",
    7 * NANOS_PER_DAY: "w W week weeks",
}
_NANOS_BY_UNIT = {unit: nanos for nanos, units in _SPELLINGS.items() for unit in units.split()}
_CALENDAR_UNITS = {"M", "mo", "month", "months", "q", "y", "Y", "yr", "year", "years"}

_LONGEST_TEXT = 200
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *([^\W\d_]+) *")
_PARTS = re.compile(f"(?:{_PART.pattern})+")
_ISO = re.compile(
    rf"P(?:(?P<Y>{_NUMBER})Y)?(?:(?P<M>{_NUMBER})M)?(?:(?P<w>{_NUMBER})W)?(?:(?P<d>{_NUMBER})D)?"
    rf"(?:T(?=.)(?:(?P<h>-?{_NUMBER})H)?(?:(?P<m>-?{_NUMBER})M)?(?:(?P<s>-?{_NUMBER})S)?)?",
    re.IGNORECASE,
)
_DEEPHAVEN_CLOCK = re.compile(r"PT(?P<h>[0-9]+):(?P<m>[0-5][0-9])(?::(?P<s>[0-5][0-9](?:\.[0-9]+)?))?")

_HOW_TO_WRITE = "Write it like '250ms', '1h30m' or 'PT1M', or pass a timedelta."


def duration_nanos(value: object, what: str = "duration") -> int:
    """The exact nanoseconds in `value`, which may be zero or negative. `what` names it in errors.

    >>> duration_nanos("1m30s")
    90000000000
    """
    with using(value, what):
        nanos = _text_nanos(_as_text(value))
        if nanos.denominator != 1:
            raise ValueError("it is not a whole number of nanoseconds. Round it.")
        if abs(nanos) > MAX_NANOS:
            raise ValueError("64-bit nanoseconds reach only 292 years. Use a shorter one.")
    return int(nanos)


def format_duration(nanos: float) -> str:
    """A short form for people: three digits below a minute, and the two largest units above.

    >>> format_duration(1_500_000), format_duration(7_500e9)
    ('1.5 ms', '2 h 5 min')
    """
    if not math.isfinite(nanos):
        return "unknown" if math.isnan(nanos) else "forever"
    if nanos < 0:
        return "-" + format_duration(-nanos)
    if nanos == 0:
        return "0 s"
    rounded = float(f"{nanos:.3g}")  # Before the unit is chosen, so that 999.9 ms becomes 1 s.
    for unit, limit in (("ns", 10**3), ("µs", 10**6), ("ms", 10**9), ("s", NANOS_PER_MINUTE)):
        if rounded < limit:
            return f"{rounded / int(_NANOS_BY_UNIT[unit]):.3g} {unit}"
    for large, small, limit in (("min", "s", 60), ("h", "min", 24), ("d", "h", 0)):
        whole, rest = divmod(round(nanos / _NANOS_BY_UNIT[small]), _NANOS_BY_UNIT[large] // _NANOS_BY_UNIT[small])
        if whole < limit:
            break
    return f"{whole} {large} {rest} {small}" if rest else f"{whole} {large}"


def _as_text(value: object) -> str:
    if isinstance(value, timedelta) and hasattr(value, "to_timedelta64"):  # pandas, which keeps nanoseconds
        value = value.to_timedelta64()
    if isinstance(value, np.timedelta64):
        unit, multiple = np.datetime_data(value.dtype)
        if np.isnat(value):
            raise ValueError(f"it is a missing value. {_HOW_TO_WRITE}")
        return f"{int(value.astype(np.int64)) * multiple}{unit}"
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if not isinstance(value, str):
        reason = "a bare number has no unit" if isinstance(value, int | float | np.number) else "it is not a duration"
        raise ValueError(f"{reason}. {_HOW_TO_WRITE}")
    return value.strip()


def _text_nanos(text: str) -> Fraction:
    unsigned = text[1:] if text.startswith(("-", "+")) else text
    parts = _split(unsigned) if len(text) <= _LONGEST_TEXT else []
    if not parts:
        raise ValueError(f"a duration is a number and a unit. {_HOW_TO_WRITE}")
    total = Fraction(0)
    for amount, unit in parts:
        if unit in _CALENDAR_UNITS:
            raise ValueError("months and years have no fixed length. Use days, or a small 'm' for minutes.")
        if unit not in _NANOS_BY_UNIT:
            raise ValueError(f"{unit!r} is not a unit. Use ns, us, ms, s, m, h, d or w.")
        total += Fraction(amount) * _NANOS_BY_UNIT[unit]
    return -total if text.startswith("-") else total


def _split(text: str) -> list[tuple[str, str]]:
    """The (amount, unit) pairs in `text`, or none if it fits no spelling."""
    if match := _ISO.fullmatch(text) or _DEEPHAVEN_CLOCK.fullmatch(text):
        return [(amount, unit) for unit, amount in match.groupdict().items() if amount]
    return _PART.findall(text) if _PARTS.fullmatch(text) else []
