"""Any join of two live tables: as-of on other columns than the clock, or of tables whose rows change.

Both sides are indexed by key and as-of value. A changed right row can only concern the left rows between
it and its next neighbour, so those alone are matched again. A natural join is the case where every
as-of value is the same.
"""

import numpy as np

from replay.engine.batch import Batch
from replay.engine.change import Change, Kind, RowsById
from replay.engine.deadlines import Deadlines
from replay.engine.groups import GroupFinder
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, grown, positions
from replay.engine.keys import KeyReader
from replay.engine.node import Node, Tick
from replay.engine.operators.join_spec import JoinSpec
from replay.engine.operators.lookup_join import duplicate_key_error
from replay.engine.sorted_index import HIGHEST, SortedIndex
from replay.times.ticks import nanos_per_tick


class _Side:
    """One table's rows. Those with no as-of value are under code 0, which the other side never looks up."""

    def __init__(self, node: Node, columns: list[str], keys: KeyReader, spec: JoinSpec, *, on_left: bool) -> None:
        self.rows = RowsById({name: node.schema[name] for name in columns})
        self.index = SortedIndex()
        self.codes, self.values = NO_POSITIONS, NO_INTS
        self._keys, self._as_of, self._on_left = keys, spec.match, on_left
        self._tie_sign = -1 if node.order.ids_descend and not on_left else 1

    def apply(self, change: Change | None) -> tuple[Array, Array, Array]:
        """The slots put, and the code and value of every row that came or went."""
        if change is None:
            return NO_POSITIONS, NO_POSITIONS, NO_INTS
        ids, codes, values = change.ids, change.rows.codes(self._keys), np.zeros(change.rows.length, np.int64)
        if self._as_of is not None:
            values, has_value = self._as_of.values(change.rows, on_left=self._on_left)
            codes = codes * has_value
        self.index.reserve(self._keys.space.size)
        old = self.rows.find(np.concatenate([change.removed, ids]))
        touched = np.concatenate([self.codes[old], codes]), np.concatenate([self.values[old], values])
        self._unindex(old)
        self.rows.discard(change.removed)
        slots = self.rows.put(ids, change.rows)
        self.codes, self.values = (grown(each, self.rows.slots.capacity) for each in (self.codes, self.values))
        self.codes[slots], self.values[slots] = codes, values
        indexed = codes > 0
        self.index.insert(codes[indexed], values[indexed], self._tie_sign * ids[indexed], slots[indexed])
        return slots, *touched

    def drop(self, slots: Array) -> None:
        self._unindex(slots)
        self.rows.slots.release(slots)

    def _unindex(self, slots: Array) -> None:
        slots = slots[self.codes[slots] > 0]
        self.index.remove(self.codes[slots], self.values[slots], self._tie_sign * self.rows.slots.ids[slots])

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self.index.state_bytes() + self.codes.nbytes + self.values.nbytes


