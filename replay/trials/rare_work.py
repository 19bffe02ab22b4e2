"""Finds work that is rare and follows the volume, such as a handler for block trades or a daily refit.

At the recorded volume it can be too short to tell from a hiccup, and still set the headroom. So it is sought at the
scale of the headroom, and believed only if it comes back at the same data time, and is longer at higher volumes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, count, product
from operator import not_

import numpy as np

from replay.measure.costs import Stall
from replay.trials.bench import Bench
from replay.trials.probes import probe, unexplained_nanos
from replay.trials.result import Result, Samples
from replay.trials.stalls import believed_stalls, overlap, scaling_between

_NOTABLE_SHARE, _NOTABLE_EXCESS = 0.05, 0.2
"""Work is worth a look from this share of `max_lag` at the headroom, and this share of its step's time."""
_FEWEST_SUSPECTS, _MOST_SUSPECTS, _PIECES, _MOST_ROUNDS = 3, 16, 8, 3
_BULK_SHARE, _ROUND_SHARE, _FAR_SHARE = 0.02, 0.03, 0.15
"""Of the time that is left: for a round's history, for its short steps, and for the history at the highest volume."""
_SAME = 0.7
"""Work does not need the history if this share of its time comes without it."""
_LEAST_HIGH = 4
_BORNE_OUT = 0.15
"""The share of a rise that must show halfway to its volume. A square shows a quarter."""


def find_rare_work(bench: Bench, survey: Result, headroom: float) -> None:
    """Add it to the model's stalls. `survey` has crossed the recording, and `headroom` is a guess without stalls."""
    known = bench.model.costs.stalls
    found = _at_fixed_times(bench, survey.samples, headroom)
    # Work that a count of rows triggers moves with the volume. It is known by getting longer through the survey.
    for step in sorted(bench.step_costs.keys() - {each.step for each in known}):
        stalls = believed_stalls([survey], step, bench.step_costs[step], bench.max_lag_ns)
        longest = _longest_by_step(stalls).get(step)
        if longest and longest.follows_history and not any(_is_same(longest, each) for each in found):
            found += stalls
    bench.model = bench.model.with_costs(growth=bench.model.costs.growth, stalls=_joined(bench, found))


def _at_fixed_times(bench: Bench, survey: Samples, headroom: float) -> list[Stall]:
    volume = min(float(survey.history_volume[-1]), bench.affordable_volume(4 * _BULK_SHARE)) / 4
    volume = math.floor(volume) or volume
    charged = [each for each in bench.model.costs.stalls if each.follows_history]  # they may not need it after all
    suspects = [*_longest_by_step(charged).values(), *_suspects(bench, survey, headroom)]
    for _ in range(_MOST_ROUNDS):
        if not suspects:
            return []
        samples = probe(bench, volume, _affordable_pieces(bench, suspects, volume), math.inf)
        suspects = _suspects(bench, samples, headroom, among=suspects)
        if all(each.end - each.start <= bench.model.period_ns for each in suspects):
            break
    # At a low volume, a fixed part could hide the part that follows the history.
    far = max(math.floor(min(headroom, bench.affordable_volume(_FAR_SHARE))), 2 * volume)
    pairs = list(zip(suspects, _measured(bench, suspects, far, needs_history=True), strict=True))
    by_rows: list[tuple[Stall, Stall]] = []
    for _ in range(2):  # noise may have made a repeat seem shorter
        alone = _measured(bench, [high for _, high in pairs], far, needs_history=False)
        is_alike = [bare.nanos >= _SAME * high.nanos for (_, high), bare in zip(pairs, alone, strict=True)]
        by_rows += compress(pairs, is_alike)
        pairs = list(compress(pairs, map(not_, is_alike)))
    found = [*_by_rows(bench, by_rows), *_by_history(bench, pairs)]
    return [
        each
        for each in found
        if (each.scaling[1] and each.at_volume(headroom) > _NOTABLE_SHARE * bench.max_lag_ns)
        or (not each.needs_history and any(_is_same(each, old) for old in charged))
    ]


def _by_rows(bench: Bench, pairs: list[tuple[Stall, Stall]]) -> list[Stall]:
    """With their scaling, from two volumes. They only tell the search where to look, so that will do."""
    lows, highs = [replace(low, volume=max(low.volume, 1)) for low, _ in pairs], [high for _, high in pairs]
    if highs and highs[0].volume < _LEAST_HIGH:  # a probe gives its short steps the recorded volume at least
        highs = _measured(bench, highs, _LEAST_HIGH, needs_history=False)
    return [
        replace(high, scaling=scaling_between(low, high), needs_history=False)
        for low, high in zip(lows, highs, strict=True)
    ]


