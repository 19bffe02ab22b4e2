"""Numba's cache of compiled kernels, made safe against upgrades and damaged files."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba looks only at a kernel's own file, though it compiles in helpers and constants from others."""

    def __init__(self, function: Callable[..., Any], options: object) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = (repr(options), sorted(set(_ingredients(function, set()))))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            loaded = super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            loaded = None
        if loaded is None:
            _say_compiling()
        return loaded

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged file that cannot be replaced, only costs time
            super().save_overload(signature, compiled)


@cache
def _say_compiling() -> None:
    """Once, and only to a person: on a terminal, or in a notebook."""
    if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        print("replay is compiling the kernels that this query uses. Later runs load them.", file=sys.stderr)


def _ingredients(function: Callable[..., Any], seen: set[object]) -> Iterator[str]:
    """A digest of the function's file, the constants that it reads, and the same for each helper that it calls."""
    seen.add(function)
    yield _digest(inspect.getfile(function))
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        helper = getattr(value, "py_func", None) or getattr(value, "_defn", None)  # a kernel, or an intrinsic
        if helper is not None and helper not in seen:
            yield from _ingredients(helper, seen)
        elif isinstance(value, int | float | tuple | np.generic | np.ndarray):
            yield f"{name}={value!r}"


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


@cache
def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
