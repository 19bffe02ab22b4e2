"""Twelve queries on the real quotes and trades, each slow in its own way.

Each takes the simulation and a `works()` that says whether to do the costly part. A check that must reach the last
day with a whole history turns that off on the way, so that its state is built without being paid for.
"""

import sqlite3
import time

import numpy as np
import pandas as pd

from benchmarks.common import REAL_DATA

HALF_HOUR_NS = 1800 * 10**9


def _quotes(sim):
    return sim.add_table(REAL_DATA / "quotes")


def _trades(sim):
    return sim.add_table(REAL_DATA / "trades")


def _quoted_trades(sim):
    quotes = _quotes(sim).update_by(["Bid=fill(Bid)", "Ask=fill(Ask)"], "Sym")
    return _trades(sim).aj(quotes, "Sym,Timestamp", "Bid,Ask")


def built_in_operators(sim, works):
    return _quoted_trades(sim).bars("1m", ["Vwap=wavg(Price, Size)", "Bid=last(Bid)"], "Sym")


def sink(sim, works):
    _quotes(sim).write_csv("quotes.csv.gz")


def pandas_per_batch(sim, works):
    def describe(batch):
        batch = batch.assign(Edge=(batch["Price"] - batch["Bid"]).abs(), Second=batch["Timestamp"].dt.strftime("%X"))
        batch.groupby(["Sym", "Second"]).agg(Edge=("Edge", "mean"), Trades=("Edge", "size"))

    _quoted_trades(sim).subscribe(describe, format="pandas")


def python_per_row(sim, works):
    book = {}

    def update(batch):
        for quote in batch.iter_rows(named=True):
            side = "Ask" if quote["Bid"] is None else "Bid"
            book[quote["Sym"], side] = quote[side], quote["Timestamp"]

    _quotes(sim).subscribe(update)


def sqlite_inserts(sim, works):
    database = sqlite3.connect("")  # a temporary file
    database.execute("CREATE TABLE trades (Sym, Price, Size)")

    def insert(batch):
        with database:
            database.executemany("INSERT INTO trades VALUES (?, ?, ?)", batch["Sym", "Price", "Size"].iter_rows())

    _trades(sim).subscribe(insert)


def grows_with_rows(sim, works):
    prices = []

    def deviation(batch):
        prices.extend(batch["Price"].to_list())
        if works():
            np.std(prices)

    _trades(sim).subscribe(deviation)


def grows_with_calls(sim, works):
    batches = []

    def concatenate(batch):
        batches.append(batch)
        if works():
            pd.concat(batches)

    _trades(sim).subscribe(concatenate, format="pandas")


def square_of_the_batch(sim, works):
    def spread_of_pairs(batch):
        prices = batch["Price"].to_numpy()
        sum(np.abs(prices - price).sum() for price in prices)

    _trades(sim).subscribe(spread_of_pairs)


def periodic_refit(sim, works):
    history, fitted_in = [], [None]

    def refit_each_half_hour(batch):
        history.append(batch["Price"].to_numpy())
        half_hour = batch["Timestamp"].dt.epoch("ns")[-1] // HALF_HOUR_NS
        if fitted_in[0] != half_hour:
            fitted_in[0], history[:] = half_hour, [np.concatenate(history)]
            if works() and len(history[0]) > 10:
                np.polyfit(np.linspace(0, 1, len(history[0])), history[0], 2)

    _trades(sim).subscribe(refit_each_half_hour)


def one_stall(sim, works):
    stall_at, has_stalled = pd.Timestamp("2013-10-08 12:00", tz="America/New_York").value, [False]

    def reload_at_noon(batch):
        sum(size * price for size, price in batch["Size", "Price"].iter_rows())
        if not has_stalled[0] and batch["Timestamp"].dt.epoch("ns")[-1] >= stall_at:
            has_stalled[0] = True
            time.sleep(0.6 * works())

    _trades(sim).subscribe(reload_at_noon)


def garbage_collection(sim, works):
    kept = []

    def keep(batch):
        kept.extend([[sym, [price]] for sym, price in batch["Sym", "Price"].iter_rows()])

    _trades(sim).subscribe(keep)


def cannot_keep_up(sim, works):
    def call_a_service(batch):
        time.sleep(0.005 * len(batch) * works())

    _quotes(sim).subscribe(call_a_service)


ZOO = {
    query.__name__.replace("_", " "): query
    for query in (
        built_in_operators,
        sink,
        pandas_per_batch,
        python_per_row,
        sqlite_inserts,
        grows_with_rows,
        grows_with_calls,
        square_of_the_batch,
        periodic_refit,
        one_stall,
        garbage_collection,
        cannot_keep_up,
    )
}
NEEDS_ROWS, NEEDS_CALLS = {grows_with_rows, periodic_refit, garbage_collection}, {grows_with_calls}
"""Those whose cost depends on the rows, or the calls, that came before."""
