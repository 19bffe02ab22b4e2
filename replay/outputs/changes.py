"""What `subscribe(fn, changes=True)` hands over: enough to keep a copy of the table."""

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.state.by_id import RowsById
from replay.errors import QueryError

COLUMN = "Change"


def differing(held: RowsById, slots: Array, rows: Batch) -> Array:
    """Whether each row is new, or has other values than are held in its slot.

    Operators pass on every row that they touch, whether or not its values differ.
    """
    before = held.store.take(slots, or_null=True)
    differs: Array = slots == 0
    for name in held.store.columns:
        if not differs.all():
            differs |= before.series(name).ne_missing(rows.series(name)).to_numpy()
    return differs


class ChangeLog:
    """Holds the open rows as the subscriber has them, so that none is modified or removed before it was added."""

    def __init__(self, node: Node) -> None:
        if COLUMN in node.schema:
            raise QueryError(
                f"changes=True adds a column {COLUMN!r}, which the table has already. Rename the table's own first."
            )
        self._node, self._held = node, RowsById(node.visible)

    def rows(self, change: Change, tick: Tick) -> pl.DataFrame | None:
        """The rows removed, with their last values, and then the others in the table's order."""
        node, held, parts = self._node, self._held, []
        if len(gone := held.find(np.unique(change.removed))):
            parts.append(held.store.take(gone).frame().with_columns(pl.lit("removed").alias(COLUMN)))
            held.slots.release(gone)
        ids, slots = change.ids, held.slots.find(change.ids)
        is_due = np.ones(len(ids), np.bool_) if tick.start is None else ~node.is_history(ids)
        if node.kind is not Kind.APPENDS:
            is_due &= differing(held, slots, change.rows)
            still_open = positions(is_due & ~change.final)
            held.put(ids[still_open], change.rows, still_open)
            held.discard(ids[change.final])
        if len(due := positions(is_due)):
            put = change.take(due, node.schema)
            kinds = pl.Series(COLUMN, ["added", "modified"]).gather((slots[due] > 0).astype(np.uint32))
            parts.append(node.shown(put.rows).with_columns(kinds)[node.order.arrange(put.rows, put.ids)])
        return pl.concat(parts) if parts else None

    def state_bytes(self) -> int:
        return self._held.state_bytes()
