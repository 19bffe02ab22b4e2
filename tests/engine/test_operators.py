"""Numbers, types, the user's own code and errors: what the property harness does not reach."""

import datetime
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import at, collected, counting, stepping

import replay
from replay.testing import assert_step_invariant

TYPES = pl.DataFrame(
    {
        "Nanos": pl.Series([1, None, 2**60 + 1], dtype=pl.Datetime("ns", "Asia/Tokyo")),
        "Large": [2**62 + 1, None, -(2**62) - 1],
        "Unsigned": pl.Series([2**64 - 1, None, 0], dtype=pl.UInt64),
        "Small": pl.Series([-3, None, 4], dtype=pl.Int8),
        "Single": pl.Series([1.5, None, 0.25], dtype=pl.Float32),
        "Flag": [True, None, False],
        "Category": pl.Series(["x", None, "y"], dtype=pl.Categorical),
        "Level": pl.Series(["low", None, "high"], dtype=pl.Enum(["low", "high"])),
        "Money": pl.Series([Decimal("1.10"), None, Decimal("-2.25")], dtype=pl.Decimal(10, 2)),
        "List": [[2**62 + 1, None], None, []],
        "Struct": [{"a": 1, "b": "x"}, None, {"a": None, "b": "y"}],
        "Day": [datetime.date(2020, 1, 1), None, datetime.date(1, 1, 1)],
        "Clock": pl.Series([1, None, 5], dtype=pl.Time),
        "Span": pl.Series([1, None, -5], dtype=pl.Duration("ns")),
        "Bytes": [b"\0", None, b"x" * 40],
    }
)


def result(frame, query, step="1s"):
    sim = stepping(step)
    table = query(sim.add_table(frame))
    sim.run()
    return table.to_polars()


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.view("Timestamp").aj(table, "Timestamp"),
        lambda table: table.view("Timestamp").raj(table, "Timestamp"),
        lambda table: table.view("Timestamp").natural_join(table.last_by("Timestamp"), "Timestamp"),
        lambda table: table.sort("Timestamp").tail(5),
        lambda table: replay.merge(table.head(1), table.where("Timestamp > '1970-01-01 00:00:01'")),
        lambda table: table.map_batches(lambda batch: batch, format="pandas"),
        lambda table: table.map_batches(lambda batch: batch, format="arrow"),
    ],
)
@pytest.mark.parametrize("step", ["1s", "1h"])
def test_every_type_survives(query, step):
    frame = at(0, 2, 4).hstack(TYPES)
    found = result(frame, query, step)
    assert found.schema == frame.schema
    assert found.equals(frame)


def test_snapshots_keep_types_and_are_the_callers_own():
    sim = stepping(memory_budget=0)
    table = sim.add_table(at(0, 2, 4).hstack(TYPES)).where("true")
    sim.run()
    sim._query.tidy(0)
    in_pandas = table.to_pandas()
    assert in_pandas["Large"].tolist() == [2**62 + 1, pd.NA, -(2**62) - 1]
    assert in_pandas["Nanos"][2] == pd.Timestamp(2**60 + 1, tz="Asia/Tokyo")
    assert (in_pandas["Category"].dtype, in_pandas["Money"][0], in_pandas["List"][0][0]) == (
        "category",
        Decimal("1.10"),
        2**62 + 1,
    )
    assert pa.table(table).equals(table.to_arrow())
    table.to_polars().drop_in_place("Large")
    in_pandas.loc[0, "Single"] = 9
    assert pl.DataFrame(table).drop("Timestamp").equals(TYPES)


def test_extremes_of_every_ordered_type():
    names = [name for name, dtype in TYPES.schema.items() if not dtype.is_nested()]
    aggs = [f"{how}{name}={how}({name})" for how in ("min", "max") for name in names]
    expected = TYPES.select(pl.col(names).min().name.prefix("min"), pl.col(names).max().name.prefix("max"))
    assert result(at(0, 2, 4).hstack(TYPES), lambda table: table.agg_by(aggs)).equals(expected)


