"""Where rows enter the query."""

from collections.abc import Callable, Mapping

import polars as pl

from replay.engine.change import Change, Kind, RowCounter
from replay.engine.lineage import Ids, Lineage
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import Order


class SourceNode(Node):
    def __init__(
        self,
        name: str,
        schema: Mapping[str, pl.DataType],
        time_column: str | None,
        release: Callable[[int], Batch | None],
    ) -> None:
        """`release` gives the rows up to a time that it has not given before."""
        super().__init__(name)
        self._release, self._counter = release, RowCounter()
        self.declare(
            schema=schema,
            kind=Kind.APPENDS,
            order=Order(),
            time_column=time_column,
            clocks=frozenset([] if time_column is None else [time_column]),
            bar_ends={},
            timed_by=[],
            backlog=None,
            is_history=self._counter.is_history,
            lineage=Lineage({}, keys=None, ids=Ids.NEW),
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=True,
            path="released by the clock",
        )

    def compute(self, tick: Tick) -> Change | None:
        rows = self._release(tick.clock)
        return None if rows is None else self._counter.appended(rows, tick.is_history)
