"""Quantiles and correlations on more rows, other types and harder numbers than the property harness has."""

import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from helpers import at, stepping

import replay
from replay.testing import assert_same_rows


def result_of(frame, query, step="1s"):
    sim = stepping(step)
    result = query(sim.add_table(frame))
    sim.run()
    return result.to_polars().drop("Timestamp", strict=False)


@pytest.mark.parametrize("shape", ["noise", "rising", "falling", "ties"])
def test_quantiles_of_deep_heaps_equal_those_of_polars(shape):
    rng, rows = np.random.default_rng(0), 20_000
    noise = rng.normal(size=rows)
    values = {
        "noise": noise,
        "rising": noise + np.arange(rows),
        "falling": noise - np.arange(rows),
        "ties": noise.round(),
    }
    frame = at(*np.arange(rows) / 100, Key=rng.zipf(2, rows) % 5, X=values[shape])
    x, calls = pl.col("X"), ["A=rolling_median(X, 700)", "B=rolling_quantile(X, 0.99, '3s')"]
    expected = frame.with_columns(
        A=x.rolling_median(700, min_samples=1).over("Key"),
        B=x.rolling_quantile_by("Timestamp", "3s", quantile=0.99, interpolation="linear").over("Key"),
    )
    assert_same_rows(result_of(frame, lambda table: table.update_by(calls, "Key"), "7s"), expected.drop("Timestamp"))
    aggs = [x.median().alias("A"), x.quantile(0.01, "linear").alias("B"), pl.corr(x, x * x).alias("C")]
    expected = frame.group_by("Key", maintain_order=True).agg(aggs)
    assert_same_rows(result_of(frame, lambda table: table.agg_by(aggs, "Key"), "7s"), expected)


@pytest.mark.parametrize("q", [0, 0.3, 0.5, 1])
@pytest.mark.parametrize("step", ["1s", "13s"])
@pytest.mark.parametrize("parent", [lambda table: table, lambda table: table.bars("20s", "X=last(X)", "N").view("X")])
def test_a_quantile_is_right_while_its_group_grows_into_heaps_and_open_rows_are_taken_back(parent, step, q):
    sim, values = stepping(step), np.random.default_rng(1).normal(size=90).round(1)
    rows = parent(sim.add_table(at(*range(90), N=range(90), X=pl.Series(values).scatter([5, 40], None))))
    aggregate = pl.col("X").quantile(q, "linear")
    result = rows.agg_by(aggregate)
    for _ in sim.cycles():
        assert_same_rows(result.to_polars(), rows.to_polars().select(aggregate))


@pytest.mark.parametrize(
    "values", [[1, math.nan, 2], [1, -math.nan], [math.inf, math.inf], [1, math.inf], [None, None]]
)
def test_the_median_of_odd_floats_is_that_of_polars(values):
    frame = at(*range(len(values)), X=pl.Series(values, dtype=pl.Float64))
    assert_same_rows(result_of(frame, lambda table: table.agg_by("median(X)")), frame.select(pl.col("X").median()))


def test_the_quantile_of_times_is_exact_to_the_tick():
    base = 1_700_000_000 * 10**9
    frame = at(0, 1, 2, At=pl.Series([base + 1, base + 5, base + 3]).cast(pl.Datetime("ns", "UTC")))
    frame = frame.with_columns(Delay=pl.Series([timedelta(milliseconds=each) for each in (1, 2, 10)]))
    result = result_of(frame, lambda table: table.agg_by(["quantile(At, 0.75)", "quantile(Delay, 0.75)"]))
    assert (result["At"].dt.epoch("ns").item(), result["Delay"].item()) == (base + 4, timedelta(milliseconds=6))


def test_a_correlation_loses_no_digits_to_a_large_level_or_to_an_outlier_that_has_left():
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 1000, (2, 200)) / 1024
    frame = at(*range(200), X=x + 2.0**40, Y=x + y - 2.0**40)
    whole = result_of(frame, lambda table: table.agg_by("C=corr(X, Y)"))
    assert whole["C"].item() == pytest.approx(np.corrcoef(x, x + y)[0, 1], rel=1e-12)
    frame[100, "X"], frame[101, "Y"] = 1e150, math.nan
    rolling = result_of(frame, lambda table: table.update_by("C=rolling_corr(X, Y, 10)"))["C"]
    expected = [np.corrcoef(x[row - 9 : row + 1], (x + y)[row - 9 : row + 1])[0, 1] for row in range(111, 200)]
    assert rolling[111:].to_list() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("method", "call", "message"),
    [
        ("agg_by", "quantile(X, 99)", "from 0 to 1"),
        ("agg_by", "Q=quantile(X, X)", "from 0 to 1"),
        ("agg_by", "quantile(X)", r"quantile\(column, quantile\)"),
        ("agg_by", "median(Text)", "cannot be taken of String"),
        ("agg_by", "C=corr(X, Text)", "cannot be taken of Float64 and String"),
        ("update_by", "rolling_quantile(X, '1m', 0.5)", "third argument .* positive duration"),
        ("update_by", "C=rolling_corr(X, '1m')", "column, column, duration or rows"),
    ],
)
def test_a_wrong_call_is_refused_when_it_is_built(method, call, message):
    with pytest.raises(replay.QueryError, match=message):
        getattr(stepping().add_table(at(0, X=[1.0], Text=["a"])), method)(call)


def test_a_rolling_mean_of_integers_is_exact_after_its_sum_has_wrapped():
    values = [2**63 - 1, 2**63 - 1, -(2**63), -(2**63), None, 1, 2, 6]
    means = result_of(at(*range(8), N=values), lambda table: table.update_by("rolling_avg(N, 2)"))["N"]
    assert means.to_list() == [2.0**63, 2.0**63, -0.5, -(2.0**63), -(2.0**63), 1, 1.5, 4]