def test_sums_are_exact():
    frame = at(0, 2, 4).hstack(TYPES).with_columns(Byte=pl.lit(100, pl.Int8), Odd=pl.Series([2**53, 1, 1]))
    names = ["Byte", "Odd", "Money", "Unsigned", "Flag", "Span"]
    sums = result(frame, lambda table: table.agg_by([f"sum({name})" for name in names]))
    assert sums.row(0)[:5] == (300, 2**53 + 2, Decimal("-1.15"), 2**64 - 1, 1)
    assert sums["Span"].dt.total_nanoseconds().item() == -4
    ops = ["cum_sum(Byte)", "rolling_sum(Odd, 2)", "cum_sum(Money)", "Change=delta(Unsigned, 2)"]
    running = result(frame, lambda table: table.update_by(ops))
    assert running["Byte", "Odd", "Money", "Change"].row(2) == (300, 2, Decimal("-1.15"), 1 - 2**64)
    assert running["Odd"][1] == 2**53 + 1


@pytest.mark.parametrize(
    ("values", "query"),
    [
        ([2**62] * 2, lambda table: table.agg_by("sum(N)")),
        ([-(2**62)] * 3, lambda table: table.bars("1m", "sum(N)")),
        ([2**62] * 2, lambda table: table.update_by("cum_sum(N)")),
        ([2**62] * 2, lambda table: table.update_by("rolling_sum(N, 5)")),
        ([2**63 - 1, -5], lambda table: table.update_by("delta(N)")),
        (pl.Series([10], dtype=pl.Decimal(38, 18)), lambda table: table.update_by("cum_max(N)")),
        (pl.Series([2**63] * 2, dtype=pl.UInt64), lambda table: table.agg_by("sum(N)")),
        (pl.Series([9 * 10**37] * 3, dtype=pl.Decimal(38, 0)), lambda table: table.agg_by("sum(N)")),
    ],
)
@pytest.mark.parametrize("step", ["1s", "1h"])
def test_a_sum_that_does_not_fit_is_an_error(values, query, step):
    with pytest.raises(replay.QueryError, match=r"does not fit|overflow"):
        result(at(*range(0, 2 * len(values), 2), N=values), query, step)


def test_variance_keeps_its_digits_at_a_high_level():
    noise = np.random.default_rng(0).integers(0, 64, 1000) / 64
    frame = at(*range(1000), X=1e12 + noise)
    assert result(frame, lambda table: table.agg_by("var(X)"), "37s").item() == pytest.approx(
        noise.var(ddof=1), rel=1e-12
    )


def test_a_huge_value_leaves_no_trace_in_a_window():
    frame = at(*range(5), X=[1e300, math.inf, 1.0, 2.0, 4.0])
    assert result(frame, lambda table: table.update_by("rolling_sum(X, '2s')"))["X"][3:].to_list() == [3, 6]


def test_division_does_not_depend_on_the_size_of_the_batch():
    frame = at(*range(300), X=np.random.default_rng(0).random(300))
    assert result(frame, lambda table: table.update("X=X/2.5")).equals(frame.with_columns(pl.col("X") / 2.5))


@pytest.mark.parametrize(("period", "counts"), [("1d", [48, 50, 48]), ("1h", [2] * 73)])
def test_bars_follow_the_zone_across_daylight_saving(period, counts):
    start = datetime.datetime(2020, 10, 31)
    times = pl.datetime_range(
        start, start + datetime.timedelta(3), "30m", closed="left", time_zone="America/New_York", eager=True
    )
    bars = result(times.to_frame("Timestamp"), lambda table: table.bars(period, "N=count()"), "47m")
    assert bars["N"].to_list() == counts
    assert bars["Timestamp"].dt.minute().max() == 0


def test_a_subscriber_gets_a_bar_once_and_other_rows_whenever_they_change():
    sim = stepping("2s")
    table = sim.add_table(at(0, 1, 3, 4, 5, 9, Sym=["A", "B", "A", "B", "A", "A"], N=[5, 1, 2, 3, 9, 1]))
    bars, highs = collected(table.bars("4s", "sum(N)"), "N"), collected(table.agg_by("max(N)", "Sym"), "N")
    newest_first = collected(table.reverse(), "N")
    sim.run()
    assert bars == [[8], [12], [1]]
    assert highs == [[5, 1], [3], [9]]
    assert newest_first == [[1, 5], [3, 2], [9], [1]]


