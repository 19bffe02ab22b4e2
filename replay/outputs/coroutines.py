"""Lets the user's function be a coroutine function: awaited in the cycle, or left in flight."""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from replay.outputs.sending import Parcel, Sender

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

AWAITED_BY: ContextVar[int] = ContextVar("awaited_by", default=-1)
"""Inside a subscriber's coroutine: the thread that waits for it."""


def is_coroutine_function(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class _EventLoop:
    """All calls of one function share it, so that a connection opened in one serves the next.

    It has a thread of its own, since a notebook's loop is busy with the cell that runs the replay.
    """

    def __init__(self) -> None:
        import asyncio

        loop = asyncio.new_event_loop()
        self.start = partial(asyncio.run_coroutine_threadsafe, loop=loop)
        threading.Thread(target=_serve, args=(loop,), name="replay-asyncio", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)


def _serve(loop: "asyncio.AbstractEventLoop") -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()


class Awaiting:
    """Calls a function and, if its result is awaitable, waits for it."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._loop: _EventLoop | None = None

    def __call__(self, batch: object) -> Any:
        result = self._function(batch)
        return self._wait_for(result) if result is not None and inspect.isawaitable(result) else result

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        caller = threading.get_ident()

        async def awaited() -> Any:
            AWAITED_BY.set(caller)
            return await awaitable

        self._loop = self._loop or _EventLoop()
        future = self._loop.start(awaited())
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, it must not go on unseen


class CoroutineSender(Sender):
    """Starts a call for each batch, in order, without waiting for the calls before."""

    def __init__(self, name: str, function: Callable[[Any], Any], now: Callable[[], int], timeout_ns: int) -> None:
        super().__init__(name, now, timeout_ns)
        self._function = function
        self._loop: _EventLoop | None = None
        self._calls: dict[Parcel, Future[None]] = {}
        self._ended: deque[tuple[Parcel, BaseException | None]] = deque()

    def _connect(self, check: Callable[[], None]) -> None:
        self._loop = self._loop or _EventLoop()
        self._take_in_ended_calls()  # their errors belong to the run that has failed already
        for parcel in self.pending:
            if parcel.done_at is None and parcel not in self._calls:
                self._transmit(parcel)

    def _transmit(self, parcel: Parcel) -> None:
        assert self._loop is not None
        self._calls[parcel] = self._loop.start(self._call(parcel))

    async def _call(self, parcel: Parcel) -> None:
        calls, failure = self._calls, None
        if parcel.done_at is not None:  # an earlier call blocked the loop past its timeout, and then returned
            return
        try:
            await self._function(parcel.payload)
        except BaseException as error:  # SystemExit would end the event loop
            failure = error
        is_cancelled = failure is not None and calls is not self._calls
        if parcel.done_at is None and not is_cancelled:
            parcel.done_at = self.now() if failure is None else None
            self._ended.append((parcel, failure))
            self.wakeup.set()

    def _take_in_ended_calls(self) -> BaseException | None:
        first_failure = None
        while self._ended:
            parcel, failure = self._ended.popleft()
            self._calls.pop(parcel, None)
            self.confirmed += parcel.rows if failure is None else 0
            first_failure = first_failure or failure
        return first_failure

    def _poll(self) -> None:
        if (failure := self._take_in_ended_calls()) is not None:
            self.is_open = False
            failure.add_note(self.progress)
            raise failure

    def _why_silent(self) -> str:
        self.close()
        return "Its calls were cancelled. If it is only slow, raise the timeout."

    def close(self) -> None:
        calls, self._calls = self._calls, {}
        for call in calls.values():
            call.cancel()
        super().close()
