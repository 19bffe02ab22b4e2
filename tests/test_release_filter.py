import polars as pl
import pytest
from polars.testing import assert_frame_equal
from workloads import MS, charge

import replay
from replay import AutoTuningIncrementalReleaseFilter as ReleaseFilter
from replay.testing import ManualTimer


def numbers(rows):
    return pl.select(Row=pl.int_range(rows), Key=(pl.int_range(rows) % 3).cast(pl.String))


def batches_of(release):
    batches = []
    release.table.subscribe(lambda batch: batches.append(batch["Row"].to_list()))
    release.run()
    return batches


@pytest.mark.parametrize("initial_release", [1, 2, 7, 100, 1000])
@pytest.mark.parametrize("initial_size", [0, 1, 30])
def test_history_comes_first_and_then_exactly_the_initial_release(initial_size, initial_release):
    release = ReleaseFilter(numbers(100), initial_size=initial_size, initial_release=initial_release)
    batches = batches_of(release)
    assert len(batches[0]) == min(initial_release, 100 - initial_size)
    assert [row for batch in batches for row in batch] == list(range(initial_size, 100))
    assert_frame_equal(release.table.to_polars(), numbers(100))


@pytest.mark.parametrize(("rows", "initial_size"), [(0, 0), (5, 5), (5, 10**15)])
def test_with_nothing_to_release_it_completes(rows, initial_size):
    release = ReleaseFilter(numbers(rows), initial_size=initial_size)
    assert batches_of(release) == []
    assert len(release.table) == rows and release.statistics["Complete"].tolist() == [True]


@pytest.mark.parametrize("target_factor", [0.5, 1, 2])
def test_the_count_is_tuned_to_the_target(target_factor):
    timer = ManualTimer()
    release = ReleaseFilter(numbers(500_000), initial_release=100, target_factor=target_factor, timer=timer)
    charge(release.table, timer, 10 * MS, 10_000)
    settled = release.run().statistics.iloc[8:-1]
    assert settled["CycleNanos"].to_numpy() == pytest.approx(target_factor * 100 * MS, rel=0.05)
    expected = 100_000 * (1 - 0.1 / target_factor)
    assert settled["RowsPerSecond"].to_numpy() == pytest.approx(expected, rel=0.02)
    assert release.rows_per_second == pytest.approx(expected, rel=0.03)


def test_a_query_on_unordered_times_equals_its_batch(tmp_path):
    _, trades = replay.sample_market(1000, 3000, symbols=5)
    shuffled = trades.sample(fraction=1, shuffle=True, seed=0)
    shuffled.write_parquet(tmp_path / "trades.parquet")
    results = []
    for initial_release in (3, 3000):
        release = ReleaseFilter(tmp_path / "trades.parquet", initial_release=initial_release)
        table = release.table
        tables = [
            table,
            table.agg_by("Volume=sum(Size)", "Sym"),
            table.aj(table, "Sym,Timestamp>Timestamp", "Before=Price"),
            table.bars("1h", "N=count()", time="Timestamp"),
        ]
        release.run()
        results.append([each.to_polars() for each in tables])
    assert_frame_equal(results[0][0], shuffled)
    for stepped, whole in zip(*results, strict=True):
        assert_frame_equal(stepped, whole)
    assert "agg_by(Volume=sum(Size), Sym)" in release.profile()["Label"].tolist()


def test_it_carries_on_after_a_subscriber_fails():
    release, failures = ReleaseFilter(numbers(50), initial_release=5), [ValueError("once")]

    def fail_once(batch):
        if failures:
            raise failures.pop()

    release.table.subscribe(fail_once)
    with pytest.raises(ValueError, match="once"):
        release.run()
    assert len(release.run().table) == 50


@pytest.mark.parametrize("option", [{"initial_size": -1}, {"initial_release": 0}, {"target_factor": 0}], ids=str)
def test_bad_options_are_named(option):
    with pytest.raises(replay.SettingError, match=next(iter(option))):
        ReleaseFilter(numbers(3), **option)
