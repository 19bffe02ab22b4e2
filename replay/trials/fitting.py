"""Fits the model's costs to what trials have measured. Steps are numbered as in the profile."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Costs, QueueCosts
from replay.measure.fit import mean_factor
from replay.outputs.commits import Commits
from replay.trials.result import Result, Samples
from replay.trials.step_costs import StepCost, fit_step, step_history

_MOST_STEPS_FITTED = 8


def fit_slowest_steps(
    results: Sequence[Result], may_grow: Sequence[bool], ignored: Collection[int]
) -> dict[int, StepCost]:
    """The `ignored` steps are those whose times are only estimates, such as a consumer's between its commits."""
    runs = [result.samples for result in results]
    nanos = Samples.joined(runs).step_nanos
    nanos[:, list(ignored)] = 0
    slowest = np.argsort(-nanos.sum(axis=0), kind="stable")[:_MOST_STEPS_FITTED].tolist()
    return {step: fit_step(runs, step, may_grow=may_grow[step]) for step in slowest if nanos[:, step].any()}


def fit_cycles(
    runs: Sequence[Samples],
    before: Costs,
    step_costs: Mapping[int, StepCost],
    commits: Mapping[int, Commits],
    idle_waits: Mapping[int, int],
) -> Costs:
    """Fit the cycles of all runs, and scale that to the paced cycles of the latest. Growth and stalls stay as `before`.

    `idle_waits` has each step that sends rows to another system, and `commits` those of them whose consumer commits.
    """
    samples, latest = Samples.joined(runs).with_rows(), runs[-1].with_rows()
    if not len(samples.nanos):
        return before
    is_latest = np.concatenate([np.zeros(len(samples.nanos) - len(latest.nanos), np.bool_), latest.is_paced])

    def without_growth_and_stalls(nanos: Array, steps: Collection[int]) -> Any:
        nanos, stalling = nanos.copy(), {stall.step for stall in before.stalls}
        for step in step_costs.keys() & steps:
            cost, history = step_costs[step], step_history(samples, step)
            nanos -= cost.grown(*history)
            if step in stalling:
                usual = cost.usual(*history)
                excess = samples.step_nanos[:, step] - usual
                nanos -= excess * (excess > usual)
        return np.maximum(nanos, 0)

    def service_nanos(step: int) -> Any:
        """The part of another system's time that takes up its capacity. Commits show only a cost per row."""
        if step in commits:
            return samples.step_rows[:, step] * (commits[step].row_ns if commits[step].count else 0)
        return without_growth_and_stalls(samples.step_nanos[:, step], [step]) - idle_waits[step]

    nanos = without_growth_and_stalls(samples.nanos, step_costs.keys() - idle_waits)
    costs = Costs.fitted(samples.rows, nanos, in_detail=True)
    costs = costs.times(mean_factor(nanos[is_latest], costs.of_batches(samples.rows[is_latest])))
    if idle_waits:
        service = np.max([service_nanos(step) for step in idle_waits], axis=0, initial=0)
        costs = replace(costs, queue=QueueCosts.fitted(samples.rows, service, is_latest, max(idle_waits.values())))
    return replace(costs, between=float(np.median(samples.between)), growth=before.growth, stalls=before.stalls)
