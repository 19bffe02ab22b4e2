import numpy as np
import polars as pl
import pytest
from workloads import MS, at_nanos, costed, evenly

import replay
from replay.sources.feed import Feed
from replay.testing import ManualTimer


@pytest.mark.parametrize("options", [{"speed": 1}, {"speed": 7, "start": "1970-01-01 00:00:02", "volume": 2}])
def test_percentiles_are_over_rows_from_when_each_was_due(options):
    rng = np.random.default_rng(0)
    times = np.sort([0, *rng.integers(0, 9000 * MS, 200), *rng.integers(5000 * MS, 5010 * MS, 1000)])
    timer, lags = ManualTimer(), []
    sim = replay.AutoTuningSimulation(timer=timer, target_cycle="1ms", **options)
    origin = 2000 * MS * ("start" in options)

    def handle(batch):
        timer.advance(20_000 * len(batch))
        lags.extend(timer.monotonic_ns() - (batch["Timestamp"].to_physical() - origin) / options["speed"])

    sim.add_table(at_nanos(times)).subscribe(handle)
    summary = sim.run().summary()
    expected = np.quantile(lags, [0.5, 0.99, 1], method="inverted_cdf")
    assert [summary.lag_nanos_p50, summary.lag_nanos_p99, summary.max_lag_nanos] == pytest.approx(expected, abs=2)
    assert summary.lag_nanos_p99 > 5 * sim.statistics["LagNanos"].quantile(0.99)
    assert "Lag of rows" in str(summary)


def test_an_unpaced_run_has_no_lag():
    summary = costed([evenly(10)], [MS]).run().summary()
    assert (summary.lag_nanos_p50, summary.lag_nanos_p99, summary.max_lag_nanos) == (None, None, None)


def test_reading_is_no_lag_and_idle_time_makes_up_for_it(monkeypatch):
    sim = costed([pl.concat([evenly(100, 100 * MS)])], [0], speed=1, volume=2)
    release, timer = Feed.release, sim.view.timer

    def slow_once(feed, time_ns):
        timer.advance(3000 * MS * (time_ns == 1000 * MS))
        return release(feed, time_ns)

    monkeypatch.setattr(Feed, "release", slow_once)
    summary = sim.run().summary()
    assert (summary.max_lag_nanos, summary.wall_nanos) == (100 * MS, 9900 * MS)
