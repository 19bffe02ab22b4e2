"""The options of `bars`, where the property harness does not reach: zones, errors and history."""

from datetime import datetime

import polars as pl
import pytest
from helpers import at, collected, stepping

import replay
from replay.testing import assert_same_rows


def local(*times):
    return pl.DataFrame({"Timestamp": times}).with_columns(pl.col("Timestamp").dt.replace_time_zone("America/New_York"))


def test_an_offset_starts_hourly_bars_at_the_open():
    sim = stepping("7m")
    times = (datetime(2024, 3, 1, hour, minute) for hour, minute in [(9, 30), (10, 29), (10, 30)])
    bars = sim.add_table(local(*times)).bars("1h", "N=count()", offset="30m")
    sim.run()
    assert [(f"{end:%H:%M}", count) for end, count in bars.to_polars().rows()] == [("10:30", 2), ("11:30", 1)]


def test_an_offset_may_be_finer_than_a_second():
    sim = stepping("1h")
    bars = sim.add_table(at(0.1, 0.2, 0.3, 1.2)).bars("1s", "N=count()", offset="250ms")
    sim.run()
    assert bars.to_polars().equals(at(0.25, 1.25, N=[2, 2]))


@pytest.mark.parametrize("step", ["5h", "30d"])
@pytest.mark.parametrize(("period", "count"), [("1d", 4), ("1h", 74), ("2h", 37)])
def test_filled_bars_follow_the_local_clock_when_it_changes(period, count, step):
    sim = stepping(step)
    first, last = local(datetime(2024, 11, 2), datetime(2024, 11, 5))["Timestamp"]
    sparse = sim.add_table(pl.DataFrame({"Timestamp": [first, last]})).bars(period, "N=count()", fill=True)
    dense = sim.add_table(pl.datetime_range(first, last, "10m", eager=True).to_frame("Timestamp"))
    unfilled = dense.bars(period, "N=count()")
    sim.run()
    assert sparse["Timestamp"].equals(unfilled["Timestamp"])
    assert sparse["N"].to_list() == [1, *[0] * (count - 2), 1]


@pytest.mark.parametrize("options", [{}, {"time": "Sent", "lateness": "3s"}])
def test_filled_bars_of_filled_bars_equal_those_of_the_rows(options):
    seconds = [0, 1, 4, 5, 19, 20, 21, 44]
    frame = at(*seconds, Key=list("aabacbac")).with_columns(
        Sent=at(*(each - each % 3 for each in seconds))["Timestamp"]
    )
    sim = stepping()
    rows, shared = sim.add_table(frame), {"by": "Key", "offset": "1s", "fill": True}
    direct = rows.bars("10s", "N=count()", **shared, **options)
    nested = rows.bars("2s", "N=count()", **shared, **options).update("Twice=2 * N").bars("10s", "sum(N)", **shared)
    pairs = (nested, direct), (nested.final(), direct.final())
    for _ in sim.cycles():
        for pair in pairs:
            assert_same_rows(*(each.to_polars() for each in pair))
    assert direct["N"].sum() == len(seconds)


def test_empty_bars_from_before_start_are_not_handed_over():
    sim = stepping(start="1970-01-01 00:00:06")
    counts = collected(sim.add_table(at(0, 11)).bars("2s", "N=count()", fill=True), "N")
    sim.run()
    assert counts == [[0], [0], [1]]


def test_filling_more_than_the_limit_is_refused_at_once():
    sim = stepping("1d")
    sim.add_table(at(0, 3600)).bars("1us", "count()", fill=True)
    with pytest.raises(replay.QueryError, match="Use a longer period"):
        sim.run()


@pytest.mark.parametrize("step", ["1s", "1h"])
def test_a_row_later_than_promised_is_an_error_that_names_it(step):
    sim = stepping(step)
    table = sim.add_table(at(0, 5, 9).with_columns(Sent=at(0, 4, 1)["Timestamp"]))
    table.bars("2s", "count()", time="Sent", lateness="2s")
    with pytest.raises(replay.QueryError, match=r"Timestamp \S+ 00:00:09.* has Sent \S+ 00:00:01.*lateness='2 s'"):
        sim.run()


def test_a_way_to_fill_is_not_taken_for_true():
    with pytest.raises(replay.SettingError, match="follow fill=True with update_by"):
        stepping().add_table(at(0)).bars("1s", "count()", fill="forward")


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_fill_misses_no_day_of_a_long_step(zone):
    days = pl.datetime_range(
        datetime(2023, 1, 1), datetime(2024, 12, 1), "1d", time_unit="ns", time_zone=zone, eager=True
    )
    sim = stepping("800d")
    bars = sim.add_table(days.gather([0, -2]).to_frame("Timestamp")).bars("1d", "count()", fill=True)
    sim.run()
    assert bars["Timestamp"].to_list() == days[1:].to_list()
