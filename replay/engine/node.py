"""What every operator is: a step from its inputs' changes to its own, and facts about the table it makes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import Array
from replay.engine.origin import caller
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import gather
from replay.engine.rows.order import HIDDEN, Order
from replay.errors import QueryError, require_column

_TWICE = np.zeros(2, np.int32)


@dataclass(slots=True)
class Tick:
    """Where the replay stands in the cycle being run."""

    clock: int
    is_last: bool = False
    is_history: bool = False
    """Whether these rows come before the simulation's `start`."""


class Step:
    """Something that runs in a cycle, with the totals that the profile shows."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.origin = caller()
        self.calls = self.rows_in = self.rows_out = self.nanos = 0
        self.last_nanos = 0
        """The time taken in the latest cycle."""

    def state_bytes(self) -> int:
        """The memory that it keeps between cycles."""
        return sum(
            part.nbytes if isinstance(part, np.ndarray) else part.state_bytes()
            for part in vars(self).values()
            if not isinstance(part, Step) and (isinstance(part, np.ndarray) or hasattr(part, "state_bytes"))
        )


class Node(Step):
    """An operator. Its table is like its first parent's until its constructor says otherwise."""

    path = "row by row"
    """How the work is done, for `explain`."""
    runs_every_cycle = False
    """Whether the clock alone can change the table."""
    is_stateless = False
    """Whether a step that failed can be run again."""

    def __init__(self, label: str, *parents: "Node") -> None:
        super().__init__(label)
        like = parents[0] if parents else None
        self.parents = parents
        self.producer: Node = self
        """The node whose changes are this table's."""
        self.inputs = tuple(parent.producer for parent in parents)
        self.change: Change | None = None
        """What changed in the current cycle."""
        self.schema: dict[str, pl.DataType] = dict(like.schema) if like else {}
        """Every column of its batches, in their order, hidden ones included."""
        self.kind: Kind = like.kind if like else Kind.APPENDS
        self.order: Order = like.order if like else Order()
        self.time_column: str | None = like.time_column if like else None
        self.clocks: frozenset[str] = like.clocks if like else frozenset()
        """The time columns that `frontier` speaks for."""
        self.is_punctual: bool = like.is_punctual if like else True
        """Whether the frontier is always the clock."""
        self.follows_statistics: bool = any(parent.follows_statistics for parent in parents)
        self.history_rows = 0
        self.has_readers = False
        """Whether an operator or a file has been built on its schema."""
        for parent in parents:
            parent.has_readers = True

    def step(self, tick: Tick) -> Change | None:
        raise NotImplementedError

    @property
    def incoming(self) -> Change:
        """The change that an operator with one input is stepped for."""
        change = self.inputs[0].change
        assert change is not None
        return change

    def frontier(self, tick: Tick) -> int:
        """The time, in nanoseconds, up to which all of the table's rows have come and are final."""
        return self.parents[0].frontier(tick) if self.parents else tick.clock

    def follows_clock(self, column: str) -> bool:
        """Whether `frontier` holds for the column. Asking tells the operators above that it must."""
        if column in self.clocks:
            self.rely_on_clocks()
        return column in self.clocks

    def rely_on_clocks(self) -> None:
        for parent in self.parents[:1]:
            parent.rely_on_clocks()

    def is_live(self, ids: Array) -> Array:
        """Which of these rows are not history from before the simulation's `start`."""
        if self.producer is self and self.kind is Kind.APPENDS:
            return ids >= self.history_rows
        return self.parents[0].is_live(ids)

    @property
    def visible(self) -> pl.Schema:
        return pl.Schema({name: dtype for name, dtype in self.schema.items() if not name.startswith(HIDDEN)})

    @property
    def hidden(self) -> dict[str, pl.DataType]:
        return {key.column: self.schema[key.column] for key in self.order.keys}

    def shown(self, rows: Batch) -> pl.DataFrame:
        """The rows without their hidden columns."""
        frame = rows.frame()
        for key in self.order.keys:
            frame.drop_in_place(key.column)
        return frame

    def evaluated(self, rows: Batch, compute: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
        """The result of row-wise expressions on the rows.

        polars divides by a constant through its reciprocal, except in a chunk of one row. The last digit
        would then depend on the step, so no such chunk is shown to it.
        """
        frame = self.shown(rows)
        if rows.length == 1:
            return compute(pl.DataFrame([gather(series, _TWICE) for series in frame])).head(1)
        return compute(frame.rechunk())

    def require(self, column: str, table: str = "The table") -> tuple[str, pl.DataType]:
        return require_column(column, self.visible, table), self.schema[column]

    def require_time(self, column: str | None, operation: str) -> tuple[str, pl.Datetime]:
        """The given datetime column, or else the table's own."""
        column = self.time_column if column is None else column
        if column is None:
            raise QueryError(
                f"{operation} needs a time column, and this table's is gone. Keep it in the steps before,"
                " or name another with time=."
            )
        _, dtype = self.require(column)
        if not isinstance(dtype, pl.Datetime):
            raise QueryError(f"{operation} needs a datetime column, but {column!r} is {dtype}. Name one with time=.")
        return column, dtype
