"""The package's only way to read wall time or to sleep."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable


@runtime_checkable
class Timer(Protocol):
    def monotonic_ns(self) -> int:
        """Nanoseconds from any fixed moment, for measuring."""

    def time_ns(self) -> int:
        """Nanoseconds since 1970 in UTC, for labelling."""

    def sleep(self, nanos: int) -> None: ...


class SystemTimer:
    monotonic_ns = staticmethod(time.perf_counter_ns)
    time_ns = staticmethod(time.time_ns)

    def sleep(self, nanos: int) -> None:
        time.sleep(nanos / 1e9)


class Stopwatch:
    """Wall time with the pauses left out."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._stopped_at: int | None = timer.monotonic_ns()
        self.zero = self._stopped_at
        """While it runs, elapsed time is the timer's reading less this."""

    def start(self) -> None:
        if self._stopped_at is not None:
            self.zero += self._timer.monotonic_ns() - self._stopped_at
            self._stopped_at = None

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = self._timer.monotonic_ns()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Leave out the time of this block."""
        was_running = self._stopped_at is None
        self.stop()
        try:
            yield
        finally:
            if was_running:
                self.start()

    def elapsed(self) -> int:
        stopped_at = self._stopped_at
        return (self._timer.monotonic_ns() if stopped_at is None else stopped_at) - self.zero
