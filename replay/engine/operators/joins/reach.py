"""How far back a changed right row reaches among left rows that are never final. Mostly, that is only the latest."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.engine.change import Change
from replay.engine.jit import INT, INTS, NO_INTS, POSITIONS, Array, grown, kernel, writes
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.parked import ParkedRows

_ROWS_PER_ZONE = 64


@kernel((POSITIONS, INTS))
def lowest_value(codes: Array, values: Array) -> int:
    """Rows with code 0 have no value."""
    lowest = HIGHEST
    for row in range(len(codes)):
        lowest = min(lowest, values[row] if codes[row] else HIGHEST)
    return lowest


@kernel((writes(np.int64), writes(np.int64), INT, INT, INT, POSITIONS, INTS))
def _add(firsts: Array, highs: Array, zones: int, rows_per_zone: int, first: int, codes: Array, values: Array) -> int:
    highest = highs[zones - 1] if zones else LOWEST
    for start in range(0, len(codes), rows_per_zone):
        for row in range(np.uint64(start), np.uint64(min(start + rows_per_zone, len(codes)))):
            highest = max(highest, values[row] if codes[row] else LOWEST)
        firsts[zones], highs[zones] = first + start, highest
        zones += 1
    return zones


class Zones:
    """For each run of neighbouring rows: the number of its first, and the highest value in it or before it."""

    def __init__(self) -> None:
        self._firsts, self._highs, self._zones = NO_INTS, NO_INTS, 0

    def add(self, first: int, codes: Array, values: Array) -> None:
        """Add rows whose numbers count up from `first`."""
        if (most := self._zones + len(codes) // _ROWS_PER_ZONE + 1) > len(self._highs):
            self._firsts, self._highs = grown(self._firsts, most), grown(self._highs, most)
        self._zones = _add(self._firsts, self._highs, self._zones, _ROWS_PER_ZONE, first, codes, values)

    def first_reaching(self, value: int) -> int | None:
        """The number of a row before which all values are below this one, or None if all are."""
        zone = self._highs[: self._zones].searchsorted(value)
        return self._firsts.item(zone) if zone < self._zones else None

    def drop_from(self, first: int) -> None:
        self._zones = int(self._firsts[: self._zones].searchsorted(first))

    def state_bytes(self) -> int:
        return self._firsts.nbytes + self._highs.nbytes


class ParkedLeftRows:
    """Rows that stay in their batches until a right row reaches back to their values."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self._parked, self._zones = ParkedRows(schema), Zones()

    def try_push(self, change: Change, codes: Array, values: Array) -> bool:
        if change.first_id is None or not self._parked.try_push(change):
            return False
        self._zones.add(change.first_id, codes, values)
        return True

    def pop_reaching(self, value: int) -> list[Change]:
        """Take off at least the rows whose values are no lower than this one."""
        if not self._parked.rows or (first_id := self._zones.first_reaching(value)) is None:
            return []
        popped = self._parked.pop_from(first_id)
        self._zones.drop_from(popped[0].ids.item(0))
        return popped

    def state_bytes(self) -> int:
        return self._parked.state_bytes() + self._zones.state_bytes()
