"""Makes Ctrl-C safe: it takes effect between cycles, where no row is half way anywhere."""

import signal
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Interrupts:
    """Holds back the first Ctrl-C. A second one breaks into the user's own code, in case that is stuck."""

    def __init__(self) -> None:
        self.in_user_code = False
        self._is_held = False
        self._previous: list[Callable[[int, FrameType | None], Any] | None] = []

    @property
    def is_pending(self) -> bool:
        """Whether this thread should come to rest. Ctrl-C is not meant for a run in the background."""
        return self._is_held and _on_main_thread()

    def __enter__(self) -> None:
        if _on_main_thread():
            previous = None if self._previous else signal.getsignal(signal.SIGINT)
            if callable(previous):
                signal.signal(signal.SIGINT, self._hold)
            self._previous.append(previous if callable(previous) else None)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _on_main_thread() and (previous := self._previous.pop()):
            try:
                signal.signal(signal.SIGINT, previous)
            finally:
                was_pending, self._is_held = self._is_held, False
            if was_pending and not isinstance(error, KeyboardInterrupt):
                previous(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._is_held and self.in_user_code:
            self.in_user_code = False
            raise KeyboardInterrupt
        self._is_held = True

    def guarded(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Call the user's function."""
        try:
            self.in_user_code = True
            return function(argument)
        finally:
            self.in_user_code = False
