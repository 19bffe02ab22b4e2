"""A paced run worked out on paper: the loop's schedule, the data's arrivals and the measured costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from replay.engine.jit import FLAG, FLOAT, FLOATS, INTS, Array, kernel, reads, writes
from replay.measure.arrivals import Arrivals
from replay.measure.costs import Costs, Growth, Load, Stall

_OLDEST, _CLOCK, _LAG, _WORK, _ROWS, _IS_LATE, _HISTORIES = range(7)
"""The columns of the kernel's result, which has a row for each cycle with rows."""
_TABLE, _BY_CALLS, _IS_PER_ROW, _NANOS, _POWER, _CALLS_PER_BATCH, _ROWS_PER_ROW, _HISTORY, _CALLS_OWED = range(9)
"""The columns of a growth: first what it is, then where it stands."""
_VOLUME, _PER_BATCH, _PER_ROW, _PER_ROW_SQUARED, _QUEUED_PER_ROW, _BATCH = range(6)
"""The columns of a table."""
_PRECISION = 1.005
_LONGEST_NS = 1e18


@kernel(
    (
        FLOATS,
        INTS,
        INTS,
        INTS,
        *[writes(np.float64, 2)] * 2,
        reads(np.float64, 2),
        *[FLOAT] * 5,
        FLAG,
        writes(np.float64, 2),
    )
)
def _pace(
    times: Array,
    table_of: Array,
    rows: Array,
    rows_before: Array,
    tables: Array,
    growths: Array,
    stalls: Array,
    fixed: float,
    queued_fixed: float,
    between: float,
    speed: float,
    period: float,
    skips_gaps: bool,
    cycles: Array,
) -> int:
    """Follows `Pacer`: a cycle begins at the next multiple of the period, or as soon after it as it can."""
    began, is_late = period, False
    skipped = done = 0.0
    entry = cycle = stall = 0
    while entry < len(times):
        work, total, oldest, due, clock = fixed, 0.0, 0.0, 0.0, np.inf
        tables[:, _BATCH], queued = 0, queued_fixed
        while entry < len(times) and times[entry] <= clock:
            table = tables[table_of[entry]]
            before = rows_before[entry]
            copies = np.floor((before + rows[entry]) * table[_VOLUME]) - np.floor(before * table[_VOLUME])
            if copies and not total:
                oldest = times[entry]
                if skips_gaps:
                    skipped = max(skipped, oldest - began * speed)
                due = (oldest - skipped) / speed
                if due > began + 0.5 / speed:
                    began = np.ceil(due / period) * period
                    is_late = done > began
                clock = max(skipped + began * speed + 0.5, oldest)
            table[_BATCH] += copies
            total += copies
            entry += 1
        if not total:
            break
        for number in range(len(tables)):
            table, batch = tables[number], tables[number, _BATCH]
            work += table[_PER_BATCH] + batch * (table[_PER_ROW] + batch * table[_PER_ROW_SQUARED]) if batch else 0
            queued += batch * table[_QUEUED_PER_ROW]
        for number in range(len(growths)):
            growth = growths[number]
            batch = tables[int(growth[_TABLE]), _BATCH] * growth[_ROWS_PER_ROW]
            growth[_CALLS_OWED] += growth[_CALLS_PER_BATCH] if batch else 0
            calls = np.floor(growth[_CALLS_OWED])
            cycles[cycle, _HISTORIES + number] = growth[_HISTORY]
            if calls or growth[_IS_PER_ROW]:
                amount = batch if growth[_IS_PER_ROW] else 1
                work += growth[_NANOS] * growth[_HISTORY] ** growth[_POWER] * amount
            growth[_CALLS_OWED] -= calls
            growth[_HISTORY] += calls if growth[_BY_CALLS] else batch
        while stall < len(stalls) and stalls[stall, 0] <= clock:
            work += stalls[stall, 1]
            stall += 1
        ended = min(began + work, _LONGEST_NS)
        done, work = min(max(done, ended) + queued, _LONGEST_NS), work + queued
        cycles[cycle, _OLDEST], cycles[cycle, _CLOCK], cycles[cycle, _LAG] = oldest, clock, done - due
        cycles[cycle, _WORK], cycles[cycle, _ROWS], cycles[cycle, _IS_LATE] = min(work, _LONGEST_NS), total, is_late
        cycle += 1
        deadline = (np.floor(began / period + 1e-9) + 1) * period
        began, is_late = max(deadline, ended + between), max(ended + between, done) > deadline
    return cycle


