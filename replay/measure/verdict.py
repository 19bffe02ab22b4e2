"""The answer to "will it keep up?", and its wording."""

import html
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from replay.times.durations import format_duration

if TYPE_CHECKING:
    import pandas as pd


def format_speed(speed: float) -> str:
    """Three digits, since an estimate has no more."""
    return f"{_three_digits(speed)}×"


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True, repr=False)
class Capacity:
    """What a run says about a live feed. A figure that it cannot support is None, and `reason` says why."""

    max_lag_nanos: int
    max_speed: float | None = None
    """The highest `speed` whose lag stays within the limit; infinity if all the data at once would."""
    keeps_up: bool | None = None
    """Whether the lag stays within the limit at real time."""
    rows_per_second: float | None = None
    """The highest even rate that it sustains within the limit."""
    busiest_start: "pd.Timestamp | None" = None
    busiest_end: "pd.Timestamp | None" = None
    reason: str | None = None
    """Why there is no `max_speed`, and what to do about it."""
    safe_speed: float | None = None
    """In place of `max_speed`: a speed that holds at twice the cost, with batches no larger than measured."""
    notes: tuple[str, ...] = ()

    def sustains(self, speed: float) -> bool | None:
        """Whether the lag stays within the limit at this speed, or None if the run cannot tell."""
        if self.max_speed is not None:
            return speed <= self.max_speed
        if self.safe_speed is not None and speed <= self.safe_speed:
            return True
        return False if self.keeps_up is False else None

    def lines(self) -> list[str]:
        """The verdict, then a sentence for each thing behind it."""
        lines = [self._headline(), *filter(None, [self.reason])]
        if self.rows_per_second is not None:
            lines.append(f"It sustains about {_three_digits(self.rows_per_second)} rows a second.")
        if self.busiest_start is not None and self.busiest_end is not None:
            role = "" if self.max_speed == math.inf else ", which sets the limit,"
            lines.append(f"The busiest stretch{role} is {_stretch(self.busiest_start, self.busiest_end)}.")
        return [*lines, *self.notes]

    def _headline(self) -> str:
        within = f"lag stays within {format_duration(self.max_lag_nanos)}"
        if self.max_speed == math.inf:
            return f"Keeps up: {within} at any speed, even if all this data came at once."
        if self.max_speed is not None:
            limit = f"up to about {format_speed(self.max_speed)} real time"
            return f"Keeps up: {within} {limit}." if self.keeps_up else f"Falls behind: {within} only {limit}."
        if self.keeps_up and self.safe_speed is not None:
            return f"Keeps up: {within} at {format_speed(self.safe_speed)} real time. The limit is not known."
        return "No estimate." if self.keeps_up is None else f"Falls behind: {within} at no speed."

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        headline, *rest = map(html.escape, self.lines())
        return f"<p><strong>{headline}</strong>{''.join(f'<br>{line}' for line in rest)}</p>"


def _stretch(start: "pd.Timestamp", end: "pd.Timestamp") -> str:
    def time_of_day(time: "pd.Timestamp") -> str:
        is_brief = (end - start).total_seconds() < 10
        return f"{time:%H:%M:%S.%f}"[:-3] if is_brief else f"{time:%H:%M:%S}"

    end_day = "" if end.date() == start.date() else f"{end:%Y-%m-%d} "
    return f"{start:%Y-%m-%d} {time_of_day(start)} to {end_day}{time_of_day(end)} {end:%Z}".rstrip()
