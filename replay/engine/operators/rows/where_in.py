"""Keeps the rows whose key is, or is not, in another table now."""

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter, concat_changes
from replay.engine.jit import (
    FLAG,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    grown,
    kernel,
    positions,
    writes,
)
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.state.by_id import RowsById
from replay.engine.state.slots import Slots

_CODE, _PREVIOUS, _NEXT = range(3)
"""A waiting row's links in the list of its key. Slot 0 ends a list."""
_LISTS = (writes(np.int32, 2), writes(np.int32))


@kernel((POSITIONS, MASK, FLAG, writes(np.int32)))
def _select(codes: Array, flags: Array, wanted: bool, rows: Array) -> int:
    count = 0
    for row, code in enumerate(codes):
        rows[np.uint64(count)] = row
        count += flags[np.uint32(code)] == wanted
    return count


def _rows_where(flags: Array, codes: Array, *, are: bool) -> Array:
    rows = allocate(len(codes), np.int32)
    return rows[: _select(codes, flags, are, rows)]


@kernel((*_LISTS, POSITIONS, POSITIONS))
def _link(links: Array, firsts: Array, slots: Array, codes: Array) -> None:
    for row, slot in enumerate(slots):
        code = codes[row]
        links[slot, _CODE], links[slot, _PREVIOUS], links[slot, _NEXT] = code, 0, firsts[code]
        links[firsts[code], _PREVIOUS] = slot
        firsts[code] = slot


@kernel((*_LISTS, POSITIONS))
def _unlink(links: Array, firsts: Array, slots: Array) -> None:
    for slot in slots:
        previous, following = links[slot, _PREVIOUS], links[slot, _NEXT]
        links[following, _PREVIOUS] = previous
        if previous:
            links[previous, _NEXT] = following
        else:
            firsts[links[slot, _CODE]] = following


@kernel((*_LISTS, POSITIONS, writes(np.int32), writes(np.int32)))
def _walk(links: Array, firsts: Array, keys: Array, slots: Array, codes: Array) -> int:
    """It takes a step along each list in turn, so that their cache misses overlap."""
    count = done = 0
    for code in keys:
        slots[count] = firsts[code]
        count += slots[count] != 0
    while done < count:
        codes[done], slots[count] = links[slots[done], _CODE], links[slots[done], _NEXT]
        count, done = count + (slots[count] != 0), done + 1
    return count


class _Waiting:
    """The rows whose key may yet come or go."""

    def __init__(self, parent: Node) -> None:
        self._rows = RowsById(parent.schema, can_find=parent.kind is not Kind.APPENDS)
        self._links, self._firsts = np.zeros((0, 3), np.int32), np.zeros(0, np.int32)
        self._is_final = np.zeros(0, np.bool_)

    def add(self, change: Change, rows: Array, codes: Array, keys: int) -> None:
        """Hold some of a change's rows, none of which is held yet. `codes` are those of all its rows."""
        slots = self._rows.put(change.ids_at(rows), change.rows, rows)
        capacity = self._rows.slots.capacity
        self._links, self._is_final = grown(self._links, capacity), grown(self._is_final, capacity)
        self._firsts, self._is_final[slots] = grown(self._firsts, keys), take(change.final, rows)
        _link(self._links, self._firsts, slots, take(codes, rows))

    def discard(self, ids: Array) -> None:
        self._drop(np.unique(self._rows.find(ids)))

    def look_again(self, keys: Array, is_decided: Array) -> tuple[Change, Array]:
        """The rows of these distinct keys, and their codes. Those of a key that is decided are let go."""
        slots, codes = allocate(2 * len(self._rows) + 2, np.int32).reshape(2, -1)
        count = _walk(self._links, self._firsts, keys[keys < len(self._firsts)], slots, codes)
        slots, codes = slots[:count], codes[:count]
        rows = Change(self._rows.store.take(slots), take(self._rows.slots.ids, slots), take(self._is_final, slots))
        self._drop(take(slots, _rows_where(is_decided, codes, are=True)))
        return rows, codes

    def _drop(self, slots: Array) -> None:
        _unlink(self._links, self._firsts, slots)
        self._rows.slots.release(slots)

    def keys(self) -> Array:
        return positions(self._firsts > 0)

    def state_bytes(self) -> int:
        return self._rows.state_bytes() + self._links.nbytes + self._firsts.nbytes + self._is_final.nbytes


