"""More or fewer rows than were recorded: each row's copies come at the row's own time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import gather
from replay.errors import SettingError, require_column
from replay.sources.feed import LOOKAHEAD_BYTES, Feed
from replay.sources.recording import Recording

LEAST_VOLUME, MOST_VOLUME = 1e-6, 1e6
_FRAME_ROWS = 250_000
_KEY_STRIDE = 1_000_000_000_039
"""What each copy adds to an integer key. Real keys are often a round number apart, but not a large prime."""


class Volume:
    """How many copies each row gets, by the row's number alone, so that steps do not change it.

    For a fraction of 1/3, one row in each run of three gets a further copy. Which one varies from run to run,
    since every third row could be the same symbol's.
    """

    def __init__(self, volume: float) -> None:
        exact = Fraction(volume).limit_denominator(round(1 / LEAST_VOLUME))
        self.value = float(exact)
        self._whole, self._runs = divmod(exact.numerator, exact.denominator)
        self._rows = exact.denominator
        """The fraction is `_runs` runs in every `_rows` rows."""

    def _chosen_row(self, run: Any) -> Any:
        first, stop = -(-run * self._rows // self._runs), -(-(run + 1) * self._rows // self._runs)
        golden = run % 2**16 * 40_503 % 2**16  # multiples of the golden ratio spread evenly and have no short period
        return first + golden * (stop - first) // 2**16

    def copies_before(self, row: Any) -> Any:
        """The copies of all rows before this one, or before each of an array."""
        if not self._runs:
            return row * self._whole
        run = row * self._runs // self._rows
        return row * self._whole + run + (self._chosen_row(run) < row)

    def rows_dropped_from(self, row: int) -> int:
        """How many consecutive rows, from this one on, get no copy."""
        return 0 if self._whole or not self._runs else self._chosen_row(self.copies_before(row)) - row


@dataclass(frozen=True)
class Copier:
    """Copies one table's rows. `new_keys` may name columns that only other tables have."""

    table: str
    new_keys: Sequence[str]

    def schema(self, schema: pl.Schema) -> pl.Schema:
        """Key columns widen to types that have room for the new values."""
        return pl.Schema(
            {name: self._key_type(name, dtype) if name in self.new_keys else dtype for name, dtype in schema.items()}
        )

    def _key_type(self, name: str, dtype: pl.DataType) -> pl.DataType:
        if dtype.is_integer():
            return dtype if dtype in (pl.UInt64, pl.Int128, pl.UInt128) else pl.Int64()
        if dtype in (pl.String, pl.Null, pl.Categorical, pl.Enum):
            return pl.Categorical() if dtype == pl.Enum else dtype
        raise SettingError(
            f"new_keys makes new text and integers, but {name!r} of {self.table!r} is {dtype}. Cast the column to"
            " one of those before add_table, or leave it out of new_keys."
        )

    def copies(self, frame: pl.DataFrame, first_row: int, volume: Volume) -> pl.DataFrame:
        """The copies of a frame whose first row is the table's `first_row`."""
        edges = volume.copies_before(np.arange(first_row, first_row + frame.height + 1))
        return self.repeated(frame, np.diff(edges))

    def repeated(self, frame: pl.DataFrame, counts: Array) -> pl.DataFrame:
        """So many copies of each row."""
        rows = np.repeat(np.arange(frame.height, dtype=np.int32), counts)
        keys = [name for name in self.new_keys if name in frame]
        numbers = np.arange(len(rows)) - (counts.cumsum() - counts)[rows] if keys else rows
        return pl.DataFrame(
            self._new_keys(column, rows, numbers) if column.name in keys else gather(column, rows) for column in frame
        )

    def _new_keys(self, column: pl.Series, rows: Array, numbers: Array) -> pl.Series:
        """`numbers` counts each row's copies from 0, which is the row as it was recorded."""
        dtype = self._key_type(column.name, column.dtype)
        if dtype.is_integer():
            return gather(column.cast(dtype), rows) + pl.Series(numbers * _KEY_STRIDE).cast(dtype)
        suffixes = pl.Series(["", *(f"~{number + 2}" for number in range(numbers.max(initial=0)))])
        copied = gather(column.cast(pl.String), rows) + gather(suffixes, numbers.astype(np.int32))
        return gather(column, rows) if dtype == pl.Null else copied.cast(dtype)

    def recording(self, recorded: Recording, volume: Volume) -> Recording:
        """A recording whose frames are copied as they are read."""

        def frames() -> Iterator[pl.DataFrame]:
            row = 0
            for frame in recorded.frames():
                for part in frame.iter_slices(max(int(_FRAME_ROWS / max(volume.value, 1)), 1)):
                    if (copied := self.copies(part, row, volume)).height:
                        yield copied
                    row += part.height

        rows = volume.copies_before(recorded.rows)
        return replace(recorded, schema=self.schema(recorded.schema), frames=frames, rows=rows, in_memory=False)


