"""Who turns the loop: the caller, a `for` statement or a background thread, and how they are paused and stopped."""

import math
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from replay.clock.data_clock import DataClock
from replay.engine.profiled import Profiled
from replay.errors import StateError
from replay.run.loop import Loop

_LONGEST_SLEEP_NS = 20_000_000
_POLL_SECONDS = 0.05


class Observer(Protocol):
    """A display. It is called between cycles, so its time is in no measurement."""

    def cycle_ended(self) -> None: ...

    def run_rested(self) -> None:
        """The run finished, failed, paused or stopped."""


class Turns:
    """A re-entrant lock that the cycles give up to any other thread that asks for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: set[threading.Lock] = set()

    @contextmanager
    def between_cycles(self) -> Iterator[None]:
        # Plain locks, since Ctrl-C can break into a Condition's Python code and leave it held.
        ticket = threading.Lock()
        with ticket:
            try:
                self.waiting.add(ticket)
                with self.lock:
                    self.waiting.discard(ticket)
                    yield
            finally:
                self.waiting.discard(ticket)

    def let_others_in(self) -> None:
        for ticket in self.waiting.copy():
            if ticket.acquire(timeout=_POLL_SECONDS):
                ticket.release()


class Driver:
    def __init__(self, loop: Loop, turns: Turns) -> None:
        self.loop, self.observers = loop, list[Observer]()
        self.is_paused = self.is_running = self.is_iterating = self.has_failed = False
        self._owed_to_body = self._runs_begun = 0
        self.failure: BaseException | None = None
        """What ended the latest background run."""
        self._turns, self._interrupts = turns, loop.query.interrupts
        self._is_stopping = self._is_turning = False
        self._runner: threading.Thread | None = None
        self._changed = threading.Condition()

    def run(self) -> None:
        with self._interrupts:
            self._claim(threading.current_thread())
            self._run_claimed()

    def start(self) -> None:
        thread = threading.Thread(target=self._run_in_background, name="replay", daemon=True)
        # This also displaces polars' own handler, which would raise Ctrl-C in the middle of the thread's cycle.
        with self._interrupts:
            self._claim(thread)
            thread.start()

    def _claim(self, thread: threading.Thread) -> None:
        with self._turns.between_cycles():
            if self.is_running or self._is_turning:
                raise StateError("The simulation is running already. Use wait(), pause() or stop().")
            self._runner, self.failure = thread, None
            self.is_iterating = self.has_failed = False
            self.is_running, self.is_paused, self._is_stopping = True, False, False
            self._runs_begun += 1

    def _run_in_background(self) -> None:
        with suppress(BaseException):  # it is logged, and `wait` raises it
            self._run_claimed(in_background=True)

    def _run_claimed(self, *, in_background: bool = False) -> None:
        loop, turns, interrupts = self.loop, self._turns, self._interrupts
        try:
            try:
                while not (loop.is_finished or self._is_stopping or interrupts.is_pending):
                    if turns.waiting:
                        turns.let_others_in()
                    with turns.lock:
                        wait_ns = 0 if self.is_paused or self._is_stopping else self._turn()
                    if wait_ns:
                        loop.timer.sleep(min(wait_ns, _LONGEST_SLEEP_NS))
                    elif self.is_paused:
                        self._sit_out_pause()
            finally:
                with turns.lock:
                    self._rest(flush=True)
        except BaseException as error:
            self.has_failed = isinstance(error, Exception)
            if in_background:
                self.failure = error
                loop.logger.exception("The background run failed.")
            raise
        finally:
            with self._changed:
                self.is_running = self.is_paused = False
                self._changed.notify_all()
            self._tell_observers()

    def _sit_out_pause(self) -> None:
        with self._turns.lock:
            self._rest(flush=False)
        self._tell_observers()
        with self._changed:
            while self.is_paused and not (self._is_stopping or self._interrupts.is_pending or self.loop.is_finished):
                self._changed.wait(_POLL_SECONDS)

    def _turn(self, *, leave_open: bool = False) -> int:
        """Run one cycle, or return how long to wait for it. With `leave_open`, it stops short of measuring it."""
        loop = self.loop
        self._is_turning = True
        try:
            clock = loop.clock if loop.is_prepared and loop.clock else loop.prepare()
            loop.stopwatch.start()
            if loop.is_computed or loop.is_unsettled:
                self._tie_up(clock)
                if loop.is_finished:
                    return 0
            if clock.pacer is not None and not loop.is_in_cycle and (wait_ns := clock.wait_ns()) > 0:
                return wait_ns
            loop.begin(clock)
            if leave_open:
                self._owed_to_body = loop.cycles_computed
            try:
                if loop.query.data.undelivered:
                    loop.query.data.deliver()
            except BaseException:
                loop.finish(clock)
                raise
            if not leave_open:
                self._finish(clock)
            return 0
        finally:
            self._is_turning = False

    def _tie_up(self, clock: DataClock) -> None:
        if self.loop.is_computed:
            self._finish(clock)
        self.loop.settle()

    def _finish(self, clock: DataClock) -> None:
        self.loop.finish(clock)
        for observer in self.observers:
            observer.cycle_ended()

    def _rest(self, *, flush: bool) -> None:
        self.loop.stopwatch.stop()
        if flush or self.loop.is_finished:
            self.loop.query.flush()

    def _tell_observers(self) -> None:
        for observer in self.observers:
            observer.run_rested()

    def step(self, *, leave_open: bool = False) -> bool:
        """Run one cycle on this thread, and say whether there was one."""
        with self._interrupts, self._turns.between_cycles():
            if self._is_turning or (self.is_running and not self.is_paused):
                raise StateError("The simulation is running already. Call pause() before stepping it.")
            loop = self.loop
            cycles, self.failure, self.has_failed = loop.cycles_computed, None, False
            try:
                while not (loop.is_finished or self._interrupts.is_pending):
                    if not (wait_ns := self._turn(leave_open=leave_open)):
                        break
                    loop.timer.sleep(min(wait_ns, _LONGEST_SLEEP_NS))
            except BaseException as error:
                self.has_failed = isinstance(error, Exception)
                self._rest(flush=True)
                raise
            if not leave_open:
                self._rest(flush=False)
                self._tell_observers()
            return loop.cycles_computed > cycles

    def cycles(self, body: Profiled) -> Generator[None, None, None]:
        """Yield inside each cycle, so that the caller's work is measured with it."""
        loop = self.loop
        try:
            self._is_stopping, self.is_iterating = False, not self.is_running
            while self._next_for_body():
                began, cycle, self._owed_to_body = loop.timer.monotonic_ns(), loop.cycles_computed, 0
                try:
                    yield
                finally:
                    with self._interrupts, self._turns.between_cycles():
                        if loop.is_computed and loop.cycles_computed == cycle and loop.clock is not None:
                            body.last_nanos = loop.timer.monotonic_ns() - began
                            body.nanos += body.last_nanos
                            body.calls += 1
                            self._finish(loop.clock)
                            if loop.is_finished:  # now, since Ctrl-C may cut the loop's end short
                                self._rest(flush=True)
                if loop.cycles_computed != cycle:
                    raise StateError("A cycle was run while a cycles() loop was open, so the loop has missed its rows.")
        finally:
            with self._interrupts, self._turns.between_cycles():
                if not self.is_running:
                    self.is_iterating = self.is_paused = False
                    self._rest(flush=True)
                    self._tell_observers()

    def _next_for_body(self) -> bool:
        if self.is_paused and self.is_iterating:
            with self._interrupts:
                self._sit_out_pause()
        if self._owed_to_body == self.loop.cycles_computed > 0:  # an earlier loop was broken off before its body
            with self._interrupts, self._turns.between_cycles():
                self.has_failed = False
                self.loop.stopwatch.start()
                self.loop.settle()
            return True
        return not self._is_stopping and self.step(leave_open=True)

    def pause(self) -> None:
        self.is_paused = self.is_running or self.is_iterating
        with self._turns.between_cycles():
            if self.is_paused and not self._is_turning:
                self.loop.stopwatch.stop()

    def resume(self) -> None:
        with self._interrupts, self._changed:
            self.is_paused = False
            self._changed.notify_all()

    def stop(self) -> None:
        run = self._runs_begun
        with self._interrupts, self._changed:
            self._is_stopping = True
            self._changed.notify_all()
        with self._turns.between_cycles():
            if self._is_turning:
                return
            if not self.is_running:
                with self._interrupts:
                    self.loop.query.flush()
        if self._runner is not threading.current_thread():
            self._join(run, None)

    def wait(self, seconds: float | None) -> bool:
        if self.is_running and self._runner is threading.current_thread():
            raise StateError("wait() cannot be called from inside a cycle, since it would wait for itself.")
        has_ended = self._join(self._runs_begun, seconds)
        if has_ended and self.failure is not None:
            raise self.failure
        return has_ended

    def _join(self, run: int, seconds: float | None) -> bool:
        """Wait for that run alone: another thread may begin the next, and pause it for good."""

        def has_ended() -> bool:
            return not self.is_running or self._runs_begun != run

        left = math.inf if seconds is None else seconds
        while not has_ended() and left > 0:
            with self._interrupts, self._changed:  # briefly, since Ctrl-C is held back meanwhile
                self._changed.wait_for(has_ended, min(left, _POLL_SECONDS))
            left -= _POLL_SECONDS
        return has_ended()
