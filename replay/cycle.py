"""What the body of a `for cycle in sim.cycles()` loop is given."""

from typing import TYPE_CHECKING, Any

import polars as pl

from replay.engine.node import Node
from replay.errors import QueryError, StateError
from replay.outputs.formats import Format, converter
from replay.outputs.outlets import Outlet
from replay.run.loop import Loop
from replay.table import Table

if TYPE_CHECKING:
    import pandas as pd


class Cycle:
    def __init__(self, loop: Loop, outlets: dict[Node, Outlet]) -> None:
        self.index = loop.cycles_computed - 1
        """The cycle's row in the statistics."""
        self.time_ns = loop.query.tick.clock
        self._loop, self._outlets = loop, outlets
        self._rows: dict[Node, pl.DataFrame] = {}

    @property
    def time(self) -> "pd.Timestamp":
        """The clock, in the data's zone."""
        import pandas as pd

        return pd.Timestamp(self.time_ns, tz=self._loop.log.zone)

    def rows(self, table: Table, *, format: Format = "polars") -> Any:
        """What a subscriber of the table gets in this cycle, or an empty frame."""
        if not isinstance(table, Table) or table._query is not self._loop.query:
            raise QueryError("cycle.rows needs a table of the simulation that is being run.")
        node = table._node
        if node not in self._rows:
            if self.index != self._loop.cycles_computed - 1:
                raise StateError("This cycle is over. Ask for its rows inside the loop's body.")
            if node not in self._outlets:
                self._outlets[node] = Outlet("cycle.rows", node)
            change = node.producer.change
            frame = None if change is None else self._outlets[node].rows_due(change, self._loop.query.tick)
            self._rows[node] = pl.DataFrame(schema=node.visible) if frame is None else frame
        return converter(format)(self._rows[node].clone())

    def __repr__(self) -> str:
        return f"<Cycle {self.index} at {self.time}>"
