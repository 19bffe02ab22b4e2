"""Who turns the loop: the caller, a `for` statement or a background thread, and how they are paused and stopped.

Every change of state follows the table in `states.py`, and is made while holding the turn. A run ends on the
thread that has the turn at that moment; the thread that began it only notices.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol

from replay.clock.data_clock import DataClock
from replay.engine.profiled import Profiled
from replay.errors import StateError
from replay.run import process
from replay.run.interrupts import on_main_thread
from replay.run.loop import Loop
from replay.run.loop_exit import is_left_by_break
from replay.run.states import IDLE, TRANSITIONS, WORKING, Event, State
from replay.run.turns import POLL_SECONDS, Turns

_LONGEST_SLEEP_NS = 20_000_000
_TIMED = frozenset({State.RUNNING, State.ITERATING})
"""Where the time between two cycles is the run's own."""


class Observer(Protocol):
    """A display. It is called between cycles, so its time is in no measurement."""

    @property
    def shows_failures(self) -> bool: ...

    def cycle_ended(self) -> None: ...

    def state_changed(self) -> None: ...


class Audience(Protocol):
    """The user's side of a run. The driver refers to it weakly, and so learns when the user has let go."""

    observers: Sequence[Observer]


@dataclass
class _Run:
    """One call of `run` or `start`, until it ends."""

    thread: threading.Thread | None = None
    until: int | None = None
    failure: BaseException | None = None
    # Queues, since Ctrl-C can break into the Python code of an Event and leave its lock held.
    woken: SimpleQueue[None] = field(default_factory=SimpleQueue)
    ended: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Driver:
    def __init__(self, loop: Loop, turns: Turns) -> None:
        self.loop, self.state = loop, State.READY
        self.audience: Callable[[], Audience | None] = lambda: None
        self.failure: BaseException | None = None
        """What made the state FAILED."""
        self.ran_beside_another = False
        self._turns, self._interrupts = turns, turns.interrupts
        self._run: _Run | None = None
        self._body: Profiled | None = None
        """The body of the latest `cycles()` loop."""
        self._body_began: int | None = None
        self._pending_body_cycle: int | None = None
        """A cycle that was computed for a `cycles()` loop, but has not been yielded to its body yet."""

    # ---- The controls

    def run(self, until: int | None) -> None:
        run = _Run(threading.current_thread(), until)
        with self._interrupts:
            with self._turns.between_cycles():
                self._begin(Event.RUN, run)
                self._guarded(self._notify_observers)
            self._keep_turning(run)
        if run.failure is not None:
            raise run.failure

    def start(self) -> None:
        with self._interrupts, self._turns.between_cycles():
            self._begin_in_background(Event.RUN)

    def step(self) -> bool:
        """Run one cycle on this thread, and say whether there was one."""
        with self._interrupts, self._turns.between_cycles():
            has_stepped = self._step(leave_open=False)
            self._conclude()
            return has_stepped

    def cycles(self, body: Profiled) -> Generator[None]:
        """Yield inside each cycle, so that the caller's work is measured with it."""
        loop, is_stopped = self.loop, False
        try:
            with self._interrupts, self._turns.between_cycles():
                self._begin(Event.ITERATE)
                self._body = body
                self._notify_observers()
            while self._open_cycle():
                cycle, self._pending_body_cycle = loop.cycles_computed, None
                self._body_began = loop.timer.monotonic_ns()
                try:
                    yield
                finally:
                    with self._interrupts, self._turns.between_cycles():
                        if self._body is body and self._turns.turning_thread is None:
                            self._close_cycle()
                            if self.state is not State.ITERATING or loop.is_finished:
                                self._conclude()
                if loop.cycles_computed != cycle:
                    raise StateError("A cycle was run while a cycles() loop was open, so the loop has missed its rows.")
        except (GeneratorExit, KeyboardInterrupt) as leaving:
            is_stopped = isinstance(leaving, KeyboardInterrupt) or is_left_by_break()
            raise
        finally:
            with self._interrupts, self._turns.between_cycles():
                if self._body is body and self._run is None and self._turns.turning_thread is None:
                    if is_stopped:
                        self._fire(Event.STOP)
                    self._conclude(leave=True)

    def pause(self) -> None:
        self._control(Event.PAUSE)

    def resume(self) -> None:
        with self._interrupts, self._turns.between_cycles():
            if self.state is State.FAILED:
                self._begin_in_background(Event.RESUME)
            else:
                self._control(Event.RESUME)

    def stop(self) -> None:
        self._control(Event.STOP)

    def _control(self, event: Event) -> None:
        with self._interrupts, self._turns.between_cycles():
            # If a subscriber asks, whoever turns its cycle takes up the new state afterwards.
            if self._fire(event) and self._turns.turning_thread is None:
                if event is Event.STOP:
                    self._close_cycle()
                self._conclude()

    def wait(self, seconds: float | None) -> bool:
        """Wait for the present run alone: another thread may begin the next, and pause it for good."""
        run, left = self._run, math.inf if seconds is None else seconds
        if run is not None and self._turns.is_called_by_cycle():
            raise StateError("wait() cannot be called from inside a cycle, since it would wait for itself.")
        while run is not None and self._run is run:
            if left <= 0:
                return False
            with suppress(Empty):
                run.ended.put(run.ended.get(timeout=min(left, POLL_SECONDS)))  # put back for other waiters
            left -= POLL_SECONDS
        if (failure := self.failure if run is None else run.failure) is not None:
            raise failure
        return True

    def leave(self, reason: str) -> None:
        """End a run that nobody wants any more. It was not stopped on purpose, so it replaces no file."""
        with self._interrupts, self._turns.between_cycles():
            if self._run is not None and self._turns.turning_thread is None:
                self.loop.logger.warning("Stopped a background run, since %s.", reason)
                with suppress(Exception):  # it is logged, and `wait` raises it
                    self._conclude(leave=True)

    def leave_if_unreachable(self) -> None:
        if self.audience() is None and not self.loop.query.held_tables:
            self.leave("nothing refers to its simulation or its tables")

    # ---- Changes of state

    def _fire(self, event: Event) -> bool:
        """Follow the table, and say whether it has the event."""
        if (state := TRANSITIONS[self.state].get(event)) is None:
            return False
        if state is not self.state:
            self.state, self.failure = state, None
            process.set_working(self, state in WORKING)
            if self._run is not None:
                self._run.woken.put(None)
        return True

    def _begin(self, event: Event, run: _Run | None = None) -> None:
        if self._turns.turning_thread is not None or not self._fire(event):
            advice = "Call pause() before stepping it" if event is Event.STEP else "Use wait(), pause() or stop()"
            raise StateError(f"The simulation is running already. {advice}.")
        if run is not None and self.state is State.RUNNING:
            self._run = run

    def _begin_in_background(self, event: Event) -> None:
        run = _Run()
        run.thread = threading.Thread(target=self._keep_turning, args=[run], name="replay", daemon=True)
        self._begin(event, run)
        self._guarded(run.thread.start)
        self._guarded(self._notify_observers)

    def _conclude(self, *, leave: bool = False) -> None:
        """After a cycle or a control: end the run if it is over, and tell the displays."""
        loop, state = self.loop, self.state
        if state not in _TIMED:
            loop.stopwatch.stop()
        if state in IDLE:
            return
        if loop.is_finished:
            self._end(Event.FINISH, may_replace=True)
        elif state is State.STEPPING:
            self._fire(Event.LEAVE)  # with its files unfinished, as finishing them copies all that they hold
            self._notify_observers()
        elif (is_stopped := state is State.STOPPING) or leave:
            self._end(Event.LEAVE, may_replace=is_stopped)
        else:
            self._notify_observers()

    def _end_on_error(self, error: BaseException) -> None:
        """End the run after an exception. Ctrl-C is a stop, and is not meant for a run on another thread."""
        if not (isinstance(error, KeyboardInterrupt) and on_main_thread()):
            self._end(Event.FAIL, may_replace=False, failure=error)
            return
        if self._run is None or self._run.thread is threading.current_thread():
            self._fire(Event.STOP)
        self._conclude()

    def _end(self, event: Event, *, may_replace: bool, failure: BaseException | None = None) -> None:
        """Finish the files, enter the last state and release the waiters. If a file fails, so does the run."""
        loop, run, file_error = self.loop, self._run, None
        loop.stopwatch.stop()
        try:
            loop.stop_at(None)
            loop.query.publish(may_replace=may_replace, failure=failure, is_complete=event is Event.FINISH)
        except Exception as error:
            if failure is None:
                event, failure, file_error = Event.FAIL, error, error
            elif str(error) != str(failure):
                failure.add_note(str(error))
        try:
            if self._fire(event):
                self.failure = failure
            if run is not None and failure is not None:
                run.failure = failure
                if run.thread is not threading.main_thread():
                    self._log(failure)
            self._notify_observers()
        finally:
            self._run = None
            if run is not None:
                run.woken.put(None)
                run.ended.put(None)
        if file_error is not None:
            raise file_error

    def _log(self, failure: BaseException) -> None:
        # With no handler, logging prints to standard error, which a notebook shows under whichever cell ran last.
        is_shown = any(each.shows_failures for each in self._observers()) and not self.loop.logger.hasHandlers()
        self.loop.logger.log(logging.INFO if is_shown else logging.ERROR, "The run failed.", exc_info=failure)

    def _observers(self) -> Sequence[Observer]:
        audience = self.audience()
        return () if audience is None else audience.observers

    def _notify_observers(self) -> None:
        for observer in self._observers():
            observer.state_changed()

    # ---- Turning the loop

    def _keep_turning(self, run: _Run) -> None:
        """Turn cycles until the run ends. What ends it badly is left in `run.failure`."""
        loop, turns, interrupts, running = self.loop, self._turns, self._interrupts, State.RUNNING
        tick, until, is_planned = loop.query.tick, run.until, run.until is None
        while self._run is run:
            if turns.waiting:
                turns.let_others_in()
            wait_ns = 0
            with turns.lock:
                if self._run is not run:
                    break
                try:
                    if interrupts.is_pending:
                        self._fire(Event.STOP)
                    elif self.state is running and (is_planned or (is_planned := self._plan_until(run))):
                        wait_ns = self._turn(leave_open=False)
                        if until is not None and tick.clock == until and loop.is_settled:
                            loop.stop_at(None)
                            loop.replan()
                            self._fire(Event.STOP)
                    if self.state is not running or (tick.is_last and loop.is_finished):
                        self._conclude()
                    if self.audience() is None:
                        self.leave_if_unreachable()
                except BaseException as error:
                    self._fail_run(run, error)
            if wait_ns or self.state is not running:
                self._idle(run, wait_ns)

    def _idle(self, run: _Run, wait_ns: int) -> None:
        """Wait for a paced cycle, or for the end of a pause, without holding the turn."""
        try:
            if wait_ns:
                self.loop.timer.sleep(min(wait_ns, _LONGEST_SLEEP_NS))
            while self.state is State.PAUSED and self._run is run and not self._interrupts.is_pending:
                with suppress(Empty):
                    run.woken.get(timeout=POLL_SECONDS)
                self.leave_if_unreachable()
        except BaseException as error:
            with self._turns.lock:
                self._fail_run(run, error)

    def _fail_run(self, run: _Run, error: BaseException) -> None:
        run.failure = error
        if self._run is run:
            self._end_on_error(error)

    def _plan_until(self, run: _Run) -> bool:
        """Have the clock stop at `until`, and say whether any cycle comes before that."""
        assert run.until is not None
        if run.until < self.loop.prepare().origin:
            self._fire(Event.STOP)
            return False
        self.loop.stop_at(run.until)
        return True

    def _turn(self, *, leave_open: bool) -> int:
        """Run one cycle, or return how long to wait for it. With `leave_open`, it stops short of measuring it."""
        loop, turns = self.loop, self._turns
        turns.turning_thread = threading.get_ident()
        try:
            clock = loop.carry_on()
            if loop.in_flight.outlets and loop.wait_for_others():
                return 1  # it has done the waiting itself
            if clock is None:
                return 0
            if clock.pacer is not None and (wait_ns := loop.wait_ns(clock)) > 0:
                return wait_ns
            loop.begin(clock)
            if leave_open:
                self._pending_body_cycle, self._body_began = loop.cycles_computed, None
            try:
                if loop.query.data.undelivered:
                    loop.query.data.deliver()
            except BaseException:
                if process.has_working_polars():  # or a child that a subscriber forked would hang on its way out
                    loop.finish(clock)
                raise
            if not leave_open:
                self._finish_cycle(clock)
            return 0
        finally:
            turns.turning_thread = None

    def _finish_cycle(self, clock: DataClock) -> None:
        self.loop.finish(clock)
        if (audience := self.audience()) is not None:
            for observer in audience.observers:
                observer.cycle_ended()

    def _step(self, *, leave_open: bool) -> bool:
        self._begin(Event.STEP)
        if self.state is State.COMPLETE:
            return False
        cycles = self.loop.cycles_computed
        try:
            while not self._interrupts.is_pending and (wait_ns := self._turn(leave_open=leave_open)):
                self.loop.timer.sleep(min(wait_ns, _LONGEST_SLEEP_NS))
        except BaseException as error:
            self._end_on_error(error)
            raise
        return self.loop.cycles_computed > cycles

    def _open_cycle(self) -> bool:
        """Run a cycle up to where the body of a `cycles()` loop comes in, and say whether there was one."""
        loop = self.loop
        with self._interrupts:
            while self.state is State.ITERATION_PAUSED and not self._interrupts.is_pending:
                time.sleep(POLL_SECONDS)  # not the timer's, as no time of the run's passes
            with self._turns.between_cycles():
                if self.failure is not None:  # in a step of another thread's, during a pause
                    raise self.failure
                if self._pending_body_cycle == loop.cycles_computed:  # an earlier loop ended before its body
                    loop.stopwatch.start()
                    self._guarded(loop.deliver)
                    return True
                if self.state in IDLE:
                    return False
                return self._step(leave_open=True)

    def _close_cycle(self) -> None:
        """Measure the cycle that the body of a `cycles()` loop has open."""
        body, began, self._body_began = self._body, self._body_began, None
        if body is not None and began is not None and self.loop.is_delivering and process.has_working_polars():
            body.last_nanos = self.loop.timer.monotonic_ns() - began
            body.nanos += body.last_nanos
            body.calls += 1
            self._guarded(lambda: self._finish_cycle(self.loop.prepare()))

    def _guarded(self, part_of_cycle: Callable[[], None]) -> None:
        """Do some of a cycle's work. If it fails, so does the run."""
        self._turns.turning_thread = threading.get_ident()
        try:
            try:
                part_of_cycle()
            finally:
                self._turns.turning_thread = None
        except BaseException as error:
            self._end_on_error(error)
            raise
