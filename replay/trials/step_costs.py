"""What each step usually costs, and whether that grows with the calls or the rows that it has had."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Growth
from replay.measure.fit import fit_terms, relative_errors, stratified_cycles
from replay.sources.volume import LEAST_VOLUME
from replay.trials.result import Samples

_FEWEST_CALLS, _BLOCKS = 12, 16
_OTHER_POWERS = (0.25, 0.5, 0.75, 1.25, 1.5, 2.0)
_BETTER_FIT, _BETTER_POWER = 0.6, 0.33
"""The share of the drift that a further term may leave, and a power other than 1. Caches bend a line a little."""
_CLEAR_GROWTH, _LEAST_DRIFT = 7, 0.002
"""Growth must be so many times the drift that is left. A machine that slows down once gives about six."""
_PLAIN_GROWTH = np.log(4)
"""A cost that grows fourfold is growing however noisy the machine."""
_FULL_BY, _BETTER_LEVEL = 0.25, 0.75
"""A cost has levelled off if it did within this share of the rows, and that leaves this share of a growth's drift."""
_SELDOM = 0.3
"""A step is seldom called if it runs for less than this share of its table's batches."""
_STEEPEST = 0.25
"""The most that a poor fit adds to the power of a growth."""


def _size_terms(rows: Array) -> Array:
    return np.column_stack([rows > 0, np.sqrt(rows), rows, rows**2])


@dataclass(frozen=True)
class Evidence:
    """How far a step's measured calls reach. Each history is a pair: of rows, and of calls."""

    longest: tuple[float, ...] = (1, 1)
    longest_paced: tuple[float, ...] = (1, 1)
    scatter: float = 1
    """How many times the fit the slowest calls took, of those whose time is mostly growth."""
    share_of_rows: float = 1
    """The step's rows, for each that the tables release."""


@dataclass(frozen=True)
class StepCost:
    parts: Array
    """Of `_size_terms`. All zero for a step that is seldom called, since each of its calls comes as a stall."""
    growth: tuple[Growth, ...]
    evidence: Evidence = Evidence()

    @property
    def is_seldom_called(self) -> bool:
        return not self.parts.any()

    def grown(self, rows: Array, calls_before: Array, rows_before: Array) -> Array:
        parts = [each.cost(calls_before if each.by_calls else rows_before, rows) * (rows > 0) for each in self.growth]
        return sum(parts, np.zeros(len(rows)))

    def usual(self, rows: Array, calls_before: Array, rows_before: Array) -> Array:
        return _size_terms(rows) @ self.parts + self.grown(rows, calls_before, rows_before)  # type: ignore[no-any-return]


def step_history(samples: Samples, step: int) -> tuple[Array, Array, Array]:
    return samples.step_rows[:, step], samples.step_calls_before[:, step], samples.step_rows_before[:, step]


def fit_step(runs: Sequence[Samples], step: int, *, may_grow: bool) -> StepCost:
    samples = Samples.joined(runs)
    calls = _Calls(runs, samples, step)
    growth: list[Growth] = []
    best = calls.fit(growth)
    follows, is_regular = _followed_table(samples, step)
    while may_grow and len(calls.nanos) >= _FEWEST_CALLS and len(growth) < 2:
        kinds = {(True, False), (False, False), (False, True)} - {(each.by_calls, each.is_per_row) for each in growth}
        linear = [Growth(step, by_calls, is_per_row, 1.0, 1.0, *follows) for by_calls, is_per_row in sorted(kinds)]
        found = min((calls.fit([*growth, each]) for each in linear), key=lambda fit: fit.drift)
        if found.drift > 0.9 * best.drift:
            break
        curved = [calls.fit([*growth, replace(found.growth[-1], power=power)]) for power in _OTHER_POWERS]
        found = min([found, *curved], key=lambda fit: fit.drift * (_BETTER_POWER if fit is found else 1))
        is_clear = found.drift < _BETTER_FIT * best.drift and found.last_growth > _CLEAR_GROWTH * found.drift
        if not (is_clear or (found.last_growth > _PLAIN_GROWTH and not growth)):
            break
        best, growth = found, found.growth
    # A window that has had only a share of its rows would seem to level off too soon.
    has_all_rows = growth and runs[0].history_volume.min() == runs[0].history_volume.max()
    if has_all_rows and (level := calls.levelled_off()).drift < _BETTER_LEVEL * best.drift:
        best, growth = level, []
    rows, calls_before, rows_before = step_history(samples, step)
    histories = np.column_stack([rows_before + rows, calls_before + 1])
    evidence = Evidence(
        tuple(histories.max(axis=0, initial=1)),
        tuple(histories[samples.is_paced].max(axis=0, initial=1)),
        best.scatter,
        rows.sum() / max(samples.rows.sum(), 1),
    )
    return StepCost(
        best.parts * is_regular,
        tuple(calls.extended(each, best) for each in growth if each.nanos),
        evidence,
    )


