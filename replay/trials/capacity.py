"""`replay.capacity`."""

import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from replay.clock.timer import SystemTimer
from replay.display.trial_progress import TrialProgress
from replay.errors import SettingError
from replay.measure.costs import Load
from replay.measure.forecast import no_room_for_work
from replay.measure.verdict import LEAST_LOAD, Capacity
from replay.run.process import stop_unreachable_runs
from replay.run.settings import positive_duration
from replay.simulation import AutoTuningSimulation, QueryFunction
from replay.times.durations import Duration
from replay.trials.bench import Bench
from replay.trials.budget import Budget, OutOfTime
from replay.trials.findings import Findings
from replay.trials.history import learn_history
from replay.trials.judgement import Judgement
from replay.trials.needed_tables import find_needed_tables
from replay.trials.search import Search
from replay.trials.simulations import Build, TrialSimulation

_HEADROOM_SHARE = 0.7
"""Of the time that is left after the trials at real time."""
_SPEED_SHARE = 0.2
"""Of the time limit. Lag is often flat in speed, where noise would keep a search going to no purpose."""


def capacity(
    query: QueryFunction,
    max_lag: Duration = "1s",
    time_limit: Duration = "60s",
    *,
    by: str | None = None,
    workers: int | None = None,
    **options: Any,
) -> Capacity:
    """Measure whether a query keeps up with a live feed, and at how many times the recorded volume.

    Each trial builds the query afresh and paces it, skipping the time that it would sleep. Your subscribers are
    therefore called again in every trial, with the same rows or copies of them. Sinks do their work and leave no
    file. Ctrl-C returns what is known so far.

    Args:
        query: A function that adds tables to the simulation that it is given, and builds on them. Create any state
            of your own inside it. Return the tables whose rows you would keep in production.
        max_lag: The longest that a row may take from when it is due until it is done.
        time_limit: How long the verdict may take. More time covers more of the recording.
        by, workers: Share the rows out by this column among so many processes, as `run_partitioned` does. The time
            to start them is not in `time_limit`.
        **options: Those of `AutoTuningSimulation`, such as `start`, `end` and `new_keys`, except `speed` and
            `volume`, which the trials set.

    Example:
        >>> _, trades = replay.sample_market(quotes=0, trades=2000)
        >>> timer = replay.testing.ManualTimer()  # leave this out to measure on the real clock
        >>> def query(sim):
        ...     sim.add_table(trades).subscribe(lambda batch: timer.advance(10_000_000 * len(batch)))
        >>> verdict = replay.capacity(query, timer=timer)
        >>> verdict.keeps_up, 10 < verdict.headroom < 100
        (True, True)
    """
    for name in ("speed", "volume"):
        if name in options:
            raise SettingError(
                f"capacity tries each {name} itself. Leave {name}= out, and read headroom and max_speed."
            )
    return _measure(query, Load(), max_lag, time_limit, {**options, "by": by, "workers": workers}, searches=True)


def judge(query: QueryFunction, load: Load, max_lag: Duration, time_limit: Duration, **options: Any) -> Capacity:
    """A verdict whose `keeps_up`, lag and trials are of this one load."""
    return _measure(query, load, max_lag, time_limit, options, searches=False)


def _measure(
    query: QueryFunction,
    load: Load,
    max_lag: Duration,
    time_limit: Duration,
    options: dict[str, Any],
    *,
    searches: bool,
) -> Capacity:
    if not callable(query):
        raise SettingError(
            f"capacity needs a function query(sim) that builds the tables, but got {type(query).__name__}."
        )
    max_lag_ns, limit_ns = positive_duration(max_lag, "max_lag"), positive_duration(time_limit, "time_limit")
    by, workers = options.pop("by", None), options.pop("workers", None)
    period_ns = AutoTuningSimulation(**options).settings.target_cycle_ns
    if max_lag_ns <= period_ns:
        if "target_cycle" in options:
            raise SettingError(no_room_for_work(max_lag_ns, period_ns))
        options["target_cycle"] = f"{max(max_lag_ns // 10, 1)}ns"
    stop_unreachable_runs()
    timer = options["timer"] = options.get("timer") or SystemTimer()
    with ExitStack() as held:
        build: Build = partial(TrialSimulation, query)
        crew, bench_type = None, Bench
        if by is not None or workers is not None:
            from replay.trials.partitioned import PartitionedBench, PartitionedTrials

            build = crew = PartitionedTrials(query, by, workers, options, held)
            bench_type = PartitionedBench
        progress = held.enter_context(TrialProgress(timer, options.pop("progress", None)))
        bench = bench_type(build, options, Budget(timer, limit_ns, progress.show, crew), max_lag_ns)
        findings = Findings(bench, Judgement(bench, load))
        try:
            with suppress(OutOfTime):
                findings.judgement.decide()
                if searches and findings.judgement.keeps_up is not None:
                    _search(bench, findings)
        except KeyboardInterrupt:
            findings.was_interrupted = True
    return findings.capacity()


def _search(bench: Bench, findings: Findings) -> None:
    keeps_up, budget = bool(findings.judgement.keeps_up), bench.budget
    find_needed_tables(bench, findings.judgement.results[0])
    findings.volume = Search(
        bench, lambda volume: Load(volume=volume), bench.least_volume, bench.most_volume, keeps_up=keeps_up
    )
    findings.speed = Search(bench, Load, LEAST_LOAD, math.ceil(bench.model.all_at_once), keeps_up=keeps_up)
    try:
        with suppress(OutOfTime):
            learn_history(bench, findings.judgement)
            findings.has_learnt_history = True
        findings.volume.run(_HEADROOM_SHARE * budget.left_ns)
    except Exception as error:
        if error is not bench.query_error:
            raise
        findings.volume_error = error  # the query ran on the recorded rows, so it is their copies that it cannot take
    findings.speed.run(min(_SPEED_SHARE * budget.limit_ns, budget.left_ns))
