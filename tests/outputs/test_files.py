"""A good output is replaced only by a good output."""

import csv
import errno
import gc
import os
import random
import stat
import subprocess
import sys
from contextlib import suppress

import polars as pl
import pytest
from helpers import at, counting, stepping

import replay
from replay.outputs import output_files, partial_files, spill
from replay.run import loop

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")


def writing(path, rows=6):
    sim = stepping()
    return sim, sim.add_table(counting(rows)).write_csv(path)


def numbers(path):
    return pl.read_csv(path)["N"].to_list()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    return tmp_path / "out.csv"


@pytest.mark.parametrize("error", [KeyError, SystemExit])
@pytest.mark.parametrize("row", [0, 3])
def test_a_failed_run_leaves_its_rows_beside_the_file_and_can_still_replace_it(path, row, error):
    sim, table = writing(path)
    failures = [error]

    def fail(batch):
        if failures and row in batch["N"]:
            raise failures.pop()
        return batch

    table.map_batches(fail)
    with pytest.raises(error) as caught:
        sim.run()
    sim.stop()
    beside = path.with_name("out.csv.unfinished")
    assert (path.read_text(), numbers(beside)) == ("earlier", list(range(row)))
    assert str(beside) in caught.value.__notes__[-1]
    assert str(beside) in str(sim.summary())
    sim.run()
    assert (numbers(path), list(path.parent.iterdir()), sim.summary().notes) == (list(range(6)), [path], ())


def test_a_loop_replaces_the_file_after_break_but_not_after_an_error_in_its_body(path, caplog):
    with suppress(KeyError):
        for _ in writing(path)[0].cycles():
            raise KeyError
    assert path.read_text() == "earlier"
    assert "out.csv.unfinished" in caplog.text
    for _ in enumerate(writing(path)[0].cycles()):
        break
    assert numbers(path) == [0, 1]


def test_a_run_that_never_began_or_was_dropped_replaces_nothing(path, caplog):
    writing(path)[0].stop()
    writing(path)[0].step()
    gc.collect()
    assert (path.read_text(), numbers(f"{path}.unfinished")) == ("earlier", [0, 1])
    assert "out.csv.unfinished" in caplog.text


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_of_two_runs_the_one_that_began_later_has_the_file(path, first_to_end):
    new, old = writing(path, 9)[0], writing(path, 5)[0]
    old.step()
    new.step()
    for sim in (old, new)[:: 1 - 2 * first_to_end]:
        sim.run()
    assert numbers(path) == list(range(9))
    if first_to_end:
        assert "is newer than this run" in str(old.summary())
        assert numbers(f"{path}.unfinished") == list(range(5))


