"""Records which call emitted each row, and what caused that call. Workers put their rows in order by it."""

from collections.abc import Callable, Mapping
from typing import Any

from replay.engine.operators.process.context import Context, Timer, Timers
from replay.engine.operators.process.emits import Emits

TIMER = 2**31
"""Stands for a timer's table. It is after every real one, as timers fire after the rows of their time."""


class TracedContext(Context):
    """Calls that emit or set a timer are numbered from 0. Its owner empties the lists after each cycle."""

    def __init__(self, outputs: Mapping[str, Emits], timers: Timers, zone: str | None, tables: int) -> None:
        super().__init__(outputs, timers, zone)
        self.calls: list[int] = []
        """Three numbers for each: the time, the table, and the row among the cycle's or the call that set the timer."""
        self.emitters: dict[str, list[int]] = {name: [] for name in outputs}
        """For each output, the call behind each of its rows."""
        self.rows_handled = [0] * tables
        self.table = self.cause = self._numbered = 0
        self.is_numbered = False

    def _call(self) -> int:
        if not self.is_numbered:
            self.calls += (self.now, self.table, self.cause)
            self._numbered, self.is_numbered = self._numbered + 1, True
        return self._numbered - 1

    def emit(self, output: str, /, **values: Any) -> None:
        super().emit(output, **values)
        self.emitters[output].append(self._call())

    def _set(self, time: int, function: Callable[..., object], arguments: tuple[Any, ...]) -> Timer:
        timer = super()._set(time, function, arguments)
        timer.function = _Fired(function, self._call())
        return timer


class _Fired:
    """A timer's function. Errors name the one inside by `func`, as they do for a `partial`."""

    __slots__ = ("_setter", "func")

    def __init__(self, func: Callable[..., object], setter: int) -> None:
        self.func, self._setter = func, setter

    def __call__(self, context: TracedContext, *arguments: object) -> None:
        context.table, context.cause, context.is_numbered = TIMER, self._setter, False
        self.func(context, *arguments)


def traced(handler: Callable[[Any, Context], object], table: int) -> Callable[[Any, Any], None]:
    def handle(row: object, context: TracedContext) -> None:
        context.table, context.cause, context.is_numbered = table, context.rows_handled[table], False
        context.rows_handled[table] += 1
        handler(row, context)

    handle.func = getattr(handler, "func", handler)  # type: ignore[attr-defined]
    return handle
