"""Shares large kernel calls between cores, as polars does with its own."""

import os
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import polars as pl

SHARED_FROM_ROWS = 150_000
"""Below this, waking a thread costs more than it saves."""
_MOST_THREADS = 4  # these kernels wait for memory, which a few cores saturate


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "replay-kernel")


def _threads() -> int:
    return min(pl.thread_pool_size(), _MOST_THREADS)


def map_in_parallel[Item, Result](work: Callable[[Item], Result], items: Collection[Item], rows: int) -> list[Result]:
    """`work` of each item, on several threads if there is enough of it. `rows` is the size of one item's work."""
    if rows * len(items) < SHARED_FROM_ROWS or len(items) < 2:
        return list(map(work, items))
    pending, results = deque(enumerate(items)), {}

    def drain() -> None:
        while True:
            try:
                place, item = pending.popleft()
            except IndexError:
                return
            results[place] = work(item)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(_threads(), len(items)) - 1)]
    try:
        drain()
    finally:  # waiting for a helper that has not begun would block for ever if this is one of the pool's threads
        helpers = [each for each in helpers if not each.cancel()]
        wait(helpers)
    for each in helpers:
        each.result()
    return [results[place] for place in range(len(items))]


def in_parallel(work: Callable[[int, int], object], start: int, stop: int) -> None:
    """Call `work(start, stop)` on shares of the range, at the same time."""
    threads = _threads()
    shares = list(pairwise(start + (stop - start) * share // threads for share in range(threads + 1)))
    map_in_parallel(lambda share: work(*share), shares, SHARED_FROM_ROWS)
