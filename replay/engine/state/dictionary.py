"""A hash table that numbers distinct values, and keeps its numbers from one batch to the next.

Codes that are given up are used again, so keys that never repeat need not make it grow.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import polars as pl

from replay.engine.jit import (
    ALL_VALID,
    INT,
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    grown,
    inlined,
    is_valid,
    kernel,
    mixed,
    new_positions,
    positions,
    prefetch,
    writes,
)
from replay.engine.parallel import SHARED_FROM_ROWS, in_parallel
from replay.engine.rows.column import raw_values, to_arrow, validity

NULL_CODE = 1
"""Codes start here, which leaves 0 to mean "no row" in the arrays that they index."""

_INLINE_BYTES, _SCRAMBLE = 12, 0x2545F4914F6CDD1D
_VIEW = np.dtype(np.complex128)
_CODES_USED, _TEXT_USED, _ANY_MISSING, _CODES_FREE = range(4)
_CROWDED_FROM_CODES = 1 << 17
_ADD, _LOOK_UP, _FILL_IN = range(3)
"""Modes: add unknown values; give them 0, which threads can do side by side; add those that were given 0."""
_LEARNT_FROM_ROWS = 100_000
_CACHED_KEYS, _AHEAD = 16_384, 8


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _word_at(_typing_context: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(INT).as_pointer()), align=1)

    return INT(INT), generate


@inlined
def _text_word(address: int, length: int, index: int) -> Any:
    # The last word overlaps the one before it, so nothing past the string's end is read.
    return _word_at(address + min(8 * index, length - 8))


@inlined
def _words_of(words: Array, row: int, is_view: bool) -> tuple[int, int]:
    row = np.uint64(row)  # type: ignore[assignment]
    return (words[row + row], words[row + row + np.uint64(1)]) if is_view else (words[row], 0)


@inlined
def _skip_known(row: Any, stop: Any, words: Array, is_view: bool, slots: Array, keys: Array, codes: Array) -> Any:
    """Give codes up to the first unknown value. On its own, this loop keeps all it needs in registers."""
    while row < stop:
        low, high = _words_of(words, row, is_view)
        slot = mixed(low, high) & (len(slots) - 1)
        code = np.uint32(slots[np.uint64(slot)])
        while (keys[code, 0] ^ low) | (keys[code, 1] ^ high):
            if code == 0:
                return row
            slot = (slot + 1) & (len(slots) - 1)
            code = np.uint32(slots[np.uint64(slot)])
        codes[row] = code
        row += np.uint64(1)
    return row


@kernel(
    (
        INT,
        INT,
        INT,
        INTS,
        MASK,
        INTS,
        POSITIONS,
        writes(np.int32),
        writes(np.int64, 2),
        *[writes(np.int64)] * 3,
        writes(np.int32),
    )
)
def _encode(
    first_row: int,
    stop_row: int,
    mode: int,
    words: Array,
    valid: Array,
    buffers: Array,
    free: Array,
    slots: Array,
    keys: Array,
    text_start: Array,
    text: Array,
    used: Array,
    codes: Array,
) -> int:
    """Encode rows of one word, or of two (an Arrow string view). Stops at a row that needs more room."""
    is_view = len(words) > len(codes)
    slot_mask = len(slots) - 1
    row, stop = np.uint64(first_row), np.uint64(stop_row)
    may_skip = len(keys) <= _CACHED_KEYS and len(valid) == 0 and len(buffers) == 0
    while row < stop:
        if may_skip:
            row = _skip_known(row, stop, words, is_view, slots, keys, codes)
            if row == stop:
                break
        if len(keys) > _CACHED_KEYS and np.int64(row) + 2 * _AHEAD < stop_row:
            far_low, far_high = _words_of(words, np.int64(row) + 2 * _AHEAD, is_view)
            near_low, near_high = _words_of(words, np.int64(row) + _AHEAD, is_view)
            prefetch(slots, mixed(far_low, far_high) & slot_mask)
            prefetch(keys, slots[mixed(near_low, near_high) & slot_mask])
        if mode == _FILL_IN and codes[row]:
            row += np.uint64(1)
            continue
        if not is_valid(valid, row):
            codes[row] = NULL_CODE
            row += np.uint64(1)
            continue
        low, high = _words_of(words, row, is_view)
        length = low & 0xFFFFFFFF
        address = text_words = 0
        if is_view and length > _INLINE_BYTES:
            address = buffers[high & 0xFFFFFFFF] + (high >> 32)
            text_words = (length + 7) // 8
            high = 0
            for index in range(text_words):
                high = (high ^ (high >> 29) ^ _text_word(address, length, index)) * _SCRAMBLE
        slot = mixed(low, high) & slot_mask
        while True:
            code = np.uint32(slots[np.uint64(slot)])
            if code == 0:
                if mode == _LOOK_UP:
                    used[_ANY_MISSING] = 1
                    break
                is_reused = used[_CODES_FREE] > 0
                code = np.uint32(free[used[_CODES_FREE] - 1] if is_reused else used[_CODES_USED])
                if code == len(keys) or used[_TEXT_USED] + text_words > len(text):
                    return np.int64(row)  # type: ignore[return-value]
                slots[slot], keys[code, 0], keys[code, 1], text_start[code] = (code, low, high, used[_TEXT_USED])
                for index in range(text_words):
                    text[used[_TEXT_USED] + index] = _text_word(address, length, index)
                used[_CODES_USED] += not is_reused
                used[_CODES_FREE] -= is_reused
                used[_TEXT_USED] += text_words
                break
            if keys[code, 0] == low and keys[code, 1] == high:
                difference = 0
                for index in range(text_words):
                    difference |= text[text_start[code] + index] ^ _text_word(address, length, index)
                if difference == 0:
                    break
            slot = (slot + 1) & slot_mask
        codes[row] = code
        row += np.uint64(1)
    return stop_row


@kernel((POSITIONS, writes(np.int64, 2), writes(np.int64), INTS, writes(np.int64)))
def _copy_text(codes: Array, keys: Array, text_start: Array, text: Array, copy: Array) -> int:
    """Move the long strings of these codes to the front of `copy`, and return the words that they take."""
    used = 0
    for code in codes:
        length = keys[code, 0] & 0xFFFFFFFF
        words = (length + 7) // 8 if length > _INLINE_BYTES else 0
        for index in range(words):
            copy[used + index] = text[text_start[code] + index]
        text_start[code] = used
        used += words
    return used


@kernel((writes(np.int64, 2), POSITIONS, writes(np.int32)))
def _rehash(keys: Array, codes: Array, slots: Array) -> None:
    for position, code in enumerate(codes):
        ahead = codes[min(position + 2 * _AHEAD, len(codes) - 1)]
        prefetch(slots, mixed(keys[ahead, 0], keys[ahead, 1]) & (len(slots) - 1))
        slot = mixed(keys[code, 0], keys[code, 1]) & (len(slots) - 1)
        while slots[slot]:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = code


def hash_pairs(one: Array, other: Array) -> Array:
    return (one ^ other * _SCRAMBLE) * _SCRAMBLE  # type: ignore[no-any-return]


class Dictionary:
    """Gives each distinct string, or each distinct integer, a code."""

    def __init__(self) -> None:
        self._keys = np.zeros((256, 2), np.int64)
        self._keys[0, 1] = 1  # no value has these words, so an empty slot matches none
        self._text_start = np.zeros(256, np.int64)
        self._text = np.zeros(256, np.int64)
        self._used = np.array([NULL_CODE + 1, 0, 1, 0], np.int64)
        self._slots = self._empty_slots()
        self.size = NULL_CODE + 1
        """One more than the highest code."""
        self._free, self._crowded_from = NO_POSITIONS, _CROWDED_FROM_CODES

    def __len__(self) -> int:
        return int(self.size - self._used.item(_CODES_FREE))

    @property
    def is_crowded(self) -> bool:
        """Whether enough codes were added since the last `keep` to pay for another."""
        return self.size >= self._crowded_from and len(self) >= self._crowded_from  # the first test is cheaper

    def keep(self, codes: Array) -> None:
        """Give up all codes but these, which may repeat. A value that comes back may get another code."""
        is_kept = np.zeros(self.size, np.bool_)
        is_kept[codes] = True
        kept, self._free = (positions(each[NULL_CODE + 1 :]) + (NULL_CODE + 1) for each in (is_kept, ~is_kept))
        self._used[_CODES_FREE] = len(self._free)
        self._crowded_from = max(2 * len(kept), self.size // 2, _CROWDED_FROM_CODES)
        if self._used[_TEXT_USED]:
            old_text, self._text = self._text, grown(NO_INTS, len(self._text))
            self._used[_TEXT_USED] = _copy_text(kept, self._keys, self._text_start, old_text, self._text)
        self._slots.fill(0)
        _rehash(self._keys, kept, self._slots)

    def codes(self) -> Array:
        """All that stand for a value."""
        is_used = np.arange(self.size) > NULL_CODE
        is_used[self._free[: self._used[_CODES_FREE]]] = False
        return positions(is_used)

    def hashes(self, codes: Array) -> Array:
        """Of the values that were given these codes."""
        return hash_pairs(self._keys[codes, 0], self._keys[codes, 1])

    def integers(self, codes: Array) -> Array:
        """The integers that were given these codes."""
        return self._keys[codes, 0]  # type: ignore[no-any-return]

    def encode_integers(self, integers: Array, valid: Array = ALL_VALID) -> Array:
        return self._encode(integers, len(integers), valid, NO_INTS)

    def encode_views(self, views: Array, valid: Array) -> Array:
        return self._encode(views.view(np.int64), len(views), valid, NO_INTS)

    def encode_strings(self, strings: pl.Series) -> Array:
        array = to_arrow(strings)
        buffers = np.array([buffer.address for buffer in array.buffers()[2:]], np.int64)
        return self._encode(raw_values(array, _VIEW).view(np.int64), len(array), validity(array), buffers)

    def _encode(self, words: Array, length: int, valid: Array, buffers: Array) -> Array:
        codes = new_positions(length)

        def run(start: int, stop: int, mode: int) -> None:
            while True:
                state = self._free, self._slots, self._keys, self._text_start, self._text, self._used
                start = _encode(start, stop, mode, words, valid, buffers, *state, codes)
                self.size = self._used.item(_CODES_USED)
                if start == stop:
                    return
                self._grow()

        # While keys are still new, the first rows usually hold nearly all. The rest are looked up on several threads.
        learnt = _LEARNT_FROM_ROWS if length >= SHARED_FROM_ROWS and self._used[_ANY_MISSING] else 0
        if length < learnt + SHARED_FROM_ROWS:
            run(0, length, _ADD)
            return codes
        run(0, learnt, _ADD)
        self._used[_ANY_MISSING] = 0
        in_parallel(partial(run, mode=_LOOK_UP), learnt, length)
        if self._used[_ANY_MISSING]:
            run(learnt, length, _FILL_IN)
        return codes

    def _grow(self) -> None:
        if self.size < len(self._keys) or self._used[_CODES_FREE]:
            self._text = grown(self._text, len(self._text) + 1)
            return
        self._keys = grown(self._keys, self.size + 1)
        self._text_start = grown(self._text_start, self.size + 1)
        self._slots = self._empty_slots()
        _rehash(self._keys, np.arange(NULL_CODE + 1, self.size, dtype=np.int32), self._slots)

    def _empty_slots(self) -> Array:
        # A collision costs a mispredicted branch, so the table stays sparse while it fits the cache.
        return grown(NO_POSITIONS, len(self._keys) * (16 if len(self._keys) <= _CACHED_KEYS else 2))

    def state_bytes(self) -> int:
        return self._keys.nbytes + self._text_start.nbytes + self._text.nbytes + self._slots.nbytes
