"""The rules that choose how far the clock moves in the next cycle."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import mul, truediv
from typing import Literal, Protocol

from replay.clock.batch_floor import BatchFloor
from replay.clock.cost import CostModel
from replay.times.durations import format_duration

Tuning = Literal["lookahead", "ratio", "event"]

_GROWTH, _GROWTH_NEAR_TARGET = 4, 1.4
"""A table releases at most this many times its largest measured batch, since cost need not be linear."""
_FIRST_ROWS = 8
"""What a table may release before anything is known of its cost."""
_CLOSE_ENOUGH = 0.98
"""The search ends at a step that fills this share of the cycle."""
_OVERSHOOT_IN_DOUBT = 1.25
"""How far over its budget a cycle may go if the uncertain part of its cost comes true."""
_FIXED_SHARE = 0.9
"""A fixed part above this share of the target leaves no useful room for rows."""
_PROBES, _CYCLES_BETWEEN_PROBES = 2, 24
"""A probe is a cycle of the shortest step, which measures the fixed part."""


class Upcoming(Protocol):
    """What the rules may know of a table: its times ahead, but none of its values."""

    next_ns: int | None
    rows_left: int

    def rows_through(self, time_ns: int) -> int:
        """How many rows not yet released lie at or before a time that has been read."""

    def read_toward(self, time_ns: int) -> int:
        """Read ahead within the buffer's bound, and return the time up to which all rows are known."""


@dataclass
class StepBounds:
    shortest: int
    longest: int

    def clamp(self, step: float) -> int:
        return max(self.shortest, int(min(step, self.longest)))


class Rule:
    """Steps by the shortest step. The other rules do so too until they have a cycle to learn from."""

    def __init__(
        self, tables: Sequence[Upcoming], cost: CostModel, bounds: StepBounds, target_ns: int, logger: logging.Logger
    ) -> None:
        self.tables, self.cost, self.bounds, self.target_ns, self.logger = (tables, cost, bounds, target_ns, logger)
        self.last_step = self.last_nanos = self.last_rows = 0

    def observe(self, step: int, rows: int, nanos: int) -> None:
        """Take note of the cycle that has just ended."""
        self.last_step, self.last_rows, self.last_nanos = step, rows, nanos

    def step(self, clock: int, longest: int) -> int:
        """The next step from `clock`. Anything from `longest` up reaches the end."""
        return self.bounds.shortest

    def cycles_left(self, span: int, row_nanos: float, rows_left: int, rows_per_cycle: float) -> float:
        """How many more cycles it should take to cross `span`, whose rows cost `row_nanos`."""
        bounds = self.bounds
        if bounds.shortest == bounds.longest:
            return span / bounds.shortest
        by_work = row_nanos / self.row_budget()
        return min(by_work + span / bounds.longest, span / bounds.shortest)

    def row_budget(self) -> float:
        """The time that a cycle can give to its rows."""
        fixed = self.cost.parts[0]
        if fixed >= _FIXED_SHARE * self.target_ns:
            return fixed  # the target is out of reach, and this keeps the run within twice its least time
        return max(self.target_ns - fixed, fixed / 2)  # and this within three times


