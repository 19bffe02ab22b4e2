"""Files that are written bit by bit, and appear whole.

Rows go to a partial file beside the target, which takes the target's name only when it is complete. So the
target is always a valid file: the earlier one, or one of whole cycles.
"""

import io
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import polars as pl
import pyarrow as pa

from replay.errors import OutputError, QueryError
from replay.outputs.formats import to_arrow, with_arrow_types
from replay.outputs.partial_files import PartialFile, clear_leftovers
from replay.outputs.row_groups import RowGroups
from replay.sources.inputs import stamp

# Small enough that writing makes no cycle much slower than the rest, large enough for a useful row group.
_BUFFERED_ROWS, _BUFFERED_FRAMES, _BUFFERED_BYTES = 65_536, 4096, 32 << 20
_COMPRESSIONS: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}
_CALL, _LINK = r"[\pL_][\w.]*\s*\(", r"\|.*!|[\w'\]]![$\w']|://|\\\\"
_FORMULA = rf"(?s)^(?:[\t\r\n]*=|[-+@\t\r].*(?:{_CALL}|{_LINK}))"
"""Text that a spreadsheet would run. Signs, and codes such as `@ TI`, are left alone."""

_run_numbers = itertools.count()
_last_written: dict[Path, tuple[int, object]] = {}
"""For each target that this process has written: the number of the run that did, and the stamp that it left."""


