"""Small numbers for groups that come and go."""

import numpy as np

from replay.engine.jit import NO_POSITIONS, Array, grown, positions


class Pool:
    """Like `Slots`, for ids that are never assigned twice nor looked up, which saves the hash table."""

    def __init__(self) -> None:
        self.ids, self._in_use = np.zeros(1, np.int64), np.zeros(1, np.bool_)
        self._free, self._free_count = NO_POSITIONS, 0

    @property
    def capacity(self) -> int:
        return len(self.ids)

    def in_use(self) -> Array:
        return positions(self._in_use)

    def assign(self, ids: Array) -> Array:
        """A free slot for each id. Slots start at 1."""
        if len(ids) > self._free_count:
            used = self.capacity
            self.ids = grown(self.ids, used + len(ids) - self._free_count)
            self._in_use, self._free = grown(self._in_use, self.capacity), grown(self._free, self.capacity)
            self.release(np.arange(used, self.capacity, dtype=np.int32))
        self._free_count -= len(ids)
        slots = self._free[self._free_count : self._free_count + len(ids)][::-1].copy()
        self.ids[slots], self._in_use[slots] = ids, True
        return slots

    def release(self, slots: Array) -> None:
        """Free distinct slots. They are given out again in this order, so that neighbours stay neighbours."""
        self._in_use[slots], self._free[self._free_count : self._free_count + len(slots)] = False, slots[::-1]
        self._free_count += len(slots)

    def state_bytes(self) -> int:
        return self.ids.nbytes + self._in_use.nbytes + self._free.nbytes
