"""What a trial leaves behind once its simulation is gone. Data times count from the clock's origin."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Load
from replay.measure.lag import RowLags

if TYPE_CHECKING:
    import pandas as pd

Interval = tuple[float, float]


def merged(intervals: Sequence[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def paced_in(results: Sequence[Result]) -> list[Interval]:
    return merged([interval for result in results for interval in result.paced])


def is_inside(start: float, end: float, intervals: Sequence[Interval]) -> bool:
    return any(first <= start and end <= last for first, last in merged(intervals))


@dataclass(frozen=True)
class Samples:
    """A row for each of some cycles that had work: all the slow and the bridging ones, and a share of the rest."""

    start: Array
    end: Array
    is_paced: Array
    nanos: Array
    between: Array
    history_volume: Array
    """The mean volume of the rows so far, which is below the trial's if some were left out."""
    rows: Array
    """For each table."""
    step_nanos: Array
    step_rows: Array
    step_calls_before: Array
    step_rows_before: Array

    @classmethod
    def of(cls, records: Sequence[float], tables: int, steps: int) -> Samples:
        """From each cycle's values in the order of the fields, one cycle after another."""
        values = np.array(records, np.float64).reshape(-1, 6 + tables + 4 * steps)
        start, end, is_paced, nanos, between, history_volume = values[:, :6].T
        by_step = np.hsplit(values[:, 6 + tables :], 4)
        return cls(start, end, is_paced > 0, nanos, between, history_volume, values[:, 6 : 6 + tables], *by_step)

    @classmethod
    def joined(cls, parts: Sequence[Samples]) -> Samples:
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def with_rows(self) -> Samples:
        has_rows = self.rows.any(axis=1)
        return Samples(*(getattr(self, each.name)[has_rows] for each in fields(self)))


@dataclass(eq=False)
class Result:
    load: Load
    samples: Samples
    clocks: Array
    lags: Array
    """For each paced cycle that had rows."""
    paced: list[Interval]
    examined: list[Interval]
    """Paced, or bridged in short steps."""
    reached: float
    """Where the clock stood at the end."""
    cut_short_by: str | None
    """What ended it before it had failed or done its plan: "time", "memory" or "Ctrl-C"."""
    failure: float | None
    """The data time at which lag passed the limit."""
    is_projected: bool
    """Whether lag includes costs that were worked out for the part of the recording that it left out."""
    slowest_step: int | None
    """Where lag was worst."""
    wall_ns: int
    effort_ns: float
    peak_memory_bytes: int
    row_lags: RowLags
    profile: "pd.DataFrame"

    @property
    def passed(self) -> bool | None:
        return False if self.failure is not None else None if self.cut_short_by else True

    @property
    def worst_lag(self) -> float:
        return float(self.lags.max(initial=0))
