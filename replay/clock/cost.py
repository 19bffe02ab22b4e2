"""Learns what a cycle costs: a fixed part, plus a part for each row of each table.

A Kalman filter holds the parts. It knows which of them the cycles so far can tell apart, so a table that
dominates one burst does not spoil what was learnt about the others.
"""

import numpy as np

from replay.engine.jit import FLOAT, INTS, Array, kernel, writes

_NOISE = 0.1
"""How much one cycle's time scatters, as a share of it."""
_COMMON_DRIFT, _OWN_DRIFT = 0.01, 0.003
"""How much the parts move from cycle to cycle: all together, and each alone."""
_SURPRISE = 3.0
"""Standard deviations beyond which a cycle is held back until the next one confirms it."""
_HELD_RATIO = 0


@kernel((writes(np.float64), writes(np.float64, 2), *[writes(np.float64)] * 4, INTS, FLOAT))
def _observe(
    parts: Array,
    covariance: Array,
    most_rows: Array,
    status: Array,
    shares: Array,
    gain: Array,
    rows: Array,
    nanos: float,
) -> float:
    """Update the parts from one cycle, and return the factor by which to distrust them in the next."""
    size = len(parts)
    nanos = max(nanos, 1.0)
    shares[0] = 1
    for part in range(1, size):
        shares[part] = rows[part - 1]
    for part in range(size):
        if shares[part] > 4 * most_rows[part]:
            # Far more rows than ever before: they alone may account for the whole cycle.
            covariance[part, part] += (nanos / shares[part]) ** 2
        most_rows[part] = max(most_rows[part], shares[part])
        covariance[part, part] += (_OWN_DRIFT * parts[part]) ** 2
        for other in range(size):
            covariance[part, other] += _COMMON_DRIFT**2 * parts[part] * parts[other]

    for attempt in range(2):
        expected = variance = 0.0
        for part in range(size):
            gain[part] = 0
            for other in range(size):
                gain[part] += covariance[part, other] * shares[other]
            expected += parts[part] * shares[part]
            variance += gain[part] * shares[part]
        variance = max(variance, 0.0) + (_NOISE * max(min(expected, nanos), 1.0)) ** 2
        if attempt or (nanos - expected) ** 2 <= _SURPRISE**2 * variance:
            break
        ratio, held = nanos / max(expected, 1.0), status[_HELD_RATIO]
        if held == 0 or (held > 1) != (ratio > 1):
            status[_HELD_RATIO] = ratio
            return max(ratio, 1.0)
        # Two surprises in one direction: the cost has changed, and any part may be the cause.
        ratio = min(ratio, held) if ratio > 1 else ratio
        nanos = ratio * max(expected, 1.0)
        for part in range(size):
            parts[part] *= ratio if part or ratio < 1 else 1
            covariance[part, :] = 0
            if shares[part]:
                covariance[part, part] = (parts[part] if part else 0.1 * parts[part]) ** 2
                covariance[part, part] += ((nanos if part else 0.1 * nanos) / shares[part]) ** 2
            else:
                covariance[part, part] = parts[part] ** 2
    status[_HELD_RATIO] = 0

    for part in range(size):
        parts[part] += gain[part] * (nanos - expected) / variance
        for other in range(size):
            covariance[part, other] -= gain[part] * gain[other] / variance
    # No part is negative. Moving one to zero along its covariance keeps what the cycles said of the sum.
    for part in range(size):
        if parts[part] < 0 and covariance[part, part] > 0:
            excess = parts[part] / covariance[part, part]
            for other in range(size):
                parts[other] -= covariance[other, part] * excess
    for part in range(size):
        parts[part] = max(parts[part], 0.0)
    return 1.0


class CostModel:
    def __init__(self, tables: int) -> None:
        self._parts = np.zeros(tables + 1)
        self._covariance = np.zeros((tables + 1, tables + 1))
        self._most_rows = np.zeros(tables + 1)
        self._state = (
            self._parts,
            self._covariance,
            self._most_rows,
            np.zeros(1),
            *np.zeros((2, tables + 1)),
        )
        self.parts = [0.0] * (tables + 1)
        """Nanoseconds: first per cycle, then per row of each table."""
        self.caution = 1.0
        """Above 1 after a slow cycle that is not yet known to be an outlier."""

    def observe(self, rows: Array, nanos: int) -> None:
        self.caution = _observe(*self._state, rows, float(nanos))
        self.parts = self._parts.tolist()

    def most_rows(self) -> list[float]:
        """The largest batch measured, per table."""
        return self._most_rows[1:].tolist()  # type: ignore[no-any-return]

    def doubts(self) -> list[float]:
        """The standard deviation of each table's cost per row."""
        return np.sqrt(np.maximum(self._covariance.diagonal()[1:], 0)).tolist()  # type: ignore[no-any-return]
