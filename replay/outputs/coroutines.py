"""Lets the user's function be a coroutine function."""

import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

AWAITED_BY: ContextVar[int] = ContextVar("awaited_by", default=-1)
"""Inside a subscriber's coroutine: the thread that waits for it."""


class Awaiting:
    """Calls a function and, if its result is awaitable, waits for it.

    All calls share one event loop, so that a connection opened in one serves the next. The loop has a thread of
    its own, since a notebook's is busy with the cell that runs the replay.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, batch: object) -> Any:
        result = self._function(batch)
        return self._wait_for(result) if result is not None and inspect.isawaitable(result) else result

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio

        caller = threading.get_ident()

        async def awaited() -> Any:
            AWAITED_BY.set(caller)
            return await awaitable

        if self._loop is None:
            self._loop = loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="replay-asyncio", daemon=True).start()
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, it must not go on unseen


def _serve(loop: "asyncio.AbstractEventLoop") -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()
