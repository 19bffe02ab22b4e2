"""What the tables have in common whose rows are made during the run, each stamped with the clock's time."""

from collections.abc import Mapping

import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import Array
from replay.engine.lineage import Ids, Lineage
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import Order

TIME = "Timestamp"


class MadeOnClock(Node):
    """A subclass gives its rows in time order, in the first cycle whose clock has reached them."""

    def __init__(self, label: str, *parents: Node, schema: Mapping[str, pl.DataType], path: str) -> None:
        """The schema has `TIME`, in nanoseconds. Without a parent to prompt it, it runs in every cycle."""
        super().__init__(label, *parents)
        self._rows = self._history_rows = 0
        self.declare(
            schema=schema,
            kind=Kind.APPENDS,
            order=Order(),
            time_column=TIME,
            clocks=frozenset([TIME]),
            bar_ends={},
            timed_by=[],
            backlog=None,
            is_history=self._is_history,
            runs_every_cycle=not parents,
            can_retry=not parents,
            cost_follows_batch=True,
            lineage=Lineage({}, None, Ids.NEW, is_presumed=bool(parents)),
            path=path,
        )

    def new_rows(self, clock: int) -> Batch | None:
        raise NotImplementedError

    def compute(self, tick: Tick) -> Change | None:
        if (rows := self.new_rows(tick.clock)) is None:
            return None
        first, self._rows = self._rows, self._rows + rows.length
        # By their times and not by the tick, since a table built during the run gets both kinds of row at once.
        if tick.start is not None and first == self._history_rows:
            self._history_rows += int(rows.times(TIME).searchsorted(tick.start))
        return Change(rows, first)

    def _is_history(self, ids: Array) -> Array:
        return ids < self._history_rows
