"""Any table's rows in order of time, for the operators whose answer does not depend on another order."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import NO_POSITIONS, Array, positions
from replay.engine.node import Node, Tick
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.open_rows import OpenRows
from replay.times.ticks import nanos_per_tick


class Timed(NamedTuple):
    """Rows in order of time, and among equal times in their table's order, with their keys."""

    change: Change
    codes: Array


class Timeline:
    """A row is settled once no row can come or change at or before its time. Until then it is held.

    Rows with a null time are left out.
    """

    def __init__(self, table: Node, time: str, schema: Mapping[str, pl.DataType]) -> None:
        """`schema` has the columns that the operator reads."""
        self._table, self._time = table, time
        self._schema = {**schema, **table.hidden, time: table.schema[time]}
        self._nanos_per_tick = nanos_per_tick(table.schema[time])
        self.on_clock = table.follows_clock(time)
        self.is_direct = self.on_clock and table.kind is Kind.APPENDS and table.order.is_by_arrival
        """Whether every row is settled when it comes."""
        self._held, self._by_time = OpenRows(self._schema, table.order, []), Deadlines()
        self._keys = 0

    def settled_through(self, tick: Tick) -> int:
        """In nanoseconds."""
        return HIGHEST if tick.ends_data else self._table.frontier(tick) if self.on_clock else LOWEST

    def advance(self, arrived: Timed | None, keys: int, tick: Tick) -> tuple[Timed | None, Array]:
        """Take in a change, in any order. Returns the newly settled rows, and the keys whose held rows it touched."""
        if self.is_direct:
            return arrived, NO_POSITIONS
        held, touched = self._held, NO_POSITIONS
        if arrived is not None:
            (change, codes), self._keys = arrived, keys
            if len((times := change.rows.column(self._time)).valid):
                rows, removed = positions(times.valid), np.concatenate([change.removed, change.ids[~times.valid]])
                change, codes = change.take(rows, self._schema), codes[rows]
                change.removed = removed
            touched = held.apply(change, change.rows, codes, keys)
            if self.on_clock:
                final = change.final
                self._by_time.add(change.rows.times(self._time)[final], change.ids[final])
        if tick.ends_data:
            slots = held.rows.slots.in_use()
        else:
            slots = held.rows.find(self._by_time.pop_through(self.settled_through(tick) // self._nanos_per_tick))
        settled = self._in_order(slots)
        if settled is not None:
            held.drop(slots)
        return settled, touched

    def held(self, codes: Array) -> Timed | None:
        """The rows of these distinct keys that are not settled."""
        return self._in_order(self._held.members(codes[codes < self._keys])) if self._keys else None

    def _in_order(self, slots: Array) -> Timed | None:
        if not len(slots):
            return None
        held = self._held.rows
        ranks = held.store.take(slots, [self._time, *self._table.hidden])
        order = self._table.order.arrange(ranks, held.slots.ids[slots])
        slots = slots[order[ranks.times(self._time)[order].argsort(kind="stable")]]
        return Timed(Change(held.store.take(slots), held.slots.ids[slots]), self._held.group_of[slots])

    def keys_in_use(self) -> Array:
        return self._held.groups_in_use()

    def state_bytes(self) -> int:
        return self._held.state_bytes() + self._by_time.state_bytes()
