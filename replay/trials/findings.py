"""From the trials to a verdict: its figures, and the sentences that say what they rest on."""

import math
from dataclasses import dataclass, replace

import numpy as np

from replay.measure.costs import Growth, Load
from replay.measure.verdict import Capacity, timestamp, trials_frame, with_busiest, with_lag
from replay.measure.wording import format_factor, format_moment, format_step
from replay.times.durations import format_duration
from replay.trials.bench import Bench
from replay.trials.judgement import Judgement
from replay.trials.margin import RUN_TO_RUN, is_in_doubt
from replay.trials.result import Result, paced_in
from replay.trials.search import RESOLUTION, Search

_NOTABLE_SHARE = 0.05
"""Of `max_lag`. Smaller effects are counted, but not mentioned."""
_BUSY_SHARE = 0.3


@dataclass
class Findings:
    bench: Bench
    judgement: Judgement
    volume: Search | None = None
    speed: Search | None = None
    volume_error: Exception | None = None
    has_learnt_history: bool = False
    was_interrupted: bool = False

    def capacity(self) -> Capacity:
        bench, judgement = self.bench, self.judgement
        keeps_up = judgement.keeps_up
        doubt = "Ctrl-C came before the trials could tell." if self.was_interrupted else judgement.doubt
        verdict = Capacity(
            bench.max_lag_ns,
            measured=True,
            keeps_up=keeps_up,
            reason=doubt if keeps_up is None else None,
            headroom=float(bool(keeps_up)),
            headroom_is_lower_bound=True,
            was_interrupted=self.was_interrupted,
        )
        if not bench.judged:
            return verdict
        verdict = self._with_limits(self._with_lag(verdict))
        notes = [
            self._edge(verdict),
            *self._growth(),
            self._extended(),
            self._hurried(verdict),
            self._unused(verdict),
            *bench.consumer_notes(),
            self._noise(),
            self._cold(),
            self._other_load(),
            self._coverage(verdict),
            self._cost(),
        ]
        trials = trials_frame([self._row(result) for result in bench.judged], bench.zone)
        return replace(verdict, trials=trials, notes=tuple(filter(None, notes)))

    def _row(self, result: Result) -> tuple[object, ...]:
        start, end = (self.bench.origin + round(each) for each in (result.paced[0][0], result.paced[-1][1]))
        return result.load.speed, result.load.volume, start, end, result.passed, round(result.worst_lag), result.wall_ns

    def _moment(self, time: float) -> str:
        return format_moment(timestamp(self.bench.origin + round(time), self.bench.zone))

    def _with_lag(self, verdict: Capacity) -> Capacity:
        bench, results = self.bench, self.judgement.results
        failed = [result for result in results if result.failure is not None]
        widest = max(failed or results, key=lambda result: result.row_lags.rows.sum())
        clocks, lags = (np.concatenate([getattr(result, name) for result in results]) for name in ("clocks", "lags"))
        order = clocks.argsort(kind="stable")
        verdict = with_lag(verdict, widest.row_lags, bench.origin + clocks[order], lags[order], bench.zone)
        step = max(results, key=lambda result: result.worst_lag).slowest_step
        label, line = bench.steps[widest.profile["Step"][0] if step is None else step]
        return replace(
            verdict,
            fails_at=timestamp(bench.origin + round(self._first_failure(failed)), bench.zone)
            if verdict.keeps_up is False
            else None,
            peak_memory_bytes=max(result.peak_memory_bytes for result in results),
            bottleneck=label,
            bottleneck_line=line,
            coverage=self._share_paced(),
            profile=widest.profile,
        )

    def _first_failure(self, failed: list[Result]) -> float:
        """Growth passes the limit somewhere between the stretches, and only the model can say where."""
        bench, first = self.bench, min(failed, key=lambda result: result.failure or 0)
        whole_run = bench.model.run(first.load)
        cycle = whole_run.first_past(bench.max_lag_ns) if first.is_projected and bench.model.costs.growth else None
        return min(first.failure or 0, math.inf if cycle is None else whole_run.clock[cycle])

    def _share_paced(self) -> float:
        arrivals = self.bench.model.arrivals
        paced = np.array(paced_in(self.judgement.results)).reshape(-1, 2)
        edges = arrivals.times.searchsorted(paced, "right")
        edges[:, 0] *= paced[:, 0] > 0  # the first cycle takes the rows at the origin too
        return float(np.diff(arrivals.running_rows[edges]).sum() / arrivals.running_rows[-1])

    def _with_limits(self, verdict: Capacity) -> Capacity:
        bench, volume, speed = self.bench, self.volume, self.speed
        if volume is None or speed is None:
            return verdict
        is_found = speed.has_found_edge and not bench.is_rate_in_doubt
        is_unlimited = speed.passed >= bench.model.all_at_once
        largest = bench.largest_batch
        verdict = replace(
            verdict,
            headroom=volume.passed if volume.has_found_edge else self._surely_passed(volume.passed),
            headroom_is_lower_bound=not volume.has_found_edge or self._is_extended or bench.is_rate_in_doubt,
            max_speed=math.inf if is_unlimited else speed.passed or None if is_found else None,
            safe_speed=None if is_found or is_unlimited else speed.passed or None,
            rows_per_second=None if self._growth() else bench.model.steady_rows_per_second(bench.max_lag_ns, largest),
        )
        return with_busiest(verdict, bench.model, bench.origin, bench.zone)

    def _surely_passed(self, volume: float) -> float:
        """A volume that has only just passed may be at the edge, and so is no lower bound."""
        lag = max((each.worst_lag for each in self.bench.judged if each.load == Load(volume=volume)), default=0)
        return max(volume / max(RUN_TO_RUN * lag / self.bench.max_lag_ns, 1), float(volume >= 1))

    def _edge(self, verdict: Capacity) -> str | None:
        search = self.volume
        if self.volume_error is not None:
            error = f"{type(self.volume_error).__name__}: {str(self.volume_error).partition('\n')[0].rstrip('.')}."
            remedy = (
                "It must take the copies' keys, such as IBM~2, or do without new_keys=."
                if self.bench.has_new_keys
                else "If it needs distinct rows, name their keys with new_keys=, or add that table with volume=1."
            )
            return f"At another volume the query raised {error} {remedy}"
        if search is None:
            return None
        cause = "Ctrl-C" if self.was_interrupted and search.ended_by == "time" else f"the {search.ended_by} limit"
        if search.failed == math.inf:
            return None if search.ended_by == "range" else f"The search met {cause} before the query failed."
        if self.bench.is_rate_in_doubt:
            return "The consumer's commits are too far apart to show more. Have it commit more often."
        result = search.results.get(search.failed)
        if result is None or result.failure is None or result.slowest_step is None or not search.passed:
            return None
        step = format_step(*self.bench.steps[result.slowest_step])
        fell = "may fall" if self._is_extended else "fell"
        sentence = f"At {format_factor(search.failed)} the volume it {fell} behind at {self._moment(result.failure)}"
        sentence += "." if self.bench.steps[result.slowest_step][0] == verdict.bottleneck else f", mostly in {step}."
        is_rough = search.failed > search.passed * RESOLUTION**2
        return sentence + (f" The search met {cause} before it could narrow that down." if is_rough else "")

    def _growth(self) -> list[str]:
        """Of each growth that matters at the headroom, by the end of the recording."""
        bench = self.bench
        growth = bench.model.costs.growth
        if not growth:
            return []
        load = replace(
            self.judgement.load, volume=max(self.volume.passed if self.volume else 0, self.judgement.load.volume)
        )
        run = bench.model.run(load)
        return [
            self._grows(each)
            for each, history in zip(growth, run.histories[-1], strict=True)
            if each.cost(history, run.rows.max() * each.rows_per_row) > _NOTABLE_SHARE * bench.max_lag_ns
        ]

    def _grows(self, growth: Growth) -> str:
        history = "the number of calls" if growth.by_calls else "the rows that it has had"
        counted = any(result.is_projected for result in self.bench.results)
        return f"The cost of {format_step(*self.bench.steps[growth.step])} grows with {history}." + (
            " Lag includes the cost that it would have reached in a whole run." if counted else ""
        )

    @property
    def _is_extended(self) -> bool:
        """Whether the trials at the edge were charged for a history that they did not run."""
        search = self.volume
        if search is None or not is_in_doubt(self.bench):
            return False
        edge = [search.results[value] for value in (search.passed, search.failed) if value in search.results]
        return any(result.is_projected for result in edge)

    def _extended(self) -> str | None:
        if not self._is_extended:
            return None
        return (
            "The headroom errs low, since trials could not run its whole history: the cost that follows the history is"
            " charged with a margin. To measure it, raise time_limit, or set start and end."
        )

    def _hurried(self, verdict: Capacity) -> str | None:
        if self.has_learnt_history or verdict.headroom <= 1:
            return None
        return (
            "Trials had no room to look for rare work or state that follows the volume, which would lower the headroom."
            " Raise time_limit, or set start and end."
        )

    def _unused(self, verdict: Capacity) -> str | None:
        called = {step for result in self.bench.results for step in result.profile.query("Calls > 0")["Step"]}
        unused = [step for number, step in enumerate(self.bench.steps) if number not in called]
        unused = [step for step in unused if not step[0].startswith("timers(")]  # a process need set none
        if not (unused and verdict.keeps_up):
            return None
        return f"No rows reached {format_step(*unused[0])}, so its cost is not in these figures."

    def _noise(self) -> str | None:
        noise = self.judgement.noise
        if noise is None or noise.failure is None:
            return None
        return (
            f"One trial measured a lag of {format_duration(noise.worst_lag)} at {self._moment(noise.failure)}, which"
            " two more did not. It is put down to warm-up or a busy machine."
        )

    def _cold(self) -> str | None:
        bench = self.bench
        is_notable = bench.cold_ns > _NOTABLE_SHARE * bench.max_lag_ns
        return (
            f"Lag includes {format_duration(bench.cold_ns)} that a cycle loses after a real sleep."
            if is_notable
            else None
        )

    def _other_load(self) -> str | None:
        if self.bench.ran_beside_another:
            return "Another simulation was running in this process, and slowed the trials. Stop it and measure again."
        if (share := self.bench.budget.share_of_other_processes()) > _BUSY_SHARE:
            return f"Other processes kept {share:.0%} of the cores busy, so the figures may be low and unsteady."
        return None

    def _coverage(self, verdict: Capacity) -> str:
        results = self.judgement.results
        paced = paced_in(results)
        if verdict.coverage == 1:
            covered = "Trials paced the whole recording"
        elif len(paced) == 1 and paced[0][0] == 0:
            covered = f"Trials paced the recording up to {self._moment(paced[0][1])}"
        else:
            share = f"{verdict.coverage:.0%}" if (verdict.coverage or 0) >= 0.01 else "under 1%"
            end = ", the end" if paced[-1][1] >= self.bench.end else ""
            had = (
                max(float(result.samples.history_volume[-1:].sum()) for result in results) / self.judgement.load.volume
            )
            rest = "the rest" if had > 0.99 else f"a share of the rest ({had:.0%} of all rows)"
            covered = f"Trials paced {share} of the rows (the start, the worst stretches{end}), and ran {rest} in bulk"
        if not (stretches := self.volume.held_on if self.volume else []):
            return f"{covered}."
        worst = "the worst stretch" if len(stretches) == 1 else f"the {len(stretches)} worst stretches"
        is_whole = stretches == [(0, self.bench.end)]
        return f"{covered}. The headroom held on {'all of it' if is_whole else worst}."

    def _cost(self) -> str:
        bench = self.bench
        trials, spent = len(bench.judged), format_duration(bench.budget.spent_ns)
        again = "; your functions were called again in each" if bench.calls_user_code else ""
        took = "Ctrl-C came after" if self.was_interrupted else "That took"
        return f"{took} {trials} trial{'s' * (trials != 1)} and {spent}{again}."
