"""What every source becomes once it is opened and checked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl


@dataclass(frozen=True)
class Recording:
    """A table's rows in time order, with what is known about them before they are read.

    Times in nanoseconds count from the epoch: in UTC for a zoned column, as written for a naive one.
    """

    name: str
    schema: pl.Schema
    time_column: str
    """A `pl.Datetime` column of `schema`, in any unit, with no nulls."""
    frames: Callable[[], Iterator[pl.DataFrame]]
    """Reads the rows, stably sorted by time. Equal times may continue in the next frame."""
    rows: int
    """Exactly how many rows `frames` yields."""
    first_ns: int | None
    last_ns: int | None
    in_memory: bool
    """Whether `frames` only hands over one frame that is held anyway."""
    dropped_rows: int = 0
    """Rows left out for their null times."""
    passes_end: bool = False
    """Whether the source goes on after the window's end."""
    paths: tuple[Path, ...] = ()
    """The user's files that the rows come from."""
