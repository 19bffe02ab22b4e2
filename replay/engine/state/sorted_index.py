"""Entries kept sorted within each group, for the operators whose input is not in time order."""

import numpy as np

from replay.engine.jit import (
    FLAG,
    INT,
    INTS,
    POSITIONS,
    Array,
    allocate,
    grown,
    inlined,
    kernel,
    prefetch,
    reads,
    writes,
)
from replay.engine.rows.numbers import HIGHEST, LOWEST

# Each group owns the range from `_START` to `_LIMIT` of one shared array, filled up to `_STOP`. It moves to a larger
# range when it outgrows that. `_PENDING` is scratch space for an insert or a removal, and is zero between them.
_START, _STOP, _LIMIT, _PENDING = range(4)
_VALUE, _TIE, _SLOT = range(3)
_AHEAD = 8
_FIRST_RUN = 64
"""Runs of this many entries are sorted by insertion, and then merged."""
_MUTABLE, _FROZEN = (writes(np.int64, 2),) * 2, (reads(np.int64, 2),) * 2


@inlined
def _is_below(entries: Array, position: int, value: int, tie: int) -> bool:
    found = entries[np.uint64(position), _VALUE]
    return found < value or (found == value and entries[np.uint64(position), _TIE] < tie)  # type: ignore[no-any-return]


@inlined
def _first_from(entries: Array, start: int, stop: int, value: int, tie: int, guess: int) -> int:
    """The first position whose entry is not below (value, tie). The nearer the guess, the fewer the probes."""
    guess, reach = min(max(guess, start), stop), 1
    if guess < stop and _is_below(entries, guess, value, tie):
        start = guess + 1
        while start + reach <= stop and _is_below(entries, start + reach - 1, value, tie):
            start += reach
            reach *= 2
        stop = min(stop, start + reach - 1)
    else:
        stop = guess
        while stop - reach >= start and not _is_below(entries, stop - reach, value, tie):
            stop -= reach
            reach *= 2
        start = max(start, stop - reach + 1)
    while start < stop:
        middle = (start + stop) >> 1
        if _is_below(entries, middle, value, tie):
            start = middle + 1
        else:
            stop = middle
    return start


@inlined
def _entry(entries: Array, place: int) -> tuple[int, int, int]:
    at = np.uint64(place)
    return entries[at, _VALUE], entries[at, _TIE], entries[at, _SLOT]


@inlined
def _write(entries: Array, place: int, entry: tuple[int, int, int]) -> None:
    at = np.uint64(place)
    entries[at, _VALUE], entries[at, _TIE], entries[at, _SLOT] = entry


@inlined
def _move(entries: Array, place: int, target: int) -> None:
    _write(entries, target, _entry(entries, place))


@inlined
def _sift(entries: Array, start: int, end: int, entry: tuple[int, int, int], gap: int) -> int:
    """Move the entries before `end` that are above `entry` up by `gap`, put it below them, and return the new end."""
    while end > start and not _is_below(entries, end - 1, entry[_VALUE], entry[_TIE]):
        end -= 1
        _move(entries, end, end + gap)
    _write(entries, end + gap - 1, entry)
    return end


@inlined
def _merge(entries: Array, start: int, middle: int, stop: int, spare: int) -> None:
    """Merge two neighbouring sorted runs. Only the entries in which they overlap are moved, by way of `spare`."""
    value, tie, _ = _entry(entries, middle - 1)
    overlap = _first_from(entries, middle, stop, value, tie, middle) - middle
    for offset in range(overlap):
        _move(entries, middle + offset, spare + offset)
    for gap in range(overlap, 0, -1):
        middle = _sift(entries, start, middle, _entry(entries, spare + gap - 1), gap)


@kernel((writes(np.int64, 2), POSITIONS, writes(np.int64)))
def _count_pending(groups: Array, codes: Array, touched: Array) -> tuple[int, int]:
    """Count each group's new entries. Returns how many groups it lists, and the room for those that must move."""
    listed = needed = 0
    for code in codes:
        touched[np.uint64(listed)] = code
        listed += groups[np.uint32(code), _PENDING] == 0
        groups[np.uint32(code), _PENDING] += 1
    for code in touched[:listed]:
        if groups[code, _STOP] + groups[code, _PENDING] > groups[code, _LIMIT]:
            needed += 2 * (groups[code, _STOP] - groups[code, _START]) + groups[code, _PENDING]
    return listed, needed


