"""What a handler can do: read the data clock, emit rows, and set timers."""

import datetime
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from heapq import heapify, heappop, heappush
from typing import Any, TypeGuard

import numpy as np

from replay.engine.operators.process.emits import Emits
from replay.errors import QueryError, StateError, short_repr, suggestion
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, Duration, duration_nanos, format_duration
from replay.times.instants import Instant, format_instant, instant_nanos

NEVER = MAX_NANOS
_MOST_REPEATS, _REPEATS_PER_TIMER = 100_000, 10
"""The limit on timers that timers set for the current instant: a base, plus an allowance per pending timer."""
_FEWEST_SWEPT = 64
_LONGEST_OVERDUE_NS = 365 * NANOS_PER_DAY
"""A time that is further in the past is a mistake, such as a delay or a count of seconds."""
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:[0-9:.]+")
_text_nanos = lru_cache(maxsize=256)(partial(duration_nanos, what="a delay"))


class Timer:
    """A call that waits for its time on the data clock. `ctx.call_after` and `ctx.call_at` return one."""

    __slots__ = ("_timers", "arguments", "function", "time")

    def __init__(self, timers: Timers, time: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._timers, self.time, self.arguments = timers, time, arguments
        self.function: Callable[..., object] | None = function
        """None once it has fired or been cancelled."""

    def cancel(self) -> None:
        """Make sure that it does not fire. It is no error if it has fired or been cancelled already.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> timers = []
            >>> def on_trade(row, ctx):
            ...     if timers:
            ...         timers.pop().cancel()
            ...     timers.append(ctx.call_after("2m", lambda ctx: ctx.emit("quiet", Size=row.Size)))
            >>> tables = replay.process({trades: on_trade}, outputs={"quiet": {"Size": pl.Int64}})
            >>> _ = sim.run()
            >>> tables["quiet"]["Size"].to_list()
            [20]
        """
        if self.function is not None:
            self.function, self.arguments = None, ()
            self._timers.note_cancelled()


class Timers:
    """A heap of timers, by time and then in the order set. A cancelled one stays until it is on top, or swept out."""

    __slots__ = ("_cancelled", "_serial", "heap", "next_time")

    def __init__(self) -> None:
        self.heap: list[tuple[int, int, Timer]] = []
        """Always the same list, so that the loop over rows can see cheaply that it is empty."""
        self._serial = self._cancelled = 0
        self.next_time = NEVER
        """No timer is due before this."""

    def __len__(self) -> int:
        return len(self.heap) - self._cancelled

    def add(self, time: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> Timer:
        timer = Timer(self, time, function, arguments)
        self._serial += 1
        if time < self.next_time:
            self.next_time = time
        heappush(self.heap, (time, self._serial, timer))
        return timer

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if 2 * self._cancelled > len(self.heap) > _FEWEST_SWEPT:
            waiting = [entry for entry in self.heap if entry[2].function is not None]
            heapify(waiting)
            self.heap[:], self._cancelled = waiting, 0

    def pop_through(self, latest: int) -> Timer | None:
        """The next timer, if it is due by then. If not, `next_time` becomes its time."""
        heap = self.heap
        while heap:
            time, _, timer = heap[0]
            if timer.function is None:
                self._cancelled -= 1
            elif time > latest:
                break
            heappop(heap)
            if timer.function is not None:
                return timer
        self.next_time = heap[0][0] if heap else NEVER
        return None


class Context:
    """The `ctx` that handlers and timers get."""

    __slots__ = ("_caller", "_outputs", "_repeats_at", "_repeats_left", "_start", "_timers", "_zone", "now")

    def __init__(self, outputs: Mapping[str, Emits], timers: Timers, zone: str | None) -> None:
        self.now = -NEVER
        """The data time in nanoseconds: that of the row, or of the timer."""
        self._outputs, self._timers, self._zone = outputs, timers, zone
        self._start: int | None = None
        self._caller: str | None = None
        """Either "handler" or "timer" while those are being called."""
        self._repeats_at, self._repeats_left = NEVER, 0

    @property
    def warming_up(self) -> bool:
        """Whether `now` is before the simulation's `start`. Rows emitted then are history.

        Example:
            >>> sim = replay.AutoTuningSimulation(start="2024-03-01 09:31")
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> def on_trade(row, ctx):
            ...     ctx.emit("seen", Early=ctx.warming_up)
            >>> tables = replay.process({trades: on_trade}, outputs={"seen": {"Early": pl.Boolean}})
            >>> _ = sim.run()
            >>> tables["seen"]["Early"].to_list()
            [True, False, False]
        """
        return self._start is not None and self.now < self._start

    def emit(self, output: str, /, **values: Any) -> None:
        """Add a row to an output, with `now` as its `Timestamp`.

        Args:
            output: One of the names in `outputs`.
            **values: A value for each of its columns. None is null, and times and durations are nanoseconds.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> def on_trade(row, ctx):
            ...     if row.Size > 10:
            ...         ctx.emit("orders", Size=row.Size // 2)
            >>> tables = replay.process({trades: on_trade}, outputs={"orders": {"Size": pl.Int64}})
            >>> _ = sim.run()
            >>> tables["orders"]["Size"].to_list()
            [10, 15]
        """
        if self._caller is None:
            raise _outside_error()
        try:
            emits = self._outputs[output]
        except KeyError, TypeError:
            raise QueryError(
                f"There is no output {short_repr(output)}.{suggestion(str(output), self._outputs)}"
                f" Those declared in outputs= are: {', '.join(self._outputs) or 'none'}."
            ) from None
        emits.add(self.now, values)

    def call_after(self, delay: Duration | int, fn: Callable[..., object], /, *args: Any) -> Timer:
        """Call `fn(ctx, *args)` when the data clock has moved on by `delay`.

        Args:
            delay: A duration such as "30s", or nanoseconds. With 0, it fires after this time's rows.
            fn: The function to call.
            *args: Further arguments for it.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> def fill(ctx, size):
            ...     ctx.emit("fills", Size=size)
            >>> def on_trade(row, ctx):
            ...     ctx.call_after("30s", fill, row.Size)
            >>> tables = replay.process({trades: on_trade}, outputs={"fills": {"Size": pl.Int64}})
            >>> _ = sim.run()
            >>> tables["fills"]["Timestamp"].dt.strftime("%T").to_list()
            ['09:30:30', '09:31:30']
        """
        nanos = delay if type(delay) is int else _delay_nanos(delay)
        return self._set(self.now + nanos, fn, args)

    def call_at(self, time: Instant | datetime.time | int, fn: Callable[..., object], /, *args: Any) -> Timer:
        """Call `fn(ctx, *args)` when the data clock gets to `time`, after that time's rows.

        Args:
            time: Nanoseconds, a datetime or its text, or a time of day such as "15:55" on the day of `now`.
                If it has passed, the timer fires after the rows of `now`.
            fn: The function to call.
            *args: Further arguments for it.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> sizes = []
            >>> def on_trade(row, ctx):
            ...     if not sizes:
            ...         ctx.call_at("09:35", lambda ctx: ctx.emit("totals", Size=sum(sizes)))
            ...     sizes.append(row.Size)
            >>> tables = replay.process({trades: on_trade}, outputs={"totals": {"Size": pl.Int64}})
            >>> _ = sim.run()
            >>> tables["totals"]["Size"].to_list()
            [30]
        """
        if isinstance(time, datetime.time) or (isinstance(time, str) and _TIME_OF_DAY.fullmatch(time)):
            if getattr(time, "tzinfo", None) is not None:
                raise QueryError(f"A time of day is read in the data's zone. Leave out the tzinfo of {time!r}.")
            time = f"{format_instant(self.now, self._zone)[:10]} {time}"
        nanos = int(time) if _is_whole(time) else instant_nanos(time, self._zone, "a timer's time")
        # An overdue timer fires at once, so that a run which starts late still does things like closing its positions.
        return self._set(self.now if 0 < self.now - nanos < _LONGEST_OVERDUE_NS else nanos, fn, args)

    def _set(self, time: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> Timer:
        if self._caller is None:
            raise _outside_error()
        if not callable(function):
            raise QueryError(
                f"A timer needs a function to call, but got {short_repr(function)}. Pass the function without"
                " calling it, as in ctx.call_after('30s', cancel, order)."
            )
        if time < self.now:
            raise QueryError(
                f"A timer cannot be set for {format_duration(self.now - time)} before ctx.now, which is"
                f" {format_instant(self.now, self._zone)}. Give call_after a delay of 0 or more, and call_at"
                " nanoseconds since 1970."
            )
        if time == self.now and self._caller == "timer":
            self._count_repeat()
        return self._timers.add(time, function, arguments)

    def _count_repeat(self) -> None:
        if self._repeats_at != self.now:
            self._repeats_at, self._repeats_left = self.now, _MOST_REPEATS + _REPEATS_PER_TIMER * len(self._timers)
        self._repeats_left -= 1
        if self._repeats_left < 0:
            raise QueryError(
                f"Timers keep setting timers for the same instant, {format_instant(self.now, self._zone)}, so the"
                " clock could never move on. Set a repeating timer for a time after ctx.now."
            )


def _is_whole(value: object) -> TypeGuard[int]:
    return type(value) is int or (isinstance(value, np.integer) and not isinstance(value, np.timedelta64))


def _delay_nanos(delay: object) -> int:
    if isinstance(delay, str):
        return _text_nanos(delay)
    return int(delay) if _is_whole(delay) else duration_nanos(delay, "a delay")


def _outside_error() -> StateError:
    return StateError(
        "ctx works only while a handler or timer of its own process is running, since it has no time otherwise."
        " To act on a table's rows, give process a handler for that table."
    )
