"""What `replay.capacity` takes, refuses, leaves alone and shows."""

import logging
import re
import signal
import sqlite3

import polars as pl
import pyarrow as pa
import pytest
from manual_zoo import SECOND, bursty, charging, usual, verdict_of
from workloads import MS, evenly

import replay
from replay.testing import ManualTimer

ROWS = bursty(60)


def test_sinks_work_and_leave_the_users_files_alone(tmp_path):
    (earlier := tmp_path / "rows.parquet").write_text("last night's")
    logger, timer = logging.getLogger("trial_traces"), ManualTimer()
    logger.setLevel(logging.DEBUG)

    def query(sim):
        table = charging(ROWS, usual, timer)(sim)
        table.write_parquet(earlier).write_csv(tmp_path / "rows.csv").trace(tmp_path / "trace.csv")
        sim.get_statistics_table().write_csv(tmp_path / "statistics.csv")

    verdict = replay.capacity(query, time_limit="10s", timer=timer, logger=logger)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "last night's"
    assert verdict.profile.set_index("Label").filter(like="write_parquet", axis=0)["RowsIn"].item() == len(ROWS)
    assert "called again in each" in str(verdict)


def test_a_source_is_opened_once():
    stream, timer = pa.RecordBatchReader.from_stream(ROWS), ManualTimer()
    assert replay.capacity(charging(stream, usual, timer), timer=timer).headroom == verdict_of(ROWS, usual).headroom


def test_options_reach_every_trial():
    seen, timer = set(), ManualTimer()

    def query(sim):
        table = charging(ROWS.with_columns(Sym=pl.lit("A")), usual, timer)(sim)
        table.subscribe(lambda batch: seen.update(batch["Sym"]))

    verdict = replay.capacity(
        query, timer=timer, new_keys="Sym", start="1970-01-01 00:00:40", end="1970-01-01 00:00:58"
    )
    assert {"A", "A~2", "A~50"} <= seen
    assert verdict.trials["Start"].min().second == 40 and verdict.trials["End"].max().second == 58
    assert verdict.headroom > 2 * verdict_of(ROWS, usual).headroom  # the largest burst is history


def test_a_short_limit_on_lag_shortens_the_default_cycle():
    assert verdict_of(ROWS, lambda call: 10_000 * call.rows, max_lag="50ms").keeps_up


def test_a_query_that_needs_distinct_rows_keeps_its_verdict_and_is_told_how():
    def query(sim):
        database = sqlite3.connect(":memory:")
        database.execute("CREATE TABLE orders (id PRIMARY KEY)")
        table = charging(ROWS.with_row_index("Id"), usual, timer)(sim)
        table.subscribe(lambda batch: database.executemany("INSERT INTO orders VALUES (?)", batch[["Id"]].rows()))

    timer = ManualTimer()
    verdict = replay.capacity(query, timer=timer)
    assert (verdict.keeps_up, verdict.headroom, verdict.headroom_is_lower_bound) == (True, 1, True)
    assert "IntegrityError" in str(verdict) and "new_keys=" in str(verdict)
    assert replay.capacity(query, timer=timer, new_keys="Id").headroom > 30


def test_an_error_on_the_recorded_rows_is_raised():
    with pytest.raises(ZeroDivisionError):
        verdict_of(ROWS, lambda call: 1 / 0)


@pytest.mark.parametrize(("at_call", "keeps_up"), [(5, None), (600, True)])
def test_ctrl_c_gives_what_is_known(at_call, keeps_up):
    calls, handler = iter(range(10**9)), signal.getsignal(signal.SIGINT)

    def cost(call):
        if next(calls) == at_call:
            signal.raise_signal(signal.SIGINT)
        return usual(call)

    verdict = verdict_of(ROWS, cost)
    assert verdict.was_interrupted and verdict.keeps_up is keeps_up and "Ctrl-C" in str(verdict)
    assert verdict.lag_nanos_max > 0 and next(calls) == at_call + 1
    assert signal.getsignal(signal.SIGINT) is handler


