"""A Parquet sink joins the files that polars encodes, and any reader must take the result for an ordinary one."""

import datetime
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from helpers import counting, stepping
from polars.testing import assert_frame_equal

import replay
from replay.outputs import output_files

N = pl.when(pl.col("N") % 7 > 0).then("N")


def every_type(rows):
    text = "some text that is long, " + N.cast(pl.String)
    return counting(rows).with_columns(
        *(N.cast(dtype).alias(str(dtype)) for dtype in (pl.Int8, pl.UInt64, pl.Float32, pl.Float64, pl.Date, pl.Time)),
        Flag=N > 9,
        Text=text,
        Bytes=text.cast(pl.Binary),
        Category=text.cast(pl.Categorical),
        Side=(N % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
        Cash=N * pl.lit(Decimal("1.25")),
        Wait=N * pl.lit(datetime.timedelta(seconds=1)),
        Sizes=pl.concat_list(N, N + 1),
        Pair=pl.concat_arr("N", "N"),
        Order=pl.struct(Size=N, Text=text),
        Nothing=None,
    )


@pytest.mark.parametrize("groups", [1, 14, 15, 40])
def test_three_readers_get_every_type_from_a_file_of_many_parts(tmp_path, monkeypatch, groups):
    monkeypatch.setattr(output_files, "_BUFFERED_ROWS", 1)
    sim, rows, path, whole = stepping(), every_type(groups + 1), tmp_path / "out.parquet", tmp_path / "whole.parquet"
    rows = sim.add_table(rows).write_parquet(path)
    sim.step()
    sim.stop()
    sim.run()
    rows.to_polars().write_parquet(whole)
    assert (pq.read_metadata(path).num_row_groups, pq.read_metadata(path).num_rows) == (groups, groups + 1)
    assert_frame_equal(pl.read_parquet(path), rows.to_polars())
    assert_frame_equal(pl.DataFrame(pq.read_table(path)), pl.DataFrame(pq.read_table(whole)))
    assert_frame_equal(*(duckdb.read_parquet(str(each)).pl() for each in (path, whole)))
    last = pq.read_metadata(path).row_group(groups - 1).column(1).statistics
    assert last.max == groups


def test_a_large_cycle_after_a_stop_with_no_rows(tmp_path):
    sim, path = replay.AutoTuningSimulation(min_step="30d", max_step="30d", progress=False), tmp_path / "out.parquet"
    table = sim.add_table(counting(300_000)).where("N > 10").write_parquet(path)
    sim.run(until="1970-01-01 00:00:05")
    assert pq.read_table(path).shape == (0, 2)
    sim.run()
    assert pq.read_metadata(path).num_row_groups > 1
    assert_frame_equal(pl.DataFrame(pq.read_table(path)), table.to_polars())
    assert pl.scan_parquet(path).filter(N=299_000).collect().height == 1


@pytest.mark.parametrize("column", [pl.Series([object()]), pl.Series([{}]), pl.Series([[1]], dtype=pl.List(pl.Int128))])
def test_a_type_that_parquet_lacks_is_refused_at_once(tmp_path, column):
    sim = stepping()
    table = sim.add_table(counting(1).with_columns(Odd=column))
    with pytest.raises(replay.QueryError, match=r"cannot hold 'Odd'.*leave it out"):
        table.write_parquet(tmp_path / "out.parquet")
    table.view("Timestamp,N").write_parquet(tmp_path / "out.parquet")
    sim.run()
    assert pl.read_parquet(tmp_path / "out.parquet").height == 1
