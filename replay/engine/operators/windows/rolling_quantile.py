"""`rolling_median` and `rolling_quantile`."""

import numpy as np

from replay.engine.jit import FLAG, FLOAT, INT, INTS, MASK, POSITIONS, Array, allocate, is_valid, kernel, writes
from replay.engine.operators.windows.windowed import Windowed
from replay.engine.rows.column import Column
from replay.engine.state.heaps import ENTRY_FIELDS, HEAPS, KEY_FIELDS, QuantileSpec, add, add_null, quantile, remove
from replay.engine.state.rings import HEAD, TAIL, Rings, make_room, prefetch_rings, slide


@kernel((*HEAPS, INT, INT, FLOAT, FLAG, POSITIONS, INTS, INTS, MASK, writes(np.int64), writes(np.bool_)))
def _roll(
    keys: Array,
    entries: Array,
    links: Array,
    top: Array,
    first_row: int,
    width: int,
    q: float,
    is_real: bool,
    codes: Array,
    times: Array,
    values: Array,
    valid: Array,
    out: Array,
    out_valid: Array,
) -> int:
    """Returns the row at which it stopped for lack of room, or else the number of rows."""
    for row in range(first_row, len(codes)):
        prefetch_rings(keys, entries, codes, row)
        code = np.uint32(codes[row])
        if not make_room(keys, entries, top, code, True):
            return row
        head, tail = keys[code, HEAD], keys[code, TAIL]
        slide(keys, entries, code, times, row, width)
        for number in range(head, keys[code, HEAD]):
            remove(keys, entries, links, code, number)
        if is_valid(valid, row):
            add(keys, entries, links, code, tail, values[row], is_real)
        else:
            add_null(keys, links, code, tail)
        out[row], out_valid[row] = quantile(keys, entries, links, code, q, is_real)
    return len(codes)


class RollingQuantile(Windowed):
    def __init__(self, output: str, spec: QuantileSpec, width: int, *, uses_time: bool) -> None:
        super().__init__(
            output, spec.dtype, KEY_FIELDS, Rings(ENTRY_FIELDS + 1, moves_all=True), width, uses_time=uses_time
        )
        self._spec = spec

    def advance(self, codes: Array, times: Array, column: Column, *others: Column) -> Column:
        out, out_valid = allocate(len(codes), np.int64), allocate(len(codes), np.bool_)
        spec, rings = self._spec, self._rings
        given = self._width, spec.q, spec.is_real, codes, times, spec.bits(column), column.valid, out, out_valid

        def roll(row: int) -> int:
            return _roll(self.state, rings.entries, rings.entries.view(np.int32), rings.top, row, *given)  # type: ignore[no-any-return]

        self._run(roll, codes, times, out, out_valid)
        return spec.column(out, out_valid)
