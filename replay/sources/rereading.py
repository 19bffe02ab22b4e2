"""Reads a file source's history again, which is cheaper than spilling a copy of it."""

import polars as pl

from replay.errors import SourceError
from replay.sources.recording import Recording
from replay.sources.stamps import stamp


class Rereader:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._stamps = {path: stamp(path) for path in recording.paths}

    def __call__(self, rows: int) -> pl.DataFrame:
        """The recording's first rows."""
        for path, before in self._stamps.items():
            if stamp(path) != before:
                raise SourceError(
                    f"The rows of {self._recording.name!r} are read back from {path}, which has changed since"
                    " add_table. Build the simulation again."
                )
        frames, missing = [], rows
        for frame in self._recording.frames():
            frames.append(frame.head(missing))
            missing -= frame.height
            if missing <= 0:
                break
        return pl.concat(frames, rechunk=False)
