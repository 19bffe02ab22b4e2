"""A table as the driver knows it: how many rows each key has, and the rows' times."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from replay.engine.jit import Array
from replay.engine.rows.batch import Batch
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.times.ticks import nanos_per_tick
from replay.workers.assignment import Key


class Survey:
    def __init__(self, open: Callable[..., Recording], key: Key, source: Any, ts_column: Any, **options: Any) -> None:
        whole = self.recording = open(source, ts_column, **options)
        first = next(whole.frames(), None)
        self._key, self.row_bytes = key, 1 if first is None else Batch.of_frame(first).bytes_per_row()
        is_path = isinstance(source, str | os.PathLike | list | tuple)
        if is_path and all(path.suffix == ".parquet" for path in whole.paths):  # text would only be parsed again
            columns = [key.name] if key.name in whole.schema and key.name != whole.time_column else []
            self.recording = replace(open(source, ts_column, **options | {"columns": columns}), schema=whole.schema)

    @cached_property
    def buckets(self) -> Array | None:
        """The rows in each bucket of keys, if it has the key."""
        return self._key.count(self.recording.frames()) if self._key.name in self.recording.schema else None

    def skew(self, owners: Array, window_ns: int) -> tuple[Array, Array]:
        """The start of each window of time that has rows, and the share of them that its busiest worker gets."""
        time, parts = self.recording.time_column, []
        for frame in self.recording.frames():
            nanos = frame[time].to_physical() * nanos_per_tick(frame.schema[time])
            workers = owners[self._key.buckets(frame[self._key.name])]
            rows = pl.DataFrame({"start": nanos - nanos % window_ns, "worker": workers}).group_by(pl.all()).len()
            parts.append(rows.group_by("start").agg(most=pl.max("len"), rows=pl.sum("len")))
        windows = pl.concat(parts).group_by("start").sum().sort("start")
        return windows["start"].to_numpy(), (windows["most"] / windows["rows"]).to_numpy()

    def times(self) -> Iterator[pl.DataFrame]:
        return (frame.select(self.recording.time_column) for frame in self.recording.frames())


class TimesFeed(Feed):
    """It holds only times, but counts the bytes of whole rows, since those bound what a cycle may give the workers."""

    def __init__(self, recording: Recording, now: Callable[[], int], row_bytes: int) -> None:
        super().__init__(recording, now)
        self._whole_row_bytes = row_bytes

    def _append(self, frame: Any) -> None:
        frame.bytes = frame.rows * self._whole_row_bytes
        super()._append(frame)
