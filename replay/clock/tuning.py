"""The rules that choose how far the clock moves in the next cycle."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul, truediv
from typing import Literal, Protocol

from replay.clock.cost import CostModel
from replay.times.durations import format_duration

Tuning = Literal["lookahead", "ratio", "event"]

_GROWTH, _GROWTH_NEAR_TARGET = 4, 1.4
"""A table releases at most this many times its largest measured batch, since cost need not be linear."""
_FIRST_ROWS = 8
_CLOSE_ENOUGH = 0.98
_OVERSHOOT_IN_DOUBT = 1.25
_FIXED_SHARE = 0.9
"""A fixed part above this share of the target leaves no useful room for rows."""
_PROBES, _CYCLES_BETWEEN_PROBES = 2, 24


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
        # With no room under the target, rows get as much as the fixed part: at most twice the least run time.
        return self.target_ns - fixed if fixed < _FIXED_SHARE * self.target_ns else fixed


class Ratio(Rule):
    def step(self, clock: int, longest: int) -> int:
        return self.bounds.clamp(self.last_step * self.target_ns // max(self.last_nanos, 1))


class Event(Rule):
    def step(self, clock: int, longest: int) -> int:
        return (
            min([table.next_ns for table in self.tables if table.next_ns is not None], default=clock + longest) - clock
        )

    def cycles_left(self, span: int, row_nanos: float, rows_left: int, rows_per_cycle: float) -> float:
        return rows_left / max(rows_per_cycle, 1)


class Lookahead(Rule):
    _slow_probes = _since_probe = _record_rows = 0
    _is_probing = _has_warned = _is_record_costly = False

    def step(self, clock: int, longest: int) -> int:
        low, high = self.bounds.shortest, self.bounds.longest
        if low >= high or low >= longest or self._must_probe():
            return low
        return self._search(clock, low, min(high, longest))

    def _search(self, clock: int, low: int, high: int) -> int:
        """The longest step within these bounds that does not overload a cycle."""
        high = max(low, min(high, *(table.read_toward(clock + high) - clock for table in self.tables)))
        cost, most_total_rows = self.cost, self._most_total_rows()
        budget, growth = self.row_budget() / cost.caution, _GROWTH if cost.caution == 1 else 1
        most_rows = [max(growth * most, _FIRST_ROWS) for most in cost.most_rows()]

        def load(step: int) -> float:
            """The share of what a cycle may take that this step would use."""
            rows = [table.rows_through(clock + step) for table in self.tables]
            expected = sum(map(mul, rows, cost.parts[1:]))
            in_doubt = (expected + cost.doubt(rows) / 2) / _OVERSHOOT_IN_DOUBT
            return max(max(expected, in_doubt) / budget, sum(rows) / most_total_rows, *map(truediv, rows, most_rows))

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

    def _most_total_rows(self) -> float:
        """Once cycles near their planned time, new records come in small steps: cost may outgrow the rows."""
        planned = self.cost.parts[0] + self.row_budget() if self._slow_probes else self.target_ns
        if self.last_nanos <= _OVERSHOOT_IN_DOUBT * planned:
            self._record_rows = max(self._record_rows, self.last_rows)
        if self.last_rows >= self._record_rows:
            self._is_record_costly = self.last_nanos - self.cost.parts[0] > self.row_budget() / 2
        growth = _GROWTH_NEAR_TARGET if self._is_record_costly else _GROWTH
        return max(growth * self._record_rows, _FIRST_ROWS * len(self.tables))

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
        if self._slow_probes >= _PROBES and not self._has_warned:
            self._has_warned = True
            self.logger.warning(
                "The target cycle of %s cannot be met: a cycle costs about %s even at the shortest step."
                " Cycles will be longer; raise target_cycle, or cut the query's cost per cycle.",
                format_duration(self.target_ns),
                format_duration(self.cost.parts[0]),
            )
        self._is_probing = self._slow_probes < _PROBES or self._since_probe > _CYCLES_BETWEEN_PROBES
        return self._is_probing


RULES: dict[str, type[Rule]] = {"lookahead": Lookahead, "ratio": Ratio, "event": Event}
