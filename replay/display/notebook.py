"""What a panel needs of IPython: which cell shows it, and when that cell is run again."""

import os
import re
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from replay.engine.origin import place_of
from replay.run import process
from replay.simulation import AutoTuningSimulation

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parents[1]}{os.sep}")
_OUTPUT_HISTORY = re.compile(r"_+|_\d+|_oh|Out")


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return None if ipython is None else ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def failure_text(failure: BaseException) -> str:
    """The error, its notes, and the user's line that raised it."""
    lines = "".join(traceback.format_exception_only(failure)).strip().split("\n")
    own = [frame for frame in traceback.extract_tb(failure.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    raised = [f"Raised at {place_of(each.filename, each.lineno)}: {each.line}" for each in own[-1:]]
    return "\n".join([*lines, *raised])


class Shown(Protocol):
    sim: AutoTuningSimulation

    def close(self) -> None: ...


class Cells:
    """Keeps each panel for as long as its cell shows it, and stops the runs that lose their last one."""

    def __init__(self, events: Any) -> None:
        self._shown: dict[Shown, object] = {}
        self._unwatched: weakref.WeakSet[AutoTuningSimulation] = weakref.WeakSet()
        header = shell().parent_header
        # The cell that is running began before anything was listening.
        self._current = header.get("metadata", {}).get("cellId") or header.get("content", {}).get("code")
        events.register("pre_run_cell", self._cell_began)
        events.register("post_run_cell", lambda result: self.stop_lost_runs())
        process.before_a_run.append(self.stop_lost_runs)

    def keep(self, panel: Shown) -> None:
        self._shown[panel] = self._current

    def release(self, panel: Shown) -> None:
        self._shown.pop(panel, None)

    def _cell_began(self, cell: Any) -> None:
        self._current = cell.cell_id or cell.raw_cell  # not every front end names its cells
        for panel, shown_in in list(self._shown.items()):
            if shown_in == self._current:
                self._unwatched.add(panel.sim)
                panel.close()

    def stop_lost_runs(self) -> None:
        """Waiting for the collector is not enough: `Out`, a traceback or a subscriber may hold a run for good."""
        for sim in list(self._unwatched):
            if sim.state not in ("running", "paused") or any(panel.sim is sim for panel in list(self._shown)):
                self._unwatched.discard(sim)
            elif not _is_named(sim):
                sim.view.abandon("the cell that watched it was run again")


def _is_named(sim: AutoTuningSimulation) -> bool:
    """Whether a variable of the notebook holds the simulation, itself or in a collection."""
    for name, value in list(shell().user_ns.items()):
        if not _OUTPUT_HISTORY.fullmatch(name):
            held = value.values() if type(value) is dict else value if type(value) in (list, tuple, set) else [value]
            if any(each is sim for each in held):
                return True
    return False


@cache
def cells() -> Cells:
    return Cells(shell().events)


def weakly(method: Callable[..., object], *arguments: object) -> Callable[[Any], None]:
    """A widget's callback. ipywidgets keeps every widget, so a plain one would keep the simulation too."""
    reference = weakref.WeakMethod(method)

    def call(event: Any) -> None:
        if (alive := reference()) is not None:
            alive(event, *arguments)

    return call
