"""Whole queries on real data, against batch polars."""

import polars as pl
import pytest
from helpers import stepping

import replay
from replay.testing import assert_same_rows


@pytest.fixture(scope="module")
def batch_costs(shared_data):
    quotes, trades = (pl.read_parquet(shared_data / "us-equities" / name) for name in ("quotes", "trades"))
    filled = pl.col("Bid", "Ask").forward_fill().over("Sym")
    mids = quotes.with_columns(filled).select("Timestamp", "Sym", Mid=(pl.col("Bid") + pl.col("Ask")) / 2)
    options = {"by": "Sym", "check_sortedness": False}
    price, mid, size = pl.col("Price"), pl.col("Mid"), pl.col("Size")
    costs = (
        trades.join_asof(mids, on="Timestamp", **options)
        .with_columns(
            Spread=2 * (price - mid).abs(), Later=pl.col("Timestamp") + pl.duration(seconds=5, time_unit="ns")
        )
        .join_asof(mids.rename({"Timestamp": "Later", "Mid": "MidLater"}), on="Later", **options)
        .with_columns(Markout=pl.when(price >= mid).then(1).otherwise(-1) * (pl.col("MidLater") - price))
    )
    end = pl.col("Timestamp").dt.truncate("1m") + pl.duration(minutes=1, time_unit="ns")
    bars = costs.group_by(end, "Sym", maintain_order=True).agg(
        Vwap=(price * size).sum() / size.sum(), Volume=size.sum(), Markout=pl.col("Markout").mean()
    )
    ranking = bars.group_by("Sym").agg(pl.col("Volume").sum(), pl.col("Markout").mean()).sort("Volume", descending=True)
    return costs, bars, ranking


@pytest.mark.parametrize("step", [None, "11m"])
def test_transaction_cost_analysis(shared_data, batch_costs, step):
    sim = stepping(step) if step else replay.AutoTuningSimulation()
    quotes, trades = (sim.add_table(shared_data / "us-equities" / name) for name in ("quotes", "trades"))
    mids = quotes.update_by(["Bid=fill(Bid)", "Ask=fill(Ask)"], "Sym").view("Timestamp", "Sym", "Mid=(Bid + Ask)/2")
    costs = (
        trades.aj(mids, "Sym,Timestamp")
        .update("Spread=2*abs(Price - Mid)", "Later=Timestamp + '5s'")
        .aj(mids, "Sym,Later>=Timestamp", "MidLater=Mid")
        .update("Markout=(Price >= Mid ? 1 : -1) * (MidLater - Price)")
    )
    bars = costs.bars("1m", ["Vwap=wavg(Price, Size)", "Volume=sum(Size)", "Markout=avg(Markout)"], "Sym")
    ranking = bars.agg_by(["Volume=sum(Volume)", "Markout=avg(Markout)"], "Sym").sort("Volume", descending=True)
    delivered = []
    bars.subscribe(delivered.append)
    sim.run()
    for table, expected in zip((costs, bars, ranking), batch_costs, strict=True):
        assert_same_rows(table.to_polars(), expected)
    assert_same_rows(pl.concat(delivered), batch_costs[1])


@pytest.mark.parametrize("step", ["700ms", "1m"])
def test_replay_by_receive_time_and_join_on_exchange_time(shared_data, step):
    sim = stepping(step, skip_gaps=True, end="2020-02-22 00:10:00")
    quotes, trades = (
        sim.add_table(shared_data / "tardis-btcusdt" / f"{name}.csv", "local_timestamp")
        for name in ("quotes", "trades")
    )
    joined = trades.aj(quotes, "symbol,timestamp", "bid_price,ask_price")
    for _ in sim.cycles():
        right = quotes.to_polars().sort("timestamp", maintain_order=True).select("timestamp", "bid_price", "ask_price")
        left = trades.to_polars().with_row_index().sort("timestamp", maintain_order=True)
        assert joined.to_polars().equals(left.join_asof(right, on="timestamp").sort("index").drop("index"))
    assert len(quotes) == 9999
    assert joined.to_polars()["bid_price"].count() == len(trades) > 900
