"""Runs trials of one query, and holds the model that is fitted to them. The model only says where to look."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from replay.errors import QueryError
from replay.measure.arrivals import Arrivals
from replay.measure.costs import Costs, Load, Stall
from replay.measure.paced_model import ModelRun, PacedModel, highest
from replay.measure.verdict import LEAST_LOAD
from replay.measure.wording import format_factor
from replay.outputs.commits import Commits
from replay.outputs.outlets import Outlet
from replay.run.opened import Opened
from replay.run.process import is_any_simulation_running
from replay.sources.volume import MOST_VOLUME
from replay.trials.bridge import Bridge
from replay.trials.budget import Budget, OutOfTime, overhead_ns
from replay.trials.fitting import fit_cycles, fit_slowest_steps
from replay.trials.result import Result
from replay.trials.simulations import Build, TrialSimulation
from replay.trials.stalls import STEADY, believed_stalls, calls_between, stalls_in
from replay.trials.step_costs import StepCost
from replay.trials.stretches import Stretch, Stretches
from replay.trials.trial import Trial
from replay.trials.unplayed import Unplayed

REACH = 10
"""Batches are at most so many times the largest measured, since one cycle cannot be cut short."""
_FEWEST_ROWS = 3
_FEW_JUMPS, _FEW_LAGS, _MOST_SEARCH_SHARE = 4, 9, 0.4
"""What is kept for the search. A trial at the edge takes a jump, and `max_lag` or two."""
_COLLECTED_FROM_ROWS = 200_000
"""Garbage is collected before a trial once earlier ones have released so many rows."""
_SLEPT_CYCLES, _SLEPT_SHARE = 10, 0.03
"""The most cycles that are run with real sleeps, and the most of the time limit that they take."""
_SATURATING_SHARE, _FIRST_MARGIN = 0.2, 1.5
"""To measure a consumer: the share of the time left, and the first rate as a multiple of the busiest."""
_SMALL_SHARE = 0.01
"""A table is small if it has at most this share of the rows, and they take at most this share of the time limit."""


class Bench:
    def __init__(self, build: Build, options: dict[str, Any], budget: Budget, max_lag_ns: int) -> None:
        self.budget, self.max_lag_ns = budget, max_lag_ns
        self._build, self._options, self._opened = build, options, Opened[Any]()
        self.results: list[Result] = []
        """Of every run, also those that only bridge."""
        self._rows_uncollected = math.inf
        self.cold_ns, self.ran_beside_another = 0, False
        self.query_error: Exception | None = None
        """What the query raised in the latest trial."""
        self.step_costs: dict[int, StepCost] = {}
        self.commits: dict[int, Commits] = {}
        """By step: what all trials have learnt of each consumer that commits."""
        self._idle_waits: dict[int, int] = {}
        """By step, for each that sends rows to another system."""
        self.needed_tables: set[int] = set()
        """Those whose earlier rows have been seen to decide how much work later rows make."""
        self.jump_ns = 0.0
        """What it takes to cross the recording with no rows but those of the kept tables. Timers still fire."""
        self.probe_ns = self.surveyed_row_ns = 0.0
        """What the latest probe took, and a row of the bulk crossing that looked for rare work."""
        self._guess = 1.0
        self.lead_in_ns = 0.0
        """How far back from a stretch all rows are released, since they make its cycles slower."""
        self.model: PacedModel
        """From the first trial on."""

    @contextmanager
    def trial(self, load: Load, *, preload_volume: float = 1) -> Iterator[Trial]:
        """Its result is the last of `results` once the block ends, also by Ctrl-C."""
        self.budget.check()
        self.ran_beside_another |= is_any_simulation_running()
        if self._rows_uncollected > _COLLECTED_FROM_ROWS:  # earlier runs' state must not weigh on this trial
            self._rows_uncollected = 0
            gc.collect()
        sim = self._build(self._opened, **self._options, volume=load.volume)
        self.budget.activity = f"trial {len(self.judged) + 1}: " + (
            f"{format_factor(load.volume)} the volume" if load.volume != 1 else f"{format_factor(load.speed)} real time"
        )
        self.table_rows = np.array([feed.recording.rows for feed in sim.loop.feeds])
        """With the history before `start`."""
        trial = Trial(sim, load, self.budget, self.max_lag_ns, self.cold_ns, self.kept_tables, preload_volume)
        if not self.results:
            self._set_up_model(sim, trial)
        elif len(trial.steps) != len(self.steps):
            raise QueryError("query(sim) built other steps than it did before. Trials need the same query each time.")
        self._prime_senders(trial)
        try:
            with sim.loop.query.interrupts:
                trial.begin()
                yield trial
                trial.finish()
        except KeyboardInterrupt:
            trial.interrupted()
            self.results.append(trial.result())
            raise
        finally:
            trial.close()
            self._idle_waits = {step: outlet.sender.idle_wait_ns for step, outlet in trial.senders.items()}
            self.query_error = trial.query_error
            self._rows_uncollected += trial.rows
        self.results.append(result := trial.result())
        self.budget.charge(result.effort_ns - result.wall_ns)

    def _prime_senders(self, trial: Trial) -> None:
        """Tell them what earlier trials have learnt of their other sides.

        Commits may be further apart than `max_lag`. Only a consumer's rate then tells its lag, so that comes first.
        """
        senders = {step: outlet.sender for step, outlet in trial.senders.items()}
        new = {step: sender.commits for step, sender in senders.items() if sender.commits and step not in self.commits}
        self._idle_waits = self._idle_waits or dict.fromkeys(senders, 0)
        self.commits |= new
        if new:
            times, rows = self.model.arrivals.times, self.model.arrivals.running_rows * trial.load.volume
            busiest = (rows[times.searchsorted(times + self.max_lag_ns)] - rows[:-1]).max()
            for each in new.values():  # a backlog cannot be taken back, so begin near what the consumer must manage
                each.first_rows_per_second = _FIRST_MARGIN * busiest * 1e9 / self.max_lag_ns
            allowance_ns = _SATURATING_SHARE * self.budget.left_ns
            with self.trial(trial.load) as tuned:
                tuned.saturate(lambda: tuned.effort_ns > allowance_ns or all(each.is_known for each in new.values()))
            self.results.pop()
        for step, sender in senders.items():
            if (commits := self.commits.get(step)) is None:
                sender.delay_ns = self._idle_waits[step]
            else:
                commits.begin()
                sender.commits = commits

    def _set_up_model(self, sim: TrialSimulation, trial: Trial) -> None:
        loop, period_ns = sim.loop, sim.settings.target_cycle_ns
        self.origin, self.zone, self.end = loop.log.origin, loop.log.zone, trial.end
        self.steps = [(step.label, step.origin.place) for step in trial.steps]
        self.has_operators = len(loop.query.data.graph.nodes) > len(loop.feeds)
        self.has_new_keys = bool(sim.settings.new_keys)
        self._may_grow = [not step.cost_follows_batch for step in trial.steps]
        # An operator's arrays double now and then, but a sink holds one buffer, however many rows it has had.
        self._stalls_may_grow = [not (isinstance(step, Outlet) and step.cost_follows_batch) for step in trial.steps]
        self.most_rows = self.budget.most_batch_bytes / max(feed.row_bytes for feed in loop.feeds)
        arrivals = Arrivals.read(loop.log, loop.feeds, self.origin + self.end, period_ns, self.budget.check)
        if not len(arrivals.times):
            raise QueryError("The tables have no rows to replay. Check them, and start and end.")
        has_new_keys = [sim.has_new_keys(table) for table in range(len(loop.feeds))]
        self._keyed_history_rows = (self.table_rows - arrivals.table_rows) * has_new_keys
        self.model = PacedModel(
            arrivals, Costs.none(len(loop.feeds)), period_ns, sim.settings.skip_gaps, tuple(loop.own_volumes)
        )

    @property
    def judged(self) -> list[Result]:
        return [result for result in self.results if result.paced]

    @property
    def kept_tables(self) -> set[int]:
        """Those of which trials leave out no row. A small one is often reference data, which later rows look up."""
        is_small = self.table_rows <= _SMALL_SHARE * self.table_rows.sum()
        if hasattr(self, "model"):
            is_small &= self.table_rows * self.model.costs.per_row <= _SMALL_SHARE * self.budget.limit_ns
        return self.needed_tables | set(np.flatnonzero(is_small).tolist())

    @property
    def calls_user_code(self) -> bool:
        return any(label.startswith(("subscribe", "map_batches", "process")) for label, _ in self.steps)

    @property
    def may_depend_on_history(self) -> bool:
        return any(self._may_grow)

    @property
    def is_rate_in_doubt(self) -> bool:
        """Whether lag may be much too high, since a consumer commits seldom and was never seen with a backlog."""
        return any(not each.is_measured and each.interval_ns > self.max_lag_ns / 2 for each in self.commits.values())

    def consumer_notes(self) -> list[str]:
        notes = [
            note
            for step, commits in self.commits.items()
            for note in commits.notes(f"The group of {self.steps[step][0]}")
        ]
        sent = "Groups got only the paced stretches, so these figures leave out any cost that grows with history."
        return notes + [sent] * bool(notes)

    @property
    def least_volume(self) -> float:
        """A lower one would leave no rows, and pass by doing nothing."""
        rows = self.model.arrivals.table_rows
        return float(np.clip(_FEWEST_ROWS / rows.max(), LEAST_LOAD, 1))

    @property
    def most_volume(self) -> float:
        """A trial cannot be cut short while it loads the rows before `start`, so their copies must be few enough."""
        copied_rows = self._keyed_history_rows[list(self.kept_tables)].sum()
        return float(np.clip(self.most_rows / copied_rows, 1, MOST_VOLUME)) if copied_rows else MOST_VOLUME

    @property
    def largest_batch(self) -> float:
        return float(max((result.samples.rows.sum(axis=1).max(initial=1) for result in self.results), default=1))

    def _bulk_batch(self) -> tuple[float, float]:
        """Its rows and its time: the largest measured, or a larger one within reach that takes at most `max_lag`."""
        mix, costs = self.model.arrivals.table_rows, self.model.costs
        sizes = self.largest_batch * np.geomspace(1, REACH, 8)
        batches = np.outer(sizes, mix / mix.sum())
        nanos = costs.of_batches(batches) + costs.queue.of_batches(batches)
        best = np.flatnonzero((nanos <= self.max_lag_ns) & (sizes <= self.most_rows / 4)).max(initial=0)
        return sizes[best], nanos[best]

    @property
    def bulk_row_ns(self) -> float:
        """What a row takes in a large batch: by the model, or as it was measured with the stalls among the rows."""
        rows, nanos = self._bulk_batch()
        return float(max(nanos / rows, self.surveyed_row_ns, overhead_ns(0, 1, 1)))

    def cycle_ns(self, volume: float) -> float:
        """What a paced cycle usually takes."""
        costs, work = self.model.costs, self.model.run(Load(volume=volume)).work
        return float(np.median(work) + costs.between + costs.queue.idle_wait + overhead_ns(1, 0, volume))

    def affordable_volume(self, share: float) -> float:
        """The one at which crossing the recording in bulk takes this share of the time that is left."""
        return float(share * self.budget.left_ns / self.bulk_row_ns / self.model.arrivals.running_rows[-1])

    def require_spare_time(self) -> None:
        """For a run that only informs the search, and must leave it the time for a few trials."""
        search_ns = min(_FEW_LAGS * self.max_lag_ns, _MOST_SEARCH_SHARE * self.budget.limit_ns)
        if self.budget.left_ns < max(_FEW_JUMPS * self.jump_ns, search_ns + self.probe_ns):
            raise OutOfTime

    def guess_headroom(self, *, with_stalls: bool = True) -> float:
        model = self.model if with_stalls else self.model.with_costs(growth=self.model.costs.growth, stalls=())

        def passes(volume: float) -> bool:
            return model.run(Load(volume=volume)).worst_lag + self.cold_ns <= self.max_lag_ns

        self._guess = highest(passes, self._guess, self.least_volume, self.most_volume)
        return self._guess

    def model_passes(self, load: Load) -> bool:
        return self.model.run(load).worst_lag + self.cold_ns <= self.max_lag_ns

    @property
    def _ranking_model(self) -> PacedModel:
        return self.model

    def stretches(self, load: Load) -> Stretches:
        return Stretches(self._ranking_model, load, self.max_lag_ns, self.lead_in_ns, self.bulk_row_ns)

    def bridge(self, trial: Trial, allowance_ns: float, **options: Any) -> Bridge:
        trial.keep(self.kept_tables)  # the first trial began before any cost was known
        return Bridge(
            trial,
            self.model.arrivals,
            allowance_ns,
            period_ns=self.model.period_ns,
            most_rows=self.most_rows / 4,
            **options,
        )

    def cross_in_bulk(self, trial: Trial, until: float) -> None:
        """With all rows."""
        arrivals, rows = self.model.arrivals, self._bulk_batch()[0] / trial.load.volume
        first, stop = arrivals.running_rows[arrivals.times.searchsorted([trial.now, until], "right")]
        for time in arrivals.times[arrivals.running_rows.searchsorted(np.arange(first, stop, rows)[1:]) - 1]:
            trial.step_to(time, 1)
        trial.step_to(until, 1)

    def play(self, trial: Trial, bridge: Bridge, stretch: Stretch, whole_run: ModelRun) -> float:
        """Bridge to a stretch and pace it. Returns the effort that the pacing took."""
        if (start := trial.on_schedule(stretch.start)) > trial.now:
            trial.drain()  # which is no cost of the bridge
            bridge.to(min(stretch.warm_from, start))
            self.cross_in_bulk(trial, start)
        effort_ns = trial.effort_ns
        if trial.now < stretch.end:
            lacks_history = trial.history_volume < 0.9 * trial.load.volume
            stall_volume = trial.load.volume if lacks_history else None
            costs = self.model.costs
            trial.pace(stretch.end, Unplayed(trial.steps, self.step_costs, costs, whole_run, trial.now, stall_volume))
        return trial.effort_ns - effort_ns + self.model.costs.queue.idle_wait

    def attempt(
        self,
        load: Load,
        stretches: Sequence[Stretch],
        *,
        through: float = 0,
        bridging_ns: float = 0,
        **bridging: Any,
    ) -> Result:
        """A trial of these stretches, which then bridges on `through` a time."""
        whole_run = self.model.run(load)
        with self.trial(load) as trial:
            bridge = self.bridge(trial, bridging_ns, **bridging)
            for stretch in sorted(stretches):
                self.play(trial, bridge, stretch, whole_run)
            bridge.to(through)
        result = self.results[-1]
        self.learn_costs()
        if result.passed and any(stretch.lacks_backlog for stretch in stretches):
            # A backlog that builds slowly shows in no short stretch, but the costs just measured tell where it leads.
            whole_run = self.model.run(load)
            if (cycle := whole_run.first_past(self.max_lag_ns - self.cold_ns)) is not None:
                result.failure, result.is_projected = whole_run.clock[cycle], True
        return result

    def learn_costs(self, under_way: Trial | None = None) -> None:
        """Fit the model to the cycles of all runs, with those of a trial that has not ended."""
        runs = [result.samples for result in self.results] + ([under_way.samples()] if under_way else [])
        costs = fit_cycles(runs, self.model.costs, self.step_costs, self.commits, self._idle_waits)
        self.model = replace(self.model, costs=costs)

    def learn_steps(self, results: Sequence[Result]) -> None:
        """Look for growth and stalls in runs that released the history."""
        self.step_costs = fit_slowest_steps(results, self._may_grow, ignored=self.commits)
        self.model = self.model.with_costs(
            growth=tuple(each for cost in self.step_costs.values() for each in cost.growth),
            stalls=tuple(
                each if self._stalls_may_grow[step] else replace(each, scaling=STEADY)
                for step, cost in self.step_costs.items()
                for each in believed_stalls(results, step, cost, self.max_lag_ns)
            ),
        )
        self.learn_costs()

    def stalls_in(self, result: Result) -> list[Stall]:
        """Those that may be noise too, the longest first."""
        found = [
            each for step, cost in self.step_costs.items() for each in stalls_in(result, step, cost, self.max_lag_ns)
        ]
        return sorted(found, key=lambda stall: -stall.nanos)

    def cycles_between_stalls(self, result: Result) -> float:
        """The most that it takes for a step to stall on a count of its calls; 0 if none does."""
        is_called = result.samples.step_rows[result.samples.is_paced] > 0
        return max(
            (
                calls_between(result, stalls_in(result, step, cost, self.max_lag_ns), step) / is_called[:, step].mean()
                for step, cost in self.step_costs.items()
                if is_called[:, step].any()
            ),
            default=0,
        )

    def measure_cold_cycles(self) -> None:
        """Run the first trial's first cycles again, really sleeping before each, and add what that costs to all lag."""
        first = self.results[0]
        cycles = min(_SLEPT_CYCLES, int(_SLEPT_SHARE * self.budget.limit_ns / self.model.period_ns), len(first.lags))
        if cycles < 3:
            return
        with self.trial(first.load) as trial:
            overslept = trial.sleep_between(cycles)
        cold = self.results.pop().samples.nanos
        if not (shared := min(len(cold), len(first.samples.nanos))):
            return
        self.cold_ns = round(
            max(np.median(cold[:shared] - first.samples.nanos[:shared]), 0) + max(np.median(overslept), 0)
        )
        first.lags += self.cold_ns
        first.row_lags = replace(first.row_lags, nanos=first.row_lags.nanos + self.cold_ns)
        if (is_late := first.lags > self.max_lag_ns).any():
            first.failure = first.clocks[is_late.argmax()]
