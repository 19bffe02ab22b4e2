"""Finds the highest volume or speed that passes. Trials are short, and only those at the edge are repeated."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Literal

from replay.measure.costs import Load
from replay.measure.paced_model import highest
from replay.trials.bench import REACH, Bench
from replay.trials.margin import with_margin
from replay.trials.result import Interval, Result, is_inside, merged
from replay.trials.stretches import Stretch

RESOLUTION = 1.03
_LONGEST_STRIDE, _HURRIED_MARGIN = 4, 1.08
_NEAR_ENOUGH = 1.25
"""A value that passed is the limit if one within this factor failed."""
_CHEAPER = 0.8
_SHORT_SHARE, _WIDE_SHARE = 0.04, 0.3
"""Of the search's time, for a short trial (one stretch) and for a wide one (many, to confirm the best value)."""
_WIDE_STRETCHES, _FEW_TRIALS, _MOST_TRIALS = 8, 4, 40


class Search:
    """Each value is tried on the stretch that the model ranks worst, and the best on more of the recording."""

    def __init__(
        self, bench: Bench, load_at: Callable[[float], Load], least: float, most: float, *, keeps_up: bool
    ) -> None:
        """`keeps_up` is the result at 1, which has been decided already."""
        self._bench, self._load_at, self._least, self._most = bench, load_at, least, most
        self._votes: defaultdict[float, list[bool]] = defaultdict(list, {1.0: [keeps_up] * 2})
        self._failure_times: list[float] = []
        """The data times at which wide trials failed."""
        self._confirmed = float(keeps_up)
        """The highest value that has passed a wide trial."""
        self._wide_from = 0.0
        """Where the last wide trial failed. The next need not repeat the stretches that it passed on the way."""
        self._guess, self._stride = 1.0, RESOLUTION
        self._highest_with_batches_of = cache(self._find_highest_with_batches_of)
        self.results: dict[float, Result] = {}
        """The latest trial of each value."""
        self._widely_paced: list[tuple[float, Interval]] = []
        """The stretches that wide trials passed, each with their value."""
        self.ended_by: Literal["time", "memory", "edge", "range"] = "time"

    @property
    def failed(self) -> float:
        """The lowest value that failed in at least half of its trials."""
        return min((value for value, votes in self._votes.items() if 2 * sum(votes) <= len(votes)), default=math.inf)

    @property
    def passed(self) -> float:
        return max((value for value in self._votes if value < self.failed), default=0.0)

    @property
    def has_found_edge(self) -> bool:
        return self.ended_by == "edge" or self.failed < self.passed * _NEAR_ENOUGH

    @property
    def held_on(self) -> list[Interval]:
        """The stretches that the best value has passed."""
        widely = [each for value, each in self._widely_paced if value >= self.passed]
        return merged([*self.results[self.passed].paced, *widely]) if self.passed in self.results else []

    @property
    def _has_found_nothing(self) -> bool:
        return self.passed in (0, 1)

    def run(self, allowance_ns: float) -> None:
        bench, budget = self._bench, self._bench.budget
        stop_at_ns = budget.left_ns - allowance_ns
        for _ in range(_MOST_TRIALS):
            if (value := self._next()) is None:
                return
            # A search that has found nothing yet, or only a rough range, goes on into the time of the next.
            goes_on = self._has_found_nothing or (self.failed < math.inf and not self.has_found_edge)
            spare_ns = budget.left_ns - stop_at_ns * (not goes_on)
            value = self._affordable(value, _SHORT_SHARE * allowance_ns, spare_ns)
            if (is_wide := value == self.passed) and value <= self._confirmed:
                return
            affordable_ns = min(_WIDE_SHARE * allowance_ns, spare_ns / 2) if is_wide else _SHORT_SHARE * allowance_ns
            with self._margin_for(load := self._load_at(value)):
                stretches = self._stretches(value, affordable_ns, is_wide=is_wide)
                if stretches[0].effort_ns + self._jump_ns(stretches) > spare_ns:
                    return
                result = bench.attempt(load, stretches)
            if result.passed is None:
                self.ended_by = "memory" if result.cut_short_by == "memory" else "time"
                return
            self._record(value, result, is_wide=is_wide or stretches[0].is_whole)

    def _affordable(self, value: float, short_ns: float, spare_ns: float) -> float:
        """The value, or else a lower one whose short trial fits, or else the best so far."""
        while value > self.passed and value >= self._least:
            with self._margin_for(self._load_at(value)):
                stretches = self._stretches(value, short_ns, is_wide=False)
            # A stretch goes on while its backlog builds, for up to as long again.
            if (1 + stretches[0].lacks_backlog) * stretches[0].effort_ns + self._jump_ns(stretches) <= spare_ns:
                return value
            value *= _CHEAPER
        return self.passed

    def _jump_ns(self, stretches: list[Stretch]) -> float:
        return self._bench.jump_ns * min(max(stretches).end / max(self._bench.end, 1), 1)

    def _record(self, value: float, result: Result, *, is_wide: bool) -> None:
        if result.failure is not None and value == self.passed:
            self._wide_from = result.failure
            if not is_inside(result.failure, result.failure, self.results[value].paced):
                # The short trials did not have this stretch, so their passes say nothing of it.
                self._failure_times.append(result.failure)
                for doubted in [each for each in self._votes if self._confirmed < each <= value]:
                    del self._votes[doubted]
            self._stride, self.ended_by = RESOLUTION, "time"
        self.results[value] = result
        self._votes[value].append(result.failure is None)
        if is_wide:
            self._widely_paced += [(value, each) for each in (result.paced if result.passed else result.paced[:-1])]
            self._confirmed = value if result.passed else self._confirmed

    def _next(self) -> float | None:
        """The value to try, if any is left. The best one so far comes again to be tried widely."""
        bench, passed, failed = self._bench, self.passed, self.failed
        ceiling = self._highest_with_batches_of(bench.most_rows)
        self._guess = highest(self._model_passes, self._guess, self._least, ceiling)
        is_at_edge = failed <= max(passed * RESOLUTION * 1.001, self._least)
        # A failure that the model did not expect is tried again at once, unless the model has been wrong before.
        has_failed_twice = sum(self._votes[value].count(False) for value in self.results.keys() & self._votes) >= 2
        is_surprise = self._guess > failed * RESOLUTION**2 and not has_failed_twice
        if failed in self.results:
            self._stride = max(self._stride, min(self.results[failed].worst_lag / bench.max_lag_ns, _LONGEST_STRIDE))
        shortest_ns = min((result.effort_ns for result in list(self.results.values())[-2:]), default=0)
        margin = RESOLUTION**0.5
        if self._has_found_nothing and bench.budget.left_ns < _FEW_TRIALS * shortest_ns:
            # Time is short, so aim low: a rough figure is better than none.
            is_surprise, margin, self._stride = False, _HURRIED_MARGIN, max(self._stride, _HURRIED_MARGIN) ** 2
        if (is_at_edge or is_surprise) and self._votes[failed].count(False) < 2:
            return failed
        if is_at_edge or passed >= ceiling:
            self.ended_by = "edge" if is_at_edge else "memory" if ceiling < self._most else "range"
            return passed if passed > self._confirmed else None
        low, high = passed * self._stride, failed / self._stride
        if low >= high:
            return math.sqrt(passed * failed)
        aim = self._guess if self._guess == ceiling else self._guess / margin
        value = max(min(max(aim, low), high), self._least)
        # While the model keeps pointing at what has been ruled out, move away from it ever faster.
        self._stride = RESOLUTION if value == aim else min(self._stride**2, _LONGEST_STRIDE)
        reach = self._highest_with_batches_of(REACH * bench.largest_batch)
        return min(value, ceiling, max(reach, 2 * passed))

    def _margin_for(self, load: Load) -> AbstractContextManager[None]:
        """Another speed brings no more rows than the trials at real time have had."""
        return with_margin(self._bench, load) if load.speed == 1 else nullcontext()

    def _model_passes(self, value: float) -> bool:
        with self._margin_for(load := self._load_at(value)):
            return self._bench.model_passes(load)

    def _find_highest_with_batches_of(self, rows: float) -> float:
        feed_alone = self._bench.model.without_costs()

        def fits(value: float) -> bool:
            return bool(feed_alone.run(self._load_at(value)).rows.max(initial=0) <= rows)

        return highest(fits, 1, 1, self._most) or 1.0

    def _stretches(self, value: float, affordable_ns: float, *, is_wide: bool) -> list[Stretch]:
        bench, load = self._bench, self._load_at(value)
        stretches = bench.stretches(load)
        if stretches.whole().effort_ns <= affordable_ns:
            return [stretches.whole()]
        times = self._failure_times
        if is_wide:
            worst = [each for each in stretches.worst(affordable_ns, _WIDE_STRETCHES) if each.start >= self._wide_from]
            trouble = [stretches.around(time, affordable_ns / len(times)) for time in times]
            chosen = [*worst, stretches.around(bench.end), *trouble]
        elif times:
            chosen = [stretches.around(times[-1])]
        else:
            # Where a stall is the worst, the largest batch must be measured too, or the model would never learn of it.
            chosen = [*stretches.worst(0, 1), *([stretches.busiest()] if bench.model.costs.stalls else [])]
        # The model may rank the stretches otherwise at this value, but it must pass where the next higher one failed.
        time = self.results[self.failed].failure if self.failed in self.results else None
        if time is not None and not any(each.start <= time <= each.end for each in chosen):
            chosen += [stretches.around(time), stretches.between(time - 2 * bench.max_lag_ns * load.speed, time)]
        return chosen
