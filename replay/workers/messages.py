"""What the driver and the workers tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from replay.clock.timer import Timer
from replay.engine.jit import Array
from replay.engine.origin import Origin
from replay.workers.assignment import Key
from replay.workers.folders import Parts
from replay.workers.relays import SenderStatus

COUNTERS = ("last_nanos", "calls", "rows_in", "rows_out", "rows_held_back")
"""What a worker reports of each step after each cycle."""


class Each(list[Any]):
    """An argument that differs from worker to worker."""


def arguments_for(worker: int, arguments: Sequence[object]) -> list[object]:
    return [each[worker] if isinstance(each, Each) else each for each in arguments]


@dataclass(frozen=True)
class TablePlan:
    rows: int
    shares: list[int] | None
    """The rows of each worker, unless all get the whole table."""
    is_copied: bool
    """Whether its keys' types make room for `new_keys`."""


@dataclass(frozen=True)
class Plan:
    """What a worker needs, besides the query, to build its part of one run."""

    run: int
    """Names the run in later calls. A trial may be built, and then wait while another runs."""
    key: Key
    owners: Array
    """The worker of each bucket of keys."""
    hashing: list[int]
    tables: list[TablePlan]
    volume: float
    origins: list[Origin]
    """Of each step. Only the driver can name a notebook's cells."""
    parts: Parts
    log_level: int

    @property
    def is_trial(self) -> bool:
        return self.parts.run is None


class CycleRequest(NamedTuple):
    """For one cycle. The first five are the fields of its `Tick`."""

    clock: int
    is_last: bool
    is_history: bool
    start: int | None
    is_cut_short: bool
    origin: int
    volumes: list[float]
    muted: list[bool]
    """For each outlet that sends rows to another system."""


class Report(NamedTuple):
    """Of a cycle, or of a call to a sender."""

    counters: list[int]
    """`COUNTERS` for one step after another."""
    work_ns: int
    all_ns: int
    """With the time for what a live query would not do: reading files, copying rows and noting their order."""
    alarm: int
    """When a timer or a time table next has work."""
    statuses: list[SenderStatus]
    logged: list[tuple[int, str]]
    """The level and the text of each message."""


class Share(NamedTuple):
    """A worker's part of a table that the query returned."""

    rows: pl.DataFrame
    ordering: pl.DataFrame
    rows_seen: int
    """With those that `keep_rows` has let go."""


def catch_up(timer: Timer, nanos: int) -> None:
    """Each process has its own copy of a manual timer, which must not fall behind the others."""
    if hasattr(timer, "advance"):
        timer.advance(max(nanos - timer.monotonic_ns(), 0))
