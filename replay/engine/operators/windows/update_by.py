"""Columns worked out from each row and those before it in its group."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.inputs import Inputs, require_new
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, grown
from replay.engine.node import Node, Tick
from replay.engine.operators.windows.window import Window
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import AgingRows, GroupedRows, GroupFinder
from replay.engine.state.keys import KeyReaders
from replay.formulas import Call
from replay.times.ticks import nanos_per_tick


class UpdateBy(Node):
    def __init__(
        self, label: str, parent: Node, calls: Sequence[Call], by: Sequence[str], time: str | None, readers: KeyReaders
    ) -> None:
        super().__init__(label, parent)
        self._keys = readers.for_groups([parent.require(name) for name in by])
        self._inputs = Inputs(parent)
        self._outputs: dict[str, Window] = {}
        made: dict[str, pl.DataType] = {}
        for call in calls:
            require_new(call.output, made)
            self._outputs[call.output] = Window(call, self._inputs, parent, time)
            made[call.output] = self._outputs[call.output].dtype
        schema = parent.schema | made
        copies: dict[str, str | None] = {name: name for name in parent.schema}
        copies |= {name: each.source if each.copies_values else None for name, each in self._outputs.items()}

        self._time = next((output.time for output in self._outputs.values() if output.time), None)
        is_in_order = parent.order.is_by_arrival and (self._time is None or parent.follows_clock(self._time))
        self._clock = self._time or min(parent.clocks, default="")
        self._held: GroupedRows | None = None
        self._finder, self._by_time = GroupFinder(), Deadlines()
        self._last_aged = np.zeros((0, 2), np.int64)
        """Per group, the id and time of the last row that was taken for final."""
        held_columns = parent.schema | self._inputs.schema
        kind, clocks = parent.kind, parent.clocks - made.keys()
        if is_in_order and kind is Kind.APPENDS:
            path, cost_follows_batch = "tuned: one pass per cycle", True
        elif is_in_order and kind is Kind.SETTLES and parent.follows_clock(self._clock):
            path = "general: works out again the rows that can change, for each touched group"
            self._held = GroupedRows(held_columns, parent.order)
            clocks, cost_follows_batch = clocks & {self._clock}, parent.settles_promptly
        else:
            reach = "the recent rows" if parent.order.is_by_arrival else "every row"
            path = f"general: holds all rows, and works out again {reach} of each touched group"
            self._held = AgingRows(held_columns, parent.order)
            kind, clocks, cost_follows_batch = Kind.CHANGES, frozenset(), is_in_order
        self.declare(
            schema=schema,
            kind=kind,
            order=parent.order,
            time_column=parent.time_column if schema.get(parent.time_column or "") == pl.Datetime else None,
            clocks=clocks,
            bar_ends=parent.bar_ends_in(copies),
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            runs_every_cycle=kind is Kind.SETTLES,
            can_retry=False,
            cost_follows_batch=cost_follows_batch,
            path=path,
        )
        if kind is Kind.SETTLES or (kind is Kind.APPENDS and self._time is not None):
            parent.require_clock()

    def compute(self, tick: Tick) -> Change | None:
        change, held = self.inputs[0].change, self._held
        codes = NO_POSITIONS if change is None else change.rows.codes(self._keys)
        size = self._keys.space.size
        for output in self._outputs.values():
            output.function.reserve(size)
        if held is None:
            assert change is not None
            return change.with_rows(self._joined(change.rows, self._inputs.added_to(change.rows), codes, is_final=True))

        changes, removed = [], NO_INTS
        if change is not None:
            if isinstance(held, AgingRows):
                self._reopen(held, change, codes, size)
                change = Change(change.rows, change.ids, False, change.removed)
            left = held.apply(change, self._inputs.added_to(change.rows), codes, size)
            codes, removed = np.concatenate([codes, left]), change.removed
        if self.kind is Kind.SETTLES:
            changes += self._settle(held, change, tick)
        if len(codes):
            touched = self._finder.ends(codes, size)[0]
            changes.append(self._of_held(held, held.members(touched), is_final=False))
            if isinstance(held, AgingRows) and self.order.is_by_arrival:
                self._age(held, touched)
        if not changes:
            return None
        result = concat_changes(changes, self.schema)
        result.removed = removed
        return result

    def _settle(self, held: GroupedRows, change: Change | None, tick: Tick) -> list[Change]:
        if change is not None:
            self._by_time.add(change.rows.times(self._clock), change.ids)
        settled_through = self.frontier(tick) // nanos_per_tick(self.parents[0].schema[self._clock])
        slots = held.rows.find(np.unique(self._by_time.pop_through(HIGHEST if tick.ends_data else settled_through)))
        if not len(slots):
            return []
        settled = self._of_held(held, slots, is_final=True)
        held.drop(slots)
        return [settled]

    def _reopen(self, held: AgingRows, change: Change, codes: Array, size: int) -> None:
        """A group also starts again if a row appears among those that were taken for final."""
        self._last_aged = grown(self._last_aged, size, LOWEST)
        is_late = change.ids <= self._last_aged[codes, 0]
        if self._time is not None:
            is_late |= change.rows.times(self._time) <= self._last_aged[codes, 1]
        groups = held.reopen(change, size, codes[is_late])
        if len(groups):
            self._last_aged[groups] = LOWEST
            for output in self._outputs.values():
                output.function.clear(groups)

    def _age(self, held: AgingRows, touched: Array) -> None:
        slots = held.age(touched, self._time)
        if len(slots):
            aged = self._of_held(held, slots, is_final=True)
            groups, _, last = self._finder.ends(held.group_of[slots], len(self._last_aged))
            self._last_aged[groups, 0] = aged.ids[last]
            if self._time is not None:
                self._last_aged[groups, 1] = held.rows.store.take(slots[last], [self._time]).times(self._time)
            held.retire(slots)

    def _of_held(self, held: GroupedRows, slots: Array, *, is_final: bool) -> Change:
        rows = held.rows.store.take(slots)
        own = Batch.of_columns({name: rows.column(name) for name in self.parents[0].schema}, rows.length)
        return Change(
            self._joined(own, rows, held.group_of[slots], is_final=is_final), held.rows.slots.ids[slots], is_final
        )

    def _joined(self, rows: Batch, inputs: Batch, codes: Array, *, is_final: bool) -> Batch:
        in_order = self._held is None
        return rows.beside(
            {
                name: each.of(inputs, codes, is_final=is_final, is_in_time_order=in_order)
                for name, each in self._outputs.items()
            }
        )

    def state_bytes(self) -> int:
        return super().state_bytes() + sum(each.function.state_bytes() for each in self._outputs.values())
