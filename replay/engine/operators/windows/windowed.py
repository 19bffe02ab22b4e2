"""What the rolling functions share: a queue of each key's rows within a window of time or of rows."""

from collections.abc import Callable

import numpy as np
import polars as pl

from replay.engine.jit import INTS, NO_POSITIONS, POSITIONS, Array, grown, kernel, positions, writes
from replay.engine.operators.windows.running import Running
from replay.engine.state.group_state import Undo
from replay.engine.state.rings import BASE, SIZE, TAIL, TIME, Rings


@kernel((POSITIONS, INTS, writes(np.int32), writes(np.int64), writes(np.bool_)))
def _share_ties(codes: Array, times: Array, last_row: Array, out: Array, out_valid: Array) -> None:
    """Rows of one key at one time have one window, which is complete at the last of them."""
    stop = len(codes)
    while stop:
        start = stop - 1
        while start and times[start - 1] == times[start]:
            start -= 1
        if stop - start > 1:
            for row in range(start, stop):
                last_row[codes[row]] = row
            for row in range(start, stop):
                out[row], out_valid[row] = out[last_row[codes[row]]], out_valid[last_row[codes[row]]]
        stop = start


class Windowed(Running):
    """The window is (time - width, time], in ticks of the time column or in rows."""

    def __init__(
        self, output: str, dtype: pl.DataType, key_fields: int, rings: Rings, width: int, *, uses_time: bool
    ) -> None:
        super().__init__(output, dtype, np.int64, key_fields)
        self.uses_time, self._rings, self._width = uses_time, rings, width
        self._last_row = NO_POSITIONS

    def _run(self, roll: Callable[[int], int], codes: Array, times: Array, out: Array, out_valid: Array) -> None:
        """`roll` fills in the results from a row on, and returns the row at which the rings ran out of room."""
        row = 0
        while (row := roll(row)) < len(codes):
            self._rings.grow()
        if self.uses_time:
            self._last_row = grown(self._last_row, len(self.state))
            _share_ties(codes, times, self._last_row, out.view(np.int64), out_valid)

    def checkpoint(self, groups: Array) -> Undo:
        """Until the undo, these keys use copies of their rings, so that the originals stay as they are."""
        restore_state = super().checkpoint(groups)
        top = self._rings.copy_to_top(self.state, groups)

        def undo() -> None:
            restore_state()
            self._rings.top[0] = top

        return undo

    def drop_expired(self) -> Array:
        """Forget the keys whose time window no later row can reach, and return the others."""
        keys = positions(self.state[:, SIZE] > 0)
        if not len(keys):
            return NO_POSITIONS
        base, size, tail = (self.state[keys, field] for field in (BASE, SIZE, TAIL))
        newest = self._rings.entries[base + ((tail - 1) & (size - 1)), TIME]
        is_expired = (newest.max() - newest).view(np.uint64) >= self._width
        self.clear(keys[is_expired])
        self._rings.compact(self.state)
        return keys[~is_expired]  # type: ignore[no-any-return]

    def state_bytes(self) -> int:
        return super().state_bytes() + self._rings.state_bytes()
