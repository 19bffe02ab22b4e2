"""The driver's simulation. It has the one clock, tuner and statistics, and the work of each cycle is the workers'.

It builds the query too, for its schemas, its refusals and its steps, but runs none of it. Of the rows it reads only
the keys, once, to share them out, and the times, which the tuner looks ahead at.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.node import Node, Tick
from replay.engine.operators.rows.source import SourceNode
from replay.engine.profiled import Profiled
from replay.errors import QueryError, SettingError, require_column
from replay.measure.profile import Detail
from replay.measure.summary import Summary
from replay.run.opened import Opened
from replay.run.work import Work
from replay.simulation import AutoTuningSimulation
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.workers.assignment import BUCKETS, Key, assign, hashing, imbalance
from replay.workers.crew import Crew
from replay.workers.folders import Folders, write_nothing
from replay.workers.messages import COUNTERS, Plan, Report, TablePlan
from replay.workers.splits import Splits

if TYPE_CHECKING:
    import pandas as pd


@dataclass(eq=False)
class Survey:
    """A table as the driver knows it."""

    recording: Recording
    key: Key

    @cached_property
    def buckets(self) -> Array | None:
        """The rows in each bucket of keys, if it has the key."""
        return self.key.count(self.recording.frames()) if self.key.name in self.recording.schema else None

    def times(self) -> Iterator[pl.DataFrame]:
        return (frame.select(self.recording.time_column) for frame in self.recording.frames())


class PartitionedSimulation(AutoTuningSimulation):
    def __init__(self, by: str, folders: Folders, surveys: Opened[Survey], **options: Any) -> None:
        super().__init__(**options)
        self._key, self._folders = Key(by, by in self.settings.new_keys), folders
        self._known, self._surveys = surveys, list[Survey]()
        self._query.place_sink, self._query.keeps_files = folders.add, folders.parts.run is not None
        self.reports: list[Report] = []
        """Of the latest cycle."""
        self.unworked_ns = 0
        """The time that cycles have waited for workers to read and copy rows, and to note their order."""
        self._is_free = False
        """Whether the workers can be called: they have built the query, and no call to them has been cut off."""

    def _open(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        survey = self._known.once(len(self._surveys), self._survey, source, ts_column, options)
        self._surveys.append(survey)
        return replace(survey.recording, frames=survey.times)

    def _survey(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Survey:
        recording, by = AutoTuningSimulation._open(self, source, ts_column, **options), self._key.name
        is_parquet = isinstance(source, str | os.PathLike | list | tuple) and all(
            path.suffix == ".parquet" for path in recording.paths
        )
        if is_parquet:  # the other columns then need not be read; a text file would only be parsed again
            columns = [by] if by in recording.schema and by != recording.time_column else []
            narrow = AutoTuningSimulation._open(self, source, ts_column, **options | {"columns": columns})
            recording = replace(narrow, schema=recording.schema)
        return Survey(recording, self._key)

    def check(self) -> None:
        """Refuse a query that cannot be split, now that it is built. No row has been read, and no worker started."""
        query, by = self._query, self._key.name
        if not self._surveys:
            raise QueryError("query(sim) added no table. Call sim.add_table in it, on the simulation that it is given.")
        if self.state != "ready":
            raise QueryError("query(sim) ran the simulation. Let it only build the tables; the workers run them.")
        columns = dict.fromkeys(name for survey in self._surveys for name in survey.recording.schema)
        require_column(by, columns, "by must name a column of some table, but the data", SettingError)
        self.nodes = query.data.graph.nodes[:]
        sources = [node for node in self.nodes if isinstance(node, SourceNode) and by in node.schema]
        for source in sources:
            self._key.buckets(pl.Series(by, dtype=source.schema[by]))
        self.splits = Splits([*self.nodes, *query.statistics.graph.nodes], sources, by)
        self._folders.require_apart(query._source_paths)
        query.place_sink = lambda path, suffix: path

    def hand_to(self, crew: Crew) -> None:
        """Share out the keys, and have the workers build the query."""
        loop, query, self.crew = self._loop, self._query, crew
        self._steps, counts = list(query.steps()), [survey.buckets for survey in self._surveys]
        weights = [1 if own is None else own / self.settings.volume for own in loop.own_volumes]
        if not self._query.keeps_files:
            weights = [1] * len(counts)  # every trial must have the same shares
        rows = sum(
            (each * weight for each, weight in zip(counts, weights, strict=True) if each is not None), np.zeros(BUCKETS)
        )
        owners = assign(rows, len(crew))
        tables = [
            TablePlan(
                feed.recording.rows,
                None if each is None else np.bincount(owners, each, len(crew)).astype(np.int64).tolist(),
                is_copied=not isinstance(table, Feed),
            )
            for feed, table, each in zip(loop.feeds, loop.tables, counts, strict=True)
        ]
        self.shares = np.rint(np.bincount(owners, rows, len(crew)) * self.settings.volume).astype(np.int64)
        """The rows of split tables that each worker gets."""
        origins, level = [step.origin for step in self._steps], self.logger.getEffectiveLevel()
        self.call(
            "build",
            Plan(self._key, owners, hashing(), tables, self.settings.volume, origins, self._folders.parts, level),
        )
        tables_of: dict[Profiled, Node] = {node: node for node in self.nodes}
        tables_of |= {part: process for process in query.data.processes for part in process.parts}
        tables_of |= {outlet: outlet.node for outlet in query.data.outlets}
        self._is_split = np.array([[self.splits.is_split(tables_of[step])] for step in self._steps])
        self._state_bytes = np.zeros(len(self._steps), np.int64)
        write_nothing(query.data.outlets)
        loop.work = Work(self._compute, self._tidy)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """A second Ctrl-C breaks into it, in case a worker is stuck."""
        self._is_free = False
        results: list[Any] = self._query.interrupts.guarded(lambda _: self.crew.call(method, *arguments), None)
        self._is_free = True
        return results

    def _compute(self, tick: Tick, began: int) -> int:
        loop, timer = self._loop, self._loop.timer
        assert loop.clock is not None
        for table in loop.tables:
            table.release(tick.clock)
        ticked = tick.clock, tick.is_last, tick.is_history, tick.start, tick.is_cut_short
        called = timer.monotonic_ns()
        self.reports = self.call("cycle", ticked, loop.clock.origin, loop.volumes)
        reports = self.reports
        slowest, longest_ns = max(reports, key=lambda each: each.work_ns), max(each.all_ns for each in reports)
        if hasattr(timer, "advance"):  # a manual timer, of which each worker has moved its own copy
            timer.advance(max(longest_ns - (timer.monotonic_ns() - called), 0))
        self._take_counters(reports, slowest)
        if self._query.alarms:
            alarm = min(report.alarm for report in reports)
            self._query.alarms[:] = [lambda: alarm]
        for record in (record for report in reports for record in report.records):
            self.logger.log(record.levelno, "%s", record.msg)
        self.unworked_ns += longest_ns - slowest.work_ns
        return longest_ns - slowest.work_ns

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
        self.call("of_run", "tidy", memory_budget)

    def profile(self, detail: Detail = "total") -> "pd.DataFrame":
        """Of all workers together, with the times of the slowest in each cycle."""
        frame = super().profile(detail)
        if detail == "total":
            if self._is_free:
                self._state_bytes = np.sum(self.call("of_run", "state_bytes"), axis=0)
            frame["StateBytes"] = self._state_bytes[frame["Step"]]
        return frame

    def dismiss(self) -> None:
        """Take the last that is needed from the workers."""
        self._state_bytes, self._is_free = np.sum(self.call("of_run", "state_bytes"), axis=0), False

    def summary(self) -> Summary:
        summary, shares = super().summary(), self.shares
        note = (
            f"{len(shares)} workers shared the rows by {self._key.name}. The busiest had {shares.max():,} of"
            f" {shares.sum():,}, which is {imbalance(shares):.2f}× an even share."
        )
        notes = (*summary.notes, *[note] * (len(shares) > 1))
        return replace(summary, read_wait_nanos=summary.read_wait_nanos + self.unworked_ns, notes=notes)
