"""Runs operators in the order that they were created, which is an order in which inputs come first."""

from collections.abc import Callable

import polars as pl

from replay.engine.node import Node, Step, Tick
from replay.errors import QueryError, StateError


def blamed(error: BaseException, step: Step, *, in_own_code: bool) -> BaseException:
    """The error to raise for a step that failed. One from the user's code keeps its type and traceback."""
    where = f"In {step.label}, declared at {step.origin}"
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
        """Step every node that has work, and return the time at the end. After a failure, carry on from it."""
        if self._broken_by is not None:
            raise StateError(
                f"The simulation cannot go on: {self._broken_by.label}, declared at {self._broken_by.origin},"
                " failed half way through a cycle. Its tables can still be read. Fix the query and build a"
                " new simulation."
            )
        now, nodes = self._now, self.nodes
        for node in nodes[self._resume_at :] if self._resume_at else nodes:
            has_work, rows_in = node.runs_every_cycle, 0
            for source in node.inputs:
                if source.change is not None:
                    has_work = True
                    rows_in += source.change.rows.length
            if not has_work:
                node.change, node.last_nanos = None, 0
                continue
            try:
                change = node.change = node.step(tick)
            except BaseException as error:
                self._resume_at = nodes.index(node)
                self._broken_by = None if node.is_stateless else node
                failure = failure_of(error, node)
                break
            if tick.is_history:
                node.history_rows += change.rows.length if change else 0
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


def failure_of(error: BaseException, node: Node) -> BaseException:
    if isinstance(error, UserCodeError):
        return blamed(error.error, node, in_own_code=False)
    return blamed(error, node, in_own_code=True)
