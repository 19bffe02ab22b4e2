"""Lag over rows. Counting cycles instead would let the empty and the quiet ones outvote the bursts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.engine.jit import NO_INTS, Array
from replay.measure.statistics import NO_LAG, StatisticsLog
from replay.sources.feed import Feed


@dataclass(frozen=True)
class RowLags:
    """From when each row was due until it was done. One entry stands for several rows of a large table."""

    nanos: Array
    rows: Array

    @classmethod
    def of(cls, log: StatisticsLog, feeds: Sequence[Feed], volumes: Sequence[float]) -> RowLags:
        """Of the rows that paced cycles released. Each lags less than its cycle's oldest, by coming later."""
        clocks, lags, oldest = (log.field(name, log.cycles) for name in ("clock", "lag", "oldest"))
        speeds = log.cycle_speeds(len(lags))
        nanos, rows = [NO_INTS], [NO_INTS]
        for feed, volume in zip(feeds, volumes, strict=True):
            times = log.replayed_times(feed.arrivals())
            cycles = clocks.searchsorted(times)
            times, cycles = times[cycles < len(lags)], cycles[cycles < len(lags)]
            is_paced = (lags[cycles] != NO_LAG) & (times >= oldest[cycles])
            times, cycles = times[is_paced], cycles[is_paced]
            nanos.append(np.maximum(lags[cycles] - (times - oldest[cycles]) / speeds[cycles], 0))
            rows.append(np.full(len(times), feed.sample_stride * volume))
        return cls(np.concatenate(nanos), np.concatenate(rows))

    def median_and_p99(self) -> tuple[int, int] | tuple[None, None]:
        if not len(self.nanos):
            return None, None
        median, p99 = np.quantile(self.nanos, [0.5, 0.99], weights=self.rows, method="inverted_cdf")
        return round(median), round(p99)
