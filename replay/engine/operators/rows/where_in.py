"""Keeps the rows whose key is, or is not, in another table now."""

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter, concat_changes
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, grown, positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.order import Order
from replay.engine.state.open_rows import OpenRows
from replay.engine.state.slots import Slots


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
        self._held = OpenRows(parent.schema, Order(), []) if live else None
        self._held_keys = 0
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
                held.drop(held.rows.find(np.concatenate([change.removed, change.ids])))
            if (other := self.inputs[1].change) is not None and len(moved := self._take_in_other(other)):
                slots = held.members(moved[moved < self._held_keys])
                rows = Change(held.rows.store.take(slots), held.rows.slots.ids[slots], held.is_final[slots])
                changes.append(self._filtered(rows, held.group_of[slots], removes=True))
                held.drop(slots[members.is_in_for_good[held.group_of[slots]]])
        if change is not None:
            codes = change.rows.codes(self._spec.left_keys)
            members.reserve(space.size)
            if self.kind is Kind.APPENDS:
                return self._counter.appended(change.rows.take(self._kept(codes), self.schema), tick.is_history)
            changes.append(self._filtered(change, codes, removes=is_revised))
            if held is not None and len(undecided := positions(~take(members.is_in_for_good, codes))):
                rows, self._held_keys = change.take(undecided, self.schema), space.size
                held.apply(rows, rows.rows, take(codes, undecided), space.size)
        changes = [each for each in changes if each.rows.length or len(each.removed)]
        return concat_changes(changes, self.schema) if changes else None

    def _kept(self, codes: Array) -> Array:
        is_in = take(self._members.is_in, codes)
        return positions(is_in if self._wanted else ~is_in)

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
        held = NO_POSITIONS if self._held is None else self._held.groups_in_use()
        return np.concatenate([held, positions(self._members.is_in)])
