import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from manual_zoo import COSTS, bursty, charging
from workloads import MS, at_nanos, costed, evenly

import replay
from replay.measure.verdict import Capacity
from replay.sources import feed
from replay.testing import ManualTimer

SECOND = 1000 * MS


@pytest.fixture(scope="module")
def market():
    return replay.sample_market(100_000, 20_000)


def assert_predicts_paced_runs(build, below=0.97, above=1.03, max_lag=SECOND):
    capacity = build().run().capacity(f"{max_lag}ns")
    lags = [build(speed=share * capacity.max_speed).run().summary().max_lag_nanos for share in (below, above)]
    assert lags[0] <= max_lag < lags[1]
    return capacity


@pytest.mark.parametrize(
    ("per_row", "fixed"),
    [([2000, 3000], 5 * MS), ([20_000, 20_000], 0), ([5000, 20_000], MS), ([1000, 1000], MS)],
)
def test_the_predicted_speed_holds_on_real_equities(shared_data, per_row, fixed):
    tables = [
        pl.read_parquet(shared_data / "us-equities" / name, columns=["Timestamp"]) for name in ("quotes", "trades")
    ]
    capacity = assert_predicts_paced_runs(lambda **more: costed(tables, per_row, fixed, **more), 0.9, 1.15)
    assert capacity.headroom > 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"start": "2024-03-01 12:00"},
        {"end": "2024-03-01 15:00"},
        {"skip_gaps": True},
        {"tuning": "ratio"},
    ],
    ids=str,
)
def test_the_predicted_speed_holds_on_the_sample_market(market, options):
    assert_predicts_paced_runs(lambda **more: costed(market, [200_000, 500_000], MS, **options, **more), 0.9, 1.15)


def test_the_busiest_stretch_is_the_open(market):
    capacity = costed(market, [200_000, 500_000]).run().capacity()
    opening = pd.Timestamp("2024-03-01 09:30", tz="America/New_York")
    assert abs(capacity.busiest_start - opening) < pd.Timedelta("1min")
    assert opening < capacity.busiest_end < opening + pd.Timedelta("15min")


def test_sampled_arrivals_and_files_give_the_same_answer(market, monkeypatch, tmp_path):
    options = {"per_row": [200_000, 500_000], "start": "2024-03-01 09:00"}
    exact = costed(market, **options).run().capacity()
    monkeypatch.setattr(feed, "_MOST_ARRIVAL_SAMPLES", 7000)
    market[0].write_parquet(tmp_path / "quotes.parquet", row_group_size=9999)
    sampled = costed([tmp_path / "quotes.parquet", market[1]], **options).run().capacity()
    assert sampled.max_speed == pytest.approx(exact.max_speed, rel=0.02)


def test_time_between_cycles_counts(market):
    def build(**more):
        sim = costed(market, [200_000, 500_000], **more)
        drawing = SimpleNamespace(cycle_ended=lambda: sim.view.timer.advance(150 * MS), state_changed=lambda: None)
        sim.view.attach(drawing)
        return sim

    undisturbed = costed(market, [200_000, 500_000]).run().capacity()
    assert assert_predicts_paced_runs(build, 0.9, 1.15).max_speed < 0.9 * undisturbed.max_speed


def test_skipped_gaps_bring_bursts_together():
    bursts = at_nanos([day * 86_400 * SECOND + row * MS for day in range(10) for row in range(1000)])
    assert_predicts_paced_runs(lambda **more: costed([bursts], [MS], skip_gaps=True, **more))


def test_a_stray_timestamp_changes_nothing():
    rows = evenly(20_000, first=10**18)
    clean, stray = (costed([each], [500_000]).run().capacity() for each in (rows, pl.concat([evenly(1), rows])))
    assert stray.max_speed == pytest.approx(clean.max_speed, rel=0.01)


