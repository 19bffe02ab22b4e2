"""Learns what the history costs at other volumes, since the search cannot afford to replay it in each trial."""

from replay.measure.costs import Load
from replay.measure.paced_model import highest
from replay.trials.bench import Bench
from replay.trials.judgement import Judgement

_SHARE = 0.15
"""Of the time that is left, for each crossing."""
_FEW_BATCHES, _FAR = 6, 3
"""Two volumes must be `_FAR` times apart to show whether a cost follows the volume."""


def learn_history(bench: Bench, judgement: Judgement) -> None:
    """Cross the recording in bulk: near the recorded volume to see what follows it, and then near the headroom."""
    results = list(judgement.results)

    def cross(volume: float, **options: int) -> None:
        allowance_ns = _SHARE * bench.budget.left_ns
        results.append(bench.attempt(Load(volume=volume), [], through=bench.end, bridging_ns=allowance_ns, **options))
        bench.learn_steps(results)

    def guess() -> float:
        return highest(lambda volume: bench.model_passes(Load(volume=volume)), 1, bench.least_volume, bench.most_volume)

    history_volume = float(results[0].samples.history_volume[-1])
    if not judgement.keeps_up:  # what lies past the failure has not been seen at all
        cross(max(min(history_volume / _FAR, guess() or 1), bench.least_volume))
    elif bench.model.costs.stalls:
        cross(2.0 if history_volume > 0.9 else max(history_volume / _FAR, bench.least_volume))
    costs = bench.model.costs
    follows_volume = any(each.scaling[1] for each in costs.stalls) or any(not each.by_calls for each in costs.growth)
    if follows_volume and history_volume > 0.9 and (volume := guess()) > _FAR:
        cross(volume, large_batches=_FEW_BATCHES)
    elif (
        bench.calls_user_code and history_volume > 0.9
    ):  # growth that is lost in the noise may show in a longer history
        affordable = _SHARE * bench.budget.left_ns / max(float(costs.per_row @ bench.model.arrivals.table_rows), 1)
        if (volume := min(guess(), affordable, _FAR**3)) > _FAR:
            cross(volume, large_batches=_FEW_BATCHES)
