"""One row per group: `agg_by`, `last_by` and `first_by`.

A group takes the id and the sort columns of its first row, so groups stand in order of first appearance.
"""

from collections.abc import Sequence

import numpy as np

from replay.engine.change import Change, Kind, RowCounter, never_history
from replay.engine.jit import (
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    grown,
    kernel,
    new_positions,
    positions,
    writes,
)
from replay.engine.lineage import Ids, Lineage, grouped_by
from replay.engine.node import Node, Tick
from replay.engine.operators.groups.aggregates import Aggregates
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, take
from replay.engine.state.groups import GroupFinder
from replay.engine.state.keys import Key, KeyReaders
from replay.engine.state.open_rows import AgeingRows, OpenRows
from replay.formulas import Call

NO_ID = -1
_GROUP, _OPEN_GROUP, _OPEN_SLOT = range(3)
_THINNED_FROM_ROWS, _SPARE_FINAL_ROWS = 256, 32
"""Dropping final rows has a fixed cost, so it waits until a change brings this many, or this many are held."""


@kernel((POSITIONS, POSITIONS, writes(np.int64), writes(np.int32, 2)))
def _list_new(groups: Array, rows: Array, ids: Array, new: Array) -> int:
    """List the groups that have no id, once each, and their rows. If no rows are given, they count up from 0."""
    count = 0
    for position, group in enumerate(groups):
        if ids[np.uint32(group)] == NO_ID:
            new[0, count], new[1, count], ids[group] = group, rows[position] if len(rows) else position, 0
            count += 1
    return count


@kernel((POSITIONS, POSITIONS, MASK, writes(np.int32, 2)))
def _list_open(slots: Array, group_of: Array, is_final: Array, listed: Array) -> int:
    """List each row's group; and the open rows, with theirs. Returns how many are open."""
    count = 0
    for row, slot in enumerate(slots):
        listed[_GROUP, row] = listed[_OPEN_GROUP, count] = group_of[slot]
        listed[_OPEN_SLOT, count] = slot
        count += not is_final[slot]
    return count


@kernel((POSITIONS, POSITIONS, POSITIONS, *[writes(np.int32)] * 2, INTS, *[writes(np.int64)] * 3))
def _renumber(
    touched: Array,
    groups: Array,
    slots: Array,
    first: Array,
    last: Array,
    row_ids: Array,
    group_ids: Array,
    ids: Array,
    given_up: Array,
) -> int:
    """Turn `first` and `last` into slots, and give each group its first row's id. Counts the ids given up."""
    for position, group in enumerate(touched):
        given_up[position], group_ids[group] = group_ids[group], NO_ID
    for position, group in enumerate(groups):
        first[position], last[position] = slots[first[position]], slots[last[position]]
        ids[position] = group_ids[group] = row_ids[first[position]]
    count = 0
    for position, group in enumerate(touched):
        old = given_up[count] = given_up[position]
        count += old != NO_ID and old != group_ids[group]
    return count


