"""One run through the recording: stretches that are paced and judged, and unjudged bridges between them."""

from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, compress
from operator import sub
from typing import NamedTuple

import numpy as np

from replay.measure.costs import Load
from replay.measure.lag import RowLags
from replay.outputs.sending import LONGEST_WAIT_NS
from replay.times.durations import MAX_NANOS
from replay.trials.budget import Budget, overhead_ns
from replay.trials.result import Interval, Result, Samples
from replay.trials.simulations import TrialSimulation
from replay.trials.unplayed import Unplayed

SLOW_SHARE = 0.01
"""A step's excess time is worth a look from this share of `max_lag`."""
_SAMPLED_AT_FIRST = 2000
"""After so many paced cycles every second is kept, after twice as many every third, and so on."""
_RARE_CALLS = 100
"""So many first calls of each step are all kept, since a daily timer has no others."""
_CHECK_EVERY_NS = 20_000_000
_LONGEST_OVERTIME = 3
"""In multiples of `max_lag`: how long a stretch goes on past its end to see where a rising lag leads."""


class _Cycle(NamedTuple):
    """One that has run. It is recorded and judged once other systems have confirmed its rows."""

    number: int
    start: int
    end: int
    is_paced: bool
    nanos: int
    between_ns: int
    history_volume: float
    rows: list[int]
    step_nanos: list[int]
    step_rows: list[int]
    calls_before: list[int]
    rows_before: list[int]
    has_work: bool


