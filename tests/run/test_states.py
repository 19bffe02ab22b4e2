"""The state machine, against a model, under random sequences of controls, failures and Ctrl-C."""

import random
import signal
import threading

import polars as pl
import pytest
from helpers import SECOND, at, clock_seconds, collected, counting, stepping

import replay
from replay.run.states import TRANSITIONS, Event, State

ROWS = 24
PATIENCE = "20s"


class Mishap(Exception):
    pass


class Game:
    """A run of one row a cycle, in which something is planned for an upcoming row, beside a model of it."""

    def __init__(self, rng, path):
        self.rng, self.path, self.sim = rng, path, replay.AutoTuningSimulation(tuning="event")
        self.plans, self.reached = {}, threading.Event()
        path.write_text("earlier")
        self.table = self.sim.add_table(counting(ROWS)).map_batches(self.operator, schema=counting(0).schema)
        self.table.write_csv(path).subscribe(self.subscriber)
        self.seen = collected(self.table, "N")
        self.state, self.rows, self.missed, self.rows_in_file = "ready", 0, 0, None

    def operator(self, batch):
        if self.plans.get(batch["N"][0]) == "operator fails":
            self.plans.clear()
            raise Mishap
        return batch

    def subscriber(self, batch):
        plan = self.plans.pop(batch["N"][0], None)
        if plan == "subscriber fails":
            raise Mishap
        if plan == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        elif plan is not None:
            getattr(self.sim, plan)()
            self.reached.set()

    def plan(self, within, *choices):
        """Plan something for one of the next rows, and move the model to just after it."""
        plan, row = self.rng.choice(choices), self.rows + self.rng.randrange(within)
        self.reached.clear()
        if row >= ROWS:
            self.state, self.rows = "complete", ROWS
            return None
        self.plans[row], self.rows = plan, row + (plan != "operator fails")
        self.missed += plan == "subscriber fails"
        self.state = "failed" if plan and "fails" in plan else "paused" if plan == "pause" else "stopped"
        if self.rows == ROWS and self.state != "failed":
            self.state = "complete"
        return plan

    def expecting(self, plan, action):
        if plan == "ctrl-c" or self.state == "failed":
            with pytest.raises(KeyboardInterrupt if plan == "ctrl-c" else Mishap):
                action()
        else:
            action()

    def ended(self):
        if self.state in ("stopped", "complete") or (self.state == "failed" and self.rows_in_file is not None):
            self.rows_in_file = self.rows

    def run(self):
        if self.state == "paused":
            with pytest.raises(replay.StateError, match="running already"):
                self.rng.choice([self.sim.run, self.sim.start])()
            return
        self.expecting(self.plan(4, "stop", "ctrl-c", "subscriber fails", "operator fails"), self.sim.run)
        self.ended()

    def start(self):
        control = self.sim.resume if self.state == "paused" else self.sim.start
        if self.state == "failed":
            control = self.rng.choice([self.sim.start, self.sim.resume])
        plan = self.plan(4, "pause", "pause", "pause", "stop", "subscriber fails", "operator fails")
        control()
        if self.state == "paused":
            assert self.reached.wait(20)
            self.sim.pause()
        else:
            self.expecting(plan, lambda: self.sim.wait(PATIENCE))
        self.ended()

    def step(self):
        was_paused = self.state == "paused"
        plan = self.plan(1, None, None, "stop", "ctrl-c", "subscriber fails", "operator fails")
        if was_paused and self.state == "stopped" and plan != "stop":
            self.state = "paused"
        self.expecting(plan, self.sim.step)
        if self.state != "stopped" or plan == "stop":
            self.ended()

    def stop(self):
        self.sim.stop()
        if self.state in ("paused", "stopped"):
            self.state = "stopped"
            self.ended()

    def pause(self):
        self.sim.pause()

    def resume(self):
        if self.state not in ("paused", "failed"):
            self.sim.resume()

    def wait(self):
        if self.state == "failed":
            self.expecting(None, self.sim.wait)
        else:
            assert self.sim.wait("1ms") == (self.state != "paused")

    def check(self):
        assert (self.sim.state, len(self.table)) == (self.state, self.rows)
        if self.rows_in_file is None:
            assert self.path.read_text() == "earlier"
        else:
            assert pl.read_csv(self.path)["N"].to_list() == list(range(self.rows_in_file))


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_controls_follows_the_model_and_loses_no_row(seed, tmp_path):
    game = Game(random.Random(seed), tmp_path / "out.csv")
    moves = [game.run, game.start, game.start, game.step, game.step, game.stop, game.pause, game.resume, game.wait]
    while game.state != "complete":
        game.rng.choice(moves)()
        game.check()
    for move in moves:
        move()
        game.check()
    assert game.seen == [[row] for row in range(ROWS)]
    assert clock_seconds(game.sim) == list(range(ROWS))
    assert sum(game.sim.summary().missed_rows.values()) == game.missed
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_every_state_can_be_reached_and_can_reach_the_end():
    def reachable(state):
        found = {state}
        for _ in State:
            found |= {after for each in found for after in TRANSITIONS[each].values()}
        return found

    assert reachable(State.READY) == set(State)
    assert all(State.COMPLETE in reachable(state) for state in State)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)


