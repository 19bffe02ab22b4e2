import gc
import gzip
import json
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from replay.errors import SourceError
from replay.sources import inputs, sorting, spool
from replay.sources.formats import text
from replay.sources.opening import open_recording, read_whole

NEW_YORK = "America/New_York"
START_NS = 1591003800 * 10**9


def opened(source, *arguments, **options):
    return open_recording(source, *arguments, name=None, fallback_name="table", **options)


def replayed(source, *arguments, **options):
    """All the rows, after checking them against what the recording promised."""
    recording = opened(source, *arguments, **options)
    frames = list(recording.frames())
    assert all(frame.schema == recording.schema for frame in frames)
    whole = pl.concat([recording.schema.to_frame(), *frames])
    nanos = whole[recording.time_column].dt.epoch("ns")
    assert np.all(np.diff(nanos.to_numpy()) >= 0)
    assert (recording.rows, recording.first_ns, recording.last_ns) == (len(nanos), nanos.min(), nanos.max())
    return whole


def ticks(offsets_ns, zone="UTC"):
    times = (pl.Series(offsets_ns, dtype=pl.Int64) + START_NS).cast(pl.Datetime("ns", zone))
    return pl.DataFrame({"Timestamp": times, "Row": range(len(times))})


def stably_sorted(frame):
    return frame.sort("Timestamp", maintain_order=True)


def every_type():
    return ticks([3, 1, 2, 1], NEW_YORK).with_columns(
        Big=pl.Series([2**63 - 1, None, -(2**53) - 1, 0]),
        big=pl.Series([2**64 - 1, None, 1, 0], dtype=pl.UInt64),
        Float=pl.Series([float("nan"), None, -0.0, 1.5], dtype=pl.Float32),
        Category=pl.Series(["b", "a", None, "b"], dtype=pl.Categorical),
        Side=pl.Series(["buy", "sell", None, "buy"], dtype=pl.Enum(["sell", "buy"])),
        Money=pl.Series([Decimal("1.10"), None, Decimal("-2.25"), Decimal(0)], dtype=pl.Decimal(12, 2)),
        Levels=pl.Series([[1.0, None], [], None, [2.0]]),
        Pair=pl.Series([[1, 2], [3, 4], None, [5, 6]], dtype=pl.Array(pl.Int8, 2)),
        Times=pl.concat_list("Timestamp"),
        Nested=pl.struct(At="Timestamp", Row="Row"),
        Day=date(2020, 6, 1),
        Clock=pl.Series([1, 2, None, 4]).cast(pl.Time),
        Wait=pl.Series([1, 2, None, 4]).cast(pl.Duration("ns")),
        Bytes=b"\x00\xff",
        Nothing=None,
    )


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(inputs, "_MOST_FRAME_ROWS", 16)


