"""Values kept from one cycle to the next, in numbered slots that are read and overwritten by the batch.

A *pick* names a value: `row` for a row of the current batch, `~slot` for a stored one. Slot 0 is
always null, so the pick `NOTHING` needs no case of its own.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from replay.engine.jit import (
    ALL_VALID,
    MASK,
    POSITIONS,
    Array,
    allocate,
    first_positions,
    grown,
    is_valid,
    kernel,
    positions,
    prefetch,
    reads,
    writes,
)
from replay.engine.parallel import SHARED_FROM_ROWS, in_parallel
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import CARRIERS, BoxedColumn, Column, FlatColumn, flat_layout, gather, take
from replay.engine.rows.text import PinnedText, with_own_text

NOTHING = ~0
_SPARE_ROWS, _AHEAD = 4096, 64


@kernel(*[(POSITIONS, reads(carrier), reads(carrier), writes(carrier)) for carrier in CARRIERS])
def _pick_into(picks: Array, incoming: Array, stored: Array, out: Array) -> None:
    if len(incoming) == 0:
        incoming = stored
    for position in range(len(picks)):
        if position + _AHEAD < len(picks):
            prefetch(incoming, picks[np.uint64(position + _AHEAD)])
        pick = picks[position]
        # Reading both costs less than a branch that cannot be predicted.
        from_batch, from_store = incoming[np.uint32(max(pick, 0))], stored[np.uint32(max(~pick, 0))]
        out[position] = from_batch if pick >= 0 else from_store


@kernel((POSITIONS, MASK, MASK, writes(np.bool_)))
def _pick_validity(picks: Array, incoming: Array, stored: Array, out: Array) -> int:
    valid = 0
    for position in range(len(picks)):
        pick = picks[position]
        from_batch, from_store = is_valid(incoming, np.uint32(max(pick, 0))), is_valid(stored, np.uint32(max(~pick, 0)))
        out[position] = from_batch if pick >= 0 else from_store
        valid += out[position]
    return valid


@kernel(*[(POSITIONS, POSITIONS, reads(each), writes(each)) for each in (*CARRIERS, np.bool_)])
def _put(slots: Array, rows: Array, values: Array, stored: Array) -> None:
    for position in range(len(slots)):
        stored[np.uint32(slots[position])] = values[np.uint32(rows[position])]


@kernel((POSITIONS, writes(np.bool_)))
def _mark(slots: Array, flags: Array) -> None:
    for slot in slots:
        flags[np.uint32(slot)] = True


def _pick(picks: Array, incoming: Array, stored: Array) -> Array:
    length = len(picks)
    out = allocate(length, stored.dtype)
    if length < SHARED_FROM_ROWS:
        _pick_into(picks, incoming, stored, out)
    else:
        _pick_in_parallel(picks, incoming, stored, out)
    return out


def _pick_in_parallel(picks: Array, incoming: Array, stored: Array, out: Array) -> None:
    in_parallel(lambda start, stop: _pick_into(picks[start:stop], incoming, stored, out[start:stop]), 0, len(picks))


def _valid_picks(picks: Array, incoming: Array, stored: Array) -> Array:
    out = allocate(len(picks), np.bool_)
    return out if _pick_validity(picks, incoming, stored, out) < len(out) else ALL_VALID


def pick_between(picks: Array, first: Column, second: Column) -> Column:
    """Picks of `row` from the first column and `~row` from the second, which must have rows."""
    if isinstance(first, BoxedColumn) or isinstance(second, BoxedColumn):
        head = first.series()
        rows = np.where(picks < 0, len(head) + ~picks, picks)
        return BoxedColumn(gather(pl.concat([head, second.series()], rechunk=True), rows))
    values, valid = _pick(picks, first.values, second.values), ALL_VALID
    if len(first.valid) or len(second.valid):
        valid = _valid_picks(picks, first.valid, second.valid)
    return FlatColumn(first.arrow_type, values, valid)


class ColumnStore:
    """One value per slot: in an array while the values are flat, in a polars heap once one is not."""

    def __init__(self, dtype: pl.DataType, *, starts_null: bool = True) -> None:
        """With `starts_null` false, the caller promises to put a slot before reading it, which saves a pass per put."""
        layout = flat_layout(dtype)
        self._arrow_type = layout[0] if layout else None
        self._values: Array = np.zeros(1, layout[1] if layout else np.int8)
        self._valid = np.zeros(1, np.bool_)
        self._tracks_nulls = starts_null
        self._heap = _Heap(pl.Series([None], dtype=dtype)) if self._arrow_type is None else None

    def reserve(self, slots: int) -> None:
        self._values, self._valid = grown(self._values, slots), grown(self._valid, slots, not self._tracks_nulls)
        if self._heap is not None:
            self._heap.reserve(slots)

    def pick(self, picks: Array, incoming: Column | None = None, found: Array | None = None) -> Column:
        """Values from the store and from `incoming`. `found` marks the picks other than `NOTHING`, if known."""
        if self._heap is not None or isinstance(incoming, BoxedColumn):
            return BoxedColumn(self._boxed().pick(picks, incoming))
        values = _pick(picks, self._values if incoming is None else incoming.values, self._values)
        if found is None or self._tracks_nulls or (incoming is not None and len(incoming.valid)):
            found = _valid_picks(picks, ALL_VALID if incoming is None else incoming.valid, self._valid)
        return FlatColumn(self._arrow_type, values, found)

    def take(self, slots: Array, or_null: bool) -> Column:
        if self._heap is not None:
            return BoxedColumn(self._heap.pick(~slots, None))
        valid = ALL_VALID
        if or_null or self._tracks_nulls:
            valid = take(self._valid, slots)
            valid = ALL_VALID if np.count_nonzero(valid) == len(valid) else valid
        return FlatColumn(self._arrow_type, take(self._values, slots), valid)

    def put(self, slots: Array, column: Column, rows: Array) -> None:
        if self._heap is not None or isinstance(column, BoxedColumn):
            self._boxed().put(slots, column.take(rows).series())
            return
        _put(slots, rows, column.values, self._values)
        if len(column.valid):
            self._tracks_nulls = True
            _put(slots, rows, column.valid, self._valid)
        elif self._tracks_nulls:
            _mark(slots, self._valid)

    def _boxed(self) -> _Heap:
        if self._heap is None:
            self._heap = _Heap(FlatColumn(self._arrow_type, self._values, self._valid).series())
        return self._heap

    def state_bytes(self) -> int:
        return self._values.nbytes + self._valid.nbytes + (self._heap.state_bytes() if self._heap else 0)


class _Heap:
    """polars cannot overwrite in place, so new values are appended and each slot points at its latest."""

    def __init__(self, by_slot: pl.Series) -> None:
        self._chunks = [by_slot]
        self._length = len(by_slot)
        self._row_of_slot = np.arange(len(by_slot), dtype=np.int32)
        self._pinned = PinnedText()

    def reserve(self, slots: int) -> None:
        self._row_of_slot = grown(self._row_of_slot, slots)

    def pick(self, picks: Array, incoming: Column | None) -> pl.Series:
        from_store = positions(picks < 0)
        if incoming is None or len(from_store) == len(picks):
            return gather(pl.concat(self._chunks), self._row_of_slot[~picks])
        if not len(from_store):
            return incoming.take(picks).series()
        # `incoming` may be far longer than the picks, so it is narrowed before anything is joined to it.
        both = [incoming.take(np.maximum(picks, 0)).series(), self.pick(picks[from_store], None)]
        rows = first_positions(len(picks))
        rows[from_store] = np.arange(len(picks), len(picks) + len(from_store))
        return gather(pl.concat(both, rechunk=True), rows)

    def put(self, slots: Array, values: pl.Series) -> None:
        self._row_of_slot[slots] = np.arange(self._length, self._length + len(values))
        self._length += len(values)
        chunks = self._chunks
        chunks.append(values)
        pins_too_much = self._pinned.is_wasteful_after([values], self.state_bytes)
        if pins_too_much or self._length > 2 * len(self._row_of_slot) + _SPARE_ROWS:
            latest = gather(pl.concat(chunks), self._row_of_slot)
            self._chunks = [with_own_text(latest.to_frame()).to_series() if pins_too_much else latest]
            self._length = len(self._row_of_slot)
            self._row_of_slot = np.arange(self._length, dtype=np.int32)
            return
        # Merge chunks of similar size, so that there are O(log n) of them and each value is copied O(log n) times.
        while len(chunks) > 1 and len(chunks[-2]) <= 4 * len(chunks[-1]):
            chunks[-2:] = [pl.concat(chunks[-2:], rechunk=True)]

    def state_bytes(self) -> int:
        return self._row_of_slot.nbytes + sum(int(chunk.estimated_size()) for chunk in self._chunks)


class RowStore:
    """One row per slot."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self.columns = {name: ColumnStore(dtype, starts_null=False) for name, dtype in schema.items()}
        self.capacity = 1

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            self.capacity = max(slots, 2 * self.capacity)
            for store in self.columns.values():
                store.reserve(self.capacity)

    def take(self, slots: Array, names: Iterable[str] | None = None, *, or_null: bool = False) -> Batch:
        """The rows in these slots, which must have been put. With `or_null`, slot 0 may be among them."""
        stores = self.columns
        taken = {name: stores[name].take(slots, or_null) for name in (stores if names is None else names)}
        return Batch(None, 0, len(slots), taken)

    def put(self, slots: Array, batch: Batch, rows: Array) -> None:
        for name, store in self.columns.items():
            store.put(slots, batch.column(name), rows)

    def state_bytes(self) -> int:
        return sum(store.state_bytes() for store in self.columns.values())
