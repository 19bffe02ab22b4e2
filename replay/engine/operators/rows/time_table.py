"""A table whose rows are made by the clock itself."""

from collections.abc import Callable

import numpy as np
import polars as pl

from replay.engine.operators.rows.on_clock import TIME, MadeOnClock
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import column_of_numbers
from replay.errors import QueryError
from replay.formulas import bucket_grid
from replay.times.durations import MAX_NANOS, format_duration

_MOST_ROWS_AT_ONCE = 100_000_000


class TimeTable(MadeOnClock):
    """One row at each edge of the buckets that `bars` has for the same period."""

    def __init__(self, label: str, period_ns: int, zone: str | None, first_time: Callable[[], int | None]) -> None:
        """`first_time` gives the time of the data's first row, or None before the run or if there is none."""
        self._dtype, self._period_ns = pl.Datetime("ns", zone), period_ns
        super().__init__(label, schema={TIME: self._dtype}, path="made by the clock")
        self._grid, self._first_time = bucket_grid(self._dtype, period_ns), first_time
        self._next: int | None = None

    def next_time(self) -> int:
        """When the next row is due."""
        if self._next is None and (first := self._first_time()) is not None:
            self._next = self._edge_after(first - 1)
        return MAX_NANOS if self._next is None else self._next

    def _edge_after(self, time: int) -> int:
        return int(self._grid.edges(1, np.array([time]))[0])

    def new_rows(self, clock: int) -> Batch | None:
        if (time := self.next_time()) > clock:
            return None
        if (clock - time) // self._period_ns > _MOST_ROWS_AT_ONCE:
            raise QueryError(
                f"One step of {format_duration(clock - time)} would make over {_MOST_ROWS_AT_ONCE:,} rows."
                " Use a longer period or a shorter max_step, or leave out any stray times with start and history=False."
            )
        grid, runs = self._grid, []
        while time <= clock:  # once for each run of equal buckets, which a change of the zone's offset ends
            run = grid.run_ends.searchsorted(time, side="right")
            last = min([clock, *grid.run_ends[run : run + 1].tolist()])
            runs.append(np.arange(0, last - time + 1, grid.lengths[run]) + time)
            time = self._edge_after(runs[-1][-1])
        self._next, times = time, np.concatenate(runs)
        return Batch.of_columns({TIME: column_of_numbers(self._dtype, times)}, len(times))
