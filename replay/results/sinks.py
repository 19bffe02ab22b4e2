"""Files written as the replay runs.

Rows go to a temporary file beside the target, which takes the target's name only when it is whole. So the
target is always a valid file: the earlier one, or one of whole cycles.
"""

import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
import pyarrow.parquet as pq

from replay.engine.node import Node
from replay.errors import OutputError, QueryError
from replay.results.formats import to_arrow
from replay.results.outlets import Outlet

_BUFFERED_ROWS, _BUFFERED_FRAMES, _BUFFERED_BYTES = 500_000, 4096, 32 << 20


def _abandon(file: BinaryIO, path: Path) -> None:
    with suppress(OSError):  # its buffer cannot be flushed to a full disk
        file.close()
    path.unlink(missing_ok=True)


class Sink(Outlet):
    def __init__(self, label: str, node: Node, path: Path) -> None:
        super().__init__(label, node)
        self.path = path
        self._buffered: list[pl.DataFrame] = []
        self._buffered_rows = self._buffered_bytes = 0
        self._file: BinaryIO | None = None
        self._is_published = False
        self._failure: str | None = None
        if not path.parent.is_dir() or path.is_dir() or not os.access(path.parent, os.W_OK):
            raise OutputError(f"Cannot write {path}: name a file in a folder that exists and can be written to.")

    def deliver(self, frame: pl.DataFrame) -> None:
        self._buffered.append(frame)
        self._buffered_rows += frame.height
        self._buffered_bytes += int(frame.estimated_size())
        if (
            self._buffered_rows >= _BUFFERED_ROWS
            or self._buffered_bytes >= _BUFFERED_BYTES
            or len(self._buffered) >= _BUFFERED_FRAMES
        ):
            with self._writing() as file:
                self._drain(file)

    def flush(self) -> None:
        if self._is_published and self._file is None and not self._buffered:
            return
        with self._writing() as file:
            self._drain(file)
            self._end(file)
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if self.path.exists():
                shutil.copymode(self.path, self._temporary)
            self._temporary.replace(self.path)
        self._discard_temporary.detach()
        self._file, self._is_published = None, True

    @contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        if self._failure is not None:
            raise OutputError(self._failure)
        try:
            if self._file is None:
                self._temporary = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:8]}.partial")
                self._file = self._temporary.open("xb")
                self._discard_temporary = weakref.finalize(self, _abandon, self._file, self._temporary)
                self._begin(self._file, self.path if self._is_published else None)
            yield self._file
        except (OSError, pl.exceptions.ComputeError) as error:
            if self._file is not None:
                self._give_up()
                self._discard_temporary()
            self._failure = (
                f"Cannot write {self.path}: {error}. Any earlier file of that name is as it was. Make room, and"
                " run a new simulation."
            )
            raise OutputError(self._failure) from error

    def _drain(self, file: BinaryIO) -> None:
        if self._buffered:
            self._write(file, pl.concat(self._buffered, rechunk=len(self._buffered) > 16))
            self._buffered, self._buffered_rows, self._buffered_bytes = [], 0, 0

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        """Start the file; a run that carries on starts it with what it wrote before."""
        raise NotImplementedError

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def _end(self, file: BinaryIO) -> None:
        """Write whatever closes the format."""

    def _give_up(self) -> None:
        """Let go of a file that will not be finished."""

    def state_bytes(self) -> int:
        return self._buffered_bytes


class ParquetSink(Sink):
    _writer: Any = None

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        schema = to_arrow(pl.DataFrame(schema=self.node.visible)).schema
        self._writer = pq.ParquetWriter(file, schema, compression="zstd")
        weakref.finalize(self, _close_quietly, self._writer)
        if earlier is not None:
            with pq.ParquetFile(earlier) as written:
                for group in range(written.num_row_groups):
                    self._writer.write_table(written.read_row_group(group).cast(schema))

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        self._writer.write_table(to_arrow(frame))

    def _end(self, file: BinaryIO) -> None:
        self._writer.close()

    def _give_up(self) -> None:
        _close_quietly(self._writer)


def _close_quietly(writer: Any) -> None:
    """Left open, the writer would try again when it is collected, and print the error."""
    if writer is not None:
        with suppress(OSError, ValueError):
            writer.close()
        writer.is_open = False


class CsvSink(Sink):
    """Lists and structs are written as JSON, and durations in ISO 8601."""

    def __init__(self, label: str, node: Node, path: Path) -> None:
        super().__init__(label, node, path)
        try:
            self._as_text(pl.DataFrame(schema=node.visible)).write_csv()
        except pl.exceptions.PolarsError as error:
            raise QueryError(f"This table cannot be written as CSV: {error}. Use write_parquet.") from error

    def _as_text(self, frame: pl.DataFrame) -> pl.DataFrame:
        nested = [name for name, dtype in frame.schema.items() if dtype.is_nested()]
        as_json = [
            pl.when(pl.col(name).is_not_null())
            .then(pl.struct(v=name).struct.json_encode().str.strip_prefix('{"v":').str.strip_suffix("}"))
            .alias(name)
            for name in nested
        ]
        return frame.with_columns(*as_json, pl.selectors.duration().dt.to_string("iso"))

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        if earlier is None:
            file.write(self._as_text(pl.DataFrame(schema=self.node.visible)).write_csv().encode())
        else:
            with earlier.open("rb") as written:
                shutil.copyfileobj(written, file)

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        file.flush()
        self._as_text(frame).write_csv(file, include_header=False)
