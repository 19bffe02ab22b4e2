"""The unit of the integers that store a column."""

import polars as pl

from replay.times.durations import NANOS_PER_DAY
from replay.times.instants import NANOS_PER_UNIT


def nanos_per_tick(dtype: pl.DataType) -> int:
    """The nanoseconds in one step of the integers that store `dtype`; 1 for a time of day or a number."""
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return NANOS_PER_UNIT[dtype.time_unit]
    return NANOS_PER_DAY if dtype == pl.Date else 1
