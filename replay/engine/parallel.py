"""Shares one large kernel call between cores, as polars does with its own."""

import os
from collections.abc import Callable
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


def in_parallel(work: Callable[[int, int], object], start: int, stop: int) -> None:
    """Call `work(start, stop)` on shares of the range, at the same time."""
    threads = min(pl.thread_pool_size(), _MOST_THREADS)
    own, *others = pairwise(start + (stop - start) * share // threads for share in range(threads + 1))
    running = [_pool(os.getpid()).submit(work, *share) for share in others]
    try:
        work(*own)
    finally:
        wait(running)
    for each in running:
        each.result()