class Ratio(Rule):
    """Scales the last step by the target over the time that it took."""

    def step(self, clock: int, longest: int) -> int:
        return self.bounds.clamp(self.last_step * self.target_ns // max(self.last_nanos, 1))


class Event(Rule):
    """Steps to the next time at which any table has a row."""

    def step(self, clock: int, longest: int) -> int:
        return (
            min([table.next_ns for table in self.tables if table.next_ns is not None], default=clock + longest) - clock
        )

    def cycles_left(self, span: int, row_nanos: float, rows_left: int, rows_per_cycle: float) -> float:
        return rows_left / max(rows_per_cycle, 1)


class Lookahead(Rule):
    """Counts the rows ahead, and takes the longest step whose rows should fit in the target."""

    _slow_probes = _since_probe = _largest_rows = 0
    _is_probing = _has_warned = _is_largest_costly = _was_limited = False

    @cached_property
    def _floor(self) -> BatchFloor:
        return BatchFloor(self.target_ns)

    def observe(self, step: int, rows: int, nanos: int) -> None:
        super().observe(step, rows, nanos)
        self._floor.observe(rows, nanos, self._was_limited)
        self._was_limited = False
        if self._floor.least_rows and nanos > 2 * self.target_ns:
            self._warn_of_target("most of a cycle's time does not depend on its rows")

    def step(self, clock: int, longest: int) -> int:
        low, high = self.bounds.shortest, self.bounds.longest
        if low >= high or low >= longest:
            return low
        if not (self._floor.least_rows or self._floor.trial_rows) and self._must_probe():
            return low
        return self._search(clock, low, min(high, longest))

    def _search(self, clock: int, low: int, high: int) -> int:
        """The longest step within these bounds that does not overload a cycle."""
        high = max(low, min(high, *(table.read_toward(clock + high) - clock for table in self.tables)))
        cost, most_total_rows = self.cost, self._most_total_rows()
        budget, growth = self.row_budget() / cost.caution, _GROWTH if cost.caution == 1 else 1
        most_rows = [max(growth * most, _FIRST_ROWS) for most in cost.most_rows()]
        tables, floor, row_costs = self.tables, self._floor, cost.parts[1:]
        if cost.is_pooled:
            tables = [table for table in tables if table.next_ns is not None and table.next_ns <= clock + high]

        def load(step: int) -> float:
            """The share of what a cycle may take that this step would use."""
            rows = [table.rows_through(clock + step) for table in tables]
            rows = [sum(rows)] if cost.is_pooled else rows
            if floor.trial_rows:
                return sum(rows) / floor.trial_rows
            expected = sum(map(mul, rows, row_costs, strict=False))  # pooled tables have one count
            in_doubt = (expected + cost.doubt(rows) / 2) / _OVERSHOOT_IN_DOUBT
            share = max(
                max(expected, in_doubt) / budget,
                sum(rows) / most_total_rows,
                *map(truediv, rows, most_rows, strict=True),
            )
            return min(share, sum(rows) / floor.least_rows) if floor.least_rows else share

        if load(high) <= 1:
            return high
        self._was_limited = True
        middle, load_at_low = min(max(2 * self.last_step, low + 1), high), load(low)
        while high - low > 1 and load_at_low < _CLOSE_ENOUGH:
            if (found := load(middle)) <= 1:
                low, load_at_low = middle, found
            else:
                high = middle
            middle = (low + high) // 2
        # Rows with one time cannot be split, so if the very next are too many, they go alone.
        return high if load_at_low == 0 else low

    def _most_total_rows(self) -> float:
        """A limit on the next batch, from the largest so far. Near the target it grows slowly."""
        planned = self.cost.parts[0] + self.row_budget() if self._slow_probes else self.target_ns
        if self.last_nanos <= _OVERSHOOT_IN_DOUBT * planned:
            self._largest_rows = max(self._largest_rows, self.last_rows)
        if self.last_rows >= self._largest_rows:
            self._is_largest_costly = self.last_nanos - self.cost.parts[0] > self.row_budget() / 2
        growth = _GROWTH_NEAR_TARGET if self._is_largest_costly else _GROWTH
        return max(growth * self._largest_rows, _FIRST_ROWS * len(self.tables))

    def _must_probe(self) -> bool:
        """Whether to take the shortest step, to see if the fixed part really leaves no room for rows.

        Two slow outliers, or a cost that grows faster than the rows, look the same until that is tried.
        """
        was_probe, self._is_probing = self._is_probing, False
        if self.cost.parts[0] < _FIXED_SHARE * self.target_ns:
            self._slow_probes = self._since_probe = 0
            return False
        if was_probe:
            self._since_probe = 0
            self._slow_probes = self._slow_probes + 1 if self.last_nanos >= _FIXED_SHARE * self.target_ns else 0
        self._since_probe += 1
        if self._slow_probes >= _PROBES:
            self._warn_of_target(f"a cycle costs about {format_duration(self.cost.parts[0])} even at the shortest step")
        self._is_probing = self._slow_probes < _PROBES or self._since_probe > _CYCLES_BETWEEN_PROBES
        return self._is_probing

    def _warn_of_target(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.logger.warning(
                "The target cycle of %s cannot be met: %s."
                " Cycles will be longer; raise target_cycle, or cut the query's cost per cycle.",
                format_duration(self.target_ns),
                reason,
            )


RULES: dict[str, type[Rule]] = {"lookahead": Lookahead, "ratio": Ratio, "event": Event}
