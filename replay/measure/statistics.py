"""One row per cycle. Only what cannot be worked out later is stored, as plain integers."""

from array import array
from typing import NamedTuple

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, never_history
from replay.engine.jit import Array
from replay.engine.lineage import Ids, Lineage
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import Order
from replay.outputs.history import Contents, History
from replay.times.durations import MAX_NANOS

NO_LAG = -1
_FIELDS = ["wall", "clock", "nanos", "step", "eta", "elapsed", "lag", "oldest"]
_WALL, _NANOS, _STEP, _ELAPSED, _LAG = map(_FIELDS.index, ("wall", "nanos", "step", "elapsed", "lag"))
_UTC = pl.Datetime("ns", "UTC")


class Others(NamedTuple):
    """What a run measured of the other systems that it sent rows to."""

    waits_ns: Array
    """For each cycle, the part of its time that went to waiting for them."""
    service_ns: Array
    """For each cycle, the time that the slowest of them was busy with its rows."""
    busiest: str
    is_measured: bool
    """False if a service time is only an upper bound."""
    was_paused: bool
    """Whether they could work off rows while the run stood still, which a live feed never does."""
    silent: str | None
    """The label of one that has failed, or has yet to confirm a row."""
    notes: list[str]


class StatisticsLog:
    def __init__(self) -> None:
        self.values = array("q")
        """For each cycle: `_FIELDS`, then the rows left in each table. `lag` is of the row whose time is `oldest`."""
        self.cycles = 0
        self.is_complete = False
        self.zone: str | None = None
        self.origin = 0
        self.start: int | None = None
        """Rows before this time are history."""
        self.speeds: list[tuple[int, float]] = []
        """Each speed that the run was paced at, after the cycle from which it held."""
        self.table_rows: list[int] = []
        self.rows_at_start: list[int] = []
        """Rows released before the first cycle, as history."""
        self.jumps: list[tuple[int, int]] = []
        """Stray gaps, which do not count as data time replayed."""

    @property
    def width(self) -> int:
        return len(_FIELDS) + len(self.table_rows)

    def amend_next_step(self, step: int) -> None:
        if self.cycles and not self.is_complete:
            self.values[_STEP - self.width] = min(step, np.iinfo(np.int64).max)

    def amend_lag(self, cycle: int, lag: int) -> None:
        self.values[cycle * self.width + _LAG] = min(lag, MAX_NANOS)

    def lag_of(self, cycle: int) -> int:
        return self.values[cycle * self.width + _LAG]

    def extend_last_cycle(self, nanos: int, wall: int, elapsed: int) -> None:
        """Have it end now, after so much more time."""
        values, width = self.values, self.width
        values[_NANOS - width] += nanos
        values[_WALL - width], values[_ELAPSED - width] = wall, elapsed

    def last_nanos_and_lag(self) -> tuple[int, int]:
        width = self.width
        return self.values[_NANOS - width], self.values[_LAG - width]

    def field(self, name: str, cycles: int) -> Array:
        return np.array(self.values[_FIELDS.index(name) : cycles * self.width : self.width], np.int64)

    def cycle_speeds(self, cycles: int) -> Array:
        """The speed of each cycle that was paced."""
        speeds = np.ones(cycles)
        for cycle, speed in self.speeds:
            speeds[cycle:] = speed
        return speeds

    def replayed_times(self, times: Array) -> Array:
        """When rows of these sorted times come: history does not, and stray early rows come at the origin."""
        return np.maximum(times[0 if self.start is None else times.searchsorted(self.start) :], self.origin)

    def replayed(self, clocks: Array) -> Array:
        """The data time that had been replayed at each of these clocks."""
        replayed: Array = (clocks - self.origin).view(np.uint64)
        for before, after in self.jumps:
            if before >= self.origin:
                replayed[clocks >= after] -= np.uint64(after - before)
        return replayed

    def frame(self, start: int, stop: int) -> pl.DataFrame:
        """The statistics of cycles `start` to `stop`."""
        first, tables = max(start - 1, 0), len(self.table_rows)
        stored = np.frombuffer(self.values[first * self.width : stop * self.width], np.int64).reshape(-1, self.width)
        totals = np.array(self.table_rows, np.int64)
        released = totals - stored[:, len(_FIELDS) :]
        total = released.sum(axis=1)
        cycle_rows = np.diff(total, prepend=sum(self.rows_at_start))[start - first :]
        steps = np.diff(stored[:, 1], prepend=self.origin).view(np.uint64)[start - first :].astype(np.float64)
        stored, released, total = stored[start - first :], released[start - first :], total[start - first :]
        wall, clock, nanos, step, eta, elapsed, lag, _ = stored[:, : len(_FIELDS)].T
        with np.errstate(all="ignore"):
            fractions = np.where(totals > 0, released / totals, 1.0)
            ratio, cycle_ratio = self.replayed(clock) / elapsed, steps / nanos

        def lists(values: Array, dtype: type[pl.DataType]) -> pl.Series:
            if not (tables and len(values)):
                return pl.Series([[]] * len(values), dtype=pl.List(dtype))
            return pl.Series(np.ascontiguousarray(values)).arr.to_list()

        return pl.DataFrame(
            {
                "Timestamp": pl.Series(wall).cast(_UTC),
                "DataTimestamp": pl.Series(clock).cast(pl.Datetime("ns", self.zone)),
                "CycleNanos": nanos,
                "NextCycleDataStepNanos": step,
                "Complete": (np.arange(start, stop) == self.cycles - 1) & self.is_complete,
                "RowsReleased": lists(released, pl.Int64),
                "FractionComplete": lists(fractions, pl.Float64),
                "TotalRowsReleased": total,
                "ETANanos": eta,
                "DataTimeRealTimeRatio": pl.Series(ratio, nan_to_null=True),
                "CompletionTarget": pl.Series(wall + np.minimum(eta, np.iinfo(np.int64).max - wall)).cast(_UTC),
                "CycleRows": cycle_rows,
                "CycleRatio": pl.Series(cycle_ratio, nan_to_null=True),
                "LagNanos": pl.Series(lag).replace(NO_LAG, None),
            }
        )


