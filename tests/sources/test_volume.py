"""`volume` and `new_keys`."""

import numpy as np
import polars as pl
import pytest
from helpers import SECOND, at, counting, stepping
from polars.testing import assert_frame_equal

import replay
from replay.testing import ManualTimer, assert_step_invariant


def replayed(frame, step="7s", table_options=None, **options):
    sim = stepping(step, **options)
    table = sim.add_table(frame, **table_options or {})
    sim.run()
    assert sim.statistics["TotalRowsReleased"].iloc[-1] == len(table)
    assert list(sim.statistics["FractionComplete"].iloc[-1]) == [1]
    return table.to_polars()


def test_each_row_comes_so_many_times_at_its_own_time():
    assert_frame_equal(replayed(at(1, 1, 9, N=[0, 1, 2]), volume=2), at(1, 1, 1, 1, 9, 9, N=[0, 0, 1, 1, 2, 2]))


@pytest.mark.parametrize("volume", [0.001, 0.25, 0.5, 0.7, 1.1, 2.5, np.pi])
def test_a_fraction_is_an_even_share_whatever_the_step(volume):
    rows = replayed(counting(6000), "100s", volume=volume)
    assert_frame_equal(rows, replayed(counting(6000), "777s", volume=volume))
    copies = np.bincount(rows["N"], minlength=6000)
    assert set(copies) == {int(volume), int(volume) + 1}
    assert np.abs(copies.cumsum() - volume * np.arange(1, 6001)).max() <= 1.001


def test_a_share_takes_from_each_of_two_symbols_that_take_turns():
    odd = (replayed(counting(4000), "1000s", volume=0.5)["N"] % 2).mean()
    assert odd == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["IBM"])])
def test_copies_get_new_text_keys(dtype):
    frame = at(0, 1, Sym=pl.Series(["IBM", None], dtype=dtype))
    assert replayed(frame, volume=3, new_keys="Sym")["Sym"].to_list() == ["IBM", "IBM~2", "IBM~3", None, None, None]


def test_joins_still_match_and_state_grows():
    sim = stepping(volume=3, new_keys=["Id"])
    quotes = sim.add_table(at(0, 1, Id=pl.Series([7, 8], dtype=pl.Int8), Bid=[70, 80]))
    trades = sim.add_table(at(2, 3, Id=pl.Series([8, 7], dtype=pl.UInt32)))
    names = pl.DataFrame({"Id": [7, 8, None], "Name": ["seven", "eight", "none"]})
    joined, last = trades.aj(quotes, "Id,Timestamp").natural_join(names, "Id"), quotes.last_by("Id")
    sim.run()
    assert joined.to_polars().select("Bid", "Name").rows() == [(80, "eight")] * 3 + [(70, "seven")] * 3
    assert len(last) == 6


def test_a_table_can_keep_its_own_volume():
    assert replayed(counting(5), volume=9, table_options={"volume": 1}).height == 5
    assert replayed(counting(5), table_options={"volume": 2}).height == 10


def test_history_and_a_table_read_back_from_its_file_are_copied_too(tmp_path):
    counting(60_000).write_parquet(path := tmp_path / "rows.parquet", row_group_size=7000)
    options = {"volume": 7.5, "start": "1970-01-01 01:00"}
    from_file = replayed(path, "1h", memory_budget=0, **options)
    assert from_file.height == 450_000
    assert_frame_equal(from_file, replayed(counting(60_000), "5h", **options))


def test_steps_do_not_change_a_query_on_copies():
    quotes, trades = replay.sample_market(2000, 500, 5)
    assert_step_invariant(
        lambda sim: sim.add_table(trades, volume=0.4).aj(sim.add_table(quotes, volume=2.5), "Sym,Timestamp")
    )


def test_a_tuned_cycle_holds_a_bounded_share_of_the_copies():
    sim = replay.AutoTuningSimulation(volume=10_000, timer=ManualTimer(), max_step="1d")
    sim.add_table(counting(2000))
    assert sim.run().summary().rows == 20_000_000
    assert sim.statistics["CycleRows"].max() * 16 < 50 << 20


def test_lag_counts_from_a_row_that_was_released():
    sim = replay.AutoTuningSimulation(volume=0.01, speed=1, target_cycle="10s", timer=ManualTimer())
    table = sim.add_table(counting(1000))
    sim.run()
    waits = -table["N"] % 10 + 10 * (table["N"] == 0).cast(int)  # the first cycle begins after one period
    assert sorted(lag for lag in sim.statistics["LagNanos"] if lag) == sorted(waits.filter(waits > 0) * SECOND)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"volume": 0}, "positive"),
        ({"volume": 1e9}, "to 1,000,000"),
        ({"volume": "2"}, "positive"),
        ({"volume": 2, "new_keys": 3}, "must name columns"),
        ({"volume": 2, "new_keys": "Sim"}, "Did you mean 'Sym'"),
        ({"volume": 2, "new_keys": "Price"}, "'Price' of 'table 1' is Float64"),
    ],
)
def test_what_cannot_be_copied_is_refused(options, words):
    with pytest.raises(replay.SettingError, match=words):
        replayed(at(0, Sym=["A"], Price=[1.0]), **options)
