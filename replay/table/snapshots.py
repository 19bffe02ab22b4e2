"""Reading a live table: the half of `Table` that changes nothing."""

from typing import TYPE_CHECKING, Any

import polars as pl
import pyarrow as pa

from replay.engine.change import Kind
from replay.engine.node import Node
from replay.engine.rows.numbers import LOWEST
from replay.errors import QueryError, SourceError, require_column
from replay.outputs.formats import to_arrow, to_pandas
from replay.outputs.history import ARRANGED_FOR_PREVIEW, History
from replay.run.query import Query

if TYPE_CHECKING:
    import pandas as pd

_KINDS = {Kind.APPENDS: "appends", Kind.SETTLES: "settles", Kind.CHANGES: "changes"}


class Snapshots:
    """Each reading is of the last finished cycle, and is safe from any thread."""

    def __init__(self, query: Query, node: Node, history: History) -> None:
        self._query, self._node, self._history = query, node, history

    @property
    def name(self) -> str:
        """A source's name, or the operation that made the table.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> trades.last_by("Sym").name
            'last_by(Sym)'
        """
        return self._node.label

    @property
    def schema(self) -> pl.Schema:
        """The columns' names and polars types, which are known before the run.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> trades.schema["Price"]
            Float64
        """
        return self._node.visible

    @property
    def columns(self) -> list[str]:
        """The columns' names.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> trades.columns
            ['Timestamp', 'Sym', 'Price', 'Size']
        """
        return list(self.schema)

    def __len__(self) -> int:
        with self._query.snapshots:
            return len(self._history)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, column: str) -> pl.Series:
        if not isinstance(column, str):  # also for `list(table)` and `for`, which ask for item 0
            raise QueryError(
                "A live table cannot be iterated, and takes only a column's name in brackets. Choose rows with"
                " where('Price > 1') and columns with view('Sym', 'Price'), or take its rows so far with to_polars()."
            )
        require_column(column, self.schema)
        return self.to_polars()[column]

    def __contains__(self, column: object) -> bool:
        return column in self.schema

    def _ipython_key_completions_(self) -> list[str]:
        return self.columns

    def __repr__(self) -> str:
        from replay.display.forms import table_text

        return table_text(self)

    def _repr_html_(self) -> str:
        from replay.display.forms import table_html

        return table_html(self)

    def to_polars(self) -> pl.DataFrame:
        """The rows as of the last finished cycle, as a polars frame. Safe from any thread.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> _ = sim.run()
            >>> trades.to_polars().shape
            (100, 4)
        """
        return self._query.contents(self._history).frame(self._node)

    def to_pandas(self) -> "pd.DataFrame":
        """The rows as of the last finished cycle, as a pandas frame. Safe from any thread.

        Integer and boolean columns that hold nulls get pandas' nullable types.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> _ = sim.run()
            >>> trades.to_pandas().shape
            (100, 4)
        """
        return to_pandas(self.to_polars())

    def to_arrow(self) -> pa.Table:
        """The rows as of the last finished cycle, as a pyarrow table. Safe from any thread.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> _ = sim.run()
            >>> trades.to_arrow().num_rows
            100
        """
        return to_arrow(self.to_polars())

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def preview(self, rows: int = 10) -> pl.DataFrame:
        """The newest rows, or the top ones of a sorted or reversed table, as a polars frame.

        Args:
            rows: How many rows at most.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> _ = sim.run()
            >>> trades.preview(3).equals(trades.to_polars().tail(3))
            True
        """
        with self._query.snapshots:
            contents = self._history.contents(max(rows, ARRANGED_FOR_PREVIEW))
        return contents.preview(self._node, rows)

    def explain(self) -> str:
        """Each operator behind this table, with how its rows change and the path that it takes.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table(replay.sample_market(quotes=0, trades=100)[1])
            >>> trades.where("Size > 100").explain()
            where(Size > 100)  [appends; row by row]
              ...  [appends; ...]
        """
        lines: list[str] = []
        seen: set[Node] = set()
        stack = [(self._node, 0)]
        while stack:
            node, depth = stack.pop()
            detail = "see above" if node in seen else f"{_KINDS[node.kind]}; {node.path}"
            lines.append(f"{'  ' * depth}{node.label}  [{detail}]")
            if node not in seen:
                stack += [(parent, depth + 1) for parent in reversed(node.parents)]
            seen.add(node)
        return _Text("\n".join(lines))


def refuse_table_before_its_run(source: object) -> None:
    """A live table is an Arrow stream of its rows so far, so it would pass for a source with none."""
    if isinstance(source, Snapshots) and source._query.tick.clock == LOWEST:
        raise SourceError(
            f"{source.name!r} is a live table, and has no rows until its simulation runs. Build on it as it is, or"
            " pass the frame or file that it came from. To replay its result, run its simulation first."
        )


class _Text(str):
    """Shows its lines in a notebook, where a plain string would show its escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
