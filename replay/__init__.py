"""Replay historical tables as if they were live, and learn whether your query keeps up."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replay.errors import FormulaError, OutputError, QueryError, ReplayError, SettingError, SourceError, StateError

if TYPE_CHECKING:
    from replay import plot, testing
    from replay.experiments import compare, sweep
    from replay.measure.verdict import Capacity
    from replay.release_filter import AutoTuningIncrementalReleaseFilter
    from replay.sample import sample_market
    from replay.simulation import AutoTuningSimulation
    from replay.table import Table, merge
    from replay.table.process import process
    from replay.trials.capacity import capacity
    from replay.workers.run import run_partitioned

# Loading Numba and its kernels takes far longer than the rest, so it waits for the first use.
_MODULE_OF = {
    "AutoTuningIncrementalReleaseFilter": "release_filter",
    "AutoTuningSimulation": "simulation",
    "Capacity": "measure.verdict",
    "Table": "table",
    "capacity": "trials.capacity",
    "compare": "experiments",
    "merge": "table",
    "process": "table.process",
    "run_partitioned": "workers.run",
    "sample_market": "sample",
    "sweep": "experiments",
}
_SUBMODULES = ("plot", "testing")

__all__ = [
    "AutoTuningIncrementalReleaseFilter",
    "AutoTuningSimulation",
    "Capacity",
    "FormulaError",
    "OutputError",
    "QueryError",
    "ReplayError",
    "SettingError",
    "SourceError",
    "StateError",
    "Table",
    "capacity",
    "compare",
    "merge",
    "plot",
    "process",
    "run_partitioned",
    "sample_market",
    "sweep",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"replay.{name}")
    if name in _MODULE_OF:
        return getattr(import_module(f"replay.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'replay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
