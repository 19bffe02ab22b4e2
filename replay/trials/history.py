"""Learns what the history costs at other volumes, since the search cannot afford to replay it in each trial."""

from replay.measure.costs import Load
from replay.trials.bench import REACH, Bench
from replay.trials.judgement import Judgement
from replay.trials.lead_in import find_lead_in
from replay.trials.rare_work import find_rare_work

_SHARE = 0.15
"""Of the time that is left, for each crossing."""
_SURVEY_SHARE, _CALLS_SHARE = 0.08, 0.015
"""Of that time: for a survey's rows, and for the fixed cost of its large batches, which are a third of all."""
_FEW_BATCHES, _FAR = 6, 3
"""Two volumes must be `_FAR` times apart to show whether a cost follows the volume."""


def learn_history(bench: Bench, judgement: Judgement) -> None:
    """Cross the recording in bulk: near the recorded volume to see what follows it, and then near the headroom."""
    results = list(judgement.results)

    def cross(volume: float, **options: int) -> None:
        allowance_ns = _SHARE * bench.budget.left_ns
        results.append(bench.attempt(Load(volume=volume), [], through=bench.end, bridging_ns=allowance_ns, **options))
        bench.learn_steps(results)

    survey = results[0]
    history_volume = float(survey.samples.history_volume[-1])
    if not judgement.keeps_up:  # what lies past the failure has not been seen at all
        cross(max(min(history_volume / _FAR, bench.guess_headroom() or 1), bench.least_volume))
    elif bench.model.costs.stalls:
        cross(2.0 if history_volume > 0.9 else max(history_volume / _FAR, bench.least_volume))
    if history_volume > 0.9 and bench.end and (headroom := bench.guess_headroom()) > _FAR:
        # Growth that is lost in the noise may show in a longer history, and so may rare work.
        in_reach = REACH * bench.largest_batch / bench.model.arrivals.rows.max()  # a row's copies come all at once
        most = max(_FAR**3, min(in_reach, bench.most_rows / bench.table_rows.sum()))
        if (volume := min(headroom, bench.affordable_volume(_SURVEY_SHARE), most)) > 1:
            bench.require_spare_time()
            cross(volume, large_batches=_survey_batches(bench, volume, headroom))
            bench.budget.check()
            survey = results[-1]
        costs = bench.model.costs
        follows_volume = any(each.scaling[1] for each in costs.stalls) or not all(
            each.by_calls for each in costs.growth
        )
        if follows_volume and (headroom := bench.guess_headroom()) > max(volume, _FAR):
            cross(headroom, large_batches=_FEW_BATCHES)
    # Any stall may turn out to follow the volume, so probes count it as if it did. One cycle cannot be cut short.
    nanos, rows = survey.samples.nanos, survey.samples.rows
    bench.surveyed_row_ns = (survey.effort_ns - len(nanos) * nanos.min()) / max(rows.sum(), 1)
    if bench.may_depend_on_history and (headroom := bench.guess_headroom()):
        find_lead_in(bench, headroom)
    if (headroom := bench.guess_headroom(with_stalls=False)) > _FAR:
        find_rare_work(bench, survey, headroom)


def _survey_batches(bench: Bench, volume: float, headroom: float) -> int:
    """If time allows, so many that work which would take `max_lag` at the headroom doubles the time of a batch."""
    wanted = headroom * bench.model.arrivals.running_rows[-1] * bench.bulk_row_ns / bench.max_lag_ns
    return round(max(min(wanted, _CALLS_SHARE * bench.budget.left_ns / bench.cycle_ns(volume)), _FEW_BATCHES))
