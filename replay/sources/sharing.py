"""Guards against writes to a NumPy array whose memory a frame uses. Nothing tells whether a frame does.

A small frame is copied. A large one would then take twice its memory, so it is shared, and its checksum is watched.
"""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from replay.engine.jit import Array
from replay.engine.parallel import SHARED_FROM_ROWS, map_in_parallel
from replay.engine.rows.column import flat_layout, raw_values, to_arrow
from replay.errors import SourceError

_NEVER_NUMPY = (pl.String, pl.Binary, pl.Boolean, pl.Categorical, pl.Enum, pl.Null, pl.Object)
_MOST_COPIED_BYTES = 32 << 20


def owned(frame: pl.DataFrame, but: frozenset[str] = frozenset()) -> pl.DataFrame:
    """`frame` with its own copy of the columns that may be NumPy's arrays."""
    numbers = pl.DataFrame({each.name: each for each in frame if not (each.dtype in _NEVER_NUMPY or each.name in but)})
    # Joining two chunks is polars' one way to copy buffers as they are.
    copied = numbers.vstack(numbers.head(1)).rechunk().head(frame.height)
    return pl.DataFrame({name: (copied if name in copied else frame)[name] for name in frame.columns})


def guarded(frame: pl.DataFrame, *, may_share: bool) -> tuple[pl.DataFrame, Callable[[], None]]:
    """The frame to keep, and a function that raises if it has been written to since."""
    shared = [each for each in frame if each.dtype not in _NEVER_NUMPY and flat_layout(each.dtype)]
    if not may_share or sum(each.estimated_size() for each in shared) <= _MOST_COPIED_BYTES:
        return owned(frame), lambda: None
    buffers = {each.name: list(_buffers(each)) for each in shared}
    before = _checksums(buffers)

    def require_unchanged() -> None:
        for name, found in _checksums(buffers).items():
            if found != before[name]:
                raise SourceError(
                    f"Column {name!r} shares its memory with an array that was written to after add_table. Build the"
                    " frame from a copy of the array, and the simulation again."
                )

    return owned(frame, but=frozenset(buffers)), require_unchanged


def _buffers(column: pl.Series) -> Iterator[Array]:
    for array in map(to_arrow, column.get_chunks()):
        yield raw_values(array, np.dtype(f"i{array.type.byte_width}"))


def _checksums(buffers: dict[str, list[Array]]) -> dict[str, int]:
    def checksum(arrays: list[Array]) -> int:
        return hash(tuple(xxh3_64_intdigest(each.data) for each in arrays))

    return dict(zip(buffers, map_in_parallel(checksum, buffers.values(), SHARED_FROM_ROWS), strict=True))
