import errno
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from test_cli import assert_fails, cli
from workloads import MS, at_nanos, evenly

from replay.cli import commands, failures, playback
from replay.sources.opening import open_recording
from replay.testing import ManualTimer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def played(command):
    result = cli(f"play {command}")
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout_bytes.splitlines()]


def recorded(frame):
    return open_recording(frame, name="rows", fallback_name="")


class Reader(io.BytesIO):
    """Notes when each line came, and takes `delay` over each write."""

    def __init__(self, delay=0):
        self.timer, self.delay, self.millis = ManualTimer(), delay, []

    def write(self, data):
        self.millis += [self.timer.monotonic_ns() / MS] * bytes(data).count(b"\n")
        self.timer.advance(self.delay)
        return super().write(data)

    def play(self, recording, speed=None, skip_gaps=False):
        playback.write_lines({"rows": recording}, self, speed=speed, skip_gaps=skip_gaps, timer=self.timer)
        return self.millis


@pytest.mark.parametrize("piece_bytes", [1, 200, 10**6])
def test_rows_come_by_time_then_table_then_row(piece_bytes, monkeypatch):
    monkeypatch.setattr(playback, "_PIECE_BYTES", piece_bytes)
    rng, expected = np.random.default_rng(0), []
    for name, unit, rows in [("a", "ns", 150), ("b", "ms", 90), ("c", "us", 0), ("d", "us", 40)]:
        millis = rng.integers(0, 30, rows).tolist()
        frame = at_nanos(np.array(millis) * MS).cast(pl.Datetime(unit)).with_row_index(name)
        frame.write_parquet(f"{name}.parquet")
        expected += [(time, name, row) for row, time in enumerate(millis)]
    lines = played("a.parquet b.parquet c.parquet d.parquet")
    assert [(line["table"], line["row"][line["table"]]) for line in lines] == [each[1:] for each in sorted(expected)]


def test_values_and_awkward_names_survive():
    columns = {"table": "x\ny", "row": 2**62 + 1, "^.*$": Decimal("1.50"), "*": b"\x00", "List": [1, None]}
    times = at_nanos([1_700_000_000_123_456_789]).cast(pl.Datetime("ns", "Asia/Tokyo"))
    times.hstack(pl.DataFrame({name: [value] for name, value in columns.items()})).write_parquet("t.parquet")
    row = {"Timestamp": "2023-11-15T07:13:20.123456789+09:00", **columns, "^.*$": "1.50", "*": "AA=="}
    assert played("t.parquet --name 'say \"hi\"'") == [{"table": 'say "hi"', "row": row}]


def test_nested_bytes_are_refused():
    evenly(1).with_columns(Blobs=pl.Series([[b"a"]])).write_parquet("t.parquet")
    assert_fails(cli("play t.parquet"), 1, "'Blobs'", "--columns")


def test_options_go_to_each_file_and_the_window_is_inclusive():
    Path("a.csv").write_text("t,N\n1,1\n3,3\n5,5\n")
    Path("b.jsonl").write_text('{"at":2000,"N":2}\n{"at":4000,"N":4}\n')
    lines = played(
        "a.csv b.jsonl --ts-column t --ts-column at --unit s --unit ms --tz UTC"
        " --start '1970-01-01 00:00:02' --end '1970-01-01 00:00:04'"
    )
    assert [(line["table"], line["row"]["N"]) for line in lines] == [("b", 2), ("a", 3), ("b", 4)]


def test_files_of_one_name_are_tagged_with_their_paths():
    for name in ("a", "b"):
        Path(name).mkdir()
        evenly(1).write_parquet(f"{name}/day.parquet")
    assert [line["table"] for line in played("a/day.parquet b/day.parquet")] == [
        "a/day.parquet",
        "b/day.parquet",
    ]
    assert_fails(cli("play a b --name same"), 2, "same tag")


def test_errors_name_flags():
    evenly(1).write_parquet("naive.parquet")
    evenly(1).cast(pl.Datetime("ns", "UTC")).write_parquet("zoned.parquet")
    assert_fails(cli("play naive.parquet zoned.parquet"), 1, "--tz 'UTC'")
    assert_fails(cli("play missing.csv"), 1, "missing.csv")


