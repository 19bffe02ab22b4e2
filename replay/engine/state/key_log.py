"""Rows in order of time, each linked to its key's row before, so that a key's latest rows need no search."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from replay.engine.jit import (
    INT,
    INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    kernel,
    writes,
)
from replay.engine.rows.batch import Batch
from replay.engine.state.group_state import Undo
from replay.engine.state.store import RowStore

_SPARE_ROWS = 1024


@kernel((POSITIONS, INT, writes(np.int32), writes(np.int32)))
def _link(codes: Array, first: int, latest: Array, earlier: Array) -> None:
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        earlier[np.uint64(first + row)], latest[code] = latest[code], first + row


@kernel((POSITIONS, POSITIONS, INTS, POSITIONS, INTS, INTS, *[writes(np.int32)] * 6))
def _walk(
    latest: Array,
    earlier: Array,
    times: Array,
    codes: Array,
    lows: Array,
    highs: Array,
    latest_window: Array,
    earlier_window: Array,
    slots: Array,
    places: Array,
    starts: Array,
    stops: Array,
) -> int:
    """Go back through each key's windows and rows together. Returns how many rows it has listed in `slots`.

    Windows are linked as rows are, and numbered from 1. `latest_window` is left all zero.
    """
    listed = place = 0
    for code in codes:
        window, slot, start = np.uint32(latest_window[code]), np.uint32(latest[code]), listed
        latest_window[code] = 0
        while window:
            low, high = lows[window - 1], highs[window - 1]
            while start < listed and times[np.uint32(slots[start])] > high:
                start += 1
            while slot and times[slot] > low:
                slots[listed] = slot
                listed += times[slot] <= high
                slot = np.uint32(earlier[slot])
            places[window - 1], starts[place], stops[place] = place, start, listed
            place, window = place + 1, np.uint32(earlier_window[window])
    return listed


class Windows(NamedTuple):
    """Ranges of `slots`. Neither `starts` nor `stops` ever falls, and within a range the latest row comes first."""

    slots: Array
    starts: Array
    stops: Array
    places: Array
    """Which range belongs to each window, in the order in which those were asked for."""


class KeyLog:
    """Rows lie in `store`, in slots that count up from 1."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self.store = RowStore(schema)
        self._times, self._codes, self._earlier = np.zeros(1, np.int64), np.zeros(1, np.int32), np.zeros(1, np.int32)
        self._latest = self._latest_window = NO_POSITIONS
        self._top, self._drop_at = 1, _SPARE_ROWS

    def reserve(self, keys: int) -> None:
        self._latest, self._latest_window = grown(self._latest, keys), grown(self._latest_window, keys)

    def append(self, rows: Batch, codes: Array, times: Array) -> None:
        """Add rows that are no earlier than any before."""
        first, top = self._top, self._top + rows.length
        if top > len(self._times):
            self._times, self._codes, self._earlier = (
                grown(each, top) for each in (self._times, self._codes, self._earlier)
            )
            self.store.reserve(top)
        self._times[first:top], self._codes[first:top], self._top = times, codes, top
        _link(codes, first, self._latest, self._earlier)
        self.store.put(np.arange(first, top, dtype=np.int32), rows, first_positions(rows.length))

    def checkpoint(self, codes: Array) -> Undo:
        """A function that takes back the rows of these keys that are appended from now on."""
        top, latest = self._top, self._latest[codes]

        def undo() -> None:
            self._top, self._latest[codes] = top, latest

        return undo

    def windows(self, codes: Array, lows: Array, highs: Array) -> Windows:
        """The rows of each key in `(low, high]`. Neither the lows nor the highs may fall. Code 0 has no rows."""
        earlier_window, places, starts, stops = allocate(4 * (len(codes) + 1), np.int32).reshape(4, -1)
        slots = allocate(self._top, np.int32)
        _link(codes, 1, self._latest_window, earlier_window)
        log, links = (self._latest, self._earlier, self._times), (self._latest_window, earlier_window)
        listed = _walk(*log, codes, lows, highs, *links, slots, places, starts, stops)
        return Windows(slots[:listed], starts[:-1], stops[:-1], places[:-1])

    @property
    def is_due_to_drop(self) -> bool:
        """Dropping moves the other rows, so it waits until the log has doubled."""
        return self._top > self._drop_at

    def drop_through(self, time: int) -> None:
        top = self._top
        dropped = int(self._times[1:top].searchsorted(time, "right"))
        if dropped:
            self._latest[:] = 0
            codes, self._top = self._codes[dropped + 1 : top].copy(), 1
            rows = self.store.take(np.arange(dropped + 1, top, dtype=np.int32))
            self.append(rows, codes, self._times[dropped + 1 : top].copy())
        self._drop_at = 2 * self._top + len(self._latest) // 16 + _SPARE_ROWS

    def keys_in_use(self) -> Array:
        return self._codes[1 : self._top]

    def state_bytes(self) -> int:
        arrays = self._times, self._codes, self._earlier, self._latest, self._latest_window
        return self.store.state_bytes() + sum(each.nbytes for each in arrays)
