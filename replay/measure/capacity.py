"""Applies a run's measured costs to the data's real arrivals, if the run can support an estimate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from replay.engine.jit import Array
from replay.measure.fit import Regression, fit_cycles, rows_per_cycle, telling_cycles
from replay.measure.paced_model import Arrivals, Costs, Outcome, PacedModel
from replay.measure.statistics import NO_LAG, StatisticsLog
from replay.measure.verdict import Capacity, format_speed
from replay.sources.feed import Feed
from replay.times.durations import format_duration

_FEWEST_CYCLES, _FEW_CYCLES = 8, 40
_MOST_DOUBT = 0.25
"""The largest standard error, as a share, in the cost of the batch that sets the limit."""
_NOTABLE_REACH, _FURTHEST_REACH = 12, 40
"""That batch as a multiple of the largest measured. The default settings alone make it 5 to 9."""
_BETTER_FIT = 0.6
"""Another law of cost is believed if it leaves at most this share of the scatter."""
_NOTABLE_SCATTER = 0.2
_MOST_IN_LUMPS = 0.15
_SLOWER = 1.2


def estimate_capacity(
    log: StatisticsLog, feeds: Sequence[Feed], *, max_lag_ns: int, period_ns: int, skip_gaps: bool
) -> Capacity:
    unknown = Capacity(max_lag_ns)
    if not log.is_complete:
        return replace(unknown, reason="The run has not finished. Call run(), or wait(), and ask again.")
    if max_lag_ns <= period_ns:
        return replace(
            unknown,
            reason=f"A row can wait a whole target cycle ({format_duration(period_ns)}) before work begins,"
            f" which leaves nothing of max_lag ({format_duration(max_lag_ns)}). Raise max_lag, or run"
            " again with a shorter target_cycle.",
        )
    run = _MeasuredRun(log, period_ns)
    if reason := run.too_short() or run.not_linear() or run.lumpy():
        return replace(unknown, reason=reason)
    model = PacedModel(Arrivals.of(feeds, log), run.costs(feeds), period_ns, skip_gaps)
    return _judge(run, model, max_lag_ns)


class _MeasuredRun:
    def __init__(self, log: StatisticsLog, period_ns: int) -> None:
        self.log, self._period_ns = log, period_ns
        self._rows = rows_per_cycle(log.frame(0, log.cycles))
        self._totals, self._nanos = self._rows.sum(axis=1), log.field("nanos", log.cycles)
        self._chosen = telling_cycles(self._rows)
        self.cycles_with_rows = int(np.count_nonzero(self._totals))
        self.total_nanos = int(self._nanos.sum())
        self.fit = self._fit_with()
        self._expected = self.fit.parts[0] + self._rows[self._chosen] @ self.fit.parts[1:]

    def _fit_with(self, *more_terms: Array) -> Regression:
        terms = np.column_stack([self._rows[self._chosen], *more_terms])
        return fit_cycles(terms, self._nanos[self._chosen])

    def too_short(self) -> str | None:
        if self.cycles_with_rows >= _FEWEST_CYCLES:
            return None
        if not self.cycles_with_rows:
            return "No cycle released a row. Check that the tables have rows between start and end."
        return (
            f"Too few cycles released rows: {self.cycles_with_rows}, where {_FEWEST_CYCLES} are needed to"
            " tell what a row costs. Replay more data, or shorten min_step and max_step."
        )

    def not_linear(self) -> str | None:
        """Whether a cost that grows with history, or with the batch squared, fits the cycles better."""
        totals = self._totals[self._chosen].astype(np.float64)
        history = ((self._totals.cumsum() - self._totals) / self._totals.sum())[self._chosen]
        growing, curved = self._fit_with(history, history * totals), self._fit_with(totals**2)
        best = min(growing, curved, key=lambda fit: fit.scatter)
        if best.scatter > _BETTER_FIT * self.fit.scatter:
            return None
        cycle = np.argsort(totals)[len(totals) // 2 if best is growing else -1]
        more_terms = np.array([1, totals[cycle]] if best is growing else [totals[cycle] ** 2])
        plain = best.parts[: -len(more_terms)] @ [1, *self._rows[self._chosen[cycle]]]
        extra = best.parts[-len(more_terms) :] @ more_terms
        if extra < max(plain / 2, self._period_ns / 20):
            return None
        if best is growing:
            return (
                f"The cost grows with history: a cycle that took {format_duration(plain)} at the start takes"
                f" {format_duration(plain + extra)} at the end. Find the step that rereads old rows with"
                " profile('time'), or try a paced run with speed= and read its lag."
            )
        return (
            "The cost grows faster than the batch, so falling behind feeds on itself. Find the step with"
            " profile('slowest'), or try a paced run with speed= and read its lag."
        )

    def lumpy(self) -> str | None:
        """Whether slow cycles, which the fit takes for outliers, keep coming and take much of the time."""
        nanos = self._nanos[self._chosen]
        excess = nanos - 2 * self._expected
        lumps = np.sort(excess[excess > self._period_ns / 10])[:-1]  # the longest may be a one-off
        if len(lumps) < 2 or lumps.sum() < _MOST_IN_LUMPS * nanos.sum():
            return None
        return (
            f"The cost comes in lumps: {len(lumps) + 1:,} cycles took far longer than their rows explain, up to"
            f" {format_duration(nanos.max())}. Find the step with profile('slowest'), or try a paced run with speed="
            " and read its lag."
        )

    def reach(self, batch: Array) -> float:
        """A batch's size as a multiple of the largest measured, with rows weighed by their cost."""
        weights = self.fit.parts[1:] if self.fit.parts[1:].any() else np.ones(len(batch))
        return float(batch @ weights / (self._rows[self._chosen] @ weights).max())

    def costs(self, feeds: Sequence[Feed]) -> Costs:
        # A backlog adds up mean times of large cycles, whereas the fit follows typical cycles of any size.
        expected = self._expected
        large = expected >= expected.max() / 4
        measured = np.minimum(self._nanos[self._chosen], 2 * expected)
        parts = self.fit.parts * measured[large].sum() / expected[large].sum()
        empty = self._nanos[self._totals == 0]
        between, between_per_row = self._time_between_cycles()
        # A paced cycle waits for files after the clock has moved, so its own rows lag by that too.
        waited = sum(feed.waited_ns for feed in feeds) / sum(self.log.table_rows)
        reading = min(waited, between_per_row)
        return Costs(
            fixed=parts[0],
            per_row=parts[1:] + reading,
            empty=float(np.median(empty)) if len(empty) else parts[0],
            between=between,
            between_per_row=between_per_row - reading,
        )

    def _time_between_cycles(self) -> tuple[float, float]:
        """Planning and drawing come with each cycle; reading and spilling come with the rows."""
        log = self.log
        gaps = np.diff(log.field("elapsed", log.cycles)) - self._nanos[1:]
        never_slept = (log.field("lag", log.cycles)[1:] == NO_LAG) | (self._nanos[:-1] >= self._period_ns)
        gaps = np.sort(np.maximum(gaps[never_slept], 0))[:-1]  # the longest may be a one-off
        if not len(gaps):
            return 0.0, 0.0
        usual = float(gaps[len(gaps) // 4])
        rows = max(self._totals[1:][never_slept].sum(), 1)
        return usual, max(float(gaps.sum()) - usual * len(gaps), 0) / rows


def _judge(run: _MeasuredRun, model: PacedModel, max_lag_ns: int) -> Capacity:
    def is_within(outcome: Outcome) -> bool:
        return outcome.lag <= max_lag_ns

    speed = model.highest_speed(is_within)
    at_limit = model.run(min(speed, model.all_at_once) or 1.0)
    weakness = _weakness(run, at_limit.largest_batch, max_lag_ns) if speed else None
    # One batch of all the rows costs no more than the cycles that shared them, however poor the fit.
    is_plainly_unlimited = speed == math.inf and model.period_ns + 2 * run.total_nanos <= max_lag_ns
    if weakness and not is_plainly_unlimited:
        safe = model.slowed(2).highest_speed(lambda each: is_within(each) and run.reach(each.largest_batch) <= 1)
        safe = min(safe, model.all_at_once)
        return Capacity(max_lag_ns, keeps_up=safe >= 1 or None, reason=weakness, safe_speed=safe or None)

    import pandas as pd

    first, last = (model.run(1.0) if speed == math.inf else at_limit).busiest
    start, end = (
        pd.Timestamp(run.log.origin + int(model.arrivals.times[each]), tz=run.log.zone) for each in (first, last)
    )
    verdict = Capacity(max_lag_ns, keeps_up=speed >= 1, busiest_start=start, busiest_end=end)
    if not speed:
        return replace(
            verdict,
            reason="Even the rows of one timestamp take too long: a cycle costs"
            f" {format_duration(model.costs.fixed)} plus up to {format_duration(model.costs.per_row.max())} a row,"
            " and a row can wait"
            f" {format_duration(model.period_ns)} for it. Cut the cost, or raise max_lag.",
        )
    if speed == math.inf:
        notes = ["To find a limit, replay more data, or ask with a shorter max_lag and target_cycle."]
    else:
        slower = format_speed(model.slowed(_SLOWER).highest_speed(is_within))
        notes = [f"If cycles took {_SLOWER - 1:.0%} longer, the limit would be {slower}."]
    reach = run.reach(at_limit.largest_batch)
    if not weakness and (run.cycles_with_rows < _FEW_CYCLES or reach > _NOTABLE_REACH):
        beyond = f", scaled to batches {reach:.0f} times the largest measured" if reach >= 2 else ""
        notes.append(f"The figures are rough: they rest on {run.cycles_with_rows:,} cycles{beyond}.")
    if speed < math.inf and run.fit.scatter > _NOTABLE_SCATTER:
        notes.append(f"Cycle times scatter by {run.fit.scatter:.0%}. If the machine was busy, measure on a quiet one.")
    rate = None if weakness else model.steady_rows_per_second(max_lag_ns)
    return replace(verdict, max_speed=speed, rows_per_second=rate, notes=tuple(notes))


def _weakness(run: _MeasuredRun, batch: Array, max_lag_ns: int) -> str | None:
    """Why the cost of the batch that sets the limit cannot be trusted, if it cannot."""
    if (reach := run.reach(batch)) > _FURTHEST_REACH:
        return (
            f"A lag of {format_duration(max_lag_ns)} takes batches {reach:,.0f} times the largest measured."
            " Ask with a shorter max_lag, or run again unpaced, with tuning='lookahead' and a longer"
            " target_cycle and max_step."
        )
    if run.fit.doubt(np.array([1, *batch])) > _MOST_DOUBT:
        return (
            "The cycles were too noisy, or too alike in size, to tell what a large batch costs. Run again"
            " on a quiet machine, with more data and tuning='lookahead'."
        )
    return None