def _by_history(bench: Bench, pairs: list[tuple[Stall, Stall]]) -> list[Stall]:
    """With their scaling, from two volumes. Trials are charged for them, so a volume between must bear them out."""
    if not (pairs := [(low, high) for low, high in pairs if scaling_between(low, high)[1]]):
        return []
    volume = (pairs[0][0].volume + pairs[0][1].volume) / 2
    middles = _measured(bench, [high for _, high in pairs], math.floor(volume) or volume, needs_history=True)
    found = []
    for (low, high), middle in zip(pairs, middles, strict=True):
        if middle.nanos - low.nanos > _BORNE_OUT * (high.nanos - low.nanos):
            stall = replace(high, scaling=scaling_between(low, high))
            found.append(replace(stall, scatter=1 + abs(stall.at_volume(middle.volume) / middle.nanos - 1)))
    return found


def _suspects(bench: Bench, samples: Samples, headroom: float, among: list[Stall] | None = None) -> list[Stall]:
    """The cycles that would take most unexplained time at the headroom, the worst first."""
    excess = unexplained_nanos(bench, samples)
    excess *= excess > _NOTABLE_EXCESS * samples.step_nanos
    if among is not None:
        is_among = np.zeros(excess.shape, np.bool_)
        for each in among:
            is_among[:, each.step] |= (each.start <= samples.start) & (samples.end <= each.end)
        excess *= is_among
    nanos, steps = excess.max(axis=1), excess.argmax(axis=1)
    at_headroom = nanos * headroom / np.maximum(samples.history_volume, bench.least_volume)
    cycles = [each for each in np.argsort(-at_headroom) if at_headroom[each] > _NOTABLE_SHARE * bench.max_lag_ns]
    # The steps take turns, or one with many steady stalls would leave no room for the others.
    ranks = defaultdict[int, Iterator[int]](count)
    return [
        Stall(int(steps[each]), samples.start[each], samples.end[each], nanos[each], samples.history_volume[each])
        for each in sorted(cycles, key=lambda each: next(ranks[int(steps[each])]))[:_MOST_SUSPECTS]
    ]


def _affordable_pieces(bench: Bench, suspects: list[Stall], volume: float) -> list[list[float]]:
    """Each is cut evenly by time and by rows, where a paced run's cycles end, since either may trigger the work."""
    arrivals, period_ns = bench.model.arrivals, bench.model.period_ns
    places: list[list[float]] = []
    left_ns, cycle_ns = _ROUND_SHARE * bench.budget.left_ns, bench.cycle_ns(volume)
    for each in suspects:
        first, stop = arrivals.times.searchsorted([each.start, each.end], "right")
        by_rows = arrivals.times[first : stop : (stop - first) // _PIECES + 1]
        cuts = np.ceil(np.append(np.linspace(each.start, each.end, _PIECES + 1), by_rows) / period_ns) * period_ns
        edges = np.unique([each.start, *np.minimum(cuts, each.end)]).tolist()
        rows = max(volume, 1) * (arrivals.running_rows[stop] - arrivals.running_rows[first])
        left_ns -= len(edges) * cycle_ns + rows * bench.bulk_row_ns + each.nanos * min(volume / each.volume, 1)
        if len(places) >= _FEWEST_SUSPECTS and left_ns < 0:
            break
        places.append(edges)
    return sorted(places)


def _measured(bench: Bench, stalls: list[Stall], volume: float, *, needs_history: bool) -> list[Stall]:
    """The same stalls as they come at this volume: after all earlier rows, or after those that a search releases."""
    if not stalls:
        return []
    places = sorted((each.start, each.end) for each in stalls)
    samples = probe(bench, volume, places, math.inf if needs_history else bench.lead_in_ns)
    excess = unexplained_nanos(bench, samples)
    return [
        replace(
            each, nanos=excess[samples.end == each.end, each.step].sum(), volume=volume, needs_history=needs_history
        )
        for each in stalls
    ]


def _longest_by_step(stalls: Iterable[Stall]) -> dict[int, Stall]:
    return {each.step: each for each in sorted(stalls, key=lambda each: each.nanos)}


def _joined(bench: Bench, found: list[Stall]) -> tuple[Stall, ...]:
    """With the known stalls, each once. If one of a step's longest needs no history, its others need none either."""
    known, times = bench.model.costs.stalls, bench.model.arrivals.times
    longest, met = _longest_by_step(known), dict[int, Stall]()
    for old, new in product(known, found):
        if _is_same(old, new) and not new.needs_history and old.nanos >= _SAME * longest[old.step].nanos:
            met.setdefault(old.step, new)

    def revised(old: Stall) -> Stall:
        """One that no run has placed in a cycle is still charged, since a trial would not know where to meet it."""
        first, stop = times.searchsorted([old.start, old.end], "right")
        is_placed = stop <= first or times[stop - 1] - times[first] <= bench.model.period_ns
        return replace(old, needs_history=False, scaling=met[old.step].scaling) if is_placed else old

    charged = [each for each in known if each.follows_history and each.step not in met]
    others = [revised(each) if each.step in met else each for each in known]
    joined: list[Stall] = []
    for new in (*charged, *found, *others):
        if not any(_is_same(new, each) for each in joined):
            joined.append(new)
    return tuple(joined)


def _is_same(one: Stall, other: Stall) -> bool:
    return one.step == other.step and overlap(one, other)
