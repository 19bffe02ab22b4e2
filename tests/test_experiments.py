import pytest
from workloads import MS, charge, costed, evenly

import replay
from replay.testing import ManualTimer


@pytest.fixture(scope="module")
def swept():
    timer = ManualTimer()
    return replay.sweep(
        lambda sim: charge(sim.add_table(evenly(200_000, 1000 * MS)), timer, 5 * MS, 10_000),
        ["10ms", "50ms", "200ms"],
        timer=timer,
    )


def test_a_sweep_shows_larger_batches_paying_less_overhead(swept):
    assert swept["TargetCycleNanos"].tolist() == [10 * MS, 50 * MS, 200 * MS]
    assert swept["BatchRows"].tolist() == pytest.approx([500, 4500, 19_500], rel=0.05)
    assert swept["RowsPerSecond"].tolist() == pytest.approx([50_000, 90_000, 97_500], rel=0.05)
    assert swept["Rows"].tolist() == [200_000] * 3


def test_the_sweep_chart_has_a_labelled_point_per_run(swept):
    ax = replay.plot.sweep(swept)
    assert ax.get_lines()[0].get_xydata().tolist() == swept[["BatchRows", "RowsPerSecond"]].to_numpy().tolist()
    assert [text.get_text() for text in ax.texts] == ["10 ms", "50 ms", "200 ms"]
    assert replay.plot.sweep(swept, ax) is ax


@pytest.mark.parametrize("targets", [[], "10ms", ["10ms", 5]])
def test_bad_targets_are_refused_before_any_run(targets):
    with pytest.raises(replay.SettingError, match="target_cycles"):
        replay.sweep(pytest.fail, targets)


def test_runs_are_compared_from_simulations_frames_and_files(tmp_path):
    before, after = (costed([evenly(10_000)], [per_row]).run() for per_row in (400_000, 100_000))
    after.get_statistics_table().write_csv(tmp_path / "after.csv")
    compared = replay.compare({"before": before, "after": after.statistics, "saved": tmp_path / "after.csv"})
    assert compared.index.tolist() == ["before", "after", "saved"]
    assert compared["Speedup"].tolist() == pytest.approx([1, 4, 4])
    assert compared["NanosPerRow"].tolist() == pytest.approx([400_000, 100_000, 100_000], rel=1e-3)
    assert compared["WallNanos"].tolist() == [4000 * MS, 1000 * MS, 1000 * MS]


def test_release_filters_are_compared_without_their_history():
    def released(per_row):
        timer = ManualTimer()
        release = replay.AutoTuningIncrementalReleaseFilter(
            evenly(10_500), initial_size=500, initial_release=100, timer=timer
        )
        charge(release.table, timer, per_row=per_row)
        return release.run()

    compared = replay.compare({"before": released(400_000), "after": released(100_000)})
    assert compared["Rows"].tolist() == [10_000, 10_000]
    assert compared["Speedup"].tolist() == pytest.approx([1, 4])
    assert compared["NanosPerRow"].tolist() == pytest.approx([400_000, 100_000], rel=1e-3)


def test_only_a_paced_run_has_a_lag():
    tuned, paced = (costed([evenly(1000)], [1000], speed=speed).run() for speed in (None, 1))
    lags = replay.compare({"tuned": tuned, "paced": paced})["MaxLagNanos"]
    assert lags.isna().tolist() == [True, False] and lags["paced"] == paced.summary().max_lag_nanos


def test_a_run_that_has_not_run_is_named():
    with pytest.raises(replay.StateError, match="'early' has released no rows"):
        replay.compare({"early": costed([evenly(3)], [0])})
