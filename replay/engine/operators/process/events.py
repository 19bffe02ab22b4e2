"""A table's rows as Python tuples, in time order."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, starmap
from operator import call, itemgetter
from typing import Any

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import Array, positions
from replay.engine.node import Node, Tick
from replay.engine.operators.process.admission import due_time
from replay.engine.operators.process.values import value_reader
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.engine.state.by_id import OpenIds
from replay.times.ticks import nanos_per_tick

type Event = tuple[int, Any]
"""A row's time in nanoseconds, and the row."""
type Run = tuple[int, Iterator[Event]]
"""The number of a table, and those of its rows that come before any other table's next."""

_CHUNK_ROWS = 2048
"""Python objects are many times larger than a column's values, so only so many rows are converted at once."""


class _RowType(type):
    """A named tuple's `__new__` is Python code. Here its job is the metaclass's, which `_row_maker` can go around."""

    def __call__(cls: Any, *values: Any, **named: Any) -> Any:
        return cls._make(cls._named_tuple(*values, **named))


def _row_maker(names: Sequence[str]) -> Callable[[tuple[Any, ...]], Any]:
    """Makes a named tuple of a plain one, with no Python call."""
    plain = namedtuple("Row", names, rename=True)  # type: ignore[misc]
    members = {name: member for name, member in vars(plain).items() if name not in ("__new__", "__getnewargs__")}
    row_type = _RowType("Row", (tuple,), members | {"_named_tuple": plain})
    for position, name in enumerate(names):
        if not hasattr(row_type, name):  # not an identifier, but `getattr` can still find it
            setattr(row_type, name, property(itemgetter(position)))
    return super(_RowType, row_type).__call__


class Input:
    """One of the tables that handlers read."""

    def __init__(self, table: Node) -> None:
        self._table, (self._clock, self._delay_ns) = table, due_time(table)
        self._scale = nanos_per_tick(table.schema[self._clock])
        self._names = table.visible.names()
        self._new_row = _row_maker(self._names)
        self._readers = [value_reader(dtype) for dtype in table.visible.values()]
        self._time_field = self._names.index(self._clock) if table.clocks else None
        """The field that holds the row's time on the clock, if one does."""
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

    def events(self, rows: Batch, times: Array) -> Iterator[Event]:
        columns = list(map(rows.column, self._names))
        if rows.length <= _CHUNK_ROWS:
            return self._chunk(columns, times)
        return chain.from_iterable(
            self._chunk([column.slice(start, stop) for column in columns], times[start:stop])
            for start, stop in pairwise([*range(0, rows.length, _CHUNK_ROWS), rows.length])
        )

    def _chunk(self, columns: list[Column], times: Array) -> Iterator[Event]:
        fields = list(map(call, self._readers, columns, strict=True))
        # `map` would allocate a tuple for each call's arguments, and `zip` reuses one.
        rows = starmap(self._new_row, zip(zip(*fields, strict=True)))  # noqa: RUF058
        return zip(times.tolist() if self._time_field is None else fields[self._time_field], rows, strict=True)
