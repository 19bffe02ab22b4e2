"""The rows of several tables as one sequence of Python tuples, in time order."""

from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, OpenIds
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.operators.process.admission import due_time
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.times.ticks import nanos_per_tick

type Turn = tuple[int, int]
"""A row's time in nanoseconds, and the number of its table."""

_CHUNK_ROWS = 2048
"""Python objects are many times larger than a column's values, so only so many rows are converted at once."""


def _row_type(names: Sequence[str]) -> type[tuple[Any, ...]]:
    row_type = namedtuple("Row", names, rename=True)  # type: ignore[misc]
    for position, name in enumerate(names):
        if not hasattr(row_type, name):  # not an identifier, but `getattr` can still find it
            setattr(row_type, name, property(itemgetter(position)))
    return row_type


def _nanos(column: Column, scale: int) -> list[int | None]:
    ticks: list[int | None] = column.numbers(np.int64).tolist()
    if len(column.valid):
        ticks = [tick if is_valid else None for tick, is_valid in zip(ticks, column.valid.tolist(), strict=True)]
    # Multiplied in Python, since a time such as the year 9999 does not fit 64 bits of nanoseconds.
    return ticks if scale == 1 else [tick and tick * scale for tick in ticks]


class Input:
    """One of the tables that handlers read."""

    def __init__(self, table: Node) -> None:
        self._table, (self._clock, self._delay_ns) = table, due_time(table)
        self._scale = nanos_per_tick(table.schema[self._clock])
        self._row_type = _row_type(table.visible.names())
        self._scales = {
            name: nanos_per_tick(dtype) if dtype in (pl.Datetime, pl.Duration, pl.Time) else None
            for name, dtype in table.visible.items()
        }
        self._is_in_order = table.kind is Kind.APPENDS and table.order.is_by_arrival
        self._open = OpenIds(table.is_history)
        self.rows_held_back = 0

    def due(self, change: Change, tick: Tick) -> Change:
        """The rows that have become final: by time, and then in the table's order."""
        if self._is_in_order:
            return change
        if tick.is_cut_short:
            self.rows_held_back = self._open.count_after(change)
        final = change.take(positions(change.final), self._table.schema)
        if final.rows.length < 2:
            return final
        order = self._table.order.arrange(final.rows, final.ids)
        order = order[np.argsort(self.times(final.rows, tick)[order], kind="stable")]
        return final.take(order.astype(np.int32), self._table.schema)

    def times(self, rows: Batch, tick: Tick) -> Array:
        ticks = rows.times(self._clock)
        if self._table.clocks:
            return ticks if self._scale == 1 else ticks * self._scale
        # The bar of null times has no end, and closes when the data does.
        return np.where(rows.column(self._clock).mask(), ticks * self._scale + self._delay_ns, tick.clock)

    def tuples(self, rows: Batch) -> Iterator[Any]:
        return chain.from_iterable(map(self._chunk, repeat(rows), range(0, rows.length, _CHUNK_ROWS)))

    def _chunk(self, rows: Batch, start: int) -> Iterator[Any]:
        stop = min(start + _CHUNK_ROWS, rows.length)
        frame = self._table.shown(rows)
        frame = frame if stop - start == rows.length else frame.slice(start, stop - start)
        columns = [
            frame.get_column(name).to_list() if scale is None else _nanos(rows.column(name).slice(start, stop), scale)
            for name, scale in self._scales.items()
        ]
        # `tuple.__new__` spares each row the Python call that a named tuple's own constructor makes.
        return map(tuple.__new__, repeat(self._row_type), zip(*columns, strict=True))


def turns(times: Mapping[int, Array]) -> Iterator[Turn]:
    """Whose row comes next, given each table's times under its number. Among equal times, the first table's does."""
    # A memoryview makes each Python integer only when it is asked for.
    if len(times) == 1:
        [(number, only)] = times.items()
        return zip(only.data, repeat(number))
    lengths = [len(each) for each in times.values()]
    merged, numbers = np.concatenate(list(times.values())), np.array(list(times), np.int32).repeat(lengths)
    order = merged.argsort(kind="stable")
    return zip(merged[order].data, numbers[order].data, strict=True)
