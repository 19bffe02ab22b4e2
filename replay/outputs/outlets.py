"""Hands each cycle's rows to somebody outside the query."""

from collections.abc import Callable

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, OpenIds, RowsById
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.profiled import Profiled
from replay.engine.rows.text import with_own_text

_SPARSE_BELOW = 1 / 16


def _sources(node: Node) -> list[Node]:
    seen, pending = {node}, [node]
    while pending:
        parents = set(pending.pop().parents) - seen
        seen |= parents
        pending += parents
    return [each for each in seen if not each.parents]


class Outlet(Profiled):
    """Gets the rows added or changed, in the table's order. From a table that settles, it gets final rows."""

    cost_follows_batch = True

    def __init__(self, label: str, node: Node) -> None:
        super().__init__(label)
        self.node = node
        self._delivered = RowsById(node.visible) if node.kind is Kind.CHANGES else None
        self._open = OpenIds(node.is_history)
        self._sources = _sources(node)

    def deliver(self, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def is_idle(self) -> bool:
        """Whether it wants no rows at present."""
        return False

    def pass_over(self, change: Change, tick: Tick) -> None:
        """Take note of a change before `start`, so that rows which stay as they are do not look new later."""
        if self.node.kind is not Kind.APPENDS:
            self._due(change, tick)

    def rows_due(self, change: Change, tick: Tick) -> pl.DataFrame | None:
        """What to deliver of a change, if anything. To be called once for each change."""
        node = self.node
        if node.kind is not Kind.APPENDS:
            change = change.take(self._due(change, tick), node.schema)
        if not change.rows.length:
            return None
        frame = node.shown(change.rows)
        # Whoever keeps a few of the source's rows should not be keeping all of its text.
        if self.rows_in + change.rows.length < _SPARSE_BELOW * sum([each.rows_out for each in self._sources]):
            frame = with_own_text(frame)
        if node.kind is Kind.APPENDS and not node.order.keys:
            return frame.reverse() if node.order.ids_descend else frame
        return frame[node.order.arrange(change.rows, change.ids)]

    def _due(self, change: Change, tick: Tick) -> Array:
        is_wanted = np.ones(change.rows.length, np.bool_) if tick.start is None else ~self.node.is_history(change.ids)
        if self._delivered is not None:
            return self._altered(self._delivered, change, is_wanted)
        if tick.is_cut_short:
            self.rows_held_back = self._open.count_after(change)
        return positions(change.final & is_wanted)

    def _altered(self, delivered: RowsById, change: Change, is_wanted: Array) -> Array:
        """Operators pass on every row that they touch, whether or not its values differ."""
        delivered.discard(change.removed)
        ids = change.ids
        slots = delivered.slots.find(ids)
        before, differs = delivered.store.take(slots, or_null=True), slots == 0
        for name in delivered.store.columns:
            if not differs.all():
                differs |= before.series(name).ne_missing(change.rows.series(name)).to_numpy()
        rows = positions(differs & is_wanted)
        delivered.put(ids[rows], change.rows, rows)
        delivered.discard(ids[change.final])
        return rows


class Subscriber(Outlet):
    cost_follows_batch = False

    def __init__(self, label: str, node: Node, call: Callable[[pl.DataFrame], object]) -> None:
        super().__init__(label, node)
        self._call = call

    def deliver(self, frame: pl.DataFrame) -> None:
        self._call(frame)
