"""Calls the user's handlers and timers in time order.

Every input's rows are final by the time that the clock reaches them, so a cycle hands over all that is due up to the
clock. The outputs therefore follow the clock as a source does.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.graph import UserCodeError
from replay.engine.lineage import Ids, Lineage
from replay.engine.node import Node, Tick
from replay.engine.operators.process.causes import TracedContext
from replay.engine.operators.process.context import NEVER, Context, Timers
from replay.engine.operators.process.emits import Emits, Output
from replay.engine.operators.process.events import Input, Run
from replay.engine.profiled import Profiled
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import Order
from replay.errors import short_repr
from replay.times.instants import format_instant

_TIMERS = -1
"""The place of the timers among the parts, after the handlers."""


class Interruptible(Protocol):
    in_user_code: bool
    """While this is set, a second Ctrl-C raises at once."""


def _name_of(function: object) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


class Process(Node):
    """It has no table of its own. Its change only tells the outputs that rows have been emitted."""

    def __init__(
        self,
        handlers: Sequence[tuple[Node, Callable[[Any, Context], object]]],
        outputs: Mapping[str, Mapping[str, pl.DataType]],
        zone: str | None,
        now: Callable[[], int],
        interrupts: Interruptible,
    ) -> None:
        from replay.engine.operators.process.merging import merged  # its kernel compiles on import

        self._merged = merged
        tables, self._handlers = [table for table, _ in handlers], [handler for _, handler in handlers]
        self._inputs = [Input(table) for table in tables]
        names = [_name_of(handler) for handler in self._handlers]
        super().__init__(f"process({', '.join(dict.fromkeys(names))})", *tables)
        self.declare(
            schema={},
            kind=Kind.APPENDS,
            order=Order(),
            time_column=None,
            clocks=frozenset(),
            bar_ends={},
            timed_by=[],
            backlog=None,
            is_history=tables[0].is_history,
            runs_every_cycle=True,
            can_retry=True,
            cost_follows_batch=True,
            lineage=Lineage({}, None, Ids.NEW, is_presumed=True),
            path="your handlers, once per row, and their timers",
        )
        for table in tables:
            table.require_clock()
        self._zone = zone
        self._emits = {name: Emits(name, columns, pl.Datetime("ns", self._zone)) for name, columns in outputs.items()}
        self.parts = [*(Profiled(f"handler({name})") for name in names), Profiled(f"timers({names[0]})")]
        """The profile's rows for the user's code."""
        self.missed_rows: Counter[str] = Counter()
        """For each handler, the rows on which it raised. It does not get them again."""
        self._timers = Timers()
        self._context = Context(self._emits, self._timers, self._zone)
        self._now, self._interrupts = now, interrupts
        self._unhandled: Iterator[Run] | None = None
        """The rest of the cycle's rows, from which a retry carries on."""
        self._final_clock: int | None = None
        """The time at which the clock stops, which is None until the last cycle."""
        self._calls, self._nanos = [0] * len(self.parts), [0] * len(self.parts)

    def new_outputs(self) -> list[Output]:
        return [Output(self, emits) for emits in self._emits.values()]

    def next_time(self) -> int:
        """When the next timer is due."""
        self._timers.pop_through(-NEVER)  # which drops those on top that have been cancelled
        return self._timers.next_time

    def compute(self, tick: Tick) -> Change | None:
        context, self.can_retry = self._context, False
        context._start, self._nanos = tick.start, [0] * len(self.parts)
        try:
            if self._unhandled is None:
                self._take_in(tick)
            if self._unhandled is not None:
                self._handle(self._unhandled)
            if self._timers.next_time <= tick.clock:
                self._fire_through(tick.clock)
        except UserCodeError:
            self.can_retry = True
            raise
        finally:
            context._caller, self._interrupts.in_user_code = None, False
        self._unhandled = None
        emitted = sum(map(len, self._emits.values()))
        return Change(Batch.of_columns({}, emitted), 0) if emitted else None

    def trace(self) -> TracedContext:
        """From now on, record what causes each emit."""
        self._context = context = TracedContext(self._emits, self._timers, self._zone)
        return context

    def _take_in(self, tick: Tick) -> None:
        self._calls, self._final_clock = [0] * len(self.parts), tick.clock if tick.is_last else None
        given, events = {}, {}
        for number, producer in enumerate(self.inputs):
            table = self._inputs[number]
            if producer.change is not None and (rows := (due := table.due(producer.change, tick)).rows).length:
                times = table.times(rows, tick)
                self._calls[number], given[number], events[number] = (
                    rows.length,
                    (due, times),
                    table.events(rows, times),
                )
        if tick.is_cut_short:
            self.rows_held_back = sum(each.rows_held_back for each in self._inputs)
        self._unhandled = self._merged(events, [times for _, times in given.values()]) if given else None
        if self._unhandled is not None and type(self._context) is TracedContext:
            self._unhandled = self._context.counted(self._unhandled, given)

    def _handle(self, unhandled: Iterator[Run]) -> None:
        context, timers, interrupts, now, nanos = self._context, self._timers, self._interrupts, self._now, self._nanos
        context._caller = "handler"
        handlers, waiting, since = self._handlers, timers.heap, now()
        for number, events in unhandled:
            handler = handlers[number]
            for time, row in events:
                if waiting and time > timers.next_time:
                    try:
                        # The bars that the end of the data closes are later than the clock, which no timer may be.
                        since += self._fire_through(
                            time - 1 if self._final_clock is None else min(time - 1, self._final_clock)
                        )
                    except UserCodeError:
                        self._unhandled = chain([(number, chain([(time, row)], events))], unhandled)
                        raise
                context.now = time
                try:
                    interrupts.in_user_code = True
                    handler(row, context)
                    interrupts.in_user_code = False
                except BaseException as error:
                    interrupts.in_user_code = False
                    self._unhandled = chain([(number, events)], unhandled)
                    self.missed_rows[self.parts[number].label] += 1
                    culprit = f"{_name_of(handler)}, given {self._describe_row(row, number)}"
                    raise self._located(error, culprit) from None
            until = now()
            nanos[number] += until - since
            since = until

    def _fire_through(self, latest: int) -> int:
        """Fire the timers that are due, and return how long that took."""
        context, timers, interrupts, began = self._context, self._timers, self._interrupts, self._now()
        context._caller = "timer"
        while (timer := timers.pop_through(latest)) is not None:
            function, timer.function, context.now = timer.function, None, timer.time
            assert function is not None
            self._calls[_TIMERS] += 1
            try:
                interrupts.in_user_code = True
                function(context, *timer.arguments)
                interrupts.in_user_code = False
            except BaseException as error:
                interrupts.in_user_code = False
                raise self._located(error, f"the timer {_name_of(function)}") from None
        context._caller, spent = "handler", self._now() - began
        self._nanos[_TIMERS] += spent
        return spent

    def _describe_row(self, row: tuple[Any, ...], number: int) -> str:
        table = self.parents[number]
        values = ", ".join(f"{name}={short_repr(value)}" for name, value in zip(table.visible, row, strict=True))
        return f"Row({values}) of {table.label}"

    def _located(self, error: BaseException, culprit: str) -> UserCodeError:
        error.add_note(f"At {format_instant(self._context.now, self._zone)}, in {culprit}")
        return UserCodeError(error)

    def share_out_time(self) -> None:
        """Move the time that the user's code took in this cycle from this operator's profile row to the parts'."""
        for part, calls, nanos in zip(self.parts, self._calls, self._nanos, strict=True):
            part.last_nanos = nanos if calls else 0
            if calls:
                part.calls, part.rows_in, part.nanos = part.calls + 1, part.rows_in + calls, part.nanos + nanos
                self.nanos, self.last_nanos = self.nanos - nanos, self.last_nanos - nanos
