import gc
import re
import threading
import weakref

import polars as pl
import pytest

import replay
from replay.testing import ManualTimer


def ticking(rows=20, **options):
    """One row a second, and one row in each cycle of 100 ms."""
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, tuning="event", **options)
    number = pl.int_range(rows, eager=True)
    frame = pl.DataFrame({"Timestamp": (number * 10**9).cast(pl.Datetime("ns")), "Price": number + 7000})
    return sim, sim.add_table(frame, name="ticks").subscribe(lambda _: timer.advance(10**8))


def shown(panel, text):
    """Wait until the run's thread has drawn the text."""
    drawn = threading.Event()
    panel.body.observe(lambda change: drawn.set() if text in change.new else None, "value")
    return text in panel.body.value or drawn.wait(30)


def enabled(panel):
    buttons = (panel.pause_button, panel.resume_button, panel.step_button, panel.stop_button)
    return [button.description for button in buttons if not button.disabled]


def test_watching_starts_the_run_and_ends_on_the_newest_rows():
    sim, table = ticking()
    panel = sim.watch(table, rows=3)
    sim.wait()
    assert shown(panel, ">complete<")
    for text in (
        "20 of 20 rows",
        "1970-01-01 00:00:19",
        "10 rows/s",
        "Cycle time: 100 ms",
        ">7017<",
        ">7019<",
    ):
        assert text in panel.body.value
    assert ">7016<" not in panel.body.value


def test_the_buttons_pause_step_and_resume():
    sim, table = ticking()
    table.subscribe(lambda _: panel.pause_button.click() if len(table) == 5 else None)
    sim.step()
    panel = sim.watch(table)
    assert sim.state == "stopped"
    assert enabled(panel) == ["Resume", "Step"]
    panel.resume_button.click()
    assert shown(panel, ">paused<")
    panel.step_button.click()
    assert "6 of 20 rows" in panel.body.value
    assert (sim.state, enabled(panel)) == ("paused", ["Resume", "Step", "Stop"])
    panel.resume_button.click()
    sim.wait()
    panel.draw()
    assert (len(table), enabled(panel)) == (20, [])


def test_the_speed_menu_sets_the_speed_and_follows_it():
    sim, _ = ticking(speed=2.5)
    sim.step()
    panel = sim.watch()
    assert panel.speed_menu.label == "2.5× real time"
    panel.speed_menu.label = "100× real time"
    assert sim.settings.speed == 100
    sim.set_speed(7).step()
    assert (panel.speed_menu.label, sim.settings.speed) == ("7× real time", 7)
    panel.speed_menu.label = "As fast as possible"
    assert sim.settings.speed is None


def test_failures_of_the_run_and_of_a_step_are_shown_as_text():
    def fail(batch):
        raise ValueError(f"<b>{batch['Price'][0]}</b>")

    sim, table = ticking()
    panel = sim.watch(table.subscribe(fail))
    with pytest.raises(ValueError):
        sim.wait()
    assert shown(panel, "ValueError: &lt;b&gt;7000&lt;/b&gt;")
    assert ">failed<" in panel.body.value
    assert re.search(r"Raised at \S+test_panel.py:\d+: raise ValueError", panel.body.value)
    panel.step_button.click()
    assert "ValueError: &lt;b&gt;7001&lt;/b&gt;" in panel.body.value


def test_redraws_are_few_and_read_no_whole_table(monkeypatch):
    monkeypatch.delattr("replay.table.snapshots.Snapshots.to_polars")
    sim, table = ticking(rows=301)
    sim.step()
    panel, pages = sim.watch(table), []
    panel.body.observe(pages.append, "value")
    sim.run()
    assert len(pages) == 103  # as the controls go off, as the run begins, every third cycle, and the end


def test_a_closed_panel_costs_nothing():
    sim, _ = ticking()
    sim.step()
    sim.watch().close()
    assert not sim.view.observers


def test_wrong_tables_are_refused_before_the_run_starts():
    sim, table = ticking()
    with pytest.raises(replay.QueryError, match="another simulation"):
        sim.watch(ticking()[1])
    with pytest.raises(replay.QueryError, match="live tables, but got DataFrame"):
        sim.watch(table.to_polars())
    assert sim.state == "ready"


def test_a_finished_panel_does_not_keep_its_simulation_alive():
    sim = replay.AutoTuningSimulation()
    sim.watch(sim.add_table(replay.sample_market(100, 0)[0]))
    sim.wait()
    for thread in threading.enumerate():
        if thread.name == "replay":
            thread.join(1)
    alive = weakref.ref(sim)
    del sim
    gc.collect()
    assert alive() is None


def test_an_error_in_a_step_ends_the_wait_and_resume_finishes_the_run():
    sim, table = ticking()
    table.where("Price == 7003").subscribe(lambda _: sim.pause())
    table.where("Price == 7004").subscribe(lambda _: 1 / 0)
    table.where("Price == 7005").subscribe(lambda _: states.append(sim.state))
    panel, states = sim.watch(table), []
    assert shown(panel, ">paused<")
    panel.step_button.click()
    assert (panel.body.value.count("ZeroDivisionError"), enabled(panel)) == (1, ["Resume", "Step"])
    with pytest.raises(ZeroDivisionError):
        sim.wait()
    panel.resume_button.click()
    assert sim.wait()
    assert (states, sim.state, "ZeroDivisionError" in panel.body.value) == (["running"], "complete", False)
    assert "missed 1 row." in str(sim.summary())


def test_a_run_shows_as_running_before_its_first_cycle_and_can_be_stopped():
    sim = replay.AutoTuningSimulation(speed=1, target_cycle="1h")
    sim.add_table(replay.sample_market(100, 0)[0])
    panel = sim.watch()
    assert (">running<" in panel.body.value, enabled(panel)) == (True, ["Pause", "Stop"])
    panel.stop_button.click()
    assert (sim.state, enabled(panel)) == ("stopped", ["Resume", "Step"])


def test_the_controls_are_off_while_the_main_thread_waits():
    sim = replay.AutoTuningSimulation(speed=1, target_cycle="1h")
    sim.add_table(replay.sample_market(100, 0)[0])
    panel, changes = sim.watch(), []
    panel.pause_button.observe(lambda change: changes.append((change.new, "are off" in panel.body.value)), "disabled")
    assert not sim.wait("1ms")
    assert changes == [(True, True), (False, False)]
    sim.stop()


@pytest.mark.parametrize(("max_lag", "text"), [("1s", "7 s, over 1 s"), ("10s", "7 s, within 10 s")])
def test_a_paced_run_shows_its_lag_against_the_limit(max_lag, text):
    sim, table = ticking(speed=1)
    table.subscribe(lambda _: sim.view.timer.advance(68 * 10**8))
    sim.step()
    assert text in sim.watch(max_lag=max_lag).body.value


def test_progress_leaves_out_history():
    sim, _ = ticking(start="1970-01-01 00:00:14.5")
    sim.step()
    assert "1 of 5 rows" in sim.watch().body.value
