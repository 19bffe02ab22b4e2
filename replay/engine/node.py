"""What every operator is: a function from its inputs' changes to its own, and a contract about the table it makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import Array
from replay.engine.lineage import Lineage
from replay.engine.profiled import Profiled
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import HIDDEN, Order
from replay.errors import QueryError, require_column

type IdTest = Callable[[Array], Array]
"""From row ids to a flag for each."""


@dataclass(slots=True)
class Tick:
    """Where the replay stands in the cycle being run."""

    clock: int
    is_last: bool = False
    is_history: bool = False
    """Whether these rows come before `start`."""
    start: int | None = None
    """The simulation's `start`, if it has one."""
    is_cut_short: bool = False
    """Whether the simulation's `end` leaves later rows unread."""

    @property
    def ends_data(self) -> bool:
        """Whether no row can ever follow, so that every open row becomes final."""
        return self.is_last and not self.is_cut_short


@dataclass(frozen=True)
class Backlog:
    """Rows that an operator keeps open after the clock has passed their time."""

    oldest: Callable[[], int | None]
    """The earliest such time, in nanoseconds, or None if no row is open."""
    has_deadline: bool
    """Whether the clock alone ends each row's wait."""


class Node(Profiled):
    """An operator in a query. A subclass calls `declare` once in its constructor, and implements `compute`."""

    passes_rows_at_once = False
    """Whether it puts each row of its first parent in the cycle that brings it, in order of id, and removes none."""

    def __init__(self, label: str, *parents: Node) -> None:
        super().__init__(label)
        self.parents = parents
        self.producer: Node = self
        """The node whose changes are this table's."""
        self.inputs = tuple(parent.producer for parent in parents)
        self.change: Change | None = None
        """What changed in the current cycle."""
        self.follows_statistics: bool = any(parent.follows_statistics for parent in parents)
        self.has_readers = False
        """Whether an operator or a file has been built on its schema."""
        for parent in parents:
            parent.has_readers = True

    def declare(
        self,
        *,
        schema: Mapping[str, pl.DataType],
        kind: Kind,
        order: Order,
        time_column: str | None,
        clocks: frozenset[str],
        bar_ends: Mapping[str, bool],
        timed_by: Sequence[Node],
        backlog: Backlog | None,
        is_history: IdTest,
        lineage: Lineage,
        runs_every_cycle: bool,
        can_retry: bool,
        cost_follows_batch: bool,
        path: str,
    ) -> None:
        """State the operator's whole contract. Nothing has a default, so nothing is inherited by accident.

        Args:
            schema: Every column of its batches, in their order, hidden sort columns included.
            kind: What it promises about its changes.
            order: The order of its rows.
            time_column: The column that `bars`, `merge` and time windows use unless told otherwise.
            clocks: The columns that hold each row's time on the clock, and that `frontier` speaks for.
            bar_ends: The columns that may hold the end of a bar, and for each, whether all its values surely do.
            timed_by: The parents whose clock times its rows carry. Its frontier is never ahead of theirs.
            backlog: Its own rows that stay open behind those frontiers, if there can be any.
            is_history: Tells which ids are of rows from before `start`, which are never handed over.
            lineage: Which columns it copies, which rows can affect each other, and how it numbers its own.
            runs_every_cycle: Whether the clock alone can change the table, with no change in any input.
            can_retry: Whether `compute` can be called again for the same cycle after it has raised.
            cost_follows_batch: Whether its time in a cycle is known not to grow with the rows before.
            path: How the work is done, for `explain`.
        """
        self.schema, self.kind, self.order = dict(schema), kind, order
        self.time_column, self.clocks, self.bar_ends = time_column, clocks, bar_ends
        self.is_history, self.runs_every_cycle, self.can_retry = is_history, runs_every_cycle, can_retry
        self.lineage, self.cost_follows_batch, self.path = lineage, cost_follows_batch, path
        self.timed_by = tuple(timed_by)
        # Gathered once, so that no question in a cycle has to walk up a long chain of operators.
        backlogs = [each for parent in timed_by for each in parent._backlogs]
        self._backlogs: tuple[Backlog, ...] = tuple(dict.fromkeys([*backlogs, backlog] if backlog else backlogs))

    def compute(self, tick: Tick) -> Change | None:
        """This cycle's change to the table, from the `change` of each of `inputs`."""
        raise NotImplementedError

    @property
    def incoming(self) -> Change:
        """The change of the only input, for an operator that does not run every cycle."""
        change = self.inputs[0].change
        assert change is not None
        return change

    def frontier(self, tick: Tick) -> int:
        """The time, in nanoseconds, up to which all of the table's rows have come and are final."""
        frontier = tick.clock
        for backlog in self._backlogs:
            if (oldest := backlog.oldest()) is not None:
                frontier = min(frontier, oldest - 1)
        return frontier

    @property
    def frontier_is_clock(self) -> bool:
        return not self._backlogs

    @property
    def settles_promptly(self) -> bool:
        """Whether every row is final within a bounded time, so that open rows cannot pile up."""
        has_deadlines = bool(self.clocks) and all(backlog.has_deadline for backlog in self._backlogs)
        return self.kind is Kind.APPENDS or (self.kind is Kind.SETTLES and has_deadlines)

    def follows_clock(self, column: str) -> bool:
        """Whether `frontier` holds for the column. An operator that builds on a yes calls `require_clock`."""
        return column in self.clocks

    def require_clock(self) -> None:
        """Make it an error for user code upstream to change the times in `clocks`."""
        pending, seen = [self], {self}
        while pending:
            node = pending.pop()
            node.on_clock_required()
            pending += [parent for parent in node.timed_by if parent not in seen]
            seen.update(node.timed_by)

    def on_clock_required(self) -> None:
        """For an operator that cannot know beforehand whether its `clocks` hold."""

    def bar_ends_in(self, copies: Mapping[str, str | None]) -> dict[str, bool]:
        """The `bar_ends` of a table whose columns are copies of these columns of this one."""
        return {
            name: self.bar_ends[original]
            for name, original in copies.items()
            if original is not None and original in self.bar_ends
        }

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

    def require(self, column: str, table: str = "The table") -> tuple[str, pl.DataType]:
        return require_column(column, self.visible, table), self.schema[column]

    def require_time(self, column: str | None, operation: str) -> tuple[str, pl.Datetime]:
        """The given datetime column, or else the table's own."""
        column = self.time_column if column is None else column
        if column is None:
            raise QueryError(
                f"{operation} needs a time column, and this table's is gone. Keep it in the operations before,"
                " or name another with time=."
            )
        _, dtype = self.require(column)
        if not isinstance(dtype, pl.Datetime):
            raise QueryError(f"{operation} needs a datetime column, but {column!r} is {dtype}. Name one with time=.")
        return column, dtype
