"""What a query's cycles cost, in the form that a paced run on paper needs. All times are in nanoseconds."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from replay.engine.jit import NO_INTS, Array
from replay.measure.fit import are_of_one_size, cycles_by_size, fit_terms, weighted_fit

_MOST_TABLES_IN_DETAIL = 8
_LEAST_CURVE, _OF_EACH_SIZE = 0.3, 40

Scaling = tuple[float, float]
"""`(base, power)`: a stall is in proportion to `(base + volume) ** power`. A refit on all rows has (0, 1)."""


@dataclass(frozen=True)
class Load:
    """How hard a paced run is driven."""

    speed: float = 1.0
    volume: float = 1.0


@dataclass(frozen=True)
class Growth:
    """A part of a step's cost that grows with its history: `nanos × history ** power` for each call or row."""

    step: int
    by_calls: bool
    """Whether the history is the step's calls so far, rather than its rows."""
    is_per_row: bool
    nanos: float
    power: float
    table: int
    """The table whose rows the step follows most closely."""
    calls_per_batch: float
    rows_per_row: float
    """The step's calls and rows, for each of that table's."""

    @property
    def kind(self) -> tuple[int, bool, bool]:
        return self.step, self.by_calls, self.is_per_row

    def cost(self, history: Any, rows: Any) -> Any:
        return self.nanos * history**self.power * (rows if self.is_per_row else 1)


@dataclass(frozen=True)
class Stall:
    """Time that a step took beyond what its rows explain, in the cycle from `start` to `end`, after the origin."""

    step: int
    start: float
    end: float
    nanos: float
    volume: float = 1.0
    """The volume of the history that the query had then."""
    scaling: Scaling = (0.0, 0.0)
    scatter: float = 1.0
    """The most by which the measured stalls differ from that scaling, as a factor."""
    needs_history: bool = True
    """If not, the cycle's own rows bring it about, so a trial that leaves out earlier ones still meets it."""

    @property
    def follows_history(self) -> bool:
        return self.needs_history and bool(self.scaling[1])

    def at_volume(self, volume: float) -> float:
        base, power = self.scaling
        return float(self.nanos * ((base + volume) / (base + self.volume)) ** power)


@dataclass(frozen=True)
class QueueCosts:
    """What another system takes for a cycle's rows. It works them off in order, while the cycles go on."""

    fixed: float = 0.0
    per_row: Array | float = 0.0
    """For each table."""
    idle_wait: float = 0.0
    """How long its confirmation may take after that. No trial can skip this time."""

    @classmethod
    def fitted(cls, rows: Array, nanos: Array, scaled_to: Array, idle_wait: float = 0.0) -> QueueCosts:
        """From cycles × tables. A backlog adds up mean times, so the total over the cycles `scaled_to` is exact."""
        if not (totals := rows.sum(axis=1)).any():
            return cls(idle_wait=idle_wait)
        terms, weights = np.column_stack([totals > 0, rows]).astype(np.float64), 1 / np.sqrt(np.maximum(totals, 1))
        if are_of_one_size(totals):
            terms[:, 0] = 0  # put it all down to the rows, so that the headroom errs low
        parts = weighted_fit(terms, nanos, weights)
        if expected := (terms[scaled_to] @ parts).sum():
            parts *= nanos[scaled_to].sum() / expected
        return cls(float(parts[0]), parts[1:], idle_wait)

    def of_batches(self, rows: Array) -> Array:
        nanos: Array = self.fixed + (rows * self.per_row).sum(axis=1)
        return nanos


@dataclass(frozen=True)
class Costs:
    fixed: float
    per_batch: Array
    """For each table that has rows in the cycle."""
    per_row: Array
    per_row_squared: Array
    between: float = 0.0
    """From the end of one cycle until the next can begin."""
    growth: tuple[Growth, ...] = ()
    stalls: tuple[Stall, ...] = ()
    queue: QueueCosts = field(default_factory=QueueCosts)

    @classmethod
    def none(cls, tables: int) -> Costs:
        return cls(0.0, np.zeros(tables), np.zeros(tables), np.zeros(tables))

    @classmethod
    def fitted(cls, rows: Array, nanos: Array, *, in_detail: bool) -> Costs:
        """From cycles × tables. Only many cycles of many sizes can tell apart the parts that `in_detail` adds."""
        # Each size has the same say, though there are few large cycles: they are the ones that set a limit.
        evenly = (np.arange(_OF_EACH_SIZE) + 0.5) / _OF_EACH_SIZE
        alike = (each[(evenly * len(each)).astype(np.int64)] for each in cycles_by_size(rows.sum(axis=1)))
        chosen, tables = np.concatenate([NO_INTS, *alike]), rows.shape[1]
        rows, nanos = rows[chosen].astype(np.float64), nanos[chosen]
        terms = np.column_stack([np.ones(len(rows)), rows, rows > 0, rows**2])

        def fit(kinds: int) -> Costs:
            parts = np.zeros(terms.shape[1])
            parts[: 1 + kinds * tables] = fit_terms(terms[:, : 1 + kinds * tables], nanos)
            per_row, per_batch, per_row_squared = parts[1:].reshape(3, tables)
            return cls(float(parts[0]), per_batch, per_row, per_row_squared)

        if not in_detail or tables > _MOST_TABLES_IN_DETAIL or not len(rows):
            return fit(1)
        curved = fit(3)
        # A square that is only noise would still rule the larger batches that the model is asked about.
        is_curved = (rows**2 @ curved.per_row_squared).max() > _LEAST_CURVE * curved.of_batches(rows).max()
        return curved if is_curved else fit(2)

    def of_batches(self, rows: Array) -> Array:
        """For cycles × tables, without growth or stalls."""
        rows = rows.astype(np.float64)
        nanos: Array = self.fixed + (rows > 0) @ self.per_batch + rows @ self.per_row + rows**2 @ self.per_row_squared
        return nanos

    def times(self, factor: float) -> Costs:
        parts = ("fixed", "per_batch", "per_row", "per_row_squared")
        return replace(self, **{name: factor * getattr(self, name) for name in parts})
