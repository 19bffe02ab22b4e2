"""Replay historical tables as if they were live, and learn whether your query keeps up."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from replay.errors import (
    FormulaError,
    OutputError,
    QueryError,
    ReplayError,
    SettingError,
    SourceError,
    StateError,
)

if TYPE_CHECKING:
    from replay import testing
    from replay.sample import sample_market
    from replay.simulation import AutoTuningSimulation
    from replay.table import Table, merge

# Loading Numba and its kernels takes far longer than the rest, so it waits for the first use.
_MODULE_OF = {
    "AutoTuningSimulation": "simulation",
    "Table": "table",
    "merge": "table",
    "sample_market": "sample",
}
_SUBMODULES = ("testing",)

__all__ = [
    "AutoTuningSimulation",
    "FormulaError",
    "OutputError",
    "QueryError",
    "ReplayError",
    "SettingError",
    "SourceError",
    "StateError",
    "Table",
    "merge",
    "sample_market",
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
