"""Records which call emitted each row, and what caused that call. Workers put their rows in order by it."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from operator import length_hint
from typing import Any

from replay.engine.change import Change
from replay.engine.jit import Array
from replay.engine.operators.process.context import Context, Timer, Timers
from replay.engine.operators.process.emits import Emits
from replay.engine.operators.process.events import Run

_MOST_TURNS = 2**31


class TracedContext(Context):
    """Calls that emit or set a timer are numbered from 0. Its owner empties the lists after each cycle."""

    def __init__(self, outputs: Mapping[str, Emits], timers: Timers, zone: str | None) -> None:
        super().__init__(outputs, timers, zone)
        self.calls: list[int] = []
        """The time and then the cause of each call. A handler's cause is its turn in the cycle, and a timer's is `~n`,
        where `n` is the call that set it."""
        self.emitters: dict[str, list[int]] = {name: [] for name in outputs}
        """For each output, the call behind each of its rows."""
        self.given: Mapping[int, tuple[Change, Array]] = {}
        """By table, the cycle's rows and their times."""
        self.setter = 0
        """The call that set the timer which is firing."""
        self.latest: int | None = None
        """The cause of the call that was numbered last, so that its further emits get the same number."""
        self._numbered, self._turns_left = 0, iter(range(0))

    def counted(self, runs: Iterator[Run], given: Mapping[int, tuple[Change, Array]]) -> Iterator[Run]:
        """The same rows, each of which uses up one item of a range. That counts them with no Python call per row."""
        self.given, self.latest, self._turns_left = given, None, iter(range(1, _MOST_TURNS + 2))
        return ((number, compress(events, self._turns_left)) for number, events in runs)

    def _call(self) -> int:
        """The number of the call that is running."""
        cause = ~self.setter if self._caller == "timer" else _MOST_TURNS - length_hint(self._turns_left)
        if cause != self.latest:
            self.calls += (self.now, cause)
            self._numbered, self.latest = self._numbered + 1, cause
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
        context.setter, context.latest = self._setter, None
        self.func(context, *arguments)