def test_each_row_is_written_when_it_is_due():
    rows = recorded(at_nanos(10**18 + np.array([0, 0, 500, 600, 90_000, 90_100]) * MS))
    assert Reader().play(rows) == [0] * 6
    assert Reader().play(rows, speed=10) == [0, 0, 50, 60, 9000, 9010]
    assert Reader().play(rows, speed=10, skip_gaps=True) == [0, 0, 50, 60, 60, 70]


def test_a_slow_reader_delays_rows_without_shifting_the_schedule():
    rows = recorded(at_nanos(np.array([0, 10, 20, 1000]) * MS))
    assert Reader(delay=300 * MS).play(rows, speed=1) == [0, 300, 300, 1000]


@pytest.mark.parametrize("speed", [None, 1])
def test_reading_stays_just_ahead_of_writing(speed):
    reader, frame, leads = Reader(), evenly(100), []

    def frames():
        for read, piece in enumerate(frame.iter_slices(1)):
            leads.append(read - len(reader.millis))
            yield piece

    assert len(reader.play(replace(recorded(frame), frames=frames), speed)) == 100
    assert max(leads) <= 3


@pytest.mark.parametrize(
    ("ending", "code", "message"), [("close", 0, b""), ("interrupt", 130, b"Error: Interrupted.\n")]
)
def test_a_closed_pipe_and_ctrl_c_end_it_cleanly(ending, code, message):
    evenly(100_000).write_parquet("t.parquet")
    with subprocess.Popen(
        [sys.executable, "-m", "replay", "play", "t.parquet"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert json.loads(process.stdout.readline())["table"] == "t"
        if ending == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert (process.stderr.read(), process.wait()) == (message, code)


def test_a_loop_keeps_rising_across_tables_until_the_reader_leaves():
    at_nanos(np.array([0, 30]) * MS).cast(pl.Datetime("ms")).write_parquet("a.parquet")
    at_nanos(np.array([10, 40]) * MS).write_parquet("b.parquet")
    evenly(0).write_parquet("empty.parquet")
    command = [sys.executable, "-m", "replay", "play", "a.parquet", "b.parquet", "empty.parquet", "--loop"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        lines = [json.loads(line) for line in islice(process.stdout, 12)]
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    millis = [np.datetime64(line["row"]["Timestamp"], "ms").astype(int) for line in lines]
    assert millis == [lap * 54 + each for lap in range(3) for each in (0, 10, 30, 40)]  # 40 ms and a third, rounded up
    assert "".join(line["table"] for line in lines) == "ab" * 6


def test_a_loop_ends_with_no_rows_and_before_times_would_wrap():
    evenly(0).write_parquet("empty.parquet")
    assert played("empty.parquet --loop") == []
    at_nanos([0, 3 * 10**18]).write_parquet("long.parquet")
    result = cli("play long.parquet --loop")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 4)
    assert "--start and --end" in result.stderr


def test_volume_copies_rows_and_gives_the_copies_new_keys():
    evenly(2).with_columns(Sym=pl.Series(["A", "B"])).write_parquet("t.parquet")

    def symbols(flags):
        return [line["row"]["Sym"] for line in played(f"t.parquet {flags}")]

    assert symbols("--volume 2") == ["A", "A", "B", "B"]
    assert symbols("--volume 2 --new-keys Sym") == ["A", "A~2", "B", "B~2"]
    assert len(symbols("--volume 0.5")) == 1
    assert_fails(cli("play t.parquet --volume 2 --new-keys Sim"), 2, "--new-keys", "'Sym'")


@pytest.mark.parametrize("command", ["play t.parquet", "run query.py"])
def test_a_start_after_the_end_is_wrong_usage(command):
    evenly(2).write_parquet("t.parquet")
    Path("query.py").write_text("def query(sim): sim.add_table('t.parquet')")
    assert_fails(cli(f"{command} --start '2024-03-01 10:00' --end '2024-03-01 09:00'"), 2, "after end")


@pytest.mark.parametrize("code_page", ["cp932", "cp1251"])
def test_output_survives_a_code_page_that_lacks_its_signs(code_page):
    evenly(2).write_parquet("t.parquet")
    Path("query.py").write_text("def query(sim): sim.add_table('t.parquet'); print(chr(181), chr(215))")
    command = [sys.executable, "-m", "replay", "run", "query.py", "--stats", "stats.csv"]
    ended = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": code_page})
    assert "Rows per second" in ended.stdout.decode(code_page), ended.stderr
    assert Path("stats.csv").exists()


def test_on_windows_a_glob_stays_one_table_and_an_invalid_argument_is_a_closed_pipe(monkeypatch, capsysbinary):
    for name in "ab":
        evenly(1).write_parquet(f"{name}.parquet")
    monkeypatch.setattr(sys, "argv", ["replay", "play", "*.parquet"])
    monkeypatch.setattr("click.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    commands.main(standalone_mode=False)
    assert len({json.loads(line)["table"] for line in capsysbinary.readouterr().out.splitlines()}) == 1
    monkeypatch.setattr(failures, "sys", SimpleNamespace(platform="win32"))
    assert failures.is_closed_pipe(OSError(errno.EINVAL, "Invalid argument"))
    assert not failures.is_closed_pipe(OSError(errno.EINVAL, "Invalid argument", "a?.csv"))


def test_a_failed_query_says_where_its_rows_are():
    evenly(2).write_parquet("t.parquet")
    Path("out.csv").write_text("earlier")
    Path("query.py").write_text(
        "def query(sim): sim.add_table('t.parquet').write_csv('out.csv').subscribe(lambda _: 1/0)"
    )
    assert_fails(cli("run query.py"), 1, "query.py:1", "out.csv.unfinished")
    assert Path("out.csv").read_text() == "earlier"


def test_a_paced_pipe_says_when_it_fell_behind():
    for delay, warnings in ((0, 0), (400 * MS, 2)):
        reader, said = Reader(delay), []
        tables = {"rows": recorded(evenly(10, 100 * MS))}
        playback.write_lines(tables, reader, speed=1, skip_gaps=False, timer=reader.timer, warn=said.append)
        assert len(said) == warnings
    assert "Fell behind the schedule by up to 700 ms" in said[1]


@pytest.mark.parametrize("speed", [[], ["--speed", "1000"]])
def test_exec_feeds_the_program_what_a_pipe_would_get(speed):
    evenly(300, 100 * MS).write_parquet("a.parquet")
    evenly(200, 70 * MS).write_parquet("b.parquet")
    Path("copy.py").write_text(
        "with open('got', 'w') as got:\n  for line in open(0): got.write(line); print(flush=True)"
    )
    arguments = ["play", "a.parquet", "b.parquet", *speed, "--exec", f'"{sys.executable}" -P copy.py']
    result = CliRunner().invoke(commands, arguments)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "500 rows done" in result.stderr and f"row was {'due' if speed else 'sent'}: median" in result.stderr
    assert Path("got").read_text() == cli("play a.parquet b.parquet").stdout


def test_exec_fails_with_the_program():
    evenly(300, 100 * MS).write_parquet("a.parquet")
    result = CliRunner().invoke(commands, ["play", "a.parquet", "--exec", f'"{sys.executable}" -c "input(); print()"'])
    assert result.exit_code == 1 and "exited with code 0" in result.stderr and " 1 of the " in result.stderr


@pytest.mark.parametrize("flags", [["--group", "g"], ["--exec", "a | b"], ["--exec", "a", "--kafka", "b"]])
def test_flags_that_do_not_fit_are_refused(flags):
    evenly(3, MS).write_parquet("a.parquet")
    assert CliRunner().invoke(commands, ["play", "a.parquet", *flags]).exit_code == 2


@pytest.mark.parametrize(
    ("window", "lines"), [("--start 1971-01-01", 0), ("--end 1969-01-01", 0), ("--end 1971-01-01", 3)]
)
def test_a_window_with_no_rows_is_reported(window, lines):
    evenly(3).write_parquet("rows.parquet")
    result = cli(f"play rows.parquet {window}")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, lines)
    assert result.stderr.startswith("No row of 'rows'") == (not lines)
