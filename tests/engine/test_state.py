"""State that can never matter again is freed, and the rest is counted."""

from functools import reduce

import numpy as np
import polars as pl
import pytest
from helpers import at, collected, counting, stepping

import replay
from replay.engine.operators.joins import indexed_join
from replay.engine.rows import batch
from replay.engine.state import deadlines, dictionary

BOUNDED = {
    "rolling_sum": lambda table: table.update_by("N=rolling_sum(N, '1s')", "Order"),
    "aj with a tolerance": lambda table: table.aj(table, "Order,Timestamp", "M=N", tolerance="1s"),
    "raj with a tolerance": lambda table: table.raj(table, "Order,Timestamp<Timestamp", "M=N", tolerance="1s"),
    "raj with one row that never matches": lambda table: table.update("Key=N == 0").raj(
        table.where("N % 1500 == 1").update("Key=false"), "Key,Timestamp", "M=N"
    ),
    "bars": lambda table: table.bars("1s", "sum(N)", "Order"),
    "bars with two keys": lambda table: table.bars("1s", "count()", "Order,N"),
    "a bar for each row": lambda table: table.bars("1ms", "sum(N)"),
    "count_distinct in bars": lambda table: table.bars("1s", "count_distinct(Order)"),
    "sessions": lambda table: table.sessions("1s", ["sum(N)", "D=count_distinct(N)"], "Order").final(),
    "sessions of bars": lambda table: table.bars("1s", "sum(N)", "Order").sessions("1s", "sum(N)", "Order"),
    "bars with lateness": lambda table: table.bars("1s", "sum(N)", "Order", time="Sent", lateness="1s").bars(
        "2s", "sum(N)", "Order"
    ),
    "filled bars": lambda table: table.update("Key=N % 7").bars("10ms", "sum(N)", "Key", fill=True),
    "median and corr in bars": lambda table: table.bars("1s", ["median(N)", "C=corr(N, -N)"], "Order"),
    "rolling median and corr": lambda table: table.update_by(
        ["M=rolling_median(N, '1s')", "C=rolling_corr(N, -N, '1s')"], "Order"
    ),
    "window_join": lambda table: table.window_join(
        table, "Order", ("-1s", "1s"), ["S=sum(N)", "M=median(N)", "D=count_distinct(N)", "T=max(Order)"]
    ),
    "window_join of bars": lambda table: table.window_join(
        table.bars("1s", "sum(N)", "Order"), "Order", ("-2s", "0s"), "S=sum(N)"
    ),
    "where_not_in a frame": lambda table: table.where_not_in(pl.DataFrame({"Order": ["x"]}), "Order"),
    "natural_join": lambda table: table.natural_join(pl.DataFrame({"Order": ["x"], "M": [1]}), "Order"),
    "aj with lateness": lambda table: table.aj(table, "Sent", "M=N", lateness="1s"),
    "raj with lateness": lambda table: table.raj(table, "Sent", "M=N", lateness="1s"),
    "aj with lateness, keys and a tolerance": lambda table: table.aj(
        table, "Order,Sent", "M=N", lateness="1s", tolerance="1s"
    ),
    "operators that share their keys": lambda table: table.update_by("N=rolling_max(N, '2s')", "Order").bars(
        "1s", "sum(N)", "Order"
    ),
}


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(dictionary, "_CROWDED_FROM_CODES", 500)
    monkeypatch.setattr(batch, "_FEWEST_ENCODED", 1)
    monkeypatch.setattr(deadlines, "_SWEPT_FROM_IDS", 500)
    monkeypatch.setattr(indexed_join, "_PRUNED_FROM_ROWS", 500)


