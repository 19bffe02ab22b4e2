"""One row per group: `agg_by`, `last_by` and `first_by`.

A group takes the id and the sort columns of its first row, so groups stand in order of first appearance.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter, never_history
from replay.engine.inputs import Inputs, require_function, require_new
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, grown, positions
from replay.engine.lineage import Ids, Lineage, grouped_by
from replay.engine.node import Node, Tick
from replay.engine.operators.groups.accumulators import Accumulator, accumulator
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, take
from replay.engine.state.groups import GroupFinder
from replay.engine.state.keys import Key, KeyReaders
from replay.engine.state.open_rows import AgeingRows, OpenRows
from replay.engine.state.store import RowStore
from replay.errors import QueryError
from replay.formulas import Call

AGGREGATES = {"count": "[column]", "wavg": "column, weight"} | dict.fromkeys(
    ["sum", "min", "max", "avg", "var", "std", "first", "last", "count_distinct"], "column"
)
NO_ID = -1


def whole_rows(parent: Node, by: Sequence[str], function: str) -> list[Call]:
    """The calls that make `last_by` or `first_by` an aggregation."""
    return [Call(name, function, (pl.col(name),)) for name in parent.visible if name not in by]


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
        self._inputs = Inputs(parent)
        self._firsts: dict[str, str] = {}
        self._lasts: dict[str, str] = {}
        self._accumulators: dict[str, Accumulator] = {}
        self._columns = dict(leading)
        self._copies: dict[str, str | None] = {}
        """For each result that is one of its input's values, that input."""
        for name in by:
            self._add_copy(self._firsts, name, self._inputs.column(name))
        for call in calls:
            self._add_call(call)
        if not self._columns:
            raise QueryError("There is nothing to aggregate. Give at least one aggregate, such as 'N=count()'.")
        for name in parent.hidden:
            self._add_copy(self._firsts, name, self._inputs.column(name))

        self._first_store, self._last_store = (
            RowStore({original: self._inputs.schema[original] for original in copies.values()})
            for copies in (self._firsts, self._lasts)
        )
        self._ids = NO_INTS
        self._finder = GroupFinder()
        self._held: OpenRows | None = None
        self._path = "tuned: one pass per cycle, one row per group"
        if parent.kind is not Kind.APPENDS or not parent.order.is_by_arrival:
            needs = self._inputs.schema, parent.order, list(self._accumulators.values())
            self._held = AgeingRows(*needs, folds_in_order=False) if parent.kind is Kind.CHANGES else OpenRows(*needs)
            self._path = "general: also holds the rows that can change, and refolds them for each touched group"

    def _lineage(self, by: Sequence[str], ids: Ids) -> Lineage:
        return Lineage(self._firsts | self._lasts, grouped_by(by), ids)

    def _leading_columns(self, groups: Array) -> dict[str, Column]:
        return {}

    def _add_copy(self, copies: dict[str, str], name: str, original: str) -> None:
        require_new(name, self._columns)
        copies[name] = self._copies[name] = original
        self._columns[name] = self._inputs.schema[original]

    def _add_call(self, call: Call) -> None:
        require_function(call, AGGREGATES, "An aggregation")
        if call.function in ("first", "last"):
            original, _ = self._inputs.argument(call.arguments[0], call)
            self._add_copy(self._firsts if call.function == "first" else self._lasts, call.output, original)
            return
        require_new(call.output, self._columns)
        self._accumulators[call.output] = accumulator(call, self._inputs)
        self._columns[call.output] = self._accumulators[call.output].dtype
        if call.function in ("min", "max"):
            self._copies[call.output] = self._accumulators[call.output].inputs[0]

    def _reserve(self, size: int) -> None:
        if size > len(self._ids):
            self._ids = grown(self._ids, size, NO_ID)
            self._first_store.reserve(len(self._ids))
            self._last_store.reserve(len(self._ids))
            for each in self._accumulators.values():
                each.reserve(len(self._ids))

    def _fold(self, groups: Array, rows: Batch) -> None:
        for each in self._accumulators.values():
            each.fold(groups, rows)

    def _take_in(self, change: Change, rows: Batch, groups: Array) -> tuple[Array, Batch | None]:
        """Apply a change whose rows are in `groups`.

        Returns the groups whose results it may alter, and their last values if these are the change's.
        """
        size = len(self._ids)
        if (held := self._held) is not None:
            touched = held.apply(change, rows, groups, size)
            if len(final := held.newly_final(touched)) and self._accumulators:
                self._fold(held.group_of[final], held.rows.store.take(final))
            return touched, None
        touched, first, last = self._finder.ends(groups, size)
        new = (take(self._ids, touched) == NO_ID).nonzero()[0]
        new_groups = NO_POSITIONS
        if len(new):
            if self.kind is Kind.APPENDS:  # its rows must come in the table's order
                new = new[first[new].argsort(kind="stable")]
            new_groups, first = touched[new], first[new]
            self._ids[new_groups] = change.ids_at(first)
            self._first_store.put(new_groups, rows, first)
        self._fold(groups, rows)
        return new_groups if self.kind is Kind.APPENDS else touched, rows.take(last, self._last_store.columns)

    def _results(self, touched: Array, lasts: Batch | None = None) -> tuple[Array, Batch, Array, Array]:
        """Those of the groups that have rows, their results and ids, and the ids to remove."""
        held, size = self._held, len(self._ids)
        if held is None:
            return touched, self._rows(touched, lasts), take(self._ids, touched), NO_INTS
        slots = held.members(touched)
        members, group_of, is_final = held.rows.store.take(slots), held.group_of[slots], held.is_final[slots]
        groups, first, last = self._finder.ends(group_of, size)
        self._first_store.put(groups, members, first)
        self._last_store.put(groups, members, last)
        old_ids, ids = self._ids[touched], held.rows.slots.ids[slots[first]]
        self._ids[touched] = NO_ID
        self._ids[groups] = ids

        with held.on_trial(groups):
            open_rows = positions(~is_final)
            self._fold(group_of[open_rows], members.take(open_rows, self._inputs.schema))
            rows = self._rows(groups)

        # Of a group's final rows, only the first and the last can ever matter again.
        _, first, last = self._finder.ends(group_of[is_final], size)
        held.retire(np.delete(slots[is_final], np.concatenate([first, last])))
        return groups, rows, ids, old_ids[(old_ids != NO_ID) & ~np.isin(old_ids, ids)]

    def _rows(self, groups: Array, lasts: Batch | None = None) -> Batch:
        firsts = self._first_store.take(groups)
        lasts = lasts or self._last_store.take(groups)
        columns = {name: firsts.column(original) for name, original in self._firsts.items()}
        columns |= {name: lasts.column(original) for name, original in self._lasts.items()}
        columns |= {name: each.finish(groups) for name, each in self._accumulators.items()}
        columns |= self._leading_columns(groups)
        return Batch.of_columns({name: columns[name] for name in self.schema}, len(groups))

    def state_bytes(self) -> int:
        return super().state_bytes() + sum(each.state_bytes() for each in self._accumulators.values())


