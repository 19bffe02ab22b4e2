import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from workloads import MS, at_nanos, costed, evenly

import replay
from replay.measure.verdict import Capacity
from replay.sources import feed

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
    assert capacity.keeps_up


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
    assert "Keeps up" in str(capacity) and "2024-03-01 09:" in str(capacity)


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
    capacity = assert_predicts_paced_runs(lambda **more: costed(market, [3000, 8000], **more), 0.9, 1.5, 300 * MS)
    assert "rough" in str(capacity)
    assert sim.capacity("1s").max_speed == math.inf
    assert "at any speed" in str(sim.capacity("1s"))


def test_a_real_run_of_the_plain_join_keeps_up(market):
    sim = replay.AutoTuningSimulation()
    sim.add_table(market[0]).aj(sim.add_table(market[1]), "Sym,Timestamp", "Price")
    assert sim.run().capacity("1m").keeps_up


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


def test_the_verdict_owns_up_to_a_noisy_run(market):
    rng = np.random.default_rng(0)
    noisy = with_cost(lambda rows, _: 200_000 * rows * rng.lognormal(0, 0.35), market[0])
    assert "scatter by" in str(noisy.capacity())


def assert_refused(capacity, advice):
    assert (capacity.max_speed, capacity.keeps_up, capacity.rows_per_second) == (None, None, None)
    assert capacity.sustains(1) is None
    assert advice in capacity.reason and str(capacity).startswith("No estimate")


def test_an_unfinished_run_gives_no_estimate(market):
    sim = costed(market, [0, 0])
    assert_refused(sim.capacity(), "not finished")
    sim.step()
    assert_refused(sim.capacity(), "not finished")


@pytest.mark.parametrize("rows", [0, 3])
def test_too_few_cycles_give_no_estimate(rows):
    assert_refused(
        costed([evenly(rows)], [MS]).run().capacity(), "Too few cycles" if rows else "No cycle released a row"
    )


def test_a_lag_within_one_cycle_gives_no_estimate(market):
    assert_refused(costed(market, [0, 0]).run().capacity("100ms"), "shorter target_cycle")


@pytest.mark.parametrize(
    ("cost", "advice"),
    [
        (lambda rows, seen: 50_000 * rows + 600 * seen, "grows with history"),
        (lambda rows, seen: rows * (20_000 + seen), "grows with history"),
        (lambda rows, seen: MS + 20 * rows**2, "faster than the batch"),
    ],
)
def test_a_cost_that_is_not_linear_gives_no_estimate(market, cost, advice):
    rng = np.random.default_rng(0)
    sim = with_cost(lambda *sizes: cost(*sizes) * rng.lognormal(0, 0.03), market[0])
    assert_refused(sim.capacity(), advice)


def test_cycles_of_one_size_give_no_limit():
    capacity = costed([evenly(20_000)], [500_000], min_step="100ms", max_step="100ms").run().capacity()
    assert capacity.max_speed is None and "too alike" in capacity.reason


def test_far_extrapolation_gives_only_a_speed_that_is_safe(market):
    def build(**more):
        return costed(market, [50_000, 50_000], target_cycle="20ms", **more).run()

    capacity = build().capacity("5s")
    assert capacity.max_speed is None and "times the largest measured" in capacity.reason
    assert capacity.keeps_up and "The limit is not known" in str(capacity)
    assert (capacity.sustains(capacity.safe_speed), capacity.sustains(1e9)) == (True, None)
    assert build(speed=capacity.safe_speed).summary().max_lag_nanos < 5 * SECOND


def test_the_html_form_is_escaped():
    assert "&lt;b&gt;" in Capacity(SECOND, reason="<b>")._repr_html_()


def test_a_cost_that_comes_in_lumps_gets_no_confident_figure():
    timer = replay.testing.ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, max_step="5m")
    table = sim.add_table(replay.sample_market(0, 300_000)[1])
    table.subscribe(lambda batch: timer.advance(1e5 + 100 * len(batch) + 2e9 * (len(table) % 50_000 < len(batch))))
    capacity = sim.run().capacity()
    assert (capacity.max_speed, capacity.keeps_up) == (None, None)
    assert "lumps" in capacity.reason
