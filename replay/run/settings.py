"""A simulation's options, checked once."""

import numbers
from dataclasses import dataclass

import numpy as np

from replay.clock.tuning import RULES, StepBounds
from replay.errors import SettingError, short_repr, suggestion
from replay.sources.volume import LEAST_VOLUME, MOST_VOLUME
from replay.times.durations import MAX_NANOS, duration_nanos, format_duration
from replay.times.instants import Instant, instant_nanos, window_nanos


def positive_duration(value: object, what: str) -> int:
    nanos = duration_nanos(value, what)
    if nanos <= 0:
        raise SettingError(f"{what} must be longer than zero, not {short_repr(value)}.")
    return nanos


def whole_number(value: object, what: str, least: int) -> int:
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or not least <= int(value) <= MAX_NANOS:  # type: ignore[call-overload]
        raise SettingError(f"{what} must be a whole number from {least} up, not {short_repr(value)}.")
    return int(value)  # type: ignore[call-overload,no-any-return]


def positive_number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value <= 0 or not value < 10**18:
        raise SettingError(f"{what} must be a positive number below 10**18, not {short_repr(value)}.")
    return float(value)


def checked_volume(value: object) -> float:
    if not LEAST_VOLUME <= (volume := positive_number(value, "volume")) <= MOST_VOLUME:
        raise SettingError(f"volume must be from {LEAST_VOLUME:f} to {MOST_VOLUME:,.0f}, not {short_repr(value)}.")
    return volume


def key_names(value: object) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else [] if value is None else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise SettingError(f"new_keys must name columns, as in 'Sym' or ['Sym', 'OrderId'], not {short_repr(value)}.")
    return tuple(dict.fromkeys(names))


def step_bounds(shortest: int, longest: int) -> StepBounds:
    if shortest > longest:
        raise SettingError(
            f"The minimum step ({format_duration(shortest)}) is above the maximum ({format_duration(longest)})."
            " Lower the minimum, or raise the maximum first."
        )
    return StepBounds(shortest, longest)


@dataclass
class Settings:
    target_cycle_ns: int
    bounds: StepBounds
    tuning: str
    speed: float | None
    start: Instant | None
    end: Instant | None
    history: bool
    skip_gaps: bool
    keep_rows: int | None
    memory_budget: int | None
    volume: float
    new_keys: tuple[str, ...]

    def __post_init__(self) -> None:
        for what, flag in (("history", self.history), ("skip_gaps", self.skip_gaps)):
            if not isinstance(flag, numbers.Real | np.bool_) or flag not in (True, False):
                raise SettingError(f"{what} must be True or False, not {short_repr(flag)}.")
        if str(self.tuning) not in RULES:
            raise SettingError(
                f"tuning must be one of {', '.join(RULES)}, not {self.tuning!r}.{suggestion(str(self.tuning), RULES)}"
            )
        # The data's zone is not known yet, but the spelling can be checked.
        for what, instant in (("start", self.start), ("end", self.end)):
            if instant is not None:
                instant_nanos(instant, "UTC", what)

    def window(self, zone: str | None) -> tuple[int | None, int | None]:
        """`start` and `end`, read in the data's zone."""
        return window_nanos(self.start, self.end, zone)