@kernel((*_MUTABLE, INT, INTS, POSITIONS, INTS, INTS, POSITIONS))
def _insert(
    groups: Array, entries: Array, top: int, touched: Array, codes: Array, values: Array, ties: Array, slots: Array
) -> None:
    """Append the entries to their groups, and merge sort them into place, which is linear if they are nearly sorted."""
    for code in touched:
        start, stop, pending = groups[code, _START], groups[code, _STOP], groups[code, _PENDING]
        if stop + pending > groups[code, _LIMIT]:
            for offset in range(stop - start):
                _move(entries, start + offset, top + offset)
            groups[code, _START], groups[code, _STOP] = top, top + stop - start
            top += 2 * (stop - start) + pending
            groups[code, _LIMIT] = top
    for position in range(len(codes)):
        prefetch(entries, groups[np.uint32(codes[min(position + 2 * _AHEAD, len(codes) - 1)]), _STOP])
        code = np.uint32(codes[position])
        _write(entries, groups[code, _STOP], (values[position], ties[position], np.int64(slots[position])))
        groups[code, _STOP] += 1
    for code in touched:
        start, stop = groups[code, _START], groups[code, _STOP]
        first, groups[code, _PENDING] = stop - groups[code, _PENDING], 0
        for place in range(first + 1, stop):
            _sift(entries, place - ((place - first) & (_FIRST_RUN - 1)), place, _entry(entries, place), 1)
        width = _FIRST_RUN
        while width < stop - first:
            for middle in range(first + width, stop, 2 * width):
                _merge(entries, middle - width, middle, min(middle + width, stop), top)
            width *= 2
        if first > start:
            _merge(entries, start, first, stop, top)


@kernel((*_MUTABLE, POSITIONS, INTS, INTS, writes(np.int64)))
def _remove(groups: Array, entries: Array, codes: Array, values: Array, ties: Array, edges: Array) -> None:
    """Blank the entries, then close the gaps from whichever end of the group is nearer."""
    for position in range(len(codes)):
        code = codes[position]
        start, stop = groups[code, _START], groups[code, _STOP]
        found = _first_from(entries, start, stop, values[position], ties[position], start)
        entries[found, _SLOT] = 0
        is_first = groups[code, _PENDING] == 0
        edges[code] = found if is_first else min(edges[code], found)
        groups[code, _PENDING] = max(groups[code, _PENDING], found + 1)
    for code in codes:
        lowest, highest = edges[code], groups[code, _PENDING] - 1
        if highest < 0:
            continue
        groups[code, _PENDING] = 0
        from_front = highest - groups[code, _START] < groups[code, _STOP] - lowest
        target, end, direction = (
            (highest, groups[code, _START] - 1, -1) if from_front else (lowest, groups[code, _STOP], 1)
        )
        for place in range(target, end, direction):
            if entries[place, _SLOT]:
                _move(entries, place, target)
                target += direction
        groups[code, _START if from_front else _STOP] = target + from_front


@kernel((*_MUTABLE, INT, INT))
def _cut_before(groups: Array, entries: Array, limit: int, last_kept_from: int) -> None:
    for code in range(len(groups)):
        start, stop = groups[code, _START], groups[code, _STOP]
        cut = _first_from(entries, start, stop, limit, LOWEST, stop)
        if cut > start and entries[cut - 1, _VALUE] >= last_kept_from:  # with the entries of the same value
            cut = _first_from(entries, start, cut, entries[cut - 1, _VALUE], LOWEST, cut)
        groups[code, _START] = cut


@kernel((*_MUTABLE, POSITIONS))
def _close_up(groups: Array, entries: Array, codes: Array) -> int:
    """Move the groups to the front, in the order that they lie in. Each keeps some of its room to grow."""
    top = 0
    for code in codes:
        start, length = groups[code, _START], groups[code, _STOP] - groups[code, _START]
        for offset in range(length):
            _move(entries, start + offset, top + offset)
        room = min(2 * length, groups[code, _LIMIT] - start)
        groups[code, _START], groups[code, _STOP], groups[code, _LIMIT] = top, top + length, top + room
        top += room
    return top


@kernel((*_FROZEN, writes(np.int64), POSITIONS, INTS, FLAG, FLAG, writes(np.int32), writes(np.int64)))
def _nearest(
    groups: Array,
    entries: Array,
    guesses: Array,
    codes: Array,
    values: Array,
    forward: bool,
    strict: bool,
    slots: Array,
    found: Array,
) -> None:
    """A group's values mostly come in order, so each search starts where its last one ended."""
    tie = HIGHEST if forward == strict else LOWEST
    for position in range(len(codes)):
        prefetch(entries, guesses[np.uint32(codes[min(position + _AHEAD, len(codes) - 1)])])
        code = np.uint32(codes[position])
        start, stop = groups[code, _START], groups[code, _STOP]
        guesses[code] = _first_from(entries, start, stop, values[position], tie, guesses[code])
        at = guesses[code] - (not forward)
        if start <= at < stop:
            slots[position], found[position] = entries[at, _SLOT], entries[at, _VALUE]
        else:
            slots[position], found[position] = 0, HIGHEST if forward else LOWEST


