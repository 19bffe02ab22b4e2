"""Where rows enter the query."""

from collections.abc import Callable, Mapping

import polars as pl

from replay.engine.change import Change
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch


class Source(Node):
    path = "released by the clock"
    runs_every_cycle = True

    def __init__(
        self,
        name: str,
        schema: Mapping[str, pl.DataType],
        time_column: str | None,
        release: Callable[[int], Batch | None],
    ) -> None:
        """`release` gives the rows up to a time that it has not given before."""
        super().__init__(name)
        self.schema = dict(schema)
        self.time_column = time_column
        self.clocks = frozenset([] if time_column is None else [time_column])
        self._release = release
        self._released = 0

    def step(self, tick: Tick) -> Change | None:
        rows = self._release(tick.clock)
        if rows is None:
            return None
        self._released += rows.length
        return Change(rows, self._released - rows.length)
