"""Takes a trial from one stretch to the next in large batches, so that the query has its history."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from replay.engine.jit import Array
from replay.measure.arrivals import Arrivals
from replay.trials.result import Interval
from replay.trials.trial import Trial

_SIZES = (1.0, 0.25, 0.0625)
"""Batches take turns at these sizes. If all were alike, a refit in each would pass for the cost of its rows."""
_FIRST_ROWS = 32
_SHORT_STEPS = 64
"""An interval that hides a stall is crossed in so many steps, to place the stall."""
_LEAST_SHARE = 1e-4
_SLOW_ALARM = 0.01
"""As a share of the period."""


class Bridge:
    """If all the rows would take longer than `allowance_ns`, it releases the share of them that fits, or none.

    It may take `overdraft_ns` more if that saves leaving out any, since one row can be what stalls a query.
    The tables that the trial keeps are released whatever that takes.
    """

    def __init__(
        self,
        trial: Trial,
        arrivals: Arrivals,
        allowance_ns: float,
        *,
        period_ns: int,
        most_rows: float,
        large_batches: int = 60,
        overdraft_ns: float = 0,
        in_short_steps: Sequence[Interval] = (),
    ) -> None:
        self._trial, self._arrivals, self._period_ns, self._most_rows = trial, arrivals, period_ns, most_rows
        self._allowance_ns = self._left_ns = allowance_ns
        self._overdraft_ns = overdraft_ns
        self._in_short_steps = sorted(in_short_steps)
        self._rows_through: Array = arrivals.running_rows * trial.load.volume
        self._aim_rows = self._rows_through[-1] / large_batches
        kept_rows = arrivals.rows * np.array(trial.least_volumes)[arrivals.tables]
        self._kept_through: Array = np.concatenate([[0], kept_rows.cumsum()])
        self._most_kept_rows = min(max(self._kept_through[-1] / large_batches, _FIRST_ROWS), most_rows)
        self._batch_rows, self._share, self._left_out = float(_FIRST_ROWS), float(allowance_ns > 0), 0.0
        self._recent: deque[tuple[float, int]] = deque(maxlen=4 * len(_SIZES))
        self._cycles, self._stops_at_alarm = 0, True

    def to(self, time: float) -> None:
        trial = self._trial
        while not trial.is_over and trial.now < min(time, trial.end):
            start, effort, rows = trial.now, trial.effort_ns, trial.rows
            end = self._next_end(start, min(time, trial.end))
            alarm = trial.next_alarm
            is_at_alarm = self._stops_at_alarm and start < alarm <= end
            end = alarm - 1 if is_at_alarm else end
            offered = self._offered(end)
            self._left_out += (offered - self._offered(start)) * (1 - self._share)
            trial.history_volume = trial.load.volume * (1 - self._left_out / max(offered, 1e-9))
            trial.step_to(end, self._share)
            self._left_ns -= trial.effort_ns - effort
            self._recent.append((trial.effort_ns - effort, trial.rows - rows))
            self._cycles += 1
            self._adjust()
            self._stops_at_alarm = not is_at_alarm or self._is_slow_alarm(alarm)

    def _is_slow_alarm(self, time: int) -> bool:
        """Give it a cycle of its own. Many slow ones together would pass for a stall, or for the cost of rows."""
        effort = self._trial.effort_ns
        self._trial.step_to(time, self._share)
        return self._trial.effort_ns - effort > max(_SLOW_ALARM * self._period_ns, min(self._recent)[0])

    def _offered(self, time: float) -> float:
        return float(self._rows_through[self._arrivals.times.searchsorted(time, "right")])

    def _time_after(self, running_rows: Array, now: int, rows: float) -> float:
        """When so many more of these rows will have come; infinity if they never do."""
        times = self._arrivals.times
        entry = running_rows.searchsorted(running_rows[times.searchsorted(now, "right")] + rows) - 1
        return float(times[entry]) if entry < len(times) else np.inf

    def _next_end(self, now: int, latest: float) -> float:
        latest = min(latest, self._time_after(self._kept_through, now, self._most_kept_rows))
        if not self._share:
            return max(latest, now + 1)
        rows = self._batch_rows * _SIZES[self._cycles % len(_SIZES)] / self._share
        end = min(latest, self._time_after(self._rows_through, now, rows))
        for first, last in self._in_short_steps:
            if first <= now < last:
                self._trial.examined.append(
                    (now, end := max(min(end, now + (last - first) // _SHORT_STEPS, last), now + 1))
                )
                break
            if now < first:
                end = min(end, first)
                break
        return max(end, now + 1)

    def _adjust(self) -> None:
        if self._left_ns <= 0:
            self._share = 0.0
        elif self._cycles % len(_SIZES) == 0:
            # One slow cycle is left out, since it says nothing of the rest.
            efforts, rows = np.array(sorted(self._recent)[:-1]).sum(axis=0)
            rows_left = self._rows_through[-1] - self._offered(self._trial.now)
            affordable = self._left_ns * max(rows, 1) / max(efforts * rows_left, 1)
            latest, latest_rows = zip(*list(self._recent)[-len(_SIZES) :], strict=True)
            # A batch that the next stretch cut short is cheap too. Doubling for it would make batches pass for stalls.
            may_double = self._batch_rows < 2 * latest_rows[0] and 2 * self._batch_rows <= self._most_rows
            is_cheap = may_double and (latest[0] - min(latest)) * self._batch_rows < self._period_ns * latest_rows[0]
            if is_cheap and (affordable < 2 or self._batch_rows < self._aim_rows):
                self._batch_rows *= 2
            elif self._left_ns < 7 / 8 * self._allowance_ns:  # until then, too little is known to judge by
                needed_ns = self._left_ns / affordable - self._left_ns
                if 0 < needed_ns < self._overdraft_ns and self._share == 1:
                    self._left_ns, self._overdraft_ns = self._left_ns + needed_ns, self._overdraft_ns - needed_ns
                else:
                    self._share = float(np.clip(affordable, _LEAST_SHARE, 1))
