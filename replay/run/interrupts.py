"""Makes Ctrl-C safe: it takes effect between cycles, where no row is half way anywhere."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class NativeHandler:
    """The process's own handler of Ctrl-C, which `signal.signal` replaces but cannot see or put back.

    polars installs one that aborts its queries on every thread, so it must be out of the way while any cycle runs.
    """

    def __init__(self) -> None:
        self.kept_away_by: set[object] = set()
        self._saved: tuple[object, object] | None = None
        if sys.platform == "win32":
            self._get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
            self._set = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
        else:
            self._sigaction = ctypes.PyDLL(None).sigaction

    def save(self, python_handler: object) -> None:
        if self._saved is not None and self._saved[0] == python_handler:
            return
        if sys.platform == "win32":
            self._saved = python_handler, self._get(signal.SIGINT)
        else:
            action = ctypes.create_string_buffer(256)  # room for any system's `struct sigaction`
            self._sigaction(signal.SIGINT, None, action)
            self._saved = python_handler, action

    def restore(self, python_handler: object = None) -> None:
        """Put it back, unless a run still keeps it away or the program has set a handler of its own since.

        `python_handler` is the one that Python has now, if the caller knows it. Asking takes microseconds.
        """
        if self.kept_away_by or (saved := self._saved) is None:
            return
        if (python_handler or signal.getsignal(signal.SIGINT)) == saved[0]:
            if sys.platform == "win32":
                self._set(signal.SIGINT, saved[1])
            else:
                self._sigaction(signal.SIGINT, saved[1], None)
        self._saved = None


NATIVE_HANDLER = NativeHandler()


class Interrupts:
    """Holds back the first Ctrl-C. A second one breaks into the user's own code, in case that is stuck."""

    def __init__(self) -> None:
        self.in_user_code = False
        self._is_held = False
        self._previous: list[Callable[[int, FrameType | None], Any] | None] = []

    @property
    def is_holding(self) -> bool:
        """Whether a Ctrl-C would be held back from this thread."""
        return any(self._previous) and on_main_thread()

    @property
    def is_pending(self) -> bool:
        """Whether this thread should stop. Ctrl-C is not meant for a run in the background."""
        return self._is_held and on_main_thread()

    def __enter__(self) -> None:
        if on_main_thread():
            previous = None if self._previous else signal.getsignal(signal.SIGINT)
            if callable(previous):
                if not isinstance(getattr(previous, "__self__", None), Interrupts):  # one simulation inside another
                    NATIVE_HANDLER.save(previous)
                signal.signal(signal.SIGINT, self._hold)
                NATIVE_HANDLER.kept_away_by.add(self)
            self._previous.append(previous if callable(previous) else None)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if on_main_thread() and (previous := self._previous.pop()):
            NATIVE_HANDLER.kept_away_by.discard(self)
            try:
                signal.signal(signal.SIGINT, previous)
            finally:
                was_pending, self._is_held = self._is_held, False
                NATIVE_HANDLER.restore(previous)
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