def test_an_even_feed_is_sustained_up_to_its_rows_per_second():
    capacity = assert_predicts_paced_runs(lambda **more: costed([evenly(200_000)], [500_000], 20 * MS, **more))
    # Cycles of 500 ms, of which 480 ms go to 960 rows.
    assert capacity.rows_per_second == pytest.approx(1920, rel=0.01)
    assert capacity.max_speed == pytest.approx(1.92, rel=0.01)


def test_a_burst_fails_a_query_that_is_fast_on_average():
    burst = pl.concat([evenly(1000, SECOND), evenly(3000, MS // 10, first=1000 * SECOND)])
    sim = costed([burst], [MS]).run()
    capacity = sim.capacity()
    assert sim.summary().data_time_real_time_ratio > 100
    assert capacity.keeps_up is False and 0 < capacity.max_speed < 1
    assert str(capacity).startswith("Falls behind")
    assert (capacity.sustains(0.01), capacity.sustains(1)) == (True, False)
    assert capacity.headroom == pytest.approx(1 / 3, rel=0.01)  # the burst is 3 s of work
    assert abs(capacity.fails_at - pd.Timestamp(1000 * SECOND)) < pd.Timedelta("1s")


def test_no_speed_helps_rows_that_share_a_timestamp():
    tied = pl.concat([evenly(5000), evenly(2000, 0, first=6 * SECOND)])
    capacity = costed([tied], [MS]).run().capacity()
    assert (capacity.max_speed, capacity.keeps_up) == (None, False)
    assert (capacity.sustains(2), capacity.sustains(0.5)) == (False, False)
    assert capacity.busiest_start == pd.Timestamp(6 * SECOND)


def test_a_fast_query_gets_a_verdict_from_its_few_cycles(market):
    sim = costed(market, [3000, 8000]).run()
    assert sim.summary().cycles < 40
    # The whole day takes little more than this lag, which therefore rises only slowly with speed.
    assert_predicts_paced_runs(lambda **more: costed(market, [3000, 8000], **more), 0.9, 1.5, 300 * MS)
    assert sim.capacity("1s").max_speed == math.inf
    assert 100 < sim.capacity("1s").headroom < 10_000


def test_a_real_run_of_the_plain_join_keeps_up(market):
    sim = replay.AutoTuningSimulation()
    sim.add_table(market[0]).aj(sim.add_table(market[1]), "Sym,Timestamp", "Price")
    forecast = sim.run().capacity("1m")
    assert (forecast.keeps_up, forecast.measured, len(forecast.trials)) == (True, False, 0)
    assert 1 < forecast.headroom <= 1e6 and "any speed" not in str(forecast) and "grows" not in str(forecast)


def with_cost(cost, rows, **options):
    """`cost` is given the batch's rows and the rows before it."""
    sim, sizes = costed([], [], **options), []
    table = sim.add_table(rows)
    table.subscribe(lambda batch: sim.view.timer.advance(cost(batch.height, sum(sizes))))
    table.subscribe(lambda batch: sizes.append(batch.height))
    return sim.run()


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_not_taken_for_a_trend(market, seed):
    rng = np.random.default_rng(seed)
    noisy = with_cost(lambda rows, _: (MS + 50_000 * rows) * rng.lognormal(0, 0.15), market[0])
    exact = costed(market[:1], [50_000], MS).run()
    assert noisy.capacity().max_speed == pytest.approx(exact.capacity().max_speed, rel=0.15)


def test_headroom_is_not_speed(shared_data):
    tables = [shared_data / "us-equities" / name for name in ("quotes", "trades")]
    forecast = costed(tables, [2000, 20_000], 1.5 * MS).run().capacity()
    assert (forecast.headroom, forecast.max_speed) == pytest.approx((62, 2690), rel=0.1)


@pytest.mark.parametrize("options", [{}, {"volume": 3}, {"volume": 0.5}])
def test_the_headroom_holds_in_paced_runs(options):
    rows = bursty(60)
    headroom = costed([rows], [100_000], MS, **options).run().capacity().headroom
    below, above = (costed([rows], [100_000], MS, speed=1, volume=share * headroom).run() for share in (0.97, 1.03))
    assert below.summary().max_lag_nanos <= SECOND < above.summary().max_lag_nanos


@pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)
def test_an_unpaced_run_never_vouches_for_the_users_code(cost):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, min_step="1s")
    charging(bursty(300), cost, timer)(sim)
    forecast = sim.run().capacity()
    assert forecast.keeps_up in (None, False) and forecast.sustains(1) in (None, False)
    assert math.isfinite(forecast.headroom) and "replay.capacity(query)" in str(forecast)


def test_the_body_of_a_loop_is_the_users_code_too():
    sim = replay.AutoTuningSimulation(timer=ManualTimer())
    sim.add_table(evenly(100))
    for _ in sim.cycles():
        pass
    assert sim.capacity().keeps_up is None


def test_a_run_at_real_time_that_kept_up_is_believed():
    sim = costed([bursty(60)], [100_000], speed=1).run()
    forecast, summary = sim.capacity(), sim.summary()
    assert forecast.keeps_up and forecast.fails_at is None and forecast.headroom > 1
    assert (forecast.lag_nanos_p99, forecast.lag_nanos_max) == (summary.lag_nanos_p99, summary.max_lag_nanos)


@pytest.mark.parametrize("options", [{"speed": 1}, {"speed": 0.5}, {"speed": 1, "volume": 0.5}, {"max_step": "1s"}])
def test_a_stall_that_the_run_measured_is_no_pass(options):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    charging(bursty(60), lambda call: MS + 3 * SECOND * call.reaches(20 * SECOND), timer)(sim)
    forecast = sim.run().capacity()
    assert (forecast.keeps_up, forecast.max_speed, forecast.headroom) == (False, None, 0)
    assert abs(forecast.fails_at - pd.Timestamp(20 * SECOND)) <= pd.Timedelta("1.1s")
    assert forecast.lag_nanos_max >= 3 * SECOND and str(forecast).startswith("Falls behind")


def test_a_speed_that_failed_is_never_promised():
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, speed=50)
    charging(bursty(600), lambda call: 200 * call.rows**2.5, timer)(sim)
    forecast = sim.run().capacity()
    assert sim.summary().max_lag_nanos > SECOND
    assert forecast.sustains(50) is False and "This run, at 50× real time" in str(forecast)


