"""Sources that change, fail or are aimed at, and temporary files."""

import errno
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from helpers import collected, counting, stepping

from replay.errors import ReplayError, SourceError
from replay.sources import feed, inputs, sharing, sorting, spool
from replay.sources.formats import text
from replay.sources.opening import read_whole


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_FRAME_ROWS", 10)
    monkeypatch.setattr(feed, "LOOKAHEAD_BYTES", 1)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 600)
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)


@pytest.mark.parametrize("cycles", [0, 3])
@pytest.mark.parametrize("suffix", ["parquet", "ipc"])
def test_a_replaced_file_is_noticed_before_its_rows_are_used(tmp_path, small, suffix, cycles):
    def save(frame, path):
        options = {"row_group_size": 10} if suffix == "parquet" else {"record_batch_size": 10}
        getattr(frame, f"write_{suffix}")(path, **options)
        return path

    sim = stepping("5s")
    seen = collected(sim.add_table(path := save(counting(200), tmp_path / f"t.{suffix}")), "N")
    for _ in range(cycles):
        sim.step()
    save(counting(200).with_columns(N=-1), tmp_path / "new").replace(path)
    with pytest.raises(SourceError, match="has changed since add_table"):
        sim.run()
    assert all(number >= 0 for batch in seen for number in batch)


WRAPPERS = {
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "Arrow": pa.table,
    "dataset": lambda columns: pyarrow.dataset.dataset(pa.table(columns)),
    "pandas": lambda columns: pd.DataFrame(columns, copy=False),
    "DuckDB": lambda columns: duckdb.from_arrow(pa.table(columns)),
    "array": lambda columns: pl.DataFrame(columns | {"P": columns["P"].reshape(-1, 1)}),
    "struct": lambda columns: pl.DataFrame(columns).with_columns(pl.struct("P")),
}


