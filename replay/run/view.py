"""What displays and tools may know of a simulation, beyond what its user asks of it."""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from replay.engine.profiled import Profiled
from replay.run.driver import Driver, Observer
from replay.run.interrupts import on_main_thread
from replay.run.query import Query
from replay.sources.recording import Recording


class RunView:
    """`sim.view`. Nothing here moves the clock, and all of it is safe from any thread."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._loop = driver, driver.loop
        self.timer, self.log = driver.loop.timer, driver.loop.log
        self.observers: Sequence[Observer] = ()
        """Replaced and never changed, since the driver may be going through them."""
        self.blocks_main_thread = False
        """Whether the main thread is in `run` or `wait`, and so a notebook's kernel takes no clicks."""
        driver.audience = weakref.ref(self)

    @property
    def recordings(self) -> list[Recording]:
        """The tables as they are released, in the order added."""
        return [table.recording for table in self._loop.tables]

    @property
    def elapsed_ns(self) -> int:
        """The run's wall time so far, with pauses left out."""
        return self._loop.stopwatch.elapsed()

    @property
    def clock_ns(self) -> int:
        return self._loop.query.tick.clock

    @property
    def is_at_end(self) -> bool:
        """Whether the clock has reached the end. The last cycle may still be going on."""
        return self._loop.query.tick.is_last

    @property
    def failure(self) -> BaseException | None:
        """What went wrong, while the state is "failed"."""
        return self._driver.failure

    def steps(self) -> Iterator[Profiled]:
        """The operators, subscribers and sinks that run in a cycle."""
        return self._loop.query.steps()

    def runs(self, query: Query) -> bool:
        return query is self._loop.query

    def output_path(self, name: str | os.PathLike[str]) -> Path:
        """The full path of a file to write. The run's own sources and sinks are refused."""
        return self._loop.query.output_path(name)

    def attach(self, observer: Observer) -> None:
        self.observers = (*self.observers, observer)

    def detach(self, observer: Observer) -> None:
        self.observers = tuple(each for each in self.observers if each is not observer)

    def abandon(self, reason: str) -> None:
        """Stop a background run that its user can no longer control, and log why. It replaces no file."""
        self._driver.leave(reason)

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Tells the displays while the main thread waits for the run."""
        if self.blocks_main_thread or not on_main_thread():
            yield
            return
        try:
            self._set_blocking(True)
            yield
        finally:
            self._set_blocking(False)

    def _set_blocking(self, is_blocking: bool) -> None:
        self.blocks_main_thread = is_blocking
        for observer in self.observers:
            observer.state_changed()