def original_keys(keys: pl.Series) -> pl.Series:
    """Values that are the same for a key and for all the copies that `new_keys` makes of it."""
    if keys.dtype.is_numeric():
        wide = pl.lit(keys).cast(pl.Int128 if keys.dtype.is_integer() else pl.Float64, wrap_numerical=True)
        return pl.select(wide % _KEY_STRIDE).to_series()
    is_text = keys.dtype in (pl.String, pl.Categorical, pl.Enum)
    return keys.cast(pl.String).str.replace(r"(~\d+)+$", "") if is_text else keys


def with_new_keys(frame: pl.DataFrame, on: Sequence[str], new_keys: Sequence[str], volume: float) -> pl.DataFrame:
    """A frame that is looked up by the columns `on`, with a row for each key that the copies will bring."""
    keys = [name for name in new_keys if name in on]
    if volume <= 1 or not keys:
        return frame
    copied = Copier("the frame", keys).copies(frame, 0, Volume(math.ceil(volume)))
    # Copies of a null key are null too, and one row must answer for them all.
    is_original = pl.int_range(pl.len()) % math.ceil(volume) == 0
    return copied.filter(is_original | pl.any_horizontal(pl.col(keys).is_not_null()))


def require_new_keys(recordings: Sequence[Recording], new_keys: Sequence[str]) -> None:
    columns = dict.fromkeys(name for each in recordings for name in each.schema)
    for name in new_keys:
        require_column(name, columns, "new_keys must name a column of some table, but the data", SettingError)


class VolumeFeed:
    """A feed that releases copies of another's rows. `stage` makes them, so that no cycle is charged for it."""

    def __init__(self, recorded: Feed, copier: Copier, volume: float) -> None:
        self.recorded, self._copier, self._volume = recorded, copier, Volume(volume)
        self.recording = copier.recording(recorded.recording, self._volume)
        self.rows_left, self.next_ns = self.recording.rows, recorded.next_ns
        self._staged: Batch | None = None
        self._is_unchanged = self.recording.schema == recorded.recording.schema

    @property
    def volume(self) -> float:
        return self._volume.value

    @volume.setter
    def volume(self, volume: float) -> None:
        """For trials, which thin out the rows between the stretches that they judge."""
        self._volume = Volume(volume)
        self._find_next()

    @property
    def _row(self) -> int:
        return self.recorded.recording.rows - self.recorded.rows_left

    def read_toward(self, time_ns: int) -> int:
        """As a feed's, but the bound on memory is for the copies."""
        known = self.recorded.read_toward(time_ns)
        most_rows = int(LOOKAHEAD_BYTES / self.recorded.row_bytes / max(self.volume, 1))
        bound = self.recorded.time_ahead(most_rows)
        return known if bound is None else min(known, bound)

    def rows_through(self, time_ns: int) -> int:
        before, row = self._volume.copies_before, self._row
        return int(before(row + self.recorded.rows_through(time_ns)) - before(row))

    def stage(self, time_ns: int) -> None:
        """Make the copies that the next `release` hands over."""
        recorded = self.recorded
        while recorded.next_ns is not None and recorded.next_ns <= time_ns:
            recorded.read_through(recorded.next_ns)
            through = min(time_ns, recorded.read_toward(time_ns))
            row, has_copies, rows = self._row, self.rows_through(through), recorded.release(through)
            if rows is not None and has_copies:
                if self.volume != 1 or not self._is_unchanged:
                    rows = Batch.of_frame(self._copier.copies(rows.frame(), row, self._volume))
                if self._staged is None:
                    self.next_ns = rows.times(self.recording.time_column).item(0) * recorded.scale
                else:
                    rows = Batch.of_frame(pl.concat([self._staged.frame(), rows.frame()], rechunk=True))
                self._staged = rows
        if self._staged is None:
            self._find_next()

    def release(self, time_ns: int) -> Batch | None:
        rows, self._staged = self._staged, None
        if rows is not None:
            self.rows_left -= rows.length
            self._find_next()
        return rows

    def _find_next(self) -> None:
        dropped = self._volume.rows_dropped_from(self._row)
        kept = self.recorded.time_ahead(dropped) if dropped else None
        self.next_ns = self.recorded.next_ns if kept is None else kept
