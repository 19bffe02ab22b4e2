"""Interleaves tables by time. Among equal times, the tables keep the order in which they were given."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter, concat_changes
from replay.engine.jit import INTS, Array, allocate, kernel, writes
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST
from replay.engine.rows.order import Order, SortKey, hidden_name
from replay.engine.state.store import pick_between
from replay.errors import QueryError
from replay.times.ticks import common_datetime

_MOST_NESTED = 62
"""Such a merge multiplies row ids by its number of tables, and ids have 63 bits."""


@kernel((INTS, INTS, writes(np.int32)))
def _interleave(first: Array, second: Array, picks: Array) -> None:
    """Picks of `row` from the first run and `~row` from the second."""
    one = other = 0
    while one < len(first) and other < len(second):
        is_first = first[np.uint64(one)] <= second[np.uint64(other)]
        picks[np.uint64(one + other)] = one if is_first else ~other
        one += is_first
        other += not is_first
    for position in range(one + other, len(picks)):
        picks[position] = position - other if other == len(second) else ~(position - one)


def _common_type(name: str, dtypes: list[pl.DataType]) -> pl.DataType:
    first = dtypes[0]
    if times := common_datetime(dtypes):
        return times
    for dtype in dtypes:
        if dtype != first:
            raise QueryError(
                f"merge cannot combine {name!r}: it is {first} in one table and {dtype} in another. Give both"
                f" one type first, for example with update(pl.col({name!r}).cast(...))."
            )
    return first


def _deepest_nesting(tables: Sequence[Node]) -> int:
    pending, seen, deepest = list(tables), set(tables), 0
    while pending:
        node = pending.pop()
        if isinstance(node, Merge):
            deepest = max(deepest, node._nesting)
        else:
            pending += [parent for parent in node.parents if parent not in seen]
            seen.update(node.parents)
    return deepest


class Merge(Node):
    def __init__(self, label: str, parents: Sequence[Node]) -> None:
        super().__init__(label, *parents)
        names = list(parents[0].visible)
        for number, parent in enumerate(parents, 1):
            if odd := set(names).symmetric_difference(parent.visible):
                raise QueryError(
                    f"merge needs the same columns in every table, but table 1 and table {number} differ in"
                    f" {', '.join(map(repr, sorted(odd)))}. Use view() to give them the same."
                )
        if (time := parents[0].time_column) is None:
            raise QueryError("merge interleaves by time, and the first table's time column is gone. Keep it.")
        self._time, self._counter = time, RowCounter()
        self._common = {name: _common_type(name, [parent.schema[name] for parent in parents]) for name in names}
        self._is_aligned = [list(each.schema.items()) == list(self._common.items()) for each in parents]
        on_clock = all(parent.follows_clock(time) for parent in parents)
        appends = on_clock and all(each.kind is Kind.APPENDS and each.order.is_by_arrival for each in parents)
        self._nesting: int = _deepest_nesting(parents) + (not appends)
        if self._nesting > _MOST_NESTED:
            raise QueryError(
                f"merge can be nested {_MOST_NESTED} deep on tables that settle, change or are sorted. Give all the"
                " tables to one merge instead."
            )
        hidden, order = ({}, Order()) if appends else self._plan_order()
        self.declare(
            schema=self._common | hidden,
            kind=Kind.APPENDS if appends else max(Kind.SETTLES, *(parent.kind for parent in parents)),
            order=order,
            time_column=time,
            clocks=frozenset([time] if on_clock else []),
            bar_ends={
                name: all(each.bar_ends.get(name) for each in parents) for parent in parents for name in parent.bar_ends
            },
            timed_by=parents,
            backlog=None,
            is_history=self._counter.is_history if appends else self._is_history_of_parent,
            lineage=Lineage(unchanged(names), keys=None, ids=Ids.MERGED),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=True,
            path="one pass over each cycle's rows" if appends else "rows are arranged when read",
        )
        if appends:
            self.require_clock()

    def _plan_order(self) -> tuple[dict[str, pl.DataType], Order]:
        """Hidden columns that sort by time, then by table, then in that table's own order."""
        self._time_key, self._table_key, self._row_key = hidden_name(), hidden_name(), hidden_name()
        self._own_keys = [
            {key.column: replace(key, column=hidden_name()) for key in each.order.keys} for each in self.parents
        ]
        hidden = {self._time_key: self._common[self._time], self._table_key: pl.Int32(), self._row_key: pl.Int64()}
        for parent, keys in zip(self.parents, self._own_keys, strict=True):
            hidden |= {key.column: parent.schema[name] for name, key in keys.items()}
        own_keys = (key for keys in self._own_keys for key in keys.values())
        row_key = SortKey(self._row_key, holds_ids=True)
        return hidden, Order((SortKey(self._time_key), SortKey(self._table_key), *own_keys, row_key))

    def compute(self, tick: Tick) -> Change | None:
        changes = [(number, each.change) for number, each in enumerate(self.inputs) if each.change]
        if self.kind is not Kind.APPENDS:
            return concat_changes([self._ranked(number, change) for number, change in changes], self.schema)
        rows = self._interleaved([self._aligned(number, change.rows) for number, change in changes])
        return self._counter.appended(rows, tick.is_history)

    def _aligned(self, number: int, rows: Batch) -> Batch:
        if self._is_aligned[number]:
            return rows
        return Batch.of_frame(pl.DataFrame([rows.series(name).cast(dtype) for name, dtype in self._common.items()]))

    def _interleaved(self, runs: list[Batch]) -> Batch:
        if len(runs) == 1:
            return runs[0]
        if len(runs) > 2:  # one sort is cheaper than a pass over the columns for each run
            rows = Batch.of_frame(pl.concat([run.frame() for run in runs], rechunk=True))
            return rows.take(np.argsort(rows.times(self._time), kind="stable").astype(np.int32), self.schema)
        first, second = runs
        picks = allocate(first.length + second.length, np.int32)
        _interleave(first.times(self._time), second.times(self._time), picks)
        columns = {name: pick_between(picks, first.column(name), second.column(name)) for name in self.schema}
        return Batch.of_columns(columns, len(picks))

    def _ranked(self, number: int, change: Change) -> Change:
        ids, tables = change.ids, len(self.parents)
        if ids.max(initial=0) >= HIGHEST // tables:
            raise QueryError("Too many merges of tables that change are nested. Give all the tables to one merge.")
        frame = self._aligned(number, change.rows).frame()
        known = {key.column: change.rows.series(name) for name, key in self._own_keys[number].items()}
        known[self._time_key] = frame[self._time]
        known[self._table_key] = pl.Series(np.full(len(ids), number, np.int32))
        known[self._row_key] = pl.Series(-ids if self.parents[number].order.ids_descend else ids)
        ranks = [
            known[name].alias(name) if name in known else pl.Series(name, dtype=dtype).clear(len(ids))
            for name, dtype in self.schema.items()
            if name not in self._common
        ]
        rows = Batch.of_frame(frame.hstack(ranks))
        return Change(rows, ids * tables + number, change.final, change.removed * tables + number)

    def _is_history_of_parent(self, ids: Array) -> Array:
        own_ids, numbers = np.divmod(ids, len(self.parents))
        is_history = np.empty(len(ids), np.bool_)
        for number, parent in enumerate(self.parents):
            is_history[numbers == number] = parent.is_history(own_ids[numbers == number])
        return is_history
