"""A map from 64-bit ids to small slot numbers, which are used again once released."""

import numpy as np

from replay.engine.jit import (
    INT,
    INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    grown,
    inlined,
    kernel,
    mixed,
    positions,
    writes,
)

_MAP = (writes(np.int32), writes(np.int64))
_POOL = (writes(np.bool_), writes(np.int32), writes(np.int64))
_FREE_COUNT, _NEXT_UNUSED, _HIGHEST_ID = range(3)
# Ids mostly come in runs, so sixteen neighbours get neighbouring buckets, and a probe jumps over such a run.
_RUN_BITS, _PROBE_STRIDE = 4, 17
_PROBES_PER_BUCKET = pow(_PROBE_STRIDE, -1, 2**31)
"""Multiplying a distance in buckets by this gives it in probes, in any table whose size is a power of two."""


@inlined
def _home(wanted: int) -> int:
    return mixed(wanted >> _RUN_BITS, 0) + (wanted & (2**_RUN_BITS - 1))  # type: ignore[no-any-return]


@inlined
def _bucket_of(table: Array, ids: Array, wanted: int) -> int:
    bucket = np.uint64(_home(wanted) & (len(table) - 1))
    while table[bucket] and ids[np.uint32(table[bucket])] != wanted:
        bucket = np.uint64((np.int64(bucket) + _PROBE_STRIDE) & (len(table) - 1))
    return bucket  # type: ignore[return-value]


@kernel((*_MAP, INTS, writes(np.int32)))
def _find(table: Array, ids: Array, wanted: Array, slots: Array) -> None:
    for position in range(len(wanted)):
        slots[position] = table[_bucket_of(table, ids, wanted[position])]


@kernel((*_MAP, *_POOL, INTS, INT, writes(np.int32)))
def _assign(
    table: Array, ids: Array, in_use: Array, free: Array, counts: Array, wanted: Array, first: int, slots: Array
) -> int:
    """Assign slots from position `first` until there is no room, and return the position reached."""
    free_count, unused, highest, position = counts[_FREE_COUNT], counts[_NEXT_UNUSED], counts[_HIGHEST_ID], first
    while position < len(wanted) and (free_count or unused < len(ids)):
        each = wanted[np.uint64(position)]
        bucket = _bucket_of(table, ids, each) if len(table) else np.uint64(0)
        slot = np.uint32(table[bucket] if len(table) else 0)
        if slot == 0:
            if free_count:
                free_count -= 1
                slot = np.uint32(free[np.uint64(free_count)])
            else:
                slot, unused = np.uint32(unused), unused + 1
            ids[slot], in_use[slot], highest = each, True, max(highest, each)
            if len(table):
                table[bucket] = slot
        slots[np.uint64(position)] = slot
        position += 1
    counts[_FREE_COUNT], counts[_NEXT_UNUSED], counts[_HIGHEST_ID] = free_count, unused, highest
    return position


@kernel((*_MAP, *_POOL, POSITIONS))
def _release(table: Array, ids: Array, in_use: Array, free: Array, counts: Array, slots: Array) -> None:
    mask, free_count = len(table) - 1, np.uint64(counts[_FREE_COUNT])
    for position in range(len(slots)):
        slot = np.uint32(slots[position])
        if not in_use[slot]:
            continue
        in_use[slot], free[free_count] = False, slot
        free_count += np.uint64(1)
        if len(table) == 0:
            continue
        hole = np.int64(_bucket_of(table, ids, ids[slot]))
        bucket = (hole + _PROBE_STRIDE) & mask
        # Entries that probed past the hole move back into it, so no tombstones build up.
        while table[bucket]:
            from_home = (bucket - _home(ids[table[bucket]])) & mask
            if from_home * _PROBES_PER_BUCKET & mask >= ((bucket - hole) & mask) * _PROBES_PER_BUCKET & mask:
                table[hole], hole = table[bucket], bucket
            bucket = (bucket + _PROBE_STRIDE) & mask
        table[hole] = 0
    counts[_FREE_COUNT] = free_count


@kernel((*_MAP, POSITIONS))
def _rehash(table: Array, ids: Array, slots: Array) -> None:
    for slot in slots:
        table[_bucket_of(table, ids, ids[slot])] = slot


class Slots:
    """Slots start at 1; 0 stands for an id that has none."""

    def __init__(self, *, can_find: bool = True) -> None:
        """Without `can_find`, no id may be assigned twice or looked for, which saves the hash table."""
        self.ids = np.zeros(64, np.int64)
        """The id that holds each slot."""
        self._in_use = np.zeros(64, np.bool_)
        self._free = np.zeros(64, np.int32)
        self._counts = np.array([0, 1, -1], np.int64)
        self._table = np.zeros(4 * 64 * can_find, np.int32)
        self._arrays = self._table, self.ids, self._in_use, self._free, self._counts

    def __len__(self) -> int:
        return int(self._counts.item(_NEXT_UNUSED) - 1 - self._counts.item(_FREE_COUNT))

    @property
    def capacity(self) -> int:
        return len(self.ids)

    @property
    def highest_id(self) -> int:
        """No id that was ever assigned is higher."""
        return int(self._counts.item(_HIGHEST_ID))

    def in_use(self, most: int | None = None) -> Array:
        """The slots that are held; only the `most` with the highest ids, if given."""
        slots = self._in_use[: self._counts.item(_NEXT_UNUSED)].nonzero()[0]
        if most is not None and len(slots) > most:
            slots = slots[self.ids[slots].argpartition(-most)[-most:]]
        return slots.astype(np.int32)

    def find(self, ids: Array) -> Array:
        slots = np.empty(len(ids), np.int32)
        _find(self._table, self.ids, ids, slots)
        return slots

    def assign(self, ids: Array) -> Array:
        """Each id's slot, which is a free one if it had none."""
        slots, done = allocate(len(ids), np.int32), 0
        # Room is made as it runs out, so a large batch of a few distinct ids does not inflate the table.
        while (done := _assign(*self._arrays, ids, done, slots)) < len(ids):
            self._grow()
        return slots

    def release(self, slots: Array) -> None:
        _release(*self._arrays, slots)

    def keep_only(self, slots: Array) -> None:
        is_dropped = self._in_use.copy()
        is_dropped[slots] = False
        self.release(positions(is_dropped[: self._counts.item(_NEXT_UNUSED)]))

    def _grow(self) -> None:
        self.ids, self._in_use, self._free = (
            grown(array, 2 * len(array)) for array in (self.ids, self._in_use, self._free)
        )
        if len(self._table):
            self._table = grown(NO_POSITIONS, 4 * self.capacity)
            _rehash(self._table, self.ids, self.in_use())
        self._arrays = self._table, self.ids, self._in_use, self._free, self._counts

    def state_bytes(self) -> int:
        return self.ids.nbytes + self._in_use.nbytes + self._free.nbytes + self._table.nbytes
