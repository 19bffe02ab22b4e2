"""One row per group: `agg_by`, `last_by` and `first_by`.

A group takes the id and the sort columns of its first row, so groups stand in order of first appearance.
"""

from collections.abc import Sequence

import numpy as np

from replay.engine.change import Change, Kind, RowCounter, never_history
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, grown, positions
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
            touched = held.apply(change, rows, groups, size)
            if len(final := held.newly_final(touched)) and self._aggregates.accumulators:
                self._aggregates.fold(held.group_of[final], held.rows.store.take(final))
            return touched, None
        touched, first, last = self._finder.ends(groups, size)
        new = (take(self._ids, touched) == NO_ID).nonzero()[0]
        new_groups = NO_POSITIONS
        if len(new):
            if self.kind is Kind.APPENDS:  # its rows must come in the table's order
                new = new[first[new].argsort(kind="stable")]
            new_groups, first = touched[new], first[new]
            self._ids[new_groups] = change.ids_at(first)
            self._aggregates.first_store.put(new_groups, rows, first)
        self._aggregates.fold(groups, rows)
        return new_groups if self.kind is Kind.APPENDS else touched, rows.take(
            last, self._aggregates.last_store.columns
        )

    def _results(self, touched: Array, lasts: Batch | None = None) -> tuple[Array, Batch, Array, Array]:
        """Those of the groups that have rows, their results and ids, and the ids to remove."""
        held, size = self._held, len(self._ids)
        if held is None:
            return touched, self._rows(touched, lasts), take(self._ids, touched), NO_INTS
        slots = held.members(touched)
        members, group_of, is_final = held.rows.store.take(slots), held.group_of[slots], held.is_final[slots]
        groups, first, last = self._finder.ends(group_of, size)
        self._aggregates.first_store.put(groups, members, first)
        self._aggregates.last_store.put(groups, members, last)
        old_ids, ids = self._ids[touched], held.rows.slots.ids[slots[first]]
        self._ids[touched] = NO_ID
        self._ids[groups] = ids

        with held.on_trial(groups):
            open_rows = positions(~is_final)
            self._aggregates.fold(group_of[open_rows], members.take(open_rows, self._aggregates.inputs.schema))
            rows = self._rows(groups)

        # Of a group's final rows, only the first and the last can ever matter again.
        _, first, last = self._finder.ends(group_of[is_final], size)
        held.retire(np.delete(slots[is_final], np.concatenate([first, last])))
        return groups, rows, ids, old_ids[(old_ids != NO_ID) & ~np.isin(old_ids, ids)]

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
            cost_follows_batch=has_few_open_rows and not self._aggregates.inputs.calls_python,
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