class Grouping(Node):
    """What aggregates by key and by bar have in common."""

    def __init__(
        self,
        label: str,
        parent: Node,
        calls: Sequence[Call],
        by: Sequence[str],
        readers: KeyReaders,
        leading: Sequence[Key] = (),
    ) -> None:
        """`leading` are columns before the keys, whose values a subclass gives."""
        super().__init__(label, parent)
        keys = [parent.require(name) for name in by]
        self._keys, _ = readers.for_join(keys, keys)
        self._aggregates = aggregates = Aggregates(parent, leading)
        for name in by:
            aggregates.add_first(name, name)
        aggregates.add_calls(calls)
        for name in parent.hidden:
            aggregates.add_first(name, name)
        self._ids = NO_INTS
        self._finder = GroupFinder()
        self._held: OpenRows | None = None
        self._spare_rows = _SPARE_FINAL_ROWS if parent.kind is not Kind.CHANGES else 0  # spares would age again
        self._path = "tuned: one pass per cycle, one row per group"
        if parent.kind is not Kind.APPENDS or not parent.order.is_by_arrival:
            needs = aggregates.inputs.schema, parent.order, list(aggregates.accumulators.values())
            self._held = AgeingRows(*needs, folds_in_order=False) if parent.kind is Kind.CHANGES else OpenRows(*needs)
            self._path = "general: also holds the rows that can change, and refolds them for each touched group"

    def _lineage(self, by: Sequence[str], ids: Ids) -> Lineage:
        return Lineage(self._aggregates.firsts | self._aggregates.lasts, grouped_by(by), ids)

    def _leading_columns(self, groups: Array) -> dict[str, Column]:
        return {}

    def _reserve(self, size: int) -> None:
        if size > len(self._ids):
            self._ids = grown(self._ids, size, NO_ID)
            self._aggregates.reserve(len(self._ids))

    def _take_in(self, change: Change, rows: Batch, groups: Array) -> tuple[Array, Batch | None]:
        """Apply a change whose rows are in `groups`.

        Returns the groups whose results it may alter, and their last values if these are the change's.
        """
        size = len(self._ids)
        if (held := self._held) is not None:
            if not isinstance(held, AgeingRows):
                return held.apply(*self._fold_final(change, rows, groups), size), None
            touched = held.apply(change, rows, groups, size)
            if len(aged := held.newly_final(touched)):
                self._fold_held(held, aged)
            return touched, None
        if self.kind is Kind.APPENDS:
            return self._add_new(change, rows, groups, NO_POSITIONS), None
        touched, first, last = self._finder.ends(groups, size)
        self._add_new(change, rows, touched, first)
        self._aggregates.fold(groups, rows)
        return touched, rows.take(last, self._aggregates.last_store.columns)

    def _add_new(self, change: Change, rows: Batch, groups: Array, rows_of_groups: Array) -> Array:
        """Give those of the groups that are new their first rows, and return them."""
        new = new_positions(2 * min(len(groups), len(self._ids))).reshape(2, -1)
        if not (count := _list_new(groups, rows_of_groups, self._ids, new)):
            return NO_POSITIONS
        new_groups, first = new[0, :count], new[1, :count]
        self._ids[new_groups] = change.ids_at(first)
        self._aggregates.first_store.put(new_groups, rows, first)
        return new_groups

    def _fold_final(self, change: Change, rows: Batch, groups: Array) -> tuple[Change, Batch, Array]:
        """Fold the final rows in, and return what is left to hold: the open rows, and each group's ends."""
        if change.is_all_open:
            return change, rows, groups
        final = positions(change.final)
        self._aggregates.fold(take(groups, final), rows.take(final, self._aggregates.accumulated))
        if len(final) < _THINNED_FROM_ROWS:
            return change, rows, groups
        parent, ids, names, is_kept = self.parents[0], change.ids, self._aggregates.inputs.schema, ~change.final
        final = final[parent.order.arrange(rows.take(final, parent.hidden), ids[final])]
        _, first, last = self._finder.ends(groups[final], len(self._ids))
        is_kept[final[first]] = is_kept[final[last]] = True
        kept = Change(rows, ids, change.final).take(positions(is_kept), names)
        kept.removed = np.concatenate([change.removed, ids[~is_kept]])
        return kept, kept.rows, groups[is_kept]

    def _fold_held(self, held: OpenRows, slots: Array) -> None:
        self._aggregates.fold(take(held.group_of, slots), held.rows.store.take(slots, self._aggregates.accumulated))

    def _results(self, touched: Array, lasts: Batch | None = None) -> tuple[Array, Batch, Array, Array]:
        """Those of the groups that have rows, their results and ids, and the ids to remove."""
        held, size = self._held, len(self._ids)
        if held is None:
            return touched, self._rows(touched, lasts), take(self._ids, touched), NO_INTS
        aggregates, store, slots = self._aggregates, held.rows.store, held.members(touched)
        listed = np.empty((3, len(slots)), np.int32)
        open_rows = _list_open(slots, held.group_of, held.is_final, listed)
        groups, first, last = self._finder.ends(listed[_GROUP], size)
        ids, removed = np.empty(len(groups), np.int64), np.empty(len(touched), np.int64)
        count = _renumber(touched, groups, slots, first, last, held.rows.slots.ids, self._ids, ids, removed)
        removed = np.setdiff1d(removed[:count], ids, assume_unique=True) if count else NO_INTS  # ids may change hands

        with held.on_trial(groups):
            if aggregates.accumulators:
                rows = store.take(listed[_OPEN_SLOT, :open_rows], aggregates.accumulated)
                aggregates.fold(listed[_OPEN_GROUP, :open_rows], rows)
            firsts = store.take(first, aggregates.first_store.columns)
            lasts = store.take(last, aggregates.last_store.columns)
            rows = aggregates.rows(groups, self._leading_columns(groups), firsts=firsts, lasts=lasts)

        # Of a group's final rows, only the first and the last can ever matter again.
        if len(slots) - open_rows > 2 * len(groups) + self._spare_rows:
            is_spare = take(held.is_final, slots)
            final = positions(is_spare)
            _, first, last = self._finder.ends(take(listed[_GROUP], final), size)
            is_spare[final[first]] = is_spare[final[last]] = False
            held.retire(slots[is_spare])
        return groups, rows, ids, removed

    def _rows(self, groups: Array, lasts: Batch | None = None) -> Batch:
        return self._aggregates.rows(groups, self._leading_columns(groups), lasts=lasts)


class Aggregate(Grouping):
    def __init__(self, label: str, parent: Node, calls: Sequence[Call], by: Sequence[str], readers: KeyReaders) -> None:
        super().__init__(label, parent, calls, by, readers)
        self._keys.space.users.append(None)
        self._counter = RowCounter()
        is_first_row = not self._aggregates.lasts and not self._aggregates.accumulators
        appends = is_first_row and self._held is None
        is_history = parent.is_history if is_first_row else never_history
        has_few_open_rows = parent.kind is Kind.CHANGES or parent.settles_promptly  # ageing keeps them few
        keeps_values = any(call.function in ("median", "quantile") for call in calls)  # which move as they grow
        ends = self._aggregates.firsts | self._aggregates.lasts
        times = [name for name, original in ends.items() if original == parent.time_column]
        self.declare(
            schema=self._aggregates.schema,
            kind=Kind.APPENDS if appends else Kind.CHANGES,
            order=parent.order,
            time_column=times[0] if times else None,
            clocks=frozenset(
                name for name, original in self._aggregates.firsts.items() if appends and parent.follows_clock(original)
            ),
            bar_ends=parent.bar_ends_in(self._aggregates.copies),
            timed_by=[parent],
            backlog=None,
            is_history=self._counter.is_history if appends else is_history,
            lineage=self._lineage(by, Ids.RENUMBERED if appends else Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=has_few_open_rows and not keeps_values and not self._aggregates.inputs.calls_python,
            path=self._path,
        )

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        rows, groups = self._aggregates.inputs.added_to(change.rows), change.rows.codes(self._keys)
        self._reserve(self._keys.space.size)
        touched, lasts = self._take_in(change, rows, groups)
        if self.kind is Kind.APPENDS:
            return self._counter.appended(self._rows(touched), tick.is_history) if len(touched) else None
        _, rows, ids, removed = self._results(touched, lasts)
        return Change(rows, ids, False, removed)
