"""Columns worked out from each row and those before it in its group."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.inputs import Inputs, require_new
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array
from replay.engine.lineage import Ids, Lineage, grouped_by, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.windows.window import Window
from replay.engine.operators.windows.windowed import Windowed
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.keys import KeyReaders
from replay.engine.state.open_rows import AgeingRows, OpenRows
from replay.formulas import Call
from replay.times.ticks import nanos_per_tick


class UpdateBy(Node):
    def __init__(
        self, label: str, parent: Node, calls: Sequence[Call], by: Sequence[str], time: str | None, readers: KeyReaders
    ) -> None:
        super().__init__(label, parent)
        keys = [parent.require(name) for name in by]
        self._inputs = Inputs(parent)
        self._outputs: dict[str, Window] = {}
        made: dict[str, pl.DataType] = {}
        for call in calls:
            require_new(call.output, made)
            self._outputs[call.output] = Window(call, self._inputs, parent, time)
            made[call.output] = self._outputs[call.output].dtype
        schema = parent.schema | made
        copies: dict[str, str | None] = {name: name for name in parent.schema}
        copies |= {name: each.input if each.copies_values else None for name, each in self._outputs.items()}

        self._time = next((output.time for output in self._outputs.values() if output.time), None)
        is_in_order = parent.order.is_by_arrival and (self._time is None or parent.follows_clock(self._time))
        self._clock = self._time or min(parent.clocks, default="")
        """The column by which rows become final, if the parent settles."""
        self._held: OpenRows | None = None
        self._by_time = Deadlines()
        functions = [output.function for output in self._outputs.values()]
        needs = parent.schema | self._inputs.schema, parent.order, functions
        kind, clocks = parent.kind, parent.clocks - made.keys()
        if is_in_order and kind is Kind.APPENDS:
            path, cost_follows_batch = "tuned: one pass per cycle", True
        elif is_in_order and kind is Kind.SETTLES and parent.follows_clock(self._clock):
            path = "general: works out again the rows that can change, for each touched group"
            self._held = OpenRows(*needs)
            clocks, cost_follows_batch = clocks & {self._clock}, parent.settles_promptly
        else:
            reach = "the recent rows" if parent.order.is_by_arrival else "every row"
            path = f"general: holds all rows, and works out again {reach} of each touched group"
            self._held = AgeingRows(*needs, folds_in_order=True, time=self._time)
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
            lineage=Lineage(unchanged(parent.schema.keys() - made.keys()), grouped_by(by), Ids.KEPT),
            runs_every_cycle=kind is Kind.SETTLES,
            can_retry=False,
            cost_follows_batch=cost_follows_batch and not self._inputs.calls_python,
            path=path,
        )
        if kind is Kind.SETTLES or (kind is Kind.APPENDS and self._time is not None):
            parent.require_clock()
        self._time_windows = [each for each in functions if isinstance(each, Windowed) and each.uses_time]
        keys_expire = kind is not Kind.CHANGES and len(self._time_windows) == len(functions)
        self._keys = readers.for_groups(keys, self if keys_expire else None)

    def compute(self, tick: Tick) -> Change | None:
        change, held, space = self.inputs[0].change, self._held, self._keys.space
        space.begin_cycle(tick.clock)
        codes = NO_POSITIONS if change is None else change.rows.codes(self._keys)
        for output in self._outputs.values():
            output.function.reserve(space.size)
        if held is None:
            assert change is not None
            return change.with_rows(self._with_outputs(change.rows, self._inputs.added_to(change.rows), codes))

        touched = codes if change is None else held.apply(change, self._inputs.added_to(change.rows), codes, space.size)
        final = self._behind_frontier(held, change, tick) if self.kind is Kind.SETTLES else held.newly_final(touched)
        changes = []
        if len(final):
            changes.append(self._folded(held, final, is_final=self.kind is Kind.SETTLES))
            held.retire(final)
        if len(touched):
            with held.on_trial(touched):
                changes.append(self._folded(held, held.members(touched), is_final=False))
        if not changes:
            return None
        result = concat_changes(changes, self.schema)
        result.removed = NO_INTS if change is None else change.removed
        return result

    def _behind_frontier(self, held: OpenRows, change: Change | None, tick: Tick) -> Array:
        """The held rows that are final here. A row's own finality is not enough, as an earlier one may be open."""
        if change is not None:
            self._by_time.add(change.rows.times(self._clock), change.ids)
        settled_through = self.frontier(tick) // nanos_per_tick(self.parents[0].schema[self._clock])
        limit = HIGHEST if tick.ends_data else settled_through
        due = self._by_time.pop_through(limit)
        if not len(due):
            return NO_POSITIONS
        due = np.sort(due)
        slots = held.rows.find(due[np.append(True, due[1:] != due[:-1])])
        times = held.rows.store.take(slots, [self._clock]).times(self._clock)
        return slots[times <= limit]  # an open row may have been given a later time

    def _folded(self, held: OpenRows, slots: Array, *, is_final: bool) -> Change:
        rows = held.rows.store.take(slots)
        own = Batch.of_columns({name: rows.column(name) for name in self.parents[0].schema}, rows.length)
        return Change(self._with_outputs(own, rows, held.group_of[slots]), held.rows.slots.ids[slots], is_final)

    def keys_in_use(self) -> Array:
        held = NO_POSITIONS if self._held is None else self._held.groups_in_use()
        return np.concatenate([held, *(window.drop_expired() for window in self._time_windows)])

    def _with_outputs(self, rows: Batch, inputs: Batch, codes: Array) -> Batch:
        in_order = self._held is None
        return rows.beside(
            {name: each.of(inputs, codes, is_in_time_order=in_order) for name, each in self._outputs.items()}
        )

    def state_bytes(self) -> int:
        return super().state_bytes() + sum(each.function.state_bytes() for each in self._outputs.values())
