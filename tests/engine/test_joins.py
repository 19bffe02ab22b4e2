"""Joins against pandas' own answers, and the cases that random tables do not reach."""

import datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pytest
from helpers import SECOND, at, collected, counting, stepping

import replay
from replay.testing import assert_same_rows

NAN = float("nan")


@pytest.mark.parametrize("step", ["1ms", "7ms", "1h"])
@pytest.mark.parametrize(
    ("suffix", "answer", "on", "tolerance"),
    [
        ("", "asof", "ticker,time", None),
        ("", "tolerance", "ticker,time", "1d"),
        ("", "allow_exact_matches", "ticker,time>time", None),
        ("", "allow_exact_matches_and_tolerance", "ticker,time>time", "100ms"),
        ("2", "asof2", "ticker,time", None),
    ],
)
def test_the_answers_that_pandas_expects(shared_data, step, suffix, answer, on, tolerance):
    folder, sim = shared_data / "pandas-asof", stepping(step)
    trades, quotes = (sim.add_table(folder / f"{name}{suffix}.csv", "time") for name in ("trades", "quotes"))
    joined = trades.aj(quotes, on, tolerance=tolerance)
    sim.run()
    expected = pl.read_csv(folder / f"{answer}.csv").with_columns(pl.col("time").str.to_datetime("%Y%m%d %H:%M:%S%.f"))
    assert_same_rows(joined.to_polars(), expected.cast(dict(joined.schema)))


@pytest.fixture(scope="module", params=[("quotes", "trades"), ("trades", "quotes")], ids="-".join)
def real_join(shared_data, request):
    paths = [shared_data / "us-equities" / name for name in request.param]
    left, right = (pd.read_parquet(path) for path in paths)
    right = right.rename(columns={"Exchange": "Where"}).assign(When=right["Timestamp"])
    joins = [{"Where": "Where=Exchange", "When": "When=Timestamp"}.get(name, name) for name in right.columns[2:]]
    return paths, joins, pl.from_pandas(pd.merge_asof(left, right, on="Timestamp", by="Sym"))


@pytest.mark.parametrize("step", [None, "47s", "100h"])
def test_real_quotes_and_trades_equal_merge_asof(real_join, step):
    paths, joins, expected = real_join
    sim = stepping(step) if step else replay.AutoTuningSimulation()
    left, right = (sim.add_table(path / "*.parquet") for path in paths)
    joined = left.aj(right, "Sym,Timestamp", joins)
    sim.run()
    assert "tuned" in joined.explain()
    assert joined.to_polars().equals(expected.cast(dict(joined.schema)))


def series(values, dtype=None):
    return pl.Series(values, dtype=dtype)


DAY = datetime.datetime(2020, 1, 1)
KEYS = {
    "integers of two widths": (series([-1, 300, 1], pl.Int16), series([1, 44, -1], pl.Int8)),
    "signed and unsigned": (series([5, -1, 7], pl.Int64), series([7, 2**64 - 1, 5], pl.UInt64)),
    "unsigned of two widths": (series([200, 3, 7], pl.UInt8), series([7, 4, 200], pl.UInt64)),
    "integer and float": (series([None, 2**53 + 1, 2], pl.Int64), series([2.0, float(2**53), None])),
    "zeros and NaN": (series([0.0, 1.5, NAN]), series([-NAN, 2.5, -0.0], pl.Float32)),
    "decimals of two scales": (
        series([Decimal("1.50"), Decimal(100), Decimal(10)]),
        series([Decimal("10.000"), Decimal(1), Decimal("1.5")]),
    ),
    "decimal and integer": (series([Decimal("20.0"), Decimal("2.5"), Decimal(0)]), series([0, 2, 20])),
    "text and categories": (series(["a", "b", "c" * 30]), series(["c" * 30, "z", "a"], pl.Categorical)),
    "two enums": (
        series(["a", "b", "c"], pl.Enum(["a", "b", "c"])),
        series(["c", "z", "a"], pl.Enum(["z", "c", "a"])),
    ),
    "booleans": (series([True, False, None]), series([None, None, True])),
    "binary": (series([b"a\0", b"a", b""]), series([b"", b"\0", b"a\0"])),
    "dates": (series([1, 2, 3], pl.Date), series([3, 4, 1], pl.Date)),
    "times in two units": (
        series([10**6, 10**6 + 1, 0], pl.Datetime("ns")),
        series([0, 5, 1], pl.Datetime("ms")),
    ),
    "lists": (series([[1, 2], [12], []]), series([[], None, [1, 2]])),
    "structs": (series([{"a": 1}, None, {"a": None}]), series([{"a": None}, {"a": 2}, {"a": 1}])),
    "wide integers": (series([2**100, 0, 1], pl.Int128), series([1, 2**64, 2**100], pl.Int128)),
}


@pytest.mark.parametrize("name", KEYS)
def test_keys_compare_by_value(name):
    sim, (left, right) = stepping(), KEYS[name]
    joined = sim.add_table(at(3, 4, 5, Key=left)).aj(
        sim.add_table(at(0, 1, 2, Key=right, Row=[0, 1, 2])), "Key,Timestamp"
    )
    sim.run()
    assert joined.to_polars()["Row"].to_list() == [2, None, 0 if name != "booleans" else 1]


