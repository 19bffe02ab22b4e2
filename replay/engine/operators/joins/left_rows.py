"""The left rows that a general join may yet revise, and how it finds those that a cycle concerns."""

import numpy as np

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
    first_positions,
    grown,
    is_valid,
    kernel,
    writes,
)
from replay.engine.node import Node
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.reach import Zones
from replay.engine.operators.joins.sides import RightRows, Side
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.sorted_index import SortedIndex
from replay.times.ticks import nanos_per_tick

_INDEXED_FROM_ROWS = 8192
"""Scanning fewer rows in each cycle costs less than keeping them in indexes."""
_UNMATCHED = -1
"""Differs from every match, so that a new row is passed on."""
_HELD = (writes(np.int32), writes(np.int64), writes(np.bool_))
"""By slot: the match, its deadline, and whether the left table has made the row final."""


@kernel((*_HELD, POSITIONS, POSITIONS, POSITIONS, INTS, MASK))
def _note_matches(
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
        match_of[slot], is_final[slot] = matched[row] if len(matched) else _UNMATCHED, is_valid(final, row)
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


class _Indexes:
    def __init__(self) -> None:
        self.by_value, self.by_deadline, self.by_time = SortedIndex(), Deadlines(), Deadlines()

    def state_bytes(self) -> int:
        return self.by_value.state_bytes() + self.by_deadline.state_bytes() + self.by_time.state_bytes()


class LeftRows(Side):
    """Deadlines are as-of values, and None for them means that no match is ever final."""

    def __init__(self, node: Node, spec: JoinSpec, right: RightRows, clocks: frozenset[str], *, for_ever: bool) -> None:
        """`for_ever` if no row is ever dropped, so that slots count up."""
        super().__init__(node, node.schema, spec, on_left=True, can_find=not for_ever)
        self._zones = Zones() if for_ever else None
        self._right, self._forward = right, spec.match is not None and spec.match.forward
        self._clock = min(clocks, default=None)
        self._clock_ns = 1 if self._clock is None else nanos_per_tick(node.schema[self._clock])
        self._matched, self._due, self.is_final = NO_POSITIONS, NO_INTS, ALL_VALID
        self._lowest, self._is_outdated = NO_INTS, ALL_VALID
        self._indexes: _Indexes | None = None
        self._finder = GroupFinder()

    def add(
        self,
        change: Change,
        rows: Array,
        codes: Array,
        values: Array,
        matched: Array = NO_POSITIONS,
        deadlines: Array | None = None,
    ) -> Array:
        """Hold some rows of a change, and return their slots. The other arrays are for all its rows.

        Rows that are given no match must be revised in the same cycle.
        """
        if not len(rows):
            return NO_POSITIONS
        slots = self.rows.put(change.ids_at(rows), change.rows, rows)
        self._note(slots, rows, codes, values)
        if (capacity := len(self.codes)) > len(self._due):
            self._matched, self._due, self.is_final = (
                grown(each, capacity) for each in (self._matched, self._due, self.is_final)
            )
        final, deadlines = ALL_VALID if self.appends else change.final, NO_INTS if deadlines is None else deadlines
        _note_matches(self._matched, self._due, self.is_final, slots, rows, matched, deadlines, final)
        if self._indexes is not None:
            self._index(self._indexes, slots)
        if self._zones is not None:
            self._zones.add(slots.item(0), codes, values)
        return slots

    def drop(self, slots: Array) -> None:
        if len(slots):
            if self._indexes is not None:
                self._indexes.by_value.remove(*self._held_entries(slots)[:-1])
            self.rows.slots.release(slots)

    def to_match_again(self, codes: Array, values: Array, lowest: int, settled: int) -> Array:
        """Distinct slots, among them all that are due and all that changed right rows with these values concern.

        No left value below `lowest` is concerned.
        """
        held, size = len(self.rows), self._keys.space.size
        if 2 * held < _INDEXED_FROM_ROWS:
            self._indexes = None
        if not held or not (len(codes) or settled > LOWEST):
            return NO_POSITIONS
        due = NO_INTS if self._indexes is None else self._indexes.by_deadline.pop_through(settled)
        if self._zones is not None:
            held += 1 - (self._zones.first_reaching(lowest) or held + 1)
        if held <= len(codes) or settled == HIGHEST:
            return self._last_slots(held)
        if held <= _INDEXED_FROM_ROWS:
            slots, self._lowest = self._last_slots(held), grown(self._lowest, size, HIGHEST)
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
        if self._indexes is not None and len(deadlines):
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
        indexed = sum(each.state_bytes() for each in (self._indexes, self._zones) if each is not None)
        return super().state_bytes() + indexed + sum(each.nbytes for each in arrays)

    def _last_slots(self, count: int) -> Array:
        return (
            self.rows.slots.in_use() if self._zones is None else first_positions(count) + (len(self.rows) + 1 - count)
        )

    def _index(self, indexes: _Indexes, slots: Array) -> None:
        indexes.by_value.reserve(self._keys.space.size)
        indexes.by_value.insert(*self._held_entries(slots))
        self._await(indexes, slots)
        if self._clock is not None:
            times = self.rows.store.take(slots, [self._clock]).times(self._clock)
            indexes.by_time.add(times * self._clock_ns, self.rows.slots.ids[slots])
            indexes.by_time.earliest(self.rows.slots.find)  # drops the times of rows that have become final

    def _await(self, indexes: _Indexes, slots: Array) -> None:
        if self._as_of is not None and len(slots := slots[self._due[slots] < HIGHEST]):
            indexes.by_deadline.add(self._due[slots], self.rows.slots.ids[slots])
