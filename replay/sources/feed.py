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

_SMALLEST_FRAME_ROWS, _LEAST_REACH = 65_536, 64
LOOKAHEAD_BYTES = 48 << 20
"""How much of a streamed table the tuner may have in view, which bounds the rows of a tuned cycle."""
_MOST_ARRIVAL_SAMPLES = 500_000


class _TimedFrame:
    __slots__ = ("bytes", "columns", "last_tick", "rows", "ticks")

    def __init__(self, frame: pl.DataFrame, time_column: str) -> None:
        self.columns, self.rows = Block(frame), frame.height
        self.bytes = self.rows * self.whole().bytes_per_row()
        # `bisect` on a memoryview is several times cheaper than a call into NumPy.
        self.ticks = self.whole().times(time_column).data
        self.last_tick: int = self.ticks[-1]

    def whole(self) -> Batch:
        return Batch(self.columns, 0, self.rows)


def _frames(recording: Recording, skipped_rows: int = 0) -> Iterator[_TimedFrame]:
    """One frame per chunk, so that nothing is copied unless the chunks are small or out of line."""
    for whole in recording.frames():
        rest, skipped_rows = whole.slice(skipped_rows), max(skipped_rows - whole.height, 0)
        edges = [0]
        for edge in accumulate(rest[recording.time_column].chunk_lengths()):
            if edge - edges[-1] >= _SMALLEST_FRAME_ROWS or edges[-1] < edge == rest.height:
                edges.append(edge)
        for start, stop in pairwise(edges):
            yield _TimedFrame(rest.slice(start, stop - start).rechunk(), recording.time_column)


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
        """The size of a row in the frame read last."""
        self._now = now
        self._frames: list[_TimedFrame] = []
        self._start = self._reach = 0
        self._reading: ReadAhead[_TimedFrame] | None = None
        self._unread = recording.rows
        self.sample_stride = -(-recording.rows // _MOST_ARRIVAL_SAMPLES) or 1
        self._samples: list[Array] = []

    def open(self) -> None:
        if not self._unread:
            self.known_through = MAX_NANOS
        elif self.recording.in_memory:
            for frame in _frames(self.recording):
                self._append(frame)
        elif self._reading is None:
            self._reading = ReadAhead(_frames(self.recording, self.recording.rows - self._unread))

    def read_through(self, time_ns: int) -> None:
        while self.known_through < time_ns:
            self._read()

    def read_toward(self, time_ns: int) -> int:
        while self.known_through < time_ns and sum(frame.bytes for frame in self._frames[1:]) < LOOKAHEAD_BYTES:
            self._read()
        return self.known_through

    def _read(self) -> None:
        self.open()
        assert self._reading is not None
        began = self._now()
        try:
            frame = self._reading.next()
        except SourceError:
            self._reading = None  # A retry starts a new reader, which skips the rows that were read.
            raise
        self.waited_ns += self._now() - began
        if frame is None:
            raise SourceError(
                f"Table {self.recording.name!r} ended {self._unread:,} rows early: its files changed after"
                " add_table. Build the simulation again."
            )
        self._append(frame)
        self.wait_left_ns = self.waited_ns * self._unread // (self.recording.rows - self._unread)

    def _append(self, frame: _TimedFrame) -> None:
        first = (self._unread - self.recording.rows) % self.sample_stride
        sample = np.asarray(frame.ticks)[first :: self.sample_stride]
        self._samples.append(sample if self.recording.in_memory else sample.copy())  # a view would hold the frame
        self._frames.append(frame)
        self._unread -= frame.rows
        self.bytes_read += frame.bytes
        self.row_bytes = max(frame.bytes // frame.rows, 1)
        # The last time's rows may go on in the next frame.
        self.known_through = frame.last_tick * self.scale - 1 if self._unread > 0 else MAX_NANOS

    def rows_through(self, time_ns: int) -> int:
        tick, rows = time_ns // self.scale, -self._start
        for frame in self._frames:
            if frame.last_tick > tick:
                return max(rows + bisect_right(frame.ticks, tick), 0)
            rows += frame.rows
        return rows

    def time_ahead(self, rows: int) -> int | None:
        """The time of the row that comes so many after the next, if it has been read."""
        row = self._start + rows
        for frame in self._frames:
            if row < frame.rows:
                return frame.ticks[row] * self.scale
            row -= frame.rows
        return None

    def times_ahead(self, most: int) -> Array:
        """The next few times that have been read."""
        ticks = self._frames[0].ticks[self._start : self._start + most] if self._frames else []
        return np.array(ticks, np.int64) * self.scale

    def release(self, time_ns: int) -> Batch | None:
        """The rows up to a time that has been read, or None if there are none."""
        if self.next_ns is None or self.next_ns > time_ns:
            return None
        tick, frames = time_ns // self.scale, self._frames
        if frames[0].last_tick <= tick:
            return self._release_across(time_ns)
        frame, start = frames[0], self._start
        # Each probe far ahead would miss the cache, and a batch is seldom much longer than the one before.
        bound = start + self._reach
        bound = bound if bound < frame.rows and frame.ticks[bound] > tick else frame.rows
        stop = self._start = bisect_right(frame.ticks, tick, start, bound)
        self._reach = 2 * (stop - start) + _LEAST_REACH
        self.next_ns = frame.ticks[stop] * self.scale
        self.rows_left -= stop - start
        return Batch(frame.columns, start, stop)

    def _release_across(self, time_ns: int) -> Batch:
        """The same, where the rows use up one or more frames."""
        frames, parts = self._frames, []
        while frames and frames[0].last_tick <= time_ns // self.scale:
            parts.append(Batch(frames[0].columns, self._start, frames.pop(0).rows))
            self._start, self.rows_left = 0, self.rows_left - parts[-1].length
        self.next_ns = frames[0].ticks[0] * self.scale if frames else None
        if (rest := self.release(time_ns)) is not None:
            parts.append(rest)
        if len(parts) == 1:
            return parts[0]
        return Batch.of_frame(pl.concat([part.frame() for part in parts], rechunk=False))

    def arrivals(self) -> Array:
        """The time of every `sample_stride`-th row read so far, from the first on."""
        ticks: Array = np.concatenate([NO_INTS, *self._samples])
        return ticks * self.scale
