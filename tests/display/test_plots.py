import datetime
import io
from zoneinfo import ZoneInfo

import matplotlib
import numpy as np
import polars as pl
import pytest
from matplotlib import dates
from matplotlib.figure import Figure

import replay
from replay import plot
from replay.testing import ManualTimer

pytestmark = pytest.mark.filterwarnings("error")

NEW_YORK = ZoneInfo("America/New_York")
NAMES = [r"$\broken{ quotes$", "_trades"]
CHARTS = [
    plot.cycle_time,
    plot.step_size,
    plot.throughput,
    plot.ratio,
    plot.progress,
    plot.eta,
    plot.cycle_cost,
    plot.lag,
    plot.arrival_rate,
]


def costly(frames, **options):
    """A cycle costs 1 ms for each table that has rows, and 50 µs a row."""
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    for frame, name in zip(frames, NAMES, strict=False):
        sim.add_table(frame, name=name).subscribe(lambda batch: timer.advance(10**6 + 50_000 * len(batch)))
    return sim


def rendered(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=figure.dpi)
    return figure


def texts(artists):
    return [each.get_text() for each in artists]


@pytest.fixture(scope="module")
def days():
    """Three trading days."""
    return [
        pl.concat([frame.with_columns(pl.col("Timestamp") + pl.duration(days=day)) for day in range(3)])
        for frame in replay.sample_market(30_000, 6_000)
    ]


@pytest.fixture(scope="module")
def sim(days):
    return costly(days).run()


def test_the_overview_has_six_charts_with_the_runs_settings_and_changes_nothing_global(sim):
    settings = dict(dict.items(matplotlib.rcParams))
    figure = rendered(sim.plot())
    legends = {
        ax.get_title("left"): texts(ax.get_legend().get_texts()) if ax.get_legend() else [] for ax in figure.axes
    }
    assert legends == {
        "Cycle time": ["target 100 ms"],
        "Step size": ["max step 1 h", "min step 1 ms"],
        "Rows per second": [],
        "Data time ÷ real time": ["each cycle", "so far", "real time"],
        "Progress": NAMES,
        "Time left": ["ETA", "really left"],
    }
    assert "100 ms" in texts(figure.axes[0].get_yticklabels())
    assert "1 min" in texts(figure.axes[1].get_yticklabels())
    assert figure.canvas.manager is None
    assert dict(dict.items(matplotlib.rcParams)) == settings


def test_charts_draw_the_statistics(sim):
    statistics = sim.statistics
    seconds = statistics.CycleNanos / 1e9
    steps = statistics.NextCycleDataStepNanos[:-1] / 1e9
    assert plot.cycle_time(statistics).lines[0].get_ydata()[1:] == pytest.approx(seconds)
    assert plot.step_size(statistics).lines[0].get_ydata()[2:] == pytest.approx(steps)
    assert plot.arrival_rate(statistics, speed=2).lines[0].get_ydata()[2:] == pytest.approx(
        2 * statistics.CycleRows[1:].to_numpy() / steps.to_numpy()
    )
    assert np.nanmax(plot.throughput(statistics).lines[0].get_ydata()) == pytest.approx(20_000, rel=0.05)
    assert texts(plot.cycle_cost(statistics).get_legend().get_texts()) == ["cycles", "2 ms + 50 µs a row"]


@pytest.mark.parametrize("kind", ["polars", "parquet", "csv"])
def test_every_chart_is_the_same_from_a_file(days, tmp_path, kind):
    sim = costly(days, speed=30_000)
    sim.get_statistics_table().write_parquet(tmp_path / "parquet").write_csv(tmp_path / "csv")
    sim.run()
    statistics = sim.get_statistics_table().to_polars() if kind == "polars" else tmp_path / kind
    for chart in CHARTS:
        ax = Figure().subplots()
        assert chart(statistics, ax) is ax
        assert ax.lines
        for line, expected in zip(ax.lines, chart(sim.statistics).lines, strict=True):
            np.testing.assert_allclose(line.get_xydata(), expected.get_xydata())


def test_nights_are_folded_and_ticks_are_in_the_datas_zone(sim):
    ax = plot.cycle_time(sim.statistics)
    rendered(ax.figure)

    def across(day, hour, minute=0):
        moment = dates.date2num(datetime.datetime(2024, 3, day, hour, minute, tzinfo=NEW_YORK))
        return ax.transData.transform((moment, 0))[0] / ax.bbox.width

    assert sum(across(day, 16) - across(day, 9, 30) for day in (1, 2, 3)) > 0.6  # unfolded: 0.3
    assert "America/New_York" in ax.get_xlabel()
    assert len(ax.get_xticks()) >= 5
    for tick, label in zip(ax.get_xticks(), texts(ax.get_xticklabels()), strict=True):
        assert dates.num2date(tick + 1e-6, NEW_YORK).strftime("%H:%M") == label[:5]


