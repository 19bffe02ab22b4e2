"""Running, pacing, pausing and stopping: the half of the simulation that moves the clock."""

import logging
from collections.abc import Iterator
from typing import Self

from replay.clock.timer import Timer
from replay.cycle import Cycle
from replay.engine.node import Node
from replay.engine.profiled import Profiled
from replay.errors import SettingError
from replay.outputs.outlets import Outlet
from replay.run import process
from replay.run.driver import Driver
from replay.run.loop import Loop
from replay.run.query import Query
from replay.run.settings import (
    Settings,
    positive_duration,
    positive_number,
    whole_number,
)
from replay.run.states import State
from replay.run.turns import Turns
from replay.run.view import RunView
from replay.times.durations import Duration
from replay.times.instants import Instant, format_instant, instant_nanos


class Controls:
    def __init__(self, settings: Settings, timer: Timer, logger: logging.Logger) -> None:
        turns = Turns()
        self.settings, self.logger = settings, logger
        self._query = Query(timer.monotonic_ns, logger, settings.keep_rows, turns)
        self._loop = Loop(settings, self._query, timer, logger)
        self._driver = Driver(self._loop, turns)
        self.view = RunView(self._driver)
        """What displays and tools read of the run."""

    def set_minimum_step_nanos(self, nanos: int) -> Self:
        """Set the shortest step, from the next cycle on.

        Args:
            nanos: The least data time of one cycle, in nanoseconds. It may not be above a maximum that you set.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.set_minimum_step_nanos(24 * 3600 * 10**9).run().summary().cycles
            1
        """
        return self._set_steps(whole_number(nanos, "The minimum step", 1), self.settings.max_step_ns)

    def set_maximum_step_nanos(self, nanos: int) -> Self:
        """Set the longest step, from the next cycle on.

        Args:
            nanos: The most data time of one cycle, in nanoseconds. It may not be below a minimum that you set.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> _ = sim.set_maximum_step_nanos(60 * 10**9).run()
            >>> int(sim.statistics["NextCycleDataStepNanos"].max())
            60000000000
        """
        return self._set_steps(self.settings.min_step_ns, whole_number(nanos, "The maximum step", 1))

    def _set_steps(self, min_step_ns: int | None, max_step_ns: int | None) -> Self:
        with self._query.between_cycles():
            self.settings.set_steps(min_step_ns, max_step_ns)
            self._loop.replan()
        return self

    def set_speed(self, speed: float | None) -> Self:
        """Pace the clock, from the next cycle on.

        Args:
            speed: A multiple of real time. None goes back to tuning, which runs as fast as the query allows.

        Example:
            >>> sim = replay.AutoTuningSimulation(speed=1)
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.step()  # at real time
            True
            >>> sim.set_speed(None).run().state
            'complete'
        """
        checked = None if speed is None else positive_number(speed, "speed")
        with self._query.between_cycles():
            self.settings.speed = checked
            self._loop.replan()
        return self

    def run(self, *, until: Instant | None = None) -> Self:
        """Run to completion. After Ctrl-C, `stop`, `until` or an error in a subscriber, it carries on from there.

        Args:
            until: Stop, as `stop` does, with the clock exactly at this time. Without a zone it is read in the data's.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.run(until="2024-03-01 12:00").state
            'stopped'
            >>> str(sim.statistics["DataTimestamp"].iloc[-1])
            '2024-03-01 12:00:00-05:00'
            >>> sim.run().state, len(quotes)
            ('complete', 1000)
        """
        until_ns = None if until is None else self._time_ahead(until)
        self._before_running()
        with self.view.blocking():
            self._show_progress()
            self._driver.run(until_ns)
        return self

    def _time_ahead(self, until: Instant) -> int:
        zone = self._loop.log.zone
        until_ns, start = instant_nanos(until, zone, "until"), self.settings.window(zone)[0]
        if until_ns < (earliest := self.view.clock_ns if start is None else max(self.view.clock_ns, start)):
            raise SettingError(
                f"until ({until}) is before {format_instant(earliest, zone)}, and the clock cannot go back from there."
                " Give a later time, or build a new simulation."
            )
        return until_ns

    def step(self) -> bool:
        """Run one cycle, and say whether there was one to run. A run in the background must be paused first.

        Example:
            >>> sim = replay.AutoTuningSimulation(min_step="24h")
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.step(), sim.step()
            (True, False)
        """
        if self._driver.state is State.READY:
            self._before_running()
        return self._driver.step()

    def cycles(self) -> Iterator[Cycle]:
        """Run cycle by cycle in a `for` loop, whose body counts as cycle time. `break` acts as `stop`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sum(len(cycle.rows(quotes)) for cycle in sim.cycles())
            1000
        """
        self._before_running()
        self._show_progress()
        body = Profiled("body of the cycles() loop")
        self._loop.loop_bodies.append(body)
        outlets: dict[Node, Outlet] = {}
        turns = self._driver.cycles(body)
        try:
            for _ in turns:
                yield Cycle(self._loop, outlets)
        finally:
            turns.close()

    def start(self) -> Self:
        """Run in the background, for as long as you hold the simulation or one of its tables.

        A failure is logged, and raised by `wait`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.start().wait(), len(quotes)
            (True, 1000)
        """
        self._before_running()
        self._driver.start()
        return self

    def pause(self) -> Self:
        """Hold the run once the current cycle is over. Paused time counts in no ratio, lag or ETA.

        Example:
            >>> sim = replay.AutoTuningSimulation(speed=1)
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.start().pause().state
            'paused'
            >>> _ = sim.stop()
        """
        self._driver.pause()
        return self

    def resume(self) -> Self:
        """Release a paused run. One that has failed carries on in the background.

        Example:
            >>> sim = replay.AutoTuningSimulation(speed=1)
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.start().pause().resume().state
            'running'
            >>> _ = sim.stop()
        """
        self._driver.resume()
        return self

    def stop(self) -> Self:
        """End the run once the current cycle is over, and finish its files. `run` or `start` can carry on.

        A run that has failed stays so, and still replaces no file.

        Example:
            >>> sim = replay.AutoTuningSimulation(speed=1)
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.start().stop().state
            'stopped'
        """
        self._driver.stop()
        return self

    def wait(self, timeout: Duration | None = None) -> bool:
        """Wait for a background run to end, and say whether it has. If it has failed, raise its error.

        Args:
            timeout: The longest to wait, such as "10s". The run goes on when the time is up.

        Example:
            >>> sim = replay.AutoTuningSimulation(speed=1)
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.start().wait("10ms")
            False
            >>> sim.set_speed(None).wait()
            True
        """
        seconds = None if timeout is None else positive_duration(timeout, "timeout") / 1e9
        with self.view.blocking():
            return self._driver.wait(seconds)

    @property
    def state(self) -> str:
        """One of "ready", "running", "paused", "stopped", "failed" and "complete".

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.state, sim.run().state
            ('ready', 'complete')
        """
        return self._driver.state.shown

    def _before_running(self) -> None:
        process.require_working_polars()
        process.stop_unreachable_runs()

    def _show_progress(self) -> None:
        raise NotImplementedError
