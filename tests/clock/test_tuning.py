"""The tuning rules, on the manual timer, with subscribers whose cost is known."""

import logging
import random

import numpy as np
import polars as pl
import pytest

import replay
from replay.testing import ManualTimer

MS, US = 10**6, 10**3
TARGET = 100 * MS


@pytest.fixture(scope="module")
def market():
    return [frame.select("Timestamp") for frame in replay.sample_market(1_500_000, 150_000, 3)]


@pytest.fixture(scope="module")
def real_market(shared_data):
    folder = shared_data / "us-equities"
    return [pl.read_parquet(folder / name / "*.parquet", columns=["Timestamp"]) for name in ("quotes", "trades")]


def replayed(sources, cost, seed=0, **options):
    """Statistics of a run in which each cycle costs `cost(cycle, rows per table)`, give or take 5%."""
    timer, rng = ManualTimer(), random.Random(seed)
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    tables = [sim.add_table(source) for source in sources]
    for cycle in sim.cycles():
        timer.advance(cost(cycle.index, *(len(cycle.rows(table)) for table in tables)) * rng.gauss(1, 0.05))
    return sim.get_statistics_table().to_polars()


def steady(cycle, quotes, trades):
    return 2 * MS + 5 * US * (quotes + trades)


def share_near_target(statistics):
    nanos = statistics["CycleNanos"]
    return nanos.filter((nanos - TARGET).abs() <= 0.2 * TARGET).sum() / nanos.sum()