def test_a_second_run_joins_the_first_on_its_axes(sim, days):
    other = costly(days, tuning="ratio").run().statistics
    ax = plot.cycle_time(sim.statistics, label="lookahead")
    plot.cycle_time(other, ax, label="ratio")
    assert texts(ax.get_legend().get_texts()) == ["lookahead", "ratio"]
    assert ax.get_ylim()[0] == 0
    assert ax.get_ylim()[1] > other.CycleNanos.max() / 1e9 > 0.3


def test_a_million_cycles_are_thinned_with_their_spikes_intact(sim):
    count = 1_000_000
    nanos = np.full(count, 10**6)
    nanos[123_457], nanos[654_321] = 9 * 10**9, 5
    number = pl.int_range(count)
    statistics = (
        sim.get_statistics_table()
        .to_polars()[np.zeros(count, np.int64)]
        .with_columns(
            pl.col("Timestamp", "DataTimestamp") + pl.duration(milliseconds=number),
            CycleNanos=nanos,
            CycleRows=1,
            RowsReleased=pl.concat_list(number + 1, 0),
        )
    )
    figure = plot.overview(statistics)
    drawn = figure.axes[0].lines[0].get_ydata()
    assert (drawn.min(), drawn.max()) == (5e-9, 9)
    assert max(len(line.get_xdata()) for ax in figure.axes for line in ax.lines) < 2100
    points = plot.cycle_cost(statistics).lines[0].get_ydata()
    assert points.max() == 9
    assert len(points) < 10


def test_the_time_really_left_leaves_out_pauses(days):
    sim = costly(days)
    for _ in range(30):
        sim.step()
    assert texts(plot.eta(sim.statistics).get_legend().get_texts()) == ["ETA"]
    sim.view.timer.advance(3600 * 10**9)
    really_left = plot.eta(sim.run().statistics).lines[1].get_ydata()
    assert really_left[0] == pytest.approx(sim.summary().wall_nanos / 1e9)


@pytest.mark.parametrize(
    "nanos",
    [[], [5], [5, 5], [0, 3], [0, 10**6], [0, 400 * 86_400 * 10**9], [0, 1, 2, 60 * 365 * 86_400 * 10**9]],
    ids=["empty", "one row", "equal times", "nanoseconds", "a millisecond", "a year", "a stray time"],
)
def test_odd_runs_draw_without_warnings(nanos):
    sim = costly([pl.DataFrame({"Timestamp": pl.Series(nanos, dtype=pl.Datetime("ns"))})], tuning="event")
    statistics = sim.run().statistics
    figure = Figure(figsize=(12, 9))
    for chart, ax in zip(CHARTS, figure.subplots(3, 3).flat, strict=True):
        chart(statistics, ax)
    assert all(np.isfinite([*ax.get_xlim(), *ax.get_ylim()]).all() for ax in rendered(figure).axes)


def test_charts_with_nothing_to_draw_say_why(sim, days):
    assert {texts(ax.texts)[0] for ax in costly(days).plot().axes} == {"No cycles yet"}
    assert "speed=" in texts(plot.lag(sim.statistics).texts)[0]


def test_time_by_operator_puts_the_slowest_first_and_leaves_names_as_text(sim):
    profile = sim.profile()
    ax = plot.time_by_operator(profile)
    rendered(ax.figure)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(profile.Nanos / 1e9)
    assert set(NAMES) < set(texts(ax.get_yticklabels()))
    assert ax._repr_png_().startswith(b"\x89PNG")


def test_wrong_arguments_are_named(sim):
    with pytest.raises(replay.ReplayError, match="not a table of statistics"):
        plot.cycle_time(sim.profile())
    with pytest.raises(replay.SettingError, match=r"not sim\.profile"):
        plot.time_by_operator(sim.statistics)
    with pytest.raises(replay.SettingError, match="each of the 2 tables"):
        plot.progress(sim.statistics, names=["quotes"])
    with pytest.raises(replay.SettingError, match="target: a bare number"):
        plot.cycle_time(sim.statistics, target=100)


@pytest.mark.parametrize("chart", [plot.arrival_rate, plot.ratio])
@pytest.mark.parametrize(("share", "is_by_title"), [(0.35, False), (0.9, True)])
def test_a_legend_never_covers_the_title(sim, chart, share, is_by_title):
    ax = Figure(figsize=(9, 3)).add_subplot()
    chart(sim.statistics, ax=ax)
    ax.set_position((0.05, 0.2, share, 0.6))  # as a neighbour's long labels do, once the figure is laid out
    rendered(ax.figure)
    (title,) = ax.findobj(lambda each: hasattr(each, "get_text") and each.get_text() == ax.get_title("left"))
    legend = ax.get_legend().get_window_extent()
    assert not legend.overlaps(title.get_window_extent())
    assert (legend.y1 > ax.bbox.y1) == is_by_title
