"""The cycle: move the clock, run the query, call the subscribers, measure, and plan the next step."""

import logging
from enum import Enum, auto

import numpy as np

from replay.clock.data_clock import DataClock
from replay.clock.pacing import Pacer
from replay.clock.span import empty_window_notes, span_of
from replay.clock.timer import Stopwatch, Timer
from replay.engine.profiled import Profiled
from replay.measure.profile import Profile
from replay.measure.statistics import NO_LAG, StatisticsLog
from replay.outputs.sending import LONGEST_WAIT_NS
from replay.run.in_flight import InFlight
from replay.run.query import Query
from replay.run.settings import Settings
from replay.run.work import Work
from replay.sources.feed import Feed
from replay.sources.volume import VolumeFeed, require_new_keys
from replay.times.durations import MAX_NANOS

_TIDY_EVERY_CYCLES, _TIDY_EVERY_ROWS = 1024, 200_000
_BASE_MEMORY_BUDGET = 256 << 20


class Phase(Enum):
    """What the loop does next. A failure leaves the phase as it is, so the next call carries on from there."""

    PREPARE = auto()
    PLAN = auto()
    ADVANCE = auto()
    COMPUTE = auto()
    DELIVER = auto()
    CONFIRM = auto()
    """Wait for other systems to confirm the last rows."""
    REPORT = auto()
    """Run the queries on the statistics."""


_PREPARE, _PLAN, _ADVANCE, _COMPUTE, _DELIVER, _CONFIRM, _REPORT = Phase  # a tiny cycle would notice the look-ups