def eta_error(statistics, share=0.25):
    spent = statistics["CycleNanos"].cum_sum()
    cycle = int(spent.search_sorted(spent[-1] * share))
    return abs(statistics["ETANanos"][cycle] / (spent[-1] - spent[cycle]) - 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("from_files", [False, True])
def test_lookahead_holds_the_target_on_real_timestamps(real_market, shared_data, seed, from_files):
    files = [shared_data / "us-equities" / name for name in ("quotes", "trades")]
    statistics = replayed(files if from_files else real_market, steady, seed)
    assert statistics["CycleNanos"].max() <= 1.5 * TARGET
    assert share_near_target(statistics) >= 0.95
    assert eta_error(statistics) <= 0.05


def test_lookahead_does_not_overshoot_at_the_open_where_the_ratio_rule_does(market):
    assert replayed(market, steady)["CycleNanos"].max() <= 1.5 * TARGET
    assert replayed(market, steady, tuning="ratio")["CycleNanos"].max() > 3 * TARGET


@pytest.mark.parametrize("seed", range(3))
def test_one_table_may_cost_far_more_per_row(real_market, seed):
    statistics = replayed(real_market, lambda cycle, quotes, trades: 2 * MS + US * quotes + 100 * US * trades, seed)
    assert statistics["CycleNanos"].max() <= 1.5 * TARGET
    assert share_near_target(statistics) >= 0.95
    assert eta_error(statistics) <= 0.05


def test_a_costly_table_that_starts_late_is_approached_with_care(market):
    quotes, trades = market[0], market[1].slice(100_000, 20_000)
    statistics = replayed([quotes, trades], lambda cycle, quotes, trades: 2 * MS + 5 * US * quotes + 400 * US * trades)
    assert statistics["CycleNanos"].max() <= 1.5 * TARGET


@pytest.mark.parametrize("factor", [0.2, 0.7, 1.4, 5])
@pytest.mark.parametrize("seed", range(2))
def test_a_cost_that_changes_is_learnt_within_a_few_cycles(real_market, factor, seed):
    def cost(cycle, quotes, trades):
        return 2 * MS + 5 * US * (quotes + trades) * (factor if cycle >= 100 else 1)

    statistics = replayed(real_market, cost, seed)
    assert (statistics["CycleNanos"] > 1.6 * TARGET).sum() <= 1
    assert share_near_target(statistics[108:]) >= 0.9
    assert eta_error(statistics[108:]) <= 0.1


@pytest.mark.parametrize("slow_cycle", [0, 1, 5, 60])
def test_one_slow_cycle_is_taken_for_what_it_is(real_market, slow_cycle):
    statistics = replayed(real_market, lambda cycle, *rows: steady(cycle, *rows) + 3000 * MS * (cycle == slow_cycle))
    others = statistics[slow_cycle + 1 :]
    assert others["CycleNanos"].max() <= 1.5 * TARGET
    assert share_near_target(others) >= 0.95
    assert eta_error(others) <= 0.05


def test_a_fixed_cost_above_the_target_still_finishes_and_says_so(market, caplog):
    with caplog.at_level(logging.WARNING, "replay"):
        statistics = replayed(market, lambda cycle, quotes, trades: 250 * MS + 5 * US * (quotes + trades))
    row_nanos = 5 * US * statistics["TotalRowsReleased"][-1]
    assert statistics["CycleNanos"].sum() <= 2.2 * row_nanos + 40 * 250 * MS
    assert sum("cannot be met" in message for message in caplog.messages) == 1


def test_a_fixed_cost_that_rises_above_the_target_does_not_stall_the_run(market):
    statistics = replayed(market, lambda cycle, *rows: steady(cycle, *rows) + 250 * MS * (cycle >= 40))
    assert len(statistics) < 200


def test_a_cost_that_grows_with_the_square_of_the_rows_is_kept_in_hand(real_market):
    nanos = replayed(real_market, lambda cycle, quotes, trades: MS + (quotes + trades) ** 2 / 4)["CycleNanos"]
    assert nanos.max() <= 16 * TARGET
    assert (nanos > 1.5 * TARGET).mean() <= 0.05


def test_the_ratio_rule_scales_the_last_step(market):
    statistics = replayed(market, steady, tuning="ratio")
    steps, nanos = statistics["NextCycleDataStepNanos"].to_list(), statistics["CycleNanos"].to_list()
    for cycle in range(1, len(steps) - 2):
        assert steps[cycle] == min(max(steps[cycle - 1] * TARGET // nanos[cycle], MS), 3600 * 10**9)


@pytest.mark.parametrize("tuning", ["lookahead", "ratio"])
def test_every_step_but_the_last_is_within_bounds_and_as_announced(market, tuning):
    statistics = replayed(market, steady, tuning=tuning, min_step="20s", max_step="10m")
    steps = np.diff(statistics["DataTimestamp"].dt.epoch("ns"))
    assert steps[:-1].min() >= 20 * 10**9
    assert steps.max() == 600 * 10**9
    assert statistics["NextCycleDataStepNanos"].to_list() == [*steps, 0]


def test_the_eta_of_a_fixed_step_counts_the_empty_cycles_too(market):
    assert eta_error(replayed(market, steady, min_step="10s", max_step="10s")) <= 0.05


def test_a_burst_of_equal_times_goes_through_in_one_cycle():
    times = pl.Series([0] * 10 + [10**9] * 100_000 + [2 * 10**9] * 10).cast(pl.Datetime("ns"))
    statistics = replayed([pl.DataFrame({"Timestamp": times})], lambda cycle, rows: MS + 5 * US * rows)
    assert statistics["CycleRows"].to_list() == [10, 100_000, 10]


WORK_PER_BATCH = {
    "rework of all rows so far": lambda seen, quotes, trades: (quotes + trades > 0) * 400 * seen,
    "rework for each key touched": lambda seen, quotes, trades: min((quotes + trades) / 5000, 1) * 400 * seen,
    "a call for each batch": lambda seen, quotes, trades: (quotes + trades > 0) * 150 * MS,
    "a call for the smaller table": lambda seen, quotes, trades: (trades > 0) * 250 * MS,
    "a fixed cost just under the target": lambda seen, quotes, trades: 85 * MS,
}


@pytest.mark.parametrize("work", WORK_PER_BATCH)
@pytest.mark.parametrize("seed", range(2))
def test_work_per_batch_does_not_make_the_run_much_slower_than_a_fixed_step(market, work, seed):
    def total_nanos(**options):
        seen = 0

        def cost(cycle, quotes, trades):
            nonlocal seen
            seen += quotes + trades
            assert cycle < 500
            return 50 * US + 2 * US * (quotes + trades) + WORK_PER_BATCH[work](seen, quotes, trades)

        return replayed(market, cost, seed, **options)["CycleNanos"].sum()

    assert total_nanos() <= 3 * total_nanos(min_step="1h", max_step="1h")


def test_the_target_is_met_again_when_work_per_batch_ends(market):
    def cost(cycle, quotes, trades):
        return 20 * US * (quotes + trades) + 400 * MS * (10 < cycle < 40 and quotes + trades > 0)

    assert share_near_target(replayed(market, cost)[55:]) >= 0.9


def test_many_tables_that_start_one_after_another_take_few_cycles():
    seconds = np.arange(300 * 60).reshape(300, 60)
    tables = [pl.DataFrame({"Timestamp": pl.Series(each * 10**9).cast(pl.Datetime("ns"))}) for each in seconds]
    assert len(replayed(tables, lambda cycle, *rows: MS + US * sum(rows))) <= 3 * 5  # the data lasts five hours


@pytest.mark.parametrize("seed", range(3))
def test_the_eta_holds_through_the_nights(real_market, seed):
    def per_batch(cycle, quotes, trades):
        return 50 * US + (400 * US + 60 * quotes if quotes else 0) + (1500 * US + 5500 * trades if trades else 0)

    statistics = replayed(real_market, per_batch, seed)
    left = statistics["CycleNanos"].sum() - statistics["CycleNanos"].cum_sum()
    ratios = (statistics["ETANanos"] / left).filter(left.is_between(0.05 * left[0], 0.9 * left[0]))
    assert ratios.is_between(0.8, 1.2).all()
