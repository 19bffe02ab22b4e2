"""The rows of several tables as one sequence of Python tuples, in time order."""

from collections import namedtuple
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, OpenIds
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.errors import QueryError
from replay.times.ticks import nanos_per_tick

Event: TypeAlias = tuple[int, int, Any]
"""A row's time in nanoseconds, the number of its table, and the row."""

_CHUNK_ROWS = 4096
"""Python objects are many times larger than a column's values, so only so many rows are converted at once."""


def _looks_ahead(table: Node) -> Node | None:
    """An operator behind the table whose rows wait for values from after their own time, if there is one."""
    pending, seen = [table], {table}
    while pending:
        node = pending.pop()
        if not node.frontier_is_clock and all(parent.frontier_is_clock for parent in node.parents):
            return node
        pending += [parent for parent in node.parents if parent not in seen]
        seen.update(node.parents)
    return None


def clock_of(table: Node) -> str:
    """The column that says when a handler gets each row. Every row is final by then, or the table is refused."""
    if table.kind is Kind.CHANGES:
        raise QueryError(
            f"A handler sees each row once, and the rows of {table.label} can change or leave. Give process the"
            " table that it is made from, and keep what you need of it in the handler."
        )
    if (culprit := _looks_ahead(table)) is not None:
        raise QueryError(
            f"A handler must not see the future, and {culprit.label} can give a row values from after its own time."
            " Give process the tables before that operation, and apply it to the outputs instead."
        )
    if not table.clocks:
        raise QueryError(
            f"process hands rows over in the order of the clock, and no column of {table.label} holds the clock's"
            " time. Keep the source's time column as it is, and make any bars over that column."
        )
    return min(table.clocks)


def _row_type(names: Sequence[str]) -> type[tuple[Any, ...]]:
    row_type = namedtuple("Row", names, rename=True)  # type: ignore[misc]
    for position, name in enumerate(names):
        if not hasattr(row_type, name):  # not an identifier, but `getattr` can still find it
            setattr(row_type, name, property(itemgetter(position)))
    return row_type


def _nanos(series: pl.Series, scale: int) -> list[int | None]:
    ticks = series.to_physical().to_list()
    # Multiplied in Python, since a time such as the year 9999 does not fit 64 bits of nanoseconds.
    return ticks if scale == 1 else [tick and tick * scale for tick in ticks]


class Input:
    """One of the tables that handlers read."""

    def __init__(self, table: Node) -> None:
        self._table, self._clock = table, clock_of(table)
        self._scale = nanos_per_tick(table.schema[self._clock])
        self._row_type = _row_type(table.visible.names())
        self._scales = [
            nanos_per_tick(dtype) if dtype in (pl.Datetime, pl.Duration, pl.Time) else None
            for dtype in table.visible.dtypes()
        ]
        self._is_in_order = table.kind is Kind.APPENDS and table.order.is_by_arrival
        self._open = OpenIds(table.is_history)
        self.rows_held_back = 0

    def due(self, change: Change, tick: Tick) -> Batch:
        """The rows that have become final: by time, and then in the table's order."""
        if self._is_in_order:
            return change.rows
        if tick.is_cut_short:
            self.rows_held_back = self._open.count_after(change)
        final = change.take(positions(change.final), self._table.schema)
        if final.rows.length < 2:
            return final.rows
        order = self._table.order.arrange(final.rows, final.ids)
        order = order[np.argsort(final.rows.times(self._clock)[order], kind="stable")]
        return final.rows.take(order.astype(np.int32), self._table.schema)

    def times(self, rows: Batch) -> Array:
        ticks = rows.times(self._clock)
        return ticks if self._scale == 1 else ticks * self._scale

    def tuples(self, rows: Batch) -> Iterator[Any]:
        frame = self._table.shown(rows)
        chunks = frame.iter_slices(_CHUNK_ROWS) if rows.length > _CHUNK_ROWS else [frame]
        return chain.from_iterable(map(self._tuples_of, chunks))

    def _tuples_of(self, frame: pl.DataFrame) -> Iterator[Any]:
        columns = [
            series.to_list() if scale is None else _nanos(series, scale)
            for series, scale in zip(frame.get_columns(), self._scales, strict=True)
        ]
        # `tuple.__new__` spares each row the Python call that a named tuple's own constructor makes.
        return map(tuple.__new__, repeat(self._row_type), zip(*columns, strict=True))


def events(inputs: Sequence[Input], batches: Sequence[tuple[int, Batch]]) -> Iterator[Event]:
    """The rows of the numbered batches by time, then by number, then in each batch's order."""
    tuples = {number: inputs[number].tuples(rows) for number, rows in batches}
    times = np.concatenate([inputs[number].times(rows) for number, rows in batches])
    numbers = np.array(list(tuples), np.int32).repeat([rows.length for _, rows in batches])
    order = times.argsort(kind="stable")

    def chunk(start: int) -> Iterator[Event]:
        rows = order[start : start + _CHUNK_ROWS]
        tables = numbers[rows].tolist()
        return zip(times[rows].tolist(), tables, map(next, map(tuples.__getitem__, tables)), strict=True)

    return chain.from_iterable(map(chunk, range(0, len(order), _CHUNK_ROWS)))
