"""Keeping a long string without keeping the buffer that it came in.

polars stores a string of over 12 bytes as a pointer into a shared buffer, and filtering or gathering copies only
the pointers. One kept row can so hold on to a whole block of a file. Copying the text frees the block.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow as pa

from replay.engine.rows.column import to_arrow

_TOLERATED_BYTES = 4 << 20
_MOST_SKIPPED = 2
"""Looking at buffers costs a tenth of a small cycle, so some looks are skipped while the buffers stay the same."""


@lru_cache(maxsize=256)
def has_text(dtype: Any) -> bool:
    """Whether values of this type hold strings or bytes, at any depth."""
    if isinstance(dtype, pl.Struct):
        return any(has_text(field.dtype) for field in dtype.fields)
    return has_text(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else dtype in (pl.String, pl.Binary)


def text_buffers(series: pl.Series) -> dict[int, int]:
    """The size of each buffer that the long strings of `series` keep alive, by its address."""
    dtype = series.dtype
    if not has_text(dtype):
        return {}
    if isinstance(dtype, pl.Struct):
        return _merged(map(text_buffers, series.struct.unnest()))
    if isinstance(dtype, pl.List | pl.Array):
        return text_buffers(series.explode())
    buffers: list[pa.Buffer] = to_arrow(series).buffers()[2:]  # after the validity and the pointers
    return {buffer.address: buffer.size for buffer in buffers if buffer.size}


def _merged(buffers: Iterable[dict[int, int]]) -> dict[int, int]:
    return {address: size for each in buffers for address, size in each.items()}


def with_own_text(frame: pl.DataFrame) -> pl.DataFrame:
    """The same rows, with their long strings copied into buffers that hold nothing else."""
    copies = [_copied(pl.nth(index), each.dtype) for index, each in enumerate(frame) if text_buffers(each)]
    return frame.with_columns(copies) if copies else frame


def _copied(values: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.Struct):
        fields = [field for field in dtype.fields if has_text(field.dtype)]
        return values.struct.with_fields(_copied(pl.field(field.name), field.dtype) for field in fields)
    if isinstance(dtype, pl.List):
        return values.list.eval(_copied(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Array):
        return values.arr.eval(_copied(pl.element(), dtype.inner))
    return values + pl.lit("" if dtype == pl.String else b"")  # polars has no call that only copies


class PinnedText:
    """Tells whoever keeps rows when to call `with_own_text` on them all.

    That is when the buffers of earlier rows come to twice the size of what is kept. Copying then costs less than
    reading those buffers did, and rows that use most of their buffers are never copied.
    """

    def __init__(self) -> None:
        self._skips_left = 0
        self._saw_buffers = False
        self._start_counting()

    def _start_counting(self) -> None:
        self._sizes: dict[int, int] = {}
        self._bytes = self._largest_block_bytes = 0
        self._allowed_bytes = _TOLERATED_BYTES

    def is_wasteful_after(self, added: Iterable[pl.Series], kept_bytes: Callable[[], int]) -> bool:
        """Count the buffers of newly kept values, given newest first. After True, the count starts again."""
        if self._skips_left:
            self._skips_left -= 1
            return False
        columns = iter(added)
        if new_bytes := self._count(next(columns)):  # otherwise the rows still come from the same block
            new_bytes += sum(map(self._count, columns))
        is_steady = new_bytes <= _TOLERATED_BYTES // 64
        # An operator may put nulls at regular intervals, which says nothing of the buffers in between.
        self._skips_left = _MOST_SKIPPED if is_steady and (self._saw_buffers or not self._sizes) else 0
        # The source holds one block anyway, and a frame in memory is all one block.
        surplus_bytes = self._bytes - self._largest_block_bytes
        if surplus_bytes > self._allowed_bytes:
            self._allowed_bytes = 2 * kept_bytes()
            if surplus_bytes > self._allowed_bytes:
                self._start_counting()
                return True
        return False

    def _count(self, series: pl.Series) -> int:
        """Add the buffers of `series`, and return the size of those that are new."""
        buffers = text_buffers(series)
        new_bytes = sum(buffers[address] for address in buffers.keys() - self._sizes.keys())
        self._sizes.update(buffers)
        self._saw_buffers = bool(buffers)
        self._bytes += new_bytes
        self._largest_block_bytes = max(self._largest_block_bytes, new_bytes)
        return new_bytes
