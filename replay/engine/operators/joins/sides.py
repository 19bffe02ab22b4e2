"""The rows that a general join holds of either table, and how a left row finds its match among the right ones."""

from collections.abc import Iterable

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    ALL_VALID,
    INTS,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    first_positions,
    grown,
    has_zero,
    kernel,
    positions,
    writes,
)
from replay.engine.node import Node
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.lookup_join import duplicate_key_error
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.state.by_id import RowsById
from replay.engine.state.groups import GroupFinder
from replay.engine.state.sorted_index import SortedIndex


@kernel((POSITIONS, POSITIONS, POSITIONS, INTS, writes(np.int32), writes(np.int64)))
def _note(slots: Array, rows: Array, codes: Array, values: Array, code_of: Array, value_of: Array) -> None:
    for position in range(len(slots)):
        slot, row = np.uint32(slots[position]), np.uint32(rows[position])
        code_of[slot], value_of[slot] = codes[row], values[row]


class Side:
    """One table's rows. Those with no as-of value have code 0, which no key has, and are in no index."""

    def __init__(self, node: Node, columns: Iterable[str], spec: JoinSpec, *, on_left: bool, can_find: bool) -> None:
        self.appends = node.kind is Kind.APPENDS
        self.rows = RowsById({name: node.schema[name] for name in columns}, can_find=can_find)
        self.codes, self.values = NO_POSITIONS, NO_INTS
        """By slot."""
        self._keys, self._as_of, self._on_left = spec.left_keys if on_left else spec.right_keys, spec.match, on_left
        self._ids_descend = node.order.ids_descend and not on_left
        self._zeros = NO_INTS

    def read(self, rows: Batch) -> tuple[Array, Array, Array]:
        """Each row's code and as-of value, and the validity of those values."""
        codes = rows.codes(self._keys)
        if self._as_of is None:
            self._zeros = grown(self._zeros, rows.length)
            return codes, self._zeros[: rows.length], ALL_VALID
        values, valid = self._as_of.values_and_validity(rows, on_left=self._on_left)
        return codes * valid if len(valid) else codes, values, valid

    def outdated_by(self, change: Change) -> Array:
        """The slots of the rows that a change removes or replaces."""
        return NO_POSITIONS if self.appends else self.rows.find(np.concatenate([change.removed, change.ids]))

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self.codes.nbytes + self.values.nbytes

    def _note(self, slots: Array, rows: Array, codes: Array, values: Array) -> None:
        """Keep the codes and values of some rows, which have been given these slots."""
        if (capacity := self.rows.slots.capacity) > len(self.codes):
            self.codes, self.values = grown(self.codes, capacity), grown(self.values, capacity)
        _note(slots, rows, codes, values, self.codes, self.values)

    def _entries(self, codes: Array, values: Array, ids: Array, slots: Array) -> tuple[Array, ...]:
        """What an index takes for these rows: their codes, values, ties and slots."""
        entries = codes, values, -ids if self._ids_descend else ids, slots
        return tuple(each[codes > 0] for each in entries) if has_zero(codes) else entries

    def _held_entries(self, slots: Array) -> tuple[Array, ...]:
        return self._entries(take(self.codes, slots), take(self.values, slots), take(self.rows.slots.ids, slots), slots)


class RightRows(Side):
    def __init__(self, node: Node, spec: JoinSpec) -> None:
        columns = [*spec.joins.values(), *node.hidden, *([] if spec.match else spec.right_key_names)]
        super().__init__(node, columns, spec, on_left=False, can_find=node.kind is not Kind.APPENDS)
        self._node, self._key_names = node, spec.right_key_names
        self._forward, self._strict = (spec.match.forward, spec.match.strict) if spec.match else (False, False)
        self._index, self._finder = SortedIndex(), GroupFinder()
        self._slot_of_key = NO_POSITIONS
        """Serves a natural join in place of the index."""

    def reserve(self, keys: int) -> None:
        if self._as_of is None:
            self._slot_of_key = grown(self._slot_of_key, keys)
        else:
            self._index.reserve(keys)

    def add(self, change: Change, codes: Array, values: Array) -> None:
        ids, rows = change.ids, first_positions(len(codes))
        slots = self.rows.put(ids, change.rows, rows)
        if not self.appends or self._node.order.keys:  # otherwise no row is ever looked for by its slot
            self._note(slots, rows, codes, values)
        if self._as_of is not None:
            self._index.insert(*self._entries(codes, values, ids, slots))
            return
        before = take(self._slot_of_key, codes)
        self._slot_of_key[codes] = slots
        if len(repeated := slots[(before > 0) | (take(self._slot_of_key, codes) != slots)]):
            raise duplicate_key_error(self.rows.store.take(repeated[:1]), self._key_names)

    def drop(self, slots: Array) -> None:
        if not len(slots):
            return
        if self._as_of is None:
            self._slot_of_key[self.codes[slots]] = 0
        else:
            self._index.remove(*self._held_entries(slots)[:-1])
        self.rows.slots.release(slots)

    def drop_before(self, limit: int, last_kept_from: int) -> None:
        """Drop the rows that `SortedIndex.remove_before` does, and those with no value."""
        self.reserve(self._keys.space.size)
        self._index.remove_before(limit, last_kept_from)
        self.rows.slots.keep_only(self._index.members(first_positions(self._keys.space.size)))

    def keys_in_use(self) -> Array:
        if self._as_of is None:
            return positions(self._slot_of_key)
        self.reserve(size := self._keys.space.size)
        return positions(self._index.sizes(first_positions(size)))

    def match(self, codes: Array, values: Array) -> tuple[Array, Array]:
        """The slot that each left row matches, or 0; and the nearest value, even if that is too far."""
        if self._as_of is None:
            return take(self._slot_of_key, codes), values
        matched, found = self._index.nearest(codes, values, forward=self._forward, strict=self._strict)
        if self._node.order.keys:
            self._break_ties(matched, codes, found)
        if self._as_of.tolerance is not None:
            matched[self._as_of.is_too_far(values, found)] = 0
        return matched, found

    def neighbours(self, codes: Array, values: Array) -> Array:
        """For right rows with these values: the far end of the range of left values that can match each."""
        if self._as_of is None:
            return values
        return self._index.nearest(codes, values, forward=not self._forward, strict=True)[1]

    def state_bytes(self) -> int:
        return super().state_bytes() + self._index.state_bytes() + self._slot_of_key.nbytes

    def _break_ties(self, matched: Array, codes: Array, found: Array) -> None:
        """The index orders equal values by id, which is not the order of a sorted table."""
        rows = positions(matched > 0)
        tied = self._index.between(codes[rows], found[rows], found[rows])
        ranks = self.rows.store.take(tied, self._node.hidden)
        tied = tied[self._node.order.arrange(ranks, self.rows.slots.ids[tied])]
        runs, _ = self._index.nearest(self.codes[tied], self.values[tied], forward=self._forward, strict=False)
        runs, first, last = self._finder.ends(runs, self.rows.slots.capacity)
        by_run = np.argsort(runs)
        matched[rows] = tied[first if self._forward else last][by_run[runs[by_run].searchsorted(matched[rows])]]
