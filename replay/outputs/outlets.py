"""Hands each cycle's rows to somebody outside the query."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.graph import blamed
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.profiled import Profiled
from replay.engine.rows.text import with_own_text
from replay.engine.state.by_id import OpenIds, RowsById
from replay.outputs.changes import ChangeLog, differing
from replay.outputs.sending import Parcel, Sender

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

    def __init__(self, label: str, node: Node, *, changes: bool = False) -> None:
        """With `changes`, it gets open and removed rows too, and a column that says what became of each."""
        super().__init__(label)
        self.node = node
        self._changes = ChangeLog(node) if changes else None
        self._delivered = RowsById(node.visible) if node.kind is Kind.CHANGES and not changes else None
        self._open = OpenIds(node.is_history) if node.kind is Kind.SETTLES else None
        self._sources = _sources(node)

    def deliver(self, frame: pl.DataFrame) -> None:
        raise NotImplementedError

    def is_idle(self) -> bool:
        """Whether it wants no rows at present."""
        return False

    def pass_over(self, change: Change, tick: Tick) -> None:
        """Take note of a change before `start`, so that rows which stay as they are do not look new later."""
        if self.node.kind is not Kind.APPENDS and self._changes is None:
            self._due(change, tick)

    def rows_due(self, change: Change, tick: Tick) -> pl.DataFrame | None:
        """What to deliver of a change, if anything. To be called once for each change."""
        if self._changes is not None:
            return self._changes.rows(change, tick)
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
        if tick.is_cut_short and self._open is not None:
            self.rows_held_back = self._open.count_after(change)
        return positions(change.final & is_wanted)

    def _altered(self, delivered: RowsById, change: Change, is_wanted: Array) -> Array:
        delivered.discard(change.removed)
        ids = change.ids
        rows = positions(differing(delivered, delivered.slots.find(ids), change.rows) & is_wanted)
        delivered.put(ids[rows], change.rows, rows)
        delivered.discard(ids[change.final])
        return rows


class Subscriber(Outlet):
    cost_follows_batch = False

    def __init__(self, label: str, node: Node, call: Callable[[pl.DataFrame], object], *, changes: bool) -> None:
        super().__init__(label, node, changes=changes)
        self._call = call

    def deliver(self, frame: pl.DataFrame) -> None:
        self._call(frame)


class SendingOutlet(Outlet):
    """Its rows are done only when another system confirms them. `pack` makes a batch's payload, and gives its bytes."""

    cost_follows_batch = False

    def __init__(
        self,
        label: str,
        node: Node,
        sender: Sender,
        pack: Callable[[pl.DataFrame], tuple[Any, int]],
        *,
        changes: bool = False,
    ) -> None:
        super().__init__(label, node, changes=changes)
        self.sender, self._pack = sender, pack
        self.cycle_rows, self.service_ns = array("q"), array("q")
        """For each cycle, its rows and the other side's time for them, which is an estimate until they are done."""
        self.is_muted = False
        """Whether to count rows without sending them."""
        self._sent: list[Parcel] = []
        self._rows = 0

    def deliver(self, frame: pl.DataFrame) -> None:
        parcel = None
        if not self.is_muted:
            payload, size = self._pack(frame)
            parcel = self.sender.send(payload, frame.height, size)
        self.note(frame.height, parcel)

    def note(self, rows: int, parcel: Parcel | None) -> None:
        """Count rows that this process has sent, or its workers have."""
        self._rows += rows
        self._sent += [] if parcel is None else [parcel]

    def take_sent(self) -> tuple[list[Parcel], int]:
        """The parcels and the rows since the last call."""
        taken, self._sent, self._rows = (self._sent, self._rows), [], 0
        return taken

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            blamed(error, self, in_own_code=False)
            raise

    def state_bytes(self) -> int:
        return super().state_bytes() + self.sender.pending_bytes
