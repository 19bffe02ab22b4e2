"""`Table` itself, with the operations that choose, change and order rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from replay.engine.operators.rows.final import Final
from replay.engine.operators.rows.ordering import Reverse, Sort
from replay.engine.operators.rows.update import Update
from replay.engine.operators.rows.where import Where
from replay.errors import QueryError
from replay.formulas import compile_condition
from replay.outputs.coroutines import Awaiting
from replay.outputs.formats import Format
from replay.outputs.user_function import BatchFunction, name_of
from replay.table.building import Formulas, Names, Params
from replay.table.groups import Groups
from replay.table.joins import Joins
from replay.table.labels import flattened, label_of


class Table(Joins, Groups):
    """A live table. After every cycle it equals its query run in batch over the rows released so far.

    Tables come from `sim.add_table` and from the methods of other tables. A table keeps its rows only while you hold
    it.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
        >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
        >>> large = trades.where("Size > 10")
        >>> _ = sim.run()
        >>> len(large)
        2
    """

    def where(self, *conditions: Formulas, params: Params = None) -> Table:
        """The rows for which every condition is true. A null condition is not true.

        Args:
            *conditions: Formulas such as "Size >= 100 && Sym != `IBM`", or polars expressions.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> large = trades.where("Size >= least", "Sym == `A`", params={"least": 20})
            >>> _ = sim.run()
            >>> large["Size"].to_list()
            [30]
        """
        compiled = [compile_condition(each, self._node.visible, params) for each in flattened(conditions)]
        return self._derived(lambda: Where(label_of("where", *conditions), self._node, compiled))

    def update(self, *formulas: Formulas, params: Params = None) -> Table:
        """Add or replace columns. A formula sees the columns of those before it.

        Args:
            *formulas: Formulas such as "Mid=(Bid + Ask)/2", or named polars expressions. Each works out a row from that
                row alone.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> lots = trades.update("Lots=Size / lot", params={"lot": 10})
            >>> _ = sim.run()
            >>> lots["Lots"].to_list()
            [1.0, 2.0, 3.0]
        """
        label, flat = label_of("update", *formulas), flattened(formulas)
        return self._derived(lambda: Update(label, self._node, flat, params, keep_others=True))

    def view(self, *columns: Formulas, params: Params = None) -> Table:
        """Only the given columns, which may be renamed or computed as in `update`.

        Args:
            *columns: Names such as "Sym,Size", formulas such as "Shares=Size", or polars expressions and selectors.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> narrow = trades.view("Sym", "Shares=Size")
            >>> _ = sim.run()
            >>> narrow.columns
            ['Sym', 'Shares']
        """
        label, flat = label_of("view", *columns), flattened(columns)
        return self._derived(lambda: Update(label, self._node, flat, params, keep_others=False))

    def final(self, *, past_clock: bool = True) -> Table:
        """Only the rows that can no longer change: closed bars and sessions, or joins whose match is certain.

        The rows of a table such as `last_by` can change until the data ends, and appear only then.

        Args:
            past_clock: Whether to keep the rows that are later than the clock will ever be: the last bars and
                sessions, which only the end of the data closes. Pass False for alerts, or for whole bars alone.

        Example:
            >>> sim = replay.AutoTuningSimulation(min_step="1m", max_step="1m")
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> bars = trades.bars("5m", "Volume=sum(Size)")
            >>> closed = bars.final()
            >>> _ = sim.step()
            >>> len(bars), len(closed)
            (1, 0)
        """
        label = "final()" if past_clock else "final(past_clock=False)"
        return self._derived(lambda: Final(label, self._node, past_clock=past_clock))

    def reverse(self) -> Table:
        """The same rows, last first.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> newest_first = trades.reverse()
            >>> _ = sim.run()
            >>> newest_first["Size"].to_list()
            [30, 20, 10]
        """
        return Table(self._query, Reverse("reverse()", self._node), self._history)

    def sort(self, by: Names, descending: bool | Sequence[bool] = False) -> Table:
        """The rows in a stable order of the given columns, with nulls first.

        Args:
            by: The columns to sort by, as "Sym,Size" or a list.
            descending: Whether the greatest comes first: one flag for all the columns, or a list with one for each.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> ranked = trades.sort("Sym,Size", [False, True])
            >>> _ = sim.run()
            >>> ranked["Size"].to_list()
            [30, 10, 20]
        """
        names = self._names(by)
        flags = list(map(bool, descending)) if isinstance(descending, Iterable) else [bool(descending)] * len(names)
        return self._derived(lambda: Sort(label_of("sort", by), self._node, names, flags))

    def head(self, n: int) -> Table:
        """The first rows, in the table's order.

        Args:
            n: How many rows at most.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> largest = trades.sort("Size", descending=True).head(2)
            >>> _ = sim.run()
            >>> largest["Size"].to_list()
            [30, 20]
        """
        from replay.engine.operators.rows.limit import limit

        return self._derived(lambda: limit(label_of("head", n), self._node, n, from_end=False))

    def tail(self, n: int) -> Table:
        """The last rows, in the table's order.

        Args:
            n: How many rows at most.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> recent = trades.tail(2)
            >>> _ = sim.run()
            >>> recent["Size"].to_list()
            [20, 30]
        """
        from replay.engine.operators.rows.limit import limit

        return self._derived(lambda: limit(label_of("tail", n), self._node, n, from_end=True))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        *,
        format: Format = "polars",
        schema: Mapping[str, Any] | None = None,
        keeps_time: bool = True,
    ) -> Table:
        """Pass each cycle's rows through your own function.

        From a table that settles, such as bars, it gets each row when that is final. Its result should not depend on
        how rows fall into batches, which `replay.testing.assert_step_invariant` checks.

        Args:
            fn: Takes a batch and returns a frame. It is called once now, on an empty batch, unless `schema` is given.
            format: The kind of frame that it gets: "polars", "pandas" or "arrow".
            schema: The columns that it returns, as in `{"Sym": pl.String, "Score": pl.Float64}`.
            keeps_time: Pass False if it changes or reorders the time column.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> doubled = trades.map_batches(lambda batch: batch.assign(Twice=2 * batch["Size"]), format="pandas")
            >>> _ = sim.run()
            >>> doubled["Twice"].to_list()
            [20, 40, 60]
        """
        from replay.engine.operators.rows.map_batches import MapBatches

        label = label_of("map_batches", name_of(fn))
        function = BatchFunction(
            name_of(fn), partial(self._query.interrupts.guarded, Awaiting(fn)), format, self._node.visible
        )
        output, converts = function.output_schema(schema), format == "pandas" or schema is not None
        options = {"keeps_time": keeps_time, "converts": converts, "is_guess": schema is None}
        return self._derived(lambda: MapBatches(label, self._node, function, output, **options))


def merge(*tables: Table | Sequence[Table]) -> Table:
    """The rows of tables that have the same columns, interleaved by time.

    Args:
        *tables: Live tables of one simulation, or a list of them. Among equal times they keep this order.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> rows = {"Timestamp": ["09:30", "09:32"], "Size": [1, 3]}
        >>> first = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
        >>> rows = {"Timestamp": ["09:31"], "Size": [2]}
        >>> second = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
        >>> both = replay.merge(first, second)
        >>> _ = sim.run()
        >>> both["Size"].to_list()
        [1, 2, 3]
    """
    from replay.engine.operators.rows.merge import Merge

    live: list[Table] = flattened(tables)
    if not live or not isinstance(live[0], Table):
        raise QueryError("merge needs live tables, as in merge(trades, more_trades).")
    return live[0]._derived(lambda: Merge("merge()", [each._node for each in live]), *live[1:])
