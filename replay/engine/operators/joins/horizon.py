"""How far back a general as-of join's left rows can still look, which tells it what right rows to drop."""

import polars as pl

from replay.engine.jit import FLOAT, INTS, POSITIONS, Array, kernel, positions
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.asof_match import AsOfMatch
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.leads import lead_ns
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.errors import QueryError
from replay.times.ticks import nanos_per_tick


@kernel((INTS, FLOAT, INTS, FLOAT, POSITIONS))
def _extremes(clocks: Array, clock_ns: float, values: Array, value_ns: float, codes: Array) -> tuple[float, int]:
    """The longest delay of a value behind its clock time, as a float that cannot overflow, and the lowest value."""
    delay, lowest = 0.0, HIGHEST
    for row in range(len(values)):
        if codes[row]:
            delay, lowest = max(delay, clocks[row] * clock_ns - values[row] * value_ns), min(lowest, values[row])
    return delay, lowest


class Horizon:
    """The lowest as-of value that a left row may still have.

    For a match at a fixed distance from the left clock, it follows the left frontier. Otherwise `lateness` promises
    nothing of left rows, so it trails by `lateness` plus twice the worst delay so far, and a row behind it is an error.
    """

    def __init__(self, left: Node, match: AsOfMatch, lateness_ns: int, clock: str | None) -> None:
        """`clock` is the column from which delays are measured, or None if each is known to be `lateness_ns`."""
        self._left, self._match, self._lateness_ns, self._clock = left, match, lateness_ns, clock
        self._worst_delay_ns, self._value = 0, LOWEST
        self._clock_ns = 1.0 if clock is None else float(nanos_per_tick(left.schema[clock]))

    def advance(self, tick: Tick, at_most: int) -> int:
        oldest_ns = self._left.frontier(tick) - self._lateness_ns - 2 * self._worst_delay_ns
        self._value = max(self._value, min(oldest_ns // self._match.nanos_per_value, at_most))
        return self._value

    def admit(self, rows: Batch, values: Array, codes: Array) -> None:
        """A row that has no value has code 0."""
        if self._clock is None:
            return
        clock_ns, value_ns = self._clock_ns, float(self._match.nanos_per_value)
        delay_ns, lowest = _extremes(rows.times(self._clock), clock_ns, values, value_ns, codes)
        self._worst_delay_ns = max(self._worst_delay_ns, int(delay_ns))
        if lowest < self._value:
            row = rows.take(positions((codes > 0) & (values == lowest))[:1], (self._match.left, self._clock))
            time, clock = (row.series(name).cast(pl.String).item() for name in (self._match.left, self._clock))
            raise QueryError(
                f"The left row with {self._clock} {clock} has {self._match.left} {time}, which is much further behind"
                " than any before it, and the right rows of that time are no longer kept. Raise lateness to cover"
                " it, or leave lateness out."
            )


def horizon_of(left: Node, spec: JoinSpec) -> Horizon | None:
    """None if a left row may look back any distance."""
    assert spec.match is not None
    lead = 0 if left.follows_clock(spec.match.left) else lead_ns(left, spec.match.left)
    if lead is not None:
        left.require_clock()
        return Horizon(left, spec.match, -lead, None)
    if left.clocks and spec.lateness is not None:
        return Horizon(left, spec.match, spec.lateness.nanos, min(left.clocks))
    return None
