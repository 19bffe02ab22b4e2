"""Failures, Ctrl-C, pacing, and control from other threads."""

import itertools
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
import pytest
from helpers import SECOND, at, clock_seconds, collected, counting, stepping

import replay
from replay.testing import ManualTimer

MS = 10**6
CONTROL_MODULES = (
    "replay.run.driver",
    "replay.run.interrupts",
    "replay.run.loop_exit",
    "replay.run.turns",
    "replay.run.view",
    "replay.run.process",
    "replay.controls",
    "threading",
    "contextlib",
)


def failing_once(on_value):
    failed = []

    def my_function(batch):
        if on_value in batch["N"] and not failed:
            failed.append(True)
            raise KeyError("mine")
        return batch

    return my_function


def test_a_subscribers_error_reaches_the_caller_and_the_run_can_go_on():
    sim = stepping()
    table = sim.add_table(counting(6))
    table.subscribe(failing_once(3))
    later, last = collected(table, "N"), table.last_by()
    with pytest.raises(KeyError, match="mine") as caught:
        sim.run()
    assert traceback.extract_tb(caught.tb)[-1].name == "my_function"
    assert "table.subscribe(failing_once(3))" in caught.value.__notes__[0]
    assert sim.statistics["TotalRowsReleased"].iloc[-1] == len(table) == last.to_polars()["N"].item() + 1 == 4
    sim.run()
    assert later == [[0, 1], [2], [3], [4], [5]]
    assert clock_seconds(sim) == [1, 2, 3, 4, 5]


def test_after_an_error_in_map_batches_tables_show_the_cycle_before():
    sim = stepping()
    table = sim.add_table(counting(6))
    before = table.agg_by("Sum=sum(N)")
    after = table.map_batches(failing_once(3)).agg_by("Sum=sum(N)")
    with pytest.raises(KeyError, match="map_batches") as caught:
        sim.run()
    assert traceback.extract_tb(caught.tb)[-1].name == "my_function"
    assert len(table) == sim.statistics["TotalRowsReleased"].iloc[-1] == 3
    meanwhile = table.agg_by("Sum=sum(N)")
    assert [each.to_polars().item() for each in (before, after, meanwhile)] == [3, 3, 3]
    sim.run()
    assert [each.to_polars().item() for each in (before, after, meanwhile)] == [15, 15, 15]


def test_an_operator_that_fails_half_way_names_its_line_and_ends_the_run():
    sim = stepping()
    total = sim.add_table(at(0, 2, 4, N=[2**62] * 3)).agg_by("Sum=sum(N)")
    with pytest.raises(replay.QueryError, match=r"(?s)does not fit Int64.*test_controls.py:\d+: total = "):
        sim.run()
    assert total.to_polars().item() == 2**62
    with pytest.raises(replay.StateError, match="cannot go on"):
        sim.run()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("drive", ["run", "step", "cycles"])
def test_ctrl_c_at_any_moment_loses_and_repeats_nothing(seed, drive, tmp_path):
    rng, sim = random.Random(seed), stepping("3s")
    table = sim.add_table(counting(60))
    joined = table.aj(table, "Timestamp>Timestamp", "Before=N").write_csv(tmp_path / "out.csv")
    seen, total = collected(joined, "Before"), joined.agg_by("Sum=sum(N)")

    def interrupt_soon(frame, event, argument):
        nonlocal lines
        if frame.f_globals["__name__"] == "enum":  # raising from a tracer in its handlers upsets the interpreter
            return None
        lines -= 1
        if lines == 0:
            signal.raise_signal(signal.SIGINT)
        return interrupt_soon

    interrupts = 0
    while sim.state != "complete":
        lines = int(2 ** rng.uniform(0, 12))
        try:
            sys.settrace(interrupt_soon)
            {"run": sim.run, "step": sim.step, "cycles": lambda: list(sim.cycles())}[drive]()
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
    sim.run()
    assert interrupts
    assert [value for batch in seen for value in batch] == [None, *range(59)]
    assert total.to_polars().item() == sum(range(60))
    assert pl.read_csv(tmp_path / "out.csv")["N"].to_list() == list(range(60))
    assert clock_seconds(sim) == [*range(3, 60, 3), 59]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_breaks_into_code_that_is_stuck():
    sim, steps = stepping(), []

    def stuck(batch):
        if not steps:
            signal.raise_signal(signal.SIGINT)
            steps.append("survived the first")
            signal.raise_signal(signal.SIGINT)
            steps.append("survived the second")
        return batch

    table = sim.add_table(counting(4)).map_batches(stuck, schema=counting(0).schema)
    with pytest.raises(KeyboardInterrupt):
        sim.run()
    assert steps == ["survived the first"]
    sim.run()
    assert table.to_polars().equals(counting(4))


