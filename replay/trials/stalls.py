"""Tells the stalls that the data triggers from the machine's hiccups, and learns how they follow the volume."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Scaling, Stall
from replay.trials.result import Result, is_inside
from replay.trials.step_costs import StepCost, step_history
from replay.trials.trial import SLOW_SHARE

_MOST_STALLS = 300
_LARGE_SHARE = 0.1
"""Two stalls of this share of `max_lag` are believed wherever they fall."""
_ODDS_AGAINST_CHANCE = 100
STEADY: Scaling = (0.0, 0.0)
_LONGER, _FAR = 1.25, 3
"""Stalls follow the volume if they get so many times longer. Volumes so many times apart settle whether they do."""
_FEWEST_FOR_TREND, _LEAST_POWER, _CLEARLY_BETTER = 5, 0.2, 0.6


def stalls_in(result: Result, step: int, cost: StepCost, max_lag_ns: float) -> list[Stall]:
    """The calls that took over twice their usual time, the longest first.

    The first call only warms a step up, unless the step is seldom called, as a daily timer is.
    """
    samples = result.samples
    usual = cost.usual(*step_history(samples, step))
    excess = samples.step_nanos[:, step] - usual
    is_warm = (samples.step_calls_before[:, step] > 0) | (excess > _LARGE_SHARE * max_lag_ns) | cost.is_seldom_called
    cycles = np.flatnonzero((excess > np.maximum(usual, SLOW_SHARE * max_lag_ns)) & is_warm)
    return [
        Stall(step, samples.start[each], samples.end[each], excess[each], samples.history_volume[each])
        for each in cycles[np.argsort(-excess[cycles], kind="stable")][:_MOST_STALLS]
    ]


def believed_stalls(results: Sequence[Result], step: int, cost: StepCost, max_lag_ns: int) -> list[Stall]:
    """One step's stalls over all the runs, each as closely placed as any run saw it."""
    found = {result: stalls_in(result, step, cost, max_lag_ns) for result in results}
    large = [stall for stalls in found.values() for stall in stalls if stall.nanos > _LARGE_SHARE * max_lag_ns]
    is_periodic = any(calls_between(result, stalls, step) for result, stalls in found.items())
    if len(large) < min(2, len(results)) and not is_periodic and not _come_again(list(found.values())):
        return []
    scaling, scatter = _scaling(found, step), _scatter(found, step)
    # At another volume, a stall that a count of rows triggers comes at another time. It is still the same stall.
    same_volume = [result for result in results if result.load == results[0].load]
    reached = max(result.reached for result in same_volume)
    stalls = [
        replace(stall, scaling=scaling, scatter=scatter)
        for result, stalls in found.items()
        for stall in stalls
        if (result in same_volume or stall.start >= reached) and not _was_narrowed_down(stall, result, same_volume)
    ]
    paced = [interval for result in same_volume for interval in result.examined]
    close = [stall.at_volume(1) for stall in stalls if is_inside(stall.start, stall.end, paced)]
    if any(_was_narrowed_down(stalls[0], result, same_volume) for result, stalls in found.items() if stalls):
        # A long bridging cycle may add up several stalls. The longest was split, so its parts bound the others.
        stalls = [
            replace(each, nanos=each.nanos * min(max(close, default=0) / each.at_volume(1), 1)) for each in stalls
        ]
    kept: list[Stall] = []
    for stall in sorted(stalls, key=lambda each: (each.end - each.start, each.at_volume(1))):
        if stall.nanos and not any(overlap(stall, other) for other in kept):
            kept.append(stall)
    return kept


def calls_between(result: Result, stalls: list[Stall], step: int) -> int:
    """N, if the longest come on every Nth call, as a refit on a counter does. Otherwise 0."""
    gaps = np.diff(_history_at(result, stalls[:_FEWEST_FOR_TREND], step)[1]).astype(np.int64)
    divisors = np.gcd.accumulate(gaps).tolist()  # of the longest two, three and so on
    return next((calls for more, calls in enumerate(divisors) if calls**more >= _ODDS_AGAINST_CHANCE), 0)


def _scatter(found: dict[Result, list[Stall]], step: int) -> float:
    """The most by which a step's stalls differ from a line through the rows before them, as a factor."""
    rows = np.concatenate([_history_at(result, stalls, step)[-1] for result, stalls in found.items()])
    nanos = np.array([stall.nanos for stalls in found.values() for stall in stalls])
    if len(np.unique(rows)) < _FEWEST_FOR_TREND:
        return math.inf
    return float(1 + np.abs(np.polynomial.Polynomial.fit(rows, nanos, 1)(rows) / nanos - 1).max())


def overlap(one: Stall, other: Stall) -> bool:
    return one.start < other.end and other.start < one.end


def _come_again(runs: Sequence[Sequence[Stall]]) -> bool:
    """Whether one of a run's longest stalls is also, at a like size, among another's."""
    longest = [(number, stall) for number, stalls in enumerate(runs) for stall in stalls[:3]]
    return any(
        first < second and overlap(one, other) and 0.5 < one.nanos / other.nanos < 2.5
        for first, one in longest
        for second, other in longest
    )


