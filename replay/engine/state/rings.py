"""A queue for each key, as a ring buffer within one shared array.

The first fields of a key's state say where its ring lies, and number the queue's first entry and the one after its
last. Entry `n` is at `base + n % size`. A ring that is full moves to one twice the size.
"""

import numpy as np

from replay.engine.jit import FLAG, INT, POSITIONS, Array, grown, inlined, kernel, positions, prefetch
from replay.engine.rows.numbers import INT_STATE

BASE, SIZE, HEAD, TAIL = range(4)
TIME = -1
"""The field of an entry that holds its time, if the queue is a window."""
_FIRST_SIZE = 4
_AHEAD = 6


@inlined
def _move(keys: Array, entries: Array, code: int, base: int, size: int, moves_all: bool) -> None:
    """Copy a key's queue to a ring at `base`. With `moves_all`, copy every place in the ring, in the queue or not."""
    old_base, old_mask = keys[code, BASE], keys[code, SIZE] - 1
    first, stop = (0, size if old_mask >= 0 else 0) if moves_all else (keys[code, HEAD], keys[code, TAIL])
    for number in range(first, stop):
        target, source = np.uint64(base + (number & (size - 1))), np.uint64(old_base + (number & old_mask))
        for field in range(entries.shape[1]):
            entries[target, field] = entries[source, field]
    keys[code, BASE], keys[code, SIZE] = base, size


@inlined
def make_room(keys: Array, entries: Array, top: Array, code: int, moves_all: bool) -> bool:
    """Let a key's ring take one more entry. False if the array has no room for that."""
    if keys[code, TAIL] - keys[code, HEAD] == keys[code, SIZE]:
        size = max(2 * keys[code, SIZE], _FIRST_SIZE)
        if top[0] + size > len(entries):
            return False
        _move(keys, entries, code, top[0], size, moves_all)
        top[0] += size
    return True


@inlined
def prefetch_rings(keys: Array, entries: Array, codes: Array, row: int) -> None:
    """Start loading what later rows will need, since the rings of many keys outgrow the cache."""
    if row + 2 * _AHEAD < len(codes):
        prefetch(keys, codes[row + 2 * _AHEAD])
        code = np.uint32(codes[row + _AHEAD])
        base, mask = keys[code, BASE], keys[code, SIZE] - 1
        for number in (keys[code, HEAD], keys[code, HEAD] + 2, keys[code, TAIL]):
            prefetch(entries, base + (number & mask))


@inlined
def slide(keys: Array, entries: Array, code: int, times: Array, row: int, width: int) -> int:
    """Add an entry for a row, and return it. Drop those that are `width` or more before it, in time or rows."""
    base, mask, head, tail = keys[code, BASE], keys[code, SIZE] - 1, keys[code, HEAD], keys[code, TAIL]
    entry, time = np.uint64(base + (tail & mask)), times[row] if len(times) else tail
    entries[entry, TIME] = time
    while np.uint64(time - entries[np.uint64(base + (head & mask)), TIME]) >= np.uint64(width):
        head += 1
    keys[code, HEAD], keys[code, TAIL] = head, tail + 1
    return entry  # type: ignore[return-value]


@kernel((INT_STATE, INT_STATE, POSITIONS, INT, FLAG))
def _line_up(keys: Array, entries: Array, codes: Array, top: int, moves_all: bool) -> int:
    """Move the keys' rings to `top` and after, if there is room. Either way, returns where they would end."""
    end = top
    for code in codes:
        end += keys[code, SIZE]
    if end <= len(entries):
        for code in codes:
            _move(keys, entries, code, top, keys[code, SIZE], moves_all)
            top += keys[code, SIZE]
    return end


class Rings:
    def __init__(self, fields: int, *, moves_all: bool) -> None:
        """`moves_all` if the places outside a ring's queue hold data too, as they do for `heaps`."""
        self.entries = np.zeros((64, fields), np.int64)
        self.top = np.zeros(1, np.int64)
        """Where the unused end of `entries` begins."""
        self._moves_all = moves_all

    def grow(self) -> None:
        self.entries = grown(self.entries, len(self.entries) + 1)

    def copy_to_top(self, keys: Array, codes: Array) -> int:
        """Move these keys' rings to the unused end, and return where that began. Their old places stay as they are."""
        top: int = self.top.item()
        while (end := _line_up(keys, self.entries, codes, top, self._moves_all)) > len(self.entries):
            self.entries = grown(self.entries, end)
        self.top[0] = end
        return top

    def compact(self, keys: Array) -> None:
        """Give back the places that rings have left, and leave room for all of them to double."""
        codes = positions(keys[:, SIZE] > 0)
        self.top[0] = _line_up(keys, self.entries, codes[keys[codes, BASE].argsort()], 0, True)
        self.entries = grown(self.entries, 3 * self.top.item() + len(keys) + _FIRST_SIZE)

    def state_bytes(self) -> int:
        return self.entries.nbytes