def test_formulas_see_earlier_ones_and_never_the_hidden_columns():
    frame = at(0, 1, A=[2, 1])
    found = result(frame, lambda table: table.sort("A").view("B=A + k", "C=B * 2", "One=1", params={"k": 10}))
    assert found.rows() == [(11, 22, 1), (12, 24, 1)]
    found = result(
        frame,
        lambda table: table.sort("A").view(pl.selectors.integer() * -1).where(pl.all_horizontal(pl.all() < 0)),
    )
    assert found.rows() == [(-1,), (-2,)]
    assert result(frame, lambda table: table.view("One=1")).height == 2


def test_a_renamed_clock_keeps_the_tuned_path_and_a_changed_one_loses_it():
    table = stepping().add_table(counting(3))
    assert "tuned" in table.view("T=Timestamp").aj(table, "T>=Timestamp").explain()
    assert "general" in table.update("Timestamp=upperBin(Timestamp, '1s')").aj(table, "Timestamp", "M=N").explain()


@pytest.mark.parametrize("format", ["polars", "pandas"])
def test_a_function_that_changes_its_batch_harms_no_other_table(format):
    def vandal(batch):
        if len(batch) and format == "polars":
            batch[0, "N"] = batch[0, "Copy"] = -1
            batch.drop_in_place("Timestamp")
        elif len(batch):
            batch.loc[0, ["N", "Copy"]] = -1
        return batch[["N"]]

    sim, frame = stepping(), counting(5)
    table = sim.add_table(frame)
    joined = table.aj(table, "Timestamp", "Copy=N").subscribe(vandal, format=format)
    joined.map_batches(vandal, format=format)
    seen = collected(joined, "Copy")
    sim.run()
    assert frame.equals(counting(5))
    assert joined.to_polars().equals(frame.with_columns(Copy="N"))
    assert seen == [[0, 1], [2], [3], [4]]


def test_a_frame_that_a_function_keeps_and_changes_later_stays_as_it_was_returned():
    scratch = pd.DataFrame({"N": [0]})

    def reuse(batch):
        scratch.iloc[0, 0] += 1
        return scratch

    found = result(counting(4), lambda table: table.map_batches(reuse, format="pandas", schema={"N": pl.Int64}))
    assert found["N"].to_list() == [1, 2, 3]


def test_pandas_may_turn_integers_into_floats_in_a_batch_with_gaps():
    def blank(batch):
        return batch.assign(N=batch["N"].where(batch["N"] != 0))

    assert result(counting(3), lambda table: table.map_batches(blank, format="pandas"))["N"].to_list() == [
        None,
        1,
        2,
    ]


def test_a_changed_output_schema_is_a_clear_error():
    def fickle(batch):
        return batch.cast({"N": pl.String}) if 2 in batch["N"] else batch

    with pytest.raises(replay.QueryError, match=r"(?s)schema changed: 'N' is String, not Int64.*map_batches\(fickle\)"):
        result(counting(4), lambda table: table.map_batches(fickle))


def test_a_function_that_moves_times_must_say_so_before_a_join():
    def shifted(table, **options):
        later = table.map_batches(lambda batch: batch.with_columns(pl.col("Timestamp").dt.offset_by("2s")), **options)
        return later.aj(table, "Timestamp", "Then=N")

    with pytest.raises(replay.QueryError, match="keeps_time=False"):
        result(counting(4), shifted)
    assert result(counting(4), lambda table: shifted(table, keeps_time=False))["Then"].to_list() == [
        2,
        3,
        3,
        3,
    ]


