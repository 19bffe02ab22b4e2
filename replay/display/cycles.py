"""A statistics frame as the arrays that charts draw."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from replay.display.canvas import thinned
from replay.display.time_axis import TimeAxis, day_numbers
from replay.engine.jit import Array
from replay.measure.loading import as_polars
from replay.times.durations import NANOS_PER_DAY, NANOS_PER_SECOND
from replay.times.zones import ZoneRules

if TYPE_CHECKING:
    import pandas as pd

type Statistics = pd.DataFrame | pl.DataFrame | str | os.PathLike[str] | Cycles


def quotient(above: Array, below: Array) -> Array:
    """`above / below`, with NaN, which draws as a gap, where `below` is not positive."""
    result: Array = above / np.where(below > 0, below, np.nan)
    return result


class Cycles:
    """Durations are in seconds. Each array is worked out once, however many charts use it."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    @classmethod
    def of(cls, statistics: Statistics) -> Cycles:
        return statistics if isinstance(statistics, Cycles) else cls(as_polars(statistics))

    def __len__(self) -> int:
        return self.frame.height

    @property
    def is_from_first_row(self) -> bool:
        """False for a later slice of the statistics, and for a run with history."""
        return bool(self.frame["TotalRowsReleased"][0] == self.frame["CycleRows"][0])

    def numbers(self, column: str) -> Array:
        return self.frame[column].cast(pl.Float64).to_numpy()

    def seconds(self, column: str) -> Array:
        return self.numbers(column) / NANOS_PER_SECOND

    def _seconds_between(self, column: str, first: float) -> Array:
        nanos = self.frame[column].dt.epoch("ns").to_numpy()
        return np.concatenate([[first], np.diff(nanos).view(np.uint64) / NANOS_PER_SECOND])

    @cached_property
    def steps(self) -> Array:
        """The data time that each cycle covered."""
        first = self.numbers("CycleRatio")[0].item() * self.seconds("CycleNanos")[0].item()
        return self._seconds_between("DataTimestamp", first if np.isfinite(first) else 0)

    @cached_property
    def elapsed(self) -> Array:
        """Wall time at the end of each cycle. `Timestamp` includes pauses, but the ratio leaves them out."""
        unpaused = quotient(np.cumsum(self.steps), self.numbers("DataTimeRealTimeRatio"))
        spent = self._seconds_between("Timestamp", np.nan)
        if self.is_from_first_row:
            spent = np.fmin(spent, np.diff(unpaused, prepend=0))
        return np.cumsum(np.fmax(spent, self.seconds("CycleNanos")))

    @cached_property
    def _edges(self) -> Array:
        """The clock before the first cycle and after each, in matplotlib's days."""
        ends = day_numbers(self.frame["DataTimestamp"])
        return np.concatenate([[ends[0] - self.steps[0] * NANOS_PER_SECOND / NANOS_PER_DAY], ends])

    @cached_property
    def _axis(self) -> TimeAxis:
        zone = cast(pl.Datetime, self.frame.schema["DataTimestamp"]).time_zone
        return TimeAxis(self._edges, self.numbers("CycleRows"), ZoneRules(zone) if zone else None)

    def draw(self, ax: Axes, values: Array, label: str | None, *, start: float | None = None) -> None:
        """Draw each value across its cycle's data time or, given a `start`, as a level reached by its end."""
        self._axis.apply(ax)
        values = np.concatenate([[values[0] if start is None else start], values])
        x, y = thinned(self._edges, values, self._axis.place(self._edges))
        style = "steps-pre" if start is None else "default"
        ax.plot(x, y, drawstyle=style, linewidth=1.3, label=label, marker="o" if x[0] == x[-1] else "")
