"""Trials on workers. They are started once, and build the query afresh for each trial."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from replay.measure.arrivals import Arrivals
from replay.measure.paced_model import PacedModel
from replay.run.opened import Opened
from replay.simulation import QueryFunction
from replay.sources.feed import Feed
from replay.sources.volume import VolumeFeed
from replay.trials.bench import Bench
from replay.trials.simulations import TrialSimulation
from replay.trials.trial import Trial
from replay.workers import crew
from replay.workers.driver import PartitionedSimulation
from replay.workers.folders import Folders
from replay.workers.run import packed


class _Simulation(TrialSimulation, PartitionedSimulation):
    _open = PartitionedSimulation._open  # which has its own way to open each source once

    def _at_volume(self, feed: Feed, own_volume: float | None) -> VolumeFeed:
        return super()._at_volume(self._of_times(feed), own_volume)

    def weighted(self, arrivals: Arrivals, window_ns: int) -> Arrivals:
        """Each table keeps its total, but its rows count for more at times when one worker gets more of them."""
        rows, rows_before = arrivals.rows.copy(), arrivals.rows_before.copy()
        for table, survey in enumerate(self._surveys):
            if survey.buckets is not None and (is_own := arrivals.tables == table).any():
                starts, shares = survey.skew(self._owners, window_ns)
                windows = (starts - float(self.loop.log.origin)).searchsorted(arrivals.times[is_own], "right") - 1
                running = (rows[is_own] * shares[np.maximum(windows, 0)]).cumsum()
                running = np.rint(running * arrivals.table_rows[table] / running[-1]).astype(np.int64)
                rows[is_own] = np.diff(running, prepend=0)
                rows_before[is_own] = running - rows[is_own]
        return replace(arrivals, rows=rows, rows_before=rows_before)


class PartitionedBench(Bench):
    """A cycle waits for its busiest worker, so a burst in one key can be worse than a larger one in many."""

    def _set_up_model(self, sim: TrialSimulation, trial: Trial) -> None:
        super()._set_up_model(sim, trial)
        assert isinstance(sim, _Simulation)
        # At the limit a cycle holds this much time, since a row waits out one cycle and is done in the next.
        self._weighted = sim.weighted(self.model.arrivals, max(self.max_lag_ns // 2, 1))

    @property
    def _ranking_model(self) -> PacedModel:
        return replace(self.model, arrivals=self._weighted)


class PartitionedTrials:
    def __init__(
        self, query: QueryFunction, by: object, workers: object, options: Mapping[str, Any], held: ExitStack
    ) -> None:
        """The workers end with `held`."""
        packed_query, self._by, self._workers = packed(query, by, workers, options)
        self._query, self._opened = query, Opened[Any]()
        self._latest: _Simulation | None = None
        self._memory_bytes = 0
        self._built(**options)  # a refusal need not wait for the workers
        self._crew = held.enter_context(crew.ray_crew(self._workers))
        self._crew.load(packed_query)

    def _built(self, **options: Any) -> _Simulation:
        folders = Folders(self._workers, are_kept=False)
        sim = _Simulation(self._query, self._opened, by=self._by, folders=folders, surveys=self._opened, **options)
        sim.check()
        return sim

    def __call__(self, _: object, **options: Any) -> TrialSimulation:
        sim = self._latest = self._built(**options)
        sim.hand_to(self._crew)
        return sim

    def memory_bytes(self) -> int:
        if self._latest is None or self._latest.can_call:
            self._memory_bytes = sum(self._crew.call("memory_bytes"))
        return self._memory_bytes

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(sum(process.cpu_times()[:2]) for process in self._crew.processes)
        return 0.0