def written(frame, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(frame.to_arrow(), path, **options)
    return path


def saved_by(method, name):
    def save(frame, folder):
        getattr(frame, method)(folder / name)
        return folder / name

    return save


KINDS = {
    "polars": lambda frame, _: frame,
    "lazy": lambda frame, _: frame.lazy(),
    "table": lambda frame, _: frame.to_arrow(),
    "stream": lambda frame, _: frame.to_arrow().to_reader(max_chunksize=2),
    "dataset": lambda frame, _: pyarrow.dataset.dataset(frame.to_arrow()),
    "parquet": saved_by("write_parquet", "t[1].parquet"),
    "ipc": saved_by("write_ipc", "t.feather"),
    "ipc stream": saved_by("write_ipc_stream", "t.arrows"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_keeps_every_type(kind, tmp_path):
    frame = every_type()
    assert_frame_equal(replayed(KINDS[kind](frame, tmp_path)), stably_sorted(frame))
    assert_frame_equal(read_whole(KINDS[kind](frame, tmp_path)), frame)
    narrow = replayed(KINDS[kind](frame, tmp_path), columns=["Money", "Row"])
    assert_frame_equal(narrow, stably_sorted(frame)["Timestamp", "Money", "Row"])
    assert_frame_equal(replayed(KINDS[kind](frame.clear(), tmp_path))[:, :2], frame.clear()[:, :2])
    with pytest.raises(SourceError, match="Did you mean 'Money'"):
        opened(KINDS[kind](frame, tmp_path), columns=["Monye"])


def test_a_duckdb_relation():
    relation = duckdb.sql("SELECT make_timestamp_ns(3 - range) AS Timestamp, range AS N, 1 AS X FROM range(3)")
    frame = replayed(relation, columns=["N"])
    assert frame.with_columns(pl.col("Timestamp").dt.epoch("ns")).rows() == [(1, 2), (2, 1), (3, 0)]


def test_pandas_types_survive():
    columns = ["Timestamp", "Big", "Category", "Money", "Levels"]
    frame = every_type()[columns]
    as_pandas = frame.to_pandas().assign(Big=pd.array(frame["Big"].to_list(), "Int64"))
    as_pandas["Levels"] = frame["Levels"].to_list()
    assert_frame_equal(replayed(as_pandas).cast({"Money": pl.Decimal(12, 2)}), stably_sorted(frame))


@pytest.mark.parametrize(("index_name", "column"), [(None, "Timestamp"), ("time", "time")])
def test_a_datetime_index_is_the_time_column(index_name, column, tmp_path):
    index = pd.DatetimeIndex(["2020-06-01 15:00+05:30"], name=index_name).as_unit("s")
    frame = pd.DataFrame({"Price": [1.0]}, index=index)
    frame.to_parquet(tmp_path / "t.parquet")
    for rows in replayed(frame), replayed(tmp_path / "t.parquet", column):
        assert rows[column].dt.epoch("ns").to_list() == [START_NS]


def test_timestamp_objects_keep_their_nanoseconds():
    objects = [pd.Timestamp(START_NS + 1, tz=NEW_YORK), pd.Timestamp(START_NS + 2, tz="UTC")]
    times = replayed(pd.DataFrame({"Timestamp": objects}))["Timestamp"]
    assert times.dt.epoch("ns").to_list() == [START_NS + 1, START_NS + 2]


def test_frames_and_the_replay_do_not_change_each_other():
    times, prices = np.array([1, 2], "datetime64[ns]"), np.array([1.0, 2.0])
    as_pandas = pd.DataFrame({"Price": prices}, index=pd.DatetimeIndex(times, copy=False), copy=False)
    as_polars = ticks([2, 1])
    from_pandas, from_polars, whole = opened(as_pandas), opened(as_polars), read_whole(as_polars)
    assert_frame_equal(as_polars, ticks([2, 1]))
    times[0], prices[0], as_polars[0, "Row"] = np.datetime64(9, "ns"), 9.0, 9
    assert next(from_pandas.frames()).cast({"Timestamp": pl.Int64}).rows() == [(1, 1.0), (2, 2.0)]
    assert next(from_polars.frames())["Row"].to_list() == [1, 0]
    assert whole["Row"].to_list() == [0, 1]


def test_the_text_of_a_polars_frame_is_not_copied():
    frame = ticks([1, 2]).with_columns(Note=pl.Series(["long enough to be stored apart", "and so is this one"]))
    [kept] = opened(frame).frames()
    texts = [each["Note"].to_arrow(compat_level=pl.CompatLevel.newest()) for each in (frame, kept)]
    assert len({text.buffers()[2].address for text in texts}) == 1


def test_parquet_needs_neither_pandas_nor_duckdb(tmp_path):
    path = written(ticks([1]), tmp_path / "t.parquet")
    program = (
        "import sys; from replay.sources.opening import open_recording\n"
        f"list(open_recording({str(path)!r}, name=None, fallback_name='').frames())\n"
        "print({'pandas', 'duckdb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("seed", range(24))
def test_any_split_into_files_replays_as_one_stable_sort(seed, tmp_path, small_frames, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(sorting, "_MOST_FRAMES_HELD", 0 if seed % 6 == 0 else 1000)
    spread = random.choice([1, 3, 200])
    whole = ticks(np.arange(200) // random.choice([1, 7, 500]) + random.integers(0, spread, 200))
    whole = whole.with_columns(pl.when(pl.col("Row") % 67 != seed).then("Timestamp"))
    files = whole.with_columns(File=random.integers(0, 4, 200) if seed % 2 else np.arange(200) // 45)
    files = files.partition_by("File", include_key=False)
    files = [files[index] for index in random.permutation(len(files))]
    paths = [
        written(file, tmp_path / f"{index}.parquet", row_group_size=7, write_statistics=seed % 5 > 0)
        for index, file in enumerate(files)
    ]
    start, end = (START_NS + 2, START_NS + 150) if seed % 4 < 2 else (0, 2 * START_NS)
    expected = stably_sorted(pl.concat(files).filter(pl.col("Timestamp").dt.epoch("ns").is_between(start, end)))
    for source in paths, pl.concat(files):
        assert_frame_equal(replayed(source, on_null="drop", window=lambda _: (start, end)), expected)


def test_the_external_sort_keeps_every_type(monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_FRAMES_HELD", 0)
    assert_frame_equal(replayed(every_type().lazy()), stably_sorted(every_type()))


@pytest.mark.skipif(sys.platform == "win32", reason="counts open files")
def test_spooled_rows_go_with_the_recording(monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "_UNCOMPRESSED_BYTES", 1000)
    recording = opened(every_type().lazy())
    assert_frame_equal(pl.concat(recording.frames()), stably_sorted(every_type()))
    gc.collect()
    open_files = psutil.Process().num_fds()
    del recording
    gc.collect()
    assert psutil.Process().num_fds() == open_files - 1


@pytest.mark.parametrize("row_group_size", [1, 1000])
def test_frames_are_of_bounded_size_even_when_all_times_are_equal(tmp_path, small_frames, row_group_size):
    path = written(ticks([0] * 200), tmp_path / "t.parquet", row_group_size=row_group_size)
    frames = list(opened(path).frames())
    assert [frame.height for frame in frames] == [16] * 12 + [8]
    assert pl.concat(frames)["Row"].to_list() == list(range(200))


def damage_row_group(path, group):
    column = pq.read_metadata(path).row_group(group).column(0)
    with path.open("r+b") as file:
        file.seek(column.dictionary_page_offset or column.data_page_offset)
        file.write(b"\xff" * 20)


@pytest.mark.parametrize("stored", [pl.Datetime("ms", "UTC"), pl.Datetime("us"), pl.Int64])
def test_row_groups_outside_the_window_are_never_read(tmp_path, stored):
    frame = ticks(range(0, 30 * 10**9, 10**9)).cast({"Timestamp": stored})
    path = written(frame, tmp_path / "t.parquet", row_group_size=10)
    damage_row_group(path, 0)
    window = {"Etc/GMT": (START_NS + 12 * 10**9 + 1, None)}.get
    assert replayed(path, tz="Etc/GMT", window=window)["Row"].to_list() == list(range(13, 30))
    assert replayed(path, window=lambda _: (None, 0)).is_empty()
    with pytest.raises(SourceError, match=r"Table 't': .*t\.parquet cannot be read"):
        list(opened(path).frames())


def test_faults_in_parquet_times_fail_on_opening_with_file_and_row(tmp_path):
    night = [datetime(2020, 11, 1, hour, 30) for hour in (0, 0, 0, 1, 2, 3)]
    path = written(pl.DataFrame({"Timestamp": night}), tmp_path / "t.parquet", row_group_size=3)
    with pytest.raises(SourceError, match=r"t\.parquet, row 3 .*happens twice"):
        opened(path, tz=NEW_YORK)
    written(pl.DataFrame({"Timestamp": [*night, None, None]}), path, row_group_size=3)
    with pytest.raises(SourceError, match=r"2 null times.*t\.parquet, row 6 "):
        opened(path)
    assert opened(path, on_null="drop").dropped_rows == 2
    written(pl.DataFrame({"Timestamp": [*night, datetime(9999, 1, 1)]}), path, row_group_size=3)
    with pytest.raises(SourceError, match=r"t\.parquet, row 6 .*nanosecond range"):
        opened(path)


def test_parquet_dates_local_times_and_legacy_timestamps(tmp_path):
    path = written(pl.DataFrame({"Timestamp": [date(2020, 6, 1)]}), tmp_path / "t.parquet")
    assert replayed(path, tz=NEW_YORK)["Timestamp"].dt.epoch("s").item() == 1590984000
    written(ticks([1], None), path, use_deprecated_int96_timestamps=True)
    assert_frame_equal(replayed(path), ticks([1], None))
    written(pl.DataFrame({"Time": [time(9, 30)]}), tmp_path / "days" / "Date=2020-06-01" / "t.parquet")
    assert replayed(tmp_path / "days", ("Date", "Time"))["Timestamp"].item() == datetime(2020, 6, 1, 9, 30)


def test_globs_and_folders_are_in_natural_order_and_lists_as_given(tmp_path):
    paths = [written(ticks([0]).with_columns(Row=n), tmp_path / "day" / f"p{n}.parquet") for n in (10, 2, 1)]
    (tmp_path / "day" / "_SUCCESS").touch()
    for source in tmp_path / "day", str(tmp_path / "day" / "*"):
        assert replayed(source)["Row"].to_list() == [1, 2, 10]
        assert (opened(source).name, opened(source).paths) == ("day", tuple(paths[::-1]))
    assert replayed(paths)["Row"].to_list() == [10, 2, 1]
    assert (opened(paths).name, opened(paths[0]).name) == ("table", "p10")


def test_hive_partitions_become_columns(tmp_path):
    root = tmp_path / "run=1" / "ticks"
    written(ticks([1]), root / "Sym=007" / "Venue=1" / "0.parquet")
    written(ticks([0]), root / "Sym=BRK%2FB" / "Venue=__HIVE_DEFAULT_PARTITION__" / "0.parquet")
    for source in root, root / "**" / "*.parquet":
        assert replayed(source).drop("Timestamp", "Row").rows() == [("BRK/B", None), ("007", 1)]


def test_harmless_differences_between_files(tmp_path):
    first = ticks([0]).cast({"Timestamp": pl.Datetime("ms", "UTC")}).with_columns(Price=1, Note=float("nan"))
    second = ticks([1]).with_columns(Note=pl.lit("late"), Price=2.5)
    written(first.fill_nan(None), tmp_path / "a.parquet")
    written(second, tmp_path / "b.parquet")
    expected = ticks([0, 1]).with_columns(Price=pl.Series([1, 2.5], strict=False), Note=pl.Series([None, "late"]))
    assert_frame_equal(replayed(tmp_path).drop("Row"), expected.drop("Row"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ticks([1]).with_columns(Row=pl.lit("x")), r"'Row' of .*a\.parquet is Int64.*b\.parquet is String"),
        (ticks([1]).drop("Row"), r"b\.parquet has no column 'Row'"),
        (ticks([1], None), r"'Timestamp' of .*a\.parquet"),
    ],
)
def test_real_differences_between_files(tmp_path, other, message):
    written(ticks([0]), tmp_path / "a.parquet")
    written(other, tmp_path / "b.parquet")
    with pytest.raises(SourceError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("kind", ["parquet", "ipc", "ipc stream"])
def test_truncated_files_are_named(tmp_path, kind):
    path = KINDS[kind](ticks(range(100)), tmp_path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(SourceError, match="truncated") as caught:
        opened(path)
    assert str(path) in str(caught.value)


def test_a_file_that_changes_after_opening_is_named(tmp_path):
    recording = opened(written(ticks([1, 2]), tmp_path / "t.parquet"))
    written(ticks([5, 6]), tmp_path / "t.parquet")
    with pytest.raises(SourceError, match=r"t\.parquet has changed"):
        list(recording.frames())


def test_sources_that_are_not_there(tmp_path):
    written(ticks([0]), tmp_path / "quotes.parquet")
    (tmp_path / "book.xlsx").touch()
    (tmp_path / "empty").mkdir()
    for source, message in [
        (tmp_path / "qoutes.parquet", "Did you mean 'quotes.parquet'"),
        (tmp_path / "*.csv", "No file matches"),
        (tmp_path / "empty", "has no Parquet"),
        (tmp_path / "book.xlsx", "format of .* is not known"),
        ([], "list of files is empty"),
        ({"Timestamp": [1]}, "dict cannot be replayed"),
        (pd.DataFrame({"Timestamp": [1, 2], "Mixed": [1, "a"]}), "'Mixed' has no one Arrow type"),
        (pa.table([[1], [2]], names=["a", "a"]), "2 columns are named 'a'"),
    ]:
        with pytest.raises(SourceError, match=message):
            opened(source)


def test_json_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text('\ufeff{"ts": 1591003800.000000001, "Key": "007", "Price": 1}\r\n\n')
    late = {"Price": 2.5, "ts": 1591003801, "Book": {"Bids": [1]}, "Id": 2**64 - 1}
    (tmp_path / "b.ndjson.gz").write_bytes(gzip.compress(json.dumps(late).encode()))
    assert replayed(tmp_path, "ts").with_columns(pl.col("ts").dt.epoch("ns")).rows() == [
        (START_NS + 1, "007", 1.0, None, None),
        (START_NS + 10**9, None, 2.5, {"Bids": [1]}, 2**64 - 1),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Timestamp": "2020-06-01", "P": 1}\n{"Timestamp": "2020-', "row 1 .*truncated"),
        ('{"Timestamp": "2020-06-01", "P": 1}\n{"Timestamp": "2020-06-01", "P": "n/a"}', "'P' mixes"),
        ('{"Timestamp": "2020-06-01", "P": Infinity}', "row 0 .*finite"),
        ('[{"Timestamp": "2020-06-01"}]', "JSON array"),
    ],
)
def test_broken_json_lines(tmp_path, text, message):
    (tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(SourceError, match=message) as caught:
        opened(tmp_path / "t.jsonl")
    assert "t.jsonl" in str(caught.value)


@pytest.mark.parametrize("columns", [None, ["Price", "Book", "Late"]])
def test_json_lines_are_typed_by_their_last_blocks_too(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 1)
    early = {"Timestamp": "2020-06-01", "Price": 1, "Book": {"Bid": 1}, "Late": None, "Other": 1}
    changes = [{}, {}, {"Price": 2.5}, {"Book": {"Ask": 2}}, {"Late": "x"}, {"New": True}, {}]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(early | change) for change in changes))
    expected = pl.DataFrame([early | change for change in changes], infer_schema_length=None).drop("Timestamp")
    found = replayed(tmp_path / "t.jsonl", columns=columns).drop("Timestamp")
    assert_frame_equal(found, expected.select(columns or expected.columns))

    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, [early, early, early | {"Price": "n/a"}])))
    with pytest.raises(SourceError, match=r"'Price' mixes"):
        opened(tmp_path / "t.jsonl", columns=columns)


def test_json_lines_in_several_files_read_as_one(tmp_path):
    def saved(*files):
        for number, rows in enumerate(files):
            lines = (json.dumps({"Timestamp": "2020-06-01", **row} if row else {}) for row in rows)
            (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
        return tmp_path

    assert replayed(saved([{"X": 1}, {"X": "a"}], [{"A": 1}]), columns=["A"])["A"].to_list() == [None, None, 1]
    assert replayed(saved([{}], [{"A": 1}]), on_null="drop")["A"].to_list() == [1]
    assert replayed(saved([{"A": 2**53}], [{"A": 1.0}]))["A"].to_list() == [2.0**53, 1.0]
    with pytest.raises(SourceError, match=r"line of over 1 MB.*read_ndjson"):
        opened(saved([{"A": "x" * 1_100_000}], []))
    assert len(replayed(pl.read_ndjson(tmp_path / "0.jsonl"))["A"][0]) == 1_100_000


def test_json_lines_with_old_line_ends_and_a_misspelt_column(tmp_path):
    (tmp_path / "t.jsonl").write_bytes(b'{"Timestamp": "2020-06-01", "Price": 1}\r' * 2)
    assert replayed(tmp_path / "t.jsonl")["Price"].to_list() == [1, 1]
    with pytest.raises(SourceError, match="Did you mean 'Price'"):
        opened(tmp_path / "t.jsonl", columns=["Prise"])


def test_json_lines_as_python_writes_floats(tmp_path):
    rows = [{"Timestamp": "2020-06-01", "P": price, "Note": "NaN, or"} for price in (1, np.nan, 2.5)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = pl.DataFrame({"P": [1.0, None, 2.5], "Note": "NaN, or"})
    assert_frame_equal(replayed(tmp_path / "t.jsonl").drop("Timestamp"), expected)


def test_every_real_csv_file_replays(shared_data):
    folders = ("pandas-asof", "sensors", "tardis-btcusdt")
    paths = {path for folder in folders for path in (shared_data / folder).glob("*.csv")}
    paths = sorted(paths - {shared_data / "sensors" / "rmis_weather_data.csv"})
    assert paths
    for path in paths:
        expected = pd.read_csv(path)
        column = next(name for name in ("time", "timestamp", "measured_on") if name in expected)
        unit = "us" if path.parent.name == "tardis-btcusdt" else None
        expected[column] = pd.to_datetime(expected[column], unit=unit, utc=True).dt.as_unit("ns")
        expected = pl.from_pandas(expected.sort_values(column, kind="stable"))
        assert_frame_equal(replayed(path, column, tz="UTC"), expected, rel_tol=1e-14)


def test_the_real_weather_dates_read_either_way(shared_data):
    path = shared_data / "sensors" / "rmis_weather_data.csv"
    with pytest.raises(SourceError, match="format='%m/%d/%Y' for month first"):
        opened(path)
    times = replayed(path, format="%m/%d/%Y %H:%M")["Timestamp"]
    assert (times[0], times[-1] - times[0]) == (datetime(2022, 1, 1, 0, 5), timedelta(days=4, minutes=-10))


@pytest.mark.parametrize("table", ["quotes", "trades"])
def test_the_real_equities_replay(shared_data, table):
    folder = shared_data / "us-equities" / table
    assert replayed(folder).equals(pl.read_parquet(folder))


@pytest.mark.parametrize("offset", ["-05:00", "+05:30", "+05:45", "-03:30", "+00:00"])
def test_times_at_a_fixed_offset_keep_their_local_time(tmp_path, offset):
    frame = pd.DataFrame({"Timestamp": pd.to_datetime([f"2024-03-01 09:30{offset}"])})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_feather(tmp_path / "t.feather")
    for source in frame, pa.table(frame), tmp_path / "t.parquet", tmp_path / "t.feather":
        times = replayed(source)["Timestamp"]
        assert (times.dt.time().item(), times.dt.epoch("ns").item()) == (time(9, 30), frame["Timestamp"][0].value)


def test_placeholders_become_columns_and_days(tmp_path):
    for name in "7/BRK_B_20240304.csv", "12/A_2024-03-01.csv":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("Timestamp\n09:30\n")
    assert replayed(tmp_path / "{Venue}" / "{Sym}_{date}.csv").rows() == [
        (datetime(2024, 3, 1, 9, 30), 12, "A"),
        (datetime(2024, 3, 4, 9, 30), 7, "BRK_B"),
    ]
    with pytest.raises(SourceError, match="not one clear date"):
        opened(tmp_path / "*" / "{date}.csv")


def test_a_folder_is_read_whatever_its_parquet_files_are_called(tmp_path):
    for row, name in enumerate(["a.parquet", "b.parquet.gzip", "000000_0"]):
        written(ticks([row]), tmp_path / name)
    assert len(replayed(tmp_path)) == 3
    (tmp_path / "_delta_log").mkdir()
    for source in tmp_path, tmp_path / "*.parquet":
        with pytest.raises(SourceError, match="scan_delta"):
            opened(source)


def test_legacy_times_are_utc_and_never_clipped(tmp_path):
    def spark(*times):
        return written(pl.DataFrame({"Timestamp": times}), tmp_path / "t.parquet", flavor="spark", store_schema=False)

    assert replayed(spark(datetime(2024, 3, 1, 14, 30)), tz=NEW_YORK)["Timestamp"].dt.time().item() == time(9, 30)
    with pytest.raises(SourceError, match=r"row 1 .*9999.*nanosecond range"):
        opened(spark(datetime(2024, 3, 1), datetime(9999, 12, 31)))


def test_ordered_categories_keep_their_order(tmp_path):
    frame = (
        ticks([0, 1, 2]).to_pandas().assign(Grade=pd.Categorical(["b", "a", "z"], ["z", "b", "q", "a"], ordered=True))
    )
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=2)
    frame.to_feather(tmp_path / "t.feather", chunksize=2)
    assert replayed(frame)["Grade"].dtype == pl.Enum(["z", "b", "q", "a"])
    for path in tmp_path.iterdir():
        assert_frame_equal(replayed(path), replayed(frame))


@pytest.mark.parametrize("statistics", [True, False])
def test_many_small_row_groups_are_read_together(tmp_path, monkeypatch, statistics):
    frame = ticks(range(300)).with_columns(pl.col("Timestamp").to_physical().cast(pl.UInt64))
    path = written(frame, tmp_path / "t.parquet", row_group_size=1, write_statistics=statistics)
    scans, scan = [], pl.scan_parquet
    monkeypatch.setattr(pl, "scan_parquet", lambda *given, **named: scans.append(1) or scan(*given, **named))
    assert_frame_equal(replayed(path), ticks(range(300)))
    assert len(scans) < 12


def test_statistics_may_be_wider_than_the_values(tmp_path, small_frames):
    path = written(ticks(range(100, 164)), tmp_path / "t.parquet", row_group_size=16)
    content = path.read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    tail = content[footer:]
    for true, wide in (100, 0), (116, -50), (163, 900):
        tail = tail.replace((START_NS + true).to_bytes(8, "little"), (START_NS + wide).to_bytes(8, "little"))
    assert tail != content[footer:]
    path.write_bytes(content[:footer] + tail)
    assert_frame_equal(replayed(path), ticks(range(100, 164)))
    assert not opened(path, window=lambda _: (None, START_NS + 500)).passes_end


@pytest.mark.parametrize(("integer", "fraction"), [(2**53 + 1, 0.5), ([2**53 + 1], [0.5]), (Decimal(2**53 + 1), 0.5)])
def test_long_integers_are_not_rounded_to_another_files_floats(tmp_path, integer, fraction):
    ticks([1]).with_columns(Id=pl.Series([integer])).write_parquet(tmp_path / "a.parquet")
    ticks([2]).with_columns(Id=pl.Series([fraction])).write_parquet(tmp_path / "b.parquet")
    with pytest.raises(SourceError, match=r"'Id'.*a\.parquet holds 9007199254740993.*columns="):
        replayed(tmp_path)
    assert replayed(tmp_path, columns="Timestamp").height == 2


@pytest.fixture(params=["one block", "a block each", "a file each"])
def json_ids(request, tmp_path, monkeypatch):
    """Saves a row for each value of the field Id, beside long integers that are no floats."""
    if request.param == "a block each":
        monkeypatch.setattr(text, "_BLOCK_BYTES", 1)

    def saved(*ids):
        lines = [json.dumps({"Timestamp": START_NS, "Id": each, "Other": 10**17}) + "\n" for each in ids]
        for number, content in enumerate(lines if request.param == "a file each" else ["".join(lines)]):
            (tmp_path / f"{number}.jsonl").write_text(content)
        return tmp_path

    return saved


@pytest.mark.parametrize(
    ("integer", "shape"),
    [(each, lambda value: value) for each in (2**53 + 1, -(2**53) - 1, 2**64 - 1)]
    + [(2**53 + 1, lambda value: [value, value]), (2**53 + 1, lambda value: {"Legs": [{"Id": value}]})],
)
@pytest.mark.parametrize("order", [1, -1])
def test_json_lines_do_not_round_long_integers_to_floats(json_ids, integer, shape, order):
    values = [integer, 0.5][::order]
    folder = json_ids(*map(shape, values))
    with pytest.raises(SourceError, match=rf"\.jsonl.*'Id' holds floats.* {integer} .*as strings.*columns="):
        opened(folder)
    assert replayed(folder, columns="Other")["Other"].to_list() == [10**17] * 2
    texts = [shape(str(value)) for value in values]
    assert replayed(json_ids(*texts))["Id"].to_list() == texts


@pytest.mark.parametrize(
    "ids",
    [
        [2**53, 0.5, 1e17, -1e300, 0.12345678901234568, None],
        [{"Id": 2**53 + 1, "Price": 1}, {"Id": 10**17, "Price": 1e17}],
    ],
)
def test_json_lines_keep_large_floats_and_integers_that_are_not_rounded(json_ids, ids):
    assert replayed(json_ids(*ids))["Id"].to_list() == ids
