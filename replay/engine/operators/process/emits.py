"""The rows that handlers emit. Each value is checked as it comes, so that a mistake fails at the user's own line."""

import datetime
from array import array
from collections.abc import Callable, Mapping
from dataclasses import asdict
from decimal import Decimal
from numbers import Real
from operator import index
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.node import Node
from replay.engine.operators.rows.on_clock import TIME, MadeOnClock
from replay.engine.rows.batch import Batch, concat_batches
from replay.engine.rows.column import Column, FlatColumn, column_of, flat_layout
from replay.engine.rows.numbers import fits_int64
from replay.errors import QueryError, short_repr, suggestion
from replay.formulas.names import is_list
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, duration_nanos
from replay.times.instants import instant_nanos
from replay.times.ticks import nanos_per_tick

_CHUNK_ROWS = 8192
"""Emitted values are packed into columns after so many rows, as Python objects are many times larger."""
_VIEW = np.dtype([("length", np.int32), ("text", "S12")])

type Converter = Callable[[Any], Any]
"""Gives what a column stores for a value. It raises TypeError or ValueError, with the reason, if there is none."""


def _instance_of(kinds: type | tuple[type, ...], convert: Converter) -> Converter:
    def checked(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError
        return convert(value)

    return checked


def _integers(low: int, high: int) -> Converter:
    def checked(value: Any) -> int:
        if not low <= (number := index(value)) <= high:
            raise ValueError("It is out of the type's range.")
        return number

    return checked


def _ticks(dtype: pl.DataType) -> Converter:
    scale = nanos_per_tick(dtype)
    low, high = (0, NANOS_PER_DAY - 1) if dtype == pl.Time else (-MAX_NANOS, MAX_NANOS)

    def checked(value: Any) -> int:
        if isinstance(dtype, pl.Datetime) and isinstance(value, datetime.datetime | np.datetime64):
            value = instant_nanos(value, dtype.time_zone, "a time")
        elif dtype == pl.Duration and isinstance(value, datetime.timedelta | np.timedelta64):
            value = duration_nanos(value)
        elif dtype == pl.Time and isinstance(value, datetime.time) and value.tzinfo is None:
            value = duration_nanos(datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min)
        ticks, rest = divmod(index(value), scale)
        if rest or not low <= ticks <= high:
            raise ValueError("It is finer than the type's unit." if rest else "It is out of the type's range.")
        return ticks

    return checked


def _categories(dtype: pl.Enum) -> Converter:
    known = frozenset(dtype.categories)

    def checked(value: Any) -> str:
        if value not in known:
            raise ValueError("It is not one of the categories.")
        return str(value)

    return checked


def _lists(dtype: pl.List | pl.Array) -> Converter:
    convert = _item_converter(dtype.inner)

    def checked(value: Any) -> list[Any]:
        if not is_list(value) or isinstance(value, Mapping):
            raise TypeError
        if isinstance(value, pl.Series) and value.dtype in (pl.Datetime, pl.Duration, pl.Time):
            # Its own items would stop at microseconds.
            value = [ticks and ticks * nanos_per_tick(value.dtype) for ticks in value.to_physical()]
        items = list(map(convert, value))
        if isinstance(dtype, pl.Array) and len(items) != dtype.size:
            raise ValueError(f"Its length is {len(items)}.")
        return items

    return checked


def _structs(dtype: pl.Struct) -> Converter:
    fields = {field.name: _item_converter(field.dtype) for field in dtype.fields}

    def checked(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):  # `asdict` raises TypeError for anything but a dataclass
            value = value._asdict() if hasattr(value, "_asdict") else asdict(value)
        stored = {name: convert(value.get(name)) for name, convert in fields.items()}
        if stored.keys() != value.keys():
            raise ValueError(f"It would become {short_repr(stored)}.")
        return stored

    return checked


def _item_converter(dtype: Any) -> Converter:
    """For the items of a list or struct, which polars would round or truncate without a word."""
    fitting, convert = _conversion(pl.Series(dtype=dtype).dtype)  # which fills in a bare type's defaults

    def checked(item: Any) -> Any:
        try:
            return item if type(item) is fitting or item is None else convert(item)
        except TypeError:
            raise ValueError(f"It holds {short_repr(item)}, of type {type(item).__name__}.") from None

    return checked


def _by_polars(dtype: pl.DataType) -> Converter:
    def checked(value: Any) -> Any:
        try:
            stored = pl.Series([value], dtype=dtype, strict=True).to_list()[0]
        except (pl.exceptions.PolarsError, AttributeError, RuntimeError, OverflowError) as error:
            raise TypeError from error
        if stored is None or (isinstance(value, Decimal) and stored != value):  # polars rounds, even when strict
            raise ValueError(f"It would become {short_repr(stored)}.")
        return stored

    return checked


def _conversion(dtype: pl.DataType) -> tuple[type | None, Converter]:
    """The Python type whose values all fit as they are, if there is one, and the converter for any other."""
    if dtype.is_float():
        return float, _instance_of((int, Real, Decimal), float)
    if isinstance(dtype, pl.String | pl.Categorical):
        return str, _instance_of(str, str.__str__)
    if dtype == pl.Boolean:
        return bool, _instance_of(np.bool_, bool)
    if dtype.is_integer():
        return None, _integers(*pl.select(low=dtype.min(), high=dtype.max()).row(0))  # type: ignore[attr-defined]
    if dtype in (pl.Datetime, pl.Duration, pl.Time):
        return None, _ticks(dtype)
    if dtype == pl.Date:
        return datetime.date, _instance_of((), str)  # accepts no subclass, since datetime is one
    if isinstance(dtype, pl.List | pl.Array):
        return None, _lists(dtype)
    if isinstance(dtype, pl.Struct):
        return None, _structs(dtype)
    return None, _categories(dtype) if isinstance(dtype, pl.Enum) else _by_polars(dtype)


def _views(values: list[str]) -> Array:
    """Arrow's form of short strings. It raises ValueError for one that is long or not ASCII."""
    views = np.empty(len(values), _VIEW)
    if max(lengths := list(map(len, values))) > _VIEW["text"].itemsize:
        raise ValueError
    views["length"], views["text"] = lengths, values
    return views.view(np.complex128)


def _packer(dtype: pl.DataType) -> Callable[[list[Any]], Column]:
    """Values go through NumPy where they can, since one call into polars costs as much as a small cycle."""
    is_whole = fits_int64(dtype) and dtype not in (pl.Boolean, pl.Date)
    layout = flat_layout(dtype) if is_whole or dtype in (pl.Float64, pl.String) else None
    code = "q" if is_whole else "d" if dtype.is_float() else None

    def packed(values: list[Any]) -> Column:
        if layout is not None:
            try:
                bits = _views(values) if code is None else np.frombuffer(array(code, values), np.int64)
                return FlatColumn(layout[0], bits.astype(layout[1], copy=False))
            except TypeError, ValueError:  # a null, or text that does not fit
                pass
        return column_of(pl.Series(values, dtype=dtype))

    return packed


class Emits:
    """The rows emitted to one output that its table has not taken yet."""

    def __init__(self, name: str, columns: Mapping[str, pl.DataType], time_type: pl.Datetime) -> None:
        self.name, self.schema = name, {TIME: time_type, **columns}
        self._conversions = [(column, *_conversion(dtype)) for column, dtype in columns.items()]
        self._packers = [(column, _packer(dtype)) for column, dtype in self.schema.items()]
        self._chunk_values = _CHUNK_ROWS * len(self.schema)
        self._values: list[Any] = []
        """One row after another, in one list, which gives the garbage collector no tuples to look at."""
        self._batches: list[Batch] = []

    def add(self, now: int, values: dict[str, Any]) -> None:
        row: list[Any] = [now]
        conversions = self._conversions
        if len(values) != len(conversions):
            raise self._wrong_columns(values)
        try:
            for column, fitting, convert in conversions:
                value = values[column]
                row.append(value if type(value) is fitting or value is None else convert(value))
        except KeyError:
            raise self._wrong_columns(values) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise self._wrong_value(column, value, error) from None
        self._values += row
        if len(self._values) >= self._chunk_values:
            self._pack()

    def __len__(self) -> int:
        return len(self._values) // len(self.schema) + _CHUNK_ROWS * len(self._batches)

    def take(self) -> Batch | None:
        if self._values:
            self._pack()
        batches, self._batches = self._batches, []
        return concat_batches(batches) if batches else None

    def _pack(self) -> None:
        values, width = self._values, len(self.schema)
        columns = {name: pack(values[position::width]) for position, (name, pack) in enumerate(self._packers)}
        # One assignment, so that a second Ctrl-C cannot leave the rows in both places.
        self._batches, self._values = [*self._batches, Batch.of_columns(columns, len(values) // width)], []

    def _wrong_columns(self, values: Mapping[str, Any]) -> QueryError:
        declared = list(self.schema)[1:]
        missing = [name for name in declared if name not in values]
        if (extra := next((name for name in values if name not in declared), None)) is None:
            return QueryError(f"The emit to {self.name!r} lacks {', '.join(map(repr, missing))}. Pass None for a null.")
        if extra == TIME:
            return QueryError(f"{TIME!r} is always ctx.now, so leave it out of the emit to {self.name!r}.")
        return QueryError(
            f"The output {self.name!r} has no column {extra!r}.{suggestion(extra, missing)}"
            f" Its columns, as declared in outputs=, are: {', '.join(declared)}."
        )

    def _wrong_value(self, column: str, value: object, error: Exception) -> QueryError:
        dtype = self.schema[column]
        wanted = "whole nanoseconds" if dtype in (pl.Datetime, pl.Duration, pl.Time) else "a value of that type"
        reason = f"It is of type {type(value).__name__}." if isinstance(error, TypeError) else str(error)
        return QueryError(
            f"Cannot emit {short_repr(value)} as {column!r} of {self.name!r}, which is {dtype}. {reason}"
            f" Pass {wanted}, or declare another type in outputs=."
        )


class Output(MadeOnClock):
    """One of the tables that handlers emit to."""

    def __init__(self, process: Node, emits: Emits) -> None:
        super().__init__(emits.name, process, schema=emits.schema, path="emitted on the clock")
        self._emits = emits

    def new_rows(self, clock: int) -> Batch | None:
        return self._emits.take()
