"""The unit of the integers that store a column."""

from collections.abc import Sequence

import polars as pl

from replay.times.durations import NANOS_PER_DAY
from replay.times.instants import NANOS_PER_UNIT


def nanos_per_tick(dtype: pl.DataType) -> int:
    """The nanoseconds in one step of the integers that store `dtype`; 1 for a time of day or a number."""
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return NANOS_PER_UNIT[dtype.time_unit]
    return NANOS_PER_DAY if dtype == pl.Date else 1


def common_datetime(dtypes: Sequence[pl.DataType]) -> pl.Datetime | None:
    """The finest unit, in the first one's zone. None unless all are datetimes, and all or none have a zone."""
    times = [dtype for dtype in dtypes if isinstance(dtype, pl.Datetime)]
    if len(times) < len(dtypes) or len({dtype.time_zone is None for dtype in times}) != 1:
        return None
    return pl.Datetime(min(times, key=nanos_per_tick).time_unit, times[0].time_zone)
