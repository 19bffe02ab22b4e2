"""Rows of whole numbers that a worker notes as it runs, and needs only at the end."""

import tempfile

import numpy as np

from replay.engine.jit import Array


class IntLog:
    """They go to a temporary file, since a small table may be made from any number of rows."""

    def __init__(self, width: int) -> None:
        self._file, self._width = tempfile.TemporaryFile(), width  # noqa: SIM115

    def add(self, *columns: Array) -> None:
        self._file.write(np.column_stack(columns).astype(np.int64, copy=False).tobytes())

    def columns(self, rows: Array | slice = slice(None)) -> Array:
        self._file.flush()
        held = np.memmap(self._file, np.int64, "r") if self._file.seek(0, 2) else np.zeros(0, np.int64)
        return np.array(held.reshape(-1, self._width)[rows].T)

    def __del__(self) -> None:
        self._file.close()
