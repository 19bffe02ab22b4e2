"""Finding the groups in a batch, and holding the rows of groups that may have to be worked out again."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.engine.change import Change, RowsById
from replay.engine.jit import NO_POSITIONS, POSITIONS, Array, allocate, grown, kernel, writes
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import Order
from replay.engine.state.sorted_index import SortedIndex

_FIRST_REACH = 2


@kernel((POSITIONS, writes(np.int32), writes(np.int32, 2)))
def _ends(codes: Array, seen_at: Array, found: Array) -> int:
    """Fill `found` from the back, apart from one spare place, and return where the groups start."""
    start = stop = found.shape[1]
    for row in range(len(codes) - 1, -1, -1):
        code = np.uint32(codes[np.uint64(row)])
        found[2, np.uint32(start - 1)] = row
        start -= seen_at[code] == 0
        seen_at[code] = row + 1
    for position in range(start, stop):
        code = np.uint32(codes[found[2, position]])
        found[0, position], found[1, position] = code, seen_at[code] - 1
        seen_at[code] = 0
    return start  # type: ignore[no-any-return]


class GroupFinder:
    def __init__(self) -> None:
        self._seen_at = np.zeros(0, np.int32)

    def ends(self, codes: Array, size: int) -> tuple[Array, Array, Array]:
        """The distinct codes (all below `size`), and the first and last row of each.

        They are in order of their last rows, so that fetching those reads memory in one direction.
        """
        self._seen_at = grown(self._seen_at, size)
        found = allocate(3 * (min(len(codes), size) + 1), np.int32).reshape(3, -1)
        start = _ends(codes, self._seen_at, found)
        return found[0, start:], found[1, start:], found[2, start:]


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
        self._list(self._index, slots)
        return left

    def members(self, groups: Array) -> Array:
        """The slots of the rows in distinct groups; within each group, in the table's order."""
        slots = self._index.members(groups)
        if self._order.is_by_arrival:
            return slots
        return slots[self._order.arrange(self.rows.store.take(slots), self.rows.slots.ids[slots])]

    def drop(self, slots: Array) -> None:
        self._unlist(self._index, slots)
        self.rows.slots.release(slots)

    def retire(self, slots: Array) -> None:
        """Take final rows out of their groups' members."""
        self.drop(slots)

    def _unlist(self, index: SortedIndex, slots: Array) -> None:
        ids = self.rows.slots.ids[slots]
        index.remove(self.group_of[slots], ids, ids)

    def _list(self, index: SortedIndex, slots: Array) -> None:
        ids = self.rows.slots.ids[slots]
        index.insert(self.group_of[slots], ids, ids, slots)

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self._index.state_bytes() + self.group_of.nbytes


class AgingRows(GroupedRows):
    """For a table whose rows are never final, though in practice only its latest rows change.

    A group's older rows are taken for final, but kept. If one changes after all, the group starts again, and
    from then on waits twice as long. So a cycle's work follows how far back changes reach, not the history.
    """

    def __init__(self, schema: Mapping[str, pl.DataType], order: Order) -> None:
        super().__init__(schema, order)
        self._retired = SortedIndex()
        self._reach = np.zeros(0, np.int64)

    def reopen(self, change: Change, size: int, others: Array = NO_POSITIONS) -> Array:
        """Open all rows again in `others` and in the groups where a row taken for final changes. Returns the groups."""
        self._retired.reserve(size)
        self._reach = grown(self._reach, size, _FIRST_REACH)
        old = self.rows.find(np.concatenate([change.removed, change.ids]))
        groups = np.union1d(self.group_of[old[self.is_final[old]]], others)
        if len(groups):
            slots = self._retired.members(groups)
            self._unlist(self._retired, slots)
            self._list(self._index, slots)
            self.is_final[self._index.members(groups)] = False
            self._reach[groups] = np.minimum(2 * self._reach[groups], np.iinfo(np.int32).max)
        return groups

    def age(self, groups: Array, time: str | None = None) -> Array:
        """Take the older rows of these groups for final, and return their slots.

        With `time`, only where the rows are in order of that column, and never between two equal times.
        """
        groups = groups[self._index.sizes(groups) > 2 * self._reach[groups]]
        slots, sizes = self._index.members(groups), self._index.sizes(groups)
        first_kept = np.repeat(sizes.cumsum() - self._reach[groups], sizes)
        is_old = (np.arange(len(slots)) < first_kept) & ~self.is_final[slots]
        if time is not None and len(slots):
            rows, starts = self.rows.store.take(slots, [time]), sizes.cumsum() - sizes
            times = rows.times(time)
            follows = times >= np.roll(times, 1)
            follows[starts] = True
            is_in_order = np.logical_and.reduceat(follows & rows.column(time).mask(), starts)
            is_old &= np.repeat(is_in_order, sizes) & (times < times[first_kept])
        slots = slots[is_old]
        self.is_final[slots] = True
        return slots

    def retire(self, slots: Array) -> None:
        self._unlist(self._index, slots)
        self._list(self._retired, slots)

    def state_bytes(self) -> int:
        return super().state_bytes() + self._retired.state_bytes()