class ModelRun:
    """Each array has an element for each cycle with rows. Times count from the clock's origin."""

    def __init__(self, cycles: Array) -> None:
        self.oldest, self.clock, self.lag, self.work, self.rows = cycles.T[:_IS_LATE]
        self.is_late = cycles[:, _IS_LATE]
        """Whether the cycle before kept this one from beginning on time."""
        self.histories = cycles[:, _HISTORIES:]
        """For each growth, the calls or rows that its step has had before the cycle."""

    @property
    def worst_lag(self) -> float:
        return float(self.lag.max(initial=0))

    def first_past(self, lag_ns: float) -> int | None:
        past = self.lag > lag_ns
        return int(past.argmax()) if past.any() else None

    def backlog_start(self, cycle: int) -> int:
        """The last cycle, up to this one, that began on time."""
        return int(np.flatnonzero(self.is_late[: cycle + 1] == 0)[-1])

    def strain(self, period_ns: int) -> Array:
        """Lag, for ranking. While all cycles are on time, lag says little but where in a period a row fell."""
        strain: Array = np.maximum(self.lag, period_ns + np.minimum(self.work, period_ns))
        return strain


@dataclass(frozen=True)
class PacedModel:
    arrivals: Arrivals
    costs: Costs
    period_ns: int
    skip_gaps: bool
    own_volumes: tuple[float | None, ...]
    """For each table, the volume that it keeps whatever the load."""

    def volumes(self, volume: float) -> Array:
        return np.array([volume if own is None else own for own in self.own_volumes], np.float64)

    def with_costs(self, *, growth: tuple[Growth, ...], stalls: tuple[Stall, ...]) -> PacedModel:
        return replace(self, costs=replace(self.costs, growth=growth, stalls=stalls))

    def without_costs(self) -> PacedModel:
        """Its cycles all keep their schedule, and show the batches that the feed alone makes."""
        return replace(self, costs=Costs.none(len(self.own_volumes)))

    def run(self, load: Load) -> ModelRun:
        arrivals, costs = self.arrivals, self.costs
        volumes = self.volumes(load.volume)
        queued = np.broadcast_to(costs.queue.per_row, volumes.shape)
        tables = np.column_stack([volumes, costs.per_batch, costs.per_row, costs.per_row_squared, queued, 0 * volumes])
        growths = [
            (
                each.table,
                each.by_calls,
                each.is_per_row,
                each.nanos,
                each.power,
                each.calls_per_batch,
                each.rows_per_row,
                0,
                0,
            )
            for each in costs.growth
        ]
        stalls = sorted((each.end, each.at_volume(load.volume)) for each in costs.stalls)
        cycles = np.empty((len(arrivals.times), _HISTORIES + len(growths)))
        count = _pace(
            *(arrivals.times, arrivals.tables, arrivals.rows, arrivals.rows_before, tables),
            *(np.array(growths, np.float64).reshape(-1, _CALLS_OWED + 1), np.array(stalls, np.float64).reshape(-1, 2)),
            *(costs.fixed, costs.queue.fixed, costs.between, load.speed, self.period_ns, self.skip_gaps, cycles),
        )
        return ModelRun(cycles[:count])

    @property
    def all_at_once(self) -> float:
        """The speed from which every row falls into the first cycle."""
        return max((self.arrivals.span_ns + self.arrivals.blur_ns) / self.period_ns, 1.0)

    def steady_rows_per_second(self, max_lag_ns: int, most_rows: float = 1e12) -> float | None:
        """The highest even rate, in the data's mix of tables. A row waits out one cycle and is done in the next."""
        mix = self.arrivals.table_rows * self.volumes(1.0)
        rows = np.geomspace(1, max(most_rows, 1), 5000)
        batches = np.outer(rows, mix / mix.sum())
        work, queued = self.costs.of_batches(batches), self.costs.queue.of_batches(batches)
        cycle = np.maximum(work + self.costs.between, self.period_ns)
        is_within, work = (cycle + work + queued <= max_lag_ns) & (queued <= cycle), work + queued
        return float((rows * 1e9 / cycle)[is_within].max()) if is_within.any() and work[-1] > work[0] else None


def highest(is_fine: Callable[[float], bool], near: float, least: float, most: float) -> float:
    """The highest value from `least` to `most` that is fine, looked for from `near` outwards; 0 if none is."""
    fine, too_high, stride = 0.0, math.inf, 1.05
    value = min(max(near, least), most)
    while too_high > fine * _PRECISION and fine < most and too_high > least:
        fine, too_high = (value, too_high) if is_fine(value) else (fine, value)
        if fine and too_high < math.inf:
            value = math.sqrt(fine * too_high)
        else:
            value, stride = min(fine * stride, most) if fine else max(too_high / stride, least), stride**2
    return fine
