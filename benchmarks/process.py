"""`replay.process` beside hand-written event loops, and beside the engines in the Python that EVENT_PEERS_PYTHON names.

That Python needs polars, pandas and pyarrow, with backtrader, csp and nautilus_trader.
"""

import heapq
import json
import math
import os
import subprocess
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import polars as pl

import replay
from benchmarks.common import best_of, fixed_step, header, market, row, simulation, slices, times_faster
from replay.testing import assert_same_rows

ENGINES = {"csp": 1, "nautilus_trader": 5, "backtrader": 25}
"""Each is given the rows divided by this number, so that the slow ones end in time."""
NANOS, TIMEOUT_NS = pl.col("Timestamp").dt.epoch("ns"), 10**8
ORDERS = {"Sym": pl.String, "Price": pl.Float64, "Size": pl.Int64}


def day(events):
    """Five quotes to a trade. No two rows share a millisecond, since the engines break ties in their own ways."""
    quotes, trades = (
        frame.with_columns(pl.col("Timestamp").dt.truncate("1ms")).unique("Timestamp", maintain_order=True)
        for frame in market(events * 5 // 6, events // 6, 100)
    )
    return quotes.rechunk(), trades.join(quotes, "Timestamp", "anti", maintain_order="left").rechunk()


def edge_in_batch(quotes, trades):
    twice_mid = (pl.col("Bid") + pl.col("Ask")).fill_null(0)
    return (
        trades.join_asof(quotes, on="Timestamp")
        .select(((2 * pl.col("Price") - twice_mid) * pl.col("Size")).sum())
        .item()
    )


def processed(frames, step, handlers, outputs=None):
    sim = simulation(step)
    tables = replay.process(dict(zip(map(sim.add_table, frames), handlers, strict=True)), outputs=outputs)
    sim.run()
    return tables


def merged(batches, on_quote, on_trade):
    """The quickest loop that we could write: two cursors, and no heap."""
    for quotes, trades in zip(*batches, strict=True):
        trades = trades.iter_rows(named=True)
        trade = next(trades, None)
        for quote in quotes.iter_rows(named=True):
            while trade is not None and trade["Timestamp"] < quote["Timestamp"]:
                on_trade(trade)
                trade = next(trades, None)
            on_quote(quote)
        while trade is not None:
            on_trade(trade)
            trade = next(trades, None)


def edge_by_process(frames, step):
    state = SimpleNamespace(twice_mid=0.0, edge=0.0)

    def on_quote(row, ctx):
        state.twice_mid = row.Bid + row.Ask

    def on_trade(row, ctx):
        state.edge += (2 * row.Price - state.twice_mid) * row.Size

    processed(frames, step, [on_quote, on_trade])
    return state.edge


def edge_by_hand(batches):
    state = SimpleNamespace(twice_mid=0.0, edge=0.0)

    def on_quote(row):
        state.twice_mid = row["Bid"] + row["Ask"]

    def on_trade(row):
        state.edge += (2 * row["Price"] - state.twice_mid) * row["Size"]

    merged(batches, on_quote, on_trade)
    return state.edge


def orders_by_process(frames, step):
    def on_quote(row, ctx):
        ctx.emit("orders", Sym=row.Sym, Price=row.Bid, Size=row.BidSize)

    return processed(frames, step, [on_quote, lambda row, ctx: None], {"orders": ORDERS})["orders"].to_polars()


def orders_by_hand(batches):
    """Like `process`, it has a frame of the new orders after each batch."""
    parts = []
    for quotes, trades in zip(*batches, strict=True):
        orders = []

        def on_quote(row, orders=orders):
            orders.append((row["Timestamp"], row["Sym"], row["Bid"], row["BidSize"]))

        merged([[quotes], [trades]], on_quote, lambda row: None)
        parts.append(pl.DataFrame(orders, {"Timestamp": pl.Int64, **ORDERS}, orient="row"))
    return pl.concat(parts).cast({"Timestamp": pl.Datetime("ns", "UTC")})


def timeouts_by_process(frames, step):
    timers, fired = {}, []

    def on_quote(row, ctx):
        timers[row.Sym] = ctx.call_after(TIMEOUT_NS, lambda ctx: fired.append(ctx.now))

    def on_trade(row, ctx):
        if row.Sym in timers:
            timers[row.Sym].cancel()

    processed(frames, step, [on_quote, on_trade])
    return len(fired)


def timeouts_by_hand(batches):
    timers, fired, heap, serials = {}, [], [], count()

    def fire_before(now):
        while heap and heap[0][0] < now:
            time, _, function = heapq.heappop(heap)
            if function is not None:
                function(time)

    def on_quote(row):
        fire_before(row["Timestamp"])
        timers[row["Sym"]] = timer = [row["Timestamp"] + TIMEOUT_NS, next(serials), lambda now: fired.append(now)]
        heapq.heappush(heap, timer)

    def on_trade(row):
        fire_before(row["Timestamp"])
        if row["Sym"] in timers:
            timers[row["Sym"]][2] = None

    batches = [list(each) for each in batches]
    merged(batches, on_quote, on_trade)
    fire_before(max(each[-1]["Timestamp"].max() or 0 for each in batches) + 1)
    return len(fired)


def require_same(ours, theirs):
    if isinstance(ours, pl.DataFrame):
        assert_same_rows(ours, theirs)
    else:
        assert math.isclose(ours, theirs, rel_tol=1e-9), (ours, theirs)


def contest(frames, cycles, by_process, by_hand, *, times_as_integers=True):
    """The seconds of each side. The loop's times are cast, and its batches cut, before the timing starts."""
    origin, step = fixed_step(frames, cycles)
    given = [frame.with_columns(NANOS) if times_as_integers else frame for frame in frames]
    lengths = [[len(batch) for batch in slices(frame, origin, step, cycles)] for frame in frames]
    batches = [
        [frame.slice(stop - length, length) for length, stop in zip(each, pl.Series(each).cum_sum(), strict=True)]
        for frame, each in zip(given, lengths, strict=True)
    ]
    ours, theirs = partial(by_process, frames, step), partial(by_hand, batches)
    require_same(ours(), theirs())
    return best_of(ours), best_of(theirs)


def rate_in(engine, python, events):
    frames = day(events)
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in zip(["quotes", "trades"], frames, strict=True):
            frame.write_parquet(Path(folder, f"{name}.parquet"))
        worker = [python, "-P", Path(__file__).parent / "peers" / "event_worker.py", folder, engine]
        ended = subprocess.run(worker, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"{engine} failed:\n{ended.stderr[-4000:]}")
    seconds, edge = json.loads(ended.stdout.splitlines()[-1])
    require_same(edge_in_batch(*frames), edge)
    return sum(map(len, frames)) / seconds


def main(events="1200000"):
    frames = day(int(events))
    rows = sum(map(len, frames))
    require_same(edge_in_batch(*frames), edge_by_process(frames, 10**13))
    ours, by_hand = contest(frames, 50, edge_by_process, edge_by_hand)
    with_datetimes = contest(frames, 50, edge_by_process, edge_by_hand, times_as_integers=False)[1]
    rates = {
        "`replay.process`": rows / ours,
        "A merge over `iter_rows(named=True)`": rows / with_datetimes,
        "The same, with times cast to integers first": rows / by_hand,
    }
    if python := os.environ.get("EVENT_PEERS_PYTHON"):
        rates |= {engine: rate_in(engine, python, int(events) // share) for engine, share in ENGINES.items()}
    header("Handlers that read two fields", "Events a second", "`process` is faster by")
    for name, rate in rates.items():
        row(name, f"{rate:,.0f}", times_faster(ours / rows, None if "process" in name else 1 / rate))

    header("Each quote", "Rows in a cycle", "`process`", "By hand, with integer times", "Faster by")
    jobs = {
        "is read": (edge_by_process, edge_by_hand),
        "emits a row": (orders_by_process, orders_by_hand),
        "sets a timer": (timeouts_by_process, timeouts_by_hand),
    }
    for name, job in jobs.items():
        for given, cycles in [(frames, 50), (day(30_000), 5000)]:
            size, (ours, theirs) = sum(map(len, given)), contest(given, cycles, *job)
            each = (f"{seconds / size * 1e9:,.0f} ns a row" for seconds in (ours, theirs))
            row(name, f"{size / cycles:,.0f}", *each, times_faster(ours, theirs))
