"""`window_join` on longer windows and other types than the property harness has, and its errors and `where_in`'s."""

from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from helpers import at, collected, stepping

import replay
from replay.engine.operators.windows import sliding
from replay.testing import assert_same_rows


def test_a_row_is_handed_over_when_the_clock_passes_the_end_of_its_window():
    sim = stepping()
    joined = sim.add_table(at(1)).window_join(sim.add_table(at(0, 1, 2, 4, 5, 9)), [], ("0s", "3s"), "N=count()")
    counts = collected(joined, "N")
    seen = [(joined["N"].to_list(), len(counts)) for _ in sim.cycles()]
    assert (seen[:4], counts) == ([([0], 0), ([1], 0), ([1], 0), ([2], 1)], [[2]])


@pytest.mark.parametrize("step", ["3s", "1h"])
@pytest.mark.parametrize("ahead", [0, 2])
def test_windows_that_overlap_equal_those_of_polars(step, ahead, monkeypatch):
    monkeypatch.setattr(sliding, "_PAIRS_AT_ONCE", 5000)
    rng, rows = np.random.default_rng(0), 3000
    frame = at(*rng.integers(0, 3, rows).cumsum() / 64, Key=rng.zipf(2, rows) % 4, X=rng.integers(-99, 99, rows))
    frame = frame.with_columns(Y=rng.normal(size=rows), Cents=pl.col("X") * Decimal("0.01"))
    x, y = pl.col("X"), pl.col("Y")
    aggs = [x.sum(), x.mean(), x.min(), y.max(), y.std(), y.median(), pl.corr(x, y), y.first(), y.last()]
    aggs = [each.alias(f"A{n}") for n, each in enumerate([*aggs, x.n_unique(), pl.col("Cents").sum()])]
    sim = stepping(step)
    table = sim.add_table(frame)
    joined = table.window_join(table, "Key", ("-5s", f"{ahead}s"), aggs)
    sim.run()
    expected = frame.rolling("Timestamp", period=f"{5 + ahead}s", offset="-5s", group_by="Key").agg(aggs)
    got = joined.to_polars().select(expected.columns)
    both = (each.sort("Key", maintain_order=True) for each in (got, expected.cast({"A9": pl.Int64})))
    assert_same_rows(*both, atol=1e-9)


def test_a_huge_value_leaves_no_trace_outside_its_windows_and_no_sum_wraps():
    sim = stepping("1h")
    table = sim.add_table(at(0, 1, 2, 3, 4, X=[1e300, 1, 2, 3, 4], N=[2**62] * 5))
    joined = table.window_join(table, [], ("-3s", "0s"), ["Sum=sum(X)", "Mean=avg(N)"])
    sim.run()
    assert (joined["Sum"].to_list(), joined["Mean"].to_list()) == ([1e300, 1e300, 1e300, 6, 9], [2.0**62] * 5)
    with pytest.raises(replay.QueryError, match="does not fit"):
        table.window_join(table, [], ("-3s", "0s"), "Sum=sum(N)")


def test_the_longest_windows_do_not_overflow():
    sim = stepping()
    table = sim.add_table(at(1_700_000_000, 1_700_000_002))
    joined = table.window_join(table, [], ("-106751d", "106751d"), "N=count()")
    sim.run()
    assert joined["N"].to_list() == [2, 2]


@pytest.mark.parametrize(
    ("on", "window", "aggs", "message"),
    [
        ("Sym", "5s", "count()", "two durations"),
        ("Sym", ("5s", "0s"), "count()", "start before it ends"),
        ("Sym,Timestamp>Timestamp", ("-5s", "0s"), "count()", "with = alone"),
        ("Sym", ("-5s", "0s"), "sum(N)", "Two columns would be named 'N'"),
        ("Sym", ("-5s", "0s"), [], "nothing to aggregate"),
        ("Sym", ("-5s", 0), "M=sum(Price)", "read the right table"),
        ("Sim", ("-5s", "0s"), "count()", "Did you mean 'Sym'"),
    ],
)
def test_a_wrong_argument_is_refused_when_it_is_built(on, window, aggs, message):
    table = stepping().add_table(at(0, Sym=["A"], N=[1]))
    with pytest.raises(replay.QueryError, match=message):
        table.window_join(table, on, window, aggs)


def test_keys_given_as_a_list_are_pointed_to_a_frame():
    table = stepping().add_table(at(0, Sym=["A"]))
    with pytest.raises(replay.SourceError, match=r"put them in a frame"):
        table.where_in(["A", "B"], "Sym")
