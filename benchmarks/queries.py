"""Whole queries, tuned and at the cadence of a live feed, beside batch polars, a polars loop and Deephaven."""

from datetime import timedelta
from functools import partial

import polars as pl

import replay
from benchmarks.common import (
    REAL_DATA,
    best_of,
    fixed_step,
    header,
    market,
    polars_call_seconds,
    row,
    seconds,
    simulation,
    slices,
    times_faster,
)
from benchmarks.operators import sent_late
from benchmarks.peers import deephaven, whole_queries
from replay.testing import assert_same_rows

LIVE_STEP_NS, LIVE_SPAN = 100_000_000, timedelta(minutes=5)
IN_DEEPHAVEN = ("costs", "ranking", "off_the_clock")


def _mids(quotes):
    return quotes.view("Timestamp", "Sym", "Mid=(Bid + Ask)/2")


def costs(quotes, trades):
    mids = _mids(quotes)
    return (
        trades.aj(mids, "Sym,Timestamp")
        .update("Spread=2*abs(Price - Mid)", "Later=Timestamp + '5s'")
        .aj(mids, "Sym,Later>=Timestamp", "MidLater=Mid")
        .update("Markout=signum(Price - Mid) * (MidLater - Price)")
        .agg_by(["Volume=sum(Size)", "Spread=wavg(Spread, Size)", "Markout=avg(Markout)"], "Sym")
        .sort("Volume", descending=True)
        .head(5)
    )


def ranking(trades):
    return (
        trades.bars("1m", "Close=last(Price)", "Sym")
        .update_by(["Fast=rolling_avg(Close, 3)", "Slow=rolling_avg(Close, 20)"], "Sym")
        .view("Sym", "Momentum=Fast/Slow - 1")
        .last_by("Sym")
        .sort("Momentum", descending=True)
        .head(10)
    )


def strategy(quotes, trades):
    bids = {}

    def on_quote(quote, ctx):
        if quote.Bid is not None:
            bids[quote.Sym] = quote.Bid

    def on_trade(trade, ctx):
        if trade.Price <= bids.get(trade.Sym, 0):
            ctx.emit("fills", Sym=trade.Sym, Price=bids.pop(trade.Sym))

    handlers = {quotes.view("Timestamp,Sym,Bid"): on_quote, trades.view("Timestamp,Sym,Price"): on_trade}
    fills = replay.process(handlers, outputs={"fills": {"Sym": pl.String, "Price": pl.Float64}})["fills"]
    marked = fills.update("Later=Timestamp + '5s'").aj(_mids(quotes), "Sym,Later>=Timestamp", "MidLater=Mid")
    return marked.agg_by(["Fills=count()", "Gain=sum(MidLater - Price)"], "Sym")


def sessions(readings):
    return (
        readings.sessions("30s", ["N=count()", "Peak=max(Price)"], "Sym").where("Peak > 140").view("Sym,Start,N,Peak")
    )


def off_the_clock(quotes, trades):
    return trades.aj(quotes, "Sym,Sent", "Bid", lateness="1s").agg_by("Edge=sum(Price - Bid)", "Sym")


def replayed(query, frames, step):
    sim = replay.AutoTuningSimulation(progress=False) if step is None else simulation(step)
    result = query(*map(sim.add_table, frames))
    sim.run()
    return result.to_polars(), sim


def compare(queries, frames, step):
    """Each peer gets as many cycles as replay took."""
    results = {query: replayed(query, frames, step) for query in queries}
    cycles = {query.__name__: len(sim.statistics) for query, (_, sim) in results.items()}
    engine = deephaven.timings(frames[0], frames[-1], [job for job in cycles.items() if job[0] in IN_DEEPHAVEN], 20)
    for query, (expected, sim) in results.items():
        name, count = query.__name__, cycles[query.__name__]
        at_once = partial(getattr(whole_queries, name), *frames)

        def looped(name=name, count=count):
            batches = (slices(frame, *fixed_step(frames, count), count) for frame in frames)
            return getattr(whole_queries, f"{name}_loop")(*batches)

        for peer in (at_once, looped):
            both = (each.select(expected.columns).sort(expected.columns[:2]) for each in (peer(), expected))
            assert_same_rows(*both, f"{name}: a peer disagrees. ", rtol=1e-6)
        ours = best_of(partial(replayed, query, frames, step))
        others = best_of(at_once) if step is None else None, best_of(looped), engine.get((name, count))
        cells = (f"{seconds(each)} ({times_faster(ours, each)})" if each else "" for each in others)
        with_rows = (sim.statistics["CycleRows"] > 0).sum()
        per_cycle = "" if step is None else f"{ours / with_rows / polars_call_seconds():.0f}"
        row(f"`{name}`", "tuned" if step is None else "100 ms", f"{count:,}", seconds(ours), *cells, per_cycle)


def real_day():
    """Each recorded quote has one side only, so the other is filled in beforehand."""
    quotes, trades = (pl.read_parquet(REAL_DATA / name / "2013-10-08.parquet") for name in ("quotes", "trades"))
    return quotes.with_columns(pl.col("Bid", "Ask").forward_fill().over("Sym")).rechunk(), trades.rechunk()


def main(*names):
    skewed = market(4_000_000, 4_000_000, 500)
    real = real_day() if REAL_DATA.is_dir() else skewed
    header("Query", "Steps", "Cycles", "replay", "Batch polars", "polars loop", "Deephaven", "Calls a cycle")
    inputs = [
        ([costs, strategy], real),
        ([ranking, sessions], skewed[1:]),
        ([off_the_clock], (sent_late(skewed[0]), sent_late(skewed[1].gather_every(5)))),
    ]
    for queries, frames in inputs:
        if chosen := [query for query in queries if not names or query.__name__ in names]:
            middle = frames[-1]["Timestamp"][frames[-1].height // 2]
            live = [frame.filter(pl.col("Timestamp").is_between(middle, middle + LIVE_SPAN)) for frame in frames]
            compare(chosen, frames, None)
            compare(chosen, live, LIVE_STEP_NS)
