"""The driver's simulation. It has the one clock, tuner and statistics, and the work of each cycle is the workers'.

It builds the query too, for its schemas, its refusals and its steps, but runs none of it. Of the rows it reads only
the keys, once, to share them out, and the times, which the tuner looks ahead at.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.node import Node, Tick
from replay.engine.operators.rows.source import SourceNode
from replay.engine.profiled import Profiled
from replay.errors import SettingError, require_column
from replay.measure.profile import Detail
from replay.measure.summary import Summary
from replay.run.opened import Opened
from replay.run.work import Work
from replay.simulation import AutoTuningSimulation
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.sources.volume import VolumeFeed
from replay.workers.assignment import BUCKETS, Key, assign, hashing, imbalance
from replay.workers.crew import Crew
from replay.workers.folders import Folders, write_nothing
from replay.workers.messages import COUNTERS, CycleRequest, Plan, Report, TablePlan, catch_up
from replay.workers.relays import Relay
from replay.workers.splits import Splits
from replay.workers.surveys import Survey, TimesFeed

if TYPE_CHECKING:
    import pandas as pd

_run_numbers = count()


class PartitionedSimulation(AutoTuningSimulation):
    def __init__(self, by: str, folders: Folders, surveys: Opened[Survey], **options: Any) -> None:
        super().__init__(**options)
        self._key, self._folders = Key(by, by in self.settings.new_keys), folders
        self._known, self._surveys = surveys, list[Survey]()
        self._query.place_sink, self._query.keeps_files = folders.add, folders.parts.run is not None
        self._run = next(_run_numbers)
        self._excused_ns = 0
        """The time that cycles have waited for workers to read and copy rows, and to note their order."""
        self.can_call = False
        """Whether the workers can be called: they have built the query, and no call to them has been cut off."""

    def _open(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        opening = partial(Survey, partial(AutoTuningSimulation._open, self), self._key)
        survey = self._known.once(len(self._surveys), opening, source, ts_column, options)
        self._surveys.append(survey)
        return replace(survey.recording, frames=survey.times)

    def _at_volume(self, feed: Feed, own_volume: float | None) -> Feed | VolumeFeed:
        return super()._at_volume(self._of_times(feed), own_volume)

    def _of_times(self, feed: Feed) -> Feed:
        return TimesFeed(feed.recording, self._loop.timer.monotonic_ns, self._surveys[-1].row_bytes)

    def check(self) -> None:
        """Refuse a query that cannot be split, now that it is built. No row has been read, and no worker started."""
        query, by = self._query, self._key.name
        columns = dict.fromkeys(name for survey in self._surveys for name in survey.recording.schema)
        require_column(by, columns, "by must name a column of some table, but the data", SettingError)
        self.nodes = query.data.graph.nodes[:]
        sources = [node for node in self.nodes if isinstance(node, SourceNode) and by in node.schema]
        for source in sources:
            self._key.buckets(pl.Series(by, dtype=source.schema[by]))
        self.splits = Splits([*self.nodes, *query.statistics.graph.nodes], sources, by)
        self._folders.require_apart(query._source_paths)
        query.place_sink = lambda path, suffix: path

    def _plan(self, workers: int) -> Plan:
        loop, volume, counts = self._loop, self.settings.volume, [survey.buckets for survey in self._surveys]
        rows = np.zeros(BUCKETS)
        for each, own in zip(counts, loop.own_volumes, strict=True):
            if each is not None:  # all trials have the same shares, whatever their volumes
                rows += each if own is None or not self._query.keeps_files else each * own / volume
        owners = self._owners = assign(rows, workers)

        def by_worker(by_bucket: Array) -> Array:
            return np.rint(np.bincount(owners, by_bucket, workers)).astype(np.int64)

        self.shares = by_worker(rows * volume)
        """The rows of split tables that each worker gets."""
        tables = [
            TablePlan(feed.recording.rows, None if each is None else by_worker(each).tolist(), table is not feed)
            for feed, table, each in zip(loop.feeds, loop.tables, counts, strict=True)
        ]
        origins, level = [step.origin for step in self._steps], self.logger.getEffectiveLevel()
        return Plan(self._run, self._key, owners, hashing(), tables, volume, origins, self._folders.parts, level)

    def hand_to(self, crew: Crew) -> None:
        """Share out the keys, and have the workers build the query."""
        loop, query, self.crew = self._loop, self._query, crew
        self._steps = list(query.steps())
        crew.call("build", self._plan(len(crew)))
        tables_of: dict[Profiled, Node] = {node: node for node in self.nodes}
        tables_of |= {part: process for process in query.data.processes for part in process.parts}
        tables_of |= {outlet: outlet.node for outlet in query.data.outlets}
        self._is_split = np.array([[self.splits.is_split(tables_of[step])] for step in self._steps])
        self._state_bytes = np.zeros(len(self._steps), np.int64)
        self._relays = [
            Relay(outlet, len(crew), partial(self._call_sender, position))
            for position, outlet in enumerate(query.senders)
        ]
        self.can_call = True
        write_nothing(query.data.outlets)
        loop.work = Work(self._compute, self._tidy)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of the run on every worker. A second Ctrl-C breaks into it, in case one is stuck."""
        self.can_call, call = False, lambda _: self.crew.call("of_run", self._run, method, *arguments)
        results: list[Any] = self._query.interrupts.guarded(call, None)
        self.can_call = True
        return results

    def _compute(self, tick: Tick, began: int) -> int:
        loop, muted = self._loop, [outlet.is_muted for outlet in self._query.senders]
        assert loop.clock is not None
        for table in loop.tables:
            table.release(tick.clock)
        ticked = tick.clock, tick.is_last, tick.is_history, tick.start, tick.is_cut_short
        reports = self._reports("cycle", CycleRequest(*ticked, loop.clock.origin, loop.volumes, muted))
        slowest = max(reports, key=lambda each: each.work_ns)
        self._take_counters(reports, slowest)
        if self._query.alarms:
            alarm = min(report.alarm for report in reports)
            self._query.alarms[:] = [lambda: alarm]
        excused_ns = max(each.all_ns for each in reports) - slowest.work_ns
        self._excused_ns += 0 if tick.is_history else excused_ns
        return excused_ns

    def _call_sender(self, position: int, method: str, *arguments: int) -> None:
        self._reports("call_sender", position, method, *arguments)
        if method == "open":
            self.crew.note_children()

    def _reports(self, method: str, *arguments: object) -> list[Report]:
        timer, called = self._loop.timer, self._loop.timer.monotonic_ns()
        reports: list[Report] = self.call("timed", called, method, *arguments)
        longest_ns = max(each.all_ns for each in reports)
        catch_up(timer, called + longest_ns)
        for position, relay in enumerate(self._relays):
            relay.take_in([report.statuses[position] for report in reports], timer.monotonic_ns() - longest_ns)
        for level, text in (each for report in reports for each in report.logged):
            self.logger.log(level, "%s", text)
        return reports

    def _take_counters(self, reports: list[Report], slowest: Report) -> None:
        """Each step gets the time of the worker that the cycle waited for, and the rows of all."""
        counters = np.array([report.counters for report in reports]).reshape(len(reports), -1, len(COUNTERS))
        totals = np.where(self._is_split, counters.sum(axis=0), counters[0]).tolist()
        for step, nanos, calls, (_, _, *rows) in zip(
            self._steps, slowest.counters[:: len(COUNTERS)], counters[:, :, 1].max(axis=0).tolist(), totals, strict=True
        ):
            step.last_nanos, step.nanos, step.calls = nanos, step.nanos + nanos, calls
            step.rows_in, step.rows_out, step.rows_held_back = rows

    def _tidy(self, memory_budget: int) -> None:
        self._query.tidy(memory_budget)
        self.call("tidy", memory_budget)

    def profile(self, detail: Detail = "total") -> "pd.DataFrame":
        """Of all workers together, with the times of the slowest in each cycle."""
        frame = super().profile(detail)
        if detail == "total":
            if self.can_call:
                self._state_bytes = np.sum(self.call("state_bytes"), axis=0)
            frame["StateBytes"] = self._state_bytes[frame["Step"]]
        return frame

    def detach_workers(self) -> None:
        """Take the last that is needed from the workers."""
        self._state_bytes, self.can_call = np.sum(self.call("state_bytes"), axis=0), False

    def summary(self) -> Summary:
        summary, shares = super().summary(), self.shares
        note = (
            f"{len(shares)} workers shared the rows by {self._key.name}. The busiest had {shares.max():,} of"
            f" {shares.sum():,}, which is {imbalance(shares):.2f}× an even share."
        )
        if whole := [repr(survey.recording.name) for survey in self._surveys if survey.buckets is None]:
            note += f" Each also got every row of the tables with no {self._key.name}: {', '.join(whole)}."
        notes = (*summary.notes, *[note] * (len(shares) > 1))
        return replace(summary, read_wait_nanos=summary.read_wait_nanos + self._excused_ns, notes=notes)
