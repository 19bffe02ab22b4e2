"""Reads a worker's share of a table. Each row keeps its number in the whole, which says where it belongs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from replay.engine.jit import NO_INTS, Array
from replay.engine.rows.batch import Batch, Block
from replay.engine.rows.order import HIDDEN
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.sources.volume import Copier, VolumeFeed

_NUMBER = HIDDEN + "number"


def share_of(whole: Recording, rows: int, is_own: Callable[[pl.DataFrame], Array] | None) -> Recording:
    """The `rows` rows that `is_own` picks, or else all. The first and last times stay those of the whole."""

    def frames() -> Iterator[pl.DataFrame]:
        first = 0
        for frame in whole.frames():
            numbered = frame.with_columns(pl.int_range(first, first + frame.height).alias(_NUMBER))
            first += frame.height
            if (own := numbered if is_own is None else numbered.filter(is_own(frame))).height:
                yield own

    if whole.in_memory:
        held = list(frames())
        return replace(whole, rows=rows, frames=lambda: iter(held))
    return replace(whole, rows=rows, frames=frames)


class ShareFeed(VolumeFeed):
    """Releases the rows of a share that one process would release at the same volume."""

    def __init__(self, share: Feed, copier: Copier, volume: float) -> None:
        super().__init__(share, copier, volume)
        self.numbers = NO_INTS
        """Those of the rows staged last, among all the rows that one process would release."""
        self._numbered: Block | None = None

    def stage(self, time_ns: int) -> None:
        share, parts = self.recorded, []
        while share.rows_left and share.next_ns is not None and share.next_ns <= time_ns:
            share.read_through(share.next_ns)
            if (rows := share.release(min(time_ns, share.read_toward(time_ns)))) is not None and rows.length:
                parts.append(self._copies(rows))
        if len(parts) > 1:
            frames, numbers = [rows.frame() for rows, _ in parts], [numbers for _, numbers in parts]
            parts = [(Batch.of_frame(pl.concat(frames, rechunk=True)), np.concatenate(numbers))]
        self._staged, self.numbers = parts[0] if parts and parts[0][0].length else (None, NO_INTS)

    def _copies(self, rows: Batch) -> tuple[Batch, Array]:
        numbers = rows.column(_NUMBER).numbers(np.int64)
        if self.volume == 1 and self._is_unchanged and rows.block is not None:
            if rows.block is not self._numbered:  # operators keep what they have decoded from a block
                self._numbered, self._block = rows.block, Block(rows.block.frame.drop(_NUMBER))
            return Batch(self._block, rows.start, rows.stop), numbers
        firsts = self._volume.copies_before(numbers)
        counts = self._volume.copies_before(numbers + 1) - firsts
        copies = self._copier.repeated(rows.frame().drop(_NUMBER), counts)
        return Batch.of_frame(copies), np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(copies.height)

    def _find_next(self) -> None:
        """Only the driver's clock asks for the time of the next row."""
