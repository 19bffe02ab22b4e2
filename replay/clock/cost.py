"""Learns what a cycle costs: a fixed part, plus a part for each row of each table.

A Kalman filter holds the parts. It knows which of them the cycles so far can tell apart, so a table that
dominates one burst does not spoil what was learnt about the others.
"""

import numpy as np

from replay.engine.jit import FLOAT, INTS, Array, inlined, kernel, writes

_LEAST_NOISE, _FIRST_NOISE, _NOISE_MEMORY = 0.08, 0.15, 16
"""How much one cycle's time scatters, as a share of it, and over how many cycles that is measured."""
_COMMON_DRIFT, _OWN_DRIFT = 0.006, 0.002
"""How much the parts move from cycle to cycle: all together, and each alone."""
_MOST_BIAS, _BIASED_DRIFT = 0.9, 20
"""When recent errors lean one way by so many standard deviations, the parts move so much faster."""
_SURPRISE = 3.0
"""Standard deviations beyond which a cycle is set aside as an outlier, unless the next one confirms it."""
_MOST_TABLES_APART = 16
_FEW_ROWS = 100
"""A cycle with far fewer rows than this is put down to the fixed part, until more rows say otherwise."""
_LULL_ROWS, _LULL_TIME, _LULL_MEMORY = 0.02, 0.1, 8
"""A lull has cycles with at most this share of the most rows and of the target. The fixed part follows so many."""
_PARTS, _MOST_ROWS, _AMOUNTS, _GAIN, _OUTLIER_AMOUNTS, _OUTLIER, _NOISE, _BIAS = range(8)
"""The vectors of the state. A cycle's amounts are 1 for the fixed part, then its rows per table.

_OUTLIER, _NOISE and _BIAS are single numbers. _OUTLIER is the time of the cycle set aside, negated if it was too quick.
"""


@inlined
def _forecast(state: Array, covariance: Array, amounts: int, nanos: float) -> tuple[float, float]:
    """A cycle's expected time, and the variance of its measured time around that."""
    expected = variance = 0.0
    for part in range(len(covariance)):
        state[_GAIN, part] = 0
        for other in range(len(covariance)):
            state[_GAIN, part] += covariance[part, other] * state[amounts, other]
        expected += state[_PARTS, part] * state[amounts, part]
        variance += state[_GAIN, part] * state[amounts, part]
    return expected, max(variance, 0.0) + state[_NOISE, 0] * max(expected, nanos / 4) ** 2


@inlined
def _learn(state: Array, covariance: Array, error: float, variance: float) -> None:
    size = len(covariance)
    for part in range(size):
        state[_PARTS, part] += state[_GAIN, part] * error / variance
        for other in range(size):
            covariance[part, other] -= state[_GAIN, part] * state[_GAIN, other] / variance
    # No part is negative. Moving one to zero along its covariance keeps what the cycles said of the sum.
    for part in range(size):
        if state[_PARTS, part] < 0 and covariance[part, part] > 0:
            excess = state[_PARTS, part] / covariance[part, part]
            for other in range(size):
                state[_PARTS, other] -= covariance[other, part] * excess
    for part in range(size):
        state[_PARTS, part] = max(state[_PARTS, part], 0.0)


@inlined
def _reset_uncertainty(state: Array, covariance: Array, nanos: float, ratio: float) -> None:
    """After a change of cost, make the fixed part uncertain, the rows' parts together, and less so each alone."""
    for part in range(len(covariance)):
        state[_PARTS, part] *= min(ratio, 1.0)
    for part in range(len(covariance)):
        for other in range(len(covariance)):
            together = max(ratio, 1.0) ** 2 * state[_PARTS, part] * state[_PARTS, other]
            covariance[part, other] = together if part and other else 0
        rows = max(state[_AMOUNTS, part], state[_OUTLIER_AMOUNTS, part])
        covariance[part, part] *= 1.1
        covariance[part, part] += (0.3 * nanos / rows) ** 2 if rows else 0
    covariance[0, 0] = max(nanos - state[_PARTS, 0], state[_PARTS, 0]) ** 2 / 4


@inlined
def _learn_from_lull(state: Array, rows: Array, nanos: float, target_ns: float) -> bool:
    """Idle operators are skipped, so a night's cycles would pass for a change of cost. They say nothing of a row's."""
    expected, of_most_rows, is_lull = state[_PARTS, 0], 0.0, True
    for table in range(len(rows)):
        expected += state[_PARTS, table + 1] * rows[table]
        of_most_rows += state[_PARTS, table + 1] * state[_MOST_ROWS, table + 1]
        is_lull &= rows[table] <= _LULL_ROWS * state[_MOST_ROWS, table + 1]
    is_lull &= max(nanos, expected) < _LULL_TIME * target_ns < of_most_rows
    if is_lull:
        state[_PARTS, 0] = max(state[_PARTS, 0] + (nanos - expected) / _LULL_MEMORY, 0.0)
    return is_lull


