"""Slots that wait in order of time, in one queue for each key and in one for all keys together."""

import numpy as np

from replay.engine.jit import INT, INTS, NO_INTS, POSITIONS, Array, allocate, grown, inlined, kernel, writes

_CODE, _NEXT_OF_KEY, _OLDER, _NEWER = range(4)
"""A slot's links. Slot 0 ends each key's queue, and closes the queue of all into a ring."""
_FIRST, _LAST = range(2)
_QUEUES = (writes(np.int32, 2), writes(np.int32, 2), writes(np.int64))


@kernel((*_QUEUES, POSITIONS, POSITIONS, POSITIONS, INTS))
def _push(links: Array, ends: Array, time_of: Array, slots: Array, rows: Array, codes: Array, times: Array) -> None:
    for position, slot in enumerate(slots):
        row = rows[position]
        code, newest = codes[row], links[0, _OLDER]
        links[slot, _CODE], links[slot, _NEXT_OF_KEY], time_of[slot] = code, 0, times[row]
        links[slot, _OLDER], links[slot, _NEWER] = newest, 0
        links[newest, _NEWER] = links[0, _OLDER] = slot
        if ends[code, _FIRST]:
            links[ends[code, _LAST], _NEXT_OF_KEY] = slot
        else:
            ends[code, _FIRST] = slot
        ends[code, _LAST] = slot


@inlined
def _pop_first(links: Array, ends: Array, code: int) -> int:
    slot = ends[code, _FIRST]
    older, newer = links[slot, _OLDER], links[slot, _NEWER]
    ends[code, _FIRST], links[older, _NEWER], links[newer, _OLDER] = links[slot, _NEXT_OF_KEY], newer, older
    return slot  # type: ignore[no-any-return]


@kernel((*_QUEUES, POSITIONS, INT, writes(np.int32), writes(np.int32)))
def _pop(links: Array, ends: Array, time_of: Array, codes: Array, through: int, slots: Array, causes: Array) -> int:
    count = 0
    for position, code in enumerate(codes):
        while ends[code, _FIRST]:
            slots[count], causes[count] = _pop_first(links, ends, code), position
            count += 1
    while links[0, _NEWER] and time_of[links[0, _NEWER]] <= through:
        slots[count], causes[count] = _pop_first(links, ends, links[links[0, _NEWER], _CODE]), len(codes)
        count += 1
    return count


class Queues:
    def __init__(self) -> None:
        self._links, self._ends, self._time_of = np.zeros((1, 4), np.int32), np.zeros((0, 2), np.int32), NO_INTS
        self._length = 0

    def reserve(self, slots: int, codes: int) -> None:
        self._links, self._time_of = grown(self._links, slots), grown(self._time_of, slots)
        self._ends = grown(self._ends, codes)

    def push(self, slots: Array, rows: Array, codes: Array, times: Array) -> None:
        """`rows` say which code and time is each slot's. Times must not fall, within a call or between calls."""
        _push(self._links, self._ends, self._time_of, slots, rows, codes, times)
        self._length += len(slots)

    def pop(self, codes: Array, through: int) -> tuple[Array, Array]:
        """Take out all the slots of these keys, and then the others up to a time.

        Returns them, and the position of each one's key in `codes`, which is one past the end for those others.
        """
        slots, causes = allocate(2 * self._length, np.int32).reshape(2, -1)
        count = _pop(self._links, self._ends, self._time_of, codes, through, slots, causes)
        self._length -= count
        return slots[:count], causes[:count]

    @property
    def oldest_time(self) -> int | None:
        return int(self._time_of.item(self._links.item(0, _NEWER))) if self._length else None

    def codes(self) -> Array:
        """Of the keys that have a slot waiting."""
        return self._ends[:, _FIRST].nonzero()[0]

    def state_bytes(self) -> int:
        return self._links.nbytes + self._ends.nbytes + self._time_of.nbytes
