"""Each operator beside the best hand-written polars loop, and Deephaven and beavers where they have it."""

import math
from functools import partial

import polars as pl

import replay
from benchmarks.common import header, market, row, seconds, times_faster
from benchmarks.contest import Job
from benchmarks.peers import beavers_dags, deephaven
from benchmarks.peers import polars_loops as loops

CYCLES = (50, 2000)
DEEPHAVEN_SECONDS = 10
"""Some of its runs take many minutes, long after the polars loop has finished."""
TOTALS = ["N=count()", "Volume=sum(BidSize)", "High=max(Bid)", "Vwap=wavg(Bid, BidSize)"]
MID = ((pl.col("Bid") + pl.col("Ask")) / 2).alias("Mid")
NOT_IN_DEEPHAVEN = ("sort.head", "natural_join", "map_batches")


def with_mid(batch):
    return batch.with_columns(MID)


def jobs(quotes, trades):
    def job(name, query, loop, *, frames=(quotes,), sort_by=(), in_beavers=None):
        peers = {"polars": loop} | ({"beavers": in_beavers} if in_beavers and beavers_dags.IS_INSTALLED else {})
        return Job(name, frames, query, peers, list(sort_by))

    def running(name, formula):
        return job(name, lambda table: table.update_by(formula, "Sym"), getattr(loops, name))

    lots = quotes.select(pl.col("Sym").unique()).with_row_index("Lot")
    spread = (pl.col("Ask") - pl.col("Bid")).alias("Spread")
    return [
        job(
            "raj",
            lambda left, right: left.raj(right, "Sym,Timestamp", "Bid,Ask"),
            partial(loops.raj, columns=["Bid", "Ask"]),
            frames=(trades, quotes),
            sort_by=trades.columns,
        ),
        job(
            "last_by",
            lambda table: table.last_by("Sym"),
            loops.last_by,
            sort_by=["Sym"],
            in_beavers=beavers_dags.last_by,
        ),
        job("first_by", lambda table: table.first_by("Sym"), loops.first_by, sort_by=["Sym"]),
        job("agg_by", lambda table: table.agg_by(TOTALS, "Sym"), loops.agg_by, sort_by=["Sym"]),
        job("bars", lambda table: table.bars("1m", TOTALS, "Sym"), loops.bars, sort_by=["Timestamp", "Sym"]),
        running("fill", "Filled=fill(Bid)"),
        running("cum_sum", "Total=cum_sum(BidSize)"),
        running("ema", "Ema=ema(Bid, '10s')"),
        running("rolling_sum", "Total=rolling_sum(BidSize, '1m')"),
        job("sort.head", lambda table: table.sort("Bid", True).head(10), loops.top, sort_by=["Timestamp"]),
        job("tail", lambda table: table.tail(10), loops.tail),
        job("sort", lambda table: table.sort("Price"), loops.sort, frames=(trades,)),
        job("merge", replay.merge, loops.merge, frames=(trades, trades), sort_by=trades.columns),
        job(
            "natural_join",
            lambda table: table.natural_join(lots, "Sym"),
            loops.each(lambda batch: batch.join(lots, on="Sym", how="left", maintain_order="left")),
        ),
        job(
            "where",
            lambda table: table.where("BidSize > 500"),
            loops.each(partial(lambda passes, batch: batch.filter(passes), pl.col("BidSize") > 500)),
            in_beavers=beavers_dags.where,
        ),
        job("update", lambda table: table.update("Mid=(Bid + Ask)/2"), loops.each(with_mid)),
        job(
            "view",
            lambda table: table.view("Sym", "Spread=Ask - Bid"),
            loops.each(lambda batch: batch.select("Sym", spread)),
        ),
        job("map_batches", lambda table: table.map_batches(with_mid), loops.each(with_mid)),
    ]


def main(*names):
    quotes, trades = market(20_000_000, 4_000_000, 5000)
    chosen = [job for job in jobs(quotes, trades) if not names or job.name in names]
    wanted = [(job.name, cycles) for job in chosen if job.name not in NOT_IN_DEEPHAVEN for cycles in CYCLES]
    engine = deephaven.timings(quotes, trades, wanted, DEEPHAVEN_SECONDS)
    header("Operator", "Cycles", "replay", "polars loop", "Deephaven", "beavers", "Against the fastest")
    for job in chosen:
        for cycles in CYCLES:
            ours, peers = job.time(cycles)
            others = peers["polars"], engine.get((job.name, cycles)), peers.get("beavers")
            cells = (f"over {DEEPHAVEN_SECONDS} s" if each == math.inf else seconds(each) for each in others)
            fastest = min(DEEPHAVEN_SECONDS if each == math.inf else each for each in others if each)
            row(f"`{job.name}`", f"{cycles:,}", seconds(ours), *cells, times_faster(ours, fastest))
