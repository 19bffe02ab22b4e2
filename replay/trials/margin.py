"""Makes a headroom err low where trials charge for a history that they have not run.

A cost that follows the history is worked out from a few calls, made back to back on a shorter one. A whole run meets
the slowest of thousands of calls, on memory that has outgrown the caches or is touched for the first time. Real runs
have cost about three times the fit for that, and a cost per row can keep worsening with size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from replay.measure.costs import Load, Stall
from replay.trials.bench import Bench
from replay.trials.step_costs import Evidence

RUN_TO_RUN = 1.25
"""How many times as long the same work may take in another run."""
_EXACT, _WORSENING = 1.001, 3
_POWER = 0.25
"""The margin doubles each time that the history gets sixteen times as long as any that was measured."""


def is_in_doubt(bench: Bench) -> bool:
    """Whether a cost follows the history, and its fit misses any call. Only a manual timer's costs fit them all."""
    costs, step_costs = bench.model.costs, bench.step_costs
    scatters = [step_costs[each.step].evidence.scatter for each in costs.growth]
    scatters += [each.scatter for each in costs.stalls if each.follows_history]
    return max(scatters, default=1) > _EXACT


@contextmanager
def with_margin(bench: Bench, load: Load, sign: int = 1) -> Iterator[None]:
    """Within it, the model and the trials of this load count such costs several times. What really runs counts once.

    A `sign` of -1 takes the margin off instead.
    """
    fitted = bench.model.costs
    if is_in_doubt(bench):
        run = bench.model.run(load)
        histories = run.histories.max(axis=0, initial=0)
        evidence, rows = {step: cost.evidence for step, cost in bench.step_costs.items()}, run.rows.sum()
        growth = [
            replace(each, nanos=each.nanos * _margin(evidence[each.step], history, by_calls=each.by_calls) ** sign)
            for each, history in zip(fitted.growth, histories, strict=True)
        ]

        def stall_margin(stall: Stall) -> float:
            own = evidence[stall.step]
            own = replace(own, scatter=max(own.scatter, stall.scatter))
            return _margin(own, own.share_of_rows * rows, by_calls=False, most_past=load.volume / stall.volume)

        stalls = [
            replace(each, nanos=each.nanos * stall_margin(each) ** sign) if each.follows_history else each
            for each in fitted.stalls
        ]
        bench.model = bench.model.with_costs(growth=tuple(growth), stalls=tuple(stalls))
    try:
        yield
    finally:
        bench.model = bench.model.with_costs(growth=fitted.growth, stalls=fitted.stalls)


def passes_with_margin(bench: Bench, load: Load, sign: int = 1) -> bool:
    with with_margin(bench, load, sign):
        return bench.model_passes(load)


def _margin(evidence: Evidence, history: float, *, by_calls: bool, most_past: float = math.inf) -> float:
    """Up to the history that paced cycles have had, only the scatter of their times is in doubt.

    It is at most `most_past` times a history at which this cost was timed by itself.
    """
    past_paced, past_measured = (
        max(min(history / each[by_calls], most_past), 1) for each in (evidence.longest_paced, evidence.longest)
    )
    return float(min(max(evidence.scatter * past_paced, RUN_TO_RUN), _WORSENING) * past_measured**_POWER)
