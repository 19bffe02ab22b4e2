import datetime
import decimal
import subprocess
import sys

import polars as pl
import pytest
from helpers import counting, stepping
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from polars.testing import assert_series_equal

import replay
from replay.testing import ManualTimer

MARKUP = "<i>a&b</i>"


def replayed(rows=30, name="ticks", **columns):
    sim = replay.AutoTuningSimulation(timer=ManualTimer())
    times = (pl.int_range(rows, eager=True) * 10**9 + 1).cast(pl.Datetime("ns", "UTC"))
    return sim, sim.add_table(pl.DataFrame({"Timestamp": times, **columns}), name=name)


def test_a_table_shows_its_origin_size_and_newest_rows():
    sim, table = replayed(Price=range(1000, 1030))
    cheap = table.where("Price < 1025")
    assert repr(cheap).startswith("ticks → where(Price < 1025): 0 rows\n")
    sim.run()
    assert repr(cheap).startswith("ticks → where(Price < 1025): 25 rows, 10 shown\n┌")
    for form in (repr(cheap), cheap._repr_html_()):
        assert "1015" in form
        assert "1024" in form
        assert "1014" not in form


def test_a_long_query_is_named_by_its_source_and_last_steps():
    table = replayed()[1].head(9).head(8).head(7).head(6).head(5)
    assert repr(table).startswith("ticks → … → head(7) → head(6) → head(5): ")


def test_html_keeps_every_kind_of_value_readable():
    sim, table = replayed(
        1,
        Large=[2**62 + 1],
        Sum=[0.1 + 0.2],
        Single=pl.Series([0.1], dtype=pl.Float32),
        Missing=[None],
        Exact=[decimal.Decimal("1.50")],
        Wait=[datetime.timedelta(seconds=90)],
        Levels=[[1, 2]],
        Raw=[b"\xff"],
        Long=["x" * 500],
    )
    sim.run()
    page = table._repr_html_()
    for value in (2**62 + 1, 0.3, 0.1, "null", "1.50", "1m 30s", "[1, 2]", "x" * 79 + "…"):
        assert f">{value}<" in page
    assert "00:00:00.000000001" in page


def test_a_simulation_shows_its_state_and_progress():
    sim, _ = replayed()
    assert repr(sim) == "AutoTuningSimulation: ready\n  ticks: 0 of 30 rows"
    sim.run()
    for form in (repr(sim), sim._repr_html_()):
        assert "complete" in form
        assert "30 of 30 rows" in form
        assert "1970-01-01 00:00:29+00:00" in form


def test_names_and_values_are_escaped():
    sim = replay.AutoTuningSimulation()
    frame = pl.DataFrame({"Timestamp": [datetime.datetime(2024, 1, 1), None], MARKUP: MARKUP})
    table = sim.add_table(frame, name=MARKUP, on_null="drop")
    sim.run()
    for shown, count in ((table, 3), (sim, 1), (sim.summary(), 1)):
        assert shown._repr_html_().count("&lt;i&gt;a&amp;b&lt;/i&gt;") == count
        assert "<i>" not in shown._repr_html_()


def test_columns_are_series_and_complete_on_tab():
    sim, table = replayed(3, Price=[1, 2, 3])
    newest_first = table.reverse()
    sim.run()
    assert_series_equal(newest_first["Price"], pl.Series("Price", [3, 2, 1]))
    assert "Price" in table
    assert "Size" not in table
    with pytest.raises(replay.QueryError, match="Did you mean 'Price'"):
        table["price"]
    completer = IPCompleter(InteractiveShell, {"table": table}, use_jedi=False)
    with provisionalcompleter():
        assert [each.text for each in completer.completions('table["Pr', 9)] == ["Price"]


def test_a_plain_run_and_its_text_load_no_heavy_library():
    script = """
import sys, replay
sim = replay.AutoTuningSimulation(progress=True)
quotes, trades = map(sim.add_table, replay.sample_market(1000, 200))
joined = quotes.aj(trades, "Sym,Timestamp")
repr(sim.run()), repr(joined), repr(sim.summary())
print(sorted({"matplotlib", "IPython", "ipywidgets", "pandas"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "[]\n"


def test_a_summary_reads_well_from_the_start():
    sim = stepping()
    sim.add_table(counting(5))
    assert str(sim.summary()).split() == ["Rows:", "none", "yet"]
    sim.step()
    assert "in 1 cycle so far" in str(sim.summary())
