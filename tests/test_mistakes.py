"""What people who know pandas, polars or SQL try first. Each test follows the advice that it is given."""

import logging
import re

import polars as pl
import pytest
from helpers import at, stepping

import replay

TRADES = at(0, 1, 2, Sym=["IBM", "A", "IBM"], Price=[1.0, 20.0, 4.0], Size=[1, 2, 6])


def result_of(query):
    sim = stepping()
    table = query(sim.add_table(TRADES))
    sim.run()
    return table.to_polars()


def refusal_of(query):
    with pytest.raises(replay.ReplayError) as caught:
        result_of(query)
    return str(caught.value)


@pytest.mark.parametrize(
    ("method", "name", "arguments", "last"),
    [
        ("agg_by", "mean", "Size", 3),
        ("agg_by", "Average", "Size", 3),
        ("agg_by", "nunique", "Sym", 2),
        ("agg_by", "variance", "Size", 7),
        ("agg_by", "meadian", "Size", 2),
        ("update_by", "rolling_mean", "Size, 3", 3),
        ("update_by", "cumsum", "Size", 9),
        ("update_by", "shift", "Size", 2),
        ("update_by", "diff", "Size", 4),
    ],
)
def test_the_function_offered_is_the_same_statistic(method, name, arguments, last):
    def query(function):
        return lambda trades: getattr(trades, method)(f"X={function}({arguments})")

    (offered,) = re.findall(r"Did you mean '(\w+)'", refusal_of(query(name)))
    assert result_of(query(offered))["X"][-1] == last


@pytest.mark.parametrize("name", ["rolling_var", "rolling_wavg", "cum_prod", "cum_mean", "cum_count"])
def test_no_other_statistic_is_offered_for_one_that_is_missing(name):
    assert "Did you mean" not in refusal_of(lambda trades: trades.update_by(f"X={name}(Size, 3)"))


@pytest.mark.parametrize(
    ("mistake", "advice", "remedy", "values"),
    [
        (
            lambda t: t.update_by("X=sqrt(Price/lag(Price))", "Sym"),
            r"inside sqrt\(\). First .* update_by\('Inner=lag.* in update\.",
            lambda t: t.update_by("Inner=lag(Price)", "Sym").update("X=sqrt(Price/Inner)"),
            [None, None, 2],
        ),
        (
            lambda t: t.update_by("X=cum_sum(delta(Size))"),
            r"update_by\('Inner=delta.* a second step",
            lambda t: t.update_by("Inner=delta(Size)").update_by("X=cum_sum(Inner)").tail(1),
            [5],
        ),
        (
            lambda t: t.update_by(pl.col("Size").diff().cum_sum()),
            "in an earlier step",
            lambda t: t.update_by(pl.col("Size").diff()).update_by(pl.col("Size").cum_sum().alias("X")).tail(1),
            [5],
        ),
        (
            lambda t: t.agg_by("X=sqrt(sum(Size))"),
            r"agg_by\('Inner=sum.* in update\.",
            lambda t: t.agg_by("Inner=sum(Size)").update("X=sqrt(Inner)"),
            [3],
        ),
        (
            lambda t: t.agg_by("V=sum(Size), X=count()", "Sym"),
            "as a list",
            lambda t: t.agg_by(["V=sum(Size)", "X=count()"], "Sym"),
            [2, 1],
        ),
        (
            lambda t: t.agg_by("V=sum(Size)", "X=count()"),
            "as one list",
            lambda t: t.agg_by(["V=sum(Size)", "X=count()"]),
            [3],
        ),
        (lambda t: t.update("V=1, X=Size"), "as a list", lambda t: t.update(["V=1", "X=Size"]), [1, 2, 6]),
        (lambda t: t[t["Price"] > 1], r"^.{,250}$", lambda t: t.where("Price > 1").view("X=Size"), [2, 6]),
    ],
)
def test_a_misplaced_formula_is_told_where_to_go(mistake, advice, remedy, values):
    assert re.search(advice, refusal_of(mistake))
    assert result_of(remedy)["X"].to_list() == values


@pytest.mark.parametrize(
    ("mistake", "advice", "remedy", "sizes"),
    [
        ("Sym == IBM", "`IBM`", "Sym == `IBM`", [1, 6]),
        ("Size > least", "params={'least': ...}", "Size > least", [2, 6]),
        ("not Price > 10", "!(Price > 10)", "!(Price > 10)", [1, 6]),
        ("Size > 1 && NOT (Price > 10)", "!(Price > 10)", "Size > 1 && !(Price > 10)", [6]),
        ("~(Price > 10)", "!(Price > 10)", "!(Price > 10)", [1, 6]),
        ("(1 if Price > 2 else 0) > 0", "condition ? a : b", "(Price > 2 ? 1 : 0) > 0", [2, 6]),
        ("if(Price > 2, true, false)", "condition ? a : b", "Price > 2 ? true : false", [2, 6]),
        ("CASE WHEN Price > 2 THEN true END", "condition ? a : b", "Price > 2 ? true : false", [2, 6]),
        ("Price is not null", "!isNull(X)", "!isNull(Price)", [1, 2, 6]),
        ("Size between 1 and 2", "inRange(X, low, high)", "inRange(Size, 1, 2)", [1, 2]),
        ("Sym like 'I%'", "X.startsWith(", "Sym.startsWith(`I`)", [1, 6]),
    ],
)
def test_python_and_sql_in_a_formula_get_its_own_spelling(mistake, advice, remedy, sizes):
    assert advice in refusal_of(lambda trades: trades.where(mistake))
    assert result_of(lambda trades: trades.where(remedy, params={"least": 1}))["Size"].to_list() == sizes


