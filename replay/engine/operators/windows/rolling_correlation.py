"""`rolling_corr`, on the same two stacks as the functions in `rolling.py`."""

import numpy as np
import polars as pl

from replay.engine.jit import FLOATS, INT, INTS, MASK, POSITIONS, Array, allocate, is_valid, kernel, writes
from replay.engine.operators.windows.windowed import Windowed
from replay.engine.rows.column import Column
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE
from replay.engine.state.moments import MOMENTS, combined, correlation, loaded, of_pair, store
from replay.engine.state.rings import BASE, HEAD, SIZE, TAIL, Rings, make_room, prefetch_rings, slide

# After its ring's fields, a key has the number of the newer stack's first entry, and that stack's moments.
_MIDDLE, _NEWER = 4, 5
_RINGS = (INT_STATE, INT_STATE, FLOAT_STATE, FLOAT_STATE, writes(np.int64))


@kernel((*_RINGS, INT, INT, POSITIONS, INTS, FLOATS, MASK, FLOATS, MASK, writes(np.float64), writes(np.bool_)))
def _roll(
    keys: Array,
    entries: Array,
    typed_keys: Array,
    typed_entries: Array,
    top: Array,
    first_row: int,
    width: int,
    codes: Array,
    times: Array,
    xs: Array,
    x_valid: Array,
    ys: Array,
    y_valid: Array,
    out: Array,
    out_valid: Array,
) -> int:
    """Returns the row at which it stopped for lack of room, or else the number of rows."""
    for row in range(first_row, len(codes)):
        prefetch_rings(keys, entries, codes, row)
        code = np.uint32(codes[row])
        if not make_room(keys, entries, top, code, False):
            return row
        pair = of_pair(xs[row], ys[row], is_valid(x_valid, row) and is_valid(y_valid, row))
        store(typed_entries, slide(keys, entries, code, times, row, width), 0, pair)
        base, mask, head, tail = keys[code, BASE], keys[code, SIZE] - 1, keys[code, HEAD], keys[code, TAIL]
        if head > keys[code, _MIDDLE]:
            total = pair
            for number in range(tail - 2, head - 1, -1):
                entry = np.uint64(base + (number & mask))
                total = combined(total, loaded(typed_entries, entry, 0))
                store(typed_entries, entry, 0, total)
            keys[code, _MIDDLE], typed_keys[code, _NEWER] = tail, 0
        else:
            total = combined(loaded(typed_keys, code, _NEWER), pair)
            store(typed_keys, code, _NEWER, total)
            if head < keys[code, _MIDDLE]:
                total = combined(total, loaded(typed_entries, np.uint64(base + (head & mask)), 0))
        out[row], out_valid[row] = correlation(total), total[0] > 1
    return len(codes)


class RollingCorrelation(Windowed):
    def __init__(self, output: str, dtype: pl.DataType, width: int, *, uses_time: bool) -> None:
        super().__init__(
            output, dtype, _NEWER + MOMENTS, Rings(MOMENTS + 1, moves_all=False), width, uses_time=uses_time
        )

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, out_valid, rings = allocate(len(codes), np.float64), allocate(len(codes), np.bool_), self._rings
        pairs = column.numbers(np.float64), column.valid, others[0].numbers(np.float64), others[0].valid

        def roll(row: int) -> int:
            state = self.state, rings.entries, self.state.view(np.float64), rings.entries.view(np.float64), rings.top
            return _roll(*state, row, self._width, codes, times, *pairs, out, out_valid)  # type: ignore[no-any-return]

        self._run(roll, codes, times, out, out_valid)
        return self._columns.of(out, out_valid)
