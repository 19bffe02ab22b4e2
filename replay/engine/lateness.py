"""A promise that a time column is never far behind the clock, which lets joined rows and bars become final."""

import polars as pl

from replay.engine.jit import INT, INTS, MASK, Array, first_positions, is_valid, kernel
from replay.engine.node import Node
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.errors import QueryError
from replay.times.durations import duration_nanos, format_duration
from replay.times.ticks import common_datetime, nanos_per_tick


@kernel((INTS, INT, INTS, INT, MASK, INT))
def _first_too_late(clocks: Array, clock_ns: int, values: Array, value_ns: int, valid: Array, lateness_ns: int) -> int:
    """The first row that breaks the promise, or -1. Values are clamped so that nothing overflows."""
    limit = HIGHEST // value_ns
    for row in range(len(values)):
        earliest = max(clocks[row] * clock_ns, LOWEST + lateness_ns) - lateness_ns
        if min(max(values[row], -limit), limit) * value_ns < earliest and is_valid(valid, row):
            return row
    return -1


class Lateness:
    def __init__(self, table: Node, time: str, nanos_per_value: int, duration: object) -> None:
        """`nanos_per_value` is the unit in which `require_kept` is given the values of `time`."""
        self.nanos = duration_nanos(duration, "lateness")
        self._time, self._nanos_per_value, self._clock = time, nanos_per_value, table.time_column or ""
        if self.nanos < 0:
            raise QueryError(f"lateness cannot be negative, but it is {duration!r}.")
        if not table.follows_clock(self._clock):
            raise QueryError(
                "lateness needs a table that has kept its time column and whose rows become final."
                " Use it before the operation that drops the column or changes rows, or leave lateness out."
            )
        if common_datetime([table.schema[self._clock], table.schema[time]]) is None:
            raise QueryError(
                f"lateness compares {time!r} ({table.schema[time]}) with {self._clock!r}, so both must"
                " be datetimes, and both have a zone or neither."
            )
        table.require_clock()
        self._nanos_per_tick = nanos_per_tick(table.schema[self._clock])

    def require_kept(self, rows: Batch, values: Array, has_value: Array) -> None:
        """Each row is held to its own clock time, so that the step decides nothing."""
        clocks, value_ns = rows.times(self._clock), self._nanos_per_value
        if (late := _first_too_late(clocks, self._nanos_per_tick, values, value_ns, has_value, self.nanos)) >= 0:
            row = rows.take(first_positions(1) + late, (self._time, self._clock))
            time, clock = (row.series(name).cast(pl.String).item() for name in (self._time, self._clock))
            raise QueryError(
                f"The row with {self._clock} {clock} has {self._time} {time}, which is more than"
                f" lateness={format_duration(self.nanos)!r} behind. Allow more, or leave lateness out."
            )
