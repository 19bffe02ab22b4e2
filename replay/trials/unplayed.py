"""Charges a stretch for the history that its trial left out."""

from collections.abc import Sequence

import numpy as np

from replay.engine.profiled import Profiled
from replay.measure.costs import Costs
from replay.measure.paced_model import ModelRun
from replay.trials.step_costs import StepCost


class Unplayed:
    """Growth that a whole run would have reached by now, and stalls that it would meet, less what really happens."""

    def __init__(
        self,
        steps: Sequence[Profiled],
        step_costs: dict[int, StepCost],
        costs: Costs,
        whole_run: ModelRun,
        start: float,
        stall_volume: float | None,
    ) -> None:
        """`stall_volume` is None if the trial has had the whole history, so that its stalls come by themselves."""
        self._steps, self._step_costs = steps, step_costs
        histories = whole_run.histories[min(whole_run.clock.searchsorted(start, "right"), len(whole_run.clock) - 1)]
        self._growth = [
            (growth, max(history - (steps[growth.step].calls if growth.by_calls else steps[growth.step].rows_in), 0))
            for growth, history in zip(costs.growth, histories, strict=True)
        ]
        self._not_called = {growth.step for growth, missing in self._growth if missing}
        stalls = (
            [] if stall_volume is None else [each for each in costs.stalls if each.needs_history and each.end > start]
        )
        self._stalls = sorted(
            ((each.end, each.step, each.at_volume(stall_volume or 0)) for each in stalls), reverse=True
        )
        self._longest_excess = {step: 0.0 for _, step, _ in self._stalls}

    @property
    def is_waiting(self) -> bool:
        """Whether a step whose cost grows has yet to be called."""
        return bool(self._not_called)

    def nanos(self, now: float, calls_before: Sequence[int], rows_before: Sequence[int]) -> float:
        """For the cycle that has just done its work."""
        steps, nanos = self._steps, 0.0
        for growth, missing in self._growth:
            if rows := steps[growth.step].rows_in - rows_before[growth.step]:
                history = (calls_before if growth.by_calls else rows_before)[growth.step]
                nanos += growth.cost(history + missing, rows) - growth.cost(history, rows)
                self._not_called.discard(growth.step)
        for step, longest in self._longest_excess.items():
            rows, calls, seen = np.array(
                [[steps[step].rows_in - rows_before[step], calls_before[step], rows_before[step]]], float
            ).T
            excess = steps[step].last_nanos - self._step_costs[step].usual(rows, calls, seen)[0]
            self._longest_excess[step] = max(longest, excess)
        while self._stalls and self._stalls[-1][0] <= now:
            _, step, expected = self._stalls.pop()
            nanos += max(expected - self._longest_excess[step], 0)
            self._longest_excess[step] = 0
        return nanos
