"""Every operator, alone and in random chains, against its batch answer after every cycle.

Set REPLAY_SOAK to a number to run that many times the seeds.
"""

import os
import random
from datetime import timedelta
from itertools import count

import polars as pl
import pytest
from harness import check

from replay.engine.node import Node

SOAK = int(os.environ.get("REPLAY_SOAK", "1"))
PAYLOAD = {"At": "Timestamp", "RInt": "RInt", "RReal": "RReal", "RText": "RText"}
SENT = ("LSent", "RSent")
FIVE_SECONDS = timedelta(seconds=5)
AGGREGATES = {
    "N": ("count",),
    "High": ("quantile", "LReal", 0.9),
    "Lowest": ("quantile", "LInt", 0),
    "Related": ("corr", "LInt", "LReal"),
    "Weighted": ("wavg", "LReal", "LInt"),
    **{f"{name}_text": (name, "LText") for name in ["min", "max", "first", "last", "count", "count_distinct"]},
    **{
        f"{name}_{column}": (name, column)
        for name in ["sum", "min", "max", "avg", "var", "std", "first", "last", "count_distinct", "median"]
        for column in ["LInt", "LReal"]
    },
}
COUNT, TOTAL = {"N": ("count",)}, {"N": ("sum", "N")}
SUMMARY = COUNT | {"First": ("first", "RText"), "Last": ("last", "RInt"), "Middle": ("median", "RReal")}
RUNNING = {
    "LText": ("fill", "LText"),
    "Before": ("lag", "LText", 3),
    "Ema": ("ema", "LReal", 3),
    "TimedEma": ("ema", "LInt", FIVE_SECONDS),
    **{
        f"{name}_{column}": (name, column)
        for name in ["fill", "lag", "delta", "cum_sum", "cum_min", "cum_max"]
        for column in ["LInt", "LReal"]
    },
}
DIRECTORY = pl.DataFrame({"Sym": ["B", None, "D", "Z"], "Name": ["Beta", "Nobody", "x" * 30, None], "Lot": range(4)})


def rolling(column, length):
    calls = dict.fromkeys(["sum", "avg", "min", "max", "count", "std", "median"], (column,))
    calls |= {"quantile": (column, 0.3), "corr": (column, "Venue" if column == "LInt" else "LInt")}
    return {name: (f"rolling_{name}", *arguments, length) for name, arguments in calls.items()}


def without_small(frame):
    return frame.filter(pl.col("LInt") > 1).with_columns(Twice=pl.col("LInt") * 2)


def waiting(left, right):
    return left.aj(right, ["Sym"], {"Next": "RInt"}, forward=True)


