"""History in bounded memory, sinks and traces."""

import gc
import logging
import subprocess
import sys
import weakref

import numpy as np
import polars as pl
import pytest
from helpers import at, counting, stepping

import replay

READERS = {"parquet": pl.read_parquet, "csv": pl.read_csv}


@pytest.fixture(scope="module")
def long_frame():
    rows = np.arange(700_000)
    return pl.DataFrame(
        {"Timestamp": pl.Series(rows * 10**6).cast(pl.Datetime("ns", "UTC")), "N": rows, "Key": rows % 3}
    )


def test_spilled_history_reads_back_whole(long_frame, tmp_path):
    long_frame.write_parquet(tmp_path / "rows.parquet", row_group_size=50_000)
    sim = stepping("33s", memory_budget=1_000_000)
    table = sim.add_table(tmp_path / "rows.parquet")
    doubled, ahead = table.update("N=N*2"), table.raj(table, "Key,Timestamp<Timestamp", "Next=N")
    sim.run()
    assert all(each._history._spilled for each in (table, doubled, ahead))
    assert table.to_polars().equals(long_frame)
    assert doubled.reverse().to_polars().equals(long_frame.with_columns(pl.col("N") * 2).reverse())
    assert ahead.to_polars().equals(long_frame.with_columns(Next=pl.col("N").shift(-3)))

    long_frame.head(5).write_parquet(tmp_path / "rows.parquet")
    with pytest.raises(replay.SourceError, match="has changed"):
        table.to_polars()
    spill_file = doubled._history._file._file._file._file
    del doubled
    gc.collect()
    assert spill_file.closed


def test_rows_of_a_table_that_nobody_holds_are_not_kept():
    sim = stepping()
    between = sim.add_table(counting(5)).update("N=N*2")
    total, history = between.agg_by("sum(N)"), weakref.ref(between._history)
    del between
    sim.run()
    assert history() is None
    assert total.to_polars().item() == 20


def test_keep_rows_trims_snapshots_and_no_answer(long_frame):
    sim = stepping("1s", keep_rows=3)
    table = sim.add_table(long_frame)
    running, bars = table.update_by("Sum=cum_sum(N)"), table.bars("10ms", "First=first(N)")
    total = table.agg_by("sum(N)")
    sim.run()
    expected = long_frame.with_columns(Sum=pl.col("N").cum_sum()).tail(3)
    assert running.to_polars().equals(expected)
    assert running.reverse().to_polars().equals(expected.reverse())
    assert bars.to_polars()["First"].to_list() == [699_970, 699_980, 699_990]
    assert (len(running), total.to_polars().item(), len(sim.statistics)) == (3, expected["Sum"][-1], 700)
    assert sum(page.length for page in running._history.contents().pages) < 250_000
    with pytest.raises(replay.StateError, match="keep_rows"):
        running.where("N > 0")


def test_a_query_built_after_the_run_sees_all_rows(tmp_path):
    sim = stepping()
    table = sim.add_table(counting(5))
    sim.run()
    table.bars("2s", "sum(N)").write_csv(tmp_path / "late.csv")
    assert pl.read_csv(tmp_path / "late.csv")["N"].to_list() == [1, 5, 4]


@pytest.mark.parametrize("kind", READERS)
def test_sinks_write_the_table_and_the_statistics(kind, long_frame, tmp_path):
    sim = stepping("100s")
    table = sim.add_table(long_frame)
    for name, each in {
        "rows": table,
        "none": table.where("N < 0"),
        "statistics": sim.get_statistics_table(),
    }.items():
        getattr(each, f"write_{kind}")(tmp_path / name)
    sim.run()
    assert READERS[kind](tmp_path / "rows")["N"].equals(long_frame["N"])
    assert READERS[kind](tmp_path / "none").shape == (0, 3)
    assert READERS[kind](tmp_path / "statistics")["RowsReleased"].to_list()[-1] in ([700_000], "[700000]")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["none", "rows", "statistics"]