@on_posix
def test_pipes_and_devices_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    sim, table = writing(tmp_path / "out.csv")
    for write in (table.write_csv, table.write_parquet, table.trace, sim.report):
        with pytest.raises(replay.OutputError, match="pipe or a device"):
            write(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@on_posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_no_file_is_open_to_more_people_than_its_target(path, mode, monkeypatch):
    monkeypatch.setattr(output_files, "_BUFFERED_ROWS", 1)
    path.chmod(mode)
    sim, _ = writing(path)
    sim.step()
    [partial] = path.parent.glob(".*.partial")
    assert stat.S_IMODE(partial.stat().st_mode) & ~mode == 0
    sim.run()
    assert stat.S_IMODE(path.stat().st_mode) == mode


@on_posix
def test_the_next_run_clears_the_partial_file_of_a_killed_process_but_not_of_a_live_one(path):
    program = """
import replay
sim = replay.AutoTuningSimulation(min_step="8h")
sim.add_table(replay.sample_market(200_000, 0)[0]).write_parquet("other.parquet")
sim.step()
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=path.parent, **pipes) as other:
        other.stdout.readline()
        writing(path)[0].run()
        left_while_alive = list(path.parent.glob(".*.partial"))
        other.kill()
    assert len(left_while_alive) == 1
    writing(path)[0].run()
    assert list(path.parent.iterdir()) == [path]


RUN = [
    "=1+1",
    "@SUM(1,1)",
    '+HYPERLINK("x")',
    "-2+3+cmd|' /C calc'!A0",
    "\t=1",
    "\tSUM(1)",
    "-1+\nsum (A1)",
    "+[a]b!A1",
]
PLAIN = ["@ TI", "@", "-", "+1", "-5 (late)", "@F", "a=b", "f(x)", "+44 (0) 20", "-wow!"]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(RUN + PLAIN)], ids=["text", "category", "enum"])
def test_a_spreadsheet_runs_no_text_unless_it_is_written_verbatim(tmp_path, dtype):
    texts, sim = RUN + PLAIN, stepping()
    table = sim.add_table(at(*range(len(texts)), **{"=A1": pl.Series(texts, dtype=dtype), "'=A1": -1}))
    table.write_csv(tmp_path / "safe").write_csv(tmp_path / "verbatim", verbatim=True)
    sim.run()
    for name, mark in {"safe": "'", "verbatim": ""}.items():
        with open(tmp_path / name, newline="") as file:
            _, written, signs = zip(*csv.reader(file), strict=True)
        assert list(written) == [mark + text for text in ["=A1", *RUN]] + PLAIN
        assert set(signs) == {"'=A1", "-1"}


class Disk:
    """Fails the write of a given number, after a part of its bytes has arrived."""

    def __init__(self, monkeypatch):
        self.writes, self.fails_at = 0, None
        for owner, name, file_of in [
            (pl.DataFrame, "write_ipc", lambda frame, file: file),
            (pl.DataFrame, "write_csv", lambda frame, file=None: file),
            (output_files.ParquetFile, "_write", lambda output, file, frame: file),
            (output_files.ParquetFile, "_begin", lambda output, file, earlier: file),
            (partial_files.PartialFile, "__init__", None),
            (spill.tempfile, "TemporaryFile", None),
            (os, "fsync", None),
            (partial_files.Path, "replace", None),
        ]:
            monkeypatch.setattr(owner, name, self.failing(getattr(owner, name), file_of))

    def failing(self, write, file_of):
        def counted(*arguments, **options):
            file = file_of and file_of(*arguments)
            self.writes += file_of is None or file is not None
            if self.writes == self.fails_at:
                self.fails_at = None
                if file:
                    file.write(b"half" * 5000)
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*arguments, **options)

        return counted


@pytest.mark.parametrize("seed", range(3))
def test_whichever_write_fails_its_advice_gives_the_whole_answer_and_earlier_files_are_intact(
    seed, tmp_path, monkeypatch
):
    rng, disk = random.Random(seed), Disk(monkeypatch)
    rows, step, until = counting(rng.randint(9, 14)), f"{rng.randint(2, 4)}s", f"1970-01-01 00:00:0{rng.randint(1, 7)}"
    monkeypatch.setattr(output_files, "_BUFFERED_ROWS", rng.randint(1, 5))
    monkeypatch.setattr(loop, "_TIDY_EVERY_ROWS", rng.randint(1, 5))
    readers = {tmp_path / "out.csv": pl.read_csv, tmp_path / "out.parquet": pl.read_parquet}
    doubled, advice = [2 * number for number in rows["N"]], set()

    def built():
        sim = stepping(step, memory_budget=0)
        table = sim.add_table(rows).update("N=N*2")
        return sim, table.write_csv(tmp_path / "out.csv").write_parquet(tmp_path / "out.parquet")

    built()[0].run(until=until).run()
    for failing in range(1, disk.writes + 1):
        for path in readers:
            path.write_text("earlier")
        disk.writes, disk.fails_at = 0, failing
        sim, table = built()
        with pytest.raises(replay.OutputError, match="No space left") as caught:
            sim.run(until=until).run()
        assert sim.state == "failed"
        for path, read in readers.items():
            if path.read_bytes() != b"earlier":
                assert (written := read(path)["N"].to_list()) == doubled[: len(written)]
                assert len(written) > int(until[-1])
        advice.add(can_go_on := "call run() again" in str(caught.value))
        if not can_go_on:
            assert "run a new simulation" in str(caught.value)
            with pytest.raises(replay.OutputError):
                sim.run()
            sim, table = built()
        assert sim.run().state == "complete"
        assert [table["N"].to_list(), *(read(path)["N"].to_list() for path, read in readers.items())] == [doubled] * 3
        assert not list(tmp_path.glob(".*.partial"))
    assert advice == {True, False}


@on_posix
def test_a_run_goes_on_after_a_real_limit_cut_a_spill_short(tmp_path):
    program = """
import resource, replay
rows = replay.sample_market(450_000, 0)[0]
sim = replay.AutoTuningSimulation(memory_budget=0, min_step="1h")
table = sim.add_table(rows).update("Bid=Bid*1")
for limit in (100_000, 13_000_000, resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        sim.run()
    except replay.OutputError:
        print("full")
print(table.to_polars().equals(rows))
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert ended.stdout.split() == ["full", "full", "True"], ended.stderr
