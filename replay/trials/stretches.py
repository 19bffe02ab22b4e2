"""Chooses the parts of a recording that a trial paces, from a whole run on paper."""

from dataclasses import dataclass

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Load
from replay.measure.paced_model import PacedModel
from replay.trials.budget import overhead_ns

_CYCLES_BEFORE, _CYCLES_AFTER = 3, 2
_LONGEST = 3
"""In multiples of `max_lag`: the work that one stretch may take, however small its share of the time."""


@dataclass(frozen=True, order=True)
class Stretch:
    start: float
    end: float
    warm_from: float
    """The rows from here to the start are released in full, so that the first judged cycle is not the query's first."""
    effort_ns: float
    lacks_backlog: bool = False
    """Whether it begins in a backlog that has been building for longer than the trial can afford to replay."""

    @property
    def is_whole(self) -> bool:
        return (self.start, self.end) == (0, np.inf)


class Stretches:
    def __init__(self, model: PacedModel, load: Load, max_lag_ns: int, lead_in_ns: float, bulk_row_ns: float) -> None:
        self.run = run = model.run(load)
        self._lead_in_ns, self._bulk_before = lead_in_ns, np.concatenate([[0], run.rows.cumsum() * bulk_row_ns])
        self._max_lag_ns, self._period_ns, self._speed = max_lag_ns, model.period_ns, load.speed
        self._blur_ns = model.arrivals.blur_ns
        each = np.minimum(run.work, max_lag_ns) + model.costs.between + overhead_ns(1, run.rows, load.volume)
        self._idle_wait = idle_wait = model.costs.queue.idle_wait
        if idle_wait:  # no time is skipped until a cycle is confirmed
            each = np.maximum(each, np.minimum(np.diff(run.clock, prepend=0) / load.speed, idle_wait))
        self._effort_before: Array = np.concatenate([[0], each.cumsum()])

    def whole(self, after: float = 0) -> Stretch:
        return Stretch(after, np.inf, after, self._effort_before[-1] - self._effort_before[self._cycle_at(after)])

    def between(self, start: float, end: float) -> Stretch:
        return self._of_cycles(self._cycle_at(start) - _CYCLES_BEFORE, self._cycle_at(end) + _CYCLES_AFTER)

    def around(self, time: float, effort_ns: float = 0) -> Stretch:
        """With the backlog that leads up to it, widened to so much effort."""
        return self._around(min(self._cycle_at(time), len(self.run.clock) - 1), effort_ns)

    def last(self, cycles: float) -> Stretch:
        return self._of_cycles(len(self.run.clock) - round(cycles) - _CYCLES_BEFORE, len(self.run.clock))

    def busiest(self) -> Stretch:
        return self._around(int(self.run.rows.argmax()), 0)

    def worst(self, allowance_ns: float, most: int, *, after: float = 0, widened: bool = False) -> list[Stretch]:
        """The worst first: always one, and more while they fit.

        If the model fails, they are its first failure and its longest lag, since a trial may just pass the first.
        """
        strain = np.minimum(self.run.strain(self._period_ns), self._max_lag_ns)
        strain[1:] *= (strain[1:] >= strain[:-1]) | (self.run.is_late[1:] == 0)  # a backlog's decline is no new peak
        strain[: self._cycle_at(after + 1)] = 0
        fails = bool(strain.max(initial=0) == self._max_lag_ns) and not widened
        chosen = [self._around(int(self.run.lag.argmax()), 0)] * fails
        most += fails
        while len(chosen) < most and strain.any():
            peak = int(strain.argmax())
            stretch = self._around(peak, allowance_ns / most if widened else 0)
            if len(chosen) > fails and sum(each.effort_ns for each in [*chosen, stretch]) > allowance_ns:
                break
            chosen.append(stretch)
            strain[min(self._cycle_at(stretch.start), peak) : max(self._cycle_at(stretch.end), peak) + 1] = 0
        return chosen

    def _cycle_at(self, time: float) -> int:
        return int(self.run.clock.searchsorted(time))

    def _around(self, peak: int, effort_ns: float) -> Stretch:
        efforts, backlog = self._effort_before, self.run.backlog_start(peak)
        lead_in = self._cycle_at(self.run.clock[backlog] - self._max_lag_ns * self._speed / 2)
        first = min(backlog - _CYCLES_BEFORE, lead_in, int(efforts.searchsorted(efforts[peak] - effort_ns / 2)))
        last = max(peak + _CYCLES_AFTER, int(efforts.searchsorted(efforts[peak] + effort_ns / 2)))
        earliest = int(efforts.searchsorted(efforts[peak] - max(effort_ns, _LONGEST * self._max_lag_ns)))
        return self._of_cycles(max(first, earliest), last, lacks_backlog=earliest > backlog)

    def _of_cycles(self, first: int, last: int, *, lacks_backlog: bool = False) -> Stretch:
        run = self.run
        first, last = min(max(first, 0), len(run.clock) - 1), min(last, len(run.clock) - 1)
        start, warm_from = (max(run.oldest[each] - 1, 0) if each > 0 else 0 for each in (first, first - 1))
        end = np.inf if last == len(run.clock) - 1 else run.clock[last] + self._blur_ns
        effort_ns = self._effort_before[last + 1] - self._effort_before[first] + self._idle_wait
        effort_ns += self._bulk_before[first] - self._bulk_before[min(self._cycle_at(start - self._lead_in_ns), first)]
        return Stretch(start, end, warm_from - self._lead_in_ns, effort_ns, lacks_backlog)
