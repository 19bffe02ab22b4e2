"""Finds how much of the past a search must run before each stretch.

A function that keeps the last five minutes, or a position for each key, costs more at a higher volume though its cost
does not grow through the day. A stretch that starts with that state empty would pass at a volume that cannot last.
"""

import math

import numpy as np

from replay.measure.costs import Load
from replay.trials.bench import REACH, Bench
from replay.trials.probes import probe
from replay.trials.step_costs import step_history

_SHARE = 0.02
"""Of the time that is left, for each lead-in that is tried."""
_CYCLES, _LONGER = 3, 4
_SLOWER, _NOTABLE_SHARE = 1.1, 0.05
"""A lead-in counts if the cycles take so many times as long, and so much of `max_lag` more at the headroom."""
_FAR_SLOWER = 1.7
"""Less could be noise, and must come twice."""


def find_lead_in(bench: Bench, headroom: float) -> None:
    """Lengthen it while that makes busy cycles slower. The volume falls from a guess of the headroom to pay for it."""
    arrivals, edges = bench.model.arrivals, _busy_cycles(bench)
    times, running_rows, start = arrivals.times, arrivals.running_rows, edges[0]
    rows_before, *rows_through = running_rows[times.searchsorted(edges, "right")]
    most_batch = min(REACH * bench.largest_batch, bench.most_rows)
    most_volume = min(headroom / 2, most_batch / np.diff([rows_before, *rows_through]).max())

    def nanos(volume: float, lead_in_ns: float) -> float:
        """Without the growth that trials are charged for anyway."""
        samples = probe(bench, volume, [edges], lead_in_ns)
        grown = sum(cost.grown(*step_history(samples, step)) for step, cost in bench.step_costs.items())
        return float(np.maximum(samples.nanos - grown, 0)[samples.start >= start].sum())

    def is_slower(volume: float, longer_ns: float) -> bool:
        notable_ns = _NOTABLE_SHARE * bench.max_lag_ns * volume / headroom
        ratios = ((nanos(volume, longer_ns) - notable_ns) / max(nanos(volume, bench.lead_in_ns), 1) for _ in range(2))
        return (first := next(ratios)) > _FAR_SLOWER or (first > _SLOWER and next(ratios) > _SLOWER)

    while bench.lead_in_ns < start:
        rows = _SHARE * bench.budget.left_ns / bench.bulk_row_ns
        affordable_ns = start - times[running_rows.searchsorted(rows_before - rows / headroom)]
        longer_ns = max(_LONGER * bench.lead_in_ns, _LONGER * bench.max_lag_ns, affordable_ns)
        volume = min(most_volume, rows / max(rows_before - running_rows[times.searchsorted(start - longer_ns)], 1))
        if volume < bench.least_volume or not is_slower(volume, longer_ns):
            return
        bench.lead_in_ns = longer_ns if longer_ns < start - times[0] else math.inf


def _busy_cycles(bench: Bench) -> list[float]:
    """The times between a few, from the busiest one that has half of the rows behind it."""
    run = bench.model.without_costs().run(Load())
    half = int(run.rows.cumsum().searchsorted(run.rows.sum() / 2))
    busiest = half + int(run.rows[half:].argmax())
    return [run.oldest[busiest] - 1, *run.clock[busiest : busiest + _CYCLES] + bench.model.arrivals.blur_ns]