class Trial:
    """It ends at its first failure; from then on `is_over`, and its methods do nothing."""

    def __init__(
        self,
        sim: TrialSimulation,
        load: Load,
        budget: Budget,
        max_lag_ns: int,
        cold_ns: int,
        kept: Collection[int],
        preload_volume: float,
    ) -> None:
        """`cold_ns` is added to every lag: it is how much slower a cycle is after a real sleep.

        The rows before `start` are loaded at no more than `preload_volume`, except those of the `kept` tables.
        """
        self.load, self._sim, self._loop, self._budget = load, sim, sim.loop, budget
        self._max_lag_ns, self._cold_ns, self._period_ns = max_lag_ns, cold_ns, sim.settings.target_cycle_ns
        self._now, self._volumes = budget.timer.monotonic_ns, [table.volume for table in sim.tables]
        self.keep(kept)
        self._set_volumes([min(volume, preload_volume) for volume in self._volumes])
        self._clock = sim.loop.prepare()
        sim.settings.set_steps(MAX_NANOS, MAX_NANOS)  # bridges say where each step ends
        self.steps = list(sim.loop.query.steps())
        self._in_flight = sim.loop.in_flight
        self.senders = {self.steps.index(outlet): outlet for outlet in self._in_flight.outlets}
        """By step. Their time in the samples is that of the other side."""
        self._unconfirmed: deque[_Cycle] = deque()
        self.history_volume = load.volume
        """The mean volume of the rows so far, which a bridge lowers if it leaves some out."""
        self.examined: list[Interval] = []
        """What bridges have crossed in short steps."""
        self.cycles = self.rows = self._last_nanos = self._between_ns = 0
        self.failure: float | None = None
        self.query_error: Exception | None = None
        self._cut_short_by: str | None = None
        self._records = array("d")  # not a list, which would lengthen the query's own pauses for garbage collection
        self._paced: list[Interval] = []
        self._recent: deque[tuple[int, list[int]]] = deque(maxlen=3)
        self._at_worst: list[tuple[int, list[int]]] = []
        self._worst_lag, self._is_projected = -1, False
        self._began, self._check_at, self._peak_bytes = 0, 0.0, budget.memory_bytes()

    def keep(self, tables: Collection[int]) -> None:
        """Leave out no row of these tables. Copies may be left out, unless they have keys of their own."""
        self.least_volumes = [
            0 if number not in tables else volume if self._sim.has_new_keys(number) else min(volume, 1)
            for number, volume in enumerate(self._volumes)
        ]

    def begin(self) -> None:
        self._in_flight.open()
        self._began = self._now()
        self._loop.stopwatch.start()

    def finish(self) -> None:
        """Wait for the last confirmations, also after a failure: the next trial must not meet this one's backlog."""
        self.drain()
        if self._in_flight.is_empty:
            self._in_flight.finish()

    def close(self) -> None:
        self._in_flight.close()

    @contextmanager
    def on_hold(self) -> Iterator[None]:
        """For planning, which must not count as lag."""
        self._loop.stopwatch.stop()
        yield
        self._loop.stopwatch.start()

    @property
    def now(self) -> int:
        return self._clock.now - self._clock.origin

    @property
    def end(self) -> int:
        return self._clock.end - self._clock.origin

    @property
    def next_alarm(self) -> int:
        """When a timer or a time table is next due."""
        return min([alarm() for alarm in self._loop.query.alarms], default=MAX_NANOS) - self._clock.origin

    @property
    def is_over(self) -> bool:
        return self.failure is not None or self._cut_short_by is not None or self._loop.query.tick.is_last

    @property
    def effort_ns(self) -> float:
        return max(self._now() - self._began, overhead_ns(self.cycles, self.rows, self.load.volume))

    def on_schedule(self, time: float) -> int:
        """The latest time, up to this one, at which a cycle of a whole run that keeps its schedule would end."""
        step = self._period_ns * self.load.speed
        return round(max(time, 0) // step * step)

    def step_to(self, time: float, share: float) -> None:
        """One cycle that is not judged, with this share of the rows up to a time."""
        if time > self.now:
            self.drain()
        if self.is_over or time <= self.now:
            return
        self._release_share(share)
        self._move(None, min(round(time), self.end))
        self._unjudged_cycle()

    def _unjudged_cycle(self) -> None:
        """Kafka consumer groups get none of its rows, since each such cycle would have to wait for a commit."""
        for outlet in self.senders.values():
            outlet.is_muted = outlet.sender.commits is not None
        self._cycle(None)
        for outlet in self.senders.values():
            outlet.is_muted = False
        self.drain()

    def saturate(self, is_enough: Callable[[], bool]) -> None:
        """Run tuned from the start, which gives other systems a backlog and so shows how fast they are."""
        self._release_share(1)
        self._sim.settings.set_steps(None, None)
        self._move(None, self.end)
        while not (self.is_over or is_enough()):
            if self._in_flight.is_full(self._period_ns):
                self._wait(LONGEST_WAIT_NS)
            else:
                self._cycle(None)

    def pace(self, until: float, unplayed: Unplayed | None = None, effort_ns: float = np.inf) -> None:
        """Judge the cycles up to a time, or until the trial's effort is so much, and while lag then keeps rising."""
        if self.is_over:
            return
        clock, start = self._clock, self.now
        self._release_share(1)
        if clock.pacer is None:
            self._move(self.load.speed, self.end)
        lag = before = 0
        overtime_ends = np.inf
        while self._await_next_cycle():
            has_arrived = self.now >= until or (lag <= self._period_ns and clock.next_row_ns() - clock.origin > until)
            if has_arrived or (effort_ns < np.inf and self.effort_ns >= effort_ns):
                overtime_ends = min(overtime_ends, self.effort_ns + _LONGEST_OVERTIME * self._max_lag_ns)
                is_rising = (lag > before and self._last_nanos > self._period_ns) or self._in_flight.is_behind
                if not (is_rising or (unplayed and unplayed.is_waiting)) or self.effort_ns >= overtime_ends:
                    break
            # Work on the statistics follows empty cycles too. If it is slow, a row may have to wait for one of those.
            if self._in_flight.is_empty:
                clock.skip_wait(and_empty_cycles=self._between_ns < self._period_ns / 2)
            before, lag = lag, self._cycle(unplayed)
        is_idle_until = not self.is_over and clock.next_row_ns() - clock.origin > until
        self._paced.append((start, max(self.now, until) if is_idle_until else self.now))

    def sleep_between(self, cycles: int) -> list[int]:
        """Pace so many cycles from the start with a real sleep before each, and return how far each overslept."""
        self._release_share(1)
        self._move(self.load.speed, self.end)
        overslept: list[int] = []
        while not self.is_over and len(overslept) < cycles and (pacer := self._clock.pacer):
            began = self._now()
            self._budget.timer.sleep(self._period_ns)
            overslept.append(self._now() - began - self._period_ns)
            pacer.excuse(self._now() - began)
            self._clock.skip_wait(and_empty_cycles=True)
            self._unjudged_cycle()
        return overslept

    def _await_next_cycle(self) -> bool:
        """No time can be skipped while rows are in flight, so wait for them or the cycle. Returns whether to go on."""
        while not (self.is_over or self._in_flight.is_empty):
            if (wait_ns := self._clock.wait_ns()) <= 0 and not self._in_flight.is_full(None):
                break
            self._wait(min(wait_ns, LONGEST_WAIT_NS) if wait_ns > 0 else LONGEST_WAIT_NS)
        return not self.is_over

    def drain(self) -> None:
        while self._cut_short_by in (None, "memory") and not self._in_flight.is_empty:
            self._wait(LONGEST_WAIT_NS)

    def _wait(self, nanos: int) -> None:
        self._in_flight.wait(nanos, is_charged=False)
        self._take_in_confirmed()
        if self.effort_ns >= self._check_at or self._loop.query.interrupts.is_pending:
            self._check_limits()

    def _release_share(self, share: float) -> None:
        self._set_volumes([share * volume for volume in self._volumes])

    def _set_volumes(self, volumes: list[float]) -> None:
        for table, volume in zip(self._sim.tables, map(max, volumes, self.least_volumes, strict=True), strict=True):
            if table.volume != volume:
                table.volume = volume

    def _move(self, speed: float | None, stop_at: int) -> None:
        self._sim.settings.speed = speed
        self._loop.stop_at(self._clock.origin + stop_at)
        self._loop.replan()

    def _bytes_due(self) -> int:
        clock, loop = self._clock, self._loop
        due = clock.planned if clock.pacer is None else min(clock.pacer.due(loop.stopwatch.elapsed()), clock.stop_at)
        return sum(
            table.rows_through(due) * feed.row_bytes for table, feed in zip(loop.tables, loop.feeds, strict=True)
        )

    def _cycle(self, unplayed: Unplayed | None) -> int:
        """Run one cycle, take note of it, and return its lag."""
        loop, clock, steps, tables = self._loop, self._clock, self.steps, self._sim.tables
        if self.load.volume > 1 and self._bytes_due() > self._budget.most_backlog_bytes:
            self._cut_short_by = "memory"
            return 0
        start, rows_left = self.now, [table.rows_left for table in tables]
        calls, rows_in = [step.calls for step in steps], [step.rows_in for step in steps]
        try:
            loop.begin(clock)
            loop.query.data.deliver()
        except Exception as error:
            self.query_error = error
            raise
        pacer, rows = clock.pacer, list(map(sub, rows_left, [table.rows_left for table in tables], strict=True))
        step_rows = list(map(sub, [step.rows_in for step in steps], rows_in, strict=True))
        has_work = any(rows) or any(step_rows)  # timers and time tables need no rows
        if unplayed and pacer and has_work and (missing := round(unplayed.nanos(self.now, calls, rows_in))):
            pacer.let_pass(missing)
            self._is_projected |= missing > SLOW_SHARE * self._max_lag_ns
        ended = self._now()
        loop.finish(clock)
        began = self._now()
        self._between_ns = began - ended
        (nanos, lag), step_nanos = loop.log.last_nanos_and_lag(), [step.last_nanos for step in steps]
        self.cycles, self.rows, self._last_nanos = self.cycles + 1, self.rows + sum(rows), nanos
        cycle = (loop.log.cycles - 1, start, self.now, pacer is not None, nanos, self._between_ns, self.history_volume)
        self._unconfirmed.append(_Cycle(*cycle, rows, step_nanos, step_rows, calls, rows_in, has_work))
        if self.senders:
            self._in_flight.collect()
        self._take_in_confirmed()
        if self.effort_ns >= self._check_at or loop.query.interrupts.is_pending:
            self._check_limits()
            if pacer is not None:
                pacer.excuse(self._now() - began)
        return lag

    def _take_in_confirmed(self) -> None:
        cycles, confirmed, log = self._unconfirmed, self._in_flight.cycles_confirmed, self._loop.log
        while cycles and cycles[0].number < confirmed:
            cycle = self._with_service(cycles.popleft())
            is_sampled = (cycle.number + 1) % (1 + (cycle.number + 1) // _SAMPLED_AT_FIRST) == 0
            is_slow = max(cycle.nanos, *cycle.step_nanos) > SLOW_SHARE * self._max_lag_ns
            is_rare = min(compress(cycle.calls_before, cycle.step_rows), default=_RARE_CALLS) < _RARE_CALLS
            if cycle.has_work and (is_sampled or is_slow or is_rare or not cycle.is_paced):
                self._records.extend([*cycle[1:7], *chain.from_iterable(cycle[7:-1])])
            if cycle.is_paced and ((lag := log.lag_of(cycle.number)) or any(cycle.rows)):
                self._judge(cycle, lag + self._cold_ns)
        if cycles and cycles[0].is_paced and (lag := self._in_flight.lag + self._cold_ns) > self._max_lag_ns:
            self._judge(self._with_service(cycles[0], at_least=lag), lag)

    def _with_service(self, cycle: _Cycle, at_least: int = 0) -> _Cycle:
        for step, outlet in self.senders.items():
            cycle.step_nanos[step] = max(outlet.service_ns[cycle.number], at_least * outlet.sender.is_behind)
        return cycle

    def _judge(self, cycle: _Cycle, lag: int) -> None:
        # A first call warms its step up. Unless that takes long, it says nothing of what slows the query down.
        is_warm_up = any(cycle.rows) and 0 in compress(cycle.calls_before, cycle.step_nanos)
        if self.failure is not None or (is_warm_up and lag < self._max_lag_ns / 2):
            return
        self._recent.append((cycle.end, list(cycle.step_nanos)))
        if lag > self._worst_lag:
            self._worst_lag = lag
            self._at_worst = [each for each in self._recent if each[0] >= cycle.end - lag * self.load.speed]
            if lag > self._max_lag_ns:
                self.failure = cycle.end

    def _check_limits(self) -> None:
        budget, self._check_at = self._budget, self.effort_ns + _CHECK_EVERY_NS
        self._peak_bytes = max(self._peak_bytes, budget.memory_bytes())
        budget.show()
        if self._loop.query.tick.is_last and self._in_flight.is_empty:
            return
        if self._loop.query.interrupts.is_pending:
            self._cut_short_by = "Ctrl-C"
        elif budget.left_ns <= 0:
            self._cut_short_by = "time"
        elif self._peak_bytes > budget.most_memory_bytes:
            self._cut_short_by = "memory"

    def interrupted(self) -> None:
        self._cut_short_by = "Ctrl-C"

    def samples(self) -> Samples:
        return Samples.of(self._records, len(self._volumes), len(self.steps))

    def result(self) -> Result:
        loop, log, wall_ns = self._loop, self._loop.log, self._now() - self._began
        clocks, lags = log.field("clock", log.cycles) - log.origin, log.field("lag", log.cycles)
        row_lags = RowLags.of(log, loop.feeds, self._volumes)
        return Result(
            load=self.load,
            samples=self.samples(),
            clocks=clocks[lags > 0],
            lags=lags[lags > 0] + self._cold_ns,
            paced=self._paced,
            examined=[*self._paced, *self.examined],
            reached=self.now,
            cut_short_by=self._cut_short_by,
            failure=self.failure,
            is_projected=self._is_projected,
            slowest_step=int(np.sum([each[1] for each in self._at_worst], axis=0).argmax()) if self._at_worst else None,
            wall_ns=wall_ns,
            effort_ns=self.effort_ns,
            peak_memory_bytes=max(self._peak_bytes, self._budget.memory_bytes()),
            row_lags=RowLags(row_lags.nanos + self._cold_ns, row_lags.rows),
            profile=self._sim.profile(),
        )