@pytest.mark.parametrize(
    "options",
    [{}, {"tuning": "event"}, {"tuning": "ratio"}, {"speed": 7}, {"skip_gaps": True}, {"min_step": "1h"}],
    ids=str,
)
def test_until_stops_the_clock_exactly_there(options):
    sim, seconds = replay.AutoTuningSimulation(timer=replay.testing.ManualTimer(), **options), [1, 2, 3, 30, 31]
    table = sim.add_table(at(*seconds, N=seconds))
    seen = collected(table, "N")
    assert not len(sim.run(until="1970-01-01 00:00:00.5").statistics)
    for until in (1, 2.5, 2.5, 3, 17):
        sim.run(until=f"1970-01-01 00:00:{until:04.1f}")
        assert (sim.state, clock_seconds(sim)[-1]) == ("stopped", until)
        assert table["N"].to_list() == [each for each in seconds if each <= until]
        assert sim.statistics["NextCycleDataStepNanos"].iloc[-1] > 0
    with pytest.raises(replay.SettingError, match="cannot go back"):
        sim.run(until="1970-01-01 00:00:16")
    assert sim.run(until="1971-01-01").state == "complete"
    assert [value for batch in seen for value in batch] == seconds
    assert clock_seconds(sim) == sorted(set(clock_seconds(sim)))


def test_until_leaves_an_open_bar_open_and_is_forgotten_after_a_failure():
    sim = stepping("2s")
    table = sim.add_table(counting(9))
    bars = collected(table.bars("5s", "N=sum(N)"), "N")
    table.where("N == 4").subscribe(lambda batch: 1 / 0)
    sim.run(until="1970-01-01 00:00:03")
    assert bars == []
    with pytest.raises(ZeroDivisionError):
        sim.run(until="1970-01-01 00:00:06")
    sim.run()
    assert (bars, clock_seconds(sim)) == ([[10], [26]], [2, 3, 5, 7, 8])


def test_a_coroutine_can_control_the_run_that_awaits_it():
    sim = stepping()
    table = sim.add_table(counting(6))

    async def stop(batch):
        sim.stop()

    table.where("N == 3").subscribe(stop)
    assert sim.start().wait(PATIENCE)
    assert sim.state == "stopped" and len(table) >= 4  # later cycles do not wait for the call
    assert (sim.run().state, len(table)) == ("complete", 6)


def test_closing_an_old_loop_does_not_end_the_one_that_took_over():
    sim = stepping()
    table = sim.add_table(counting(6))
    old = sim.cycles()
    next(old)
    for _ in sim.cycles():
        old.close()
    assert (sim.state, len(table)) == ("complete", 6)


def test_a_default_step_bound_gives_way():
    hour, rows = 3600 * SECOND, at(0, 12 * 3600)
    for sim in (
        replay.AutoTuningSimulation(min_step="5h"),
        replay.AutoTuningSimulation().set_minimum_step_nanos(5 * hour),
    ):
        sim.add_table(rows)
        assert clock_seconds(sim.run()) == [5 * 3600, 10 * 3600, 12 * 3600]
    sim = replay.AutoTuningSimulation(max_step="400us")
    sim.add_table(at(0, 0.001))
    assert clock_seconds(sim.run()) == [0.0004, 0.0008, 0.001]


@pytest.mark.parametrize("tuning", ["lookahead", "ratio"])
def test_years_of_daily_rows_take_no_empty_cycles_unless_the_longest_step_was_set(tuning):
    days, timer = at(*range(0, 400 * 86_400, 86_400)), replay.testing.ManualTimer()
    sim = replay.AutoTuningSimulation(tuning=tuning, timer=timer)
    sim.add_table(days)
    assert sim.run().statistics["CycleRows"].tolist() == [1] * 400
    assert sim.summary().data_nanos == 399 * 86_400 * SECOND
    bounded = replay.AutoTuningSimulation(tuning=tuning, timer=timer, max_step="12h")
    bounded.add_table(days)
    assert bounded.run().statistics["NextCycleDataStepNanos"].max() == 12 * 3600 * SECOND


def test_the_eta_of_daily_rows_counts_no_empty_cycles():
    sim = replay.AutoTuningSimulation(timer=replay.testing.ManualTimer())
    sim.add_table(at(*range(0, 400 * 86_400, 86_400))).subscribe(lambda _: sim.view.timer.advance(10**6))
    assert sim.run().statistics["ETANanos"][199] == pytest.approx(200 * 10**6, rel=0.05)