def paced(rows, cost_per_row, **options):
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, **options)
    table = sim.add_table(rows)
    table.subscribe(lambda batch: timer.advance(cost_per_row * len(batch)))
    return sim, table, timer


def test_pacing_does_not_drift():
    sim, _, timer = paced(counting(1001), 7 * MS, speed=10)
    sim.run()
    assert clock_seconds(sim) == list(range(1, 1001))
    assert timer.monotonic_ns() == 100 * SECOND + 7 * MS
    assert sim.statistics["LagNanos"].tolist() == [114 * MS] + [7 * MS] * 999


def test_a_query_that_cannot_keep_up_falls_behind_by_the_lag():
    sim, _, _ = paced(counting(8), 200 * MS, speed=10)
    sim.run()
    assert clock_seconds(sim) == [1, 5, 7]
    # The second cycle ends at 1.3 s, and its oldest row was due at 0.2 s.
    assert sim.statistics["LagNanos"].tolist() == [500 * MS, 1100 * MS, 1100 * MS]
    assert sim.statistics["NextCycleDataStepNanos"].tolist() == [4 * SECOND, 2 * SECOND, 0]
    assert sim.summary().max_lag_nanos == 1100 * MS


def test_the_speed_can_change_mid_run():
    sim, table, timer = paced(counting(20), MS, speed=10)
    table.where("N == 3").subscribe(lambda batch: sim.set_speed(50))
    table.where("N == 13").subscribe(lambda batch: sim.set_speed(None).set_minimum_step_nanos(9 * SECOND))
    sim.run()
    assert clock_seconds(sim) == [1, 2, 3, 8, 13, 19]
    assert timer.monotonic_ns() == 511 * MS
    assert sim.statistics["LagNanos"].isna().tolist() == [False] * 5 + [True]


def test_a_paced_run_can_skip_gaps():
    sim, _, timer = paced(at(0, 1, 5000, 5001), 0, speed=10, skip_gaps=True)
    sim.run()
    assert clock_seconds(sim) == [1, 5000, 5001]
    assert timer.monotonic_ns() == 300 * MS


@pytest.mark.parametrize("options", [{"speed": 10}, {"min_step": "1s", "max_step": "1s"}])
def test_paused_time_counts_in_no_ratio_or_eta(options):
    columns = ["DataTimestamp", "ETANanos", "DataTimeRealTimeRatio", "LagNanos"]
    expected = paced(counting(10), MS, **options)[0].run().statistics[columns]
    sim, table, timer = paced(counting(10), MS, **options)
    reached = threading.Event()
    table.where("N == 4").subscribe(lambda batch: (sim.pause(), reached.set()))
    sim.start()
    reached.wait()
    sim.pause()
    timer.advance(3600 * SECOND)
    assert (sim.state, len(table), sim.wait("1ms")) == ("paused", 5, False)
    sim.step()
    timer.advance(3600 * SECOND)
    assert len(table) == 6
    assert sim.resume().wait()
    assert sim.statistics[columns].equals(expected)


def test_a_subscriber_can_stop_the_run_and_run_carries_on():
    sim = stepping()
    table = sim.add_table(counting(9))
    table.where("N == 4").subscribe(lambda batch: sim.stop())
    assert (len(sim.run().statistics), len(table), sim.state) == (4, 5, "stopped")
    assert (len(sim.run().statistics), len(table), sim.state) == (8, 9, "complete")


def test_a_background_failure_is_logged_and_raised_by_wait(caplog):
    sim = stepping()
    sim.add_table(counting(6)).subscribe(failing_once(3))
    sim.start()
    with pytest.raises(KeyError, match="mine"):
        sim.wait()
    assert sim.state == "failed"
    assert "KeyError: 'mine'" in caplog.text
    assert sim.start().wait()
    assert sim.state == "complete"


@pytest.mark.parametrize("call", ["run", "step", "start", "wait"])
def test_a_subscriber_cannot_drive_the_run_that_called_it(call):
    sim = stepping()
    sim.add_table(counting(3)).subscribe(lambda batch: getattr(sim, call)())
    with pytest.raises(replay.StateError):
        sim.run()


