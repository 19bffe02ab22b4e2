"""`median` and `quantile` as aggregates. A group's values are a queue, so that the latest can be taken back.

Most groups, such as a quiet symbol's bars, stay small. Their values lie in the order that they came, and are sorted
aside when a result is asked for. A group that outgrows that moves its values into heaps.
"""

import math
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import (
    FLAG,
    FLOAT,
    INT,
    INTS,
    MASK,
    POSITIONS,
    Array,
    allocate,
    inlined,
    is_valid,
    kernel,
    writes,
)
from replay.engine.operators.groups.accumulators import Accumulator
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.engine.state.group_state import Undo
from replay.engine.state.heaps import (
    ENTRY_FIELDS,
    HEAPS,
    KEY_FIELDS,
    VALUE,
    QuantileSpec,
    add,
    add_null,
    balance,
    held,
    interpolated,
    ordered,
    quantile,
    remove,
)
from replay.engine.state.rings import BASE, HEAD, SIZE, TAIL, Rings, make_room, prefetch_rings
from replay.formulas import Call

_MOST_UNORDERED = 32
"""A power of two, so that such a group fills its ring, and the lower heap gets the half that doubling adds."""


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
            base, count, in_heaps = keys[group, BASE], keys[group, TAIL], held(keys, group)
            keys[group, TAIL], latest = count + 1, ordered(values[row], is_real)
            if count < _MOST_UNORDERED and not in_heaps:
                entries[np.uint64(base + count), VALUE] = latest
                continue
            for number in range(in_heaps, count + 1):
                value = latest if number == count else entries[np.uint64(base + number), VALUE]
                add(keys, entries, links, group, number, value, False)
                if number & (number + 1) == 0:  # heaps that are roughly in balance send most values to the right one
                    balance(keys, entries, links, group, q)
    return len(groups)


@kernel((*HEAPS[:3], POSITIONS, INTS))
def _take_back(keys: Array, entries: Array, links: Array, groups: Array, counts: Array) -> None:
    for position, group in enumerate(groups):
        while keys[group, TAIL] > counts[position]:
            keys[group, TAIL] -= 1
            if held(keys, group):
                remove(keys, entries, links, group, keys[group, TAIL])


@inlined
def _of_unordered(entries: Array, base: int, count: int, q: float, is_real: bool, aside: Array) -> Any:
    for number in range(count):
        value = entries[np.uint64(base + number), VALUE]
        for rank in range(number):  # an insertion sort with no branch to mispredict
            aside[np.uint64(rank)], value = min(aside[np.uint64(rank)], value), max(aside[np.uint64(rank)], value)
        aside[np.uint64(number)] = value
    place = (count - 1) * q
    return interpolated(aside[int(place)], aside[math.ceil(place)], place - int(place), is_real)


@kernel((*HEAPS[:3], POSITIONS, FLOAT, FLAG, writes(np.int64), writes(np.int64), writes(np.bool_)))
def _read(
    keys: Array,
    entries: Array,
    links: Array,
    groups: Array,
    q: float,
    is_real: bool,
    aside: Array,
    out: Array,
    valid: Array,
) -> None:
    for position, group in enumerate(groups):
        count = keys[group, TAIL]
        if count > held(keys, group):
            out[position], valid[position] = _of_unordered(entries, keys[group, BASE], count, q, is_real, aside), True
        else:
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
        aside = np.empty(_MOST_UNORDERED, np.int64)
        _read(*self._heaps(), groups, self._spec.q, self._spec.is_real, aside, out, valid)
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
