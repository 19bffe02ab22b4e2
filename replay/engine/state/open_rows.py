"""How a keyed operator deals with rows that may still change.

A final row is folded into its group's state once. An open row is held here instead. Whenever its group is touched,
the operator folds the group's open rows in on trial, reads the results, and takes the rows back out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import polars as pl

from replay.engine.change import Change
from replay.engine.jit import MASK, NO_POSITIONS, POSITIONS, Array, grown, kernel, writes
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import LOWEST
from replay.engine.rows.order import Order
from replay.engine.state.by_id import RowsById
from replay.engine.state.group_state import GroupState
from replay.engine.state.groups import GroupFinder
from replay.engine.state.sorted_index import SortedIndex

_FIRST_KEPT_OPEN = 2
_ID, _TIME = range(2)
_JOINING, _LEAVING, _LEFT_GROUP = range(3)


@kernel((POSITIONS, POSITIONS, MASK, writes(np.int32), writes(np.bool_), writes(np.bool_), writes(np.int32, 2)))
def _move(
    slots: Array, groups: Array, final: Array, group_of: Array, is_final: Array, is_held: Array, moves: Array
) -> tuple[int, int]:
    """List the rows that join a group and those that leave one, and return how many there are of each."""
    joined = left = 0
    for row, slot in enumerate(slots):
        if not is_held[slot] or group_of[slot] != groups[row]:
            moves[_JOINING, joined] = moves[_LEAVING, left] = slot
            moves[_LEFT_GROUP, left] = group_of[slot]
            joined, left, is_held[slot] = joined + 1, left + is_held[slot], True
        group_of[slot], is_final[slot] = groups[row], final[row]
    return joined, left


class OpenRows:
    """Held rows, by id and by group. A row is named by its slot in `rows`."""

    def __init__(self, schema: Mapping[str, pl.DataType], order: Order, states: Sequence[GroupState]) -> None:
        """`states` are those that the operator folds rows into."""
        self.rows = RowsById(schema)
        self.group_of = np.zeros(0, np.int32)
        self.is_final = np.zeros(0, np.bool_)
        self._is_held = np.zeros(0, np.bool_)
        self._order, self._states = order, states
        self._members, self._finder = SortedIndex(), GroupFinder()
        self._last_put = NO_POSITIONS

    def apply(self, change: Change, rows: Batch, groups: Array, size: int) -> Array:
        """Take in a change whose rows are in `groups`, all below `size`. Returns the groups touched, once each."""
        self._members.reserve(size)
        ids, gone = change.ids, self.rows.find(change.removed) if len(change.removed) else NO_POSITIONS
        slots = self._last_put = self.rows.put(ids, rows)  # before any is dropped, so that no slot is used again yet
        if (capacity := self.rows.slots.capacity) > len(self.group_of):
            self.group_of, self.is_final = grown(self.group_of, capacity), grown(self.is_final, capacity)
            self._is_held = grown(self._is_held, capacity)
        # A row that stays in its group keeps its place among the members.
        moves, touched = np.empty((3, len(slots)), np.int32), groups
        joined, left = _move(slots, groups, change.final, self.group_of, self.is_final, self._is_held, moves)
        if left:
            old_groups, old_ids = moves[_LEFT_GROUP, :left], take(self.rows.slots.ids, moves[_LEAVING, :left])
            self._members.remove(old_groups, old_ids, old_ids)
            touched = np.concatenate([touched, old_groups])
        if len(gone):
            touched = np.concatenate([touched, take(self.group_of, gone)])
            self.drop(gone)
        if joined:
            self._add_to(self._members, moves[_JOINING, :joined])
        return self._finder.ends(touched, size)[0]

    def newly_final(self, touched: Array) -> Array:
        """The rows that the last change made final. The operator folds them in, and then retires them."""
        return self._last_put[self.is_final[self._last_put]]

    def members(self, groups: Array) -> Array:
        """The rows of distinct groups that are not retired; within each group, in the table's order."""
        slots = self._members.members(groups)
        if self._order.is_by_arrival:
            return slots
        return slots[self._order.arrange(self.rows.store.take(slots), self.rows.slots.ids[slots])]

    def groups_in_use(self) -> Array:
        return self.group_of[self.rows.slots.in_use()]

    @contextmanager
    def on_trial(self, groups: Array) -> Iterator[None]:
        """The one batch that the block folds into these distinct groups is taken back at its end."""
        undos = [state.checkpoint(groups) for state in self._states]
        yield
        for undo in undos:
            undo()

    def retire(self, slots: Array) -> None:
        """Take rows that have been folded in out of their groups' members."""
        self.drop(slots)

    def drop(self, slots: Array) -> None:
        if len(slots):
            self._remove_from(self._members, slots)
            self._is_held[slots] = False
            self.rows.slots.release(slots)

    def _remove_from(self, index: SortedIndex, slots: Array) -> None:
        ids = take(self.rows.slots.ids, slots)
        index.remove(take(self.group_of, slots), ids, ids)

    def _add_to(self, index: SortedIndex, slots: Array) -> None:
        ids = take(self.rows.slots.ids, slots)
        index.insert(take(self.group_of, slots), ids, ids, slots)

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self._members.state_bytes() + self.group_of.nbytes


