"""Each operator beside the best hand-written polars loop, and Deephaven and beavers where they have it."""

import math
from functools import partial

import polars as pl

import replay
from benchmarks.common import header, market, row, seconds, times_faster
from benchmarks.contest import Job
from benchmarks.peers import beavers_dags, deephaven, window_loops
from benchmarks.peers import polars_loops as loops

CYCLES = (50, 2000)
DEEPHAVEN_SECONDS = 10
"""Some of its runs take many minutes, long after the polars loop has finished."""
TOTALS = ["N=count()", "Volume=sum(BidSize)", "High=max(Bid)", "Vwap=wavg(Bid, BidSize)"]
MID = ((pl.col("Bid") + pl.col("Ask")) / 2).alias("Mid")
NOT_IN_DEEPHAVEN = ("aj ", "natural_join", "sort.head", "head", "map_batches")


def with_mid(batch):
    return batch.with_columns(MID)


def sent_late(frame):
    """With the exchange's time, which is up to a second before the clock's, and so out of order."""
    delay = pl.duration(microseconds=pl.int_range(pl.len()).hash(0) % 10**6)
    return frame.with_columns(Sent=(pl.col("Timestamp") - delay).cast(frame.schema["Timestamp"]))


def jobs(quotes, trades, keys=("Sym",)):
    keys = list(keys)

    def job(name, query, loop, *, frames=(quotes,), sort_by=(), in_beavers=None):
        peers = {"polars": loop} | ({"beavers": in_beavers} if in_beavers and beavers_dags.IS_INSTALLED else {})
        return Job(name, frames, query, peers, list(sort_by))

    def keyed(name, query, loop=None, **options):
        return job(name, query, partial(loop or getattr(loops, name), keys=keys), **options)

    def running(name, formula):
        return keyed(name, lambda table: table.update_by(formula, keys))

    def off_the_clock(name, lateness):
        return keyed(
            name,
            lambda left, right: left.aj(right, [*keys, "Sent"], "Price", lateness=lateness),
            loops.late_aj,
            frames=late,
            sort_by=["Timestamp", "Sent", *keys, "Bid"],
        )

    late = sent_late(quotes), sent_late(trades)
    lots = quotes.select(keys).unique().with_row_index("Lot")
    spread = (pl.col("Ask") - pl.col("Bid")).alias("Spread")
    return [
        keyed(
            "raj",
            lambda left, right: left.raj(right, [*keys, "Timestamp"], "Bid,Ask"),
            frames=(trades, quotes),
            sort_by=["Timestamp", *keys, "Price", "Size"],
        ),
        off_the_clock("aj off the clock", None),
        off_the_clock("aj with lateness", "1s"),
        job(
            "natural_join",
            lambda table: table.natural_join(lots, keys),
            loops.each(lambda batch: batch.join(lots, on=keys, how="left", maintain_order="left")),
        ),
        keyed(
            "natural_join, live",
            lambda table: table.natural_join(table.first_by(keys), keys, "Open=Bid"),
            loops.join_first,
        ),
        keyed(
            "last_by",
            lambda table: table.last_by(keys),
            sort_by=keys,
            in_beavers=partial(beavers_dags.last_by, keys=keys),
        ),
        keyed("first_by", lambda table: table.first_by(keys), sort_by=keys),
        keyed("agg_by", lambda table: table.agg_by(TOTALS, keys), sort_by=keys),
        keyed("bars", lambda table: table.bars("1m", TOTALS, keys), sort_by=["Timestamp", *keys]),
        running("fill", "Filled=fill(Bid)"),
        running("cum_sum", "Total=cum_sum(BidSize)"),
        running("ema", "Ema=ema(Bid, '10s')"),
        running("rolling_sum", "Total=rolling_sum(BidSize, '1m')"),
        job("sort.head", lambda table: table.sort("Bid", True).head(10), loops.top, sort_by=["Timestamp"]),
        job("sort", lambda table: table.sort("Price"), loops.sort, frames=(trades,)),
        job("merge", replay.merge, loops.merge, frames=(trades, trades), sort_by=["Timestamp", *keys, "Price", "Size"]),
        job("head", lambda table: table.head(10), loops.head),
        job("tail", lambda table: table.tail(10), loops.tail),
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


def window_jobs(quotes, trades, keys=("Sym",)):
    keys, bid = list(keys), pl.col("Bid")

    def job(name, query, loop, *, frames=(quotes,), sort_by=(), **options):
        return Job(name, frames, query, {"polars": partial(loop, keys=keys, **options)}, list(sort_by))

    def bars(name, loop, aggs=TOTALS, frames=(quotes,), **options):
        order = [options.get("time", "Timestamp"), *keys]
        return job(name, lambda table: table.bars("1m", aggs, keys, **options), loop, frames=frames, sort_by=order)

    def quantile_bars(name, aggregate):
        return bars(name, partial(window_loops.bars_of_raw_rows, aggs=aggregate), aggregate)

    def window_join(name, *window):
        def query(left, right):
            return left.window_join(right, keys, [f"{each}s" for each in window], TOTALS[:2])

        return job(name, query, window_loops.window_join, frames=(trades, quotes), window=window)

    def listed(name, passes):
        loop = loops.each(lambda batch: batch.filter(passes))
        return Job(name, (quotes,), lambda table: getattr(table, name)(watched, keys), {"polars": loop})

    def rolling(formula, loop=loops.rolling, **options):
        return job(formula.split("=")[1].split("(")[0], lambda table: table.update_by(formula, keys), loop, **options)

    watched = quotes.select(keys).unique().sort(keys).gather_every(10, offset=1)
    is_watched, by_time = pl.col(keys).is_in(watched.to_series().implode()), ["Timestamp", *keys]
    high = bid.rolling_quantile_by("Timestamp", "1m", quantile=0.99, interpolation="linear")
    return [
        job("bars.final", lambda table: table.bars("1m", TOTALS, keys).final(), loops.bars, sort_by=by_time),
        job("sessions", lambda table: table.sessions("10s", TOTALS, keys), window_loops.sessions, sort_by=by_time),
        bars("bars, filled", window_loops.filled_bars, offset="30s", fill=True),
        bars("bars with lateness", window_loops.late_bars, frames=(sent_late(quotes),), time="Sent", lateness="1s"),
        window_join("window_join behind", -5, 0),
        window_join("window_join ahead", 0, 5),
        window_join("window_join around", -5, 5),
        listed("where_in", is_watched),
        listed("where_not_in", ~is_watched),
        job(
            "where_in, live",
            lambda left, other: left.where_in(other.where("Size > 990"), keys),
            window_loops.where_in,
            frames=(quotes, trades),
            sort_by=[*by_time, "Bid", "BidSize"],
        ),
        quantile_bars("median in bars", bid.median()),
        quantile_bars("quantile in bars", bid.quantile(0.99, "linear")),
        job("corr", lambda table: table.agg_by("Corr=corr(BidSize, AskSize)", keys), window_loops.corr, sort_by=keys),
        rolling("Mid=rolling_median(Bid, '1m')", expression=bid.rolling_median_by("Timestamp", "1m").alias("Mid")),
        rolling("High=rolling_quantile(Bid, 0.99, '1m')", expression=high.alias("High")),
        rolling("Corr=rolling_corr(BidSize, AskSize, '1m')", window_loops.rolling_corr),
    ]


def windows(names, quotes=4_000_000):
    """On fewer rows than the other operators, since the loops are slower."""
    header(f"Operator, on {quotes:,} quotes", "Cycles", "replay", "polars loop", "Against the loop")
    for job in window_jobs(*market(quotes, quotes // 5, 5000)):
        for cycles in CYCLES if "windows" in names or job.name in names else ():
            ours, peers = job.time(cycles, repeats=2)
            row(
                f"`{job.name}`",
                f"{cycles:,}",
                *map(seconds, (ours, peers["polars"])),
                times_faster(ours, peers["polars"]),
            )


def main(*names):
    """`names` are operators, or "windows" for the whole of the second table."""
    second = {"windows", *(job.name for job in window_jobs(*market(100, 100, 5)))}
    if not names or set(names) - second:
        operators(names)
    if not names or set(names) & second:
        windows(names or ["windows"])


def operators(names):
    quotes, trades = market(20_000_000, 4_000_000, 5000)
    chosen = [job for job in jobs(quotes, trades) if not names or job.name in names]
    wanted = [(job.name, cycles) for job in chosen if not job.name.startswith(NOT_IN_DEEPHAVEN) for cycles in CYCLES]
    engine = deephaven.timings(quotes, trades, wanted, DEEPHAVEN_SECONDS)
    header("Operator", "Cycles", "replay", "polars loop", "Deephaven", "beavers", "Against the fastest")
    for job in chosen:
        for cycles in CYCLES:
            ours, peers = job.time(cycles)
            others = peers["polars"], engine.get((job.name, cycles)), peers.get("beavers")
            cells = (f"over {DEEPHAVEN_SECONDS} s" if each == math.inf else seconds(each) for each in others)
            fastest = min(DEEPHAVEN_SECONDS if each == math.inf else each for each in others if each)
            row(f"`{job.name}`", f"{cycles:,}", seconds(ours), *cells, times_faster(ours, fastest))
