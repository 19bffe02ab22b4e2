"""History that has left memory."""

import tempfile
from dataclasses import dataclass

import polars as pl

from replay.errors import OutputError
from replay.sources.spool import FrameFile, Loader


@dataclass(frozen=True)
class Spilled:
    length: int
    frame: Loader

    def tail(self, rows: int) -> Spilled:
        return Spilled(rows, lambda: self.frame().tail(rows))


class SpillFile:
    def __init__(self) -> None:
        self._file = FrameFile()

    def add(self, frame: pl.DataFrame) -> Spilled:
        try:
            return Spilled(frame.height, self._file.add(frame))
        except (OSError, pl.exceptions.ComputeError) as error:
            raise OutputError(
                f"History cannot be spilled to {tempfile.tempdir}: {error}. Make room there and call run() again,"
                " or set TMPDIR, memory_budget or keep_rows."
            ) from error
