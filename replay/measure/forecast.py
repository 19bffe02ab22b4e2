"""The instant answer: one run's costs, applied on paper to the times at which the rows came."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from replay.engine.jit import Array
from replay.measure.arrivals import Arrivals
from replay.measure.costs import Costs, Load, QueueCosts, Stall
from replay.measure.fit import are_of_one_size, mean_factor, rows_per_cycle
from replay.measure.lag import RowLags
from replay.measure.paced_model import ModelRun, PacedModel, highest
from replay.measure.statistics import NO_LAG, Others, StatisticsLog
from replay.measure.verdict import LEAST_LOAD, Capacity, timestamp, with_busiest, with_lag
from replay.measure.wording import format_factor, format_moment
from replay.sources.feed import Feed
from replay.sources.volume import MOST_VOLUME
from replay.times.durations import format_duration

if TYPE_CHECKING:
    import pandas as pd

_MEASURE_IT = "To measure it: replay.capacity(query), where query(sim) builds the tables."
_SCAN_STEP, _SCAN_LENGTH = 0.99, 20
_LEAST_STALL = 0.05
"""As a share of `max_lag`."""


class Forecast:
    def __init__(
        self,
        log: StatisticsLog,
        feeds: Sequence[Feed],
        *,
        volume: float,
        own_volumes: Sequence[float | None],
        max_lag_ns: int,
        period_ns: int,
        skip_gaps: bool,
        others: Others | None = None,
    ) -> None:
        self._log, self._feeds, self._volume, self._max_lag_ns = log, feeds, volume, max_lag_ns
        cycles = log.cycles
        self._rows = rows_per_cycle(log.frame(0, cycles)) if cycles else np.zeros((0, len(feeds)))
        self._nanos, self._clocks, self._lags = (log.field(name, cycles) for name in ("nanos", "clock", "lag"))
        self._others, self._waits = others, 0 * self._nanos if others is None else others.waits_ns
        self._nanos -= self._waits
        self._speeds = np.where(self._lags == NO_LAG, math.inf, log.cycle_speeds(cycles))
        arrivals = Arrivals.sampled(log, feeds, self._clocks[-1] if cycles else log.origin - 1)
        self._model = PacedModel(arrivals, self._costs(period_ns), period_ns, skip_gaps, tuple(own_volumes))

    def _costs(self, period_ns: int) -> Costs:
        costs = Costs.fitted(self._rows, self._nanos, in_detail=False)
        expected = costs.of_batches(self._rows) * self._rows.any(axis=1)
        factor = mean_factor(self._nanos, expected)
        excess = self._nanos - factor * expected
        is_stall = (excess > factor * expected / 2) & (excess > _LEAST_STALL * self._max_lag_ns)
        ends = (self._clocks - self._log.origin).astype(np.float64)
        stalls = [Stall(0, ends[cycle], ends[cycle], excess[cycle]) for cycle in np.flatnonzero(is_stall)]
        costs, totals = costs.times(factor), self._rows.sum(axis=1)
        if are_of_one_size(totals):  # the time may be fixed or per row, so charge it as both
            costs = replace(costs, per_row=np.maximum(costs.per_row, self._nanos.sum() / totals.sum()))
        gaps = np.diff(self._log.field("elapsed", len(ends))) - (self._nanos + self._waits)[1:]
        gaps = gaps[(self._lags[1:] == NO_LAG) | (self._nanos[:-1] >= period_ns)]  # in the others, it slept
        between = max(float(np.quantile(gaps, 0.25)), 0.0) if len(gaps) else 0.0
        if self._others is not None:
            costs = replace(costs, queue=QueueCosts.fitted(self._rows, self._others.service_ns, totals > 0))
        return replace(costs, between=between, stalls=tuple(stalls))

    def capacity(self, profile: "pd.DataFrame", unknown_steps: Sequence[str]) -> Capacity:
        """`unknown_steps` are those whose cost need not follow their rows, which large cycles cannot price."""
        limit, model = self._max_lag_ns, self._model
        nothing = Capacity(limit, headroom_is_lower_bound=True)
        if not (self._rows.any() and len(model.arrivals.times)):
            advice = "Check start and end." if self._log.is_complete else "The run has not finished: call run()."
            return replace(nothing, reason=f"No cycle has released a row. {advice}")
        if (others := self._others) is not None and others.silent:
            why = f"{others.silent} has not confirmed its rows, so their lag is unknown. Call run() to go on."
            return replace(nothing, reason=why, notes=tuple(others.notes))
        if limit <= model.period_ns:
            return replace(nothing, reason=no_room_for_work(limit, model.period_ns))

        headroom = highest(lambda volume: self._is_fine(Load(1, volume)), 1, LEAST_LOAD, MOST_VOLUME)
        headroom, speed = self._within_evidence(headroom, self._highest_speed())
        keeps_up, reason = self._keeps_up(headroom, unknown_steps)
        slowest = profile.iloc[0]
        if others is not None and others.service_ns.sum() > slowest["Nanos"]:
            slowest = profile[profile["Label"] == others.busiest].iloc[0]
        verdict = Capacity(
            limit,
            keeps_up=keeps_up,
            reason=reason,
            headroom=headroom,
            headroom_is_lower_bound=headroom == MOST_VOLUME,
            max_speed=speed or None,
            rows_per_second=model.steady_rows_per_second(limit),
            bottleneck=slowest["Label"],
            bottleneck_line=slowest["Line"],
            notes=(*self._measured_lag(), *(others.notes if others else ()), _MEASURE_IT),
        )
        return with_busiest(self._with_lag(verdict), model, self._log.origin, self._log.zone)

    def _is_fine(self, load: Load) -> bool:
        return self._model.run(load).worst_lag <= self._max_lag_ns

    def _highest_speed(self) -> float:
        most = self._model.all_at_once
        speed = lower = highest(lambda speed: self._is_fine(Load(speed)), 1, LEAST_LOAD, most)
        # Lag is jagged in speed, since bursts fall differently across cycles. A lucky speed is no limit.
        while speed < most and lower > max(speed * _SCAN_STEP**_SCAN_LENGTH, LEAST_LOAD):
            lower *= _SCAN_STEP
            speed = speed if self._is_fine(Load(lower)) else lower * _SCAN_STEP
        return math.inf if speed >= most else speed

    def _within_evidence(self, headroom: float, speed: float) -> tuple[float, float]:
        """A measurement beats the model: no figure reaches a load that failed, or falls short of one that passed."""
        volume, is_late = self._volume, self._lags > self._max_lag_ns
        if is_late.any():
            failed, share = self._speeds[is_late].min(), self._max_lag_ns / self._lags.max()
            if failed <= 1 and headroom >= volume:
                headroom = volume * share
            if volume <= 1 and speed >= failed:
                speed = failed * share
        elif self._log.is_complete and (passed := self._speeds.min()) == self._speeds.max() < math.inf:
            headroom = max(headroom, volume) if passed == 1 else headroom
            speed = max(speed, passed) if volume >= 1 else speed
        return float(headroom), float(speed)

    def _keeps_up(self, headroom: float, unknown_steps: Sequence[str]) -> tuple[bool | None, str | None]:
        if headroom < 1 and self._others is not None and not self._others.is_measured:
            return None, "The consumer's commits were too far apart to tell how fast it is."
        if headroom < 1:
            return False, None
        if not self._log.is_complete:
            return None, "The run has not finished, so this is of the rows so far."
        if self._others is not None and self._others.was_paused:
            return None, f"The run was paused with rows in flight, which let {self._others.busiest} catch up."
        if self._volume >= 1 and (self._speeds == 1).all() and self._lags.max() <= self._max_lag_ns:
            return True, None
        if unknown_steps:
            return None, f"This run cannot tell what {unknown_steps[0]} costs in a live feed's many small cycles."
        if self._nanos.max() > self._max_lag_ns:
            return None, f"One cycle of this run took {format_duration(self._nanos.max())}, longer than the limit."
        return True, None

    def _measured_lag(self) -> list[str]:
        worst = int(self._lags.argmax())
        if self._lags[worst] == NO_LAG or self._is_real_time():
            return []
        load = f"{format_factor(self._speeds[worst])} real time and {format_factor(self._volume)} the volume"
        when = format_moment(timestamp(self._clocks[worst], self._log.zone))
        return [f"This run, at {load}, measured a lag of {format_duration(self._lags[worst])} at {when}."]

    def _is_real_time(self) -> bool:
        return self._volume == 1 and bool((self._speeds == 1).all())

    def _with_lag(self, verdict: Capacity) -> Capacity:
        """The lag at real time: the run's own if that is how it ran, and otherwise the model's."""
        log = self._log
        if self._is_real_time():
            rows, clocks, lags = RowLags.of(log, self._feeds, list(self._model.volumes(1))), self._clocks, self._lags
        else:
            run = self._model.run(Load())
            rows, clocks, lags = self._row_lags(run), log.origin + run.clock.astype(np.int64), run.lag
        verdict = with_lag(verdict, rows, clocks, lags, log.zone)
        if verdict.keeps_up is not False:
            return replace(verdict, fails_at=None)
        is_late = (self._lags > self._max_lag_ns) & (self._speeds <= 1) & (self._volume <= 1)
        return (
            replace(verdict, fails_at=timestamp(self._clocks[is_late.argmax()], log.zone)) if is_late.any() else verdict
        )

    def _row_lags(self, run: ModelRun) -> RowLags:
        arrivals = self._model.arrivals
        cycles: Array = np.minimum(run.clock.searchsorted(arrivals.times), len(run.clock) - 1)
        return RowLags(run.lag[cycles] - (arrivals.times - run.oldest[cycles]), arrivals.rows)


def no_room_for_work(max_lag_ns: int, period_ns: int) -> str:
    return (
        f"A row can wait a whole target cycle ({format_duration(period_ns)}) before work begins, which leaves nothing"
        f" of max_lag ({format_duration(max_lag_ns)}). Raise max_lag, or use a shorter target_cycle."
    )
