"""What a run must know of its process: which other runs share it, and whether polars survived a fork."""

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from replay.errors import StateError
from replay.run.interrupts import NATIVE_HANDLER


class Run(Protocol):
    ran_beside_another: bool

    def leave_if_unreachable(self) -> None: ...


_working: weakref.WeakSet[Run] = weakref.WeakSet()
_POLARS_THREADS = ("polars-0", "async-executor")

before_a_run: list[Callable[[], None]] = []
"""Called before each run begins, to stop runs that would spoil its measurement."""


def is_any_simulation_running() -> bool:
    """Whether cycles are being turned in this process, on any thread. A paused run does not count."""
    return bool(_working)


def stop_unreachable_runs() -> None:
    """Stop the runs that the user can no longer reach, ahead of a measurement."""
    for hook in before_a_run:
        hook()
    if _working:
        gc.collect()  # a simulation and its panel refer to each other
        for run in list(_working):
            run.leave_if_unreachable()


def set_working(run: Run, is_working: bool) -> None:
    if is_working:
        _working.add(run)
        NATIVE_HANDLER.kept_away_by.add(id(run))
        if len(_working) > 1:
            for each in list(_working):
                each.ran_beside_another = True
    else:
        _working.discard(run)
        NATIVE_HANDLER.kept_away_by.discard(id(run))
        NATIVE_HANDLER.restore()


class _Forks:
    """A fork copies no thread, so polars waits for ever in the child for threads that it began in the parent."""

    had_polars_threads = has_lost_polars_threads = False

    @classmethod
    def before(cls) -> None:
        for name in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # the thread has just ended
                cls.had_polars_threads |= name.read_text(errors="replace").startswith(_POLARS_THREADS)

    @classmethod
    def in_child(cls) -> None:
        cls.has_lost_polars_threads = cls.had_polars_threads
        for run in list(_working):
            set_working(run, False)


def has_working_polars() -> bool:
    return not _Forks.has_lost_polars_threads


def require_working_polars() -> None:
    if not has_working_polars():
        raise StateError(
            "This process was forked from one that had used polars, so a replay would hang in it. Start the workers"
            " with spawn, as in multiprocessing.get_context('spawn').Pool()."
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_Forks.before, after_in_child=_Forks.in_child)
