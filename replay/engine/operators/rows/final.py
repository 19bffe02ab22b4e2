"""Keeps the rows that can no longer change."""

import numpy as np

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.jit import positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.state.by_id import OpenIds, RowsById
from replay.errors import QueryError
from replay.times.ticks import nanos_per_tick


class Final(Node):
    """A table that changes does not put its rows again when the data ends, so its open rows are held until then."""

    def __init__(self, label: str, parent: Node, *, past_clock: bool) -> None:
        super().__init__(label, parent)
        if not (past_clock or parent.clocks):
            raise QueryError(
                f"past_clock=False compares rows with the clock, and no column of {parent.label} holds the clock's"
                " time. Use it on bars or sessions over the source's time column, or leave it out."
            )
        self._up_to_clock = None if past_clock else min(parent.clocks)
        """The column by which rows later than the clock are left out."""
        self._held = RowsById(parent.schema) if parent.kind is Kind.CHANGES else None
        self._open = OpenIds(parent.is_history)
        self.declare(
            schema=parent.schema,
            kind=min(parent.kind, Kind.SETTLES) if past_clock else Kind.SETTLES,
            order=parent.order,
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=None, ids=Ids.KEPT),
            runs_every_cycle=self._held is not None,
            can_retry=False,
            cost_follows_batch=True,
            path="row by row" if self._held is None else "holds the open rows until the data ends",
        )

    def compute(self, tick: Tick) -> Change | None:
        change, held, changes = self.inputs[0].change, self._held, []
        if change is not None:
            if tick.is_cut_short and self.kind is Kind.SETTLES:
                self.rows_held_back = self._open.count_after(change)
            if change.is_all_final:
                changes.append(change if not len(change.removed) else Change(change.rows, change.ids))
            elif not change.is_all_open:
                changes.append(change.take(positions(change.final), self.schema))
            if held is not None:
                rows = positions(~change.final)
                held.discard(np.concatenate([change.removed, change.ids[change.final]]))
                held.put(change.ids_at(rows), change.rows, rows)
        if held is not None and tick.ends_data:
            slots = held.slots.in_use()
            changes.append(Change(held.store.take(slots), held.slots.ids[slots]))
            held.slots.release(slots)
        if (time := self._up_to_clock) is not None and tick.ends_data:
            reached = tick.clock // nanos_per_tick(self.schema[time])
            changes = [each.take(positions(each.rows.times(time) <= reached), self.schema) for each in changes]
        changes = [each for each in changes if each.rows.length]
        return concat_changes(changes, self.schema) if changes else None
