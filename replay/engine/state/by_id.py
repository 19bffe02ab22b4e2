"""Keeping track of rows that may change, by their ids."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from replay.engine.change import Change
from replay.engine.jit import Array, first_positions
from replay.engine.rows.batch import Batch
from replay.engine.state.store import RowStore

if TYPE_CHECKING:
    from replay.engine.state.slots import Slots


def _new_slots(*, can_find: bool) -> Slots:
    """Its kernels compile on import, and a query whose tables only append needs none of them."""
    from replay.engine.state.slots import Slots

    return Slots(can_find=can_find)


class OpenIds:
    """The ids of a table's open rows, apart from history."""

    def __init__(self, is_history: Callable[[Array], Array]) -> None:
        self._slots, self._is_history = _new_slots(can_find=True), is_history

    def count_after(self, change: Change) -> int:
        ids, slots = change.ids, self._slots
        is_open = ~(change.final | self._is_history(ids))
        slots.release(slots.find(np.concatenate([change.removed, ids[~is_open]])))
        slots.assign(ids[is_open])
        return len(slots)


class RowsById:
    """Rows that an operator may need again, found by id and held in slots."""

    def __init__(self, schema: Mapping[str, pl.DataType], *, can_find: bool = True) -> None:
        self.slots = _new_slots(can_find=can_find)
        self.store = RowStore(schema)

    def __len__(self) -> int:
        return len(self.slots)

    def find(self, ids: Array) -> Array:
        """The slots of those of `ids` that are held."""
        slots = self.slots.find(ids)
        return slots[slots > 0]

    def put(self, ids: Array, batch: Batch, rows: Array | None = None) -> Array:
        """Keep `rows` of the batch (by default all) under `ids`, and return their slots."""
        slots = self.slots.assign(ids)
        self.store.reserve(self.slots.capacity)
        self.store.put(slots, batch, first_positions(len(ids)) if rows is None else rows)
        return slots

    def discard(self, ids: Array) -> None:
        if len(ids):
            self.slots.release(self.slots.find(ids))

    def state_bytes(self) -> int:
        return self.slots.state_bytes() + self.store.state_bytes()
