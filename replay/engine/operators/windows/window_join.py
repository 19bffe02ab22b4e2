"""For each left row, aggregates of the right rows of its key within a window of time around it.

A left row waits until the right table has settled up to its window's end, and is worked out again meanwhile whenever
its key has new right rows. Right rows are kept for as long as a left row can reach them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.inputs import require_new
from replay.engine.jit import NO_POSITIONS, Array, positions
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.groups.aggregates import Aggregates
from replay.engine.operators.joins.asof_match import AsOfMatch
from replay.engine.operators.joins.join_spec import JoinSpec, Names, join_spec
from replay.engine.operators.windows.sliding import Sliding
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.rows.order import Order
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.key_log import KeyLog
from replay.engine.state.keys import KeyReaders
from replay.engine.state.open_rows import OpenRows
from replay.engine.state.store import RowStore
from replay.engine.state.timeline import Timed, Timeline
from replay.errors import QueryError, short_repr
from replay.formulas import Call, parse_pairs
from replay.times.durations import duration_nanos


def window_edges(window: object) -> tuple[int, int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise QueryError(
            f"window must be two durations, not {short_repr(window)}. Write ('-5s', '0s') for the last five seconds,"
            " or ('0s', '5s') for the next."
        )
    start, end = (
        0 if isinstance(edge, int) and edge == 0 else duration_nanos(edge, "an edge of the window") for edge in window
    )
    if start >= end:
        raise QueryError(
            f"The window {short_repr(window)} holds no time, as it must start before it ends. An edge before the"
            " row's time is negative, as in ('-5s', '0s')."
        )
    return start, end


def window_spec(left: Node, right: Node, on: Names, readers: KeyReaders) -> JoinSpec:
    """`on` ends with the times to compare, or else each table's own are meant."""
    pairs = parse_pairs(on, [*left.schema, *right.schema])
    if any(pair.operator not in ("", "=") for pair in pairs):
        raise QueryError("window_join pairs columns with = alone. Say in `window` which times match.")
    if pairs and left.schema.get(pairs[-1].left) == pl.Datetime:
        spec = join_spec(left, right, on, [], readers, forward=False)
        right.require_time(pairs[-1].right, "window_join")
        return spec
    if left.time_column is None or right.time_column is None:
        raise QueryError(
            "window_join needs a time column in both tables, and one's is gone. Keep it in the operations before,"
            " or end `on` with two others, as in 'Sym,Time=QuoteTime'."
        )
    match = AsOfMatch(left.require(left.time_column), right.require(right.time_column), False, False, None)
    return replace(join_spec(left, right, on, [], readers), match=match)


def _shifted(times: Array, distance: int) -> Array:
    """`times + distance`, saturating at the limits of int64."""
    if not distance:
        return times
    return (np.minimum(times, HIGHEST - distance) if distance > 0 else np.maximum(times, LOWEST - distance)) + distance


