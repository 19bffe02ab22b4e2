"""The as-of join beside Deephaven, a polars loop and the one-shot joins of polars and pandas."""

from functools import partial

import pandas as pd
import polars as pl

from benchmarks.common import REAL_DATA, best_of, header, market, row, seconds, times_faster
from benchmarks.contest import Job
from benchmarks.peers import deephaven, polars_loops

CYCLES = (50, 2000)


def join(name, left, right, columns, time_name, keys=("Sym",)):
    def query(live_left, live_right):
        return live_left.aj(live_right, [*keys, "Timestamp"], [*columns, f"{time_name}=Timestamp"]).reverse()

    selected = [*columns, pl.col("Timestamp").alias(time_name)]
    return Job(name, (left, right), query, {"polars": partial(polars_loops.aj, columns=selected, keys=keys)})


def one_shot(left, right, columns, time_name):
    right = right.select("Sym", "Timestamp", *columns, pl.col("Timestamp").alias(time_name))
    in_pandas = left.to_pandas(), right.to_pandas()
    return (
        best_of(lambda: left.join_asof(right, by="Sym", **polars_loops.UNCHECKED)),
        best_of(lambda: pd.merge_asof(*in_pandas, on="Timestamp", by="Sym")),
    )


def compare(title, quotes, trades):
    joins = {
        "quotes.aj(trades)": (quotes, trades, ["Price", "Size"], "TradeTime"),
        "trades.aj(quotes)": (trades, quotes, ["Bid", "Ask"], "QuoteTime"),
    }
    engine = deephaven.timings(quotes, trades, [(name, cycles) for name in joins for cycles in CYCLES])
    header(title, "Cycles", "replay", "Deephaven", "polars loop", "`join_asof` once", "`merge_asof` once")
    for name, arguments in joins.items():
        at_once = one_shot(*arguments)
        for cycles in CYCLES:
            ours, peers = join(name, *arguments).time(cycles)
            others = engine.get((name, cycles)), peers["polars"], *at_once
            cells = (f"{seconds(each)} ({times_faster(ours, each)})" if each else "" for each in others)
            row(f"`{name}`", f"{cycles:,}", seconds(ours), *cells)


def main():
    compare("Synthetic", *market(20_000_000, 4_000_000, 5000))
    if REAL_DATA.is_dir():
        compare("Real", *(pl.read_parquet(REAL_DATA / name).rechunk() for name in ("quotes", "trades")))
