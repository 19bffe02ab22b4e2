"""Trials on workers. They are started once, and build the query afresh for each trial."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from replay.run.opened import Opened
from replay.sources.feed import Feed
from replay.sources.volume import VolumeFeed
from replay.trials.simulations import Query, TrialSimulation
from replay.workers import crew
from replay.workers.driver import PartitionedSimulation
from replay.workers.folders import Folders
from replay.workers.run import packed


class _Simulation(TrialSimulation, PartitionedSimulation):
    _open = PartitionedSimulation._open  # which has its own way to open each source once

    def _at_volume(self, feed: Feed, own_volume: float | None) -> VolumeFeed:
        return super()._at_volume(self._of_times(feed), own_volume)


class PartitionedTrials:
    def __init__(self, query: Query, by: object, workers: object, options: Mapping[str, Any], held: ExitStack) -> None:
        """The workers end with `held`."""
        parcel, self._by, self._workers = packed(query, by, workers, options)
        self._query, self._opened = query, Opened[Any]()
        self._latest: _Simulation | None = None
        self._memory_bytes = 0
        self._built(**options)  # a refusal need not wait for the workers
        self._crew = held.enter_context(crew.ray_crew(self._workers))
        self._crew.load(parcel)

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