def test_an_error_in_a_formula_shows_the_line_that_declared_it():
    with pytest.raises(replay.QueryError, match=r"test_operators.py:\d+: result\(at\(0, Text"):
        result(at(0, Text=["x"]), lambda table: table.update(pl.col("Text").cast(pl.Int64)))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda table: table.last_by("Sim"), "Did you mean 'Sym'"),
        (lambda table: table.sort("n"), "Did you mean 'N'"),
        (lambda table: table.sort("N", [True, False]), "one for each"),
        (lambda table: table.head(-1), "whole number"),
        (lambda table: table.view(), "at least one column"),
        (lambda table: table.agg_by("X=summ(N)"), "Did you mean 'sum'"),
        (lambda table: table.agg_by("X=wavg(N)"), r"X=wavg\(column, weight\)"),
        (lambda table: table.agg_by("X=avg(Sym)"), "cannot be taken of String"),
        (lambda table: table.agg_by("Sym=count()", "Sym"), "Two columns would be named 'Sym'"),
        (lambda table: table.view("N").bars("1m", "count()"), "time column"),
        (lambda table: table.update_by("X=rolling_sum(N, 0)"), "positive duration"),
        (lambda table: table.update_by("X=lag(N, '1s')"), "positive number of rows"),
        (lambda table: table.update_by("X=cum_sum(Sym)"), "cannot be taken of String"),
        (lambda table: table.update(pl.col("N").cum_sum()), "update_by"),
        (lambda table: table.map_batches(lambda batch: batch["N"][0]), "empty batch.*schema="),
        (lambda table: table.map_batches(lambda batch: None), "returned NoneType"),
        (lambda table: table.subscribe(print, format="numpy"), "'polars', 'pandas' or 'arrow'"),
        (lambda table: replay.merge(table, table.view("Timestamp", "N")), "differ in 'Sym'"),
    ],
)
def test_a_bad_query_fails_when_it_is_built(query, message):
    table = stepping().add_table(at(0, Sym=["A"], N=[1]))
    with pytest.raises(replay.ReplayError, match=message):
        query(table)


@pytest.mark.parametrize(
    "depends_on_batch", [pl.col("N") - pl.col("N").mean(), pl.col("N").shift(-1), pl.col("N").cum_sum()]
)
def test_the_step_check_finds_code_that_reads_other_rows(depends_on_batch):
    def query(expression):
        return lambda sim: sim.add_table(counting(100)).map_batches(lambda batch: batch.with_columns(X=expression))

    assert_step_invariant(query(pl.col("N") * 2))
    with pytest.raises(AssertionError, match=r"With steps of .* Row \d+ differs first, in 'X'"):
        assert_step_invariant(query(depends_on_batch))


@pytest.mark.parametrize(
    "reordering",
    [
        lambda batch: batch.sort("Sym"),
        lambda batch: batch.sort("Sym").drop("Timestamp").with_columns(pl.col("N") * 2),
        lambda batch: batch.sort("N", descending=True).select("N"),
        lambda batch: batch.select(N=3 - pl.col("N")),
    ],
)
def test_a_function_may_reorder_the_rows_of_a_changing_table(reordering):
    frame = at(0, 0, 5, Sym=["b", "a", "b"], N=[1, 2, 3])
    last_rows = result(frame, lambda table: table.last_by("Sym")).iter_slices(1)
    assert result(frame, lambda table: table.last_by("Sym").map_batches(reordering)).equals(
        pl.concat(map(reordering, last_rows))
    )


def test_types_that_an_empty_pandas_batch_hides_are_learnt_or_spelt_out():
    def labelled(table, **options):
        return table.map_batches(
            lambda batch: batch.assign(Size=batch["N"].apply("x".__mul__)), format="pandas", **options
        )

    assert result(counting(3), labelled)["Size"].to_list() == ["", "x", "xx"]
    with pytest.raises(replay.QueryError, match="'Size' is String") as caught:
        result(counting(3), lambda table: labelled(table).last_by("Size"))
    declared = eval(str(caught.value).partition("schema=")[2].partition(".\n")[0])
    assert len(result(counting(3), lambda table: labelled(table, schema=declared).last_by("Size"))) == 3


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        (pd.Series([[math.inf], [-math.inf], [None], [0.0], [-0.0]]), [1, 1, 1, 2]),
        (pd.Series([[b"a"], [b"b"], [b"a"]]), [2, 1]),
        (pd.Series(pd.period_range("2020-01", periods=2, freq="M")[[0, 1, 0]]), [2, 1]),
    ],
)
def test_unusual_keys_group_by_value(keys, counts):
    frame = counting(len(keys)).to_pandas().assign(Key=keys)
    assert result(frame, lambda table: table.agg_by("count()", "Key"))["count"].to_list() == counts


