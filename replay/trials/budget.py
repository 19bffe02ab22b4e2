"""The time and memory that one verdict may use."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import psutil

from replay.clock.timer import SystemTimer, Timer

_CYCLE_NS, _COPYING_CYCLE_NS, _ROW_NS = 20_000, 200_000, 20
"""Roughly what the replay itself spends on a cycle, on one whose rows it copies, and on a row."""
_RESERVE = 0.04
"""The share of the time that is left for the cycle under way, and for putting the verdict together."""
_MOST_BATCH_BYTES = 256 << 20


def overhead_ns(cycles: Any, rows: Any, volume: float) -> Any:
    """Plans count this too, or a query that costs nothing on a manual timer would be tried without end."""
    return cycles * (_CYCLE_NS if volume == 1 else _COPYING_CYCLE_NS) + rows * _ROW_NS


class OutOfTime(Exception):
    """There is no time for a trial that was to begin."""


class Workers(Protocol):
    def memory_bytes(self) -> int: ...

    def cpu_seconds(self) -> float:
        """Of those on this machine."""


class Budget:
    def __init__(
        self, timer: Timer, limit_ns: int, show: Callable[[float, str], object], workers: Workers | None = None
    ) -> None:
        """`show` is given the share of the time that has gone, and what is being tried."""
        self.timer, self.limit_ns, self.activity = timer, limit_ns, "building the query"
        self._began, self._unseen_ns, self._show = timer.monotonic_ns(), 0.0, show
        self._workers = workers
        self._process, available = psutil.Process(), psutil.virtual_memory().available
        self._cpu_seconds = self._others_and_all_cpu_seconds()
        self.most_batch_bytes = min(_MOST_BATCH_BYTES, available // 16)
        self.most_backlog_bytes = available // 8
        """The rows of one cycle, which are those of many when a trial lags. A query holds them several times over."""
        self.most_memory_bytes = self.memory_bytes() + available // 2

    @property
    def left_ns(self) -> float:
        return (1 - _RESERVE) * self.limit_ns - self.spent_ns - self._unseen_ns

    @property
    def spent_ns(self) -> int:
        return self.timer.monotonic_ns() - self._began

    def charge(self, nanos: float) -> None:
        """Count time that the timer did not see."""
        self._unseen_ns += nanos

    def memory_bytes(self) -> int:
        return self._process.memory_info().rss + (self._workers.memory_bytes() if self._workers else 0)

    def share_of_other_processes(self) -> float:
        """Of all the cores' time since the start. It is 0 on a timer that they cannot disturb."""
        others, total = np.subtract(self._others_and_all_cpu_seconds(), self._cpu_seconds)
        return float(others / total) if isinstance(self.timer, SystemTimer) and total > 1 else 0.0

    def _others_and_all_cpu_seconds(self) -> tuple[float, float]:
        machine = psutil.cpu_times()
        idle = machine.idle + getattr(machine, "iowait", 0)
        own = sum(self._process.cpu_times()[:4]) + (self._workers.cpu_seconds() if self._workers else 0)
        return sum(machine) - idle - own, sum(machine)

    def show(self) -> None:
        self._show(min(1 - self.left_ns / self.limit_ns / (1 - _RESERVE), 1), self.activity)

    def check(self) -> None:
        self.show()
        if self.left_ns <= 0:
            raise OutOfTime
