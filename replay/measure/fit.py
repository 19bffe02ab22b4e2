"""What a cycle costs, fitted after the run: a fixed part, plus a part for each row of each table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl
from scipy.optimize import nnls

from replay.engine.jit import NO_INTS, Array
from replay.measure.loading import as_polars

_WARM_UP_FROM_CYCLES = 5
_ROUNDS = 12
_LEAST_NANOS, _LEAST_SCATTER = 1000.0, 0.01
_CAUCHY_WIDTH = 3.5
"""In median errors. It keeps 95% of the precision of least squares when there are no outliers."""


@dataclass(frozen=True)
class CostFit:
    fixed_nanos: float
    nanos_per_row: list[float]
    """Per table, in the order added."""

    def predict(self, rows: npt.ArrayLike) -> Any:
        """The nanoseconds for one cycle's rows per table, or for an array of cycles × tables."""
        return self.fixed_nanos + np.asarray(rows, np.float64) @ np.array(self.nanos_per_row)


def rows_per_cycle(frame: pl.DataFrame) -> Array:
    """The rows that each cycle released from each table, as an array of cycles × tables."""
    lists = frame["RowsReleased"]
    tables = len(lists[0]) if frame.height else 0
    if not tables:
        return np.zeros((frame.height, 0), np.int64)
    rows = np.diff(lists.list.to_array(tables).to_numpy(), axis=0, prepend=0)
    # History before `start`, or cycles left out of the frame, are counted too. Only the total is known.
    counted, totals = rows.sum(axis=1), frame["CycleRows"].to_numpy()
    unsure = (counted != totals) & (counted != 0)
    running = np.rint(rows[unsure].cumsum(axis=1) * (totals[unsure] / counted[unsure])[:, None])
    rows[unsure] = np.diff(running, axis=1, prepend=0)
    return rows


def fit_cost(statistics: Any) -> CostFit:
    """Fit the cost of the cycles that released rows. Warm-up and stray slow cycles do not sway it."""
    frame = as_polars(statistics)
    rows = rows_per_cycle(frame)
    chosen = stratified_cycles(rows.sum(axis=1))
    terms = np.column_stack([np.ones(len(chosen)), rows[chosen]])
    fixed, *per_row = fit_terms(terms, frame["CycleNanos"].to_numpy()[chosen]).tolist()
    return CostFit(fixed, per_row)


def cycles_by_size(rows: Array) -> list[Array]:
    """The cycles worth fitting, by power of two. An empty one skips the operators, and the first warms them up."""
    cycles = np.flatnonzero(rows)
    cycles = cycles[len(cycles) >= _WARM_UP_FROM_CYCLES :]
    sizes = np.log2(rows[cycles]).astype(np.int64)
    return [cycles[sizes == size] for size in np.unique(sizes)]


def stratified_cycles(rows: Array, of_each_size: int = 2000) -> Array:
    """At most so many cycles of each size, spread over the run, so that small ones cannot outvote large."""
    chosen = (each[:: len(each) // of_each_size + 1] for each in cycles_by_size(rows))
    return np.sort(np.concatenate([NO_INTS, *chosen]))


def relative_errors(nanos: Array, expected: Array) -> Array:
    errors: Array = (nanos - expected) / (expected + _LEAST_NANOS)
    return errors


def are_of_one_size(rows: Array) -> bool:
    """Whether the cycles that had rows are too alike to tell a fixed cost from that of their rows."""
    return bool(rows.any() and 2 * rows[rows > 0].min() > rows.max())


def weighted_fit(terms: Array, nanos: Array, weights: Array) -> Array:
    """Least squares, with no part negative."""
    parts: Array = nnls(terms * weights[:, None], nanos * weights, maxiter=100 * terms.shape[1])[0]
    return parts


def fit_terms(terms: Array, nanos: Array) -> Array:
    """A part for each column of `terms`, none negative. Errors count as shares, and outliers hardly at all."""
    if not len(nanos):
        return np.zeros(terms.shape[1])
    sizes = np.maximum(terms.max(axis=0), 1e-9)
    terms, weights = terms / sizes, 1 / (nanos + _LEAST_NANOS)
    for _ in range(_ROUNDS):
        parts = weighted_fit(terms, nanos, weights)
        expected = terms @ parts
        errors = np.abs(relative_errors(nanos, expected))
        width = _CAUCHY_WIDTH * max(np.median(errors), _LEAST_SCATTER)
        weights = 1 / (expected + _LEAST_NANOS) / np.hypot(1, errors / width)
    return parts / sizes  # type: ignore[no-any-return]


def mean_factor(nanos: Array, expected: Array) -> float:
    """How much longer cycles took than expected. A backlog adds up mean times, but a fit follows the median."""
    if not expected.any():
        return 1.0
    ratios = nanos / np.maximum(expected, 1)
    typical = np.quantile(ratios, 0.5, weights=expected, method="inverted_cdf")
    return float(np.average(np.minimum(ratios, 2 * typical), weights=expected))