def test_too_little_time_is_no_pass():
    verdict = verdict_of(ROWS, lambda call: 80 * MS, time_limit="200ms")
    assert (verdict.keeps_up, verdict.headroom, verdict.headroom_is_lower_bound) == (None, 0, True)
    assert "time_limit" in verdict.reason and verdict.trials["Passed"].isna().all()


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_few_rows_are_enough(rows):
    verdict = verdict_of(evenly(rows, 10 * SECOND), lambda call: 10 * MS * call.rows)
    assert verdict.keeps_up and verdict.headroom == pytest.approx(90, rel=0.04)


@pytest.mark.parametrize(
    ("query", "options", "words"),
    [
        ("query.py", {}, "needs a function"),
        (lambda sim: None, {}, "added no table"),
        (lambda sim: sim.add_table(evenly(0)), {}, "no rows"),
        (lambda sim: (sim.add_table(ROWS), sim.run()), {}, "ran the simulation"),
        (print, {"speed": 2}, "Leave speed= out"),
        (print, {"volume": 2}, "Leave volume= out"),
        (print, {"time_limit": 5}, "time_limit"),
        (print, {"max_lag": "1s", "target_cycle": "1s"}, "shorter target_cycle"),
    ],
)
def test_what_cannot_be_measured_is_refused(query, options, words):
    with pytest.raises(replay.ReplayError, match=words):
        replay.capacity(query, **options)


def test_the_progress_bar_names_each_trial(capsys):
    verdict_of(ROWS, usual, progress=True)
    shown = capsys.readouterr().err
    assert re.search(r"trial \d+: [\d.]+× the volume", shown) and shown.split("\r")[-1].startswith("100%")


@pytest.mark.parametrize("cost", [usual, lambda call: 2 * SECOND], ids=["passes", "fails"])
def test_the_plot_and_the_page_show_every_trial(cost, tmp_path):
    verdict = verdict_of(ROWS, cost)
    lag, volumes, speeds = verdict.plot().axes
    assert lag.collections[0].get_segments() and "limit 1 s" in [line.get_label() for line in lag.lines]
    at_real_time = len(verdict.trials.query("Speed == Volume == 1"))
    points = [len(line.get_xdata()) for ax in (volumes, speeds) for line in ax.lines if "limit" not in line.get_label()]
    assert sum(points) == len(verdict.trials) + at_real_time
    page = verdict.report(tmp_path / "verdict.html").read_text("utf-8")
    assert page.index(verdict.lines()[0]) < page.index("<img")
    assert len(re.findall(">(passed|failed)<", page)) == len(verdict.trials)


def test_a_warning_comes_once_and_tuning_does_not_matter(caplog):
    timer = ManualTimer()

    def query(sim):
        table = sim.add_table(pl.concat([ROWS, ROWS.clear(1)]), on_null="drop")
        table.subscribe(lambda batch: timer.advance(2 * MS + 30_000 * len(batch)))

    assert replay.capacity(query, timer=timer, tuning="event").headroom == verdict_of(ROWS, usual).headroom
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("each", "keeps_up"), [(MS, True), (1200 * MS, False)])
def test_work_on_the_statistics_counts(each, keeps_up):
    timer = ManualTimer()

    def query(sim):
        charging(evenly(20, 3700 * MS), lambda call: 10 * MS * call.rows, timer)(sim)
        sim.get_statistics_table().subscribe(lambda row: timer.advance(each))

    assert replay.capacity(query, timer=timer, time_limit="10m").keeps_up is keeps_up


@pytest.mark.parametrize("rows", [1, 4, 300])
@pytest.mark.parametrize("cost", [lambda call: 2 * SECOND, lambda call: 2 * SECOND * (call.calls_before == 0)])
def test_a_volume_that_leaves_no_rows_is_no_headroom(rows, cost):
    verdict = verdict_of(evenly(rows, 7 * SECOND), cost)
    assert (verdict.keeps_up, verdict.headroom, verdict.max_speed) == (False, 0, None)


def test_a_step_that_got_no_rows_is_named():
    timer = ManualTimer()
    verdict = replay.capacity(lambda sim: charging(ROWS, usual, timer)(sim).head(0).subscribe(len), timer=timer)
    assert "No rows reached subscribe(len)" in str(verdict)
