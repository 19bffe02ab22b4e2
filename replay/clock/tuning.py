"""The rules that choose how far the clock moves in the next cycle."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from replay.clock.cost import CostModel
from replay.times.durations import format_duration

Tuning = Literal["lookahead", "ratio", "event"]

_GROWTH = 4
"""A table releases at most this many times its largest measured batch, since cost need not be linear."""
_FIRST_ROWS = 16
_CLOSE_ENOUGH = 0.98
_OVERSHOOT_IN_DOUBT = 1.25
_SLOW_CYCLES_BEFORE_WARNING = 8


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
        self,
        tables: Sequence[Upcoming],
        cost: CostModel,
        bounds: StepBounds,
        target_ns: int,
        logger: logging.Logger,
    ) -> None:
        self.tables, self.cost, self.bounds, self.target_ns, self.logger = (
            tables,
            cost,
            bounds,
            target_ns,
            logger,
        )
        self.last_step = self.last_nanos = 0

    def step(self, clock: int, longest: int) -> int:
        """The next step from `clock`. Anything from `longest` up reaches the end."""
        return self.bounds.shortest

    def cycles_left(self, span: int, row_nanos: float, rows_left: int, rows_per_cycle: float) -> float:
        """How many more cycles it should take to cross `span`, whose rows cost `row_nanos`."""
        bounds = self.bounds
        by_work = row_nanos / self.row_budget()
        return min(by_work + span / bounds.longest, span / bounds.shortest)

    def row_budget(self) -> float:
        """The time that a cycle can give to its rows."""
        fixed = self.cost.parts[0]
        # With no room under the target, rows get as much as the fixed part: at most twice the least run time.
        return self.target_ns - fixed if fixed < 0.9 * self.target_ns else fixed


class Ratio(Rule):
    def step(self, clock: int, longest: int) -> int:
        return self.bounds.clamp(self.last_step * self.target_ns // max(self.last_nanos, 1))


class Event(Rule):
    def step(self, clock: int, longest: int) -> int:
        return (
            min(
                [table.next_ns for table in self.tables if table.next_ns is not None], default=clock + longest
            )
            - clock
        )

    def cycles_left(self, span: int, row_nanos: float, rows_left: int, rows_per_cycle: float) -> float:
        return rows_left / max(rows_per_cycle, 1)


class Lookahead(Rule):
    _slow_cycles = 0

    def step(self, clock: int, longest: int) -> int:
        low, high = self.bounds.shortest, min(self.bounds.longest, longest)
        self._warn_if_out_of_reach()
        if low >= high:
            return low
        high = max(low, min(high, *(table.read_toward(clock + high) - clock for table in self.tables)))
        budget = self.row_budget() / self.cost.caution
        limits = [
            (table, per_row / budget, doubt / budget, 1 / max(_GROWTH * most, _FIRST_ROWS))
            for table, per_row, doubt, most in zip(
                self.tables, self.cost.parts[1:], self.cost.doubts(), self.cost.most_rows(), strict=True
            )
            if table.next_ns is not None and table.next_ns <= clock + high
        ]

        def load(step: int) -> float:
            """The share of what a cycle may take that this step would use."""
            expected = variance = growth = 0.0
            for table, per_row, doubt, per_allowed_row in limits:
                rows = table.rows_through(clock + step)
                expected += rows * per_row
                variance += (rows * doubt) ** 2
                growth = max(growth, rows * per_allowed_row)
            return max(expected, growth, (expected + variance**0.5 / 2) / _OVERSHOOT_IN_DOUBT)

        if load(high) <= 1:
            return high
        middle, load_at_low = min(max(2 * self.last_step, low + 1), high), load(low)
        while high - low > 1 and load_at_low < _CLOSE_ENOUGH:
            if (found := load(middle)) <= 1:
                low, load_at_low = middle, found
            else:
                high = middle
            middle = (low + high) // 2
        # Rows with one time cannot be split, so if the very next are too many, they go alone.
        return high if load_at_low == 0 else low

    def _warn_if_out_of_reach(self) -> None:
        fixed = self.cost.parts[0]
        if self._slow_cycles < _SLOW_CYCLES_BEFORE_WARNING:
            self._slow_cycles = self._slow_cycles + 1 if fixed >= self.target_ns else 0
            if self._slow_cycles == _SLOW_CYCLES_BEFORE_WARNING:
                self.logger.warning(
                    "The target cycle of %s cannot be met: a cycle costs about %s before its first row."
                    " Cycles will be longer; raise target_cycle, or cut the query's cost per cycle.",
                    format_duration(self.target_ns),
                    format_duration(fixed),
                )


RULES: dict[str, type[Rule]] = {"lookahead": Lookahead, "ratio": Ratio, "event": Event}
