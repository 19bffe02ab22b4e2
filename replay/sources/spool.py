"""Temporary storage for rows that are read once and needed again."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import polars as pl

from replay.errors import SourceError
from replay.sources.inputs import TRY_AGAIN, Extremes, Input, Request, reading
from replay.sources.sharing import owned

_MEMORY_BYTES = 128 * 2**20
_UNCOMPRESSED_BYTES = 512 * 2**20
"""Compressing doubles the time to keep a frame, so it starts only where the room matters."""

Loader = Callable[[], pl.DataFrame]


class FrameFile:
    """Arrow files, one after another, in a temporary file.

    The file has no name, so the system frees it however the process ends, and no other process can remove it.
    """

    def __init__(self) -> None:
        self._file: _OwnFile | None = None

    def add(self, frame: pl.DataFrame, *, is_compressed: bool = False) -> Loader:
        if self._file is None or self._file.process != os.getpid():  # a forked child must not add to its parent's
            self._file = _OwnFile()
        return self._file.append(frame, "lz4" if is_compressed else "uncompressed")


class _OwnFile:
    def __init__(self) -> None:
        self.process = os.getpid()
        self._file = tempfile.TemporaryFile(prefix="replay-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size, self._lock = 0, threading.Lock()

    def append(self, frame: pl.DataFrame, compression: Literal["lz4", "uncompressed"]) -> Loader:
        """It writes over whatever a failed write has left."""
        with self._lock:
            start = self._file.seek(self._size)
            frame.write_ipc(self._file, compression=compression, compat_level=pl.CompatLevel.newest())
            self._size = self._file.tell()
            return partial(self._read, start, self._size)

    def _read(self, start: int, stop: int) -> pl.DataFrame:
        # A map leaves the file's position alone, which other threads and forked children share.
        with mmap.mmap(self._file.fileno(), stop, access=mmap.ACCESS_READ) as mapped:
            return pl.read_ipc(mapped[start:stop])


class Spool:
    """Keeps frames in memory while they are small, and then in a file."""

    def __init__(self, *, on_disk: bool = False, copies: bool = False) -> None:
        """`copies` is for frames that may share their memory with the user."""
        self._on_disk, self._copies = on_disk, copies
        self._bytes, self._file = 0, FrameFile()

    def keep(self, frame: pl.DataFrame) -> Loader:
        self._bytes += _size(frame)
        if self._bytes <= _MEMORY_BYTES and not self._on_disk:
            return (owned(frame) if self._copies else frame).clone
        try:
            return partial(_loaded, self._file.add(frame, is_compressed=self._bytes > _UNCOMPRESSED_BYTES))
        except OSError as error:
            raise SourceError(
                f"Temporary files cannot be written in {tempfile.tempdir or 'the temporary folder'}: {error}. "
                f"Free some space there, or set tempfile.tempdir to another folder. {TRY_AGAIN}"
            ) from error


def _loaded(load: Loader) -> pl.DataFrame:
    with reading(Path(tempfile.gettempdir(), "(a temporary file)")):
        return load()


class SpooledSegment:
    """A kept frame, with what is worth knowing of it without loading it."""

    def __init__(self, spool: Spool, frame: pl.DataFrame, request: Request) -> None:
        self.load, self.schema, self.rows, self.bytes = spool.keep(frame), frame.schema, frame.height, _size(frame)
        self.extremes: dict[str, Extremes] = {}
        for times in map(frame.get_column, filter(request.is_time, frame.columns)):
            if times.dtype in (pl.Int64, pl.Datetime) and not times.has_nulls():
                ticks = times.to_numpy().view("int64")
                self.extremes[times.name] = int(ticks.min()), int(ticks.max())


def spooled_input(path: Path | None, schema: pl.Schema, segments: Sequence[SpooledSegment]) -> Input:
    """The segments as one input. Those that lack a column of `schema`, or have a narrower type, are widened."""

    def load(span: range, columns: list[str]) -> pl.DataFrame:
        parts = [segments[index] for index in span]
        frames = [part.load() for part in parts]
        if all(part.schema == schema for part in parts):
            return pl.concat(frames)[columns]
        return pl.concat([schema.to_frame(), *frames], how="diagonal_relaxed")[columns]

    rows = [segment.rows for segment in segments]
    row_bytes = sum(segment.bytes for segment in segments) // max(1, sum(rows))
    return Input(path, schema, rows, load, lambda column: [each.extremes.get(column) for each in segments], row_bytes)


def _size(frame: pl.DataFrame) -> int:
    # Each value of a text column has a 16-byte view, which polars leaves out of its estimate.
    return int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
