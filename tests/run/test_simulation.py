"""The clock, the statistics and the simulation's options."""

import logging
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import SECOND, at, clock_seconds, collected, counting, stepping

import replay
from replay.testing import ManualTimer

MS = 10**6


def test_the_statistics_of_a_run_worked_out_by_hand():
    timer = ManualTimer(5 * SECOND)
    sim = stepping("2s", timer=timer)
    first = sim.add_table(at(10, 11, 12, 12, 13, 15))
    sim.add_table(at(14))
    sim.add_table(at())
    first.subscribe(lambda batch: timer.advance(100 * MS * len(batch)))
    live = sim.get_statistics_table()
    assert len(live) == len(first) == len(sim.statistics) == 0

    sim.run()
    statistics = live.to_polars().with_columns(pl.selectors.datetime().dt.epoch("ms"))
    etas = statistics["ETANanos"].to_list()
    assert list(statistics.to_dict(as_series=False).items()) == [
        ("Timestamp", [5400, 5500, 5600]),
        ("DataTimestamp", [12_000, 14_000, 15_000]),
        ("CycleNanos", [400 * MS, 100 * MS, 100 * MS]),
        ("NextCycleDataStepNanos", [2 * SECOND, SECOND, 0]),
        ("Complete", [False, False, True]),
        ("RowsReleased", [[4, 0, 0], [5, 1, 0], [6, 1, 0]]),
        ("FractionComplete", [[4 / 6, 0, 1], [5 / 6, 1, 1], [1, 1, 1]]),
        ("TotalRowsReleased", [4, 6, 7]),
        ("ETANanos", [*etas[:2], 0]),
        ("DataTimeRealTimeRatio", [5, 8, 5 / 0.6]),
        ("CompletionTarget", [5400 + etas[0] // MS, 5500 + etas[1] // MS, 5600]),
        ("CycleRows", [4, 2, 1]),
        ("CycleRatio", [5, 20, 10]),
        ("LagNanos", [None] * 3),
    ]
    assert min(etas[:2]) > 0
    summary = sim.summary()
    assert (summary.rows, summary.cycles, summary.cycle_nanos_p50, summary.complete) == (7, 3, 100 * MS, True)
    assert summary.rows_per_second == pytest.approx(7 / 0.6)
    assert summary.data_time_real_time_ratio == pytest.approx(5 / 0.6)


def test_the_statistics_are_a_live_table_like_any_other():
    sim = stepping()
    statistics = sim.get_statistics_table()
    sim.add_table(at(0, 1, 3, 3))
    busy = statistics.where("CycleRows > 0")
    seen, totals = collected(busy, "CycleRows"), busy.agg_by("Rows=sum(CycleRows)")
    sim.run()
    assert seen == [[2], [2]]
    assert totals.to_polars().item() == 4
    assert statistics.tail(1).to_polars()["Complete"].item()


@pytest.mark.parametrize("seconds", [(), (7,), (7, 7, 7)])
@pytest.mark.parametrize("options", [{}, {"tuning": "ratio"}, {"tuning": "event"}, {"speed": 3}, {"skip_gaps": True}])
def test_empty_tables_single_rows_and_equal_times_take_one_cycle(seconds, options):
    sim = replay.AutoTuningSimulation(timer=ManualTimer(), **options)
    table = sim.add_table(at(*seconds))
    joined = table.aj(table, "Timestamp", "Same=Timestamp")
    sim.run()
    assert joined.to_polars()["Same"].to_list() == at(*seconds)["Timestamp"].to_list()
    assert sim.statistics["Complete"].tolist() == [True]
    assert not sim.step()


def test_a_simulation_with_no_tables_finishes():
    assert replay.AutoTuningSimulation().run().statistics["Complete"].tolist() == [True]


def test_tables_in_different_units_and_zones_share_one_clock():
    sim = replay.AutoTuningSimulation(tuning="event")
    fine = sim.add_table(at(1, 1.000000001, 1.001, zone="Asia/Tokyo", Fine=[1, 2, 3]))
    coarse = at(1, 1.001, zone="Europe/Paris", Coarse=[1, 2]).with_columns(pl.col("Timestamp").dt.cast_time_unit("ms"))
    joined = fine.aj(sim.add_table(coarse), "Timestamp>Timestamp")
    sim.run()
    assert sim.get_statistics_table().to_polars()["RowsReleased"].to_list() == [[1, 1], [2, 1], [3, 2]]
    assert joined.to_polars()["Coarse"].to_list() == [None, 1, 1]


def test_times_at_both_ends_of_the_nanosecond_range():
    times = pl.Series([-(2**63) + 10**6, 0, 2**63 - 10**6]).cast(pl.Datetime("ns"))
    sim = replay.AutoTuningSimulation(skip_gaps=True)
    table = sim.add_table(pl.DataFrame({"Timestamp": times, "N": [1, 2, 3]}))
    joined = table.aj(table, "Timestamp>Timestamp", "Before=N", tolerance="1d")
    sim.run()
    assert joined.to_polars()["Before"].to_list() == [None] * 3
    assert sim.get_statistics_table().to_polars()["DataTimestamp"][-1] == times[-1]


def test_many_chunks_replay_as_one():
    whole = at(*np.arange(300_000) // 7, N=np.arange(300_000), Key=np.arange(300_000) % 3)
    edges = [0, 5, 70_000, 70_001, 140_003, 290_000, 300_000]
    chunked = pl.concat([whole[edges[n] : edges[n + 1]].rechunk() for n in range(6)], rechunk=False)
    sim = stepping("4001s")
    table = sim.add_table(chunked)
    sums = table.agg_by("Sum=sum(N)", "Key")
    for cycle in sim.cycles():
        assert len(table) == (whole["Timestamp"].dt.epoch("ns") <= cycle.time_ns).sum()
    assert table.to_polars().equals(whole)
    assert sums.to_polars().equals(whole.group_by("Key", maintain_order=True).agg(Sum=pl.col("N").sum()))


def test_the_body_of_a_cycles_loop_is_cycle_time_and_sees_the_cycles_rows():
    timer = ManualTimer()
    sim = stepping(timer=timer)
    table, seen = sim.add_table(at(0, 1, 3, N=[1, 2, 3])), []
    for cycle in sim.cycles():
        seen.append((cycle.time, cycle.rows(table)["N"].to_list(), len(table)))
        timer.advance(7)
    assert seen == [
        (pd.Timestamp(n, unit="s", tz="UTC"), *rest) for n, rest in [(1, ([1, 2], 2)), (2, ([], 2)), (3, ([3], 3))]
    ]
    assert sim.statistics["CycleNanos"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_leaving_a_cycles_loop_early_loses_nothing(keeps_iterator):
    sim = stepping()
    seen = collected(sim.add_table(counting(5)), "N")
    cycles = sim.cycles()
    next(cycles)
    if not keeps_iterator:
        del cycles
    sim.run()
    assert seen == [[0, 1], [2], [3], [4]]
    assert clock_seconds(sim) == [1, 2, 3, 4]


def test_the_step_setters_chain_and_work_mid_run():
    sim = stepping()
    table = sim.add_table(counting(12))
    table.where("N == 4").subscribe(
        lambda batch: sim.set_maximum_step_nanos(5 * SECOND).set_minimum_step_nanos(5 * SECOND)
    )
    sim.step()
    assert sim.set_maximum_step_nanos(3 * SECOND).set_minimum_step_nanos(3 * SECOND) is sim
    sim.run()
    assert clock_seconds(sim) == [1, 4, 9, 11]
    assert sim.statistics["NextCycleDataStepNanos"].tolist() == [3 * SECOND, 5 * SECOND, 2 * SECOND, 0]


def test_event_tuning_visits_each_distinct_time_of_any_table():
    sim = replay.AutoTuningSimulation(tuning="event", min_step="1m", max_step="2m")
    sim.add_table(at(0, 0, 0.5, 10_000))
    sim.add_table(at(0.5, 2))
    sim.run()
    assert clock_seconds(sim) == [0, 0.5, 2, 10_000]
    assert sim.statistics["CycleRows"].tolist() == [2, 2, 1, 1]


def test_skip_gaps_jumps_over_stretches_with_no_rows():
    sim = stepping(skip_gaps=True)
    seen = collected(sim.add_table(at(0, 1.5, 500, 500.5, 502, N=range(5))), "N")
    sim.run()
    assert seen == [[0], [1], [2, 3], [4]]
    assert clock_seconds(sim) == [1, 2, 501, 502]


def test_rows_before_start_are_history():
    timer = ManualTimer()
    sim = stepping(start="1970-01-01 00:00:04", end="1970-01-01 00:00:06.5", timer=timer)
    table = sim.add_table(counting(10))
    quotes = sim.add_table(at(1, 5, Quote=["old", "new"]))
    joined = table.map_batches(lambda batch: timer.advance(len(batch)) or batch).aj(quotes, "Timestamp")
    quoted, waited = collected(joined, "Quote"), collected(table.raj(quotes, "Timestamp"), "N")
    even_bars, odd_bars = (collected(table.bars(period, "N=count()"), "N") for period in ("2s", "3s"))
    sim.run()
    assert joined.to_polars()["N"].to_list() == list(range(7))
    assert quoted == [["old", "new"], ["new"]]
    assert waited == [[4, 5]]
    assert (even_bars, odd_bars) == ([[2]], [[3]])
    assert clock_seconds(sim) == [5, 6, 6.5]
    assert sim.statistics["CycleNanos"].tolist() == [2, 1, 0]
    assert sim.statistics["CycleRows"].tolist() == [3, 1, 0]
    assert sim.summary().rows == 4


def test_without_history_earlier_rows_are_not_read():
    sim = stepping(start="1970-01-01T00:00:04Z", history=False)
    table = sim.add_table(counting(7))
    sim.run()
    assert table.to_polars()["N"].to_list() == [4, 5, 6]


@pytest.mark.parametrize(
    ("window", "kept"),
    [
        ({"start": "1960-01-01", "end": "1961-01-01"}, 0),
        ({"end": "1961-01-01"}, 0),
        ({"start": "1980-01-01"}, 5),
        ({"start": "1980-01-01", "end": "1990-01-01", "history": False}, 0),
    ],
)
def test_a_window_beside_the_data_finishes_in_one_cycle(window, kept):
    sim = stepping(**window)
    table = sim.add_table(counting(5))
    seen = collected(table, "N")
    sim.run()
    assert (len(table), seen, sim.statistics["Complete"].tolist()) == (kept, [], [True])


def test_a_window_wider_than_the_data_does_not_step_through_its_margins():
    sim = stepping(start="1969-01-01", end="1971-01-01")
    sim.add_table(counting(3))
    sim.run()
    assert clock_seconds(sim) == [1, 2]


@pytest.mark.parametrize("options", [{}, {"speed": 1000}, {"tuning": "ratio"}, {"skip_gaps": True}])
@pytest.mark.parametrize(("stray", "year"), [(0, "1970"), (4_000_000_000, "2096")])
def test_a_stray_timestamp_neither_stalls_the_run_nor_goes_unmentioned(options, stray, year, caplog):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    table = sim.add_table(at(stray, *range(1_591_000_000, 1_591_010_000, 10)))
    table.subscribe(lambda batch: timer.advance(MS))
    with caplog.at_level(logging.WARNING, "replay"):
        sim.run()
    summary = sim.summary()
    assert len(table) == 1001
    assert summary.cycles < 200
    assert year in str(summary)
    assert summary.data_nanos < 20_000 * SECOND
    assert "stray" in caplog.text


def test_dropped_rows_are_logged_and_summarised(caplog):
    logger = logging.getLogger("mine")
    sim = replay.AutoTuningSimulation(logger)
    sim.add_table(at(1, 2, 3).with_columns(pl.col("Timestamp").shift(2)), name="quotes", on_null="drop")
    assert [(record.name, record.getMessage()) for record in caplog.records] == [
        ("mine", "Dropped 2 rows of 'quotes' with a null time.")
    ]
    assert sim.run().summary().dropped_rows == {"quotes": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_step": "2h", "max_step": "1h"}, "minimum step .* above the maximum"),
        ({"target_cycle": 100}, "target_cycle"),
        ({"max_step": timedelta(0)}, "longer than zero"),
        ({"tuning": "lookahed"}, "Did you mean 'lookahead'"),
        ({"speed": 0}, "positive number"),
        ({"speed": float("nan")}, "positive number"),
        ({"keep_rows": -1}, "whole number"),
        ({"start": "yesterday"}, "start"),
        ({"logger": "100ms"}, "by name"),
        ({"timer": 5}, "monotonic_ns"),
        ({"history": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(replay.SettingError, match=message):
        replay.AutoTuningSimulation(**options)


def test_bad_calls_fail_where_they_are_made():
    sim = stepping()
    table = sim.add_table(counting(3), name="zoned")
    with pytest.raises(replay.SourceError, match=r"'naive' have no zone.*tz='UTC'"):
        sim.add_table(at(1, zone=None), name="naive")
    with pytest.raises(replay.SettingError, match="above the maximum"):
        sim.set_minimum_step_nanos(2 * SECOND)
    with pytest.raises(replay.QueryError, match="different simulations"):
        table.aj(stepping().add_table(counting(3)), "Timestamp")
    with pytest.raises(replay.QueryError, match="add_table"):
        table.aj(counting(3), "Timestamp")
    with pytest.raises(replay.SettingError, match="after end"):
        stepping(start="1971-01-01", end="1970-01-01").add_table(counting(3))
    sim.step()
    with pytest.raises(replay.StateError, match="once the run has begun"):
        sim.add_table(counting(3))
    assert len(sim.run().statistics) == 2


def test_a_query_loads_only_its_own_kernels_and_a_run_loads_none():
    program = """
import sys, replay
assert not {"polars", "numba", "pandas", "matplotlib", "IPython"} & set(sys.modules)
from numba.core import event
quotes, trades = replay.sample_market(3000, 600, 5)
sim = replay.AutoTuningSimulation()
quotes, trades = sim.add_table(quotes), sim.add_table(trades)
quotes.aj(trades, "Sym,Timestamp")
assert not [name for name in sys.modules if name.endswith(("accumulators", "rolling", "sorted_index", "ranking"))]
joined = trades.raj(quotes, "Sym,Timestamp").aj(quotes.bars("1m", "N=count()", "Sym"), "Sym,Timestamp")
joined.update_by(["A=rolling_std(Bid, '1m')", "B=lag(Sym)"]).agg_by("V=var(A)", "Sym").sort("V").head(2)
joined.window_join(trades, "Sym", ("-1s", "1s"), "M=median(Price)").sessions("1m", "C=corr(M, Price)", "Sym")
built = set(sys.modules)
with event.install_recorder("numba:compile") as compiled:
    sim.run()
assert not compiled.buffer
assert not [name for name in set(sys.modules) - built if name.startswith("replay.engine")]  # which would, if cold
assert not {"matplotlib", "IPython"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("stray", "options"), [(0, {"max_step": "365d"}), (1_560_000_000, {"speed": 1000})])
def test_an_early_stray_is_noticed_whatever_the_step(stray, options):
    sim = replay.AutoTuningSimulation(timer=ManualTimer(), **options)
    sim.add_table(at(stray, *range(1_591_000_000, 1_591_002_000, 10)))
    summary = sim.run().summary()
    assert "stray" in summary.notes[0]
    assert summary.data_nanos == 1990 * SECOND
    assert (summary.max_lag_nanos or 0) <= SECOND


def test_a_query_on_the_statistics_may_come_before_the_tables(tmp_path):
    sim = stepping()
    early = sim.get_statistics_table().where("DataTimestamp > '1970-01-01 09:00:01'").write_parquet(tmp_path / "out")
    sim.add_table(at(0, 3, zone="Asia/Tokyo"))
    sim.run()
    assert len(pl.read_parquet(tmp_path / "out")) == len(early) == 2
    assert str(sim.statistics["DataTimestamp"].dt.tz) == "Asia/Tokyo"


def test_a_join_of_the_statistics_sees_rows_from_before_start():
    sim = stepping(start="1970-01-01 00:00:05")
    table = sim.add_table(at(1, 7, N=[1, 2]))
    joined = sim.get_statistics_table().aj(table, "DataTimestamp>=Timestamp", "N")
    sim.run()
    assert joined["N"].to_list() == [1, 2]
