"""A simulation's options, checked once."""

import numbers
from dataclasses import dataclass

import numpy as np

from replay.clock.tuning import RULES, StepBounds
from replay.errors import SettingError, short_repr, suggestion
from replay.sources.volume import LEAST_VOLUME, MOST_VOLUME
from replay.times.durations import MAX_NANOS, duration_nanos, format_duration
from replay.times.instants import Instant, window_nanos

_DEFAULT_MIN_STEP_NS, _DEFAULT_MAX_STEP_NS = 10**6, 3600 * 10**9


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


def step_bounds(min_step_ns: int | None, max_step_ns: int | None) -> StepBounds:
    """A bound that is None has its default, which gives way to the other."""
    shortest = min_step_ns or min(_DEFAULT_MIN_STEP_NS, max_step_ns or MAX_NANOS)
    longest = max_step_ns or max(_DEFAULT_MAX_STEP_NS, shortest)
    if shortest > longest:
        raise SettingError(
            f"The minimum step ({format_duration(shortest)}) is above the maximum ({format_duration(longest)})."
            " Lower the minimum, or raise the maximum first."
        )
    return StepBounds(shortest, longest)


def require_window(start: Instant | None, end: Instant | None) -> None:
    """Check what can be without the data's zone: the spelling, and an order that is wrong in every zone."""
    errors = []
    for zone in ("UTC", "Etc/GMT+12", "Etc/GMT-14"):
        try:
            window_nanos(start, end, zone)
            return
        except SettingError as error:
            errors.append(error)
    raise errors[0]


@dataclass
class Settings:
    target_cycle_ns: int
    min_step_ns: int | None
    max_step_ns: int | None
    """As the user set them. `bounds` has the steps in force."""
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
        self.bounds = step_bounds(self.min_step_ns, self.max_step_ns)
        for what, flag in (("history", self.history), ("skip_gaps", self.skip_gaps)):
            if not isinstance(flag, numbers.Real | np.bool_) or flag not in (True, False):
                raise SettingError(f"{what} must be True or False, not {short_repr(flag)}.")
        if str(self.tuning) not in RULES:
            raise SettingError(
                f"tuning must be one of {', '.join(RULES)}, not {short_repr(self.tuning)}."
                f"{suggestion(str(self.tuning), RULES)}"
            )
        require_window(self.start, self.end)

    def set_steps(self, min_step_ns: int | None, max_step_ns: int | None) -> None:
        checked = step_bounds(min_step_ns, max_step_ns)
        self.min_step_ns, self.max_step_ns = min_step_ns, max_step_ns
        self.bounds.shortest, self.bounds.longest = checked.shortest, checked.longest  # the tuning rule holds it too

    def window(self, zone: str | None) -> tuple[int | None, int | None]:
        """`start` and `end`, read in the data's zone."""
        return window_nanos(self.start, self.end, zone)
