"""Times a few short steps of the recording, with or without the rows before them. Nothing is judged."""

from collections.abc import Sequence

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Load
from replay.trials.bench import Bench
from replay.trials.budget import OutOfTime
from replay.trials.result import Samples
from replay.trials.step_costs import step_history

_CLEARLY_LONGER = 2


def probe(bench: Bench, volume: float, places: Sequence[Sequence[float]], lead_in_ns: float) -> Samples:
    """Each place is the times at which its steps begin and end. The rows of `lead_in_ns` before it come in bulk."""
    bench.require_spare_time()
    times = bench.model.arrivals.times
    with bench.trial(Load(volume=volume)) as trial:
        jump = bench.bridge(trial, 0)
        for edges in places:
            # The cycle after a jump or a large batch is slow, so one more comes first.
            warm_from = times[max(int(times.searchsorted(edges[0], "right")) - 1, 0)] - 1
            jump.to(warm_from - lead_in_ns)
            bench.cross_in_bulk(trial, warm_from)
            for edge in edges:
                trial.step_to(edge, max(1 / volume, 1))  # a share of the rows could leave out the one that is slow
    result = bench.results.pop()
    if result.cut_short_by:  # the steps that it did not reach would seem to cost nothing
        raise OutOfTime
    bench.probe_ns = result.effort_ns
    return result.samples


def unexplained_nanos(bench: Bench, samples: Samples) -> Array:
    """Cycles × steps: the time beyond what the fitted costs expect, or 0 where it could be something known.

    A short step after bulk is slow, as one after a sleep is. A steady stall, such as the flush of a buffer, falls
    elsewhere at each volume. By chance, either would seem to follow the volume.
    """
    nanos = np.zeros_like(samples.step_nanos)
    for step, cost in bench.step_costs.items():
        # A timer's cost may seem to grow with its own calls, when it follows another table's rows.
        usual = 0 if cost.is_seldom_called else cost.usual(*step_history(samples, step))
        excess = samples.step_nanos[:, step] - usual
        steady = [each.nanos for each in bench.model.costs.stalls if each.step == step and not each.scaling[1]]
        nanos[:, step] = excess * (excess > _CLEARLY_LONGER * max([bench.cold_ns, *steady]))
    return nanos