def test_a_live_table_says_how_to_get_its_rows():
    assert "cannot be iterated" in (message := refusal_of(list)) and "to_polars()" in message


@pytest.mark.parametrize("frame", [TRADES, TRADES.to_pandas(), TRADES["Price"], TRADES.to_pandas()["Price"]])
@pytest.mark.parametrize("option", ["logger", "timer", "tuning", "speed", "start", "target_cycle"])
def test_a_frame_in_the_wrong_place_is_named_and_not_printed(frame, option):
    with pytest.raises(replay.SettingError, match=rf"\A.* a {type(frame).__name__}\b.*\Z"):
        replay.AutoTuningSimulation(**{option: frame})


def test_the_memory_budget_names_its_unit():
    with pytest.raises(replay.SettingError, match="in bytes"):
        stepping(memory_budget="1GB")
    assert stepping(memory_budget=10**9).settings.memory_budget == 10**9


def test_a_live_table_is_a_source_only_after_its_run():
    first, second = stepping(), stepping()
    live = first.add_table(TRADES).where("Size > 1")
    for add in (first.add_table, second.add_table, replay.AutoTuningIncrementalReleaseFilter):
        with pytest.raises(replay.SourceError, match=r"live table.*run its simulation first"):
            add(live)
    first.run()
    second.add_table(live)
    assert second.run().summary().rows == 2


@pytest.mark.parametrize(
    ("window", "words"),
    [
        ({"start": "1971-01-01"}, "after start (1971-01-01 00:00:00+00:00). The last one before that is at 1970-01-01"),
        ({"start": "1971-01-01", "history": False}, "at or after start"),
        ({"end": "1970-01-01"}, "A date alone means the midnight"),
        ({"start": "1970-01-01 00:00:11", "end": "1970-01-01 00:00:19"}, ") and at or before end ("),
    ],
)
def test_a_window_with_no_rows_is_logged_and_noted(window, words, caplog):
    sim = stepping(**window)
    sim.add_table(at(10, 20), name="trades")
    (note,) = sim.run().summary().notes
    assert note.startswith("No row of 'trades'") and words in note
    assert caplog.messages == [note]


@pytest.mark.parametrize(
    ("window", "named"),
    [({"end": "1970-01-01 00:00:10"}, ["late"]), ({"start": "1970-01-01 00:00:20"}, []), ({}, [])],
)
def test_beside_other_rows_only_a_table_without_even_history_is_noted(window, named):
    sim = stepping(**window)
    sim.add_table(at(10), name="early")
    sim.add_table(at(20), name="late")
    assert re.findall(r"'(\w+)'", " ".join(sim.run().summary().notes)) == named


def test_a_filter_that_starts_with_every_row_has_no_window_to_warn_of(caplog):
    assert len(replay.AutoTuningIncrementalReleaseFilter(TRADES, initial_size=3).run().table) == 3
    assert not caplog.messages


@pytest.mark.parametrize(
    ("function", "format"),
    [
        (lambda batch: batch.assign(X=1), "pandas"),
        (lambda batch: batch.loc[:, ["Size"]], "pandas"),
        (lambda batch: batch.drop_columns("Sym"), "arrow"),
    ],
)
def test_a_function_for_another_kind_of_frame_is_offered_the_format(function, format):
    assert f"format={format!r}" in refusal_of(lambda trades: trades.map_batches(function))
    assert result_of(lambda trades: trades.map_batches(function, format=format))["Size"].to_list() == [1, 2, 6]


@pytest.mark.parametrize("frame", [TRADES, TRADES.to_pandas(), TRADES.to_arrow()])
def test_one_column_is_no_table(frame):
    with pytest.raises(replay.SourceError, match="is one column, not a table"):
        stepping().add_table(frame["Price"])
    assert stepping().add_table(frame).columns == TRADES.columns


@pytest.mark.parametrize(
    ("method", "name", "offered"),
    [
        ("write_parquet", "x.csv", ".parquet"),
        ("write_parquet", "x.CSV.gz", ".parquet"),
        ("write_csv", "x.parquet", ".csv"),
        ("write_csv", "x.tsv", ".csv"),
        ("write_csv", "x.tsv.gz", ".csv.gz"),
        ("trace", "x.jsonl", ".parquet"),
    ],
)
def test_a_file_named_for_another_format_gets_a_warning(method, name, offered, tmp_path, caplog):
    options = {"level": logging.CRITICAL} if method == "trace" else {}
    for each in (name, f"x{offered}"):
        result_of(lambda trades, each=each: getattr(trades, method)(tmp_path / each, **options))
    (warning,) = caplog.messages
    assert name in warning and offered in warning.partition("End the name in")[2]
    sim = stepping()
    sim.add_table(tmp_path / f"x{offered}")
    assert sim.run().summary().rows == 3


@pytest.mark.parametrize(("zone", "utc_hours"), [("EST", [14, 13, 14]), ("MST", [16, 15, 16])])
def test_a_zone_that_only_sounds_local_is_taken_with_a_warning(zone, utc_hours, caplog):
    def utc_hour(tz):
        sim = stepping()
        table = sim.add_table(pl.DataFrame({"Timestamp": ["2024-07-01 09:30"]}), tz=tz)
        sim.run()
        return table["Timestamp"].dt.convert_time_zone("UTC").dt.hour().item()

    hours = [utc_hour(zone), *map(utc_hour, re.findall(r"'(\w+/[^']+)'", caplog.text))]
    assert hours == utc_hours and len(caplog.messages) == 1
