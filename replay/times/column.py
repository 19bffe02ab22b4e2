"""Reading a table's time column, batch by batch, in one way for the whole column."""

from dataclasses import dataclass

import polars as pl

from replay.times.faults import ColumnFault, refuse
from replay.times.zones import Zone

TICK_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
LIMIT_NS = 2**63 - 1


@dataclass(frozen=True)
class TimeOptions:
    unit: str | None = None
    format: str | None = None
    zone: Zone | None = None
    date: object = None


class TimeReader:
    def __init__(self, schema: pl.Schema, options: TimeOptions, survey: object) -> None:
        self.columns = schema.names()
        stored = schema.dtypes()[0]
        self._stored = pl.Datetime("ms") if stored == pl.Date else stored
        if not isinstance(self._stored, pl.Datetime):
            raise ColumnFault(f"{stored} values are not times.")
        self._zone = options.zone
        self.dtype = pl.Datetime(
            self._stored.time_unit, self._zone.name if self._zone else self._stored.time_zone
        )

    def read(self, frame: pl.DataFrame) -> pl.Series:
        times = frame[self.columns[0]].cast(self._stored)
        if self._zone:
            return (
                times.dt.convert_time_zone(self._zone.name)
                if times.dtype.time_zone
                else self._zone.localise(times)
            )
        return times

    def bounds_ns(self, least: int, greatest: int) -> tuple[int, int] | None:
        tick = TICK_NS[self.dtype.time_unit]
        return None if self._zone else (least * tick, greatest * tick)
