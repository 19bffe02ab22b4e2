"""A partitioned run gives the rows of one process, in its order."""

import os
from collections import namedtuple
from dataclasses import dataclass

import polars as pl
import pytest
from crews import assert_as_one_process, partitioned
from helpers import at
from keyed_queries import STEPS, random_case

import replay
from replay.sources import feed
from replay.testing import ManualTimer
from replay.workers.assignment import Key

pytest.importorskip("ray", reason="a query is pickled by Ray's pickler")
SOAK = int(os.environ.get("REPLAY_SOAK", "1"))
TRADES = at(0, 0, 1, 1, 1, 2, 3, 3, Sym=list("BACBAACB"), Size=[1, 2, 3, 4, 5, 6, 7, 8])


@pytest.mark.parametrize("name", STEPS)
def test_properties_of_each_operation(name):
    for seed in range(SOAK):
        query, options, context = random_case(f"{name} {seed}", [name])
        assert_as_one_process(query, 3, context=context, **options)


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
def test_properties_of_random_chains(workers):
    for seed in range(6 * SOAK):
        query, options, context = random_case(f"{workers} {seed}")
        assert_as_one_process(query, workers, context=context, **options)


@pytest.mark.parametrize(
    "types",
    [
        [pl.String, pl.Categorical, pl.Enum([str(number) for number in range(99, -100, -1)])],
        [pl.Int8, pl.Int64, pl.Int128, pl.Float32, pl.Float64, pl.Decimal(10, 2)],
        [pl.Datetime("ms", "UTC"), pl.Datetime("ns", "Asia/Tokyo")],
    ],
    ids=["text", "numbers", "times"],
)
@pytest.mark.parametrize("has_copies", [False, True])
def test_a_key_has_one_bucket_whatever_its_type(types, has_copies):
    keys, key = pl.Series("Key", [None, *range(-50, 50)]).cast(types[0]), Key("Key", has_copies)
    buckets = [key.buckets(keys.cast(dtype)).tolist() for dtype in types]
    assert all(each == buckets[0] for each in buckets)
    assert len(set(buckets[0])) >= 0.95 * keys.n_unique()


def test_zeros_and_nans_of_either_sign_share_a_bucket():
    zero, minus_zero, nan, minus_nan = Key("", False).buckets(pl.Series([0.0, -0.0, float("nan"), -float("nan")]))
    assert (zero, nan) == (minus_zero, minus_nan)


def test_shares_are_balanced_by_rows_and_the_imbalance_is_reported():
    symbols = ["BIG"] * 500 + [f"S{number}" for number in range(50) for _ in range(10)]
    frame = at(*range(1000), Sym=symbols)
    even, uneven = (partitioned(lambda sim: sim.add_table(frame), workers) for workers in (2, 4))
    assert (even.shares, even.imbalance) == ([500, 500], 1)
    assert (uneven.shares, uneven.imbalance) == ([500, 170, 170, 160], 2)
    assert "500 of 1,000, which is 2.00× an even share" in str(uneven.summary())


def test_tables_whose_keys_differ_in_type_still_join():
    def query(sim):
        quotes = sim.add_table(at(*[0] * 40, Id=pl.Series(range(40), dtype=pl.UInt8), Bid=range(40)))
        return sim.add_table(at(*[1] * 40, Id=range(39, -1, -1))).aj(quotes, "Id,Timestamp")

    for options in ({}, {"volume": 3, "new_keys": "Id"}):
        assert assert_as_one_process(query, 7, "Id", **options).result["Bid"].null_count() == 0


def test_copies_with_new_keys_pass_through_user_code_to_a_keyed_operation():
    run = assert_as_one_process(
        lambda sim: sim.add_table(TRADES).map_batches(lambda batch: batch).last_by("Sym"), volume=2, new_keys="Sym"
    )
    assert run.result["Sym"].to_list() == ["B", "B~2", "A", "A~2", "C", "C~2"]


