"""The rows that pass from one operator to the next.

A call into polars costs as much as a whole small cycle. So a batch is only a range of a larger block,
whose columns are decoded once, plus the columns that kernels have added to it.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

import polars as pl

from replay.engine.jit import NO_POSITIONS, Array
from replay.engine.parallel import map_in_parallel
from replay.engine.rows.column import Column, FlatColumn, column_of, concat_columns
from replay.engine.rows.text import PinnedText, has_text, with_own_text

if TYPE_CHECKING:
    from replay.engine.state.keys import KeyReader

_SIZED_ROWS = 1000
_FEWEST_ENCODED = 2048
"""Tiny batches share one call to encode their keys, which costs the cycle that makes it a few microseconds."""
_NO_CODES = (0, 0, NO_POSITIONS, 0)
_NOTHING_ADDED: Mapping[str, Column] = {}


class Block:
    """A polars frame, with what has been decoded from it so far."""

    __slots__ = ("_row_bytes", "codes", "columns", "frame", "rows")

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame, self.rows = frame, frame.height
        self.columns: dict[str, Column] = {}
        self.codes: dict[KeyReader, tuple[int, int, Array, int]] = {}
        """The range of rows whose keys were encoded last, their codes, and the generation of those codes."""
        self._row_bytes = 0

    def column(self, name: str) -> Column:
        column = self.columns.get(name)
        if column is None:
            column = self.columns[name] = column_of(self.frame.get_column(name))
        return column

    def bytes_per_row(self) -> int:
        self._row_bytes = self._row_bytes or _bytes_per_row(self.frame)
        return self._row_bytes


def _bytes_per_row(frame: pl.DataFrame) -> int:
    """An estimate from the last rows, since polars would measure every string."""
    frame = frame.tail(_SIZED_ROWS)
    # polars leaves out the 16 bytes by which it refers to each string.
    views = 16 * sum(isinstance(dtype, pl.String | pl.Binary) for dtype in frame.dtypes)
    return int(frame.estimated_size()) // max(frame.height, 1) + views


class Batch:
    """Rows `start` to `stop` of a block, if there is one, with the columns in `added`."""

    __slots__ = ("_encoded", "added", "block", "length", "start", "stop")

    def __init__(
        self, block: Block | None, start: int, stop: int, added: Mapping[str, Column] = _NOTHING_ADDED
    ) -> None:
        self.block = block
        self.start = start
        self.stop = stop
        self.length = stop - start
        self.added = added
        self._encoded: tuple[KeyReader, int, Array] | None = None

    @staticmethod
    def of_frame(frame: pl.DataFrame) -> "Batch":
        block = Block(frame)
        return Batch(block, 0, block.rows)

    @staticmethod
    def of_columns(columns: Mapping[str, Column], length: int) -> "Batch":
        return Batch(None, 0, length, columns)

    def column(self, name: str) -> Column:
        if self.block is None or name in self.added:
            return self.added[name]
        return (self.block.columns.get(name) or self.block.column(name)).slice(self.start, self.stop)

    def times(self, name: str) -> Array:
        """A datetime column's ticks, in its own unit."""
        if self.block is None or name in self.added:
            return self.added[name].values  # type: ignore[union-attr]
        column = self.block.columns.get(name) or self.block.column(name)
        return column.values[self.start : self.stop]  # type: ignore[union-attr]

    def codes(self, reader: "KeyReader") -> Array:
        """Each row's key, as a small integer."""
        block = self.block
        if block is None or (self.added and not reader.names.isdisjoint(self.added)):
            encoded = self._encoded  # read once, since aggregates on other threads may replace it
            if encoded is None or encoded[:2] != (reader, reader.space.generation):
                encoded = self._encoded = reader, reader.space.generation, reader.encode(self)
            return encoded[2]
        first, stop, codes, generation = block.codes.get(reader, _NO_CODES)
        if self.start < first or self.stop > stop or generation != reader.space.generation:
            first, stop = self.start, min(max(self.stop, self.start + _FEWEST_ENCODED), block.rows)
            codes = reader.encode(Batch(block, first, stop))
            block.codes[reader] = first, stop, codes, reader.space.generation
        return codes[self.start - first : self.stop - first]

    def series(self, name: str) -> pl.Series:
        if self.block is None or name in self.added:
            return self.added[name].series(name)
        return self.block.frame.get_column(name).slice(self.start, self.length)

    def frame(self) -> pl.DataFrame:
        """The rows as a new frame, which its receiver is free to change."""
        added = [column.series(name) for name, column in self.added.items()]
        if self.block is None:
            return pl.DataFrame(added)
        frame = self.block.frame.slice(self.start, self.length)
        names = frame.columns if added else []
        for series in added:
            if series.name in names:
                frame.replace_column(names.index(series.name), series)
            else:
                frame.hstack([series], in_place=True)
        return frame

    def frame_of(self, names: Sequence[str]) -> pl.DataFrame:
        first, *others = map(self.series, names)
        return first.to_frame().hstack(others, in_place=True) if others else first.to_frame()

    def beside(self, columns: Mapping[str, Column]) -> "Batch":
        """These rows with further columns. One that takes a known name takes that column's place."""
        return Batch(self.block, self.start, self.stop, {**self.added, **columns} if self.added else columns)

    def tail(self, rows: int) -> "Batch":
        added = {name: column.slice(self.length - rows, self.length) for name, column in self.added.items()}
        return Batch(self.block, self.stop - rows, self.stop, added)

    def bytes_per_row(self) -> int:
        return (0 if self.block is None else self.block.bytes_per_row()) + sum(
            each.values.itemsize if isinstance(each, FlatColumn) else _bytes_per_row(each.boxed.to_frame())
            for each in self.added.values()
        )

    def take(self, rows: Array, names: Collection[str]) -> "Batch":
        columns = map_in_parallel(lambda name: self.column(name).take(rows), names, len(rows))
        return Batch.of_columns(dict(zip(names, columns, strict=True)), len(rows))


