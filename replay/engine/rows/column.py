"""One column of a batch, in the form that kernels can read."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from replay.engine.jit import ALL_VALID, POSITIONS, Array, allocate, kernel, reads, writes
from replay.engine.parallel import SHARED_FROM_ROWS, in_parallel

CARRIERS = (np.int8, np.int16, np.int32, np.int64, np.complex128)
"""Kernels copy values as raw bits, in whichever of these types is as wide. The widest holds a string of 12 bytes."""

_CARRIER_OF_WIDTH = {np.dtype(carrier).itemsize: np.dtype(carrier) for carrier in CARRIERS}
_NOT_SIGNED_INTEGERS = {
    pa.from_numpy_dtype(code).id: np.dtype(code) for code in ("f2", "f4", "f8", "u1", "u2", "u4", "u8")
}
_NEWEST = pl.CompatLevel.newest()


def to_arrow(series: pl.Series) -> pa.Array:
    return series.to_arrow(compat_level=_NEWEST)


def validity(array: pa.Array) -> Array:
    """Which values are not null, or `ALL_VALID` if none is."""
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else ALL_VALID


def raw_values(array: pa.Array, carrier: np.dtype[Any]) -> Array:
    """The bits of each value, without a copy unless they are misaligned."""
    if not len(array):
        return np.empty(0, carrier)
    values = np.frombuffer(array.buffers()[1], carrier, len(array), array.offset * carrier.itemsize)
    return values if values.flags.aligned else values.copy()


@lru_cache(maxsize=256)
def flat_layout(dtype: pl.DataType) -> tuple[pa.DataType, np.dtype[Any]] | None:
    """The Arrow type and the carrier of a type whose values have one width, or None."""
    if dtype in (pl.String, pl.Binary):
        return to_arrow(pl.Series(dtype=dtype)).type, np.dtype(np.complex128)
    if (dtype.is_integer() or dtype.is_float() or dtype.is_temporal()) and dtype not in (pl.Int128, pl.UInt128):
        arrow_type = to_arrow(pl.Series(dtype=dtype)).type
        return arrow_type, _CARRIER_OF_WIDTH[arrow_type.byte_width]
    return None


def gather(series: pl.Series, rows: Array, valid: Array = ALL_VALID) -> pl.Series:
    """The given rows of any series, null where `valid` is false."""
    # An unsigned Series is the one kind of index that polars takes without planning a query.
    return series[pl.Series(_arrow_array(pa.uint32(), rows, valid))]


def _arrow_array(arrow_type: pa.DataType, values: Array, valid: Array) -> pa.Array:
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little")) if len(valid) else None
    return pa.Array.from_buffers(arrow_type, len(values), [bitmap, pa.py_buffer(values)])


@kernel(*[(reads(carrier), POSITIONS, writes(carrier)) for carrier in (*CARRIERS, np.bool_)])
def _take(values: Array, rows: Array, out: Array) -> None:
    for position in range(len(rows)):
        out[position] = values[np.uint32(rows[position])]


def take(values: Array, rows: Array) -> Array:
    """Like `values[rows]`, without widening the positions first."""
    length = len(rows)
    taken = allocate(length, values.dtype)
    if length < SHARED_FROM_ROWS:
        _take(values, rows, taken)
    else:
        in_parallel(partial(_take_share, values, rows, taken), 0, length)
    return taken


def _take_share(values: Array, rows: Array, taken: Array, start: int, stop: int) -> None:
    _take(values, rows[start:stop], taken[start:stop])


class FlatColumn:
    """Numbers, times, or strings of up to 12 bytes, as NumPy arrays. Nobody writes to them."""

    __slots__ = ("arrow_type", "valid", "values")

    def __init__(self, arrow_type: pa.DataType, values: Array, valid: Array = ALL_VALID) -> None:
        self.arrow_type = arrow_type
        self.values = values
        self.valid = valid

    def slice(self, start: int, stop: int) -> FlatColumn:
        valid = self.valid
        return FlatColumn(self.arrow_type, self.values[start:stop], valid[start:stop] if len(valid) else valid)

    def take(self, rows: Array) -> FlatColumn:
        valid = take(self.valid, rows) if len(self.valid) else ALL_VALID
        return FlatColumn(self.arrow_type, take(self.values, rows), valid)

    def series(self, name: str = "") -> pl.Series:
        return pl.Series(name, _arrow_array(self.arrow_type, self.values, self.valid))

    def mask(self) -> Array:
        return self.valid if len(self.valid) else np.ones(len(self.values), np.bool_)

    def numbers(self, dtype: type[np.number[Any]]) -> Array:
        """The values as `dtype`; those under a null are arbitrary."""
        number = _NOT_SIGNED_INTEGERS.get(self.arrow_type.id)
        return (self.values if number is None else self.values.view(number)).astype(dtype, copy=False)


class BoxedColumn:
    """Values of any other type, left to polars."""

    __slots__ = ("boxed",)

    def __init__(self, boxed: pl.Series) -> None:
        self.boxed = boxed

    @property
    def valid(self) -> Array:
        return self.mask() if self.boxed.has_nulls() else ALL_VALID

    def slice(self, start: int, stop: int) -> BoxedColumn:
        return BoxedColumn(self.boxed.slice(start, stop - start))

    def take(self, rows: Array) -> BoxedColumn:
        return BoxedColumn(gather(self.boxed, rows))

    def series(self, name: str = "") -> pl.Series:
        return self.boxed.alias(name)

    def mask(self) -> Array:
        return self.boxed.is_not_null().to_numpy()

    def numbers(self, dtype: type[np.number[Any]]) -> Array:
        return self.boxed.cast(pl.Float64 if dtype is np.float64 else pl.Int64).fill_null(0).to_numpy()


Column = FlatColumn | BoxedColumn


def column_of(series: pl.Series) -> Column:
    """A flat column if the values allow it, and otherwise a boxed one."""
    layout = flat_layout(series.dtype)
    if layout is not None:
        array = to_arrow(series)
        # Longer strings point into further buffers, so their bits alone mean nothing.
        if not any(buffer.size for buffer in array.buffers()[2:]):
            return FlatColumn(layout[0], raw_values(array, layout[1]), validity(array))
    return BoxedColumn(series if series.n_chunks() == 1 else series.rechunk())


class NumberColumns:
    """Makes columns of one type from the int64 or float64 results of kernels."""

    def __init__(self, dtype: pl.DataType) -> None:
        self._boxed_as = None if flat_layout(dtype) else dtype
        layout = flat_layout(dtype) or flat_layout(pl.Int8() if dtype == pl.Boolean else pl.Int64())
        assert layout is not None
        self._arrow_type, self._carrier = layout
        self._number = np.dtype(f"f{self._carrier.itemsize}") if dtype.is_float() else self._carrier

    def of(self, numbers: Array, valid: Array = ALL_VALID) -> Column:
        if len(valid) and np.count_nonzero(valid) == len(valid):
            valid = ALL_VALID
        column = FlatColumn(self._arrow_type, np.ascontiguousarray(numbers, self._number).view(self._carrier), valid)
        return column if self._boxed_as is None else BoxedColumn(column.series().cast(self._boxed_as))


number_columns = lru_cache(maxsize=256)(NumberColumns)


def column_of_numbers(dtype: pl.DataType, numbers: Array, valid: Array = ALL_VALID) -> Column:
    """A column of `dtype` from the int64 or float64 results of a kernel."""
    return number_columns(dtype).of(numbers, valid)


def concat_columns(columns: Sequence[Column]) -> Column:
    flat = [column for column in columns if isinstance(column, FlatColumn)]
    if len(flat) < len(columns):
        return BoxedColumn(pl.concat([column.series() for column in columns], rechunk=True))
    has_nulls = any(len(column.valid) for column in flat)
    valid = np.concatenate([column.mask() for column in flat]) if has_nulls else ALL_VALID
    return FlatColumn(flat[0].arrow_type, np.concatenate([column.values for column in flat]), valid)