def _followed_table(samples: Samples, step: int) -> tuple[tuple[int, float, float], bool]:
    """The table whose batches best predict the step's, and the step's calls and rows for each of that table's.

    Also whether the step runs for many of those batches. A timer does not, however few the table has.
    """
    step_rows = samples.step_rows[:, step]
    has_rows, is_called = samples.rows[samples.is_paced] > 0, step_rows[samples.is_paced] > 0
    table = int((has_rows == is_called[:, None]).sum(axis=0).argmax())
    batches, rows_per_row = (
        max(int(has_rows[:, table].sum()), 1),
        step_rows.sum() / max(samples.rows[:, table].sum(), 1),
    )
    is_regular = bool((is_called & has_rows[:, table]).sum() >= _SELDOM * batches)
    return (table, max(int(is_called.sum()), 1) / batches, float(rows_per_row)), is_regular


@dataclass(frozen=True)
class _Fit:
    parts: Array
    growth: list[Growth]
    drift: float
    """How far blocks of neighbouring calls lie from the fit, as the log of a ratio. Noise averages out."""
    last_growth: float
    """The log of the factor by which the last growth comes to raise a call's cost."""
    latest: float
    """The factor that takes the growth through the calls with most history, from which it will be extended."""
    scatter: float


class _Calls:
    """One step's calls in several trials."""

    def __init__(self, runs: Sequence[Samples], samples: Samples, step: int) -> None:
        chosen = stratified_cycles(samples.step_rows[:, step], 60)
        self.nanos = samples.step_nanos[chosen, step]
        self._volumes = samples.history_volume[chosen]
        self._history = [each[chosen] for each in step_history(samples, step)]
        run = np.repeat(np.arange(len(runs)), [len(each.nanos) for each in runs])[chosen]
        # State that outlives a trial, such as a global list, makes each later one start dearer.
        head_starts = [run == number for number in range(1, len(runs))]
        self._terms = np.column_stack([_size_terms(self._history[0]), *head_starts])
        kinds = 2 * run + samples.is_paced[chosen]
        alike = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        self._blocks = [block for each in alike for block in np.array_split(each, min(len(each) // 3 + 1, _BLOCKS))]

    def extended(self, growth: Growth, fit: _Fit) -> Growth:
        """A growth that passes through the latest calls, and goes on more steeply the worse it fitted.

        A long history is slower for each item than a short one, as it outgrows caches, and to err low is a false pass.
        """
        reached = max(np.quantile(self._history[1 if growth.by_calls else 2], 0.9), 1)
        steeper = min(fit.drift, _STEEPEST) if fit.drift > _LEAST_DRIFT else 0
        return replace(growth, nanos=float(growth.nanos * fit.latest / reached**steeper), power=growth.power + steeper)

    def levelled_off(self) -> _Fit:
        """The best fit of a cost that rises with the rows only at first, as it does until a window is full."""
        rows_before = self._history[2] / np.maximum(self._volumes, LEAST_VOLUME)
        fits = []
        for full in np.geomspace(1, max(rows_before.max() * _FULL_BY, 1), 16):
            terms = np.column_stack([self._terms, np.minimum(rows_before / full, 1) * self._volumes])
            parts = fit_terms(terms, self.nanos)
            parts_when_full = np.append(parts[0] + parts[-1] * self._volumes[0], parts[1:4])
            fits.append(_Fit(parts_when_full, [], self._drift(self._errors(terms @ parts)), 0, 1, 1))
        return min(fits, key=lambda fit: fit.drift)

    def _errors(self, expected: Array) -> Array:
        errors: Array = np.log1p(relative_errors(self.nanos, expected))
        return errors

    def _drift(self, errors: Array) -> float:
        drifts = np.array([np.median(errors[block]) for block in self._blocks] or [0])
        return max(float(np.sqrt(np.mean(drifts**2))), _LEAST_DRIFT)

    def fit(self, growth: Sequence[Growth]) -> _Fit:
        columns = [StepCost(np.zeros(0), (replace(each, nanos=1.0),)).grown(*self._history) for each in growth]
        terms = np.column_stack([self._terms, *columns])
        parts = fit_terms(terms, self.nanos)
        expected, last = terms @ parts, terms[:, -1] * parts[-1]
        errors = self._errors(expected)
        grown = terms[:, self._terms.shape[1] :] @ parts[self._terms.shape[1] :]
        is_latest = (grown >= np.quantile(grown, 0.8)) & (grown > expected / 2) if len(grown) else grown > 0
        return _Fit(
            parts[:4],
            [
                replace(each, nanos=float(part))
                for each, part in zip(growth, parts[self._terms.shape[1] :], strict=True)
            ],
            self._drift(errors),
            float(np.log1p(np.quantile(relative_errors(expected, expected - last), 0.95))) if len(last) else 0.0,
            1 + float(np.median((self.nanos - expected)[is_latest] / grown[is_latest])) if is_latest.any() else 1.0,
            float(np.exp(errors[is_latest].max(initial=0))),
        )
