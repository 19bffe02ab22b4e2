"""One table with no timestamps, released by count."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from replay.clock.timer import Timer
from replay.engine.operators.rows.source import SourceNode
from replay.engine.rows.batch import Batch, Block
from replay.measure.profile import Detail
from replay.outputs.formats import to_pandas
from replay.run.settings import positive_duration, positive_number, whole_number
from replay.simulation import AutoTuningSimulation
from replay.sources.feed import Feed
from replay.sources.opening import Source, read_whole
from replay.sources.recording import Recording
from replay.table import Table
from replay.table.snapshots import refuse_table_before_its_run
from replay.times.durations import MAX_NANOS, Duration
from replay.times.instants import format_instant

if TYPE_CHECKING:
    import pandas as pd

_NAME = "source"
_NANOS_PER_ROW = 2
"""The first step takes the row at time 0, and lasts 1 ns or more. Rows are 2 ns apart so it can take one alone."""


class _CountedRows:
    """Gives the rows evenly spaced times. These are a table of their own, so the query never sees them."""

    def __init__(self, frame: pl.DataFrame, timer: Timer) -> None:
        rows, self._block = frame.height, Block(frame.rechunk())
        times = np.arange(0, rows * _NANOS_PER_ROW, _NANOS_PER_ROW)
        clock = pl.DataFrame({"Row": times}).cast(pl.Datetime("ns"))
        first, last = (int(times[0]), int(times[-1])) if rows else (None, None)
        recording = Recording(_NAME, clock.schema, "Row", lambda: iter([clock]), rows, first, last, in_memory=True)
        self.feed = Feed(recording, timer.monotonic_ns)

    def release(self, time_ns: int) -> Batch | None:
        due = self.feed.release(time_ns)
        stop = self.feed.recording.rows - self.feed.rows_left
        return None if due is None else Batch(self._block, stop - due.length, stop)


class _CountingSimulation(AutoTuningSimulation):
    def add_rows(self, frame: pl.DataFrame, paths: list[Path]) -> Table:
        """Add a table that has no times. `paths` are the files that it was read from."""
        rows = _CountedRows(frame, self.view.timer)
        node = SourceNode(_NAME, frame.schema, None, rows.release)
        self._loop.add(rows.feed)
        self._loop.checks_window = False  # its `start` stands for `initial_size`, which may take every row
        self._query.add_source_paths(paths)
        history = self._query.add(node, [])
        history.is_shared = True
        return Table(self._query, node, history)


class AutoTuningIncrementalReleaseFilter:
    """Releases a table's rows in their own order, as many per cycle as the query gets through in time.

    It is for a table with no timestamps. Build the query on its `table`, and then call `run`.

    Args:
        source: Anything that `add_table` takes. It is read into memory.
        initial_size: Rows that are history: tables hold them, but subscribers do not get them.
        initial_release: The rows of the first cycle.
        target_factor: Scales `target_cycle`.
        target_cycle: The wall time that one cycle should take.
        timer: The source of wall time; see `replay.testing.ManualTimer`.

    Example:
        >>> release = replay.AutoTuningIncrementalReleaseFilter(pl.DataFrame({"N": range(1000)}))
        >>> total = release.table.agg_by("Sum=sum(N)")
        >>> _ = release.run()
        >>> total["Sum"].item()
        499500
    """

    def __init__(
        self,
        source: Source,
        *,
        initial_size: int = 0,
        initial_release: int = 10_000,
        target_factor: float = 1.0,
        target_cycle: Duration = "100ms",
        timer: Timer | None = None,
    ) -> None:
        initial_size = whole_number(initial_size, "initial_size", 0)
        initial_release = whole_number(initial_release, "initial_release", 1)
        target = positive_duration(target_cycle, "target_cycle") * positive_number(target_factor, "target_factor")
        refuse_table_before_its_run(source)
        paths: list[Path] = []
        frame = read_whole(source, note_paths=paths.extend)
        first_step = np.timedelta64(min(initial_release, frame.height + 1) * _NANOS_PER_ROW - 1, "ns")
        self._sim = sim = _CountingSimulation(
            target_cycle=np.timedelta64(min(max(round(target), 1), MAX_NANOS), "ns"),
            min_step=first_step,
            max_step=first_step,
            start=format_instant(min(initial_size, frame.height) * _NANOS_PER_ROW, None),
            timer=timer,
            progress=False,
        )
        self.table = sim.add_rows(frame, paths)
        """The live table to build the query on."""

    def run(self) -> Self:
        """Release every row. After Ctrl-C or an error in a subscriber, it carries on from there.

        Example:
            >>> release = replay.AutoTuningIncrementalReleaseFilter(pl.DataFrame({"N": range(1000)}))
            >>> len(release.run().table)
            1000
        """
        if not self._sim.view.log.cycles:
            self._sim.step()
        self._sim.set_maximum_step_nanos(MAX_NANOS).set_minimum_step_nanos(_NANOS_PER_ROW).run()
        return self

    @property
    def statistics(self) -> "pd.DataFrame":
        """A pandas frame with one row per cycle. `RowsPerSecond` is that cycle's own.

        Example:
            >>> release = replay.AutoTuningIncrementalReleaseFilter(pl.DataFrame({"N": range(1000)}))
            >>> release.run().statistics["CycleRows"].tolist()
            [1000]
        """
        rows, nanos = pl.col("CycleRows"), pl.col("CycleNanos")
        return to_pandas(
            self._sim.get_statistics_table()
            .to_polars()
            .select(
                "Timestamp",
                nanos,
                rows,
                pl.when(nanos > 0).then(rows * 1e9 / nanos).alias("RowsPerSecond"),
                "TotalRowsReleased",
                pl.col("FractionComplete").list.first(),
                "ETANanos",
                "CompletionTarget",
                "Complete",
            )
        )

    @property
    def rows_per_second(self) -> float:
        """The rate over the whole run so far, with `initial_size` left out.

        Example:
            >>> release = replay.AutoTuningIncrementalReleaseFilter(pl.DataFrame({"N": range(1000)}))
            >>> release.run().rows_per_second > 0
            True
        """
        return self._sim.summary().rows_per_second

    def profile(self, detail: Detail = "total") -> "pd.DataFrame":
        """Where the time went, as in `AutoTuningSimulation.profile`.

        Args:
            detail: "total" for one row per operator and subscriber, "time" for each stretch of the run, or
                "slowest" for each of the slowest cycles.

        Example:
            >>> release = replay.AutoTuningIncrementalReleaseFilter(pl.DataFrame({"N": range(1000)}))
            >>> even = release.table.where("N % 2 == 0")
            >>> "where(N % 2 == 0)" in release.run().profile()["Label"].tolist()
            True
        """
        return self._sim.profile(detail).drop(columns="DataTimestamp", errors="ignore")

    def __repr__(self) -> str:
        summary = self._sim.summary()
        rate = f", {summary.rows_per_second:,.0f} rows a second" if summary.wall_nanos else ""
        return f"<AutoTuningIncrementalReleaseFilter: {summary.rows:,} rows in {summary.cycles:,} cycles{rate}>"