QUERIES = {
    "where": lambda left, right: left.where(pl.col("LInt") > 1),
    "update": lambda left, right: left.update((pl.col("LReal") / 2.5).alias("LInt")),
    "view": lambda left, right: left.view("LText", "Sym"),
    "map_batches": lambda left, right: left.map_batches(without_small),
    "map_batches of a changing table": lambda left, right: left.last_by(["Sym"]).map_batches(without_small),
    "map_batches of a sorted table": lambda left, right: left.sort("LReal").map_batches(without_small),
    "reverse": lambda left, right: left.reverse(),
    "sort": lambda left, right: left.sort(["Sym", "LReal"], [True, False]).view("LInt"),
    "head": lambda left, right: left.head(7),
    "tail": lambda left, right: left.tail(7),
    "head of reverse": lambda left, right: left.reverse().head(7),
    "head of sort": lambda left, right: left.sort("LReal", True).head(4),
    "merge": lambda left, right: left.merge(left.where(pl.col("LInt") > 3), left.head(9)),
    "merge of changing tables": lambda left, right: left.tail(5).merge(left.reverse(), left.sort("LInt")),
    "aj": lambda left, right: left.aj(right, ["Sym"], PAYLOAD),
    "aj without keys": lambda left, right: left.aj(right, [], PAYLOAD, strict=True),
    "aj with two keys": lambda left, right: left.aj(right, ["Sym", "Venue"], PAYLOAD, tolerance=4),
    "aj with itself": lambda left, right: left.aj(left, ["Sym"], {"Before": "LInt"}, strict=True),
    "aj off the clock": lambda left, right: left.aj(right, ["Sym"], PAYLOAD, SENT),
    "aj with lateness": lambda left, right: left.aj(right, ["Venue"], PAYLOAD, SENT, lateness="6s"),
    "raj with lateness, then bars": lambda left, right: left.aj(
        waiting(right, right), [], PAYLOAD, SENT, forward=True, tolerance=3, lateness="6s"
    ).bars(10, {"Sum": ("sum", "RInt")}, []),
    "aj on numbers": lambda left, right: left.aj(right, ["Venue"], PAYLOAD, ("LReal", "RInt"), tolerance=1.5),
    "aj as a markout": lambda left, right: left.aj(right, ["Sym"], PAYLOAD, ("LSent", "Timestamp")),
    "aj of last_by": lambda left, right: left.aj(right.last_by(["Sym"]), ["Sym"], PAYLOAD),
    "aj of bars": lambda left, right: left.aj(right.bars(4, {"N": ("count",)}, ["Sym"]), ["Sym"], {"N": "N"}),
    "aj of a sorted table": lambda left, right: left.aj(right.sort("RReal"), ["Venue"], PAYLOAD),
    "raj": lambda left, right: left.aj(right, ["Sym"], PAYLOAD, forward=True),
    "raj strictly": lambda left, right: left.aj(right, ["Sym"], PAYLOAD, forward=True, strict=True, tolerance=3),
    "raj off the clock": lambda left, right: left.aj(right, [], PAYLOAD, SENT, forward=True, strict=True),
    "raj of raj": lambda left, right: waiting(left, right).aj(right, ["Venue"], PAYLOAD, forward=True, tolerance=2),
    "natural_join of a frame": lambda left, right: left.natural_join(
        DIRECTORY, ["Sym"], {"Name": "Name", "Lot": "Lot"}
    ),
    "natural_join": lambda left, right: left.natural_join(right.last_by(["Sym"]), ["Sym"], PAYLOAD),
    "natural_join of first_by": lambda left, right: waiting(left, right).natural_join(
        right.first_by(["Sym"]), ["Sym"], PAYLOAD
    ),
    "window_join": lambda left, right: right.window_join(left, ["Sym"], (-9, 0), AGGREGATES),
    "window_join further back": lambda left, right: left.sort("LInt").window_join(right, [], (-4, -1), SUMMARY),
    "window_join ahead": lambda left, right: right.window_join(left, ["Venue"], (2, 12), AGGREGATES),
    "window_join around keys that come and go": lambda left, right: left.window_join(
        right, ["Sym", "Venue"], (-3, 3), SUMMARY
    ),
    "window_join off the clock": lambda left, right: left.window_join(right, ["Venue"], (-5, 2), SUMMARY, SENT),
    "window_join from another time": lambda left, right: left.window_join(
        right, [], (-5, 0), SUMMARY, ("LSent", "Timestamp")
    ),
    "window_join of raj": lambda left, right: left.window_join(waiting(right, right), ["Sym"], (-8, 0), SUMMARY),
    "window_join of bars": lambda left, right: left.bars(4, {"L": ("count",)}, ["Sym"], fill=True).window_join(
        right.bars(2, COUNT, ["Sym"]), ["Sym"], (-6, 0), TOTAL
    ),
    "window_join of changing tables": lambda left, right: left.last_by(["Sym"]).window_join(
        right.tail(9).sort("RReal"), [], (-8, 8), SUMMARY
    ),
    "bars of window_join": lambda left, right: left.window_join(right, ["Sym"], (0, 5), COUNT).bars(4, TOTAL, []),
    "where_in a frame": lambda left, right: left.where_in(DIRECTORY, ["Sym"]),
    "where_not_in a frame": lambda left, right: waiting(left, right).where_in(DIRECTORY, ["Sym"], wanted=False),
    "where_in": lambda left, right: left.where_in(right.where(pl.col("RInt") > 4), ["Sym", "Venue"]),
    "where_not_in": lambda left, right: left.where_in(right.where(pl.col("RInt") > 4), ["Sym"], wanted=False),
    "where_in a changing table": lambda left, right: waiting(left, right).where_in(right.tail(3), ["Sym"]),
    "where_not_in a table that settles": lambda left, right: left.tail(9).where_in(
        waiting(right, right).where(pl.col("Next").ne_missing(1)), ["Sym", "Venue"], wanted=False
    ),
    "last_by": lambda left, right: left.last_by(["Venue", "Sym"]),
    "last_by of a sorted table": lambda left, right: left.sort("LReal").last_by(["Sym"]),
    "first_by": lambda left, right: left.first_by(["Sym"]),
    "agg_by": lambda left, right: left.agg_by(AGGREGATES, ["Sym"]),
    "agg_by without keys": lambda left, right: left.agg_by(AGGREGATES, []),
    "agg_by of raj": lambda left, right: waiting(left, right).agg_by(AGGREGATES, ["Next"]),
    "agg_by of tail": lambda left, right: left.tail(12).agg_by(AGGREGATES, ["Venue"]),
    "agg_by of a revised join": lambda left, right: left.aj(right, ["Sym"], PAYLOAD, SENT).agg_by(
        AGGREGATES, ["RText"]
    ),
    "ranking": lambda left, right: (
        left.agg_by({"Sum": ("sum", "LInt")}, ["Sym"]).where(pl.col("Sum") > 2).sort("Sum", True).head(2)
    ),
    "bars": lambda left, right: left.bars(10, AGGREGATES, ["Venue"]),
    "bars off the clock": lambda left, right: left.bars(5, AGGREGATES, [], "LSent"),
    "bars that empty and fill again": lambda left, right: left.tail(2).bars(600, {"N": ("count",)}, ["Sym"]),
    "bars of bars": lambda left, right: left.bars(2, {"N": ("count",)}, ["Sym"]).bars(10, {"N": ("sum", "N")}, []),
    "bars with an offset": lambda left, right: left.bars(2, COUNT, ["Sym"], offset=1).bars(10, TOTAL, [], offset=-3),
    "bars with lateness": lambda left, right: left.bars(4, AGGREGATES, ["Venue"], "LSent", lateness=6),
    "bars of bars with lateness": lambda left, right: (
        waiting(left, right).bars(2, COUNT, ["Next"], "LSent", lateness=6, fill=True).bars(6, TOTAL, [], "LSent")
    ),
    "filled bars": lambda left, right: left.bars(3, AGGREGATES, ["Sym"], fill=True),
    "filled bars of filled bars": lambda left, right: left.bars(2, COUNT, ["Sym", "Venue"], fill=True).bars(
        10, TOTAL, ["Venue"], fill=True, offset=4
    ),
    "filled bars off the clock": lambda left, right: left.bars(2, AGGREGATES, ["Venue"], "LSent", fill=True),
    "filled bars of raj": lambda left, right: waiting(left, right).bars(4, COUNT, ["Next"], fill=True),
    "filled bars of a sorted tail": lambda left, right: left.tail(6).sort("LInt").bars(2, COUNT, ["Sym"], fill=True),
    "filled bars of sessions": lambda left, right: left.sessions(4, COUNT, ["Sym"]).bars(2, TOTAL, ["Sym"], fill=True),
    "map_batches of bars": lambda left, right: left.bars(4, {"LInt": ("sum", "LInt")}, []).map_batches(without_small),
    "map_batches of raj": lambda left, right: waiting(left, right).map_batches(without_small),
    "bars of raj": lambda left, right: waiting(left, right).bars(10, AGGREGATES, ["Next"]),
    "final of bars": lambda left, right: left.bars(4, {"N": ("count",)}, ["Sym"]).final(),
    "final of raj": lambda left, right: waiting(left, right).where(pl.col("Next").ne_missing(1)).final(),
    "final of a changing table": lambda left, right: left.natural_join(
        right.first_by(["Sym"]), ["Sym"], PAYLOAD
    ).final(),
    "sessions": lambda left, right: left.sessions(2, AGGREGATES, ["Sym"]),
    "sessions by keys that come and go": lambda left, right: left.sessions(3, AGGREGATES, ["LText", "LInt"]),
    "sessions off the clock": lambda left, right: left.sessions(2, AGGREGATES, ["Venue"], "LSent"),
    "sessions of raj": lambda left, right: waiting(left, right).sessions(7, AGGREGATES, ["Next"]),
    "sessions of a sorted table": lambda left, right: left.sort("LReal").sessions(1, AGGREGATES, []),
    "sessions of tail": lambda left, right: left.tail(9).sessions(2, AGGREGATES, ["Venue"]),
    "aj of sessions": lambda left, right: left.aj(right.sessions(1, {"N": ("count",)}, ["Sym"]), [], {"N": "N"}),
    "update_by": lambda left, right: left.update_by(RUNNING, ["Sym"]),
    "update_by of raj": lambda left, right: waiting(left, right).update_by(RUNNING, ["Venue"]),
    "update_by of a revised join": lambda left, right: (
        left.aj(right, ["Sym"], PAYLOAD, SENT)
        .where(pl.col("RInt").ne_missing(0))
        .update_by(RUNNING | {"Sum": ("rolling_sum", "RInt", FIVE_SECONDS)}, [])
    ),
    "bars of a revised join": lambda left, right: (
        left.aj(right, [], PAYLOAD, SENT).where(pl.col("RInt") > 0).bars(60, AGGREGATES, [])
    ),
    "update_by of reverse": lambda left, right: left.reverse().update_by(RUNNING, ["Venue"]),
    "rolling by time": lambda left, right: left.update_by(rolling("LReal", FIVE_SECONDS), ["Venue"]),
    "rolling by keys that come and go": lambda left, right: left.update_by(
        rolling("LInt", FIVE_SECONDS), ["LReal", "Sym"]
    ),
    "rolling of raj by keys that come and go": lambda left, right: left.aj(
        right, ["Sym"], {"Next": "RInt"}, forward=True, tolerance=2
    ).update_by({"Sum": ("rolling_sum", "Next", FIVE_SECONDS)}, ["Sym"]),
    "bars by keys that come and go": lambda left, right: left.bars(4, AGGREGATES, ["Sym", "LText", "LInt"]),
    "aj with lateness and no key": lambda left, right: left.aj(right, [], PAYLOAD, SENT, lateness="6s"),
    "aj of raj": lambda left, right: waiting(left, right).aj(right.sort("RInt"), ["Venue"], PAYLOAD, tolerance=5),
    "rolling by rows": lambda left, right: left.update_by(rolling("LInt", 6), []),
    "rolling of raj": lambda left, right: waiting(left, right).update_by(rolling("LReal", 20), []),
    "rolling of tail": lambda left, right: left.tail(30).update_by(rolling("LReal", FIVE_SECONDS), [], "LSent"),
    "rolling off the clock": lambda left, right: left.update_by(
        {"S": ("rolling_sum", "LInt", FIVE_SECONDS)}, [], "LSent"
    ),
    "rolling over bars": lambda left, right: left.bars(2, {"N": ("count",)}, ["Sym"]).update_by(
        {"S": ("rolling_sum", "N", FIVE_SECONDS), "Most": ("rolling_max", "N", 5)}, []
    ),
}


