"""The workers, as the driver calls them: all at once."""

import os
import pickle
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import psutil

from replay.errors import SettingError, StateError
from replay.workers.actor import Actor
from replay.workers.failures import WorkerFailure
from replay.workers.local_ray import await_end, connected, end_processes
from replay.workers.messages import arguments_for
from replay.workers.packing import PackedQuery

_START_SECONDS, _CLOSE_SECONDS = 120, 2


class Crew(Protocol):
    processes: list[psutil.Process]
    """Those of the workers on this machine."""

    def __len__(self) -> int: ...

    def load(self, packed_query: PackedQuery) -> None:
        """Give every worker the query and the options."""

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every `Worker`, and return their results. The first error is raised at once."""

    def note_children(self) -> None:
        """Remember the commands that workers have started, so that they can be ended even if their worker dies."""


class RayCrew:
    def __init__(self, ray: Any, actors: Sequence[Any]) -> None:
        self._ray, self.actors = ray, actors
        self.processes: list[psutil.Process] = []
        self._children: set[psutil.Process] = set()

    def __len__(self) -> int:
        return len(self.actors)

    def start(self) -> None:
        placing = [actor.place.remote() for actor in self.actors]
        if self._ray.wait(placing, num_returns=len(self), timeout=_START_SECONDS)[1]:
            raise StateError(
                f"Ray did not start {len(self)} workers within {_START_SECONDS} s. Each needs a free CPU: wait for the"
                " cluster's other jobs, or ask for fewer workers."
            )
        places = self._results(placing)
        for machine, process in places:
            with suppress(psutil.Error):  # a container may have this machine's name and process ids of its own
                if machine == socket.gethostname() and psutil.Process(process).cmdline()[0].startswith("ray::Actor"):
                    self.processes.append(psutil.Process(process))
        workers_on = Counter(machine for machine, _ in places)
        self._results(
            [actor.start.remote(workers_on[machine]) for actor, (machine, _) in zip(self.actors, places, strict=True)]
        )

    def load(self, packed_query: PackedQuery) -> None:
        stored = self._ray.put(packed_query)
        self._results([actor.load.remote(stored) for actor in self.actors])

    def call(self, method: str, *arguments: object) -> list[Any]:
        requests = (pickle.dumps((method, *arguments_for(number, arguments))) for number in range(len(self)))
        calls = [actor.call.remote(request) for actor, request in zip(self.actors, requests, strict=True)]
        replies = list(map(pickle.loads, self._results(calls)))
        if method != "build":  # the driver has built the query too, and printed the same
            for _, *printed in replies:
                _print(*printed)
        return [reply[0] for reply in replies]

    def _results(self, calls: list[Any]) -> list[Any]:
        exceptions = self._ray.exceptions
        try:
            return list(self._ray.get(calls))
        except exceptions.RayError as error:
            if not isinstance(failure := getattr(error, "cause", None), WorkerFailure):
                raise StateError(
                    f"Worker {self._first_failed(calls)} died, so the run has ended and replaced no file. If it ran out"
                    f" of memory, use more machines, or set keep_rows or memory_budget."
                ) from error
        _print(*failure.args[2:])
        raise failure.error()

    def _first_failed(self, calls: list[Any]) -> int | None:
        for call in self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            try:
                self._ray.get(call)
            except self._ray.exceptions.RayError:
                return calls.index(call)
        return None

    def note_children(self) -> None:
        self._children = set(filter(psutil.Process.is_running, self._children))
        for process in self.processes:
            with suppress(psutil.Error):
                self._children.update(process.children(recursive=True))

    def end(self) -> None:
        """Workers that are free get a moment to close their outlets and remove their temporary files."""
        try:
            closing = [actor.call.remote(pickle.dumps(["close"])) for actor in self.actors]
            self._ray.wait(closing, num_returns=len(self), timeout=_CLOSE_SECONDS)
        finally:
            self.note_children()
            for actor in self.actors:
                self._ray.kill(actor)
            await_end(self.processes)  # or Ray would report them as crashed
            end_processes([*self.processes, *self._children])


def _print(output: str, errors: str) -> None:
    if output:
        sys.stdout.write(output)
    if errors:
        sys.stderr.write(errors)


@contextmanager
def ray_crew(workers: int) -> Iterator[RayCrew]:
    with connected(workers) as ray:
        if (cpus := ray.cluster_resources().get("CPU", 0)) < workers:
            raise SettingError(
                f"Each worker needs a CPU, and the Ray cluster has {cpus:g} for {workers}. Ask for fewer workers, or"
                " add nodes first."
            )
        remote = ray.remote(num_cpus=1, scheduling_strategy="SPREAD", enable_task_events=False)(Actor)
        crew = RayCrew(ray, [remote.remote(number, os.getcwd(), sys.path) for number in range(workers)])
        try:
            crew.start()
            yield crew
        finally:
            crew.end()