def _schema(zone: str | None) -> pl.Schema:
    """Written out, since making a frame would start polars' threads, which a forked process cannot do without."""
    return pl.Schema(
        {
            "Timestamp": _UTC,
            "DataTimestamp": pl.Datetime("ns", zone),
            "CycleNanos": pl.Int64(),
            "NextCycleDataStepNanos": pl.Int64(),
            "Complete": pl.Boolean(),
            "RowsReleased": pl.List(pl.Int64),
            "FractionComplete": pl.List(pl.Float64),
            "TotalRowsReleased": pl.Int64(),
            "ETANanos": pl.Int64(),
            "DataTimeRealTimeRatio": pl.Float64(),
            "CompletionTarget": _UTC,
            "CycleRows": pl.Int64(),
            "CycleRatio": pl.Float64(),
            "LagNanos": pl.Int64(),
        }
    )


class StatisticsSource(Node):
    """Feeds operators and subscribers on the statistics. It only runs once there is one."""

    def __init__(self, log: StatisticsLog) -> None:
        super().__init__("statistics")
        self.follows_statistics = True
        self.log = log
        self._zone = log.zone
        self.declare(
            schema=_schema(log.zone),
            kind=Kind.APPENDS,
            order=Order(),
            time_column="Timestamp",
            clocks=frozenset(),
            bar_ends={},
            timed_by=[],
            backlog=None,
            is_history=never_history,
            lineage=Lineage({}, keys=None, ids=Ids.NEW),
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=True,
            path="one row after each cycle",
        )

    def in_zone(self, zone: str | None, running: list[Node]) -> StatisticsSource:
        """A source whose data times have this zone. Queries built before it was known keep their plain times."""
        if zone != self._zone and not self.has_readers:
            self._zone, self.schema = zone, dict(_schema(zone))
        if zone == self._zone:
            return self
        running.append(StatisticsSource(self.log))
        return running[-1]  # type: ignore[return-value]

    def frame(self, start: int, stop: int) -> pl.DataFrame:
        frame = self.log.frame(start, stop)
        if self._zone == self.log.zone:
            return frame
        return frame.with_columns(pl.col("DataTimestamp").dt.replace_time_zone(None).dt.replace_time_zone(self._zone))

    def compute(self, tick: Tick) -> Change | None:
        cycles = self.log.cycles
        return Change(Batch.of_frame(self.frame(cycles - 1, cycles)), cycles - 1) if cycles else None


class _Cycles:
    """A range of the log, as a part of a history."""

    def __init__(self, source: StatisticsSource, start: int, stop: int) -> None:
        self._source, self._start, self.length = source, start, stop - start

    def frame(self) -> pl.DataFrame:
        return self._source.frame(self._start, self._start + self.length)

    def tail(self, rows: int) -> _Cycles:
        return _Cycles(self._source, self._start + self.length - rows, self._start + self.length)


class StatisticsHistory(History):
    """The log is the history, so nothing is kept twice."""

    def __init__(self, node: StatisticsSource) -> None:
        super().__init__(node, None)
        self._source, self._log = node, node.log

    @property
    def rows_seen(self) -> int:
        return self._log.cycles

    def contents(self, most_open_rows: int | None = None) -> Contents:
        cycles = self._log.cycles
        return Contents(self.node, [_Cycles(self._source, 0, cycles)], None, cycles)
