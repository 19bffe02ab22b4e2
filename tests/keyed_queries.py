"""Random queries that keep their keys apart, over rows with tied times, null keys and keys that come late."""

import random

import polars as pl
from harness import random_table

import replay
from replay.testing import ManualTimer

_NUMBER = pl.Int64


def _on_row(row, ctx):
    for _ in range((row.N or 0) % 3):
        ctx.emit("out", Sym=row.Sym, N=row.N)
    if row.N is not None and row.N > 4:
        ctx.call_after(f"{row.N % 3}s", _on_timer, row.Sym, row.N % 4)


def _on_timer(ctx, symbol, left):
    ctx.emit("out", Sym=symbol, N=100 + left)
    if left:
        ctx.call_after("1s", _on_timer, symbol, left - 1)


def _processed(*tables):
    outputs = {"out": {"Sym": pl.String, "N": _NUMBER}}
    return replay.process(dict.fromkeys(tables, _on_row), outputs=outputs)["out"]


def _plain(table, number="N"):
    return table.view("Timestamp", "Sym", pl.col(number).cast(_NUMBER).alias("N"))


def _doubled(batch):
    return batch.filter(pl.col("N") != 2).with_columns(Copy=[1, 2]).explode("Copy").drop("Copy")


# Each takes the table so far, another split one and a whole one, and keeps the columns Timestamp, Sym and N.
STEPS = {
    "where": lambda table, other, whole: table.where(pl.col("N").ne_missing(1)),
    "rename": lambda table, other, whole: _plain(
        table.view("Timestamp", "Key=Sym", "N").update_by("M=cum_sum(N)", "Key").update("Sym=Key"), "M"
    ),
    "reverse": lambda table, other, whole: table.reverse(),
    "sort": lambda table, other, whole: table.sort("N", True),
    "merge": lambda table, other, whole: replay.merge(other, table, other.where("N > 3")),
    "aj": lambda table, other, whole: _plain(table.aj(other, "Sym,Timestamp", "M=N"), "M"),
    "raj": lambda table, other, whole: _plain(table.raj(other, "Sym,Timestamp", "M=N", tolerance="3s"), "M"),
    "aj of a whole table": lambda table, other, whole: _plain(table.aj(whole, "Timestamp", "M=N"), "M"),
    "natural_join": lambda table, other, whole: _plain(table.natural_join(other.last_by("Sym"), "Sym", "M=N"), "M"),
    "window_join": lambda table, other, whole: _plain(
        table.window_join(other, "Sym,Timestamp", ("-3s", "1s"), "M=sum(N)"), "M"
    ),
    "where_in": lambda table, other, whole: table.where_in(other.last_by("Sym").where("N > 0"), "Sym"),
    "where_not_in a whole table": lambda table, other, whole: table.where_not_in(whole.tail(2), "N"),
    "where_in a frame": lambda table, other, whole: table.where_in(pl.DataFrame({"N": [0, 2, 3, 5, None]}), "N"),
    "markout": lambda table, other, whole: _plain(
        table.update("Later=Timestamp + '2s'").aj(other, "Sym,Later>=Timestamp", "M=N"), "M"
    ),
    "first_by": lambda table, other, whole: _plain(table.first_by("N,Sym")),
    "last_by": lambda table, other, whole: _plain(table.last_by("Sym,N")),
    "bars": lambda table, other, whole: _plain(table.bars("4s", "N=sum(N)", "Sym")),
    "filled bars": lambda table, other, whole: _plain(
        table.bars("9s", "N=count()", "Sym", fill=bool(table._node.clocks))
    ),
    "sessions": lambda table, other, whole: _plain(table.sessions("2s", "N=count()", "Sym")),
    "final": lambda table, other, whole: table.final(),
    "filter in Python": lambda table, other, whole: table.map_batches(lambda batch: batch.filter(pl.col("N") != 3)),
    "rows made in Python": lambda table, other, whole: replay.merge(table, other.map_batches(_doubled)),
    "process": lambda table, other, whole: _processed(table, other),
}


def random_case(seed, names=None):
    """A query, its options, and what to call it."""
    rng = random.Random(seed)
    left, right, third = (random_table(rng, "", rng.choice([0, 30, 60, 60]) if n else 60) for n in range(3))
    right = right.with_columns(pl.col("Timestamp").dt.cast_time_unit("ns"))
    names = names or rng.choices(list(STEPS), k=rng.randint(2, 4))

    def query(sim):
        table, other = (_plain(sim.add_table(frame), "Int") for frame in (left, right))
        whole = sim.add_table(third.select("Timestamp", N="Int"))
        tables = [whole.bars("5s", "N=sum(N)")]
        for name in names:
            try:
                tables.append(table := STEPS[name](table, other, whole))
            except replay.QueryError:  # as one process does, such as `process` of a table that changes
                continue
        return tables

    step, times = rng.choice(["7s", "23s", "1h"]), left["Timestamp"]
    options = {"min_step": step, "max_step": step, "timer": ManualTimer()}
    options |= rng.choice([{}, {}, {"start": times[15]}, {"end": times[45]}])
    options |= rng.choice([{}, {}, {}, {"volume": 0.6}, {"volume": 2.5, "new_keys": "Sym"}, {"volume": 2}])
    return query, options, f"seed {seed}, {names}, {options}"
