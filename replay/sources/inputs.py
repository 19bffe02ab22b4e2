"""The form that every file or object takes before its times are read, and errors that say where in it."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from replay.errors import ReplayError, SourceError
from replay.times.faults import ColumnFault
from replay.times.zones import Zone

TRY_AGAIN = "Then call add_table again, or run() if the run has begun."

_FRAME_BYTES = 32 * 2**20
_MOST_FRAME_ROWS = 1_000_000

Extremes = tuple[int, int]
Load = Callable[[range, list[str]], pl.DataFrame]


@dataclass(frozen=True)
class Request:
    """What the readers need to know of the options of `add_table`."""

    time_columns: tuple[str, ...]
    columns: tuple[str, ...] | None
    reader_options: Mapping[str, object]
    zone: Zone | None = None
    keeps_time_text: bool = False
    """Whether text files must leave ISO times in the time column as they are written."""

    def is_time(self, column: str) -> bool:
        return column.casefold() in map(str.casefold, self.time_columns)

    def wants(self, column: str) -> bool:
        return self.columns is None or column in self.columns or self.is_time(column)

    def narrow(self, names: Sequence[str]) -> list[str]:
        """The names worth reading. If one that was asked for is missing, all are kept for the error to list."""
        folded = {name.casefold() for name in names}
        lacks_time = any(name.casefold() not in folded for name in self.time_columns)
        return list(names if lacks_time or not set(self.columns or ()) <= set(names) else filter(self.wants, names))


@dataclass(eq=False)
class Input:
    """One file or object, as segments that can be read in any order, and more than once."""

    path: Path | None
    schema: pl.Schema
    segment_rows: Sequence[int]
    load: Load
    """Reads some stored columns of consecutive segments."""
    extremes: Callable[[str], Sequence[Extremes | None]] | None = None
    """For each segment without nulls, bounds on a column's stored integers. They may be wider than the values."""
    row_bytes: int = 0
    """The size of a row in memory, where the format tells."""
    skipped_rows: int = 0
    is_frame: bool = False
    """Whether it is one segment, which lies in the user's memory."""
    is_mutable: bool = False
    """Whether users write to such a frame as a matter of course."""
    files_behind: Sequence[Path] = ()
    """The files that a query has read."""
    stamp: tuple[int, ...] | None = None
    """The file's size, time and inode when it was opened. None if it is not read again."""
    constants: dict[str, pl.Series] = field(default_factory=dict)
    """The columns of `schema` whose one value comes from the path."""
    day: datetime.date | None = None
    """The value of `{date}` in the path."""

    def read(self, span: range, columns: list[str]) -> pl.DataFrame:
        # The stamp is checked afterwards, so that a change during the read counts, and explains a read that failed.
        try:
            with reading(self.path):
                frame = self.load(span, [name for name in columns if name not in self.constants] or [*self.schema][:1])
        finally:
            self.require_unchanged()
        constants = [value.new_from_index(0, frame.height) for value in self.constants.values()]
        return frame.hstack(constants)[columns] if constants else frame

    def require_unchanged(self) -> None:
        with reading(self.path):
            if self.path and self.stamp and stamp(self.path) != self.stamp:
                raise SourceError(
                    f"{self.path} has changed since add_table opened it, so its rows would be a mix of old and new. "
                    "Build the simulation again once the file is complete."
                )


def stamp(path: Path) -> tuple[int, ...] | None:
    """Differs once the file is written to or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def frame_rows(schema: pl.Schema, known_row_bytes: int = 0) -> int:
    """How many rows make a frame of a comfortable size."""
    guess = sum(8 if dtype.is_numeric() or dtype.is_temporal() else 24 for dtype in schema.dtypes())
    return max(1, min(_MOST_FRAME_ROWS, _FRAME_BYTES // max(guess, known_row_bytes, 1)))


def place(path: Path | None, row: int | None = None) -> str:
    """Where something is, as the end of a phrase such as "column 'Price'"."""
    return (f" of {path}" if path else "") + ("" if row is None else f", row {row} (counting from 0)")


@contextmanager
def reading(path: Path | None, *library_errors: type[Exception]) -> Iterator[None]:
    """Turn a library's failure to read into an error that names the file."""
    try:
        yield
    except ReplayError:
        raise
    except (OSError, EOFError, pa.ArrowException, PolarsError, PanicException, *library_errors) as error:
        subject = path or "The source"
        # The libraries raise OSError for bad contents too, but then with no error number.
        if getattr(error, "errno", None) or "(os error" in str(error):
            raise SourceError(f"{subject} cannot be read: {error}. Make it readable. {TRY_AGAIN}") from error
        doubt = " Is it truncated, corrupt or of another format?" if path else ""
        raise SourceError(f"{subject} cannot be read.{doubt} {error}") from error


@contextmanager
def locating(columns: Iterable[str], path: Path | None = None, first_row: int = 0) -> Iterator[None]:
    """Turn a fault in a frame that starts at `first_row` into an error that names the place."""
    try:
        yield
    except ColumnFault as fault:
        names = " + ".join(map(repr, columns))
        where = place(path, None if fault.row is None else first_row + fault.row)
        value = "" if fault.value is None else f"{fault.value!r} "
        raise SourceError(f"{f'Column {names}' if names else 'The text'}{where}: {value}{fault.problem}") from None