@kernel((writes(np.float64, 2), writes(np.float64, 2), INTS, FLOAT, FLOAT))
def _observe(state: Array, covariance: Array, rows: Array, nanos: float, target_ns: float) -> float:
    """Update the parts from one cycle, and return the factor by which to distrust them in the next."""
    nanos = max(nanos, 1.0)
    if _learn_from_lull(state, rows, nanos, target_ns):
        return 1.0
    drift = _COMMON_DRIFT * (_BIASED_DRIFT if abs(state[_BIAS, 0]) > _MOST_BIAS else 1)
    for part in range(len(covariance)):
        amount = state[_AMOUNTS, part] = rows[part - 1] if part else 1
        if amount > 4 * state[_MOST_ROWS, part]:
            # Far more rows than ever before: they alone may account for the whole cycle.
            covariance[part, part] += (nanos / (amount + _FEW_ROWS if part else 1)) ** 2
        state[_MOST_ROWS, part] = max(state[_MOST_ROWS, part], amount)
        covariance[part, part] += (_OWN_DRIFT * state[_PARTS, part]) ** 2
        for other in range(len(covariance)):
            covariance[part, other] += drift**2 * state[_PARTS, part] * state[_PARTS, other]

    expected, variance = _forecast(state, covariance, _AMOUNTS, nanos)
    surprise = (nanos - expected) ** 2 / variance
    state[_BIAS, 0] += (np.sign(nanos - expected) * min(surprise, 4.0) ** 0.5 - state[_BIAS, 0]) / 4
    noise = state[_NOISE, 0] * (1 + (min(surprise, _SURPRISE**2) - 1) / _NOISE_MEMORY)
    state[_NOISE, 0] = min(max(noise, _LEAST_NOISE**2), 1.0)
    if surprise > _SURPRISE**2 or nanos < expected / _SURPRISE:
        ratio, outlier = nanos / max(expected, 1.0), state[_OUTLIER, 0]
        if outlier == 0 or (outlier > 0) != (ratio > 1):
            state[_OUTLIER, 0] = nanos if ratio > 1 else -nanos
            for part in range(len(covariance)):
                state[_OUTLIER_AMOUNTS, part] = state[_AMOUNTS, part]
            return max(ratio, 1.0)
        # Two surprises in one direction: the cost has changed, and these two cycles tell how.
        _reset_uncertainty(state, covariance, max(nanos, outlier), ratio)
        expected, variance = _forecast(state, covariance, _OUTLIER_AMOUNTS, abs(outlier))
        _learn(state, covariance, abs(outlier) - expected, variance)
        expected, variance = _forecast(state, covariance, _AMOUNTS, nanos)
    state[_OUTLIER, 0] = 0
    _learn(state, covariance, nanos - expected, variance)
    return 1.0


class CostModel:
    """Tables have a cost per row each, unless there are so many that learning them all would outlast the run."""

    def __init__(self, tables: int, target_ns: int) -> None:
        self.is_pooled = tables > _MOST_TABLES_APART
        """Whether all tables count as one."""
        size = 2 if self.is_pooled else tables + 1
        self._tables, self._target_ns = tables, float(target_ns)
        self._state = np.zeros((8, size))
        self._state[_NOISE] = _FIRST_NOISE**2
        self._covariance = np.zeros((size, size))
        self._parts = self._state[_PARTS]
        self.parts = [0.0] * (tables + 1)
        """Nanoseconds: first per cycle, then per row of each table."""
        self.caution = 1.0
        """Above 1 after a slow cycle that is not yet known to be an outlier."""

    def observe(self, rows: Array, nanos: int) -> None:
        """Learn from a cycle that released `rows` of each table."""
        if self.is_pooled:
            rows = rows.sum(keepdims=True)
        self.caution = _observe(self._state, self._covariance, rows, float(nanos), self._target_ns)
        self.parts = self._parts.tolist()
        if self.is_pooled:
            self.parts[1:] *= self._tables

    def most_rows(self) -> list[float]:
        """The largest batch measured, per table, or of all together if they are pooled."""
        return self._state[_MOST_ROWS, 1:].tolist()  # type: ignore[no-any-return]

    def doubt(self, rows: list[int]) -> float:
        """The standard deviation of what these rows, counted as in `most_rows`, are expected to cost."""
        amounts = np.array(rows, np.float64)
        return float(max(self._covariance[1:, 1:].dot(amounts).dot(amounts), 0) ** 0.5)
