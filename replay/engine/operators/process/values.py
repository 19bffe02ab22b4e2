"""A column's values as the Python objects that handlers get."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import positions
from replay.engine.rows.column import Column, FlatColumn
from replay.engine.rows.numbers import fits_int64
from replay.engine.state.dictionary import NULL_CODE, Dictionary
from replay.times.ticks import nanos_per_tick

_MOST_SHARED = 16_384
"""A column with more distinct strings is taken for ids, which would only fill the memory."""


def value_reader(dtype: pl.DataType) -> Callable[[Column], list[Any]]:
    if dtype in (pl.Datetime, pl.Duration, pl.Time):
        return partial(_numbers, np.int64, nanos_per_tick(dtype))
    if dtype.is_float() or (dtype.is_integer() and fits_int64(dtype)):
        return partial(_numbers, np.float64 if dtype.is_float() else np.int64, 1)
    return _SharedStrings().read if dtype == pl.String else _objects


def _objects(column: Column) -> list[Any]:
    return column.series().to_list()


def _numbers(number: type[np.number[Any]], scale: int, column: Column) -> list[Any]:
    values: list[Any] = column.numbers(number).tolist()
    if len(column.valid):
        for row in (~column.valid).nonzero()[0].tolist():
            values[row] = None
    # Multiplied in Python, since a time such as the year 9999 does not fit 64 bits of nanoseconds.
    return values if scale == 1 else [tick and tick * scale for tick in values]


class _SharedStrings:
    """Makes each short string once. A handler's dicts then find a symbol by identity, with its hash already known."""

    def __init__(self) -> None:
        self._dictionary = Dictionary()
        self._strings = np.full(NULL_CODE + 1, None)

    def read(self, column: Column) -> list[str | None]:
        if not isinstance(column, FlatColumn) or self._dictionary.size > _MOST_SHARED:
            return _objects(column)
        known, codes = self._dictionary.size, self._dictionary.encode_views(column.values, column.valid)
        if self._dictionary.size > known:
            if self._dictionary.size > len(self._strings):
                self._strings = np.resize(self._strings, 2 * self._dictionary.size)
            new = positions(codes >= known)
            self._strings[codes[new]] = _objects(column.take(new))
        return self._strings.take(codes).tolist()  # type: ignore[no-any-return]