@pytest.mark.parametrize("seed", range(5))
def test_other_threads_control_the_run_and_read_whole_snapshots(seed):
    rows, sim, failures = 3000, stepping("2s", memory_budget=0), []
    table = sim.add_table(counting(rows))
    running = table.update_by("Sum=cum_sum(N)")
    totals = table.update("Key=N % 5").agg_by(["Count=count()", "Sum=sum(N)"], "Key")
    seen = collected(running, "N")

    def read():
        frame = running.to_polars()
        assert frame["Sum"].equals(pl.int_range(len(frame), eager=True).cum_sum())
        count, total = totals.to_polars().select("Count", "Sum").sum().row(0)
        assert total == count * (count - 1) // 2
        assert sim.get_statistics_table().to_polars()["TotalRowsReleased"].is_sorted()

    def restart():
        try:
            sim.stop().start()
        except replay.StateError as error:
            assert "running already" in str(error)

    def meddle(rng):
        try:
            for _ in range(40):
                rng.choice([read, read, sim.pause, sim.resume, sim.resume, restart, lambda: table.tail(1)])()
        except BaseException as error:
            failures.append(error)

    sim.start()
    threads = [threading.Thread(target=meddle, args=[random.Random(f"{seed} {n}")], daemon=True) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)
    assert not failures
    assert sim.stop().start().wait("60s")
    assert [value for batch in seen for value in batch] == list(range(rows))
    assert totals.to_polars()["Count"].sum() == rows


def test_a_cycles_loop_that_is_entered_again_gets_the_cycle_that_a_failure_kept_from_it():
    sim, seen = stepping(), []
    table = sim.add_table(counting(6)).subscribe(failing_once(3))
    with pytest.raises(KeyError):
        seen.extend(value for cycle in sim.cycles() for value in cycle.rows(table)["N"])
    assert sim.state == "failed"
    seen.extend(value for cycle in sim.cycles() for value in cycle.rows(table)["N"])
    assert (seen, sim.state) == (list(range(6)), "complete")


def test_a_cycles_loop_can_be_paused_and_says_if_it_was_overtaken():
    sim, states = stepping(), []
    table = sim.add_table(counting(6))

    def look_and_resume():
        states.append((sim.state, len(table)))
        sim.resume()

    with pytest.raises(replay.StateError, match="missed its rows"):
        for cycle in sim.cycles():
            if cycle.index:
                sim.step()
            else:
                sim.pause()
                threading.Thread(target=look_and_resume).start()
    assert states == [("paused", 2)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_a_wait():
    sim = replay.AutoTuningSimulation(speed=1)
    sim.add_table(at(0, 3600))
    sim.start().pause()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.01, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        sim.wait()
    assert sim.state == "paused"
    sim.stop()


def interrupted_at(moment, action):
    """Whether Ctrl-C came during `action`. Python looks for signals as a function starts, and after a built-in."""
    left = moment

    def count_down(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and frame.f_globals.get("__name__") in CONTROL_MODULES:
            left -= 1
            if left == -1:
                signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count_down)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert left >= 0, "Ctrl-C was lost"
    return False


@pytest.mark.parametrize(
    "drive",
    [
        pytest.param(lambda sim: sim.step(), id="step"),
        pytest.param(lambda sim: list(sim.cycles()), id="cycles"),
        pytest.param(lambda sim: sim.start().wait(), id="background"),
        pytest.param(lambda sim: sim.pause().resume().stop(), id="controls"),
    ],
)
def test_ctrl_c_inside_the_controls_leaves_no_lock_or_claim_behind(drive, tmp_path):
    for moment in itertools.count():
        sim, path = stepping(), tmp_path / f"{moment}.csv"
        sim.add_table(counting(2)).write_csv(path)
        if not interrupted_at(moment, partial(drive, sim)):
            break
        assert sim.wait("10s"), moment
        assert sim.state != "running", moment
        assert not sim._driver._turns.waiting, moment
        if sim.state != "complete":
            assert sim.start().wait("10s"), moment
        assert pl.read_csv(path)["N"].to_list() == [0, 1], moment
    assert moment > 10


def test_ctrl_c_in_a_step_leaves_a_paused_background_run_paused():
    sim, reached = stepping(), threading.Event()
    table = sim.add_table(counting(6))

    def interrupt(batch):
        signal.raise_signal(signal.SIGINT)
        with ThreadPoolExecutor() as pool:
            stops.extend(
                [sim._query.interrupts.is_pending, pool.submit(lambda: sim._query.interrupts.is_pending).result()]
            )

    stops = []
    table.where("N == 2").subscribe(lambda batch: (sim.pause(), reached.set()))
    table.where("N == 3").subscribe(interrupt)
    sim.start()
    reached.wait()
    with pytest.raises(KeyboardInterrupt):
        sim.step()
    assert (stops, sim.state) == ([True, False], "paused")
    assert sim.resume().wait()
    assert len(table) == 6


def test_starting_in_the_background_sets_the_signal_handler_anew(monkeypatch):
    """That removes polars' native handler, which Python cannot see, and which aborts queries on any thread."""
    sim, handlers, install = stepping(), [], signal.signal
    sim.add_table(counting(2))
    monkeypatch.setattr(signal, "signal", lambda number, handler: handlers.append(handler) or install(number, handler))
    sim.start()
    assert handlers[-1:] == [signal.default_int_handler]
    assert sim.wait()
