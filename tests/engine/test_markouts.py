"""As-of joins on a time that is a fixed distance from the clock."""

import random
from datetime import timedelta

import polars as pl
import pytest
from harness import check
from test_operator_properties import AGGREGATES, PAYLOAD, SOAK, random_step

import replay
from replay.engine.operators.joins import ahead_aj

TIME = pl.col("Timestamp")


def markout(left, right, seconds, name, keys=("Sym",), payload=None, **options):
    shifted = left.update((TIME + timedelta(seconds=seconds)).alias(f"{name}Time"))
    return shifted.aj(right, list(keys), payload or {name: "RInt"}, (f"{name}Time", "Timestamp"), **options)


def moved_key(left, right):
    return (
        markout(left, right, 3, "A", payload={"Key": "Sym"}).view("Timestamp", "Key").update(pl.col("Key").alias("Sym"))
    )


QUERIES = {
    "ahead": lambda left, right: markout(left, right, 5, "A", payload=PAYLOAD),
    "strictly": lambda left, right: markout(left, right, 2, "A", [], strict=True),
    "with a tolerance": lambda left, right: markout(left, right, 4, "A", ["Sym", "Venue"], tolerance=3),
    "behind": lambda left, right: markout(left, right, -4, "A"),
    "long, then short": lambda left, right: markout(markout(left, right, 9, "A"), right, 2, "B", payload=PAYLOAD),
    "short, then long": lambda left, right: markout(markout(left, right, 1, "A"), right, 7, "B", ["Venue"]),
    "then on the clock": lambda left, right: markout(left, right, 6, "A").aj(right, ["Sym"], PAYLOAD),
    "then on a key that changes": lambda left, right: markout(moved_key(left, right), right, 2, "B"),
    "then filtered": lambda left, right: markout(markout(left, right, 6, "A").where(pl.col("A") > 1), right, 1, "B"),
    "then summed": lambda left, right: markout(left.reverse(), right, 6, "A").agg_by(AGGREGATES, ["A"]),
    "then in bars": lambda left, right: markout(left, right, 6, "A").bars(4, {"Sum": ("sum", "A")}, ["Sym"]),
    "of bars": lambda left, right: markout(left, right.bars(4, {"RInt": ("count",)}, ["Sym"]), 3, "A"),
}


@pytest.fixture(autouse=True)
def queue_moves_often(monkeypatch):
    monkeypatch.setattr(ahead_aj, "_SPARE_SLOTS", 0)


@pytest.mark.parametrize("name", QUERIES)
def test_markout(name):
    for seed in range(4 * SOAK):
        check(QUERIES[name], f"{name} {seed}")


@pytest.mark.parametrize("seed", range(15 * SOAK))
def test_markout_between_random_steps(seed):
    def query(*sources):
        rng, names = random.Random(seed), (f"C{number}" for number in range(1000))
        table = random_step(rng, sources[0], sources, names, 1)
        if table.table.schema.get("Timestamp") == pl.Datetime:
            table = markout(table, sources[1], rng.choice([-3, 0, 2, 11]), "Later", [])
        return random_step(rng, table, sources, names, 1)

    check(query, f"markout chain {seed}")


@pytest.mark.parametrize(
    ("later", "is_tuned"),
    [
        ("Later=Timestamp + '5s'", True),
        ("Later=5 * SECOND + Timestamp", True),
        ((TIME - pl.duration(seconds=-5)).alias("Later"), True),
        ("Later=Timestamp + Size * SECOND", False),
        ("Later=Timestamp + (Size > 1 ? '5s' : '1s')", False),
        ("Later=upperBin(Timestamp, '5s')", False),
    ],
    ids=str,
)
def test_only_a_constant_shift_takes_the_tuned_join(later, is_tuned):
    sim = replay.AutoTuningSimulation()
    quotes, trades = map(sim.add_table, replay.sample_market(quotes=10, trades=10))
    joined = trades.update(later).where("Size > 0").aj(quotes, "Sym,Later>=Timestamp", "Bid")
    assert ("tuned" in joined.explain().splitlines()[0]) == is_tuned