@kernel((*_FROZEN, POSITIONS, INTS, INTS, writes(np.int64), writes(np.int64)))
def _spans(groups: Array, entries: Array, codes: Array, lows: Array, highs: Array, starts: Array, stops: Array) -> None:
    for position in range(len(codes)):
        start, stop = groups[codes[position], _START], groups[codes[position], _STOP]
        starts[position] = _first_from(entries, start, stop, lows[position], LOWEST, stop)
        stops[position] = _first_from(entries, starts[position], stop, highs[position], HIGHEST, stop)


@kernel((reads(np.int64, 2), POSITIONS, writes(np.int64), writes(np.int64)))
def _extents(groups: Array, codes: Array, starts: Array, sizes: Array) -> None:
    for position in range(len(codes)):
        starts[position] = groups[codes[position], _START]
        sizes[position] = groups[codes[position], _STOP] - starts[position]


@kernel((reads(np.int64, 2), INTS, INTS, writes(np.int32)))
def _list_slots(entries: Array, starts: Array, sizes: Array, slots: Array) -> None:
    count = 0
    for position in range(len(starts)):
        for place in range(starts[position], starts[position] + sizes[position]):
            slots[count] = entries[place, _SLOT]
            count += 1


class SortedIndex:
    """Slots by group code, sorted by (value, tie). `tie` breaks ties, so it must be unique within its group."""

    def __init__(self) -> None:
        self._groups = np.zeros((2, 4), np.int64)
        self._scratch = np.zeros(2, np.int64)
        self._entries = np.zeros((64, 3), np.int64)
        self._top = self._compacted_top = 0

    def reserve(self, codes: int) -> None:
        if codes >= len(self._scratch):  # `_count_pending` needs a spare
            self._groups, self._scratch = grown(self._groups, codes + 1), grown(self._scratch, codes + 1)

    def insert(self, codes: Array, values: Array, ties: Array, slots: Array) -> None:
        if self._top > 2 * self._compacted_top + len(self._groups) + 1024:
            self._compact()
        touched = np.empty(min(len(codes), len(self._groups)), np.int64)
        listed, needed = _count_pending(self._groups, codes, touched)
        self._entries = grown(self._entries, self._top + needed + len(codes))
        _insert(self._groups, self._entries, self._top, touched[:listed], codes, values, ties, slots)
        self._top += needed

    def _compact(self) -> None:
        """Give back the ranges that groups have moved out of."""
        order = self._groups[:, _START].argsort().astype(np.int32)
        self._top = self._compacted_top = _close_up(self._groups, self._entries, order)

    def remove(self, codes: Array, values: Array, ties: Array) -> None:
        _remove(self._groups, self._entries, codes, values, ties, self._scratch)

    def remove_before(self, limit: int, last_kept_from: int) -> None:
        """Remove the entries below `limit`.

        The entries with a group's highest such value stay, if that is at least `last_kept_from`.
        """
        _cut_before(self._groups, self._entries, limit, last_kept_from)

    def nearest(self, codes: Array, values: Array, *, forward: bool, strict: bool) -> tuple[Array, Array]:
        """The slot and value of the last entry up to each value, or the first from it. Slot 0 is none."""
        slots, found = allocate(len(codes), np.int32), allocate(len(codes), np.int64)
        _nearest(self._groups, self._entries, self._scratch, codes, values, forward, strict, slots, found)
        return slots, found

    def between(self, codes: Array, lows: Array, highs: Array) -> Array:
        """The slots, once each, whose values lie in any of the closed ranges given for their group."""
        starts, stops = np.empty(len(codes), np.int64), np.empty(len(codes), np.int64)
        _spans(self._groups, self._entries, codes, lows, highs, starts, stops)
        occupied = starts < stops
        starts, stops = np.sort(starts[occupied]), np.sort(stops[occupied])
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return self._slots_in(starts, stops - starts)

    def members(self, codes: Array) -> Array:
        """The slots of distinct groups, one group after another."""
        return self._slots_in(*self._extents(codes))

    def sizes(self, codes: Array) -> Array:
        return self._extents(codes)[1]

    def _extents(self, codes: Array) -> tuple[Array, Array]:
        starts, sizes = np.empty((2, len(codes)), np.int64)
        _extents(self._groups, codes, starts, sizes)
        return starts, sizes

    def _slots_in(self, starts: Array, sizes: Array) -> Array:
        slots = np.empty(sizes.sum(), np.int32)
        _list_slots(self._entries, starts, sizes, slots)
        return slots

    def state_bytes(self) -> int:
        return self._groups.nbytes + self._scratch.nbytes + self._entries.nbytes
