"""Everything that has been declared on a simulation's tables, and how one cycle passes through it."""

import itertools
import logging
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.graph import Graph, blamed, catch_up
from replay.engine.jit import positions
from replay.engine.node import Node, Tick
from replay.engine.operators.process.dispatch import Process
from replay.engine.operators.rows.time_table import TimeTable
from replay.engine.profiled import Profiled
from replay.engine.rows.numbers import LOWEST
from replay.engine.state.keys import KeyReaders
from replay.errors import OutputError, QueryError, SourceError, StateError
from replay.outputs.history import Contents, History
from replay.outputs.outlets import Outlet, SendingOutlet, Subscriber
from replay.outputs.output_files import OutputFile
from replay.outputs.partial_files import target_path
from replay.outputs.sinks import Sink
from replay.run.turns import Turns

_query_numbers = itertools.count()
_being_built = ContextVar("being_built", default=-1)
"""The number of the query that a user's `query(sim)` is building. It may not add to an older one."""
OF_ANOTHER_SIMULATION = (
    "query(sim) uses a table of another simulation, which would not be run or measured. Add its source to `sim`"
    " inside the function, or take its rows with to_polars() beforehand."
)


class Stage:
    """Operators, histories and outlets that run together. Those on the statistics run after the cycle."""

    def __init__(self, now: Callable[[], int], snapshots: threading.Lock) -> None:
        self.graph = Graph(now)
        self.histories: list[weakref.ref[History]] = []
        self.outlets: list[Outlet] = []
        self.processes: list[Process] = []
        self.clock: int = LOWEST
        """That of the last cycle to reach the tables."""
        self.undelivered: deque[tuple[Outlet, Change, Tick]] = deque()
        self.missed_rows: Counter[str] = Counter()
        """For each outlet that has failed: the rows that it was given then, and does not get again."""
        self.has_work = False
        self._now, self._snapshots = now, snapshots

    def compute(self, tick: Tick, started: int) -> None:
        """Run the operators, then show the results in all tables at once."""
        started, self.clock = self.graph.run(tick, started), tick.clock
        if self.processes and not tick.is_history:
            for process in self.processes:
                process.share_out_time()
        with self._snapshots:
            for reference in self.histories:
                history = reference()
                if history is not None and (change := history.node.change) is not None:
                    history.apply(change)
                    if history.node.kind and not tick.is_history:
                        # Keeping rows that change is real work, and part of the operator's.
                        ended = self._now()
                        history.node.nanos += ended - started
                        history.node.last_nanos += ended - started
                        started = ended
        for outlet in self.outlets:
            outlet.last_nanos = 0
            if (change := outlet.node.producer.change) is not None and not outlet.is_idle():
                if tick.is_history:
                    outlet.pass_over(change, tick)
                else:
                    self.undelivered.append((outlet, change, tick))

    def deliver(self) -> None:
        """Call each outlet once. After one fails, the rest still get their rows when this is called again."""
        while self.undelivered:
            outlet, change, tick = self.undelivered.popleft()
            started, frame = self._now(), None
            try:
                if (frame := outlet.rows_due(change, tick)) is not None:
                    outlet.calls += 1
                    outlet.rows_in += frame.height
                    outlet.deliver(frame)
            except BaseException as error:
                if frame is not None:
                    self.missed_rows[outlet.label] += frame.height
                blamed(error, outlet, in_own_code=False)
                raise
            finally:
                outlet.last_nanos = self._now() - started
                outlet.nanos += outlet.last_nanos


def _require_whole(label: str, histories: list[History]) -> None:
    if any(len(each) < each.rows_seen for each in histories):
        raise StateError(
            f"{label} needs rows that keep_rows has let go. Build the whole query before the run, or leave"
            " keep_rows out."
        )


def _require_apart(sources: set[Path], outputs: Iterable[Path]) -> None:
    for output in outputs:
        if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
            raise OutputError(f"{output} is one of this simulation's sources. Write to another file.")


def _leave(file: OutputFile, logger: logging.Logger) -> None:
    if note := file.leave():
        logger.warning("%s", note)