def test_a_slow_call_for_each_bar_gets_a_headroom(market):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer)
    sim.add_table(market[1]).bars("30m", "Volume=sum(Size)").subscribe(lambda bars: timer.advance(150 * MS * len(bars)))
    forecast = sim.run().capacity()
    assert forecast.headroom > 1 and forecast.bottleneck.startswith("subscribe")


def test_an_unfinished_run_claims_nothing(market):
    sim = replay.AutoTuningSimulation(timer=ManualTimer())
    sim.add_table(market[0])
    assert (sim.capacity().keeps_up, sim.capacity().headroom) == (None, 0)
    sim.step()
    assert sim.capacity().keeps_up is None and "not finished" in sim.capacity().reason


@pytest.mark.parametrize(("rows", "max_lag", "advice"), [(0, "1s", "No cycle"), (3, "100ms", "shorter target_cycle")])
def test_where_there_is_nothing_to_go_by_it_says_why(rows, max_lag, advice):
    forecast = costed([evenly(rows)], [MS]).run().capacity(max_lag)
    assert (forecast.keeps_up, forecast.sustains(1), forecast.headroom) == (None, None, 0)
    assert advice in forecast.reason


def test_the_html_form_is_escaped():
    assert "&lt;b&gt;" in Capacity(SECOND, reason="<b>")._repr_html_()


@pytest.mark.parametrize("step", ["100ms", "1h"])
def test_cycles_of_one_size_do_not_make_rows_free(step):
    forecast = costed([evenly(20_000)], [100_000], min_step=step, max_step=step).run().capacity()
    assert forecast.headroom <= 10.1 and not forecast.headroom_is_lower_bound
