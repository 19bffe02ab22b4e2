"""Laws that tie one query to another, so that no batch answer can share the engine's mistake."""

import random
from datetime import timedelta

import polars as pl
import pytest
from harness import random_table
from helpers import at, stepping

import replay
from replay.testing import assert_same_rows

ROWS_TO_BARS = ["N=count()", "Sum=sum(LInt)", "Open=first(LInt)", "High=max(LInt)", "Close=last(LInt)"]
BARS_TO_BARS = ["N=sum(N)", "Sum=sum(Sum)", "Open=first(Open)", "High=max(High)", "Close=last(Close)"]
ROW_WISE = {
    "nothing": lambda bars: bars,
    "where": lambda bars: bars.where("N > 0"),
    "update": lambda bars: bars.update("Twice=2*N"),
    "a new name and back": lambda bars: bars.view("End=Timestamp", *bars.columns[1:]).update("Timestamp=End"),
    "another zone and back": lambda bars: in_zone(in_zone(bars, "Asia/Kolkata"), "UTC"),
    "another unit and back": lambda bars: bars.update(
        pl.col("Timestamp").dt.cast_time_unit("ms"), pl.col("Timestamp").dt.cast_time_unit("ns")
    ),
    "map_batches": lambda bars: bars.map_batches(lambda batch: batch, format="pandas"),
    "update_by": lambda bars: bars.update_by("Total=cum_sum(N)", "Sym"),
    "a join": lambda bars: bars.aj(bars, "Sym,Timestamp>Timestamp", "Before=N"),
    "merge": lambda bars: replay.merge(bars, bars.where("false")),
    "sort": lambda bars: bars.sort("Timestamp"),
    "tail": lambda bars: bars.tail(1000),
}
KEYED = {
    "last_by": lambda left, right: left.last_by("Sym"),
    "first_by": lambda left, right: left.first_by("Sym"),
    "agg_by": lambda left, right: left.agg_by(ROWS_TO_BARS, "Sym"),
    "bars": lambda left, right: left.bars("5s", [*ROWS_TO_BARS, "count_distinct(LText)"], "Sym"),
    "update_by": lambda left, right: left.update_by(
        ["A=ema(LReal, '4s')", "B=rolling_sum(LInt, '5s')", "C=lag(LText)"], "Sym"
    ),
    "aj": lambda left, right: left.aj(right, "Sym,Timestamp", "RInt", tolerance="9s"),
    "aj off the clock": lambda left, right: left.aj(right, "Sym,LSent>=RSent", "RInt", lateness="6s"),
    "raj": lambda left, right: left.raj(right, "Sym,Timestamp", "RInt"),
    "natural_join": lambda left, right: left.natural_join(right.last_by("Sym"), "Sym", "RInt"),
}


def in_zone(table, zone):
    return table.update(pl.selectors.datetime().dt.convert_time_zone(zone))


def assert_always_equal(seed, build):
    """`build(add, left, right)` gives two tables, which must have the same rows after every cycle."""
    rng = random.Random(seed)
    sim = stepping(rng.choice(["3s", "7s", "20s"]))
    one, other = build(sim.add_table, random_table(rng, "L", 60), random_table(rng, "R", 60))
    for _ in sim.cycles():
        assert_same_rows(one.to_polars(), other.to_polars(), "")
    assert len(one)


@pytest.mark.parametrize("name", ROW_WISE)
def test_bars_of_bars_equal_bars(name):
    def build(add, frame, _):
        rows = add(frame)
        small = ROW_WISE[name](rows.bars("2s", ROWS_TO_BARS, "Sym"))
        return small.bars("10s", BARS_TO_BARS, "Sym", time="Timestamp"), rows.bars("10s", ROWS_TO_BARS, "Sym")

    if name == "map_batches":  # it shows no open bars, so the two agree only at the end
        sim = stepping("3s")
        one, other = build(sim.add_table, random_table(random.Random(name), "L", 60), None)
        sim.run()
        assert_same_rows(one.to_polars(), other.to_polars(), "")
    else:
        assert_always_equal(name, build)


def test_minute_bars_make_five_minute_bars():
    sim = stepping("1m")
    minutes = sim.add_table(at(*range(0, 600, 60), Size=1)).bars("1m", "V=sum(Size)")
    by_end = minutes.bars("5m", "V=sum(V)")
    by_start = minutes.update(pl.col("Timestamp") - timedelta(minutes=1)).bars("5m", "V=sum(V)")
    thrice = by_end.bars("10m", "V=sum(V)")
    sim.run()
    assert [each["V"].to_list() for each in (by_end, by_start, thrice)] == [[5, 5], [5, 5], [10]]


def test_bars_of_times_that_a_function_may_have_moved_are_refused():
    bars = stepping().add_table(at(0, N=[1])).bars("1m", "sum(N)")
    renamed = bars.map_batches(lambda batch: batch.rename({"Timestamp": "End"}))
    for table, time in (renamed, "End"), (bars.map_batches(lambda batch: batch, keeps_time=False), "Timestamp"):
        with pytest.raises(replay.QueryError, match="with update or view rather than in map_batches"):
            table.bars("5m", "sum(N)", time=time)


def test_bars_of_a_mix_of_bars_and_events_are_refused():
    rows = stepping().add_table(at(0, N=[1]))
    with pytest.raises(replay.QueryError, match="Make bars of each table before merging"):
        replay.merge(rows, rows.bars("1m", "sum(N)")).bars("5m", "sum(N)")
    replay.merge(rows.bars("1m", "sum(N)"), rows.bars("1m", "sum(N)")).bars("5m", "sum(N)")


@pytest.mark.parametrize("name", KEYED)
def test_a_filter_on_a_key_commutes_with_keyed_operators(name):
    def build(add, *frames):
        tables, wanted = list(map(add, frames)), "Sym == `A` || isNull(Sym)"
        return KEYED[name](*tables).where(wanted), KEYED[name](*(table.where(wanted) for table in tables))

    assert_always_equal(name, build)


@pytest.mark.parametrize("zone", ["America/Vancouver", "Asia/Kathmandu"])
@pytest.mark.parametrize("name", KEYED)
def test_a_result_does_not_depend_on_the_zone_that_times_are_shown_in(name, zone):
    def build(add, left, right):
        elsewhere = left.with_columns(pl.selectors.datetime().dt.convert_time_zone(zone))
        result = KEYED[name](add(elsewhere), add(right))
        return in_zone(result, "UTC") if "Timestamp" in result else result, KEYED[name](add(left), add(right))

    assert_always_equal(name + zone, build)