def _was_narrowed_down(stall: Stall, result: Result, results: Sequence[Result]) -> bool:
    """Whether it came in a long bridging cycle that another run crossed in short ones."""
    is_close = is_inside(stall.start, stall.end, result.examined)
    return not is_close and any(is_inside(stall.start, stall.end, other.examined) for other in results)


def _scaling(found: dict[Result, list[Stall]], step: int) -> Scaling:
    """Where the two kinds of evidence differ, the one that gives the longer stalls is believed."""
    first = next(result for result, stalls in found.items() if stalls)
    others = [result for result, stalls in found.items() if stalls and result.load != first.load]
    others = [
        result
        for result in others
        if not _follow_the_batch(result, found[result], step)
        or _nanos_per_row(result, step) > _LONGER * _nanos_per_row(first, step)
    ]
    candidates = [_by_trend(first, found[first], step)]
    # Stalls that are too few for a trend at the recorded volume may be enough for one at a higher volume.
    trends = [_by_trend(each, found[each], step) for each in others if len(found[first]) < _FEWEST_FOR_TREND]
    pairs = [pair for each in others if (pair := _longest_at_two_volumes(found, first, each))]
    if far_apart := [(low, high) for low, high in pairs if high.volume > _FAR * low.volume]:
        lengthened = [(low, high) for low, high in far_apart if high.nanos >= _LONGER * low.nanos]
        candidates = [*candidates, scaling_between(*lengthened[-1])] if lengthened else [STEADY]
    elif pairs:
        candidates.append(scaling_between(*pairs[-1]))
    if not any(power for _, power in candidates):
        candidates += trends
    return max(candidates, key=lambda scaling: Stall(step, 0, 0, 1, 1, scaling).at_volume(10))


def _longest_at_two_volumes(found: dict[Result, list[Stall]], first: Result, other: Result) -> list[Stall]:
    """In the part that both runs reached, the lower volume's first. It is empty unless both have one."""
    through = min(first.reached, other.reached)
    longest = {result: next((each for each in found[result] if each.start < through), None) for result in found}
    # Noise only adds time, so of several runs at one volume the shortest is the truest.
    near = min(filter(None, (longest[each] for each in found if each.load == first.load)), key=_nanos, default=None)
    return sorted((near, far), key=lambda stall: stall.volume) if near and (far := longest[other]) else []


def _nanos(stall: Stall) -> float:
    return stall.nanos


def _nanos_per_row(result: Result, step: int) -> float:
    return float(result.samples.step_nanos[:, step].sum() / max(result.samples.step_rows[:, step].sum(), 1))


def _follow_the_batch(result: Result, stalls: list[Stall], step: int) -> bool:
    """Flushing a buffer takes longer after a larger batch, not after a longer history. Trials meet that as it is."""
    if len(stalls) < _FEWEST_FOR_TREND:
        return False
    rows, _, rows_before = _history_at(result, stalls, step)
    sizes = np.log([each.nanos for each in stalls])

    def fit(counts: Array) -> tuple[float, float]:
        """The power of the counts that the stalls follow, and the scatter that it leaves."""
        terms = np.column_stack([np.log1p(counts), np.ones(len(counts))])
        parts = np.linalg.lstsq(terms, sizes)[0]
        return float(parts[0]), float(np.std(sizes - terms @ parts))

    # Batches grow along with the history, and to blame them wrongly is a false pass, so they must fit clearly better.
    (power, by_batch), (_, by_history) = fit(rows), fit(rows_before + rows)
    return power > _LEAST_POWER and by_batch < _CLEARLY_BETTER * by_history


def _history_at(result: Result, stalls: list[Stall], step: int) -> list[Array]:
    cycles = result.samples.end.searchsorted([each.end for each in stalls])
    return [each[cycles] for each in step_history(result.samples, step)]


def _by_trend(result: Result, stalls: list[Stall], step: int) -> Scaling:
    """Stalls that lengthen through one run, as pauses for garbage collection do, follow the rows so far."""
    is_too_few = len(stalls) < _FEWEST_FOR_TREND and not calls_between(result, stalls, step)
    if is_too_few or _follow_the_batch(result, stalls, step):
        return STEADY
    rows, nanos = _history_at(result, stalls, step)[-1], np.array([each.nanos for each in stalls])
    one, other = (rows[:, None] < rows).nonzero()
    slopes = (nanos[other] - nanos[one]) / (rows[other] - rows[one])
    if not len(slopes) or np.quantile(slopes, 0.3) <= 0:
        return STEADY
    grown, base = np.median(slopes) * rows.max(), max(np.median(nanos - np.median(slopes) * rows), 0)
    return (base / grown * stalls[rows.argmax()].volume, 1.0) if base + grown > _LONGER * base else STEADY


def scaling_between(low: Stall, high: Stall) -> Scaling:
    """From one stall's times at two volumes."""
    if not 0 < _LONGER * low.volume < high.volume or high.nanos < _LONGER * low.nanos:
        return STEADY
    power = math.log(high.nanos / low.nanos) / math.log(high.volume / low.volume)
    if power < 1:  # a fixed part beside one that follows the volume
        return low.nanos * (high.volume - low.volume) / (high.nanos - low.nanos) - low.volume, 1.0
    # Two close volumes cannot tell a power of 1.4 from 1, and the difference would be multiplied many times over.
    return 0.0, min(power, 2.0) if high.volume > _FAR * low.volume else 1.0