class Loop:
    """A cycle is `begin`, the delivery of its rows, and `finish`."""

    def __init__(self, settings: Settings, query: Query, timer: Timer, logger: logging.Logger) -> None:
        self.settings, self.query, self.timer, self.logger = settings, query, timer, logger
        self.work = Work(query.data.compute, query.tidy)
        self.feeds: list[Feed] = []
        """The tables as they were recorded."""
        self.tables: list[Feed | VolumeFeed] = []
        """The same as they are released, which differs at another volume."""
        self.own_volumes: list[float | None] = []
        """For each table, the volume that it was added with, if any."""
        self._copied: list[VolumeFeed] = []
        self.log = StatisticsLog()
        self.stopwatch = Stopwatch(timer)
        self.in_flight = InFlight(query.senders, self.log, timer, self.stopwatch, query.interrupts)
        self.loop_bodies: list[Profiled] = []
        self.profile = Profile(lambda: (*query.steps(), *self.loop_bodies))
        self.clock: DataClock | None = None
        """None until the run has begun."""
        self.phase = _PREPARE
        self.cycles_computed = 0
        self.checks_window = True
        """Whether `start` and `end` are the user's, who must hear of it if they leave no rows."""
        self.window_notes: list[str] = []
        self._now = timer.monotonic_ns
        self._tick = query.tick
        self._began = self._oldest_ns = 0
        self._untidy_rows = 0

    def add(self, table: Feed | VolumeFeed, own_volume: float | None = None) -> None:
        self.own_volumes.append(own_volume)
        self.tables.append(table)
        self.feeds.append(table if isinstance(table, Feed) else table.recorded)
        self._copied += [] if isinstance(table, Feed) else [table]

    @property
    def volumes(self) -> list[float]:
        return [1.0 if isinstance(table, Feed) else table.volume for table in self.tables]

    @property
    def is_finished(self) -> bool:
        return self.log.is_complete and self.is_settled

    @property
    def is_delivering(self) -> bool:
        return self.phase is _DELIVER

    @property
    def is_settled(self) -> bool:
        """Whether every cycle that reached the tables has also reached the outlets and the statistics."""
        phase, query = self.phase, self.query
        is_open = phase in (_DELIVER, _CONFIRM, _REPORT) or query.data.undelivered or query.statistics.undelivered
        return not is_open and self.in_flight.is_empty

    def open(self) -> DataClock:
        """Open the feeds and make the clock."""
        if self.clock is None:
            self.clock = self._new_clock()
            for file in self.query.files:
                file.note_run_began()
        return self.clock

    def prepare(self) -> DataClock:
        """All that comes before the first cycle and is charged to none."""
        clock = self.open()
        if self.phase is _PREPARE:
            start, end = self.settings.window(self.log.zone)
            self.log.start = self._tick.start = start
            if self.checks_window:
                self.window_notes = empty_window_notes(
                    [feed.recording for feed in self.feeds], start, end, self.log.zone
                )
                for note in self.window_notes:
                    self.logger.warning("%s", note)
            self._tick.is_cut_short = any(feed.recording.passes_end for feed in self.feeds)
            if start is not None:
                self._load_history(start - 1)
            for feed in self.feeds:
                feed.waited_ns = feed.wait_left_ns = 0  # the run's own time has not begun
            self._rows_left = [table.rows_left for table in self.tables]
            self._cycle_rows = np.zeros(len(self.feeds), np.int64)
            self._cycle_rows_view = self._cycle_rows.data  # far cheaper to write to than the array
            self.log.rows_at_start = [table.recording.rows - table.rows_left for table in self.tables]
            self._take_up_speed(clock)
            self.phase = _PLAN
        return clock

    def _new_clock(self) -> DataClock:
        settings = self.settings
        require_new_keys([feed.recording for feed in self.feeds], settings.new_keys)
        for feed in self.feeds:
            feed.open()
            if feed.next_ns is not None:
                feed.read_through(feed.next_ns)
        span = span_of(self.feeds, *settings.window(self.log.zone), settings.bounds.longest, settings.tuning)
        clock = DataClock(
            self.tables,
            span.origin,
            span.end,
            tuning=settings.tuning,
            bounds=settings.bounds,
            target_ns=settings.target_cycle_ns,
            skip_gaps=settings.skip_gaps,
            alarms=self.query.alarms,
            stopwatch=self.stopwatch,
            logger=self.logger,
        )
        for gap in span.stray_gaps:
            clock.note_stray_gap(*gap)
        self.log.origin, self.log.jumps = span.origin, clock.stray_gaps
        self.log.table_rows = [table.recording.rows for table in self.tables]
        # Results are about as large as their inputs, so data that is in memory already earns them room there.
        in_memory = sum(feed.bytes_read for feed in self.feeds if feed.recording.in_memory)
        budget = settings.memory_budget
        self._memory_budget = _BASE_MEMORY_BUDGET + 4 * in_memory if budget is None else budget
        return clock

    def _load_history(self, through: int) -> None:
        tick = self._tick
        tick.is_history = True
        while tick.clock < through or self.query.data.graph.is_half_run:
            if not self.query.data.graph.is_half_run:
                upcoming = min([feed.next_ns for feed in self.feeds if feed.next_ns is not None], default=through)
                known = min([table.read_toward(through) for table in self.tables], default=through)
                reached = min(through, max(known, upcoming))
                self._read_through(reached)
                tick.clock = reached
            self.work.compute(tick, 0)
            self.query.statistics.compute(tick, 0)  # a join of the statistics with a table needs its history
            self.work.tidy(self._memory_budget)
        tick.is_history = False

    def _read_through(self, time_ns: int) -> None:
        for table in self._copied:
            table.stage(time_ns)
        for feed in self.feeds:  # a staged table has read that far already
            if feed.known_through < time_ns:
                feed.read_through(time_ns)

    def stop_at(self, time_ns: int | None) -> None:
        """Let no step pass this time. None is the end."""
        if (clock := self.clock) is not None:
            before, clock.stop_at = clock.stop_at, clock.end if time_ns is None else min(time_ns, clock.end)
            if self.phase is _ADVANCE and clock.stop_at != before:
                self.phase = _PLAN

    def replan(self) -> None:
        """Take up changed settings. Inside a cycle, its end will."""
        if self.clock is not None:
            self.clock.may_stretch = self.settings.max_step_ns is None
        if self.phase in (_PLAN, _ADVANCE) and self.clock is not None and not self.log.is_complete:
            self._plan(self.clock)
            self.log.amend_next_step(self.clock.planned - self.clock.now)

    def _plan(self, clock: DataClock) -> None:
        if self.settings.speed != clock.speed:
            self._take_up_speed(clock)
        clock.plan()
        self.phase = _ADVANCE

    def _take_up_speed(self, clock: DataClock) -> None:
        clock.set_speed(self.settings.speed)
        self.log.speeds += [] if clock.speed is None else [(self.log.cycles, clock.speed)]

    def wait_ns(self, clock: DataClock) -> int:
        """How long until the next cycle may begin. One that failed half way is overdue."""
        return 0 if self.phase is _COMPUTE else clock.wait_ns()

    def wait_for_others(self) -> bool:
        """Wait a moment for other systems if the next cycle, or the run's end, must. Returns whether to call again."""
        in_flight, clock = self.in_flight, self.clock
        assert clock is not None
        if self.log.is_complete:
            return False
        in_flight.open()
        if self.phase is _CONFIRM:
            in_flight.end_input()
        in_flight.collect()
        is_at_stop = clock.now >= clock.stop_at and self.log.cycles and self.phase is not _COMPUTE
        target_ns = self.settings.target_cycle_ns if clock.pacer is None else None
        if not in_flight.is_empty if is_at_stop else in_flight.is_full(target_ns):
            in_flight.wait(LONGEST_WAIT_NS)
            return True
        if not in_flight.is_empty and (wait_ns := self.wait_ns(clock)) > 0:
            in_flight.wait(min(wait_ns, LONGEST_WAIT_NS), is_charged=False)
            return True
        if self.phase is _CONFIRM:
            self._complete()
        return False

    def _complete(self) -> None:
        """The last cycle ends only now."""
        self.in_flight.finish()
        waited = self.in_flight.last_cycle_ended()
        self.profile.cycle_nanos += waited
        with self.query.snapshots:
            self.log.extend_last_cycle(waited, self.timer.time_ns(), self.stopwatch.elapsed())
            self.log.is_complete, self.phase = True, _PLAN
        if self.query.statistics.has_work:
            self._report(then=_PLAN)

    def begin(self, clock: DataClock) -> None:
        """Move the clock, release the rows that are due, and bring every table up to date."""
        tick = self._tick
        if self.phase is _PLAN:
            self.replan()
        if self.phase is _ADVANCE:
            before, tick.clock = clock.now, clock.advance()
            tick.is_last = tick.clock >= clock.end
            if clock.pacer is not None:
                self.log.amend_next_step(tick.clock - before)
            self.phase = _COMPUTE
        if clock.pacer is None:
            self._read_through(tick.clock)
        else:
            self._read_without_lag(clock, clock.pacer)
        self._began = self._now()
        if excused_ns := self.work.compute(tick, self._began):
            self._began += excused_ns
            if clock.pacer is not None:
                clock.pacer.excuse(excused_ns)
        self.phase = _DELIVER
        self.cycles_computed += 1

    def finish(self, clock: DataClock) -> None:
        """Measure the cycle, plan the next, add the row of statistics, and tidy up."""
        ended = self._now()
        nanos, elapsed = ended - self._began, ended - self.stopwatch.zero
        rows, lag = self._count_rows(), NO_LAG
        if clock.pacer is not None:
            had_work = rows or (self.query.alarms and self._oldest_ns <= clock.now)
            lag = min(max(elapsed - clock.pacer.due_at(self._oldest_ns), 0), MAX_NANOS) if had_work else 0
        cost, self.phase = nanos, _PLAN
        if (in_flight := self.in_flight).outlets:
            lag, waited, expected = in_flight.cycle_ended(lag, elapsed, self.settings.target_cycle_ns)
            # The tuner must learn what these rows cost, and the wait was for earlier ones.
            cost, nanos = max(nanos, expected), nanos + waited
            self.phase = _CONFIRM if self._tick.is_last else _PLAN
        clock.observe(self._cycle_rows, rows, cost)
        self.profile.record(self.log.cycles + 1, clock.now, nanos, elapsed)
        try:
            if not self._tick.is_last:
                self._plan(clock)  # may read ahead, and so may fail; the cycle still gets its row
        finally:
            self._record(clock, nanos, elapsed, lag)
            if self.query.statistics.has_work and self.phase is not _CONFIRM:
                self._report(then=self.phase)
        self._untidy_rows += rows + _TIDY_EVERY_ROWS // _TIDY_EVERY_CYCLES
        if self._untidy_rows >= _TIDY_EVERY_ROWS:
            self._tidy(clock)

    def carry_on(self) -> DataClock | None:
        """Do what is still undone ahead of the next cycle. Returns the clock, or None if it can go no further."""
        clock, query = self.clock, self.query
        if clock is None or self.phase is _PREPARE:
            clock = self.prepare()
        self.stopwatch.start()
        if self.phase is not _ADVANCE or query.data.undelivered or query.statistics.undelivered:
            if self.phase is _DELIVER:  # a loop's body never ended
                self.finish(clock)
            self.deliver()
        return None if clock.now >= clock.stop_at and self.log.cycles and self.phase is not _COMPUTE else clock

    def deliver(self) -> None:
        """Call the outlets that a failure kept from their rows."""
        self.query.data.deliver()
        if self.phase is _REPORT:
            self._report(then=_PLAN)
        self.query.statistics.deliver()

    def _read_without_lag(self, clock: DataClock, pacer: Pacer) -> None:
        """A live query reads no files, so the feed is held meanwhile."""
        began = self._now()
        self._read_through(self._tick.clock)
        pacer.excuse(self._now() - began)
        if not self.query.data.graph.is_half_run:
            self._oldest_ns = max(clock.next_row_ns(), clock.origin)

    def _count_rows(self) -> int:
        """Note the rows that the cycle released from each table, and return their total."""
        rows_left, cycle_rows, total = self._rows_left, self._cycle_rows_view, 0
        for number, table in enumerate(self.tables):
            cycle_rows[number] = rows = rows_left[number] - table.rows_left
            rows_left[number] = table.rows_left
            total += rows
        return total

    def _record(self, clock: DataClock, nanos: int, elapsed: int, lag: int) -> None:
        log, step, eta = self.log, 0, 0
        if self.phase is _ADVANCE:
            waited = waits = 0
            for feed in self.feeds:
                waited, waits = waited + feed.waited_ns, waits + feed.wait_left_ns
            step, eta = clock.planned - clock.now, clock.eta(elapsed, waited, waits)
            if step > MAX_NANOS:
                step = MAX_NANOS
        with self.query.snapshots:
            log.values.fromlist(
                [self.timer.time_ns(), clock.now, nanos, step, eta, elapsed, lag, self._oldest_ns, *self._rows_left]
            )
            log.cycles, log.is_complete = log.cycles + 1, self._tick.is_last and self.phase is not _CONFIRM

    def _report(self, then: Phase) -> None:
        self.phase = _REPORT
        self.query.statistics.compute(self._tick, self._now())
        self.phase = then
        self.query.statistics.deliver()

    def _tidy(self, clock: DataClock) -> None:
        self._untidy_rows, began = 0, self._now()
        self.work.tidy(self._memory_budget)
        if clock.pacer is not None:
            clock.pacer.excuse(self._now() - began)
