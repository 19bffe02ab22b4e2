"""The operations that read a second table."""

from typing import TYPE_CHECKING, Any, Self

import polars as pl

from replay.engine.node import Node
from replay.errors import FormulaError, SourceError
from replay.sources.opening import Source, read_whole
from replay.table.building import Building, Formulas, Names, Params
from replay.table.labels import label_of
from replay.times.durations import Duration, format_duration

if TYPE_CHECKING:
    from replay.engine.operators.joins.join_spec import JoinSpec


class Joins(Building):
    def aj(
        self,
        right: Self,
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> Self:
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
        right: Self,
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> Self:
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

    def natural_join(self, right: Self | Source, on: Names, joins: Names | None = None) -> Self:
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
        if isinstance(right, Building):
            return self._join(label, right, on, joins)
        from replay.engine.operators.joins.lookup_join import LookupJoin

        frame, spec = self._lookup(right, on, joins)
        return self._derived(lambda: LookupJoin(label, self._node, frame, spec))

    def window_join(
        self, right: Self, on: Names, window: tuple[Duration, Duration], aggs: Formulas, *, params: Params = None
    ) -> Self:
        """Give each row aggregates of the right rows of its key within a window of time around it.

        If the window reaches ahead, a row shows the aggregates so far. Subscribers get it once, when the clock has
        passed the window's end.

        Args:
            right: A live table of the same simulation.
            on: The keys, as "Sym" or a list. "Sym=Ticker" pairs different names. If the last is a datetime column, as
                in "Sym,Timestamp=QuoteTime", it gives the times; otherwise each table's own are used.
            window: Two durations, which give the window `(time + window[0], time + window[1]]`. So `("-5s", "0s")` is
                the last five seconds, and `("0s", "1m")` the next minute.
            aggs: One aggregate of right columns or a list, each like "Low=min(Bid)". The choices are those of `agg_by`.
                An empty window gives 0 for counts and sums, and null for the rest.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> rows = {"Timestamp": ["09:29", "09:33", "09:35"], "Sym": ["A", "A", "A"], "Bid": [1.5, 2.0, 3.0]}
            >>> quotes = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> joined = trades.window_join(quotes, "Sym", ("-5m", "0s"), ["Quotes=count()", "MeanBid=avg(Bid)"])
            >>> _ = sim.run()
            >>> joined.to_polars().select("Quotes", "MeanBid").rows()
            [(1, 1.5), (0, None), (2, 2.5)]
        """
        from replay.engine.operators.windows.window_join import WindowJoin, window_edges, window_spec

        def build() -> Node:
            sides, edges = (self._node, right._node), window_edges(window)
            try:
                calls = right._calls(aggs, params)
            except FormulaError as error:
                raise FormulaError(f"{error}\nThe aggregates of window_join read the right table.") from None
            label = label_of("window_join", on, *map(format_duration, edges), aggs)
            return WindowJoin(label, *sides, window_spec(*sides, on, self._query.readers), edges, calls)

        return self._derived(build, right)

    def where_in(self, other: Self | Source, on: Names) -> Self:
        """The rows whose key is in another table now.

        Args:
            other: A frame, a file or a live table. When a key enters or leaves a live table, so do all the rows with
                that key here, however old.
            on: The keys, as "Sym" or a list. "Sym=Ticker" pairs different names. Null keys match each other.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> watched = trades.where_in(trades.where("Size >= 30"), "Sym")
            >>> _ = sim.run()
            >>> watched["Size"].to_list()
            [10, 30]
        """
        return self._where_in(label_of("where_in", on), other, on, wanted=True)

    def where_not_in(self, other: Self | Source, on: Names) -> Self:
        """The rows whose key is not in another table now.

        Args:
            other: A frame, a file or a live table. When a key enters a live table, all the rows with that key leave
                here, however old, and they return if it leaves.
            on: The keys, as "Sym" or a list. "Sym=Ticker" pairs different names. Null keys match each other.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> allowed = trades.where_not_in(pl.DataFrame({"Halted": ["A"]}), "Sym=Halted")
            >>> _ = sim.run()
            >>> allowed["Size"].to_list()
            [20]
        """
        return self._where_in(label_of("where_not_in", on), other, on, wanted=False)

    def _where_in(self, label: str, other: Building | Source, on: Names, *, wanted: bool) -> Self:
        from replay.engine.operators.joins.join_spec import join_spec
        from replay.engine.operators.rows.where_in import WhereIn

        if not isinstance(other, Building):
            try:
                frame, spec = self._lookup(other, on, [])
            except SourceError as error:
                if not isinstance(other, list | tuple | set | pl.Series):
                    raise
                raise SourceError(
                    f"{error}\nIf these are the keys themselves, put them in a frame: pl.DataFrame({{'Sym': [...]}})."
                ) from None
            return self._derived(lambda: WhereIn(label, self._node, frame, spec, wanted=wanted))
        sides, readers = (self._node, other._node), self._query.readers
        return self._derived(lambda: WhereIn(label, *sides, join_spec(*sides, on, [], readers), wanted=wanted), other)

    def _lookup(self, source: Source, on: Names, joins: Names | None) -> tuple[pl.DataFrame, "JoinSpec"]:
        """The rows of a frame or file, and how they are to be looked up."""
        from replay.engine.operators.joins.join_spec import join_spec
        from replay.engine.operators.joins.lookup_join import described

        frame = read_whole(source, note_paths=self._query.add_source_paths)
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)
        frame = self._query.copy_lookup(frame, spec.right_key_names)
        return frame, join_spec(self._node, described(frame), on, joins, self._query.readers)  # keys may have widened

    def _join(self, label: str, right: Building, on: Names, joins: Names | None, **as_of: Any) -> Self:
        from replay.engine.operators.joins.choice import live_join
        from replay.engine.operators.joins.join_spec import join_spec

        def build() -> Node:
            sides = self._node, right._node
            return live_join(label, *sides, join_spec(*sides, on, joins, self._query.readers, **as_of))

        return self._derived(build, right)
