"""Temporary storage for rows that are read once and needed again."""

import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from replay.errors import SourceError
from replay.sources.inputs import TRY_AGAIN, Extremes, Input, Request, reading
from replay.sources.sharing import owned

_MEMORY_BYTES = 128 * 2**20
_UNCOMPRESSED_BYTES = 512 * 2**20
"""Compressing doubles the time to keep a frame, so it starts only where the room matters."""

Loader = Callable[[], pl.DataFrame]


class Spool:
    """Keeps frames in memory while they are small, and then in a file.

    The file has no name, so the system frees it however the process ends, and no other process can remove it.
    """

    def __init__(self, *, on_disk: bool = False, copies: bool = False) -> None:
        """`copies` is for frames that may share their memory with the user."""
        self._on_disk, self._copies = on_disk, copies
        self._bytes = 0
        self._position_lock = threading.Lock()

    def keep(self, frame: pl.DataFrame) -> Loader:
        self._bytes += _size(frame)
        if self._bytes <= _MEMORY_BYTES and not self._on_disk:
            return (owned(frame) if self._copies else frame).clone
        try:
            with self._position_lock:
                start = self._file.seek(0, io.SEEK_END)
                frame.write_ipc(self._file, compression="lz4" if self._bytes > _UNCOMPRESSED_BYTES else "uncompressed")
                return partial(self._load, start, self._file.seek(0, io.SEEK_END) - start)
        except OSError as error:
            raise SourceError(
                f"Temporary files cannot be written in {tempfile.tempdir or 'the temporary folder'}: {error}. "
                f"Free some space there, or set tempfile.tempdir to another folder. {TRY_AGAIN}"
            ) from error

    def _load(self, start: int, size: int) -> pl.DataFrame:
        with reading(Path(tempfile.gettempdir(), "(a temporary file)")):
            with self._position_lock:
                self._file.seek(start)
                content = self._file.read(size)
            return pl.read_ipc(content)

    @cached_property
    def _file(self) -> io.FileIO:
        file = tempfile.TemporaryFile(prefix="replay-source-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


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