def orders(rows):
    """A hundred rows a second, each with a long key that only its neighbour shares."""
    frame = at(*np.arange(rows) / 100, N=np.arange(rows))
    order = pl.format("an order that is numbered {}", pl.col("N") // 2)
    return frame.with_columns(Order=order, Sent=pl.col("Timestamp").dt.offset_by("-500ms"))


def state_and_result(query, rows, step="10s"):
    sim = stepping(step)
    result = query(sim.add_table(orders(rows)))
    sim.run()
    return sim.profile()["StateBytes"].sum(), result.to_polars()


@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.slow
def test_state_does_not_grow_with_keys_that_never_repeat(name):
    (few, _), (many, result) = (state_and_result(BOUNDED[name], rows) for rows in (30_000, 120_000))
    assert many <= 1.3 * few
    assert result.equals(state_and_result(BOUNDED[name], 120_000, "1h")[1])  # one cycle frees nothing


def test_keys_that_keep_coming_back_stop_being_freed():
    sim = stepping("2s")
    bars = BOUNDED["bars"](sim.add_table(orders(60_000).with_columns(Order=pl.col("N").hash() % 3000)))
    sim.run()
    assert 0 < bars._node._keys.space.generation < 10


def test_an_operator_that_needs_every_key_keeps_them_for_all():
    sim = stepping("10s")
    table = sim.add_table(pl.concat([orders(3000), orders(3000).with_columns(pl.col("Timestamp").dt.offset_by("1m"))]))
    table.bars("1s", "count()", "Order")
    counts = table.agg_by("N=count()", "Order")
    sim.run()
    assert counts["N"].to_list() == [4] * 1500


def test_an_operator_that_was_refused_does_not_keep_the_others_from_freeing_keys():
    def query(table):
        for refused in (lambda: table.bars("1s", "summ(N)", "Order"), lambda: table.agg_by("summ(N)", "Order")):
            with pytest.raises(replay.QueryError):
                refused()
        return BOUNDED["bars"](table)

    assert state_and_result(query, 20_000)[0] == state_and_result(BOUNDED["bars"], 20_000)[0]


def test_a_left_row_far_later_than_any_before_is_an_error_until_lateness_covers_it():
    def run(lateness):
        sim, frame = stepping("10s"), orders(5000)
        stale = pl.when(pl.col("N") == 4999).then(pl.col("Sent").first()).otherwise("Sent").alias("Sent")
        joined = sim.add_table(frame.with_columns(stale)).aj(sim.add_table(frame), "Sent", "M=N", lateness=lateness)
        sim.run()
        return joined["M"][-1]

    with pytest.raises(replay.QueryError, match=r"The left row with Timestamp 1970-01-01 00:00:49.*Raise lateness"):
        run("1s")
    assert run("1m") == 0


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.agg_by("count()", "Key"),
        lambda table: table.view("Key", "Timestamp").aj(table, "Key,Timestamp"),
    ],
)
def test_state_bytes_count_the_keys(query):
    sim = stepping("1h")
    query(sim.add_table(counting(2000).with_columns(Key=pl.col("N").cast(pl.String).str.pad_start(1000))))
    sim.run()
    assert sim.profile()["StateBytes"].max() > 2000 * 1000


def test_a_long_chain_of_bars_hands_over_the_bar_that_spans_start():
    sim = stepping("1m", start="1970-01-01 00:00:01")
    table = sim.add_table(counting(4))
    for _ in range(1100):
        table = table.bars("2s", "sum(N)")
    seen = collected(table, "N")
    sim.run()
    assert seen == [[1, 5]]


def test_merges_nested_too_deep_are_refused_when_built():
    with pytest.raises(replay.QueryError, match="Give all the tables to one merge"):
        reduce(replay.merge, [stepping().add_table(counting(4)).tail(1)] * 100)
    sim = stepping()
    together = replay.merge([sim.add_table(counting(4)).tail(1)] * 100)
    sim.run()
    assert together["N"].to_list() == [3] * 100


@pytest.mark.parametrize("options", [{}, {"start": "1970-01-01 00:00:01"}])
def test_a_chain_may_be_longer_than_the_recursion_limit(options):
    sim, seen = stepping("2s", **options), []
    source = sim.add_table(counting(4))
    table = source.raj(source, "Timestamp", "M=N")
    for _ in range(1500):
        table = table.update(pl.col("N") + 1)
    table.bars("2s", "sum(N)").subscribe(seen.append)
    sim.run()
    assert pl.concat(seen)["N"].to_list() == [3001, 3005]
