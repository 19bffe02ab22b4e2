"""Columns worked out from each row and those before it in its group."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.inputs import Inputs, require_new
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, positions
from replay.engine.lineage import Ids, Lineage, grouped_by, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.windows.window import Window
from replay.engine.operators.windows.windowed import Windowed
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.keys import KeyReaders
from replay.engine.state.open_rows import AgeingRows, OpenRows
from replay.formulas import Call
from replay.times.ticks import nanos_per_tick


def _taken(held: OpenRows, slots: Array) -> tuple[Change, Array]:
    """Held rows, and their groups."""
    return Change(held.rows.store.take(slots), take(held.rows.slots.ids, slots)), take(held.group_of, slots)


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
        self._by_time, self._finder = Deadlines(), GroupFinder()
        functions = [output.function for output in self._outputs.values()]
        needs = parent.schema | self._inputs.schema, parent.order, functions
        kind, clocks = parent.kind, parent.clocks - made.keys()
        if is_in_order and kind is Kind.APPENDS:
            path, cost_follows_batch = "tuned: one pass per cycle", True
        elif is_in_order and kind is Kind.SETTLES and parent.follows_clock(self._clock):
            path = "general: works out again the rows that can change, for each touched group"
            self._held, self._nanos_per_tick = OpenRows(*needs), nanos_per_tick(parent.schema[self._clock])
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

        inputs = None if change is None else change.with_rows(self._inputs.added_to(change.rows))
        if self.kind is Kind.SETTLES:
            touched, changes = self._settle(held, inputs, codes, tick)
        else:
            assert inputs is not None
            touched = held.apply(inputs, inputs.rows, codes, space.size)
            aged = held.newly_final(touched)
            changes = [self._folded(*_taken(held, aged), is_final=False)] if len(aged) else []
            held.retire(aged)
        if len(touched):
            with held.on_trial(touched):
                changes.append(self._folded(*_taken(held, held.members(touched)), is_final=False))
        if not changes:
            return None
        result = concat_changes(changes, self.schema)
        result.removed = NO_INTS if change is None else change.removed
        return result

    def _settle(self, held: OpenRows, change: Change | None, codes: Array, tick: Tick) -> tuple[Array, list[Change]]:
        """Fold in the rows behind the frontier and hold the others. Returns the groups touched, and the results.

        A row's own finality is not enough, as an earlier one may be open.
        """
        limit = HIGHEST if tick.ends_data else self.frontier(tick) // self._nanos_per_tick
        touched, settled = (codes, []) if change is None else self._hold_ahead(held, change, codes, limit)
        if len(due := self._by_time.pop_through(limit)):
            slots = held.rows.find(np.unique(due))
            times = held.rows.store.take(slots, [self._clock]).times(self._clock)
            slots = slots[times <= limit]  # an open row may have been given a later time
            settled += [_taken(held, slots)] if len(slots) else []
            held.retire(slots)
        if not settled:
            return touched, []
        changes, groups = zip(*settled, strict=True)
        rows = concat_changes(changes, names := held.rows.store.columns)
        order = rows.ids.argsort().astype(np.int32)
        return touched, [self._folded(rows.take(order, names), take(np.concatenate(groups), order), is_final=True)]

    def _hold_ahead(
        self, held: OpenRows, change: Change, codes: Array, limit: int
    ) -> tuple[Array, list[tuple[Change, Array]]]:
        """Hold the rows that are later than `limit`. Returns the groups touched, and any other rows with theirs."""
        size, names = self._keys.space.size, held.rows.store.columns
        is_behind = change.rows.times(self._clock) <= limit
        if not len(behind := positions(is_behind)):
            self._by_time.add(change.rows.times(self._clock), change.ids)
            return held.apply(change, change.rows, codes, size), []
        ahead = positions(~is_behind)
        settled, later = change.take(behind, names), change.take(ahead, names)
        later.removed = np.concatenate([change.removed, settled.ids])
        touched, _ = self._hold_ahead(held, later, take(codes, ahead), limit)
        return self._finder.ends(np.concatenate([touched, codes]), size)[0], [(settled, take(codes, behind))]

    def _folded(self, change: Change, codes: Array, *, is_final: bool) -> Change:
        rows = change.rows
        own = Batch.of_columns({name: rows.column(name) for name in self.parents[0].schema}, rows.length)
        return Change(self._with_outputs(own, rows, codes), change.ids, is_final)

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
