"""Hands each cycle's rows to somebody outside the query."""

from collections.abc import Callable

import polars as pl

from replay.engine.change import Change, Kind, RowsById
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Step


class Outlet(Step):
    """Gets the rows added or changed, in the table's order. From a table that settles, it gets final rows."""

    def __init__(self, label: str, node: Node) -> None:
        super().__init__(label)
        self.node = node
        self._delivered = RowsById(node.visible) if node.kind is Kind.CHANGES else None

    def deliver(self, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def is_idle(self) -> bool:
        """Whether it wants no rows at present."""
        return False

    def flush(self) -> None:
        """Called whenever the run comes to rest."""

    def news(self, change: Change) -> pl.DataFrame | None:
        node = self.node
        if self._delivered is not None:
            change = change.take(self._altered(self._delivered, change), node.schema)
        elif node.kind is Kind.SETTLES:
            change = change.take(positions(change.final & node.is_live(change.ids)), node.schema)
        if not change.rows.length:
            return None
        frame = node.shown(change.rows)
        if node.kind is Kind.APPENDS and not node.order.keys:
            return frame.reverse() if node.order.ids_descend else frame
        return frame[node.order.arrange(change.rows, change.ids)]

    def _altered(self, delivered: RowsById, change: Change) -> Array:
        """Operators pass on every row that they touch, whether or not its values differ."""
        delivered.discard(change.removed)
        ids = change.ids
        slots = delivered.slots.find(ids)
        before, differs = delivered.store.take(slots, or_null=True), slots == 0
        for name in delivered.store.columns:
            if not differs.all():
                differs |= before.series(name).ne_missing(change.rows.series(name)).to_numpy()
        rows = positions(differs)
        delivered.put(ids[rows], change.rows, rows)
        delivered.discard(ids[change.final])
        return rows


class Subscriber(Outlet):
    def __init__(self, label: str, node: Node, call: Callable[[pl.DataFrame], object]) -> None:
        super().__init__(label, node)
        self._call = call

    def deliver(self, frame: pl.DataFrame) -> None:
        self._call(frame)
