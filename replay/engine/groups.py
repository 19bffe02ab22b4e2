"""Finding the groups in a batch, and holding the rows of groups that may have to be worked out again."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.engine.batch import Batch
from replay.engine.change import Change, RowsById
from replay.engine.jit import POSITIONS, Array, allocate, grown, kernel, writes
from replay.engine.order import Order
from replay.engine.sorted_index import SortedIndex


@kernel((POSITIONS, writes(np.int32), writes(np.int32, 2)))
def _ends(codes: Array, seen_at: Array, found: Array) -> int:
    count = 0
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        found[1, np.uint32(count)] = row
        count += seen_at[code] == 0
        seen_at[code] = row + 1
    for position in range(count):
        code = np.uint32(codes[found[1, position]])
        found[0, position], found[2, position] = code, seen_at[code] - 1
        seen_at[code] = 0
    return count


class GroupFinder:
    def __init__(self) -> None:
        self._seen_at = np.zeros(0, np.int32)

    def ends(self, codes: Array, size: int) -> tuple[Array, Array, Array]:
        """The distinct codes (all below `size`) in order of appearance, and the first and last row of each."""
        self._seen_at = grown(self._seen_at, size)
        found = allocate(3 * (min(len(codes), size) + 1), np.int32).reshape(3, -1)
        count = _ends(codes, self._seen_at, found)
        return found[0, :count], found[1, :count], found[2, :count]


class GroupedRows:
    """Rows of a changing table, by id and by group."""

    def __init__(self, schema: Mapping[str, pl.DataType], order: Order) -> None:
        self.rows = RowsById(schema)
        self.group_of = np.zeros(0, np.int32)
        self.is_final = np.zeros(0, np.bool_)
        self._order = order
        self._index = SortedIndex()

    def apply(self, change: Change, rows: Batch, groups: Array, size: int) -> Array:
        """Take in a change whose rows are in `groups`, and return the groups that rows left, with repeats."""
        self._index.reserve(size)
        ids = change.ids
        old = self.rows.find(np.concatenate([change.removed, ids]))
        left = self.group_of[old]
        self.drop(old)
        slots = self.rows.put(ids, rows)
        capacity = self.rows.slots.capacity
        self.group_of, self.is_final = grown(self.group_of, capacity), grown(self.is_final, capacity)
        self.group_of[slots], self.is_final[slots] = groups, change.final
        self._index.insert(groups, ids, ids, slots)
        return left

    def members(self, groups: Array) -> Array:
        """The slots of the rows in distinct groups; within each group, in the table's order."""
        slots = self._index.members(groups)
        if self._order.is_by_arrival:
            return slots
        return slots[self._order.arrange(self.rows.store.take(slots), self.rows.slots.ids[slots])]  # type: ignore[no-any-return]

    def drop(self, slots: Array) -> None:
        ids = self.rows.slots.ids[slots]
        self._index.remove(self.group_of[slots], ids, ids)
        self.rows.slots.release(slots)

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self._index.state_bytes() + self.group_of.nbytes