@pytest.mark.parametrize("name", ["trades.parquet", "trades.csv", "{Sym}.parquet"])
def test_workers_read_their_shares_of_files(name, tmp_path):
    _, trades = replay.sample_market(quotes=0, trades=3000, symbols=5)
    trades.write_parquet(tmp_path / "trades.parquet", row_group_size=500)
    trades.write_csv(tmp_path / "trades.csv")
    (tmp_path / "keys").mkdir()
    for (symbol,), rows in trades.partition_by("Sym", as_dict=True, include_key=False).items():
        rows.write_parquet(tmp_path / "keys" / f"{symbol}.parquet")
    trades.drop("Sym").write_parquet(tmp_path / "whole.parquet")

    def query(sim):
        table = sim.add_table(tmp_path / "keys" / name if "{" in name else tmp_path / name)
        return table, table.bars("1h", "sum(Size)", "Sym"), sim.add_table(tmp_path / "whole.parquet")

    assert_as_one_process(query, 7, memory_budget=0)


def test_a_result_that_keep_rows_has_cut_cannot_be_built_on():
    rows, lasts = partitioned(lambda sim: [rows := sim.add_table(TRADES), rows.last_by("Sym")], keep_rows=4).result
    assert lasts.agg_by("N=count()")["N"].item() == 3
    with pytest.raises(replay.StateError, match="needs rows that keep_rows has let go"):
        rows.agg_by("N=count()")


def test_a_frame_that_is_joined_to_the_result_answers_for_new_keys():
    result = partitioned(lambda sim: sim.add_table(TRADES), volume=2, new_keys="Sym").result
    assert result.natural_join(pl.DataFrame({"Sym": ["A"], "Lot": [1]}), "Sym")["Lot"].sum() == 6


def test_with_end_a_row_that_waits_holds_back_only_those_of_its_own_worker():
    def query(sim):
        quotes = sim.add_table(at(2, 9, Sym=list("BA"), Bid=[1, 2]))
        joined = sim.add_table(at(0, 1, Sym=list("AB"))).raj(quotes, "Sym,Timestamp", "Bid")
        return joined.update_by("Total=cum_sum(Bid)", "Sym").final()

    assert partitioned(query, 2, end="1970-01-01 00:00:05").result.to_polars()["Sym", "Total"].rows() == [("B", 1)]


def test_the_summary_names_the_tables_that_every_worker_got_whole():
    run = partitioned(lambda sim: [sim.add_table(TRADES), sim.add_table(TRADES.rename({"Sym": "sym"}), name="lower")])
    assert "every row of the tables with no Sym: 'lower'." in str(run.summary())


@pytest.mark.parametrize("keep_rows", [1, 3])
def test_keep_rows_keeps_the_last_rows_of_all_workers(keep_rows):
    def query(sim):
        rows = sim.add_table(at(*range(12), Sym=list("BAAAAAABBBAB"), Size=range(12)))
        return rows, rows.sort("Sym"), rows.where("Size != 9").reverse(), rows.bars("2s", "N=count()", "Sym")

    assert len(assert_as_one_process(query, 2, keep_rows=keep_rows).result[0]) == keep_rows


def test_timers_that_set_timers_keep_their_order_however_long_the_chain():
    def tick(ctx, symbol):
        ctx.emit("ticks", Sym=symbol)
        ctx.call_after("1s", tick, symbol)

    def query(sim):
        rows = sim.add_table(at(0, 0.7, 1.2, 40, Sym=list("ACBA"), Wait=[1000, 2300, 800, 0]))
        start = lambda row, ctx: ctx.call_after(f"{row.Wait}ms", tick, row.Sym)  # noqa: E731
        return replay.process({rows: start}, outputs={"ticks": {"Sym": pl.String}})

    assert assert_as_one_process(query).result["ticks"]["Sym"][-4:].to_list() == ["C", "A", "B", "A"]


def test_filled_bars_ahead_of_the_clock_or_without_a_time_keep_their_order():
    sent = at(9, 0, 9, 1, 8, 9, 8, 3)["Timestamp"].scatter([3, 7], None)
    query = lambda sim: sim.add_table(TRADES.with_columns(Sent=sent)).bars(  # noqa: E731
        "1s", "count()", "Sym", time="Sent", lateness="1s", fill=True
    )
    assert_as_one_process(query)