def test_many_keys_of_every_length():
    keys = [f"{number:0{number % 40}d}" for number in range(50_000)]
    sim = stepping("9000s")
    right = sim.add_table(at(*range(50_000), Key=keys, Copy=keys))
    joined = sim.add_table(at(*range(50_000, 100_000), Key=keys[::-1])).aj(right, "Key,Timestamp")
    sim.run()
    assert joined.to_polars()["Copy"].to_list() == keys[::-1]


@pytest.mark.parametrize(
    ("on", "options", "message"),
    [
        ("Sym,Timestmp", {}, "left table has no column 'Timestmp'. Did you mean 'Timestamp'"),
        ("Sym,Timestamp", {"joins": "Prize"}, "right table has no column 'Prize'. Did you mean 'Price'"),
        ("Sym,Timestamp", {}, "two columns named 'Price'.*joins='RightPrice=Price,Id'"),
        ("Sym=Id,Timestamp", {"joins": "Id"}, r"'Sym' \(String\) cannot be compared with 'Id' \(Int64\)"),
        ("Timestamp,Sym", {"joins": "Id"}, "two times .* or two numbers"),
        ("Sym,Timestamp<Timestamp", {"joins": "Id"}, "use raj"),
        ("Price>Price,Timestamp", {"joins": "Id"}, "Only the last match"),
        ("", {}, "needs `on`"),
        ("Timestamp", {"joins": "Id", "tolerance": 5}, "tolerance"),
        ("Timestamp", {"joins": "Id", "tolerance": "-1s"}, "cannot be negative"),
    ],
)
def test_a_bad_join_fails_when_it_is_built(on, options, message):
    sim = stepping()
    left, right = (
        sim.add_table(at(0, Sym=["A"], Price=[1.0])),
        sim.add_table(at(0, Sym=["A"], Price=[1.0], Id=[1])),
    )
    with pytest.raises(replay.ReplayError, match=message):
        left.aj(right, on, **options)


def test_a_raj_row_shows_nulls_until_its_match_and_is_delivered_once():
    sim = stepping()
    trades = sim.add_table(at(0, 1, 2, Sym=["A", "B", "Z"]))
    marked = trades.raj(sim.add_table(at(2, 3, 4, Sym=["B", "A", "A"], Mid=[1, 2, 3])), "Sym,Timestamp")
    delivered = collected(marked, "Sym")
    shown = [marked.to_polars()["Mid"].to_list() for _ in sim.cycles()]
    assert shown == [[None, None], [None, 1, None], [2, 1, None], [2, 1, None]]
    assert delivered == [["B"], ["A"], ["Z"]]


def test_a_trade_never_matches_a_bar_that_was_still_open():
    sim = stepping("7s")
    trades = sim.add_table(at(1, 9, 10, 19.9, 20, Size=[1, 2, 4, 8, 16]))
    joined = trades.aj(trades.bars("10s", "Volume=sum(Size)"), "Timestamp")
    sim.run()
    assert joined.to_polars()["Volume"].to_list() == [None, None, 3, 3, 12]
    assert "general" not in joined.explain()


def test_natural_join_refuses_a_repeated_key():
    sim = stepping()
    table = sim.add_table(at(0, 5, Sym=["A", "A"], N=[1, 2]))
    with pytest.raises(replay.QueryError, match="several for Sym='B'"):
        table.natural_join(pd.DataFrame({"Sym": ["A", "B", "B"], "Lot": [1, 2, 3]}), "Sym")
    table.natural_join(table, "Sym", "Other=N")
    with pytest.raises(replay.QueryError, match=r"several for Sym='A'.*last_by"):
        sim.run()


def sent(*seconds_behind):
    behind = (pl.Series(seconds_behind) * SECOND).cast(pl.Duration("ns"))
    return counting(len(behind)).with_columns(Sent=pl.col("Timestamp") - behind)


def test_lateness_lets_rows_settle_as_the_clock_passes():
    sim, batches = stepping("1s"), []
    table = sim.add_table(sent(0, 0, 2, 0, 0, 0, 0, 0))
    table.aj(table, "Sent", "Other=N", lateness="2s").subscribe(batches.append)
    sim.run()
    assert batches[0].select("N", "Other").rows() == [(0, 2), (2, 2)]
    assert [len(batch) for batch in batches] == [2, 1, 1, 1, 3]


@pytest.mark.parametrize("step", ["1s", "1h"])
def test_a_broken_promise_of_lateness_names_the_row_at_any_step(step):
    sim = stepping(step)
    table = sim.add_table(sent(0, None, 2, 3, 0))
    table.aj(table, "Sent", "Other=N", lateness="2s")
    with pytest.raises(replay.QueryError, match=r"Timestamp \S+ 00:00:03.* has Sent \S+ 00:00:00.*lateness='2 s'"):
        sim.run()


def test_lateness_needs_times_and_a_clock():
    table = stepping().add_table(sent(0))
    for right, on, lateness, message in [
        (table, "Sent", "-1s", "negative"),
        (table, "N", "1s", "must be datetimes"),
        (table.view("Sent", "N"), "Sent", "1s", "kept its time column"),
        (table.last_by("N"), "Sent", "1s", "become final"),
    ]:
        with pytest.raises(replay.QueryError, match=message):
            table.aj(right, on, "Other=N", lateness=lateness)
