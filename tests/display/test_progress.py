import io
import sys

import polars as pl
import pytest

import replay
from replay.testing import ManualTimer


class Terminal(io.StringIO):
    def isatty(self):
        return True


def ticking(rows=10, cycle_ms=100, **options):
    """One row a second, and one row a cycle."""
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, tuning="event", **options)
    times = (pl.int_range(rows, eager=True) * 10**9).cast(pl.Datetime("ns"))
    table = sim.add_table(pl.DataFrame({"Timestamp": times}))
    return sim, table.subscribe(lambda _: timer.advance(cycle_ms * 10**6))


def drawn(text):
    return [line.rstrip() for line in text.split("\r")[1:]]


def test_the_bar_shows_data_time_rate_and_eta_four_times_a_second(capsys):
    ticking(progress=True)[0].run()
    out, err = capsys.readouterr()
    lines = drawn(err)
    assert [line[:4] for line in lines] == [" 10%", " 40%", " 70%", "100%", "100%"]
    assert "1970-01-01 00:00:03  10 rows/s  7.5×  ETA " in lines[1]
    assert lines[-1].endswith("done")
    assert err.endswith("\n")
    assert out == ""


@pytest.mark.parametrize(
    ("progress", "stream", "is_shown"),
    [(None, io.StringIO, False), (None, Terminal, True), (True, io.StringIO, True), (False, Terminal, False)],
)
def test_who_gets_a_bar(monkeypatch, progress, stream, is_shown):
    monkeypatch.setattr(sys, "stderr", stream())
    sim, table = ticking(progress=progress)
    observers = []
    table.subscribe(lambda _: observers.append(len(sim.view.observers)))
    sim.run()
    assert bool(sys.stderr.getvalue()) == is_shown
    assert set(observers) == {int(is_shown)}
    assert not sim.view.observers


def test_a_loop_that_is_left_ends_its_line_and_the_next_run_starts_another(capsys):
    sim, _ = ticking(progress=True)
    for cycle in sim.cycles():
        if cycle.index == 1:
            break
    first = capsys.readouterr().err
    assert drawn(first)[-1].startswith(" 20%")
    assert first.endswith("\n")
    sim.step()
    assert capsys.readouterr().err == ""
    sim.run()
    assert drawn(capsys.readouterr().err)[-1].endswith("done")
    sim.run()
    assert capsys.readouterr().err == ""


def test_a_failure_ends_the_line_before_its_traceback(capsys):
    sim, table = ticking(progress=True)
    table.subscribe(lambda _: 1 / (3 - len(table)))
    with pytest.raises(ZeroDivisionError):
        sim.run()
    err = capsys.readouterr().err
    assert drawn(err)[-1].startswith(" 30%")
    assert err.endswith("\n")


def test_slow_drawing_is_rationed_and_is_in_no_cycle(monkeypatch):
    sim, _ = ticking(rows=300, progress=True)

    class SlowTerminal(io.StringIO):
        def flush(self):
            sim.view.timer.advance(50 * 10**6)

    monkeypatch.setattr(sys, "stderr", SlowTerminal())
    summary = sim.run().summary()
    assert summary.cycle_nanos_max == 100 * 10**6
    assert 1 < summary.wall_nanos / (300 * 100 * 10**6) < 1.03


def test_an_ascii_stream_gets_an_ascii_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), "ascii"))
    ticking(progress=True, cycle_ms=0.01)[0].run()
    assert b"100%|###" in sys.stderr.buffer.getvalue()


def test_a_closed_stream_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sim, table = ticking(progress=True)
    table.subscribe(lambda _: sys.stderr.close())
    assert sim.run().state == "complete"


def test_an_empty_table_is_done_at_once(capsys):
    ticking(rows=0, progress=True)[0].run()
    assert drawn(capsys.readouterr().err)[-1].startswith("100%")