def test_text_and_nanoseconds_survive_csv(tmp_path):
    frame = at(1.000000001, 2, 3, zone="America/New_York", Text=['a,"b"\nc', "", None])
    sim = stepping()
    sim.add_table(frame).write_csv(tmp_path / "out.csv")
    sim.run()
    written = pl.read_csv(tmp_path / "out.csv")
    assert written["Text"].equals(frame["Text"])
    assert written["Timestamp"][0] == "1969-12-31T19:00:01.000000001-0500"


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("ending", ["stop", "subscriber", "operator"])
def test_a_run_that_ends_early_leaves_whole_cycles_and_can_finish_the_file(kind, ending, tmp_path):
    sim, path, ended = stepping("3s"), tmp_path / "out", []
    table = sim.add_table(counting(12))

    def end_once(batch):
        if 5 in batch["N"] and not ended:
            ended.append(sim.stop())
            if ending != "stop":
                raise KeyError
        return batch

    table.map_batches(end_once) if ending == "operator" else table.subscribe(end_once)
    getattr(table, f"write_{kind}")(path)
    if ending == "stop":
        sim.run()
    else:
        with pytest.raises(KeyError):
            sim.run()
    assert READERS[kind](path)["N"].to_list() == list(range(4 if ending == "operator" else 7))
    sim.run()
    assert READERS[kind](path)["N"].to_list() == list(range(12))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    "mishap",
    [
        "table.where('N > 650000').subscribe(lambda batch: len(batch) and os.kill(os.getpid(), signal.SIGKILL))",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))",
    ],
    ids=["killed", "full disk"],
)
def test_an_earlier_file_survives(kind, mishap, long_frame, tmp_path):
    long_frame.write_parquet(tmp_path / "rows.parquet")
    (tmp_path / "out").write_text("earlier")
    program = f"""
import os, resource, signal, replay
sim = replay.AutoTuningSimulation(max_step="20s")
table = sim.add_table("rows.parquet").write_{kind}("out")
{mishap}
sim.run()
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode != 0
    assert (tmp_path / "out").read_text() == "earlier"
    if "RLIMIT" in mishap:
        assert "OutputError: Cannot write" in ended.stderr
        assert "Exception ignored" not in ended.stderr
        assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rows.parquet"]


def test_a_sink_refuses_a_source_a_taken_name_and_a_missing_folder(tmp_path):
    for name in ("in.parquet", "other.parquet"):
        counting(3).write_parquet(tmp_path / name)
    (tmp_path / "link.parquet").symlink_to(tmp_path / "in.parquet")
    sim = stepping()
    table = sim.add_table(tmp_path / "in*.parquet").write_parquet(tmp_path / "other.parquet")
    for name, message in [
        ("link.parquet", "sources"),
        ("other.parquet", "another sink"),
        ("no/out", "folder"),
    ]:
        with pytest.raises(replay.OutputError, match=message):
            table.write_parquet(tmp_path / name)
    with pytest.raises(replay.OutputError, match="sources"):
        sim.add_table(tmp_path / "other.parquet")


def test_a_trace_records_only_while_its_level_is_on(tmp_path, caplog):
    logger = logging.getLogger("traced")
    logger.setLevel(logging.WARNING)
    sim = stepping(logger=logger)
    table = sim.add_table(counting(6)).trace(tmp_path / "on.csv", level=logging.INFO).trace(tmp_path / "off.parquet")
    table.trace(level=logging.INFO)
    for cycle in sim.cycles():
        logger.setLevel(logging.INFO if cycle.index in (0, 2) else logging.WARNING)
    assert pl.read_csv(tmp_path / "on.csv")["N"].to_list() == [2, 4]
    assert not (tmp_path / "off.parquet").exists()
    assert [message[:9] for message in caplog.messages] == ["1 rows at"] * 2
    assert not logging.getLogger("replay").handlers


@pytest.mark.parametrize("kind", READERS)
def test_a_run_that_is_left_unfinished_saves_its_cycles_but_spares_a_newer_file(kind, tmp_path):
    def begun(name):
        sim = stepping()
        getattr(sim.add_table(counting(9)), f"write_{kind}")(tmp_path / name)
        sim.step()
        return sim

    left, overtaken, resumed = begun("left"), begun("overtaken"), begun("resumed").stop()
    for name in ("overtaken", "resumed"):
        (tmp_path / name).write_text("newer")
    with pytest.raises(replay.OutputError, match="changed or moved"):
        resumed.run()
    del left, overtaken, resumed
    gc.collect()
    assert READERS[kind](tmp_path / "left")["N"].to_list() == [0, 1]
    assert [(tmp_path / name).read_text() for name in ("overtaken", "resumed")] == ["newer"] * 2
    assert READERS[kind](tmp_path / "overtaken.unfinished")["N"].to_list() == [0, 1]
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_compressed_csv_replays_again(suffix, long_frame, tmp_path):
    sim, path = stepping("100s"), tmp_path / f"out.csv.{suffix}"
    sim.add_table(long_frame[:200_000]).write_csv(path)
    sim.run()
    again = replay.AutoTuningSimulation()
    table = again.add_table(path)
    again.run()
    assert table["N"].equals(long_frame["N"][:200_000])
