"""A table whose rows are made by the clock itself."""

from collections.abc import Callable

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
            self._next = self._grid.end_after(first - 1)
        return MAX_NANOS if self._next is None else self._next

    def new_rows(self, clock: int) -> Batch | None:
        if (time := self.next_time()) > clock:
            return None
        if (clock - time) // self._period_ns > _MOST_ROWS_AT_ONCE:
            raise QueryError(
                f"One step of {format_duration(clock - time)} would make over {_MOST_ROWS_AT_ONCE:,} rows."
                " Use a longer period or a shorter max_step, or leave out any stray times with start and history=False."
            )
        times, self._next = self._grid.ends_between(time - 1, clock), self._grid.end_after(clock)
        return Batch.of_columns({TIME: column_of_numbers(self._dtype, times)}, len(times))