class OutputFile:
    def __init__(self, path: Path, schema: pl.Schema, *, is_kept: bool = True) -> None:
        """A file that is not kept costs the same to write, but has no name and never takes the target's place."""
        if path.is_dir():
            raise OutputError(f"Cannot write {path}: it is a folder. Name a file.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OutputError(f"Cannot write {path}: name a file in a folder that exists and can be written to.")
        self.path, self._empty = path, pl.DataFrame(schema=schema)
        self.buffered_bytes = self._buffered_rows = 0
        self.needs_rows = False
        """Whether there is to be no file if there are no rows."""
        self.note: str | None = None
        """Says where the rows are, while they are not a finished or stopped run's under the target's name."""
        self._buffered: list[pl.DataFrame] = []
        self._partial: PartialFile | None = None
        self._file: BinaryIO | None = None
        self._saved: tuple[Path, object] | None = None
        """Where the rows so far were last published, and that file's stamp."""
        self._is_kept, self._process = is_kept, os.getpid()
        self._is_left = False
        self._failure: str | None = None
        self._lock = threading.RLock()
        self.note_run_began()

    def note_run_began(self) -> None:
        """A file that takes the target's name after this is newer than the run, unless an older run wrote it."""
        self._run_number, self._found = next(_run_numbers), stamp(self.path)
        if self._is_kept:
            clear_leftovers(self.path.parent)

    def add(self, frame: pl.DataFrame) -> None:
        with self._lock:
            self._buffered.append(frame)
            self._buffered_rows += frame.height
            self.buffered_bytes += int(frame.estimated_size())
            is_full = self._buffered_rows >= _BUFFERED_ROWS or self.buffered_bytes >= _BUFFERED_BYTES
            if (is_full or len(self._buffered) >= _BUFFERED_FRAMES) and not self._is_left:
                with self._writing() as file:
                    self._drain(file)

    def publish(self, *, may_replace: bool) -> None:
        """Make the rows so far a whole file: the target if that is free or may be replaced, or else one beside it."""
        if os.getpid() != self._process:
            return
        with self._lock:
            earlier = None if self._saved is None else self._saved[0]
            if self._is_left or not self._is_kept or (self.needs_rows and not (earlier or self._has_pending_rows())):
                return
            is_up_to_date = not self._has_pending_rows()
            destination = self.path if is_up_to_date and earlier == self.path else self._destination(may_replace)
            if destination != earlier or not is_up_to_date:
                with self._writing() as file:
                    self._drain(file)
                    self._end(file)
                    assert self._partial is not None
                    self._partial.move_to(destination)
                self._file, self._partial, self._saved = None, None, (destination, stamp(destination))
                if destination == self.path:
                    _last_written[self.path] = self._run_number, stamp(self.path)
                if earlier is not None and earlier not in (self.path, destination):
                    earlier.unlink(missing_ok=True)
            self.note = self._note_on(destination, may_replace)

    def _destination(self, may_replace: bool) -> Path:
        found = stamp(self.path)
        writer, left = _last_written.get(self.path, (None, None))
        writer = writer if left == found else None
        is_older = found == self._found if writer is None else writer < self._run_number
        if found is None or writer == self._run_number or (may_replace and is_older):
            return self.path
        if self._saved is not None and self._saved[0] != self.path:
            return self._saved[0]
        # The suffix comes last, so that a pattern such as `*.parquet` does not take these rows for a result.
        names = (f"{self.path.name}.unfinished{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        return next(path for name in names if not os.path.lexists(path := self.path.with_name(name)))

    def _note_on(self, destination: Path, may_replace: bool) -> str | None:
        if destination == self.path:
            return None if may_replace else f"The run did not finish. Its rows so far are in {destination}."
        reason = "is newer than this run" if may_replace else "is as it was, since the run did not finish"
        return f"{self.path} {reason}. The run's rows are in {destination}."

    def leave(self) -> str | None:
        """The run was dropped, or the process is ending: save its cycles, and say so if they are not at the target."""
        if os.getpid() != self._process:
            return None
        with self._lock:
            self.note = None
            if self._has_pending_rows() and self._failure is None:
                with suppress(OSError):  # nobody is left to tell
                    self.publish(may_replace=False)
            self._is_left = True
            self._discard()
            return None if self._saved is None or self._saved[0] == self.path else self.note

    def _has_pending_rows(self) -> bool:
        return self._file is not None or bool(self._buffered) or self._failure is not None

    @contextmanager
    def _writing(self) -> Iterator[BinaryIO]:
        if self._file is None and self._saved is not None and stamp(self._saved[0]) != self._saved[1]:
            self._failure = (
                f"{self._saved[0]} was changed or moved after this run wrote its first part, so the run cannot add to"
                " it. Run a new simulation."
            )
        if self._failure is not None:
            raise OutputError(self._failure)
        try:
            if self._file is None:
                self._partial = PartialFile(self.path) if self._is_kept else None
                self._file = tempfile.TemporaryFile() if self._partial is None else self._partial.file  # noqa: SIM115
                if (earlier := None if self._saved is None else self._saved[0]) is not None:
                    with earlier.open("rb") as written:
                        shutil.copyfileobj(written, self._file)
                self._begin(self._file, earlier)
            yield self._file
        except (OSError, pl.exceptions.PolarsError) as error:
            self._discard()
            self._failure = (
                f"Cannot write {self.path}: {error}. Any earlier file of that name is as it was. If the disk is full,"
                " make room; then run a new simulation."
            )
            raise OutputError(self._failure) from error

    def _discard(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # it cannot be flushed to a full disk
                (self._file.close if self._partial is None else self._partial.discard)()
            self._file = self._partial = None

    def _drain(self, file: BinaryIO) -> None:
        if self._buffered:
            start = file.tell()
            self._write(file, pl.concat(self._buffered, rechunk=len(self._buffered) > 16))
            file.flush()
            if sys.platform == "linux":  # starts the disk on these bytes now, so that publishing does not wait for all
                os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
            self._buffered, self._buffered_rows, self.buffered_bytes = [], 0, 0

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        """Get the file ready for rows. If the run is carrying on, the file holds a copy of `earlier`."""
        raise NotImplementedError

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def _end(self, file: BinaryIO) -> None:
        """Write whatever closes the format."""


class ParquetFile(OutputFile):
    def __init__(self, path: Path, schema: pl.Schema, *, is_kept: bool = True) -> None:
        super().__init__(path, schema, is_kept=is_kept)
        for column in {column.dtype: column for column in self._empty}.values():
            try:
                to_arrow(column.to_frame())  # or only polars could read the file
                _as_parquet(column.to_frame())
            except (pl.exceptions.PolarsError, pa.ArrowException) as error:
                raise QueryError(
                    f"Parquet cannot hold {column.name!r}, which is {column.dtype}. Cast it, or leave it out with view."
                ) from error
        self._groups = RowGroups(_as_parquet(self._empty))

    def _begin(self, file: BinaryIO, earlier: Path | None) -> None:
        file.truncate(file.seek(self._groups.size))  # cuts off the earlier footer

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        self._groups.append(file, _as_parquet(frame))

    def _end(self, file: BinaryIO) -> None:
        self._groups.write_footer(file)


def _as_parquet(frame: pl.DataFrame) -> bytes:
    with_arrow_types(frame).write_parquet(encoded := io.BytesIO(), compression="zstd", compression_level=1)
    return encoded.getvalue()


class CsvFile(OutputFile):
    """Lists and structs are written as JSON, and durations in ISO 8601."""

    def __init__(self, path: Path, schema: pl.Schema, *, is_kept: bool = True, verbatim: bool = False) -> None:
        super().__init__(path, schema, is_kept=is_kept)
        self._verbatim = verbatim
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
            self._write_text(file, pl.DataFrame([[name] for name in self._empty.columns], orient="col"))

    def _write(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        self._write_text(file, frame.with_columns(self._as_text) if self._as_text else frame)

    def _write_text(self, file: BinaryIO, frame: pl.DataFrame) -> None:
        file.flush()
        compression: Any = _COMPRESSIONS.get(self.path.suffix.lower(), "uncompressed")
        frame = frame if self._verbatim else pl.DataFrame([_without_formulas(column) for column in frame])
        frame.write_csv(file, include_header=False, compression=compression)


def _without_formulas(column: pl.Series) -> pl.Series:
    """A leading apostrophe makes a spreadsheet show a cell as text."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    # Every character that can start a formula sorts before "A", and the minimum costs a fifth of a search.
    has_formulas = str(text.min()) < "A" and text.str.contains(_FORMULA).any()
    return text.str.replace(_FORMULA, "'$0") if has_formulas else column
