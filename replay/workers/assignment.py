"""Which worker gets which keys. Keys are hashed into buckets, so a plan is as small for order ids as for symbols."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.errors import SettingError
from replay.sources.volume import original_keys
from replay.times.ticks import nanos_per_tick

BUCKETS = 1 << 16
_NULL_BUCKET = 0


@dataclass(frozen=True)
class Key:
    """The column that rows are shared out by."""

    name: str
    has_copies: bool
    """Whether `new_keys` gives it further values. Each belongs with the one that it is a copy of."""

    def buckets(self, values: pl.Series) -> Array:
        """Values that a join takes for equal get the same bucket, whatever their types."""
        hashes = _comparable(original_keys(values) if self.has_copies else values).hash(seed=0).to_numpy()
        buckets: Array = (hashes >> np.uint64(48)).astype(np.uint16)
        if values.has_nulls():
            buckets[values.is_null().to_numpy()] = _NULL_BUCKET
        return buckets

    def count(self, frames: Iterable[pl.DataFrame]) -> Array:
        """The rows in each bucket."""
        counts = np.zeros(BUCKETS, np.int64)
        for frame in frames:
            counts += np.bincount(self.buckets(frame[self.name]), minlength=BUCKETS)
        return counts


def hashing() -> list[int]:
    """A few hashes, which show whether two processes hash alike. Versions of polars need not."""
    return [pl.Series([key]).hash(seed=0).item() for key in ("IBM", 1.0, 1)]


def _comparable(values: pl.Series) -> pl.Series:
    dtype = values.dtype
    if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return values.cast(pl.String)
    if dtype.is_numeric():
        return values.cast(pl.Float64)  # polars hashes both zeros alike, and every NaN
    if dtype in (pl.Datetime, pl.Duration):
        return values.to_physical() // (10**6 // nanos_per_tick(dtype))
    if dtype in (pl.Boolean, pl.Date, pl.Time, pl.Binary):
        return values
    raise SettingError(
        f"Rows cannot be shared out by {values.name!r}, which is {dtype}. Name a column of text, numbers or times."
    )


def assign(rows: Array, workers: int) -> Array:
    """Each bucket's worker: the fullest bucket first, to whoever has the fewest rows so far."""
    owners = (np.arange(BUCKETS) % workers).astype(np.uint16)
    loads = [(0.0, worker) for worker in range(workers)]
    fullest = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)]
    for bucket, count in zip(fullest.tolist(), rows[fullest].tolist(), strict=True):
        load, worker = loads[0]
        owners[bucket] = worker
        heapq.heapreplace(loads, (load + count, worker))
    return owners


def imbalance(rows: Array) -> float:
    """The busiest worker's rows over an even share."""
    return float(rows.max() / rows.mean()) if rows.any() else 1.0
