"""Row ids that wait for the clock to reach a value of theirs."""

import heapq
from collections.abc import Callable
from itertools import count

import numpy as np

from replay.engine.jit import NO_INTS, Array

_CHECKED_AT_ONCE = 256
_SWEPT_FROM_IDS = 1 << 16


class Deadlines:
    """A heap of sorted runs. Ids are never withdrawn: the caller ignores those that no longer wait."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int, Array, Array]] = []
        self._serials = count()
        self._ids_until_sweep = _SWEPT_FROM_IDS

    def add(self, deadlines: Array, ids: Array) -> None:
        self._ids_until_sweep -= len(ids)
        order = np.argsort(deadlines, kind="stable")
        self._push(deadlines[order], ids[order])

    def pop_through(self, limit: int) -> Array:
        due = []
        while self._runs and self._runs[0][0] <= limit:
            _, _, deadlines, ids = heapq.heappop(self._runs)
            stop = deadlines.searchsorted(limit, "right")
            due.append(ids[:stop])
            self._push(deadlines[stop:], ids[stop:])
        return np.concatenate(due) if due else NO_INTS

    def earliest(self, find_waiting: Callable[[Array], Array]) -> int | None:
        """The first deadline of an id for which `find_waiting` gives a non-zero. Other ids may be dropped."""
        if self._ids_until_sweep < 0 and self._runs:
            self._sweep(find_waiting)
        while self._runs:
            deadline, _, deadlines, ids = self._runs[0]
            waiting = find_waiting(ids[:_CHECKED_AT_ONCE]).nonzero()[0]
            if len(waiting) and waiting[0] == 0:
                return deadline
            heapq.heappop(self._runs)
            start = waiting[0] if len(waiting) else _CHECKED_AT_ONCE
            self._push(deadlines[start:], ids[start:])
        return None

    def _sweep(self, find_waiting: Callable[[Array], Array]) -> None:
        """Drop every id that no longer waits. `earliest` drops only those before the first that does."""
        deadlines, ids = (np.concatenate(arrays) for arrays in list(zip(*self._runs, strict=True))[2:])
        waits, self._runs = find_waiting(ids) > 0, []
        self.add(deadlines[waits], ids[waits])
        self._ids_until_sweep = 4 * int(waits.sum()) + _SWEPT_FROM_IDS

    def state_bytes(self) -> int:
        return sum(deadlines.nbytes + ids.nbytes for _, _, deadlines, ids in self._runs)

    def _push(self, deadlines: Array, ids: Array) -> None:
        if len(ids):
            heapq.heappush(self._runs, (deadlines.item(0), next(self._serials), deadlines, ids))
