"""A verdict in plain sentences."""

import math
from pathlib import PurePath
from typing import TYPE_CHECKING

from replay.times.durations import format_duration

if TYPE_CHECKING:
    import pandas as pd

    from replay.measure.verdict import Capacity


def three_digits(value: float) -> str:
    """Rounded down, so that a limit is never overstated.

    >>> three_digits(2699), three_digits(0.9999), three_digits(62)
    ('2,690', '0.999', '62')
    """
    unit = 10.0 ** (math.floor(math.log10(value)) - 2) if value else 1
    value = math.floor(value / unit + 1e-9) * unit
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_factor(factor: float) -> str:
    return f"{three_digits(factor)}×"


def format_moment(time: "pd.Timestamp") -> str:
    return f"{time:%Y-%m-%d %H:%M:%S %Z}".rstrip()


def format_step(label: str, line: str | None) -> str:
    """Folders are left out, since a verdict is meant to be passed on."""
    return label if line is None else f"{label} at {PurePath(line).name}"


def sentences(verdict: "Capacity") -> list[str]:
    lines = [_headline(verdict), verdict.reason, _headroom(verdict), _lag(verdict), _speed(verdict)]
    return [*filter(None, lines), *verdict.notes]


def _volume(verdict: "Capacity") -> str:
    about = "at least " if verdict.headroom_is_lower_bound else "" if verdict.measured else "about "
    return f"{about}{format_factor(verdict.headroom)} the recorded volume"


def _headline(verdict: "Capacity") -> str:
    limit, basis = format_duration(verdict.max_lag_nanos), "" if verdict.measured else ", by forecast"
    if verdict.keeps_up is None:
        return f"Not known whether lag stays within {limit} at real time."
    if verdict.keeps_up:
        reach = "with" if verdict.headroom_is_lower_bound else "with up to"
        return f"Keeps up{basis}: lag stays within {limit} at real time, and {reach} {_volume(verdict)}."
    when = "" if verdict.fails_at is None else f", first at {format_moment(verdict.fails_at)}"
    return f"Falls behind{basis}: lag passes {limit} at real time{when}."


def _headroom(verdict: "Capacity") -> str | None:
    if verdict.keeps_up is None:
        return f"If its cost follows its rows, the headroom is {_volume(verdict)}." if verdict.headroom else None
    if verdict.keeps_up:
        return None
    if verdict.headroom:
        return f"It keeps up with {_volume(verdict)}."
    return "No lower volume has been seen to pass." if verdict.headroom_is_lower_bound else "No lower volume helps."


def _lag(verdict: "Capacity") -> str | None:
    parts = []
    if verdict.lag_nanos_max is not None and verdict.lag_nanos_p99 is not None and verdict.worst_lag_at is not None:
        parts.append(
            f"At real time, 99% of rows {'were' if verdict.measured else 'are'} done within"
            f" {format_duration(verdict.lag_nanos_p99)}, and the worst lag {'was' if verdict.measured else 'is'}"
            f" {format_duration(verdict.lag_nanos_max)}, at {format_moment(verdict.worst_lag_at)}."
        )
    if verdict.bottleneck is not None:
        where = " there" if verdict.measured else ""
        parts.append(f"The slowest step{where} is {format_step(verdict.bottleneck, verdict.bottleneck_line)}.")
    if verdict.peak_memory_bytes is not None:
        parts.append(f"The process held up to {verdict.peak_memory_bytes / 1e6:,.0f} MB.")
    return " ".join(parts) or None


def _speed(verdict: "Capacity") -> str | None:
    """A forecast's speed is left out: it is easily read as headroom, and can be forty times as large."""
    speed = verdict.max_speed or verdict.safe_speed
    if speed is None or verdict.safe_speed == 1 or not verdict.measured:
        return None
    if speed == math.inf:
        return "The whole recording, released at once, is done within the limit."
    reach = "up to " if verdict.max_speed else "no less than "
    caution = ", which is not headroom: speed smooths out bursts" if speed > 1 else ""
    return f"The recording replays within the limit at {reach}{format_factor(speed)} real time{caution}."
