"""What a cycle costs, fitted after the run: a fixed part, plus a part for each row of each table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from replay.engine.jit import Array
from replay.measure.loading import as_polars

_EVEN_SAMPLE, _LARGEST_SAMPLE = 10_000, 1000
_WARM_UP_FROM_CYCLES = 5
_ROUNDS = 30
_LEAST_SCATTER = 0.01
_OUTLIER_SCATTERS = 4.685
"""Tukey's usual cut-off."""
_MEDIAN_TO_DEVIATION = 1.4826
_RIDGE = 1e-10


@dataclass(frozen=True)
class CostFit:
    fixed_nanos: float
    nanos_per_row: list[float]
    """Per table, in the order added."""

    def predict(self, rows: npt.ArrayLike) -> Any:
        """The nanoseconds for one cycle's rows per table, or for an array of cycles × tables."""
        return self.fixed_nanos + np.asarray(rows, np.float64) @ np.array(self.nanos_per_row)


@dataclass(frozen=True)
class Regression:
    """Cycle times explained as a sum of terms, none of them negative."""

    parts: Array
    scatter: float
    """How far a typical cycle lies from the fit, as a share of its time."""
    covariance: Array

    def doubt(self, terms: Array) -> float:
        """The standard error of a prediction, as a share of it."""
        return float(np.sqrt(max(terms @ self.covariance @ terms, 0)) / max(terms @ self.parts, 1))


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
    chosen = telling_cycles(rows)
    fixed, *per_row = fit_cycles(rows[chosen], frame["CycleNanos"].to_numpy()[chosen]).parts.tolist()
    return CostFit(fixed, per_row)


def telling_cycles(rows: Array) -> Array:
    """The cycles worth fitting. An empty one skips the operators, and the first with rows warms them up."""
    totals = rows.sum(axis=1)
    cycles = np.flatnonzero(totals)
    if len(cycles) >= _WARM_UP_FROM_CYCLES:
        cycles = cycles[1:]
    if len(cycles) <= _EVEN_SAMPLE + _LARGEST_SAMPLE:
        return cycles
    largest = np.argpartition(totals[cycles], -_LARGEST_SAMPLE)[-_LARGEST_SAMPLE:]
    return cycles[np.union1d(largest, np.linspace(0, len(cycles) - 1, _EVEN_SAMPLE).astype(np.int64))]


def fit_cycles(columns: Array, nanos: Array) -> Regression:
    """Fit a constant and a part per column. Errors count as shares, since longer cycles scatter more."""
    terms = np.column_stack([np.ones(len(nanos)), columns])
    if not len(nanos):
        return Regression(np.zeros(terms.shape[1]), 0.0, np.zeros((terms.shape[1],) * 2))
    sizes = np.maximum(terms.max(axis=0), 1e-9)
    terms, nanos = terms / sizes, np.maximum(nanos, 1.0)
    expected, weights = nanos, np.ones(len(nanos))
    for round_ in range(_ROUNDS):
        weighted = terms * (weights / expected**2)[:, None]
        parts = _non_negative_solution(weighted.T @ terms, weighted.T @ nanos)
        expected = np.maximum(terms @ parts, 1.0)
        errors = np.abs(nanos / expected - 1)
        scatter = max(_MEDIAN_TO_DEVIATION * float(np.median(errors)), _LEAST_SCATTER)
        if round_ < _ROUNDS - 3:  # least absolute errors find the bulk of the cycles
            weights = 1 / np.maximum(errors, _LEAST_SCATTER / 10)
        else:  # and Tukey's weights then average it
            weights = np.maximum(1 - (errors / (_OUTLIER_SCATTERS * scatter)) ** 2, 0) ** 2
    information = (terms * (weights / (expected * scatter) ** 2)[:, None]).T @ terms
    # Even a part that the cycles cannot tell from another is no larger than the longest cycle.
    covariance = np.linalg.pinv(information + np.eye(len(sizes)) / expected.max() ** 2, rcond=0, hermitian=True)
    return Regression(parts / sizes, scatter, covariance / np.outer(sizes, sizes))


def _non_negative_solution(gram: Array, moments: Array) -> Array:
    """Lawson and Hanson's active-set method, on the normal equations."""
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    gram, moments = gram / np.outer(norms, norms) + _RIDGE * np.eye(len(norms)), moments / norms
    parts, is_free = np.zeros(len(norms)), np.zeros(len(norms), np.bool_)
    for _ in range(3 * len(norms)):
        gains = np.where(is_free, 0, moments - gram @ parts)
        if gains.max() <= _RIDGE * moments.max():
            break
        is_free[gains.argmax()] = True
        while True:
            trial = np.zeros(len(norms))
            trial[is_free] = np.linalg.solve(gram[np.ix_(is_free, is_free)], moments[is_free])
            negative = np.flatnonzero(trial < 0)
            if not len(negative):
                break
            reach = parts[negative] / (parts[negative] - trial[negative])
            parts = np.maximum(parts + reach.min() * (trial - parts), 0)
            is_free[negative[reach.argmin()]] = False
        parts = trial
    return parts / norms
