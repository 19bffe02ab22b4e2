"""What every source becomes once it is opened and checked."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from replay.errors import SourceError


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
    skipped_rows: int = 0
    """Rows of text files that `ignore_errors` left out."""
    backward_steps: Callable[[], int] = lambda: 0
    """How many of the rows read so far were earlier than the row before them in their file or frame."""
    passes_end: bool = False
    """Whether the source goes on after the window's end."""
    paths: tuple[Path, ...] = ()
    """The user's files that the rows come from."""
    option_warnings: tuple[str, ...] = ()
    """About options that are valid, but are seldom what the user means."""
    require_unchanged: Callable[[], None] = lambda: None
    """Raises if memory that the rows share with the user has been written to. It reads all of that memory."""

    @property
    def zone(self) -> str | None:
        return self.schema[self.time_column].time_zone  # type: ignore[attr-defined,no-any-return]

    @property
    def losses(self) -> tuple[str, ...]:
        """A sentence for each kind of row that was left out."""
        kinds = ("Dropped", self.dropped_rows, "a null time"), ("Skipped", self.skipped_rows, "too few or many values")
        return tuple(f"{verb} {_rows(count)} of {self.name!r} with {why}." for verb, count, why in kinds if count)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What to tell the user when the table is added."""
        return (*self.option_warnings, *self.losses)

    @property
    def notes(self) -> tuple[str, ...]:
        """All that was done to the rows which the user may not expect."""
        steps = self.backward_steps()
        order = f"The times of {self.name!r} step backwards at {_rows(steps)}, so it was sorted."
        return (*self.losses, order) if steps else self.losses

    def head(self, rows: int) -> pl.DataFrame:
        """The first rows, read again. For a file, that is cheaper than spilling a copy of its history."""
        frames = []
        for frame in self.frames():
            frames.append(frame.head(rows))
            if (rows := rows - frame.height) <= 0:
                break
        return pl.concat(frames, rechunk=False)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count > 1)}"


def require_one_clock(earlier: Iterable[Recording], recording: Recording) -> None:
    # The type of a column with no rows says little about where they would have been recorded.
    first = next((each for each in earlier if each.rows), None)
    if first is not None and recording.rows and (recording.zone is None) != (first.zone is None):
        naive, zoned = (recording, first) if recording.zone is None else (first, recording)
        raise SourceError(
            f"The times of {naive.name!r} have no zone, but those of {zoned.name!r} do, so they cannot share"
            f" a clock. Say where they were recorded: add {naive.name!r} with tz={zoned.zone!r},"
            " or whichever zone is right."
        )