class IndexedJoin(Node):
    path = "general: indexes both tables, and revises the rows that a change concerns"

    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        self.schema |= spec.added
        self._spec, as_of = spec, spec.match
        self._forward, self._strict = (as_of.forward, as_of.strict) if as_of else (False, False)
        needed = [*spec.joins.values(), *right.hidden, *([] if as_of else spec.right_key_names)]
        self._left = _Side(left, list(left.schema), spec.left_keys, spec, on_left=True)
        self._right = _Side(right, needed, spec.right_keys, spec, on_left=False)
        self._matched = NO_POSITIONS
        self._left_is_final = self._right_is_new = np.zeros(1, np.bool_)
        self._finder = GroupFinder()
        self._by_deadline, self._by_time = Deadlines(), Deadlines()
        settles = as_of is not None and left.kind is not Kind.CHANGES and right.follows_clock(as_of.right)
        self.kind, self.is_punctual = Kind.SETTLES if settles else Kind.CHANGES, False
        self.runs_every_cycle = settles
        self.clocks = left.clocks & {left.time_column or ""} if settles else frozenset()

    def step(self, tick: Tick) -> Change | None:
        left, right = self._left, self._right
        left_change, right_change = (source.change for source in self.inputs)
        put, _, _ = left.apply(left_change)
        new_right, codes, values = right.apply(right_change)
        for side in (left, right):
            side.index.reserve(self._spec.left_keys.space.size)
        self._matched = grown(self._matched, left.rows.slots.capacity)
        self._left_is_final = grown(self._left_is_final, left.rows.slots.capacity)
        self._right_is_new = grown(self._right_is_new, right.rows.slots.capacity)
        if left_change is not None:
            self._left_is_final[put] = left_change.final
        if self._spec.match is None:
            self._require_unique(new_right)

        self._matched[put] = -1  # differs from any match, so these rows are passed on
        settled_through = self._settled_through(tick)
        concerned = [put, self._concerned(codes, values)]
        if self.kind is Kind.SETTLES:
            due = self._by_deadline.pop_through(settled_through)
            concerned.append(left.rows.slots.in_use() if tick.is_last else left.rows.find(due))
        slots, _, _ = self._finder.ends(np.concatenate(concerned), left.rows.slots.capacity)
        matched, deadlines = self._look_up(slots)
        final = np.full(len(slots), self.kind is Kind.SETTLES)
        final &= tick.is_last | (self._left_is_final[slots] & (deadlines <= settled_through))
        self._right_is_new[new_right] = True
        changed = final | (matched != self._matched[slots]) | self._right_is_new[matched]
        self._right_is_new[new_right] = False

        slots, matched, deadlines, final = (slots[changed], matched[changed], deadlines[changed], final[changed])
        self._matched[slots] = matched
        joined = right.rows.store.take(matched, self._spec.joins.values(), or_null=True)
        rows = left.rows.store.take(slots).beside({new: joined.column(old) for new, old in self._spec.joins.items()})
        ids = left.rows.slots.ids[slots]
        if self.kind is Kind.SETTLES:
            self._wait(rows, ids, deadlines, ~final)
            left.drop(slots[final])
            self._by_time.earliest(left.rows.slots.find)  # lets go of those that are final
        removed = NO_INTS if left_change is None else left_change.removed
        return Change(rows, ids, final, removed) if len(ids) or len(removed) else None

    def _settled_through(self, tick: Tick) -> int:
        """The as-of value up to which the right table is complete, if it follows the clock."""
        if self.kind is Kind.CHANGES or self._spec.match is None:
            return 0
        return self.parents[1].frontier(tick) // self._spec.match.nanos_per_value

    def _concerned(self, codes: Array, values: Array) -> Array:
        _, neighbours = self._right.index.nearest(codes, values, forward=not self._forward, strict=True)
        lows, highs = (neighbours, values) if self._forward else (values, neighbours)
        return self._left.index.between(codes, lows, highs)

    def _look_up(self, slots: Array) -> tuple[Array, Array]:
        """Each left row's right slot, and the value that the right table must reach for that to be final."""
        codes, values, as_of = self._left.codes[slots], self._left.values[slots], self._spec.match
        matched, found = self._right.index.nearest(codes, values, forward=self._forward, strict=self._strict)
        if as_of is None:
            return matched, values
        if self.parents[1].order.keys:
            self._break_ties(matched, codes, found)
        matched[as_of.is_too_far(values, found)] = 0
        if self.kind is Kind.CHANGES:
            return matched, values
        deadlines = np.minimum(as_of.last_match_of(values), found if self._forward else HIGHEST)
        return matched, np.where(codes > 0, deadlines, -HIGHEST)

    def _break_ties(self, matched: Array, codes: Array, found: Array) -> None:
        """The index orders equal values by id, which is not the order of a sorted table."""
        right, rows = self._right, positions(matched > 0)
        tied = right.index.between(codes[rows], found[rows], found[rows])
        ranks = right.rows.store.take(tied, self.parents[1].hidden)
        tied = tied[self.parents[1].order.arrange(ranks, right.rows.slots.ids[tied])]
        runs, _ = right.index.nearest(right.codes[tied], right.values[tied], forward=self._forward, strict=False)
        runs, first, last = self._finder.ends(runs, right.rows.slots.capacity)
        by_run = np.argsort(runs)
        matched[rows] = tied[first if self._forward else last][by_run[runs[by_run].searchsorted(matched[rows])]]

    def _wait(self, rows: Batch, ids: Array, deadlines: Array, is_open: Array) -> None:
        has_deadline = is_open & (deadlines < HIGHEST)
        self._by_deadline.add(deadlines[has_deadline], ids[has_deadline])
        for name in self.clocks:
            self._by_time.add(rows.times(name)[is_open] * nanos_per_tick(self.schema[name]), ids[is_open])

    def _require_unique(self, slots: Array) -> None:
        repeated = slots[self._right.index.sizes(self._right.codes[slots]) > 1]
        if len(repeated):
            raise duplicate_key_error(self._right.rows.store.take(repeated[:1]), self._spec.right_key_names)

    def frontier(self, tick: Tick) -> int:
        oldest, frontier = self._by_time.earliest(self._left.rows.slots.find), super().frontier(tick)
        return frontier if oldest is None else min(frontier, oldest - 1)