def concat_batches(batches: Sequence[Batch]) -> Batch:
    """One batch of all the rows, without a copy where they are neighbours in one block."""
    first, last = batches[0], batches[-1]
    if len(batches) == 1:
        return first
    if all(
        one.block is other.block and (one.block is None or one.stop == other.start) for one, other in pairwise(batches)
    ):
        added = {name: concat_columns([batch.added[name] for batch in batches]) for name in first.added}
        if first.block is None:
            return Batch.of_columns(added, sum(batch.length for batch in batches))
        return Batch(first.block, first.start, last.stop, added)
    return Batch.of_frame(pl.concat([batch.frame() for batch in batches], rechunk=True))


class KeptText:
    """Stops a growing list of batches from holding on to the blocks that its long strings came from."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self._pinned = {name: PinnedText() for name, dtype in schema.items() if has_text(dtype)}
        self._last_copy: Batch | None = None

    def trimmed(self, batches: list[Batch], added: list[Batch]) -> list[Batch]:
        """`batches`, which end with the newly `added` ones, with copies that own their text if that saves memory."""

        def not_copied() -> list[Batch]:
            return list(takewhile(lambda batch: batch is not self._last_copy, reversed(batches)))[::-1]

        def kept_bytes() -> int:
            return added[-1].bytes_per_row() * sum(batch.length for batch in not_copied())

        wasteful = [
            pinned.is_wasteful_after((batch.series(name) for batch in reversed(added)), kept_bytes)
            for name, pinned in self._pinned.items()
        ]
        if not any(wasteful):
            return batches
        copies = [Batch.of_frame(with_own_text(batch.frame().rechunk())) for batch in not_copied()]
        self._last_copy = copies[-1]
        return batches[: -len(copies)] + copies