@pytest.mark.parametrize("rows", [1, 600_000])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_writing_to_an_array_behind_a_source_has_no_effect(wrapper, rows):
    sim, times, prices = stepping("1h"), np.arange(rows).astype("datetime64[ms]"), np.ones(rows)
    source = WRAPPERS[wrapper]({"Timestamp": times, "P": prices})
    table, whole = sim.add_table(source), read_whole(source)
    times[rows // 3], prices[rows // 3] = np.datetime64(-1, "ms"), -1
    sim.run()
    prices[rows // 2] = -1
    for frame in table.to_polars(), whole:
        assert np.array_equal(frame["Timestamp"].dt.epoch("ms"), np.arange(rows))
        assert (frame["P"].to_numpy() == 1).all()


@pytest.mark.parametrize("wrapper", ["polars", "Arrow", "pandas"])
@pytest.mark.parametrize("write", [lambda array: array.__setitem__(3, -1), np.ndarray.sort], ids=["one row", "sorted"])
def test_writing_behind_a_large_frame_is_an_error_unless_it_was_copied(wrapper, write, monkeypatch, tmp_path):
    monkeypatch.setattr(sharing, "_MOST_COPIED_BYTES", 0)

    def added():
        sim, prices = stepping(), np.arange(5.0)[::-1].copy()
        source = WRAPPERS[wrapper]({"Timestamp": np.arange(5).astype("datetime64[ms]"), "P": prices})
        return sim, prices, sim.add_table(source, name="ticks")

    refused = nullcontext() if wrapper == "pandas" else pytest.raises(SourceError, match=r"'ticks'.*'P'.*written to")
    sim, prices, table = added()
    sim.run()
    assert np.shares_memory(table["P"].to_numpy(), prices) == (wrapper != "pandas")
    write(prices)
    with refused:
        assert table["P"].to_list() == [4, 3, 2, 1, 0]

    sim, prices, table = added()
    (path := tmp_path / "out.csv").write_text("earlier")
    table.write_csv(path)
    write(prices)
    with refused:
        sim.run()
    assert (path.read_text() == "earlier") == (wrapper != "pandas")


def through_a_view(folder):
    connection = duckdb.connect()
    connection.sql(f"CREATE VIEW inner_rows AS FROM '{folder}/b.parquet'; CREATE VIEW ticks AS FROM inner_rows")
    return connection.sql("FROM ticks")


QUERIES = {
    "scan": lambda folder: pl.scan_parquet(folder / "*.parquet").filter(pl.col("N") >= 0),
    "join": lambda folder: counting(3).lazy().join(pl.scan_parquet(folder / "b.parquet"), on="N"),
    "glob in SQL": lambda folder: duckdb.connect().sql(f"FROM read_parquet('{folder}/*.parquet')").filter("N >= 0"),
    "view": through_a_view,
    "parameter": lambda folder: duckdb.connect().sql("FROM read_parquet(?)", params=[f"{folder}/*.parquet"]),
    "computed name": lambda folder: duckdb.connect().sql(f"FROM read_parquet('{folder}/' || 'b' || '.parquet')"),
}


@pytest.mark.parametrize("query", QUERIES)
def test_a_sink_cannot_replace_the_file_behind_a_query(tmp_path, query):
    for name in "ab":
        counting(3).with_columns(pl.col("Timestamp").dt.replace_time_zone(None)).write_parquet(
            tmp_path / f"{name}.parquet"
        )
    table = stepping().add_table(QUERIES[query](tmp_path))
    with pytest.raises(ReplayError, match=r"b\.parquet"):
        table.write_parquet(tmp_path / "b.parquet")
    read_whole(QUERIES[query](tmp_path), note_paths=(paths := []).extend)
    assert tmp_path / "b.parquet" in paths


@pytest.mark.parametrize("setup", ["SELECT 1", "CALL enable_logging('QueryLog')", "SET lock_configuration = true"])
def test_a_duckdb_connection_is_left_as_it_was(tmp_path, setup):
    counting(3).write_parquet(tmp_path / "t.parquet")
    connection = duckdb.connect()
    connection.execute(setup).fetchall()
    state = "FROM duckdb_settings()", "FROM duckdb_logs WHERE type = 'FileSystem'"
    before = [connection.sql(query).fetchall() for query in state]
    assert len(read_whole(connection.sql(f"FROM '{tmp_path}/t.parquet'"))) == 3
    with pytest.raises(SourceError, match="bad row"):
        read_whole(connection.sql(f"SELECT error('bad row' || N) FROM '{tmp_path}/t.parquet'"))
    assert [connection.sql(query).fetchall() for query in state] == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_temporary_rows_survive_a_forked_child_and_not_a_kill(tmp_path):
    program = """
import os, sys, polars as pl
from replay.sources import opening, sorting, spool
spool._MEMORY_BYTES = sorting._MOST_FRAMES_HELD = 0
frame = pl.LazyFrame({"Timestamp": [1591003802, 1591003801]})
recording = opening.open_recording(frame, name=None, fallback_name="")
if os.fork() == 0:
    sys.exit(0)
os.wait()
sorting = recording.frames()
print(len(next(sorting)), flush=True)
os.kill(os.getpid(), 9)
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout.strip()) == (-9, b"2")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    counting(3).write_csv(tmp_path / "t.csv")
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "k=v"))
    with pytest.raises(SourceError, match=r"Temporary files cannot be written in .*k=v"):
        stepping().add_table(tmp_path / "t.csv")
    (tmp_path / "k=v").mkdir()
    assert stepping().add_table(tmp_path / "t.csv").to_polars().columns == ["Timestamp", "N"]


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate(["parquet", "parquet", "csv", "ndjson", "ipc"])))
def test_each_read_and_temporary_write_can_fail_and_be_retried(tmp_path, small, monkeypatch, seed, suffix):
    expected = counting(40)
    shuffled = expected.sample(fraction=1, shuffle=True, seed=seed) if seed else expected
    options = {"row_group_size": 10} if suffix == "parquet" else {}
    getattr(shuffled, f"write_{suffix}")(path := tmp_path / f"t.{suffix}", **options)
    monkeypatch.setattr(sorting, "_MOST_FRAMES_HELD", 1)
    calls, failing = itertools.count(), None

    def may_fail(owner, name, code):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            result = real(*arguments, **keywords)  # A write that fails has left some bytes.
            if next(calls) == failing:
                raise OSError(code, os.strerror(code))
            return result

        monkeypatch.setattr(owner, name, call)

    may_fail(pl.DataFrame, "write_ipc", errno.ENOSPC)
    for owner, name in (pl, "read_ipc"), (pl, "scan_parquet"), (pa, "OSFile"), (pa, "input_stream"):
        may_fail(owner, name, errno.EIO)

    def retried(action):
        try:
            return action()
        except SourceError as error:
            assert "call add_table again, or run()" in str(error)
            failures.append(error)
            return action()

    failures = []
    for failing in itertools.count():
        calls, sim = itertools.count(), stepping("7s")
        table = retried(lambda sim=sim: sim.add_table(path))
        seen = collected(table, "N")
        retried(sim.run)
        assert list(itertools.chain(*seen)) == list(range(40))
        if len(failures) <= failing:
            break
    assert len(failures) > 4


def test_skipped_rows_and_steps_backwards_are_counted(tmp_path, small, caplog):
    lines = [f"{1591003800 + second},1\n" for second in [*range(100), 5, 200, 7]]
    (tmp_path / "t.csv").write_text("Timestamp,N\n" + "".join(lines) + "1,2,3\n4\n")
    sim = stepping("100s")
    sim.add_table(tmp_path / "t.csv", reader_options={"ignore_errors": True})
    sim.add_table(counting(3).reverse(), name="frame", tz="UTC", volume=1)
    assert "Skipped 2 rows of 't'" in caplog.text
    summary = sim.set_maximum_step_nanos(10**18).set_minimum_step_nanos(10**18).run().summary()
    assert (summary.skipped_rows, summary.backward_steps) == ({"t": 2}, {"t": 2, "frame": 2})
    assert "The times of 't' step backwards at 2 rows, so it was sorted." in summary.notes
