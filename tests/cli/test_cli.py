import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import replay
from replay.cli import commands
from replay.measure.loading import as_polars

PAGE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
SLOW_QUERY = """
def query(sim):
    print("building")
    timer = sim.view.timer
    rows = sim.add_table("quotes.parquet")
    rows.subscribe(lambda batch: timer.advance(1_000_000 * batch.height))
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def cli(command):
    return CliRunner().invoke(commands, shlex.split(command), catch_exceptions=False)


def assert_fails(result, code, *words):
    assert result.exit_code == code
    (line,) = [line for line in result.stderr.splitlines() if line != "building"]
    assert line.startswith("Error: ") and all(each in line for each in words), line


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python")[0], {})


@pytest.fixture
def slow_query(monkeypatch):
    timer = replay.testing.ManualTimer()
    for module in ("replay.simulation", "replay.trials.capacity"):
        monkeypatch.setattr(f"{module}.SystemTimer", lambda: timer)
    Path("slow.py").write_text(SLOW_QUERY)


@pytest.mark.parametrize("command", "".join(blocks("sh")).splitlines())
@pytest.mark.slow
def test_the_commands_in_the_docs_run(command):
    result = cli(command.removeprefix("replay "))
    assert result.exit_code == 0, result.stderr
    assert result.stdout
    assert all(Path(name).stat().st_size for name in re.findall(r"--(?:stats|report) (\S+)", command))


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "replay", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "capacity", "run", "play"))
    assert not re.search("polars|numba|numpy|pandas", result.stderr)


def test_the_version():
    assert re.fullmatch(r"replay \d+\.\d+\S*\n", cli("--version").stdout)


def test_the_flags_default_as_the_simulation_does():
    Path("settings.py").write_text(
        "import replay\ndef query(sim):\n"
        "    assert sim.settings == replay.AutoTuningSimulation().settings\n"
        "    sim.add_table('quotes.parquet')"
    )
    assert cli("run settings.py").exit_code == 0


def test_the_demo_ends_in_a_measured_verdict(slow_query, monkeypatch):
    monkeypatch.setattr("statistics.mean", lambda prices: replay.simulation.SystemTimer().advance(10**6) or 0)
    shown = cli("demo --quotes 5000 --report demo.html").stdout
    assert re.search(r"\nKeeps up: .* [\d,.]+× the recorded volume.*follow_fair_prices\) at demo.py", shown, re.DOTALL)
    assert "Keeps up" in Path("demo.html").read_text("utf-8")


def test_json_is_all_that_goes_to_standard_output(slow_query):
    result = json.loads(cli("run slow.py --json --max-lag 2s").stdout)
    assert result["summary"]["rows"] == 50_000
    assert result["capacity"]["max_lag_nanos"] == 2 * 10**9 and result["capacity"]["max_speed"] > 1
    assert result["capacity"]["busiest_start"].startswith("2024-03-01T09:")
    assert result["profile"][0]["Line"] == "slow.py:6"


def test_require_speed_sets_the_exit_code_after_the_files_are_written(slow_query):
    assert cli("run slow.py --require-speed 10").exit_code == 0
    assert_fails(cli("run slow.py --require-speed 5000 --stats cycles.csv"), 3, "5,000×")
    assert as_polars("cycles.csv")["CycleRows"].sum() == 50_000
    assert_fails(cli("run slow.py --require-speed 1 --time-limit 10ms"), 4, "time_limit")


def test_the_gate_is_a_trial_at_the_runs_volume(slow_query):
    window = "--start '2024-03-01 09:30' --end '2024-03-01 09:31' --no-history --require-speed 1"
    gate = json.loads(cli(f"run slow.py {window} --volume 3 --new-keys Sym --json").stdout)["gate"]
    assert gate["passed"] and (gate["trials"][0]["Speed"], gate["trials"][0]["Volume"]) == (1, 3)
    assert_fails(cli(f"run slow.py {window} --volume 100"), 3, "falls behind at 2024-03-01 09:30")


def test_the_gate_fails_growth_that_a_forecast_cannot_see(slow_query):
    Path("growing.py").write_text(
        "calls = []\ndef query(sim):\n"
        "    table = sim.add_table('quotes.parquet').subscribe(calls.append)\n"
        "    table.subscribe(lambda batch: sim.view.timer.advance(1e6 * len(calls)))"
    )
    assert_fails(cli("run growing.py --require-speed 100"), 3, "grows with the number of calls")


def test_capacity_prints_json_and_writes_a_report_before_its_gate(slow_query):
    result = cli("capacity slow.py --json --report verdict.html --require-headroom 1000 --time-limit 30s")
    assert_fails(result, 3, "1,000× the recorded volume")
    verdict = json.loads(result.stdout)["capacity"]
    assert verdict["measured"] and verdict["keeps_up"] and 10 < verdict["headroom"] < 1000
    assert verdict["trials"][0]["Volume"] == 1 and verdict["bottleneck_line"] == "slow.py:6"
    assert "Keeps up" in Path("verdict.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "code"), [("--require-headroom 2", 0), ("--require-headroom 2 --time-limit 10ms", 4)]
)
def test_require_headroom_passes_only_what_was_measured(slow_query, flags, code):
    assert cli(f"capacity slow.py --end '2024-03-01 09:35' {flags}").exit_code == code


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def query(sim:\n", ["bad.py:1", "SyntaxError"]),
        ("import os\nimport not_there", ["bad.py:2: import not_there", "ModuleNotFoundError"]),
        ("x = 1", ["no function query(sim)"]),
        ("def query(): ...", ["TypeError", "query()"]),
        ("def query(sim): ...", ["added no table"]),
        ("def query(sim):\n  raise SystemExit(0)", ["bad.py:2"]),
        ("def query(sim):\n  sim.add_table('nowhere.csv')", ["bad.py:2", "nowhere.csv"]),
        ("def query(sim):\n  sim.add_table('quotes.parquet').where('Bdi > 0')", ["bad.py:2", "'Bid'"]),
        (
            "def f(batch):\n  1 / 0\ndef query(sim):\n  sim.add_table('trades.csv').subscribe(f)",
            ["bad.py:2: 1 / 0"],
        ),
        ("def query(sim):\n  sim.add_table('trades.csv').subscribe(int)", ["TypeError", "bad.py:2"]),
    ],
)
def test_an_error_in_the_query_is_one_line_with_its_place(code, words):
    Path("bad.py").write_text(code)
    assert_fails(cli("run bad.py"), 1, *words)


def test_the_traceback_is_there_on_request():
    Path("bad.py").write_text("1 / 0")
    assert "Traceback" in cli("run bad.py --traceback").stderr


def test_a_query_imports_its_neighbours_and_skips_its_main_block():
    Path("job").mkdir()
    Path("job/neighbour_of_query.py").write_text("PATH = 'quotes.parquet'")
    Path("job/q.py").write_text(
        "from neighbour_of_query import PATH\ndef query(sim): sim.add_table(PATH)\nif __name__ == '__main__': 1 / 0"
    )
    assert "50,000" in cli("run job/q.py").stdout


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("run missing.py", "missing.py"),
        ("run query.py --target-cycle 100", "--target-cycle"),
        ("run query.py --speed 0", "--speed"),
        ("run query.py --require-speed nan", "--require-speed"),
        ("run query.py --start soon", "start"),
        ("run query.py --stats nowhere/cycles.csv", "nowhere"),
        ("run query.py --stats query.py", "different files"),
        ("run query.py --volume 0", "--volume"),
        ("capacity query.py --time-limit 60", "--time-limit"),
        ("capacity query.py --report query.py", "different files"),
        ("play", "FILE"),
        ("play trades.csv --unit s --unit ms", "once for each"),
        ("play trades.csv --reader-options delim", "dictionary"),
        ("rnu", "rnu"),
    ],
)
def test_wrong_usage_is_one_line(command, word):
    assert_fails(cli(command), 2, word)


@pytest.mark.parametrize("flag", ["--stats", "--report"])
def test_an_output_never_replaces_a_source(flag):
    assert_fails(cli(f"run query.py {flag} quotes.parquet"), 1, "sources")
    assert pl.read_parquet("quotes.parquet").height == 50_000


def test_ctrl_c_finishes_the_sinks_and_shows_how_far_it_got():
    Path("stopped.py").write_text(
        "import signal\ndef query(sim):\n"
        "    rows = sim.add_table('quotes.parquet').write_parquet('out.parquet')\n"
        "    rows.subscribe(lambda batch: signal.raise_signal(signal.SIGINT))"
    )
    result = cli("run stopped.py")
    assert result.exit_code == 130 and "so far" in result.stderr
    assert 0 < pl.read_parquet("out.parquet").height < 50_000


@pytest.mark.parametrize("command", ["run", "capacity"])
@pytest.mark.parametrize("file", ["quotes.parquet", "trades.csv"])
def test_data_in_place_of_a_query_is_sent_to_play(command, file):
    assert_fails(cli(f"{command} {file}"), 2, "query(sim)", f"replay play {file}")
    assert cli(f"play {file}").stdout.startswith('{"table"')


def test_a_file_that_is_not_text_is_named():
    Path("query.py").write_bytes(b"\0")
    assert_fails(cli("run query.py"), 1, "query.py", "null bytes")


def test_the_memory_budget_names_its_unit():
    Path("small.py").write_text("def query(sim): sim.add_table('trades.csv')")
    assert_fails(cli("run small.py --memory-budget 1GB"), 2, "whole number of bytes")
    assert cli("run small.py --memory-budget 1000000000").exit_code == 0