class Aggregate(Grouping):
    def __init__(self, label: str, parent: Node, calls: Sequence[Call], by: Sequence[str], readers: KeyReaders) -> None:
        super().__init__(label, parent, calls, by, readers)
        self._keys.space.users.append(None)
        self._counter = RowCounter()
        is_first_row = not self._lasts and not self._accumulators
        appends = is_first_row and self._held is None
        is_history = parent.is_history if is_first_row else never_history
        has_few_open_rows = parent.kind is Kind.CHANGES or parent.settles_promptly  # ageing keeps them few
        times = [name for name, original in (self._firsts | self._lasts).items() if original == parent.time_column]
        self.declare(
            schema=self._columns,
            kind=Kind.APPENDS if appends else Kind.CHANGES,
            order=parent.order,
            time_column=times[0] if times else None,
            clocks=frozenset(
                name for name, original in self._firsts.items() if appends and parent.follows_clock(original)
            ),
            bar_ends=parent.bar_ends_in(self._copies),
            timed_by=[parent],
            backlog=None,
            is_history=self._counter.is_history if appends else is_history,
            lineage=self._lineage(by, Ids.RENUMBERED if appends else Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=has_few_open_rows and not self._inputs.calls_python,
            path=self._path,
        )

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        rows, groups = self._inputs.added_to(change.rows), change.rows.codes(self._keys)
        self._reserve(self._keys.space.size)
        touched, lasts = self._take_in(change, rows, groups)
        if self.kind is Kind.APPENDS:
            return self._counter.appended(self._rows(touched), tick.is_history) if len(touched) else None
        _, rows, ids, removed = self._results(touched, lasts)
        return Change(rows, ids, False, removed)
