"""When a recording's rows come, in few enough entries to try a paced run on paper in milliseconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replay.engine.jit import NO_INTS, Array
from replay.measure.statistics import StatisticsLog
from replay.sources.feed import Feed

_MOST_EXACT_ROWS, _MOST_BUCKETS = 600_000, 10_000_000
_BUCKETS_PER_PERIOD = 4


@dataclass(frozen=True)
class Arrivals:
    """Entries in time order, each for some rows of one table."""

    times: Array
    """Nanoseconds from the clock's origin."""
    tables: Array
    rows: Array
    rows_before: Array
    """In the entry's own table."""
    table_rows: Array
    blur_ns: int
    """How long after an entry's time its last row may come."""

    @classmethod
    def sampled(cls, log: StatisticsLog, feeds: Sequence[Feed], through: int) -> Arrivals:
        """From the times that the feeds noted as a run read them."""
        times = [log.replayed_times(feed.arrivals()) for feed in feeds]
        times = [each[: each.searchsorted(through, "right")] for each in times]
        rows = [np.full(len(each), feed.sample_stride) for each, feed in zip(times, feeds, strict=True)]
        return cls._merged(log.origin, times, rows, 0)

    @classmethod
    def read(
        cls, log: StatisticsLog, feeds: Sequence[Feed], end: int, period_ns: int, check: Callable[[], object]
    ) -> Arrivals:
        """Counted before any run, by reading the recordings. `check` is called after each frame."""
        bucket_ns = max(period_ns // _BUCKETS_PER_PERIOD, 1)
        if sum(feed.recording.rows for feed in feeds) > _MOST_BUCKETS:
            bucket_ns *= (end - log.origin) // bucket_ns // _MOST_BUCKETS + 1
        times, rows, blur_ns = [], [], 0
        for feed in feeds:
            recording, firsts, counts = feed.recording, [NO_INTS], [NO_INTS]
            width = bucket_ns if recording.rows > _MOST_EXACT_ROWS else 1
            for frame in recording.frames():
                nanos = log.replayed_times(frame[recording.time_column].to_physical().to_numpy() * feed.scale)
                starts = np.flatnonzero(np.diff((nanos - log.origin - 1) // width, prepend=-2))
                firsts.append(nanos[starts])
                counts.append(np.diff(starts, append=len(nanos)))
                check()
            times.append(np.concatenate(firsts))
            rows.append(np.concatenate(counts))
            blur_ns = max(blur_ns, width - 1)
        return cls._merged(log.origin, times, rows, blur_ns)

    @classmethod
    def _merged(cls, origin: int, times: Sequence[Array], rows: Sequence[Array], blur_ns: int) -> Arrivals:
        merged = np.concatenate([NO_INTS, *times])
        order = merged.argsort(kind="stable")
        return cls(
            (merged[order] - origin).view(np.uint64).astype(np.float64),
            np.repeat(np.arange(len(times)), [len(each) for each in times])[order],
            np.concatenate([NO_INTS, *rows])[order],
            np.concatenate([NO_INTS, *(each.cumsum() - each for each in rows)])[order],
            np.array([each.sum() for each in rows], np.float64),
            blur_ns,
        )

    @cached_property
    def running_rows(self) -> Array:
        """The rows of all tables before each entry, and then their total."""
        return np.concatenate([[0], self.rows.cumsum()])

    @property
    def span_ns(self) -> float:
        return float(self.times[-1]) if len(self.times) else 0.0
