"""`median` and `quantile` as aggregates. A group's values are a queue, so that the latest can be taken back."""

import numpy as np
import polars as pl

from replay.engine.jit import FLAG, FLOAT, INT, INTS, MASK, POSITIONS, Array, allocate, is_valid, kernel, writes
from replay.engine.operators.groups.accumulators import Accumulator
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.engine.state.group_state import Undo
from replay.engine.state.heaps import (
    ENTRY_FIELDS,
    HEAPS,
    KEY_FIELDS,
    QuantileSpec,
    add,
    add_null,
    balance,
    quantile,
    remove,
)
from replay.engine.state.rings import HEAD, SIZE, TAIL, Rings, make_room, prefetch_rings
from replay.formulas import Call


@kernel((*HEAPS, INT, POSITIONS, INTS, MASK, FLOAT, FLAG))
def _add_rows(
    keys: Array,
    entries: Array,
    links: Array,
    top: Array,
    first_row: int,
    groups: Array,
    values: Array,
    valid: Array,
    q: float,
    is_real: bool,
) -> int:
    """Returns the row at which it stopped for lack of room, or else the number of rows."""
    for row in range(first_row, len(groups)):
        prefetch_rings(keys, entries, groups, row)
        if is_valid(valid, row):
            group = np.uint32(groups[row])
            if not make_room(keys, entries, top, group, True):
                return row
            add(keys, entries, links, group, keys[group, TAIL], values[row], is_real)
            count = keys[group, TAIL] = keys[group, TAIL] + 1
            if count & (count - 1) == 0:  # heaps that are roughly in balance send most values to the right one
                balance(keys, entries, links, group, q)
    return len(groups)


@kernel((*HEAPS[:3], POSITIONS, INTS))
def _take_back(keys: Array, entries: Array, links: Array, groups: Array, counts: Array) -> None:
    for position, group in enumerate(groups):
        while keys[group, TAIL] > counts[position]:
            keys[group, TAIL] -= 1
            remove(keys, entries, links, group, keys[group, TAIL])


@kernel((*HEAPS[:3], POSITIONS, FLOAT, FLAG, writes(np.int64), writes(np.bool_)))
def _read(
    keys: Array, entries: Array, links: Array, groups: Array, q: float, is_real: bool, out: Array, valid: Array
) -> None:
    for position, group in enumerate(groups):
        out[position], valid[position] = quantile(keys, entries, links, group, q, is_real)


@kernel((*HEAPS[:3], INTS, MASK, POSITIONS, POSITIONS, FLOAT, FLAG, writes(np.int64), writes(np.bool_)))
def _slide(
    keys: Array,
    entries: Array,
    links: Array,
    values: Array,
    valid: Array,
    starts: Array,
    stops: Array,
    q: float,
    is_real: bool,
    out: Array,
    out_valid: Array,
) -> None:
    """Each window in turn is the queue of one key, whose ring holds the longest."""
    start = stop = 0
    for window in range(len(starts)):
        if starts[window] >= stop:
            start = stop = starts[window]
            keys[0, HEAD:] = 0
        for row in range(start, starts[window]):
            remove(keys, entries, links, 0, row)
        for row in range(stop, stops[window]):
            if is_valid(valid, row):
                add(keys, entries, links, 0, row, values[row], is_real)
            else:
                add_null(keys, links, 0, row)
        start, stop = starts[window], stops[window]
        out[window], out_valid[window] = quantile(keys, entries, links, 0, q, is_real)


class Quantile(Accumulator):
    def __init__(self, call: Call, name: str, dtype: pl.DataType) -> None:
        self._spec = QuantileSpec(call, dtype)
        super().__init__(call, self._spec.dtype, np.int64, KEY_FIELDS, name)
        self._rings = Rings(ENTRY_FIELDS, moves_all=True)

    def _heaps(self) -> tuple[Array, Array, Array]:
        return self.state, self._rings.entries, self._rings.entries.view(np.int32)

    def fold(self, groups: Array, rows: Batch) -> None:
        column, row = rows.column(self.inputs[0]), 0
        given = groups, self._spec.bits(column), column.valid, self._spec.q, self._spec.is_real
        while (row := _add_rows(*self._heaps(), self._rings.top, row, *given)) < len(groups):
            self._rings.compact(self.state)

    def finish(self, groups: Array) -> Column:
        out, valid = allocate(len(groups), np.int64), allocate(len(groups), np.bool_)
        _read(*self._heaps(), groups, self._spec.q, self._spec.is_real, out, valid)
        return self._spec.column(out, valid)

    def of_windows(self, rows: Batch, starts: Array, stops: Array) -> Column:
        """The quantile of each range of the rows. Neither `starts` nor `stops` may fall."""
        keys, column = np.zeros((1, KEY_FIELDS), np.int64), rows.column(self.inputs[0])
        size = keys[0, SIZE] = 1 << int((stops - starts).max()).bit_length()
        entries = np.empty((size, ENTRY_FIELDS), np.int64)
        out, valid = allocate(len(starts), np.int64), allocate(len(starts), np.bool_)
        given = self._spec.bits(column), column.valid, starts, stops, self._spec.q, self._spec.is_real
        _slide(keys, entries, entries.view(np.int32), *given, out, valid)
        return self._spec.column(out, valid)

    def checkpoint(self, groups: Array) -> Undo:
        counts = self.state[groups, TAIL]
        return lambda: _take_back(*self._heaps(), groups, counts)

    def state_bytes(self) -> int:
        return super().state_bytes() + self._rings.state_bytes()
