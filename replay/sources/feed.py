"""Hands out a recording's rows as the clock reaches them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import numpy as np
import polars as pl

from replay.engine.jit import NO_INTS, Array
from replay.engine.rows.batch import Batch, Block
from replay.errors import SourceError
from replay.sources.read_ahead import ReadAhead
from replay.sources.recording import Recording
from replay.times.durations import MAX_NANOS
from replay.times.ticks import nanos_per_tick

_SMALLEST_BLOCK_ROWS = 65_536
LOOKAHEAD_BYTES = 48 << 20
"""How much of a streamed table the tuner may have in view, which bounds the rows of a tuned cycle."""
_MOST_ARRIVAL_SAMPLES = 500_000


class _TimedBlock:
    __slots__ = ("block", "bytes", "last_tick", "rows", "ticks")

    def __init__(self, frame: pl.DataFrame, time_column: str) -> None:
        self.block, self.rows = Block(frame), frame.height
        self.bytes = self.rows * self.whole().bytes_per_row()
        # `bisect` on a memoryview is several times cheaper than a call into NumPy.
        self.ticks = self.whole().times(time_column).data
        self.last_tick: int = self.ticks[-1]

    def whole(self) -> Batch:
        return Batch(self.block, 0, self.rows)


def _blocks(recording: Recording) -> Iterator[_TimedBlock]:
    """One block per chunk, so that nothing is copied unless the chunks are small or out of line."""
    for frame in recording.frames():
        edges = [0]
        for edge in accumulate(frame[recording.time_column].chunk_lengths()):
            if edge - edges[-1] >= _SMALLEST_BLOCK_ROWS or edges[-1] < edge == frame.height:
                edges.append(edge)
        for start, stop in pairwise(edges):
            yield _TimedBlock(frame.slice(start, stop - start).rechunk(), recording.time_column)


class Feed:
    def __init__(self, recording: Recording, now: Callable[[], int]) -> None:
        self.recording = recording
        self.scale = nanos_per_tick(recording.schema[recording.time_column])
        self.rows_left = recording.rows
        self.next_ns = recording.first_ns
        """The time of the next row to be released."""
        self.known_through = -MAX_NANOS - 1
        """All rows up to this time have been read."""
        self.waited_ns = self.wait_left_ns = 0
        """Time spent waiting for files, and how much more that suggests."""
        self.bytes_read = 0
        self.row_bytes = 1
        """The size of a row in the block read last."""
        self._now = now
        self._blocks: list[_TimedBlock] = []
        self._start = 0
        self._reading: ReadAhead[_TimedBlock] | None = None
        self._unread = recording.rows
        self.sample_stride = -(-recording.rows // _MOST_ARRIVAL_SAMPLES) or 1
        self._samples: list[Array] = []

    def open(self) -> None:
        if not self._unread:
            self.known_through = MAX_NANOS
        elif self.recording.in_memory:
            for block in _blocks(self.recording):
                self._append(block)
        elif self._reading is None:
            self._reading = ReadAhead(_blocks(self.recording))

    def read_through(self, time_ns: int) -> None:
        while self.known_through < time_ns:
            self._read()

    def read_toward(self, time_ns: int) -> int:
        while self.known_through < time_ns and sum(block.bytes for block in self._blocks[1:]) < LOOKAHEAD_BYTES:
            self._read()
        return self.known_through

    def _read(self) -> None:
        assert self._reading is not None
        began = self._now()
        block = self._reading.next()
        self.waited_ns += self._now() - began
        if block is None:
            raise SourceError(
                f"Table {self.recording.name!r} ended {self._unread:,} rows early: its files changed after"
                " add_table. Build the simulation again."
            )
        self._append(block)
        self.wait_left_ns = self.waited_ns * self._unread // (self.recording.rows - self._unread)

    def _append(self, block: _TimedBlock) -> None:
        first = (self._unread - self.recording.rows) % self.sample_stride
        sample = np.asarray(block.ticks)[first :: self.sample_stride]
        self._samples.append(sample if self.recording.in_memory else sample.copy())  # a view would hold the block
        self._blocks.append(block)
        self._unread -= block.rows
        self.bytes_read += block.bytes
        self.row_bytes = max(block.bytes // block.rows, 1)
        # The last time's rows may go on in the next block.
        self.known_through = block.last_tick * self.scale - 1 if self._unread > 0 else MAX_NANOS

    def rows_through(self, time_ns: int) -> int:
        tick, rows = time_ns // self.scale, -self._start
        for block in self._blocks:
            if block.last_tick > tick:
                return max(rows + bisect_right(block.ticks, tick), 0)
            rows += block.rows
        return rows

    def time_ahead(self, rows: int) -> int | None:
        """The time of the row that comes so many after the next, if it has been read."""
        row = self._start + rows
        for block in self._blocks:
            if row < block.rows:
                return block.ticks[row] * self.scale
            row -= block.rows
        return None

    def times_ahead(self, most: int) -> Array:
        """The next few times that have been read."""
        ticks = self._blocks[0].ticks[self._start : self._start + most] if self._blocks else []
        return np.array(ticks, np.int64) * self.scale

    def release(self, time_ns: int) -> Batch | None:
        """The rows up to a time that has been read, or None if there are none."""
        if self.next_ns is None or self.next_ns > time_ns:
            return None
        tick, blocks = time_ns // self.scale, self._blocks
        if blocks[0].last_tick <= tick:
            return self._release_across(time_ns)
        block, start = blocks[0], self._start
        stop = self._start = bisect_right(block.ticks, tick, start)
        self.next_ns = block.ticks[stop] * self.scale
        self.rows_left -= stop - start
        return Batch(block.block, start, stop)

    def _release_across(self, time_ns: int) -> Batch:
        """The same, where the rows use up one or more blocks."""
        blocks, parts = self._blocks, []
        while blocks and blocks[0].last_tick <= time_ns // self.scale:
            parts.append(Batch(blocks[0].block, self._start, blocks.pop(0).rows))
            self._start, self.rows_left = 0, self.rows_left - parts[-1].length
        self.next_ns = blocks[0].ticks[0] * self.scale if blocks else None
        if (rest := self.release(time_ns)) is not None:
            parts.append(rest)
        if len(parts) == 1:
            return parts[0]
        return Batch.of_frame(pl.concat([part.frame() for part in parts], rechunk=False))

    def arrivals(self) -> Array:
        """The time of every `sample_stride`-th row read so far, from the first on."""
        ticks: Array = np.concatenate([NO_INTS, *self._samples])
        return ticks * self.scale
