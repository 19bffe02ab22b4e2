"""Decides whether a query keeps up at one load, over as much of the recording as the time allows."""

import math
from contextlib import suppress

from replay.measure.costs import Load, Stall
from replay.times.durations import format_duration
from replay.trials.bench import Bench
from replay.trials.budget import OutOfTime
from replay.trials.margin import passes_with_margin
from replay.trials.result import Interval, Result, is_inside, paced_in
from replay.trials.stretches import Stretch, Stretches

# Shares of the time that is left when a trial begins: for pacing the whole recording, for each part of that
# before the costs are fitted again, for the worst stretches, and for the rows between them.
_WHOLE, _OPENING, _STRETCHES, _BRIDGES = 0.5, 0.04, 0.06, 0.14
_FIRST_STRETCHES, _LATER_STRETCHES = 12, 3
_MOST_FOLLOW_UPS = 3
_COUNTS = 1.2
_SERIOUS_SHARE = 0.25
"""A stall of this share of `max_lag` must be paced, since with a burst it may be too much."""
_MORE_TIME = "Raise time_limit, or set start and end."
_MAY_GROW = f"A cost grows with the history, and may pass the limit in a whole run. {_MORE_TIME}"


class Judgement:
    def __init__(self, bench: Bench, load: Load) -> None:
        self._bench, self.load = bench, load
        self.results: list[Result] = []
        """The trials that count, which leaves out a failure that did not come again."""
        self.noise: Result | None = None
        self.keeps_up: bool | None = None
        self.doubt = f"The time limit came before the first trial was done. {_MORE_TIME}"
        self._bridging_ns = _BRIDGES * bench.budget.left_ns
        self._growth_tried: set[object] = set()

    def decide(self) -> None:
        bench = self._bench
        try:
            self._explore()
        finally:  # Ctrl-C leaves the cycles so far to report
            self.results += bench.results[:1]
        if self.results[0].passed is None:
            return
        with suppress(OutOfTime):
            bench.measure_cold_cycles()
        bench.learn_steps(self.results)
        for follow_ups_left in reversed(range(_MOST_FOLLOW_UPS + 1)):
            if self.results[-1].passed is False:
                self._try_again(self.results[-1])
            if any(result.passed is False for result in self.results):
                return
            if not (follow_ups_left and self._follow_up()):
                break
        self._conclude()

    def _explore(self) -> Result:
        """Pace from the start for as long as the whole recording promises to fit, and then only its worst stretches."""
        bench, load, left_ns = self._bench, self.load, self._bench.budget.left_ns
        with bench.trial(load) as trial:
            fits = True
            while fits and not trial.is_over:
                trial.pace(math.inf, effort_ns=trial.effort_ns + _OPENING * left_ns)
                with trial.on_hold():
                    bench.learn_costs(trial)
                    fits = trial.effort_ns + bench.stretches(load).whole(trial.now).effort_ns <= _WHOLE * left_ns
            overdraft_ns = (_WHOLE - _STRETCHES) * left_ns - self._bridging_ns - trial.effort_ns
            bridge = bench.bridge(trial, self._bridging_ns, overdraft_ns=overdraft_ns)
            allowance_ns, count = _STRETCHES * left_ns, _FIRST_STRETCHES
            last_ns = 2 * allowance_ns / count
            while not trial.is_over:
                with trial.on_hold():
                    bench.learn_costs(trial)
                    stretches = bench.stretches(load)
                    worst = stretches.worst(allowance_ns, count, after=trial.now, widened=True)
                    stretch = min([*(worst if allowance_ns > 0 else []), stretches.around(trial.end, last_ns)])
                allowance_ns, count = allowance_ns - bench.play(trial, bridge, stretch, stretches.run), count - 1
        return bench.results[-1]

    def _attempt(self, stretches: list[Stretch], in_short_steps: list[Interval], *, is_serious: bool) -> Result:
        """A serious doubt is worth the time to release every row again."""
        bench, left_ns = self._bench, self._bench.budget.left_ns
        self._growth_tried |= {each.kind for each in bench.model.costs.growth}
        result = bench.attempt(
            self.load,
            stretches,
            through=max([end for _, end in in_short_steps], default=0),
            bridging_ns=min(self._bridging_ns, left_ns / 4) if is_serious else _STRETCHES * left_ns,
            overdraft_ns=left_ns / 3 if is_serious else 0,
            in_short_steps=in_short_steps,
        )
        self.results.append(result)
        bench.learn_steps(self.results)
        return result

    def _try_again(self, failed: Result) -> None:
        """One noisy moment must not decide: try that moment again, and if it passes, the whole trial."""
        bench, limit_ns, time = self._bench, self._bench.max_lag_ns, failed.failure or 0
        self.doubt = f"One trial failed, and there was no time to see whether that comes again. {_MORE_TIME}"
        stretches = bench.stretches(self.load)
        again = [stretches.around(time), stretches.between(time - 2 * limit_ns * self.load.speed, time)]
        again += self._through_a_count(stretches)
        if is_expected := not bench.model_passes(self.load):
            again += stretches.worst(0, 1)
        # Where growth explains the failure, it stands in for the history.
        is_charged = is_expected and bool(bench.model.costs.growth)
        result = self._attempt(again, [], is_serious=not is_charged)
        if result.passed:  # a stall that comes with the number of calls needs all of them again
            self.results.append(result := self._explore())
        if result.passed is False and bench.is_rate_in_doubt:
            self.doubt = "The consumer's commits are too far apart to show its lag. Have it commit more often."
        elif result.passed is False and is_charged and result.is_projected and passes_with_margin(bench, self.load, -1):
            self.doubt = _MAY_GROW
        elif result.passed is False:
            self.keeps_up = False
        elif result.passed and len(result.lags) >= 0.9 * len(failed.lags):
            self.results.remove(failed)
            self.noise = failed
            bench.learn_steps(self.results)

    @property
    def _paced(self) -> list[Interval]:
        return paced_in(self.results)

    @property
    def _has_untried_growth(self) -> bool:
        return any(each.kind not in self._growth_tried for each in self._bench.model.costs.growth)

    def _follow_up(self) -> bool:
        """Try what the trials so far leave open, and say whether there was anything, and time for it."""
        bench = self._bench
        stretches, allowance_ns = bench.stretches(self.load), _STRETCHES * bench.budget.left_ns
        chosen = stretches.worst(allowance_ns, _LATER_STRETCHES)
        if self._has_untried_growth:  # the start again, since a machine that slowed down would look like growth
            chosen += [stretches.around(time, allowance_ns / 2) for time in (0, bench.end)]
        else:
            fails = not bench.model_passes(self.load)
            chosen = [
                each
                for each in chosen
                if (fails and each.lacks_backlog) or not is_inside(each.start, min(each.end, bench.end), self._paced)
            ]
        in_short_steps: list[Interval] = []
        stalls = self._open_stalls()[:_LATER_STRETCHES]
        is_serious = bool(stalls) and stalls[0].nanos > _SERIOUS_SHARE * bench.max_lag_ns
        if len(self.results) == 1 and (counted := self._through_a_count(stretches)):
            chosen, is_serious = chosen + counted, True
        for stall in stalls:
            stretch = stretches.between(stall.start, stall.end)
            if stretch.effort_ns <= max(allowance_ns / _LATER_STRETCHES, 3 * bench.max_lag_ns * is_serious):
                chosen.append(stretch)
            else:
                in_short_steps.append((stall.start, stall.end))
        if chosen or in_short_steps:
            with suppress(OutOfTime):
                return self._attempt(chosen, in_short_steps, is_serious=is_serious).passed is not None
        return False

    def _through_a_count(self, stretches: Stretches) -> list[Stretch]:
        """Bulk makes few calls, so a stall on every Nth is met with the whole history only in a stretch of N."""
        cycles = self._bench.cycles_between_stalls(first := self.results[0])
        return [stretches.last(_COUNTS * cycles)] if cycles and first.reached > first.paced[0][1] else []

    def _open_stalls(self) -> list[Stall]:
        """The longest first. After one trial, any, to see if they come again; later, the serious ones not yet paced."""
        bench = self._bench
        stalls = [*bench.stalls_in(self.results[-1]), *bench.model.costs.stalls, *self._slow_bridging()]
        if len(self.results) > 1:
            longest_paced = max(each.samples.nanos[each.samples.is_paced].max(initial=0) for each in self.results)
            least_ns, paced = max(_SERIOUS_SHARE * bench.max_lag_ns, 1.2 * longest_paced), self._paced
            stalls = [each for each in stalls if each.nanos > least_ns and not is_inside(each.start, each.end, paced)]
        by_place = {(each.start, each.end): each for each in sorted(stalls, key=lambda each: each.nanos)}
        return sorted(by_place.values(), key=lambda each: -each.nanos)

    def _slow_bridging(self) -> list[Stall]:
        """Bridging cycles far slower than their batches were sized for, whatever the fit makes of them."""
        stalls = []
        for result in self.results:
            samples = result.samples
            examined = [interval for other in self.results if other is not result for interval in other.examined]
            for cycle in (~samples.is_paced & (samples.nanos > self._bench.max_lag_ns / 2)).nonzero()[0]:
                if not is_inside(samples.start[cycle], samples.end[cycle], examined):
                    stalls.append(Stall(0, samples.start[cycle], samples.end[cycle], samples.nanos[cycle]))
        return stalls

    def _conclude(self) -> None:
        """No trial that counts has failed. That is a pass, unless something points to a failure elsewhere."""
        bench = self._bench
        whole_run, stalls = bench.model.run(self.load), self._open_stalls()
        worst = whole_run.clock[whole_run.lag.argmax()] if whole_run.worst_lag > bench.max_lag_ns else None
        if stalls and stalls[0].nanos > bench.max_lag_ns and not is_inside(stalls[0].start, stalls[0].end, self._paced):
            took = format_duration(stalls[0].nanos)
            self.doubt = f"A batch between the stretches took {took}, and there was no time to pace it. {_MORE_TIME}"
        elif worst is not None and not self._has_been_tried(min(worst, bench.end)):
            self.doubt = f"The costs point to a failure that there was no time to try. {_MORE_TIME}"
        elif any(result.is_projected for result in self.results) and not passes_with_margin(bench, self.load):
            self.doubt = _MAY_GROW
        else:
            self.keeps_up = True

    def _has_been_tried(self, time: float) -> bool:
        if is_inside(0, self._bench.end, self.results[0].paced):
            return True
        if self._bench.stretches(self.load).around(time).lacks_backlog:
            return False
        if self._bench.model.costs.growth:  # the first trial knew nothing of it
            return not self._has_untried_growth and is_inside(time, time, self.results[-1].paced)
        return is_inside(time, time, self._paced)
