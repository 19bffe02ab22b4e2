"""A hash table that numbers distinct values, and keeps its numbers from one batch to the next."""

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
    Array,
    allocate,
    grown,
    inlined,
    is_valid,
    kernel,
    mixed,
    prefetch,
    writes,
)
from replay.engine.parallel import SHARED_FROM_ROWS, in_parts
from replay.engine.rows.column import raw_values, to_arrow, validity

NULL_CODE = 1
"""Codes start here, which leaves 0 to mean "no row" in the arrays that they index."""

_INLINE_BYTES = 12
_VIEW = np.dtype(np.complex128)
_CODES_USED, _TEXT_USED, _ANY_MISSING = range(3)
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


@kernel(
    (INT, INT, INT, INTS, MASK, INTS, writes(np.int32), writes(np.int64, 2), *[writes(np.int64)] * 3, writes(np.int32))
)
def _encode(
    first_row: int,
    stop_row: int,
    mode: int,
    words: Array,
    valid: Array,
    buffers: Array,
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
    for row in range(np.uint64(first_row), np.uint64(stop_row)):
        if len(keys) > _CACHED_KEYS and np.int64(row) + 2 * _AHEAD < stop_row:
            far_low, far_high = _words_of(words, np.int64(row) + 2 * _AHEAD, is_view)
            near_low, near_high = _words_of(words, np.int64(row) + _AHEAD, is_view)
            prefetch(slots, mixed(far_low, far_high) & slot_mask)
            prefetch(keys, slots[mixed(near_low, near_high) & slot_mask])
        if mode == _FILL_IN and codes[row]:
            continue
        if not is_valid(valid, row):
            codes[row] = NULL_CODE
            continue
        low, high = _words_of(words, row, is_view)
        length = low & 0xFFFFFFFF
        address = text_words = 0
        if is_view and length > _INLINE_BYTES:
            address = buffers[high & 0xFFFFFFFF] + (high >> 32)
            text_words = (length + 7) // 8
            high = 0
            for index in range(text_words):
                high = (high ^ (high >> 29) ^ _text_word(address, length, index)) * 0x2545F4914F6CDD1D
        slot = mixed(low, high) & slot_mask
        while True:
            code = np.uint32(slots[np.uint64(slot)])
            if code == 0:
                if mode == _LOOK_UP:
                    used[_ANY_MISSING] = 1
                    break
                code = np.uint32(used[_CODES_USED])
                if code == len(keys) or used[_TEXT_USED] + text_words > len(text):
                    return np.int64(row)  # type: ignore[return-value]
                slots[slot], keys[code, 0], keys[code, 1], text_start[code] = (code, low, high, used[_TEXT_USED])
                for index in range(text_words):
                    text[used[_TEXT_USED] + index] = _text_word(address, length, index)
                used[_CODES_USED] += 1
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
    return stop_row


@kernel((writes(np.int64, 2), INT, writes(np.int32)))
def _rehash(keys: Array, codes_used: int, slots: Array) -> None:
    for code in range(NULL_CODE + 1, codes_used):
        ahead = min(code + 2 * _AHEAD, codes_used - 1)
        prefetch(slots, mixed(keys[ahead, 0], keys[ahead, 1]) & (len(slots) - 1))
        slot = mixed(keys[code, 0], keys[code, 1]) & (len(slots) - 1)
        while slots[slot]:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = code


class Dictionary:
    """Gives each distinct string, or each distinct integer, a code."""

    def __init__(self) -> None:
        self._keys = np.zeros((256, 2), np.int64)
        self._text_start = np.zeros(256, np.int64)
        self._text = np.zeros(256, np.int64)
        self._used = np.array([NULL_CODE + 1, 0, 0], np.int64)
        self._slots = self._empty_slots()
        self.size = NULL_CODE + 1
        """One more than the highest code."""

    def encode_integers(self, integers: Array, valid: Array = ALL_VALID) -> Array:
        return self._encode(integers, len(integers), valid, NO_INTS)

    def encode_views(self, views: Array, valid: Array) -> Array:
        return self._encode(views.view(np.int64), len(views), valid, NO_INTS)

    def encode_strings(self, strings: pl.Series) -> Array:
        array = to_arrow(strings)
        buffers = np.array([buffer.address for buffer in array.buffers()[2:]], np.int64)
        return self._encode(raw_values(array, _VIEW).view(np.int64), len(array), validity(array), buffers)

    def _encode(self, words: Array, length: int, valid: Array, buffers: Array) -> Array:
        codes = allocate(length, np.int32)

        def run(start: int, stop: int, mode: int) -> None:
            while True:
                state = self._slots, self._keys, self._text_start, self._text, self._used
                start = _encode(start, stop, mode, words, valid, buffers, *state, codes)
                self.size = self._used.item(_CODES_USED)
                if start == stop:
                    return
                self._grow()

        if length < _LEARNT_FROM_ROWS + SHARED_FROM_ROWS:
            run(0, length, _ADD)
            return codes
        # The first rows hold nearly all the keys, which leaves the rest little but looking up.
        run(0, _LEARNT_FROM_ROWS, _ADD)
        self._used[_ANY_MISSING] = 0
        in_parts(partial(run, mode=_LOOK_UP), _LEARNT_FROM_ROWS, length)
        if self._used[_ANY_MISSING]:
            run(_LEARNT_FROM_ROWS, length, _FILL_IN)
        return codes

    def _grow(self) -> None:
        if self.size < len(self._keys):
            self._text = grown(self._text, len(self._text) + 1)
            return
        self._keys = grown(self._keys, self.size + 1)
        self._text_start = grown(self._text_start, self.size + 1)
        self._slots = self._empty_slots()
        _rehash(self._keys, self.size, self._slots)

    def _empty_slots(self) -> Array:
        # A collision costs a mispredicted branch, so the table stays sparse while it fits the cache.
        return grown(NO_POSITIONS, len(self._keys) * (16 if len(self._keys) <= _CACHED_KEYS else 2))

    def state_bytes(self) -> int:
        return self._keys.nbytes + self._text_start.nbytes + self._text.nbytes + self._slots.nbytes
