"""Finding the rows that come first in an order, without sorting the rest."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.engine.jit import FLAG, INTS, MASK, Array, inlined, is_valid, kernel, reads, writes
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import column_of
from replay.engine.rows.numbers import HIGHEST, fits_int64
from replay.engine.rows.order import Order

_INFINITY_BITS = 0x7FF << 52


@kernel((INTS, MASK, FLAG, FLAG, FLAG, writes(np.int64), writes(np.int64)))
def _rank(
    values: Array, valid: Array, is_real: bool, descending: bool, nulls_last: bool, places: Array, ranks: Array
) -> None:
    """Two integers a row that sort as polars sorts the values: NaN is highest, and the two zeros are equal."""
    for row in range(len(values)):
        value = values[row]
        if is_real:
            size = value & HIGHEST
            value = HIGHEST if size > _INFINITY_BITS else -size if value < 0 else size
        places[row] = is_valid(valid, row) != nulls_last
        ranks[row] = 0 if not is_valid(valid, row) else ~value if descending else value


@inlined
def _precedes(ranks: Array, row: int, other: int) -> bool:
    for field in range(len(ranks)):
        if ranks[field, row] != ranks[field, other]:
            return ranks[field, row] < ranks[field, other]  # type: ignore[no-any-return]
    return False


@kernel((reads(np.int64, 2), writes(np.int32)))
def _select(ranks: Array, heap: Array) -> None:
    """Fill the heap with the first rows. The last of them is at its top."""
    size = len(heap)
    for row in range(ranks.shape[1] if size else 0):
        if row < size:
            place = size - 1 - row  # built from its leaves up
        elif _precedes(ranks, row, heap[0]):
            place = 0
        else:
            continue
        while 2 * place + 1 < size:
            child = 2 * place + 1
            if child + 1 < size and _precedes(ranks, heap[child], heap[child + 1]):
                child += 1
            if _precedes(ranks, heap[child], row):
                break
            heap[place], place = heap[child], child
        heap[place] = row


class Ranking:
    def __init__(self, order: Order, schema: Mapping[str, pl.DataType]) -> None:
        self.order = order
        self._keys = [(key, schema[key.column].is_float(), fits_int64(schema[key.column])) for key in order.keys]

    def first(self, rows: Batch, ids: Array, count: int) -> Array:
        """The positions of the first `count` rows. The last of them leads; the others are in no order."""
        ranks = np.empty((2 * len(self._keys) + 1, len(ids)), np.int64)
        ranks[-1] = -ids if self.order.ids_descend else ids
        for number, (key, is_real, is_whole) in enumerate(self._keys):
            column = (
                rows.column(key.column) if is_real or is_whole else column_of(rows.series(key.column).rank("dense"))
            )
            values = column.numbers(np.float64).view(np.int64) if is_real else column.numbers(np.int64)
            _rank(
                values, column.valid, is_real, key.descending, key.nulls_last, ranks[2 * number], ranks[2 * number + 1]
            )
        heap = np.empty(min(count, len(ids)), np.int32)
        _select(ranks, heap)
        return heap
