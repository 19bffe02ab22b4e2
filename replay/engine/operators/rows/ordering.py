"""`reverse` and `sort`. Both only say what the order is; rows are arranged when somebody reads them."""

from collections.abc import Sequence

import polars as pl

from replay.engine.change import Change
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.order import Order, SortKey, hidden_name
from replay.errors import QueryError


class Reverse(Node):
    """Never runs: it shares its parent's changes."""

    def __init__(self, label: str, parent: Node) -> None:
        super().__init__(label, parent)
        self.producer = parent.producer
        self.declare(
            schema=parent.schema,
            kind=parent.kind,
            order=parent.order.reversed(),
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=None, ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=True,
            path="no work per cycle",
        )


class Sort(Node):
    """A stable sort, with nulls first. It copies the sort columns, so that the order outlives them."""

    def __init__(self, label: str, parent: Node, by: Sequence[str], descending: Sequence[bool]) -> None:
        super().__init__(label, parent)
        if not by or len(descending) != len(by):
            raise QueryError(
                f"sort got {len(by)} columns and {len(descending)} directions. Name at least one column, and"
                " give descending= one flag for all or one for each."
            )
        self._copies = {hidden_name(): name for name in by}
        hidden = {copy: parent.require(name)[1] for copy, name in self._copies.items()}
        for name in by:
            if parent.schema[name] == pl.Object:
                raise QueryError(f"{name!r} holds Python objects, which have no order. Sort by another column.")
        keys = tuple(map(SortKey, self._copies, descending, strict=True))
        self.declare(
            schema=parent.schema | hidden,
            kind=parent.kind,
            order=Order(keys + parent.order.keys, parent.order.ids_descend),
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=None, ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=True,
            path="rows are arranged when read",
        )

    def compute(self, tick: Tick) -> Change:
        change = self.incoming
        rows = change.rows
        return change.with_rows(rows.beside({copy: rows.column(name) for copy, name in self._copies.items()}))