class WindowJoin(Node):
    def __init__(
        self, label: str, left: Node, right: Node, spec: JoinSpec, window_ns: tuple[int, int], calls: Sequence[Call]
    ) -> None:
        super().__init__(label, left, right)
        assert spec.match is not None
        self._spec, self._match = spec, spec.match
        self._unit = spec.match.nanos_per_value
        self._from, self._to = (edge // self._unit for edge in window_ns)
        self._aggregates = aggregates = Aggregates(right)
        aggregates.add_calls(calls)
        for name in aggregates.schema:
            require_new(name, left.schema)
        self._sliding, self._log = Sliding(aggregates), KeyLog(aggregates.inputs.schema)
        self._right = Timeline(right, spec.match.right, aggregates.inputs.schema)
        self._left_on_clock = left.follows_clock(spec.match.left)
        settles = self._right.on_clock and left.kind is not Kind.CHANGES
        on_clock = settles and self._left_on_clock
        waits = on_clock and (self._to > 0 or not right.frontier_is_clock)
        appends = on_clock and not waits and left.kind is Kind.APPENDS
        self.declare(
            schema=left.schema | aggregates.schema,
            kind=Kind.APPENDS if appends else Kind.SETTLES if settles else Kind.CHANGES,
            order=left.order,
            time_column=left.time_column,
            clocks=frozenset([spec.match.left] if on_clock else []),
            bar_ends={**left.bar_ends, **right.bar_ends_in(aggregates.copies)},
            timed_by=[left],
            backlog=Backlog(self._oldest_waiting, right.settles_promptly) if waits else None,
            is_history=left.is_history,
            lineage=spec.lineage,
            runs_every_cycle=self._right.on_clock and not appends,
            can_retry=False,
            cost_follows_batch=False,  # even a cycle of one row reads that row's whole window
            path="tuned: one pass per cycle, holds the rows within a window"
            if on_clock
            else "general: holds all right rows, and works out again the left rows of each touched key",
        )
        for table, is_on_clock in ((left, self._left_on_clock), (right, self._right.on_clock)):
            if is_on_clock:
                table.require_clock()
        self._waiting = OpenRows(left.schema, Order(), [])
        self._by_time, self._finder = Deadlines(), GroupFinder()
        self._waiting_keys = 0
        spec.left_keys.space.users.append(self)

    def compute(self, tick: Tick) -> Change | None:
        spec, space = self._spec, self._spec.left_keys.space
        space.begin_cycle(tick.clock)
        left, right = (each.change for each in self.inputs)
        codes = NO_POSITIONS if left is None else left.rows.codes(spec.left_keys)
        touched = self._take_in_right(right, tick)
        if self.kind is Kind.APPENDS:
            result = None if left is None else self._joined(left, codes, self._left_times(left))
            complete_through = HIGHEST
        else:
            complete_through = self._complete_through(tick)
            result = self._with_waiting(left, codes, touched, complete_through)
        if self._left_on_clock and self._log.is_due_to_drop:
            oldest = min(self.parents[0].frontier(tick) // self._unit, complete_through)
            self._log.drop_through(min(max(oldest + self._from, LOWEST), HIGHEST))
        return result

    def _take_in_right(self, change: Change | None, tick: Tick) -> Array:
        """Returns the keys whose rows have changed, with repeats."""
        keys, arrived = self._spec.right_keys, None
        if change is not None:
            arrived = Timed(change.with_rows(self._aggregates.inputs.added_to(change.rows)), change.rows.codes(keys))
        self._log.reserve(keys.space.size)
        settled, touched = self._right.advance(arrived, keys.space.size, tick)
        if settled is not None:
            self._append(settled)
        return settled.codes if settled is not None and self._right.is_direct else touched

    def _append(self, timed: Timed) -> None:
        rows, match = timed.change.rows, self._match
        times = rows.times(match.right) if match.right_scale == 1 else match.values(rows, on_left=False)[0]
        self._log.append(rows, timed.codes, times)

    def _complete_through(self, tick: Tick) -> int:
        """The latest left time whose window can get no more rows."""
        if not self._right.on_clock:
            return LOWEST
        if tick.ends_data:
            return HIGHEST
        return min(max(self._right.settled_through(tick) // self._unit - self._to, LOWEST), HIGHEST)

    def _left_times(self, change: Change) -> Array:
        """A null time is the lowest, whose window is complete and empty."""
        rows, match = change.rows, self._match
        if self._left_on_clock and match.left_scale == 1:
            return rows.times(match.left)
        times, has_time = match.values(rows, on_left=True)
        return np.where(has_time, times, LOWEST)

    def _with_waiting(self, left: Change | None, codes: Array, touched: Array, complete_through: int) -> Change | None:
        waiting, size, changes = self._waiting, self._spec.left_keys.space.size, []
        if left is not None and self.parents[0].kind is not Kind.APPENDS:
            waiting.drop(waiting.rows.find(np.concatenate([left.removed, left.ids])))
        slots = waiting.rows.find(self._by_time.pop_through(complete_through))
        if len(touched) and len(waiting.rows):
            touched = self._finder.ends(touched, size)[0]
            slots = np.concatenate([slots, waiting.members(touched[touched < self._waiting_keys])])
        if len(slots):
            slots = self._finder.ends(slots, waiting.rows.slots.capacity)[0]
            held = Change(waiting.rows.store.take(slots), waiting.rows.slots.ids[slots], waiting.is_final[slots])
            changes.append(self._revised(held, waiting.group_of[slots], complete_through)[0])
            waiting.drop(slots[self._left_times(held) <= complete_through])
        if left is not None:
            change, times = self._revised(left, codes, complete_through)
            changes.append(change)
            if len(rows := positions(times > complete_through)):
                held, self._waiting_keys = left.take(rows, self.parents[0].schema), size
                waiting.apply(held, held.rows, take(codes, rows), size)
                if self._right.on_clock:
                    self._by_time.add(take(times, rows), held.ids)
        return concat_changes(changes, self.schema) if changes else None

    def _revised(self, change: Change, codes: Array, complete_through: int) -> tuple[Change, Array]:
        """The joined rows, each final if it is so on the left and its window is complete, and their times."""
        times = self._left_times(change)
        rows = self._joined(change, codes, times).rows
        return Change(rows, change.ids, change.final & (times <= complete_through), change.removed), times

    def _joined(self, change: Change, codes: Array, times: Array) -> Change:
        if not len(codes):
            return change.with_rows(change.rows.beside(RowStore(self._aggregates.schema).take(codes).added))
        log, order, undo = self._log, None, None
        if not self._right.is_direct:
            keys = self._finder.ends(codes, self._spec.left_keys.space.size)[0]
            if (held := self._right.held(keys)) is not None:
                undo = log.checkpoint(keys)
                self._append(held)
        if self.kind is not Kind.APPENDS:
            order = times.argsort(kind="stable").astype(np.int32)
            times = take(times, order)
            codes = take(codes, order) * (times > LOWEST)  # a null time gets code 0, which has no rows
        windows = log.windows(codes, _shifted(times, self._from), _shifted(times, self._to))
        if order is not None:
            windows.places[order] = windows.places.copy()
        columns = self._sliding.columns(windows, log.store)
        if undo is not None:
            undo()
        return change.with_rows(change.rows.beside(columns))

    def _oldest_waiting(self) -> int | None:
        oldest = self._by_time.earliest(self._waiting.rows.slots.find)
        return None if oldest is None else oldest * self._unit

    def keys_in_use(self) -> Array:
        return np.concatenate([self._waiting.groups_in_use(), self._log.keys_in_use(), self._right.keys_in_use()])
