"""The left rows that a general join may yet revise, and how it finds those that a cycle concerns."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.engine.change import Change
from replay.engine.jit import (
    ALL_VALID,
    INT,
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    grown,
    is_valid,
    kernel,
    writes,
)
from replay.engine.node import Node
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.sides import RightRows, Side
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.parked import ParkedRows
from replay.engine.state.sorted_index import SortedIndex
from replay.times.ticks import nanos_per_tick

_INDEXED_FROM_ROWS = 8192
"""Scanning fewer rows in each cycle costs less than keeping them in indexes."""
_ROWS_PER_ZONE = 64
_HELD = (writes(np.int32), writes(np.int64), writes(np.bool_))
"""By slot: the match, its deadline, and whether the left table has made the row final."""


@kernel((*_HELD, POSITIONS, POSITIONS, POSITIONS, INTS, MASK))
def _note(
    match_of: Array,
    due: Array,
    is_final: Array,
    slots: Array,
    rows: Array,
    matched: Array,
    deadlines: Array,
    final: Array,
) -> None:
    for position in range(len(slots)):
        slot, row = np.uint32(slots[position]), np.uint32(rows[position])
        match_of[slot], is_final[slot] = matched[row], is_valid(final, row)
        due[slot] = deadlines[row] if len(deadlines) and is_final[slot] else HIGHEST


@kernel((*_HELD, writes(np.int32), writes(np.int32), INTS, POSITIONS, writes(np.bool_), INT, writes(np.bool_)))
def _revise(
    match_of: Array,
    due: Array,
    is_final: Array,
    slots: Array,
    matched: Array,
    deadlines: Array,
    outdated: Array,
    is_outdated: Array,
    settled: int,
    final: Array,
) -> int:
    """Move the rows that have changed to the front of `slots`, `matched` and `final`, and return their number."""
    for slot in outdated:
        is_outdated[slot] = True
    count = 0
    for position in range(len(slots)):
        slot, match, at = np.uint32(slots[position]), matched[position], np.uint64(count)
        due[slot] = deadlines[position] if len(deadlines) and is_final[slot] else HIGHEST
        slots[at], matched[at], final[at] = slot, match, due[slot] <= settled
        count += final[at] | (match != match_of[slot]) | is_outdated[np.uint32(match)]
        match_of[slot] = match
    for slot in outdated:
        is_outdated[slot] = False
    return count


@kernel((POSITIONS, INTS, INTS, writes(np.int32), POSITIONS, INTS, INT, INT, writes(np.int64)))
def _scan(
    code_of: Array,
    value_of: Array,
    due: Array,
    slots: Array,
    codes: Array,
    values: Array,
    flip: int,
    settled: int,
    lowest: Array,
) -> int:
    """Move to the front the slots that are due, or not below every changed value of their key. Returns their number.

    A `flip` of -1 reverses the order of values. `lowest` is scratch space by key, and is left all `HIGHEST`.
    """
    for row in range(len(codes)):
        lowest[np.uint32(codes[row])] = min(lowest[np.uint32(codes[row])], values[row] ^ flip)
    count = 0
    for position in range(len(slots)):
        slot = slots[np.uint64(count)] = np.uint32(slots[position])
        count += (due[slot] <= settled) | (value_of[slot] ^ flip >= lowest[np.uint32(code_of[slot])])
    for code in codes:
        lowest[np.uint32(code)] = HIGHEST
    return count


@kernel((POSITIONS, INTS, INT, INT, writes(np.int64)))
def _running_highs(codes: Array, values: Array, rows_per_zone: int, highest: int, highs: Array) -> None:
    for zone in range(len(highs)):
        for row in range(zone * rows_per_zone, min((zone + 1) * rows_per_zone, len(codes))):
            highest = max(highest, values[np.uint64(row)] if codes[np.uint64(row)] else LOWEST)
        highs[zone] = highest


class _Indexes:
    def __init__(self) -> None:
        self.by_value, self.by_deadline, self.by_time = SortedIndex(), Deadlines(), Deadlines()

    def state_bytes(self) -> int:
        return self.by_value.state_bytes() + self.by_deadline.state_bytes() + self.by_time.state_bytes()


class LeftRows(Side):
    """Deadlines are as-of values, and None for them means that no match is ever final."""

    def __init__(self, node: Node, spec: JoinSpec, right: RightRows, clocks: frozenset[str]) -> None:
        super().__init__(node, node.schema, spec, on_left=True)
        self._right, self._forward = right, spec.match is not None and spec.match.forward
        self._clock = min(clocks, default=None)
        self._clock_ns = 1 if self._clock is None else nanos_per_tick(node.schema[self._clock])
        self._matched, self._due, self.is_final = NO_POSITIONS, NO_INTS, ALL_VALID
        self._lowest, self._is_outdated = NO_INTS, ALL_VALID
        self._indexes: _Indexes | None = None
        self._finder = GroupFinder()

    def add(
        self, change: Change, rows: Array, codes: Array, values: Array, matched: Array, deadlines: Array | None
    ) -> None:
        """Hold some rows of a change. The other arrays are for all its rows."""
        if not len(rows):
            return
        slots = self._hold(change.ids_at(rows), change.rows, rows, codes, values)
        if (capacity := len(self.codes)) > len(self._due):
            self._matched, self._due, self.is_final = (
                grown(each, capacity) for each in (self._matched, self._due, self.is_final)
            )
        final, deadlines = ALL_VALID if self.appends else change.final, NO_INTS if deadlines is None else deadlines
        _note(self._matched, self._due, self.is_final, slots, rows, matched, deadlines, final)
        if self._indexes is not None:
            self._index(self._indexes, slots)

    def drop(self, slots: Array) -> None:
        if len(slots):
            if self._indexes is not None:
                self._indexes.by_value.remove(*self._held_entries(slots)[:-1])
            self.rows.slots.release(slots)

    def to_match_again(self, codes: Array, values: Array, settled: int) -> Array:
        """Distinct slots, among them all that are due and all that changed right rows with these values concern."""
        held, size = len(self.rows), self._keys.space.size
        if 2 * held < _INDEXED_FROM_ROWS:
            self._indexes = None
        if not held or not (len(codes) or settled > LOWEST):
            return NO_POSITIONS
        due = NO_INTS if self._indexes is None else self._indexes.by_deadline.pop_through(settled)
        if held <= len(codes) or settled == HIGHEST:
            return self.rows.slots.in_use()
        if self._indexes is None and held <= _INDEXED_FROM_ROWS:
            slots, self._lowest = self.rows.slots.in_use(), grown(self._lowest, size, HIGHEST)
            flip = -1 if self._forward else 0
            return slots[: _scan(self.codes, self.values, self._due, slots, codes, values, flip, settled, self._lowest)]
        if (indexes := self._indexes) is None:
            indexes = self._indexes = _Indexes()
            self._index(indexes, self.rows.slots.in_use())
            due = indexes.by_deadline.pop_through(settled)
        indexes.by_value.reserve(size)
        neighbours = self._right.neighbours(codes, values)
        slots = indexes.by_value.between(codes, *((neighbours, values) if self._forward else (values, neighbours)))
        if len(due):
            slots, _, _ = self._finder.ends(np.concatenate([slots, self.rows.find(due)]), len(self.codes))
        return slots

    def revise(
        self, slots: Array, matched: Array, deadlines: Array | None, outdated: Array, settled: int
    ) -> tuple[Array, Array, Array]:
        """Note new matches, and return the slots, matches and finality of the rows that have changed.

        It writes over `slots` and `matched`. `outdated` are right slots whose rows have left or been replaced.
        """
        final, deadlines = np.empty(len(slots), np.bool_), NO_INTS if deadlines is None else deadlines
        is_outdated = self._is_outdated = grown(self._is_outdated, self._right.rows.slots.capacity)
        held = self._matched, self._due, self.is_final
        count = _revise(*held, slots, matched, deadlines, outdated, is_outdated, settled, final)
        slots, matched, final = slots[:count], matched[:count], final[:count]
        if self._indexes is not None and self._forward:  # only there does a deadline follow the match
            self._await(self._indexes, slots[~final])
        return slots, matched, final

    def oldest_time(self) -> int | None:
        """The earliest clock time of the rows, in nanoseconds."""
        if self._indexes is not None:
            return self._indexes.by_time.earliest(self.rows.slots.find)
        if self._clock is None or not len(slots := self.rows.slots.in_use()):
            return None
        return int(self.rows.store.take(slots, [self._clock]).times(self._clock).min()) * self._clock_ns

    def state_bytes(self) -> int:
        arrays = self._matched, self._due, self.is_final, self._lowest, self._is_outdated
        indexed = 0 if self._indexes is None else self._indexes.state_bytes()
        return super().state_bytes() + indexed + sum(each.nbytes for each in arrays)

    def _index(self, indexes: _Indexes, slots: Array) -> None:
        indexes.by_value.reserve(self._keys.space.size)
        indexes.by_value.insert(*self._held_entries(slots))
        self._await(indexes, slots)
        if self._clock is not None:
            times = self.rows.store.take(slots, [self._clock]).times(self._clock)
            indexes.by_time.add(times * self._clock_ns, self.rows.slots.ids[slots])
            indexes.by_time.earliest(self.rows.slots.find)  # drops the times of rows that have become final

    def _await(self, indexes: _Indexes, slots: Array) -> None:
        if len(slots := slots[self._due[slots] < HIGHEST]):
            indexes.by_deadline.add(self._due[slots], self.rows.slots.ids[slots])


class ParkedLeftRows:
    """Left rows that are never final. They are left in their batches until a right row reaches back to their values."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self._parked = ParkedRows(schema)
        self._first_ids, self._highs, self._zones = NO_INTS, NO_INTS, 0
        """For each zone of neighbouring rows: its first id, and the highest value in it or before it."""

    @property
    def rows(self) -> int:
        return self._parked.rows

    def try_push(self, change: Change, codes: Array, values: Array) -> bool:
        if (first_id := change.first_id) is None or not self._parked.try_push(change):
            return False
        first_ids, start = np.arange(first_id, first_id + len(codes), _ROWS_PER_ZONE), self._zones
        stop = self._zones = start + len(first_ids)
        self._first_ids, self._highs = grown(self._first_ids, stop), grown(self._highs, stop)
        self._first_ids[start:stop], highest = first_ids, self._highs[start - 1] if start else LOWEST
        _running_highs(codes, values, _ROWS_PER_ZONE, highest, self._highs[start:stop])
        return True

    def pop_reaching(self, value: int) -> list[Change]:
        """Take off at least the rows whose values are no lower than this one."""
        zone = self._highs[: self._zones].searchsorted(value)
        if zone == self._zones:
            return []
        popped = self._parked.pop_from(self._first_ids.item(zone))
        self._zones = int(self._first_ids[: self._zones].searchsorted(popped[0].ids[0]))
        return popped

    def state_bytes(self) -> int:
        return self._parked.state_bytes() + self._first_ids.nbytes + self._highs.nbytes