class AgeingRows(OpenRows):
    """For a table whose rows are never final, though in practice only its latest rows change.

    A group's older rows are treated as final, but kept. If one changes after all, the group's state is cleared,
    and from then on twice as many of its rows stay open. So a cycle's work follows how far back changes reach.
    """

    def __init__(
        self,
        schema: Mapping[str, pl.DataType],
        order: Order,
        states: Sequence[GroupState],
        *,
        folds_in_order: bool,
        time: str | None = None,
    ) -> None:
        """`folds_in_order` if the states need rows in the table's order, and in that of `time` too if it is given."""
        super().__init__(schema, order, states)
        self._folds_in_order, self._time = folds_in_order, time
        self._retired = SortedIndex()
        self._kept_open = np.zeros(0, np.int64)
        self._last_aged = np.zeros((0, 2), np.int64)
        """Per group, the id and time of the last row that is treated as final."""

    def apply(self, change: Change, rows: Batch, groups: Array, size: int) -> Array:
        self._retired.reserve(size)
        self._kept_open = grown(self._kept_open, size, _FIRST_KEPT_OPEN)
        old = self.rows.find(np.concatenate([change.removed, change.ids]))
        disturbed = self.group_of[old[self.is_final[old]]]
        if self._folds_in_order:
            self._last_aged = grown(self._last_aged, size, LOWEST)
            is_late = change.ids <= self._last_aged[groups, _ID]
            if self._time is not None:
                is_late |= rows.times(self._time) <= self._last_aged[groups, _TIME]
            disturbed = np.concatenate([disturbed, groups[is_late]])
        if len(disturbed):
            self._reopen(np.unique(disturbed))
        return super().apply(Change(change.rows, change.ids, False, change.removed), rows, groups, size)

    def _reopen(self, groups: Array) -> None:
        slots = self._retired.members(groups)
        self._remove_from(self._retired, slots)
        self._add_to(self._members, slots)
        self.is_final[self._members.members(groups)] = False
        self._kept_open[groups] = np.minimum(2 * self._kept_open[groups], np.iinfo(np.int32).max)
        if self._folds_in_order:
            self._last_aged[groups] = LOWEST
        for state in self._states:
            state.clear(groups)

    def newly_final(self, touched: Array) -> Array:
        """The older rows of the touched groups, which are treated as final from now on."""
        if self._folds_in_order and not self._order.is_by_arrival:
            return NO_POSITIONS
        if not len(groups := touched[self._members.sizes(touched) > 2 * self._kept_open[touched]]):
            return NO_POSITIONS
        slots, sizes = self._members.members(groups), self._members.sizes(groups)
        first_kept = np.repeat(sizes.cumsum() - self._kept_open[groups], sizes)
        is_old = (np.arange(len(slots)) < first_kept) & ~self.is_final[slots]
        if self._time is not None and len(slots):
            # Only groups that are in time order age, and never between two equal times.
            rows, starts = self.rows.store.take(slots, [self._time]), sizes.cumsum() - sizes
            times = rows.times(self._time)
            follows = times >= np.roll(times, 1)
            follows[starts] = True
            is_in_order = np.logical_and.reduceat(follows & rows.column(self._time).mask(), starts)
            is_old &= np.repeat(is_in_order, sizes) & (times < times[first_kept])
        slots = slots[is_old]
        self.is_final[slots] = True
        if self._folds_in_order and len(slots):
            groups, _, last = self._finder.ends(self.group_of[slots], len(self._last_aged))
            self._last_aged[groups, _ID] = self.rows.slots.ids[slots[last]]
            if self._time is not None:
                self._last_aged[groups, _TIME] = self.rows.store.take(slots[last], [self._time]).times(self._time)
        return slots

    def retire(self, slots: Array) -> None:
        if len(slots):
            self._remove_from(self._members, slots)
            self._add_to(self._retired, slots)

    def state_bytes(self) -> int:
        return super().state_bytes() + self._retired.state_bytes()
