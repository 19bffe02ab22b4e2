"""One worker: it builds the query on its share of the rows, and runs each cycle when the driver says."""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from logging.handlers import QueueHandler
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import polars as pl
import psutil

from replay.engine.graph import blamed
from replay.engine.jit import Array
from replay.engine.node import Node
from replay.errors import QueryError, short_repr
from replay.measure.profile import Detail
from replay.run.opened import Opened
from replay.simulation import AutoTuningSimulation
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.sources.volume import Copier
from replay.table import Table
from replay.times.durations import MAX_NANOS
from replay.workers.assignment import hashing
from replay.workers.folders import write_nothing
from replay.workers.messages import COUNTERS, Plan, Report
from replay.workers.ordering import ordering
from replay.workers.parcels import dumps
from replay.workers.ranks import Ranks, followed
from replay.workers.results import leaves
from replay.workers.shares import ShareFeed, share_of
from replay.workers.splits import Splits

_counters_of = attrgetter(*COUNTERS)


def _differs(what: str) -> QueryError:
    return QueryError(
        f"query(sim) built {what} on a worker than on the driver. It must build the same each time: seed any random"
        " data, and give every machine the same files and the same versions of replay and polars."
    )


class _ShareSimulation(AutoTuningSimulation):
    """Its loop is never turned, since the clock is the driver's."""

    def __init__(self, number: int, plan: Plan, opened: Opened[Recording], **options: Any) -> None:
        super().__init__(**options)
        self.loop, self.feeds = self._loop, dict[Node, ShareFeed]()
        self._number, self._plan, self._opened = number, plan, opened
        self._query.keeps_files, self._query.place_sink = not plan.is_trial, partial(plan.parts.file, number)

    def is_own(self, keys: pl.Series) -> Array:
        return self._plan.owners[self._plan.key.buckets(keys)] == self._number  # type: ignore[no-any-return]

    def _open(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        if len(self.feeds) == len(self._plan.tables):
            raise _differs("more tables")
        return self._opened.once(len(self.feeds), self._open_share, source, ts_column, options)

    def _open_share(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        whole, table = super()._open(source, ts_column, **options), self._plan.tables[len(self.feeds)]
        if whole.rows != table.rows:
            raise _differs(f"other rows for {whole.name!r}")
        if table.shares is None:
            return share_of(whole, whole.rows, None)
        share = share_of(whole, table.shares[self._number], lambda frame: self.is_own(frame[self._plan.key.name]))
        if share.in_memory and sum(frame.height for frame in share.frames()) != share.rows:
            raise _differs(f"other rows for {whole.name!r}")
        return share

    def _at_volume(self, feed: Feed, own_volume: float | None) -> ShareFeed:
        new_keys = self.settings.new_keys if self._plan.tables[len(self.feeds)].is_copied else ()
        return ShareFeed(feed, Copier(feed.recording.name, new_keys), 1)  # the volume comes with each cycle

    def _add_recording(self, recording: Recording, own_volume: float | None) -> Table:
        table, feed = super()._add_recording(recording, own_volume), self._loop.tables[-1]
        assert isinstance(feed, ShareFeed)
        self.feeds[table._node], table._history.reread = feed, None
        return table


class Worker:
    def __init__(self, number: int) -> None:
        self._number, self._process = number, psutil.Process()
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self._run: _Run | None = None

    def load(self, open_parcel: Callable[[], Any]) -> None:
        self._query, self._options = open_parcel()
        self._opened, self._owners = Opened[Recording](), b""

    def build(self, plan: Plan) -> None:
        self.close()
        if hashing() != plan.hashing:
            raise _differs("other shares of the keys")
        if plan.owners.tobytes() != self._owners:
            self._opened, self._owners = Opened(), plan.owners.tobytes()
        logger = logging.Logger("replay", plan.log_level)
        options = self._options | {"volume": plan.volume, "logger": logger, "progress": False}
        sim = _ShareSimulation(self._number, plan, self._opened, **options)
        logger.addHandler(logging.NullHandler())  # the driver has given the warnings that building gives
        self._run = _Run(sim, self._query(sim), plan, self._number)
        logger.addHandler(QueueHandler(self._records))

    def cycle(self, *orders: Any) -> Report:
        counters, work_ns, all_ns, alarm = self.of_run("cycle", *orders)
        records = [self._records.get() for _ in range(self._records.qsize())]
        return Report(counters, work_ns, all_ns, alarm, self._process.memory_info().rss, records)

    def of_run(self, method: str, *arguments: Any) -> Any:
        return getattr(self._run, method)(*arguments)

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()


class _Run:
    def __init__(self, sim: _ShareSimulation, returned: object, plan: Plan, number: int) -> None:
        self._sim, self._loop, self._query, self._plan = sim, sim.loop, sim.loop.query, plan
        self._steps, self._nodes = list(self._query.steps()), self._query.data.graph.nodes[:]
        if len(self._steps) != len(plan.origins) or len(sim.feeds) != len(plan.tables):
            raise _differs("other steps")
        for step, origin in zip(self._steps, plan.origins, strict=True):
            step.origin = origin
        sources = [node for node, table in zip(sim.feeds, plan.tables, strict=True) if table.shares is not None]
        self._splits, self._leaves = Splits(self._nodes, sources, plan.key.name), leaves(returned)
        self._leave_out_repeats(is_first=number == 0)
        tables = [] if plan.is_trial else [leaf._node for leaf in self._leaves if isinstance(leaf, Table)]
        self._ranks = Ranks(followed(tables, self._nodes, self._splits), sim.feeds, self._query.tick)
        self._query.data.histories += [
            weakref.ref(each) for maker in self._ranks.makers.values() for each in maker.histories
        ]
        self._values_at_start = [] if plan.is_trial else [_pickled(leaf) for leaf in self._leaves]
        self._clock = self._loop.open()
        self._cycles = 0

    def _leave_out_repeats(self, *, is_first: bool) -> None:
        """The first worker does what comes of whole tables alone, and the driver what comes of the statistics."""
        query, is_split = self._query, self._splits.is_split
        repeats = [outlet for outlet in query.data.outlets if not (is_first or is_split(outlet.node))]
        query.data.outlets = [outlet for outlet in query.data.outlets if outlet not in repeats]
        write_nothing([*repeats, *query.statistics.outlets])
        if not is_first:
            needed: set[Node] = set()
            for node in reversed(self._nodes):
                if node in needed or is_split(node):
                    needed.update([node, *node.inputs])
            query.data.graph.nodes = [node for node in self._nodes if node in needed]
            query.alarms[:] = [alarm for alarm in query.alarms if alarm.__self__ in needed]  # type: ignore[attr-defined]

    def cycle(self, ticked: tuple[Any, ...], origin: int, volumes: list[float]) -> tuple[list[int], int, int, int]:
        query, tick, now = self._query, self._query.tick, self._loop.timer.monotonic_ns
        called, self._clock.origin = now(), origin
        tick.clock, tick.is_last, tick.is_history, tick.start, tick.is_cut_short = ticked
        for feed, volume in zip(self._sim.feeds.values(), volumes, strict=True):
            if feed.volume != volume:
                feed.volume = volume
            feed.stage(tick.clock)
        began = now()
        query.data.compute(tick, began)
        for node, name in self._splits.claims:
            self._check(node, name)
        query.data.deliver()
        ended = now()
        self._ranks.note_cycle()
        if not tick.is_history:
            self._cycles += 1
            self._loop.stopwatch.start()
            self._loop.profile.record(self._cycles, tick.clock, ended - began, self._loop.stopwatch.elapsed())
        counters = [counter for step in self._steps for counter in _counters_of(step)]
        return counters, ended - began, now() - called, min([alarm() for alarm in query.alarms], default=MAX_NANOS)

    def _check(self, node: Node, name: str) -> None:
        if node.change is not None and not (is_own := self._sim.is_own(keys := node.change.rows.series(name))).all():
            fault = QueryError(
                f"Your code made a row whose {name} is {short_repr(keys[int(is_own.argmin())])}, which is another"
                " worker's, so the answer would be wrong. Make rows only for the keys that it has been given, or"
                " return its input from the query and go on from run.result."
            )
            raise blamed(fault, node if node.inputs[0].schema else node.inputs[0], in_own_code=True)

    def tidy(self, memory_budget: int) -> None:
        self._query.tidy(memory_budget)

    def state_bytes(self) -> list[int]:
        return [step.state_bytes() for step in self._steps]

    def profile(self, detail: Detail) -> Any:
        return self._loop.profile.frame(detail, self._loop.log.zone)

    def causes(self, position: int) -> Any:
        return self._ranks.makers[self._nodes[position]].report(self._ranks.of)

    def take_places(self, position: int, places: Array) -> None:
        self._ranks.makers[self._nodes[position]].places = places

    def rows(self, leaf: int, is_wanted: bool) -> tuple[pl.DataFrame, pl.DataFrame] | None:
        """The rows of a table that the query returned, and their ordering."""
        if not is_wanted:
            return None
        table = self._leaves[leaf]
        change = self._query.contents(table._history).as_change()
        return table._node.shown(change.rows), ordering(
            table._node, change.rows, self._ranks.of(table._node, change.ids)
        )

    def value(self, leaf: int) -> tuple[object, bool]:
        """Something else that the query returned, and whether the run has changed it."""
        return self._leaves[leaf], _pickled(self._leaves[leaf]) != self._values_at_start[leaf]

    def unsure(self) -> list[int]:
        return [self._nodes.index(node) for node in self._ranks.unsure]

    def publish(self) -> None:
        self._query.publish(may_replace=True, failure=None, is_complete=True)

    def close(self) -> None:
        for file in self._query.files:
            file.leave()


def _pickled(leaf: object) -> bytes | None:
    return None if isinstance(leaf, Table) else dumps(leaf)
