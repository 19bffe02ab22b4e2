"""Runs a reader on a background thread, a bounded distance ahead of whoever consumes it."""

import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor


class ReadAhead[T]:
    """The thread is idle unless an item is wanted, and ends with the items or when this object is dropped."""

    def __init__(self, items: Iterator[T], most: int = 2) -> None:
        self._items = items
        self._executor = ThreadPoolExecutor(1, "replay-read-ahead")
        self._close = weakref.finalize(self, self._executor.shutdown, wait=False, cancel_futures=True)
        self._coming = deque(self._request() for _ in range(most))

    def _request(self) -> Future[T | None]:
        return self._executor.submit(next, self._items, None)

    def next(self) -> T | None:
        """The next item, or None at the end. A reader's error is raised on every call from then on."""
        item = self._coming[0].result()
        if item is None:
            self._close()
        else:
            self._coming.popleft()
            self._coming.append(self._request())
        return item

    def __iter__(self) -> Iterator[T]:
        while (item := self.next()) is not None:
            yield item
