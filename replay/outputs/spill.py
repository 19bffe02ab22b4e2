"""History that has left memory."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl

from replay.errors import OutputError


@dataclass(frozen=True)
class Spilled:
    length: int
    frame: Callable[[], pl.DataFrame]

    def tail(self, rows: int) -> Spilled:
        return Spilled(rows, lambda: self.frame().tail(rows))


class SpillFile:
    """Arrow files, one after another, in a temporary file that has no name and so outlives no process."""

    def __init__(self) -> None:
        self._file: _OwnFile | None = None

    def add(self, frame: pl.DataFrame) -> Spilled:
        try:
            if self._file is None or self._file.process != os.getpid():  # a forked child must not add to its parent's
                self._file = _OwnFile()
            return Spilled(frame.height, partial(self._file.read, *self._file.append(frame)))
        except (OSError, pl.exceptions.ComputeError) as error:
            raise OutputError(
                f"History cannot be spilled to {tempfile.tempdir}: {error}. Make room there and call run() again,"
                " or set TMPDIR, memory_budget or keep_rows."
            ) from error


class _OwnFile:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._size = 0

    def append(self, frame: pl.DataFrame) -> tuple[int, int]:
        """Where the frame starts and stops. It writes over whatever a failed write has left."""
        start = self.file.seek(self._size)
        frame.write_ipc(self.file, compression="uncompressed", compat_level=pl.CompatLevel.newest())
        self._size = self.file.tell()
        return start, self._size

    def read(self, start: int, stop: int) -> pl.DataFrame:
        # A map leaves the file's position alone, which other threads and forked children share.
        with mmap.mmap(self.file.fileno(), stop, access=mmap.ACCESS_READ) as mapped:
            return pl.read_ipc(mapped[start:stop])
