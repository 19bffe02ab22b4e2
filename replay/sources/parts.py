"""The form that every kind of source takes before its times are read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from replay.errors import ReplayError, SourceError
from replay.times.faults import ColumnFault

_FRAME_BYTES = 32 * 2**20
_MOST_FRAME_ROWS = 1_000_000
_GUESSED_VALUE_BYTES = 8
_GUESSED_TEXT_BYTES = 24

Extremes = tuple[int, int]


@dataclass(frozen=True)
class Request:
    """What the readers of files need to know of the caller's wishes."""

    time_columns: tuple[str, ...]
    columns: tuple[str, ...] | None
    reader_options: Mapping[str, object]

    def is_time(self, column: str) -> bool:
        return column.casefold() in (name.casefold() for name in self.time_columns)

    def narrow(self, names: Sequence[str]) -> list[str]:
        """The names worth reading. If a wish matches none, all are kept for the error to list."""
        if self.columns is None:
            return list(names)
        folded = {name.casefold() for name in names}
        if not set(self.columns) <= set(names) or any(t.casefold() not in folded for t in self.time_columns):
            return list(names)
        return [name for name in names if name in self.columns or self.is_time(name)]


@dataclass(frozen=True)
class Part:
    """One file or stream: groups of rows that can be read in any order, and more than once."""

    path: Path | None
    schema: pl.Schema
    group_rows: Sequence[int]
    read: Callable[[range, list[str]], pl.DataFrame]
    """Reads some columns of consecutive groups."""
    extremes: Callable[[str], Sequence[Extremes | None]] | None = None
    """A column's least and greatest stored integers per group, where known and the group has no nulls."""
    row_bytes: int = 0
    """The size of a row in memory, where the format tells."""


def frame_rows(schema: pl.Schema, known_row_bytes: int = 0) -> int:
    """How many rows make a frame of a comfortable size."""
    guess = sum(
        _GUESSED_VALUE_BYTES if dtype.is_numeric() or dtype.is_temporal() else _GUESSED_TEXT_BYTES
        for dtype in schema.dtypes()
    )
    return max(1, min(_MOST_FRAME_ROWS, _FRAME_BYTES // max(guess, known_row_bytes, 1)))


def place(path: Path | None, row: int | None = None) -> str:
    """Where something is, as the end of a phrase such as "column 'Price'"."""
    return (f" of {path}" if path else "") + ("" if row is None else f", row {row} (counting from 0)")


@contextmanager
def reading(path: Path | None) -> Iterator[None]:
    """Turn a library's failure to read into an error that names the file."""
    try:
        yield
    except ReplayError:
        raise
    except (OSError, EOFError, pa.ArrowException, PolarsError, PanicException) as error:
        raise unreadable(path, error) from error


def unreadable(path: Path | None, error: BaseException) -> SourceError:
    if path is None:
        return SourceError(f"The source cannot be read: {error}")
    return SourceError(f"{path} cannot be read. Is it truncated, corrupt or of another format? {error}")


@contextmanager
def locating(columns: Sequence[str], path: Path | None = None, first_row: int = 0) -> Iterator[None]:
    """Turn a fault in a batch that starts at `first_row` into an error that names the place."""
    try:
        yield
    except ColumnFault as fault:
        where = place(path, None if fault.row is None else first_row + fault.row)
        raise SourceError(f"Column {' + '.join(map(repr, columns))}{where}: {fault.problem}") from None