def test_a_time_table_has_the_same_rows_on_every_worker():
    def query(sim):
        ticks = sim.time_table("1s") if (trades := sim.add_table(TRADES)) else None
        return ticks, trades.aj(ticks.update("Tick=Timestamp"), "Timestamp")

    assert len(assert_as_one_process(query, 7).result[0]) == 4


def test_a_function_that_drops_as_many_rows_as_it_adds_is_not_taken_for_one_that_keeps_them():
    frame = at(0, 0, 0, Sym=list("ABA"), Copies=[0, 1, 2])
    repeat = pl.all().repeat_by("Copies").explode(empty_as_null=False)
    run = assert_as_one_process(lambda sim: sim.add_table(frame).map_batches(lambda batch: batch.select(repeat)), 2)
    assert run.result["Sym"].to_list() == list("BAA")


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch.filter(pl.col("Size") > 2).select("Sym"),
        lambda batch: batch.filter(pl.col("Size") > 2).sort("Size", descending=True),
    ],
)
def test_an_order_that_cannot_be_known_is_noted(function):
    run = partitioned(lambda sim: sim.add_table(TRADES).map_batches(function), min_step="1h")
    assert sorted(run.result["Sym"]) == list("AABBCC")
    assert "may not be in the order of one process" in str(run.summary())


@dataclass(frozen=True)
class Tables:
    latest: object
    pair: object


def test_the_result_has_the_shape_that_the_query_returned():
    pair = namedtuple("Pair", "first second")

    def query(sim):
        trades, seen = sim.add_table(TRADES), []
        trades.subscribe(lambda batch: seen.extend(batch["Size"]))
        return {"tables": Tables(trades.last_by("Sym"), pair(trades, [trades])), "seen": seen, "lots": [1, 2]}

    result = partitioned(query).result
    assert result["tables"].latest["Size"].to_list() == [8, 6, 7]
    assert result["tables"].pair.second[0].to_polars().equals(TRADES)
    assert (sorted(result["seen"]), result["lots"]) == ([[1, 4, 8], [2, 5, 6], [3, 7]], [1, 2])


def test_what_was_refused_can_be_done_on_the_result(tmp_path):
    def inputs(sim):
        trades = sim.add_table(TRADES)
        return trades, trades.bars("2s", "Size=sum(Size)", "Sym")

    def mixed(trades, bars):
        totals = trades.update_by("Total=cum_sum(Size)").aj(bars, "Timestamp", "Bar=Size")
        return totals, bars.bars("4s", "sum(Size)"), bars.sort("Size").head(2), replay.merge(trades, trades)

    sim = replay.AutoTuningSimulation()
    expected, found = mixed(*inputs(sim)), mixed(*partitioned(inputs).result)
    sim.run()
    assert [each.to_polars().rows() for each in found] == [each.to_polars().rows() for each in expected]
    found[2].write_parquet(tmp_path / "least.parquet")
    assert pl.read_parquet(tmp_path / "least.parquet").equals(expected[2].to_polars())


def test_a_cycle_holds_no_more_wide_rows_than_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "LOOKAHEAD_BYTES", 100_000)
    for part in range(40):
        rows = at(*range(100 * part, 100 * part + 100), Sym=list("AB") * 50, Text=["x" * 1000] * 100)
        rows.write_parquet(tmp_path / f"{part:02}.parquet")
    sim = replay.AutoTuningSimulation(timer=ManualTimer())
    sim.add_table(tmp_path)
    run = partitioned(lambda sim: sim.add_table(tmp_path).last_by("Sym"), timer=ManualTimer())
    assert run.statistics["CycleRows"].max() <= sim.run().statistics["CycleRows"].max()


def test_real_ticks_with_their_many_ties(shared_data):
    def query(sim):
        quotes, trades = (
            sim.add_table(shared_data / "us-equities" / name / "2013-10-08.parquet") for name in ("quotes", "trades")
        )
        joined = trades.aj(quotes.update_by("Bid=fill(Bid)", "Sym"), "Sym,Timestamp", "Bid").where("Size > 100")
        return joined.map_batches(lambda batch: batch, format="pandas"), joined.bars("1m", "sum(Size)", "Sym")

    assert len(assert_as_one_process(query, 2).result[0]) > 10_000