class _Members:
    """The keys of the other table. One that a final row has is there for good."""

    def __init__(self) -> None:
        self.is_in, self.is_in_for_good = np.zeros((2, 0), np.bool_)
        self._open, self._code_of, self._open_rows = Slots(), NO_POSITIONS, NO_INTS

    def reserve(self, keys: int) -> None:
        if keys > len(self.is_in):
            self.is_in, self.is_in_for_good, self._open_rows = (
                grown(each, keys) for each in (self.is_in, self.is_in_for_good, self._open_rows)
            )

    def apply(self, change: Change, codes: Array) -> Array:
        """Returns, once each, the keys that have come, have gone, or are now there for good."""
        touched, final = codes[~take(self.is_in_for_good, codes)], change.final
        if len(self._open):
            old = self._open.find(np.concatenate([change.removed, change.ids]))
            old = np.unique(old[old > 0])
            np.subtract.at(self._open_rows, self._code_of[old], 1)
            touched = np.concatenate([touched, self._code_of[old]])
            self._open.release(old)
        if not change.is_all_final:
            slots = self._open.assign(change.ids[~final])
            self._code_of = grown(self._code_of, self._open.capacity)
            self._code_of[slots] = codes[~final]
            np.add.at(self._open_rows, codes[~final], 1)
        if not len(touched):
            return touched
        touched = np.unique(touched)
        was_in, was_for_good = self.is_in[touched], self.is_in_for_good[touched]
        self.is_in_for_good[codes[final]] = True
        is_in = self.is_in[touched] = self.is_in_for_good[touched] | (self._open_rows[touched] > 0)
        return touched[(is_in != was_in) | (self.is_in_for_good[touched] != was_for_good)]  # type: ignore[no-any-return]

    def state_bytes(self) -> int:
        return self._open.state_bytes() + self._code_of.nbytes + self._open_rows.nbytes + 2 * self.is_in.nbytes


class WhereIn(Node):
    """It holds each row whose key may yet come or go."""

    def __init__(self, label: str, parent: Node, other: Node | pl.DataFrame, spec: JoinSpec, *, wanted: bool) -> None:
        """`wanted` is whether to keep the rows whose key is in `other`."""
        live = [other] if isinstance(other, Node) else []
        super().__init__(label, parent, *live)
        self._spec, self._wanted, self._members, self._counter = spec, wanted, _Members(), RowCounter()
        self._held = _Waiting(parent) if live else None
        only_gains = wanted and all(each.kind is Kind.APPENDS for each in live)
        kind = max(parent.kind, Kind.SETTLES if only_gains else Kind.CHANGES) if live else parent.kind
        self.declare(
            schema=parent.schema,
            kind=kind,
            order=parent.order,
            time_column=parent.time_column,
            clocks=frozenset() if live else parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=self._counter.is_history if kind is Kind.APPENDS else parent.is_history,
            lineage=spec.lineage
            if live
            else Lineage(unchanged(parent.schema), None, Ids.RENUMBERED if kind is Kind.APPENDS else Ids.KEPT),
            runs_every_cycle=False,
            can_retry=not live,
            cost_follows_batch=not live,
            path="holds the rows whose key may yet come or go" if live else "a lookup by key",
        )
        if isinstance(other, pl.DataFrame):
            self._take_in_other(Change(Batch.of_frame(other), 0))
        spec.left_keys.space.users.append(self)

    def _take_in_other(self, change: Change) -> Array:
        codes = change.rows.codes(self._spec.right_keys)
        self._members.reserve(self._spec.right_keys.space.size)
        return self._members.apply(change, codes)

    def compute(self, tick: Tick) -> Change | None:
        held, members, space, changes = self._held, self._members, self._spec.left_keys.space, []
        space.begin_cycle(tick.clock)
        change, is_revised = self.inputs[0].change, self.parents[0].kind is not Kind.APPENDS
        if held is not None:
            if change is not None and is_revised:
                held.discard(np.concatenate([change.removed, change.ids]))
            if (other := self.inputs[1].change) is not None and len(moved := self._take_in_other(other)):
                changes.append(self._filtered(*held.look_again(moved, members.is_in_for_good), removes=True))
        if change is not None:
            codes = change.rows.codes(self._spec.left_keys)
            members.reserve(space.size)
            if self.kind is Kind.APPENDS:
                return self._counter.appended(change.rows.take(self._kept(codes), self.schema), tick.is_history)
            changes.append(self._filtered(change, codes, removes=is_revised))
            if held is not None and len(undecided := _rows_where(members.is_in_for_good, codes, are=False)):
                held.add(change, undecided, codes, space.size)
        changes = [each for each in changes if each.rows.length or len(each.removed)]
        return concat_changes(changes, self.schema) if changes else None

    def _kept(self, codes: Array) -> Array:
        return _rows_where(self._members.is_in, codes, are=self._wanted)

    def _filtered(self, change: Change, codes: Array, *, removes: bool) -> Change:
        """`removes` if the rows that are not kept may have been before."""
        rows = self._kept(codes)
        kept = change if len(rows) == len(codes) else change.take(rows, self.schema)
        final = kept.final
        if self._held is not None:
            final = final & take(self._members.is_in_for_good, take(codes, rows))
        removed = np.concatenate([change.removed, np.delete(change.ids, rows)]) if removes else NO_INTS
        return Change(kept.rows, kept.ids, final, removed)

    def keys_in_use(self) -> Array:
        held = NO_POSITIONS if self._held is None else self._held.keys()
        return np.concatenate([held, positions(self._members.is_in)])