class Query:
    def __init__(
        self,
        now: Callable[[], int],
        logger: logging.Logger,
        keep_rows: int | None,
        turns: Turns,
    ) -> None:
        self.now, self.logger = now, logger
        self.readers = KeyReaders()
        self.interrupts = turns.interrupts
        self.between_cycles = turns.between_cycles
        """Held while the query is changed, so that no cycle runs on half of it."""
        self.snapshots = threading.Lock()
        """Held while tables change, and while a snapshot takes note of them."""
        self.data, self.statistics = Stage(now, self.snapshots), Stage(now, self.snapshots)
        self.tick = Tick(LOWEST)
        self.alarms: list[Callable[[], int]] = []
        """Each tells when a timer or a time table next has work, which a paced clock must not jump over."""
        self.keeps_files = True
        """False in a trial, whose sinks do their work and leave nothing."""
        self.copy_lookup: Callable[[pl.DataFrame, Sequence[str]], pl.DataFrame] = lambda frame, keys: frame
        """Gives a frame that is looked up by these keys the rows that `new_keys` calls for."""
        self.place_sink: Callable[[Path, str], Path] = lambda path, suffix: path
        """From a sink's target and its format's suffix, the file to write. Each worker has its own."""
        self.source_checks: list[Callable[[], None]] = []
        """Each raises if a source's memory has been written to. A run ends with them, if anybody has seen its rows."""
        self._has_been_read = False
        self._source_paths: set[Path] = set()
        self.held_tables: weakref.WeakSet[History] = weakref.WeakSet()
        """The histories of the tables that somebody still holds."""
        self.files: list[OutputFile] = []
        self.senders: list[SendingOutlet] = []
        self._is_complete = False
        self._keep_rows = keep_rows
        self._number = next(_query_numbers)

    def being_built(self) -> AbstractContextManager[object]:
        return _being_built.set(self._number)

    def _stage(self, node: Node) -> Stage:
        """Where a new operator or outlet on this table belongs."""
        if self._number < _being_built.get():
            raise QueryError(OF_ANOTHER_SIMULATION)
        return self.statistics if node.follows_statistics else self.data

    def add(self, node: Node, inputs: list[History]) -> History:
        """Start running an operator. If its inputs have rows already, it catches up on them first."""
        history, stage = History(node, self._keep_rows), self._stage(node)
        if any(each.rows_seen for each in inputs):
            self._catch_up(node, inputs, history)
        stage.graph.nodes.append(node)
        stage.has_work = True
        stage.histories.append(weakref.ref(history))
        self.held_tables.add(history)
        return history

    def add_process(self, process: Process, inputs: list[History]) -> list[History]:
        """Start calling its handlers, and return the history of each output."""
        self._require_whole_cycle(process)
        self.add(process, inputs)
        self.data.processes.append(process)
        self.alarms.append(process.next_time)
        return [self._add_made_on_clock(output) for output in process.new_outputs()]

    def add_time_table(self, table: TimeTable) -> History:
        self._require_whole_cycle(table)
        history = self._add_made_on_clock(table)
        self.alarms.append(table.next_time)
        return history

    def _require_whole_cycle(self, node: Node) -> None:
        if self.data.clock != self.tick.clock:
            raise StateError(f"{node.label} cannot be added to a cycle that failed half way. Call step() first.")

    def _add_made_on_clock(self, node: Node) -> History:
        so_far, history = node.compute(self.tick), self.add(node, [])
        if so_far is not None:
            history.apply(so_far)
        return history

    def _catch_up(self, node: Node, inputs: list[History], history: History) -> None:
        _require_whole(node.label, inputs)
        rows_so_far = [self.contents(each).as_change() if len(each) else None for each in inputs]
        # Half way through a cycle the operators are ahead of their tables, so nothing may settle.
        tick = replace(self.tick, clock=LOWEST, is_last=False) if self.data.graph.is_half_run else self.tick
        for change in catch_up(node, rows_so_far, tick):
            history.apply(change)

    def attach(self, outlet: Outlet, writes_to: OutputFile | None = None) -> None:
        stage = self._stage(outlet.node)
        outlet.node.has_readers |= writes_to is not None
        with self.between_cycles():
            # Files come first, so that they hold the cycle even if a subscriber fails in it.
            stage.outlets = sorted([*stage.outlets, outlet], key=lambda each: isinstance(each, Subscriber))
            stage.has_work = True
            self.senders += [outlet] if isinstance(outlet, SendingOutlet) else []
            if writes_to is not None:
                self.files.append(writes_to)
                weakref.finalize(self, _leave, writes_to, self.logger)

    def attach_sink(self, sink: Sink, history: History) -> None:
        """Start a file, with the rows that the table has already."""
        with self.between_cycles():
            _require_whole(sink.label, [history])
            if len(history):
                change = self.contents(history).as_change()
                if sink.node.kind is Kind.APPENDS:
                    change = change.take(positions(~sink.node.is_history(change.ids)), sink.node.schema)
                if (frame := sink.rows_due(change, self.tick)) is not None:
                    sink.deliver(frame)
            self.attach(sink, sink.file)
            if self._is_complete:
                sink.file.publish(may_replace=True)

    def output_path(self, name: str | os.PathLike[str]) -> Path:
        path = target_path(name)
        if any(path == file.path for file in self.files):
            raise OutputError(f"{path} is being written by another sink of this simulation. Choose another name.")
        _require_apart(self._source_paths, [path])
        return path

    def sink_path(self, name: str | os.PathLike[str], suffix: str) -> Path:
        return self.place_sink(self.output_path(name), suffix)

    def add_source_paths(self, paths: Iterable[Path]) -> None:
        resolved = {path.resolve() for path in paths}
        _require_apart(resolved, (file.path for file in self.files))
        self._source_paths |= resolved

    def contents(self, history: History) -> Contents:
        self._has_been_read = True
        if self._is_complete:
            self._require_sources_unchanged()
        with self.snapshots:
            return history.contents()

    def _require_sources_unchanged(self) -> None:
        for check in self.source_checks:
            check()

    def steps(self) -> Iterator[Profiled]:
        """What runs inside the measured cycle."""
        yield from self.data.graph.nodes
        for process in self.data.processes:
            yield from process.parts
        yield from self.data.outlets

    def missed_rows(self) -> Counter[str]:
        """For each outlet or handler that has failed: the rows that it was given then, and does not get again."""
        by_outlets = self.data.missed_rows + self.statistics.missed_rows
        return sum((process.missed_rows for process in self.data.processes), by_outlets)

    def tidy(self, memory_budget: int) -> None:
        """Housekeeping between cycles: spill the largest histories until the rest fit the budget."""
        histories = []
        for stage in (self.data, self.statistics):
            alive = [history for reference in stage.histories if (history := reference()) is not None]
            stage.histories = [weakref.ref(history) for history in alive]
            histories += alive
        with self.snapshots:
            for history in histories:
                history.tidy()
        while sum(history.bytes_held for history in histories) > memory_budget:
            let_go = max(histories, key=lambda history: history.bytes_held).spill()
            with self.snapshots:
                let_go()

    def publish(self, *, may_replace: bool, failure: BaseException | None, is_complete: bool) -> None:
        """Make every file whole, and say where rows went that may not replace their target.

        A file that cannot be written does not keep the others from it.
        """
        errors: list[Exception] = []
        may_call_user_code = not all(step.cost_follows_batch for step in self.steps())
        has_handed_over = any(outlet.calls or not outlet.is_idle() for outlet in self.data.outlets)
        if self._has_been_read or has_handed_over or may_call_user_code or not is_complete:
            try:
                self._require_sources_unchanged()
            except SourceError as error:
                errors, may_replace = [error], False
        for file in self.files:
            try:
                file.publish(may_replace=may_replace)
            except OSError as error:
                errors.append(error)
                continue
            if file.note and failure is not None:
                failure.add_note(file.note)
            elif file.note:
                self.logger.warning("%s", file.note)
        if errors:
            raise errors[0]
        self._is_complete = is_complete
