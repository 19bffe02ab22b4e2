"""Lets one thread at a time run a cycle, change the query or change the run's state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from replay.outputs.coroutines import AWAITED_BY
from replay.run.interrupts import Interrupts

POLL_SECONDS = 0.05
"""Waits are cut into pieces this long, so that they notice a Ctrl-C that is being held back."""


class Turns:
    """A re-entrant lock that the cycles give up to any other thread that asks for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: set[threading.Lock] = set()
        self.turning_thread: int | None = None
        """The thread that is inside a cycle. Whoever holds the lock and finds one was called by that cycle."""
        self.interrupts = Interrupts()

    def is_called_by_cycle(self) -> bool:
        """Whether this is a cycle's own thread, or a coroutine that a cycle waits for."""
        return self.turning_thread in (threading.get_ident(), AWAITED_BY.get())

    @contextmanager
    def between_cycles(self) -> Iterator[None]:
        if self.turning_thread is not None and self.is_called_by_cycle():
            yield  # the cycle holds the lock already
            return
        # Plain locks, since Ctrl-C can break into a Condition's Python code and leave it held.
        ticket = threading.Lock()
        with ticket:
            try:
                self.waiting.add(ticket)
                self._wait_until_free()
                with self.lock:
                    self.waiting.discard(ticket)
                    yield
            finally:
                self.waiting.discard(ticket)

    def _wait_until_free(self) -> None:
        """Ctrl-C must end a wait for a cycle that is stuck on another thread, even while it is held back."""
        while self.turning_thread is not None and self.interrupts.is_holding:
            if self.lock.acquire(timeout=POLL_SECONDS):
                self.lock.release()
                return
            if self.interrupts.is_pending:
                raise KeyboardInterrupt

    def let_others_in(self) -> None:
        for ticket in self.waiting.copy():
            if ticket.acquire(timeout=POLL_SECONDS):
                ticket.release()
