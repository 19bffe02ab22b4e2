"""History that has left memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from replay.errors import OutputError


@dataclass(frozen=True)
class Spilled:
    length: int
    frame: Callable[[], pl.DataFrame]

    def tail(self, rows: int) -> "Spilled":
        return Spilled(rows, lambda: self.frame().tail(rows))


class SpillFile:
    """Arrow files, one after another, in a temporary file that has no name and so outlives no process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0

    def add(self, frame: pl.DataFrame) -> Spilled:
        with self._lock:
            start = self._file.seek(self._size)
            try:
                frame.write_ipc(self._file, compression="uncompressed", compat_level=pl.CompatLevel.newest())
            except (OSError, pl.exceptions.ComputeError) as error:
                raise OutputError(
                    f"History cannot be spilled to {tempfile.gettempdir()}: {error}. Make room there and call run()"
                    " again, or set TMPDIR, memory_budget or keep_rows."
                ) from error
            stop = self._size = self._file.seek(0, 2)
        return Spilled(frame.height, lambda: self._read(start, stop))

    def _read(self, start: int, stop: int) -> pl.DataFrame:
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as buffered:
            buffered.seek(start)
            return pl.read_ipc(buffered.read(stop - start))
