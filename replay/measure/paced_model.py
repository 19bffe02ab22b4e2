"""A paced run worked out on paper: the loop's schedule, the data's arrivals and the measured costs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.clock.data_clock import stray_gap_ns
from replay.engine.jit import FLOAT, FLOATS, INTS, Array, kernel, reads, writes
from replay.measure.statistics import StatisticsLog
from replay.sources.feed import Feed

_SLOWEST_SPEED = 2.0**-20
_BISECTIONS = 8
_SCAN_STEP, _SCAN_LENGTH = 0.99, 30


@dataclass(frozen=True)
class Arrivals:
    """The rows of all tables in time order. One entry stands for several rows of a large table."""

    times: Array
    """Nanoseconds from the clock's origin."""
    tables: Array
    rows: Array

    @classmethod
    def of(cls, feeds: Sequence[Feed], log: StatisticsLog) -> "Arrivals":
        times, tables, rows = [], [], []
        for number, (feed, history) in enumerate(zip(feeds, log.rows_at_start, strict=True)):
            sampled = feed.arrivals()
            edges = np.arange(len(sampled) + 1) * feed.sample_stride
            counts = np.diff(np.clip(edges, history, feed.recording.rows))
            # Stray rows from before the origin come with the first cycle.
            times.append((np.maximum(sampled[counts > 0], log.origin) - log.origin).view(np.uint64))
            rows.append(counts[counts > 0])
            tables.append(np.full(len(rows[-1]), number))
        merged = np.concatenate(times)
        order = merged.argsort(kind="stable")
        return cls(merged[order].astype(np.float64), np.concatenate(tables)[order], np.concatenate(rows)[order])


@dataclass(frozen=True)
class Costs:
    """All in nanoseconds."""

    fixed: float
    per_row: Array
    empty: float
    """A cycle with no rows."""
    between: float
    between_per_row: float

    def times(self, factor: float) -> "Costs":
        return Costs(*(factor * part for part in vars(self).values()))


@dataclass(frozen=True)
class Outcome:
    lag: float
    """The longest of the run."""
    busiest: tuple[int, int]
    """The first and last arrival of the stretch in which the run falls furthest behind."""
    largest_batch: Array
    """The rows per table of the costliest cycle."""


@kernel((FLOATS, INTS, INTS, reads(np.float64), *[FLOAT] * 7, writes(np.float64), writes(np.float64)))
def _pace(
    times: Array,
    tables: Array,
    rows: Array,
    per_row: Array,
    fixed: float,
    empty: float,
    between: float,
    between_per_row: float,
    speed: float,
    period: float,
    skipped_gap: float,
    batch: Array,
    largest_batch: Array,
) -> tuple[float, int, int]:
    """Follows `Pacer`: a cycle begins at the next multiple of the period, or as soon after it as it can."""
    worst_lag = worst_wait = most_work = skipped = clock = last_began = 0.0
    began, was_late = period, False
    arrival = stretch_first = worst_first = worst_last = 0
    while arrival < len(times):
        oldest = times[arrival]
        if oldest - clock > skipped_gap:
            skipped = max(skipped, oldest - began * speed)
        due = (oldest - skipped) / speed
        if oldest > skipped + began * speed + 0.5:  # empty cycles come first
            if empty + between > period:
                began += np.ceil((due - began) / (empty + between)) * (empty + between)
            else:
                began = np.ceil(due / period) * period
            last_began, was_late = began - max(period, empty + between), False
        if not was_late:
            stretch_first = arrival
        clock = max(skipped + began * speed + 0.5, oldest)
        batch[:] = 0
        work = total = 0.0
        while arrival < len(times) and times[arrival] <= clock:
            batch[tables[arrival]] += rows[arrival]
            work += rows[arrival] * per_row[tables[arrival]]
            total += rows[arrival]
            arrival += 1
        ended = began + fixed + work
        worst_lag = max(worst_lag, ended - due)
        # Unlike the lag, this does not depend on where in the period the oldest row happened to fall.
        if ended - last_began > worst_wait:
            worst_wait, worst_first, worst_last = ended - last_began, stretch_first, arrival - 1
        if work >= most_work:
            most_work = work
            for table in range(len(batch)):
                largest_batch[table] = batch[table]
        deadline = (np.floor(began / period + 1e-9) + 1) * period
        ready = ended + between + between_per_row * total
        last_began, began, was_late = began, max(deadline, ready), ready > deadline
    return worst_lag, worst_first, worst_last


@dataclass(frozen=True)
class PacedModel:
    arrivals: Arrivals
    costs: Costs
    period_ns: int
    skip_gaps: bool

    def slowed(self, factor: float) -> "PacedModel":
        return replace(self, costs=self.costs.times(factor))

    def run(self, speed: float) -> Outcome:
        arrivals, costs = self.arrivals, self.costs
        batch, largest_batch = np.zeros((2, len(costs.per_row)))
        lag, first, last = _pace(
            *(arrivals.times, arrivals.tables, arrivals.rows),
            *(costs.per_row, costs.fixed, costs.empty, costs.between, costs.between_per_row),
            *(speed, self.period_ns, 0.0 if self.skip_gaps else stray_gap_ns(speed * self.period_ns)),
            *(batch, largest_batch),
        )
        return Outcome(lag, (first, last), largest_batch)

    @property
    def all_at_once(self) -> float:
        """The speed from which every row falls into the first cycle."""
        return max(float(self.arrivals.times[-1]) / self.period_ns, 1.0)

    def highest_speed(self, is_fine: Callable[[Outcome], bool]) -> float:
        """The speed up to which all runs are fine: 0 if none is, and infinity if every one is."""
        speed = 1.0
        while not is_fine(self.run(speed)):
            speed /= 2
            if speed < _SLOWEST_SPEED:
                return 0.0
        if speed == 1:
            while is_fine(self.run(2 * speed)):
                speed *= 2
                if speed >= self.all_at_once:
                    return math.inf
        too_fast = 2 * speed
        for _ in range(_BISECTIONS):
            middle = (speed + too_fast) / 2
            speed, too_fast = (middle, too_fast) if is_fine(self.run(middle)) else (speed, middle)
        # Lag is jagged in speed, since bursts fall differently across cycles. A lucky speed is no limit.
        lower, fine_in_a_row = speed, 0
        while fine_in_a_row < _SCAN_LENGTH and lower >= _SLOWEST_SPEED:
            lower *= _SCAN_STEP
            fine_in_a_row += 1
            if not is_fine(self.run(lower)):
                speed, fine_in_a_row = lower * _SCAN_STEP, 0
        return speed

    def steady_rows_per_second(self, max_lag_ns: int) -> float | None:
        """The highest even rate, in the data's mix. A row waits out one cycle and is done in the next."""
        arrivals, costs = self.arrivals, self.costs
        per_row = float(np.average(costs.per_row[arrivals.tables], weights=arrivals.rows))
        if not per_row:
            return None
        rows = min(
            (max_lag_ns - self.period_ns - costs.fixed) / per_row,
            (max_lag_ns - 2 * costs.fixed - costs.between) / (2 * per_row + costs.between_per_row),
        )
        cycle = costs.fixed + costs.between + rows * (per_row + costs.between_per_row)
        return rows * 1e9 / max(cycle, self.period_ns) if rows > 0 else None