@pytest.mark.parametrize("name", QUERIES)
def test_operator(name):
    for seed in range(4 * SOAK):
        check(QUERIES[name], f"{name} {seed}")


@pytest.mark.parametrize(
    "name",
    [
        "aj as a markout",
        "aj with lateness",
        "bars",
        "bars of bars",
        "bars of bars with lateness",
        "bars of raj",
        "bars with lateness",
        "filled bars",
        "map_batches of bars",
        "raj of raj",
        "raj with lateness, then bars",
        "rolling over bars",
        "sessions",
        "sessions of raj",
        "update_by of raj",
        "window_join ahead",
    ],
)
def test_the_harness_notices_rows_that_become_final_late(name, monkeypatch):
    monkeypatch.setattr(Node, "frontier", lambda node, tick: 0)
    with pytest.raises(AssertionError, match="a row that is due is not final"):
        test_operator(name)


def random_step(rng, table, sources, names, depth):
    schema = table.table.schema
    # Only exact values feed later steps, so that rounding cannot tip a comparison.
    exact = [name for name in schema if not name.startswith("Rounded")]
    numbers = [name for name in exact if schema[name] in (pl.Int64, pl.Float64)]
    number = rng.choice(numbers) if numbers else None
    keys = [name for name in ("Sym", "Venue") if name in schema and rng.random() < 0.5]
    has_time, new = "Timestamp" in schema, next(names)

    def other():
        return random_chain(rng, sources, names, depth + 1) if depth < 2 else rng.choice(sources)

    def as_of():
        right = other()
        times = [[name for name, dtype in each.table.schema.items() if dtype == pl.Datetime] for each in (table, right)]
        if not all(times):
            return table
        match = tuple(each[0] if rng.random() < 0.7 else rng.choice(each) for each in times)
        payload = rng.choice([name for name in right.table.columns if not name.startswith("Rounded")])
        options = {
            "forward": rng.random() < 0.5,
            "strict": rng.random() < 0.3,
            "tolerance": rng.choice([None, None, 3]),
        }
        return table.aj(right, [key for key in keys if key in right.table.schema], {new: payload}, match, **options)

    def natural_join():
        right = other()
        shared = [key for key in keys if key in right.table.schema]
        payload = rng.choice([name for name in right.table.columns if not name.startswith("Rounded")])
        return table.natural_join(rng.choice([right.last_by, right.first_by])(shared), shared, {new: payload})

    def aggregates(number=number):
        function = rng.choice(["sum", "min", "max", "first", "last", "count", "count_distinct", "median"])
        return {new: (function, number), f"Rounded{new}": (rng.choice(["avg", "var"]), number)}

    def window_join():
        right = other()
        values = [name for name, dtype in right.table.schema.items() if dtype == pl.Int64]
        if not values or "Timestamp" not in right.table.schema:
            return table
        window, shared = rng.choice([(-5, 0), (0, 4), (-3, 2)]), [key for key in keys if key in right.table.schema]
        return table.window_join(right, shared, window, aggregates(rng.choice(values)))

    def where_in():
        right = other()
        return table.where_in(right, [key for key in keys if key in right.table.schema], wanted=rng.random() < 0.7)

    def windows():
        length = rng.choice([3, FIVE_SECONDS]) if has_time else 3
        calls = [(name, number) for name in ("fill", "lag", "cum_sum", "cum_max")]
        calls += [(name, number, length) for name in ("rolling_sum", "rolling_min", "rolling_median")]
        return {new: rng.choice(calls), f"Rounded{new}": (rng.choice(["ema", "rolling_std"]), number, length)}

    steps = [
        table.reverse,
        table.final,
        lambda: table.sort(rng.choice(exact), rng.random() < 0.5),
        lambda: rng.choice([table.head, table.tail])(rng.choice([0, 3, 15, 15])),
        lambda: rng.choice([table.last_by, table.first_by])(keys),
        lambda: table.view(*(name for name in schema if name == exact[0] or rng.random() < 0.85)),
        as_of,
        as_of,
        natural_join,
        where_in,
    ]
    if number:
        steps += [
            lambda: table.where(pl.col(number).is_null() if rng.random() < 0.2 else pl.col(number) > 1),
            lambda: table.update((pl.col(number) * 2).alias(rng.choice([new, number]))),
            lambda: table.map_batches(lambda frame: frame.filter(pl.col(number).ne_missing(2))),
            lambda: table.agg_by(aggregates(), keys),
            lambda: table.update_by(windows(), keys, "Timestamp" if has_time else None),
        ]
    if has_time:
        steps.append(window_join)
    if number and has_time:
        steps += [lambda: table.bars(rng.choice([2, 10]), aggregates(), keys)] * 2
        steps.append(lambda: table.bars(4, aggregates(), keys, offset=rng.randrange(3), fill=True))
        steps.append(lambda: table.sessions(rng.choice([1, 4]), aggregates(), keys))
    if table.table._node.time_column == "Timestamp":
        steps.append(lambda: table.merge(rng.choice([table, table.reverse(), table.tail(4)])))
    return rng.choice(steps)()


def random_chain(rng, sources, names, depth=0):
    table = rng.choice(sources)
    for _ in range(rng.randrange(2, 6) if depth == 0 else rng.randrange(3)):
        table = random_step(rng, table, sources, names, depth)
    return table


@pytest.mark.parametrize("seed", range(100 * SOAK))
@pytest.mark.slow
def test_random_chain(seed):
    names = (f"C{number}" for number in count())
    check(lambda *sources: random_chain(random.Random(seed), sources, names), f"chain {seed}")
