"""Makes a headroom err low where trials charge for a history that they have not run.

A cost that follows the history is worked out from a few calls, made back to back on a shorter one. A whole run meets
the slowest of thousands of calls, on memory that has outgrown the caches or is touched for the first time. Real runs
have cost about three times the fit for that, and a cost per row can keep worsening with size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from replay.measure.costs import Load
from replay.trials.bench import Bench
from replay.trials.stalls import stall_scatter
from replay.trials.step_costs import Evidence

_EXACT, _WORSENING = 1.0001, 3
_POWER = 0.25
"""The margin doubles each time that the history gets sixteen times as long as any that was measured."""


def is_in_doubt(bench: Bench) -> bool:
    """Whether a cost follows the history, and its fit misses any call. Only a manual timer's costs fit them all."""
    costs, step_costs = bench.model.costs, bench.step_costs
    stalling = {stall.step for stall in costs.stalls if stall.scaling[1]}
    scatters = [step_costs[each.step].evidence.scatter for each in costs.growth]
    scatters += [stall_scatter(bench.results, step, step_costs[step], bench.max_lag_ns) for step in stalling]
    return max(scatters, default=1) > _EXACT


@contextmanager
def with_margin(bench: Bench, load: Load) -> Iterator[None]:
    """Within it, the model and the trials of this load count such costs several times. What really runs counts once."""
    fitted = bench.model.costs
    if is_in_doubt(bench):
        run = bench.model.run(load)
        histories = run.histories.max(axis=0, initial=0)
        evidence, rows = {step: cost.evidence for step, cost in bench.step_costs.items()}, run.rows.sum()
        growth = [
            replace(each, nanos=each.nanos * _margin(evidence[each.step], history, by_calls=each.by_calls))
            for each, history in zip(fitted.growth, histories, strict=True)
        ]
        margins = {step: _margin(each, each.share_of_rows * rows, by_calls=False) for step, each in evidence.items()}
        stalls = [
            replace(each, nanos=each.nanos * margins[each.step]) if each.scaling[1] else each for each in fitted.stalls
        ]
        bench.model = bench.model.with_costs(growth=tuple(growth), stalls=tuple(stalls))
    try:
        yield
    finally:
        bench.model = bench.model.with_costs(growth=fitted.growth, stalls=fitted.stalls)


def passes_with_margin(bench: Bench, load: Load) -> bool:
    with with_margin(bench, load):
        return bench.model_passes(load)


def _margin(evidence: Evidence, history: float, *, by_calls: bool) -> float:
    """Up to the history that paced cycles have had, only the scatter of their times is in doubt."""
    past_paced, past_measured = (
        max(history / each[by_calls], 1) for each in (evidence.longest_paced, evidence.longest)
    )
    return float(min(evidence.scatter * past_paced, _WORSENING) * past_measured**_POWER)
