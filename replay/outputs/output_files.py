"""Files that are written bit by bit, and appear whole.

Rows go to a temporary file beside the target, which takes the target's name only when it is complete. So the
target is always a valid file: the earlier one, or one of whole cycles.
"""

import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from replay.errors import OutputError, QueryError
from replay.outputs.formats import to_arrow
from replay.sources.stamps import stamp

# Small enough that writing makes no cycle much slower than the rest, large enough for a useful row group.
_BUFFERED_ROWS, _BUFFERED_FRAMES, _BUFFERED_BYTES = 65_536, 4096, 32 << 20
_COMPRESSIONS: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}


class OutputFile:
    def __init__(self, path: Path, schema: pl.Schema, *, is_kept: bool = True) -> None:
        """A file that is not kept costs the same to write, but has no name and never takes the target's place."""
        if not path.parent.is_dir() or path.is_dir() or not os.access(path.parent, os.W_OK):
            raise OutputError(f"Cannot write {path}: name a file in a folder that exists and can be written to.")
        self.path, self._empty = path, pl.DataFrame(schema=schema)
        self.buffered_bytes = self._buffered_rows = 0
        self._buffered: list[pl.DataFrame] = []
        self._temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        self._file: BinaryIO | None = None
        self._stamp, self._is_kept = stamp(path), is_kept
        self._is_published = self._is_left = False
        self._failure: str | None = None
        self._lock = threading.RLock()

    def add(self, frame: pl.DataFrame) -> None:
        with self._lock:
            self._buffered.append(frame)
            self._buffered_rows += frame.height
            self.buffered_bytes += int(frame.estimated_size())
            is_full = self._buffered_rows >= _BUFFERED_ROWS or self.buffered_bytes >= _BUFFERED_BYTES
            if (is_full or len(self._buffered) >= _BUFFERED_FRAMES) and not self._is_left:
                with self._writing() as file:
                    self._drain(file)

    def publish(self) -> None:
        with self._lock:
            if self._is_left or not self._is_kept or (self._is_published and not self._has_news()):
                return
            with self._writing() as file:
                self._drain(file)
                self._end()
                file.flush()
                os.fsync(file.fileno())
                file.close()
                if self.path.exists():
                    shutil.copymode(self.path, self._temporary)
                self._temporary.replace(self.path)
            self._file, self._is_published, self._stamp = None, True, stamp(self.path)

    def leave(self) -> None:
        """The run was dropped, or the process is ending: save its cycles, unless a newer file has the name."""
        with self._lock:
            if self._has_news() and self._failure is None and stamp(self.path) == self._stamp:
                with suppress(OSError):  # nobody is left to tell
                    self.publish()
            self._is_left = True
            self._abandon()

    def _has_news(self) -> bool:
        return self._file is not None or bool(self._buffered)

    @contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        if self._file is None and self._is_published and stamp(self.path) != self._stamp:
            self._failure = (
                f"{self.path} was changed or moved after this run wrote its first part, so the run cannot add to it."
                " Run a new simulation."
            )
        if self._failure is not None:
            raise OutputError(self._failure)
        try:
            if self._file is None:
                self._file = self._temporary.open("xb") if self._is_kept else tempfile.TemporaryFile()  # noqa: SIM115
                self._begin(self._file, self.path if self._is_published else None)
            yield self._file
        except (OSError, pl.exceptions.ComputeError, pa.ArrowException) as error:
            self._abandon()
            self._failure = (
                f"Cannot write {self.path}: {error}. Any earlier file of that name is as it was. If the disk is full,"
                " make room; then run a new simulation."
            )
            raise OutputError(self._failure) from error

    def _abandon(self) -> None:
        if self._file is not None:
            for close in (self._end, self._file.close):
                with suppress(OSError, ValueError):  # neither can be flushed to a full disk
                    close()
            self._temporary.unlink(missing_ok=True)
            self._file = None

    def _drain(self, file: BinaryIO) -> None:
        if self._buffered:
            self._write(file, pl.concat(self._buffered, rechunk=len(self._buffered) > 16))
            self._buffered, self._buffered_rows, self.buffered_bytes = [], 0, 0

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        """Start the file; a run that carries on starts it with what it wrote before."""
        raise NotImplementedError

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        """Write whatever closes the format."""


class ParquetFile(OutputFile):
    _writer: Any = None

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        schema = to_arrow(self._empty).schema
        # Dictionaries pay for text; on numbers and times they double the time to write.
        texts = [name for name, dtype in self._empty.schema.items() if dtype in (pl.String, pl.Categorical, pl.Enum)]
        self._writer = pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=texts)
        if earlier is not None:
            with pq.ParquetFile(earlier) as written:
                for group in range(written.num_row_groups):
                    self._writer.write_table(written.read_row_group(group).cast(schema))

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        self._writer.write_table(to_arrow(frame))

    def _end(self) -> None:
        if self._writer is not None:
            try:
                self._writer.close()
            finally:
                self._writer.is_open = False  # or it would try again when it is collected


class CsvFile(OutputFile):
    """Lists and structs are written as JSON, and durations in ISO 8601."""

    def __init__(self, path: Path, schema: pl.Schema, *, is_kept: bool = True) -> None:
        super().__init__(path, schema, is_kept=is_kept)
        if path.suffix.lower() in (".bz2", ".xz", ".zip", ".lz4"):
            raise OutputError(f"Cannot write {path}: CSV can be compressed as .gz or .zst.")
        self._as_text = [
            pl.when(pl.col(name).is_not_null())
            .then(pl.struct(v=name).struct.json_encode().str.strip_prefix('{"v":').str.strip_suffix("}"))
            .alias(name)
            if dtype.is_nested()
            else pl.col(name).dt.to_string("iso")
            for name, dtype in schema.items()
            if dtype.is_nested() or dtype == pl.Duration
        ]
        try:
            self._empty.with_columns(self._as_text).write_csv()
        except pl.exceptions.PolarsError as error:
            raise QueryError(f"This table cannot be written as CSV: {error}. Use write_parquet.") from error

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        if earlier is None:
            self._write(file, self._empty, header=True)
        else:
            with earlier.open("rb") as written:
                shutil.copyfileobj(written, file)

    def _write(self, file: BinaryIO, frame: pl.DataFrame, *, header: bool = False) -> None:
        file.flush()
        compression: Any = _COMPRESSIONS.get(self.path.suffix.lower(), "uncompressed")
        frame.with_columns(self._as_text).write_csv(file, include_header=header, compression=compression)
