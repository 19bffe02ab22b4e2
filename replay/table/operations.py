"""The fluent API. Each method normalises its arguments and hands them to an operator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from replay.engine.node import Node
from replay.engine.operators.groups.aggregate import Aggregate, whole_rows
from replay.engine.operators.groups.bars import Bars
from replay.engine.operators.joins.choice import live_join
from replay.engine.operators.joins.join_spec import Names, join_spec
from replay.engine.operators.joins.lookup_join import LookupJoin, described
from replay.engine.operators.rows.limit import limit
from replay.engine.operators.rows.map_batches import MapBatches
from replay.engine.operators.rows.merge import Merge
from replay.engine.operators.rows.ordering import Reverse, Sort
from replay.engine.operators.rows.update import Update
from replay.engine.operators.rows.where import Where
from replay.engine.operators.windows.update_by import UpdateBy
from replay.errors import QueryError
from replay.formulas import Call, Formula, compile_call, compile_condition, parse_names
from replay.outputs.coroutines import Awaiting
from replay.outputs.formats import Format
from replay.outputs.user_function import BatchFunction, name_of
from replay.run.settings import positive_duration
from replay.sources.opening import Source, paths_of, read_whole
from replay.table.labels import flattened, label_of
from replay.table.outputs import Outputs
from replay.times.durations import Duration

Formulas: TypeAlias = Formula | Iterable[Formula]
Params: TypeAlias = Mapping[str, object] | None


class Table(Outputs):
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

    def _derived(self, build: Callable[[], Node], *others: "Table") -> "Table":
        for other in others:
            if not isinstance(other, Table):
                raise QueryError(f"Expected a live table, but got {type(other).__name__}. Add it with add_table first.")
            if other._query is not self._query:
                raise QueryError(
                    "These tables belong to different simulations. Add both to one, so they share a clock."
                )
        with self._query.between_cycles():
            node = build()
            return Table(self._query, node, self._query.add(node, [each._history for each in (self, *others)]))

    def _calls(self, formulas: Formulas, params: Params) -> list[Call]:
        return [compile_call(each, self._node.visible, params) for each in flattened([formulas])]

    def _names(self, names: Names | None) -> list[str]:
        return parse_names(names, self._node.visible)

    def where(self, *conditions: Formulas, params: Params = None) -> "Table":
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

    def update(self, *formulas: Formulas, params: Params = None) -> "Table":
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

    def view(self, *columns: Formulas, params: Params = None) -> "Table":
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

    def aj(
        self,
        right: "Table",
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> "Table":
        """Give each row the last right row at or before its time, or nulls if there is none.

        Args:
            right: A live table of the same simulation. Of its rows with equal times, the last wins.
            on: The keys and then the as-of match, as "Sym,Timestamp" or a list. "Sym=Ticker" and "Timestamp>=QuoteTime"
                pair different names, and ">" leaves out equal times.
            joins: The right columns to take, as "Bid,Ask" or a list; "New=Old" renames. By default, all but those named
                like a left column of `on`.
            tolerance: The greatest distance that still matches: a duration such as "1m", or a number if the match is on
                numbers.
            lateness: For a match on another column than the right table's clock, a promise that its values are at most
                this far behind the clock. Left rows then become final, and need not all be held. A row that breaks it
                is an error.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> rows = {"Timestamp": ["09:29", "09:35"], "Sym": ["A", "A"], "Bid": [1.5, 2.5]}
            >>> quotes = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> joined = trades.aj(quotes, "Sym,Timestamp", "Bid")
            >>> _ = sim.run()
            >>> joined["Bid"].to_list()
            [1.5, None, 2.5]
        """
        return self._join(label_of("aj", on), right, on, joins, forward=False, tolerance=tolerance, lateness=lateness)

    def raj(
        self,
        right: "Table",
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> "Table":
        """Give each row the first right row at or after its time.

        A row shows nulls until its match is released. Subscribers get it once, when it is final.

        Args:
            right: A live table of the same simulation. Of its rows with equal times, the first wins.
            on: The keys and then the as-of match, as "Sym,Timestamp" or a list. "Sym=Ticker" and "Timestamp<=QuoteTime"
                pair different names, and "<" leaves out equal times.
            joins: The right columns to take, as "Bid,Ask" or a list; "New=Old" renames. By default, all but those named
                like a left column of `on`.
            tolerance: The greatest distance that still matches: a duration such as "1m", or a number if the match is on
                numbers. Give one if a key may never get another right row, or its left rows wait until the end.
            lateness: For a match on another column than the right table's clock, a promise that its values are at most
                this far behind the clock. Left rows then become final, and need not all be held. A row that breaks it
                is an error.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> rows = {"Timestamp": ["09:29", "09:35"], "Sym": ["A", "A"], "Bid": [1.5, 2.5]}
            >>> quotes = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> joined = trades.raj(quotes, "Sym,Timestamp", "NextBid=Bid", tolerance="10m")
            >>> _ = sim.run()
            >>> joined["NextBid"].to_list()
            [2.5, None, None]
        """
        return self._join(label_of("raj", on), right, on, joins, forward=True, tolerance=tolerance, lateness=lateness)

    def natural_join(self, right: "Table | Source", on: Names, joins: Names | None = None) -> "Table":
        """Give each row the one right row with its key, or nulls if there is none.

        Args:
            right: A frame, a file or a live table. A repeated key in it is an error. When a live table's row changes,
                so do all the rows that were given it.
            on: The keys, as "Sym" or a list. "Sym=Ticker" pairs different names.
            joins: The right columns to take, as "Bid,Ask" or a list; "New=Old" renames. By default, all but those named
                like a left column of `on`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> joined = trades.natural_join(pl.DataFrame({"Sym": ["A"], "Sector": ["Energy"]}), "Sym")
            >>> _ = sim.run()
            >>> joined["Sector"].to_list()
            ['Energy', None, 'Energy']
        """
        label = label_of("natural_join", on)
        if isinstance(right, Table):
            return self._join(label, right, on, joins)
        frame = read_whole(right)
        self._query.add_source_paths(paths_of(right))
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)
        frame = self._query.copy_lookup(frame, spec.right_key_names)
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)  # the keys may have widened
        return self._derived(lambda: LookupJoin(label, self._node, frame, spec))

    def _join(self, label: str, right: "Table", on: Names, joins: Names | None, **as_of: Any) -> "Table":
        def build() -> Node:
            sides = self._node, right._node
            return live_join(label, *sides, join_spec(*sides, on, joins, self._query.readers, **as_of))

        return self._derived(build, right)

    def last_by(self, by: Names | None = None) -> "Table":
        """The last row of each key, with the keys first and in order of first appearance.

        Args:
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> latest = trades.last_by("Sym")
            >>> _ = sim.run()
            >>> latest["Size"].to_list()
            [30, 20]
        """
        return self._aggregated(label_of("last_by", by), whole_rows(self._node, self._names(by), "last"), by)

    def first_by(self, by: Names | None = None) -> "Table":
        """The first row of each key, with the keys first and in order of first appearance.

        Args:
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> opening = trades.first_by("Sym")
            >>> _ = sim.run()
            >>> opening["Size"].to_list()
            [10, 20]
        """
        return self._aggregated(label_of("first_by", by), whole_rows(self._node, self._names(by), "first"), by)

    def agg_by(self, aggs: Formulas, by: Names | None = None, *, params: Params = None) -> "Table":
        """One row of aggregates per key, in order of first appearance.

        Args:
            aggs: One aggregate or a list, each like "Notional=sum(Price * Size)" or `pl.col("Size").sum()`. The choices
                are `count()`, `count(x)`, `count_distinct(x)`, `sum(x)`, `avg(x)`, `wavg(x, weight)`, `var(x)`,
                `std(x)`, `min(x)`, `max(x)`, `first(x)` and `last(x)`.
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> totals = trades.agg_by(["Volume=sum(Size)", "N=count()"], "Sym")
            >>> _ = sim.run()
            >>> totals.to_polars().rows()
            [('A', 40, 2), ('B', 20, 1)]
        """
        return self._aggregated(label_of("agg_by", aggs, by), self._calls(aggs, params), by)

    def _aggregated(self, label: str, calls: list[Call], by: Names | None) -> "Table":
        return self._derived(lambda: Aggregate(label, self._node, calls, self._names(by), self._query.readers))

    def bars(
        self,
        period: Duration,
        aggs: Formulas,
        by: Names | None = None,
        *,
        time: str | None = None,
        params: Params = None,
    ) -> "Table":
        """Aggregates per key and time bucket `[start, end)`. The time column holds `end`.

        Snapshots show the open bars too. Subscribers get each bar once, when it has closed.

        Args:
            period: The length of a bucket, such as "1m". Buckets follow the local clock of the time column's zone.
            aggs: One aggregate or a list, each like "High=max(Price)". The choices are `count()`, `count(x)`,
                `count_distinct(x)`, `sum(x)`, `avg(x)`, `wavg(x, weight)`, `var(x)`, `std(x)`, `min(x)`, `max(x)`,
                `first(x)` and `last(x)`.
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.
            time: The datetime column to bucket by; by default the table's own.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> bars = trades.bars("5m", "Volume=sum(Size)")
            >>> _ = sim.run()
            >>> [(f"{end:%H:%M}", volume) for end, volume in bars.to_polars().rows()]
            [('09:35', 30), ('09:40', 30)]
        """
        label, calls = label_of("bars", period, aggs, by), self._calls(aggs, params)
        period_ns, keys = positive_duration(period, "period"), self._names(by)
        return self._derived(lambda: Bars(label, self._node, period_ns, calls, keys, time, self._query.readers))

    def update_by(
        self, ops: Formulas, by: Names | None = None, *, time: str | None = None, params: Params = None
    ) -> "Table":
        """Add or replace running and rolling columns, worked out for each key from its rows so far.

        Args:
            ops: One call or a list, each like "Ema=ema(Bid, '10s')". The choices are `fill(x)`, `lag(x, n=1)`,
                `delta(x, n=1)`, `cum_sum(x)`, `cum_min(x)`, `cum_max(x)`, `ema(x, decay)`, and with `(x, window)`
                `rolling_sum`, `rolling_avg`, `rolling_min`, `rolling_max`, `rolling_count` and `rolling_std`. A decay
                or window is a duration such as '1m', or a number of rows.
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.
            time: The datetime column that durations refer to; by default the table's own.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> running = trades.update_by("Total=cum_sum(Size)", "Sym")
            >>> _ = sim.run()
            >>> running["Total"].to_list()
            [10, 20, 40]
        """
        label, calls, keys = label_of("update_by", ops, by), self._calls(ops, params), self._names(by)
        return self._derived(lambda: UpdateBy(label, self._node, calls, keys, time, self._query.readers))

    def reverse(self) -> "Table":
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

    def sort(self, by: Names, descending: bool | Sequence[bool] = False) -> "Table":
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

    def head(self, n: int) -> "Table":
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
        return self._derived(lambda: limit(label_of("head", n), self._node, n, from_end=False))

    def tail(self, n: int) -> "Table":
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
        return self._derived(lambda: limit(label_of("tail", n), self._node, n, from_end=True))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        *,
        format: Format = "polars",
        schema: Mapping[str, Any] | None = None,
        keeps_time: bool = True,
    ) -> "Table":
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
    flat = [each for item in tables for each in (item if isinstance(item, list | tuple) else [item])]
    if not flat or not isinstance(flat[0], Table):
        raise QueryError("merge needs live tables, as in merge(trades, more_trades).")
    live: list[Table] = flat  # type: ignore[assignment]
    return live[0]._derived(lambda: Merge("merge()", [each._node for each in live]), *live[1:])
