"""Runs operators in the order that they were created, which is an order in which inputs come first."""

from collections.abc import Callable, Sequence

import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.node import Node, Tick
from replay.engine.profiled import Profiled
from replay.engine.rows.batch import Batch
from replay.errors import QueryError, StateError


def blamed(error: BaseException, culprit: Profiled, *, in_own_code: bool) -> BaseException:
    """The error to raise, with its place in the query. One from the user's code keeps its type and traceback."""
    where = f"In {culprit.label}, declared at {culprit.origin}"
    if in_own_code and isinstance(error, QueryError | pl.exceptions.PolarsError):
        located = QueryError(f"{error}\n{where}")
        located.__cause__ = error
        return located
    error.add_note(where)
    return error


class UserCodeError(Exception):
    """Carries an exception of the user's through the engine, so that it is not taken for the engine's."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Graph:
    def __init__(self, now: Callable[[], int]) -> None:
        self.nodes: list[Node] = []
        self._now = now
        self._resume_at = 0
        self._broken_by: Node | None = None

    @property
    def is_half_run(self) -> bool:
        return self._resume_at > 0

    def run(self, tick: Tick, started: int) -> int:
        """Compute every node that has work, and return the time at the end. After a failure, carry on from it."""
        if self._broken_by is not None:
            raise StateError(
                f"The simulation cannot go on: {self._broken_by.label}, declared at {self._broken_by.origin},"
                " failed half way through a cycle. Its tables can still be read. Fix the query and build a"
                " new simulation."
            )
        now, nodes = self._now, self.nodes
        for node in nodes[self._resume_at :] if self._resume_at else nodes:
            has_work, rows_in = node.runs_every_cycle, 0
            for producer in node.inputs:
                if producer.change is not None:
                    has_work = True
                    rows_in += producer.change.rows.length
            if not has_work:
                node.change, node.last_nanos = None, 0
                continue
            try:
                change = node.change = node.compute(tick)
            except BaseException as error:
                self._resume_at = nodes.index(node)
                self._broken_by = None if node.can_retry else node
                failure = failure_of(error, node)
                break
            if tick.is_history:
                continue
            ended = now()
            node.last_nanos = ended - started
            node.nanos += ended - started
            node.calls += 1
            node.rows_in += rows_in
            if change is not None:
                node.rows_out += change.rows.length
            started = ended
        else:
            self._resume_at = 0
            return started
        raise failure


def catch_up(node: Node, rows_so_far: Sequence[Change | None], tick: Tick) -> list[Change]:
    """Run a new operator over all that its inputs hold already, and return its changes."""
    cycles = [(tick, rows_so_far)]
    has_own_ids = node.kind is Kind.APPENDS and node.is_history is not node.parents[0].is_history
    if has_own_ids and tick.start is not None:  # it learns which of its rows are history by getting those first
        history, later = zip(*map(_split_at_start, node.inputs, rows_so_far, strict=True), strict=True)
        cycles = [(Tick(tick.start - 1, is_history=True, start=tick.start), history), (tick, later)]
    current, results = [producer.change for producer in node.inputs], []
    try:
        for each_tick, changes in cycles:
            for producer, change in zip(node.inputs, changes, strict=True):
                producer.change = change
            if any(changes) and (result := node.compute(each_tick)) is not None:
                results.append(result)
    except Exception as error:
        failure = failure_of(error, node)
        raise failure from failure.__cause__
    finally:
        for producer, change in zip(node.inputs, current, strict=True):
            producer.change = change
    return results


def _split_at_start(node: Node, change: Change | None) -> tuple[Change | None, Change | None]:
    """All the rows of a table that appends, as its history and the rest."""
    if change is None:
        return None, None
    frame, count = change.rows.frame(), int(node.is_history(change.ids).sum())
    history, later = Change(Batch.of_frame(frame[:count]), 0), Change(Batch.of_frame(frame[count:]), count)
    return history if count else None, later if count < frame.height else None


def failure_of(error: BaseException, node: Node) -> BaseException:
    if isinstance(error, UserCodeError):
        return blamed(error.error, node, in_own_code=False)
    return blamed(error, node, in_own_code=True)