def test_ordered_categories_keep_their_order():
    frame = (
        counting(3)
        .to_pandas()
        .assign(Level=pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"], ordered=True))
    )
    assert result(frame, lambda table: table.sort("Level"))["N"].to_list() == [1, 2, 0]


def test_columns_with_odd_names():
    assert result(counting(3).rename({"N": ""}), lambda table: table.last_by())["column_1"].item() == 2
    with pytest.raises(replay.SourceError, match="pattern"):
        stepping().add_table(counting(3).rename({"N": "^N$"}))


@pytest.mark.parametrize(
    "ticks",
    [
        [1_700_000_000 * 10**9 + 10 * row for row in range(1001)],
        [-(2**62) - 3 * row for row in range(8)],
        [2**63 - 1] * 5,
        [-(2**63) + 1] * 5,
        [2**62 + 1, -(2**62), 2],
        [-1, -2],
    ],
)
def test_means_of_times_and_integers_are_exact(ticks):
    frame = counting(len(ticks)).with_columns(N=pl.Series(ticks), Time=pl.Series(ticks).cast(pl.Datetime("ns")))
    mean = Fraction(sum(ticks), len(ticks))
    found = result(frame, lambda table: table.agg_by(["avg(N)", "avg(Time)"]), "100s")
    assert (found["N"].item(), found["Time"].to_physical().item()) == (float(mean), math.trunc(mean))
    assert result(frame, lambda table: table.update_by("rolling_avg(N, 2000)"), "100s")["N"][-1] == float(mean)


def test_ema_skips_nan():
    values = [math.nan, 1.0, math.nan, 3.0, 5.0]
    expected = pd.Series(values).ewm(alpha=1 - math.exp(-1 / 2), adjust=False, ignore_na=True).mean()
    found = result(at(*range(5), X=values), lambda table: table.update_by("ema(X, 2)"))
    np.testing.assert_allclose(found["X"], expected)


@pytest.mark.parametrize("step", ["1s", "1h"])
@pytest.mark.parametrize(
    ("in_pandas", "in_polars"),
    [
        (lambda batch: batch, lambda frame: frame),
        (lambda batch: batch[batch["N"] != 0], lambda frame: frame[1:]),
        (lambda batch: batch.rename(columns={"X": "Y"}), lambda frame: frame.rename({"X": "Y"})),
        (lambda batch: batch.assign(X=batch["X"] * 2), lambda frame: frame.with_columns(pl.col("X") * 2)),
        (
            lambda batch: batch.assign(Y=batch["N"] / batch["N"]),
            lambda frame: frame.with_columns(Y=pl.Series([None, 1.0, 1.0, 1.0, 1.0])),
        ),
    ],
)
def test_nan_and_null_stay_apart_through_pandas(in_pandas, in_polars, step):
    frame = counting(5).with_columns(X=pl.Series([1.0, math.nan, None, 2.0, math.nan]), List=[math.nan, 1.0])
    assert result(frame, lambda table: table.map_batches(in_pandas, format="pandas"), step).equals(in_polars(frame))


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0}, {"keep_rows": 25_000}])
def test_the_preview_of_a_large_sorted_table_is_its_top(options):
    sim = stepping("2000s", **options)
    table = sim.add_table(counting(30_000).with_columns(Tied=pl.col("N") % 7))
    tables = (
        table.sort("N"),
        table.sort("Tied").reverse(),
        table.last_by("N").sort("Tied"),
        table.bars("2s", "sum(N)").sort("N"),
    )
    for _ in sim.cycles():
        sim._query.tidy(options.get("memory_budget", 1 << 30))
    assert tables[0].preview(3)["N"][0] == 30_000 - len(tables[0])
    for each in tables:
        assert each.preview(3).equals(each.to_polars().head(3))
