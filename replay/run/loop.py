"""The cycle: move the clock, run the query, call the subscribers, measure, and plan the next step."""

import logging

import numpy as np

from replay.clock.data_clock import DataClock
from replay.clock.span import span_of
from replay.clock.timer import Stopwatch, Timer
from replay.engine.profiled import Profiled
from replay.measure.profile import Profile
from replay.measure.statistics import NO_LAG, StatisticsLog
from replay.run.query import Query
from replay.run.settings import Settings
from replay.sources.feed import Feed
from replay.sources.volume import VolumeFeed, require_new_keys
from replay.times.durations import MAX_NANOS

_TIDY_EVERY_CYCLES, _TIDY_EVERY_ROWS = 1024, 200_000
_BASE_MEMORY_BUDGET = 256 << 20


class Loop:
    """A cycle is `begin`, the delivery of its rows, and `finish`. After a failure, the next call carries on."""

    def __init__(self, settings: Settings, query: Query, timer: Timer, logger: logging.Logger) -> None:
        self.settings, self.query, self.timer, self.logger = settings, query, timer, logger
        self.feeds: list[Feed] = []
        """The tables as they were recorded."""
        self.tables: list[Feed | VolumeFeed] = []
        """The same as they are released, which differs at another volume."""
        self._copied: list[VolumeFeed] = []
        self.log = StatisticsLog()
        self.stopwatch = Stopwatch(timer)
        self.loop_bodies: list[Profiled] = []
        self.profile = Profile(lambda: (*query.steps(), *self.loop_bodies))
        self.clock: DataClock | None = None
        """None until the run has begun."""
        self.is_prepared = self.is_in_cycle = self.is_computed = self.is_planned = False
        self.cycles_computed = 0
        self._now = timer.monotonic_ns
        self._tick = query.tick
        self._began = self._oldest_ns = 0
        self._untidy_rows = 0
        self._statistics_are_owed = False

    def add(self, table: Feed | VolumeFeed) -> None:
        self.tables.append(table)
        self.feeds.append(table if isinstance(table, Feed) else table.recorded)
        self._copied += [] if isinstance(table, Feed) else [table]

    @property
    def volumes(self) -> list[float]:
        return [1.0 if isinstance(table, Feed) else table.volume for table in self.tables]

    @property
    def is_finished(self) -> bool:
        return self.log.is_complete and not self.is_unsettled

    @property
    def is_unsettled(self) -> bool:
        return bool(self.query.data.undelivered or self._statistics_are_owed or self.query.statistics.undelivered)

    def prepare(self) -> DataClock:
        """All that comes before the first cycle and is charged to none."""
        if self.clock is None:
            self.clock = self._new_clock()
        if not self.is_prepared:
            start = self.log.start = self.settings.window(self.log.zone)[0]
            self._tick.start = start
            self._tick.is_cut_short = any(feed.recording.passes_end for feed in self.feeds)
            if start is not None:
                self._load_history(start - 1)
            for feed in self.feeds:
                feed.waited_ns = feed.wait_left_ns = 0  # the run's own time has not begun
            self._rows_left = [table.rows_left for table in self.tables]
            self._cycle_rows = np.zeros(len(self.feeds), np.int64)
            self._cycle_rows_view = self._cycle_rows.data  # far cheaper to write to than the array
            self.log.rows_at_start = [table.recording.rows - table.rows_left for table in self.tables]
            self._take_up_speed(self.clock)
            self.is_prepared = True
        return self.clock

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
            self.query.data.compute(tick, 0)
            self.query.statistics.compute(tick, 0)  # a join of the statistics with a table needs its history
            self.query.tidy(self._memory_budget)
        tick.is_history = False

    def _read_through(self, time_ns: int) -> None:
        for table in self._copied:
            table.stage(time_ns)
        for feed in self.feeds:  # a staged table has read that far already
            if feed.known_through < time_ns:
                feed.read_through(time_ns)

    def replan(self) -> None:
        """Take up changed settings. Inside a cycle, its end will."""
        if self.is_prepared and self.clock is not None and not (self.is_in_cycle or self.log.is_complete):
            self._plan(self.clock)
            self.log.amend_next_step(self.clock.planned - self.clock.now)

    def _plan(self, clock: DataClock) -> None:
        if self.settings.speed != clock.speed:
            self._take_up_speed(clock)
        clock.plan()
        self.is_planned = True

    def _take_up_speed(self, clock: DataClock) -> None:
        clock.set_speed(self.settings.speed)
        self.log.speeds += [] if clock.speed is None else [(self.log.cycles, clock.speed)]

    def begin(self, clock: DataClock) -> None:
        """Release the rows that are due, and bring every table up to date."""
        tick = self._tick
        if not self.is_in_cycle:
            if not self.is_planned:
                self.replan()
            before = clock.now
            tick.clock = clock.advance()
            tick.is_last = tick.clock >= clock.end
            if clock.pacer is not None:
                self.log.amend_next_step(tick.clock - before)
            self.is_in_cycle = True
        if clock.pacer is None:
            self._read_through(tick.clock)
        else:
            began = self._now()
            self._read_through(tick.clock)
            clock.pacer.excuse(self._now() - began)
            if not self.query.data.graph.is_half_run:
                self._oldest_ns = max(clock.next_row_ns(), clock.origin)
        self._began = self._now()
        self.query.data.compute(tick, self._began)
        self.is_computed = True
        self.cycles_computed += 1

    def finish(self, clock: DataClock) -> None:
        """Measure the cycle, plan the next, and add the row of statistics."""
        ended, log, is_last = self._now(), self.log, self._tick.is_last
        nanos, elapsed = ended - self._began, ended - self.stopwatch.zero
        rows_left, cycle_rows, total = self._rows_left, self._cycle_rows_view, 0
        for number, table in enumerate(self.tables):
            cycle_rows[number] = rows = rows_left[number] - table.rows_left
            rows_left[number] = table.rows_left
            total += rows
        clock.observe(self._cycle_rows, total, nanos)
        self.profile.record(log.cycles + 1, clock.now, nanos, elapsed)
        lag = NO_LAG
        if clock.pacer is not None:
            lag = min(max(elapsed - clock.pacer.due_at(self._oldest_ns), 0), MAX_NANOS) if total else 0
        self.is_in_cycle = self.is_computed = self.is_planned = False
        step = eta = 0
        try:
            if not is_last:
                self._plan(clock)  # may read ahead, and so may fail; the cycle still gets its row
                waited = waits = 0
                for feed in self.feeds:
                    waited, waits = waited + feed.waited_ns, waits + feed.wait_left_ns
                step, eta = clock.planned - clock.now, clock.eta(elapsed, waited, waits)
                if step > MAX_NANOS:
                    step = MAX_NANOS
        finally:
            with self.query.snapshots:
                log.values.fromlist(
                    [self.timer.time_ns(), clock.now, nanos, step, eta, elapsed, lag, self._oldest_ns, *rows_left]
                )
                log.cycles, log.is_complete = log.cycles + 1, is_last
            self._statistics_are_owed = self.query.statistics.has_work
        if self._statistics_are_owed:
            self._pass_on_statistics()
        self._untidy_rows += total + _TIDY_EVERY_ROWS // _TIDY_EVERY_CYCLES
        if self._untidy_rows >= _TIDY_EVERY_ROWS:
            self._untidy_rows, began = 0, self._now()
            self.query.tidy(self._memory_budget)
            if clock.pacer is not None:
                clock.pacer.excuse(self._now() - began)

    def settle(self) -> None:
        """Do what a failure left undone of the last cycle."""
        self.query.data.deliver()
        self._pass_on_statistics()

    def _pass_on_statistics(self) -> None:
        statistics = self.query.statistics
        if self._statistics_are_owed:
            statistics.compute(self._tick, self._now())
            self._statistics_are_owed = False
        statistics.deliver()
