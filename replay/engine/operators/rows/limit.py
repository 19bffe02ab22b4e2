"""`head` and `tail`: the first or last rows in the table's order."""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.errors import QueryError, short_repr

_MOST_ROWS = 2**32 - 1
"""No polars frame is longer."""


def limit(label: str, parent: Node, rows: int, *, from_end: bool) -> Node:
    if isinstance(rows, bool) or not isinstance(rows, int | np.integer) or rows < 0:
        raise QueryError(f"The number of rows must be a whole number from 0 up, not {short_repr(rows)}.")
    if parent.kind is not Kind.APPENDS or parent.order.keys:
        from replay.engine.operators.rows.best import Best

        return Best(label, parent, min(int(rows), _MOST_ROWS), from_end)
    return (Oldest if from_end == parent.order.ids_descend else Newest)(label, parent, min(int(rows), _MOST_ROWS))


def _copy_of_range(node: Node, rows: Batch, start: int, stop: int) -> Batch:
    # A copy, since a few rows should not keep the whole block that they came from.
    return rows.take(np.arange(start, stop, dtype=np.int32), node.schema)


class Oldest(Node):
    def __init__(self, label: str, parent: Node, rows: int) -> None:
        super().__init__(label, parent)
        self.declare(
            schema=parent.schema,
            kind=parent.kind,
            order=parent.order,
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=[], ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="the first rows to arrive",
        )
        self._room = rows

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        taken = min(self._room, change.rows.length)
        self._room -= taken
        return change.with_rows(_copy_of_range(self, change.rows, 0, taken)) if taken else None


class Newest(Node):
    def __init__(self, label: str, parent: Node, rows: int) -> None:
        super().__init__(label, parent)
        self.declare(
            schema=parent.schema,
            kind=Kind.CHANGES,
            order=parent.order,
            time_column=parent.time_column,
            clocks=frozenset(),
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=[], ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="the last rows to arrive",
        )
        self._size = rows
        self._seen = 0

    def compute(self, tick: Tick) -> Change:
        change = self.incoming
        before, length = self._seen, change.rows.length
        self._seen += length
        oldest = max(self._seen - self._size, 0)
        removed = np.arange(max(before - self._size, 0), min(oldest, before))
        entering = _copy_of_range(self, change.rows, max(oldest - before, 0), length)
        return Change(entering, max(oldest, before), False, removed)
