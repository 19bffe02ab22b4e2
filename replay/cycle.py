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
    """One cycle of a `for cycle in sim.cycles()` loop, after the tables have taken its rows.

    Attributes:
        index: The cycle's row in the statistics, from 0.
        time_ns: The clock, in nanoseconds since 1970.

    Example:
        >>> sim = replay.AutoTuningSimulation(min_step="6h")
        >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
        >>> [cycle.index for cycle in sim.cycles()]
        [0, 1, 2]
    """

    def __init__(self, loop: Loop, outlets: dict[Node, Outlet]) -> None:
        self.index = loop.cycles_computed - 1
        self.time_ns = loop.query.tick.clock
        self._loop, self._outlets = loop, outlets
        self._rows: dict[Node, pl.DataFrame] = {}

    @property
    def time(self) -> "pd.Timestamp":
        """The clock, in the data's zone.

        Example:
            >>> sim = replay.AutoTuningSimulation(start="2024-03-01 09:30", min_step="1m", max_step="1m")
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> str(next(sim.cycles()).time)
            '2024-03-01 09:31:00-05:00'
        """
        import pandas as pd

        return pd.Timestamp(self.time_ns, tz=self._loop.log.zone)

    def rows(self, table: Table, *, format: Format = "polars") -> Any:
        """What a subscriber of the table gets in this cycle, or an empty frame. Ask inside the loop's body.

        Args:
            table: A table of the simulation.
            format: The kind of frame: "polars", "pandas" or "arrow".

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sum(len(cycle.rows(quotes, format="pandas")) for cycle in sim.cycles())
            1000
        """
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
