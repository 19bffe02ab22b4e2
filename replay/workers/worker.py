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
from replay.errors import QueryError, StateError, short_repr
from replay.measure.profile import Detail
from replay.outputs.commits import Commits
from replay.run.opened import Opened
from replay.simulation import AutoTuningSimulation
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.sources.volume import Copier
from replay.table import Table
from replay.times.durations import MAX_NANOS
from replay.workers.assignment import hashing
from replay.workers.folders import write_nothing
from replay.workers.messages import COUNTERS, CycleRequest, Plan, Report, Share, catch_up
from replay.workers.ordering import ordering
from replay.workers.packing import dumps
from replay.workers.ranks import Ranks, followed
from replay.workers.relays import SenderStatus, status_of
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

    def _control(self, *_: object) -> Any:
        if self._loop.clock is not None:
            raise StateError(
                "Code on a worker cannot pause, stop or pace the run, since the clock is the driver's. Give"
                " run_partitioned the options instead, such as end=."
            )
        return self

    pause = stop = set_speed = _set_steps = _control  # type: ignore[assignment]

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
        self._number, self._runs = number, dict[int, _Run]()

    def load(self, unpack: Callable[[], Any]) -> None:
        self.close()
        self._query, self._options = unpack()
        self._opened, self._owners = Opened[Recording](), b""
        self._commits: dict[int, Commits] = {}
        """By outlet: what all trials have learnt of each consumer that commits."""

    def build(self, plan: Plan) -> None:
        for number in [number for number, run in self._runs.items() if run.cycles]:
            self._runs.pop(number).close()
        if hashing() != plan.hashing:
            raise _differs("other shares of the keys")
        if plan.owners.tobytes() != self._owners:
            self._opened, self._owners = Opened(), plan.owners.tobytes()
        logger = logging.Logger("replay", plan.log_level)
        logger.addHandler(logging.NullHandler())  # the driver has given the warnings that building gives
        options = self._options | {"volume": plan.volume, "logger": logger, "progress": False}
        sim = _ShareSimulation(self._number, plan, self._opened, **options)
        self._runs[plan.run] = _Run(sim, self._query(sim), plan, self._number, self._commits)

    def of_run(self, run: int, method: str, *arguments: Any) -> Any:
        return getattr(self._runs[run], method)(*arguments)

    def memory_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].close()


class _Run:
    def __init__(
        self, sim: _ShareSimulation, returned: object, plan: Plan, number: int, commits: dict[int, Commits]
    ) -> None:
        self._sim, self._loop, self._query, self._commits = sim, sim.loop, sim.loop.query, commits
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
        self.cycles, self._logged = 0, SimpleQueue[logging.LogRecord]()
        sim.logger.addHandler(QueueHandler(self._logged))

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

    def timed(self, drivers_time: int, method: str, *arguments: Any) -> Report:
        """Run a cycle or call a sender, and report."""
        catch_up(timer := self._loop.timer, drivers_time)
        called = timer.monotonic_ns()
        work_ns, statuses = getattr(self, method)(called, *arguments)
        counters = [counter for step in self._steps for counter in _counters_of(step)]
        alarm = min([alarm() for alarm in self._query.alarms], default=MAX_NANOS)
        records = [self._logged.get() for _ in range(self._logged.qsize())]
        logged = [(record.levelno, record.getMessage()) for record in records]
        return Report(counters, work_ns, timer.monotonic_ns() - called, alarm, statuses, logged)

    def cycle(self, called: int, request: CycleRequest) -> tuple[int, list[SenderStatus]]:
        query, tick, now = self._query, self._query.tick, self._loop.timer.monotonic_ns
        self._clock.origin = request.origin
        tick.clock, tick.is_last, tick.is_history, tick.start, tick.is_cut_short = request[:5]
        for outlet, is_muted in zip(query.senders, request.muted, strict=True):
            outlet.is_muted = is_muted
        for feed, volume in zip(self._sim.feeds.values(), request.volumes, strict=True):
            if feed.volume != volume:
                feed.volume = volume
            feed.stage(tick.clock)
        began = now()
        query.data.compute(tick, began)
        for node, name in self._splits.claims:
            self._check(node, name)
        query.data.deliver()
        statuses, work_ns = self._sender_statuses(called), now() - began
        self._ranks.note_cycle()
        if not tick.is_history:
            self.cycles += 1
            self._loop.stopwatch.start()
            self._loop.profile.record(self.cycles, tick.clock, work_ns, self._loop.stopwatch.elapsed())
        return work_ns, statuses

    def call_sender(self, called: int, position: int, method: str, *arguments: int) -> tuple[int, list[SenderStatus]]:
        outlet = self._query.senders[position]
        sender = outlet.sender
        if method == "open" and sender.commits is not None:
            sender.commits = self._commits.setdefault(position, sender.commits)
            sender.commits.begin()
        if outlet in self._query.data.outlets and (method != "wait" or sender.pending):
            getattr(sender, method)(*arguments)
        return 0, self._sender_statuses(called)

    def _sender_statuses(self, called: int) -> list[SenderStatus]:
        return [status_of(outlet, called, self._loop.settings.target_cycle_ns) for outlet in self._query.senders]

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

    def rows(self, leaf: int, is_wanted: bool) -> Share | None:
        if not is_wanted:
            return None
        node, history = self._leaves[leaf]._node, self._leaves[leaf]._history
        contents = self._query.contents(history)
        change = contents.as_change()
        # Rows that only append are numbered from the first that is kept, which `keep_rows` may have moved on.
        ids = change.ids + (history.rows_seen - len(history) if contents.open_ids is None else 0)
        return Share(node.shown(change.rows), ordering(node, change.rows, self._ranks.of(node, ids)), history.rows_seen)

    def value(self, leaf: int) -> tuple[object, bool]:
        """Something else that the query returned, and whether the run has changed it."""
        return self._leaves[leaf], _pickled(self._leaves[leaf]) != self._values_at_start[leaf]

    def unsure(self) -> list[int]:
        return [self._nodes.index(node) for node in self._ranks.unsure]

    def publish(self) -> None:
        self._query.publish(may_replace=True, failure=None, is_complete=True)

    def close(self) -> None:
        self._loop.in_flight.close()
        for file in self._query.files:
            file.leave()


def _pickled(leaf: object) -> bytes | None:
    return None if isinstance(leaf, Table) else dumps(leaf)
