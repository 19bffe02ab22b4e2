"""The operations that read a second table."""

from typing import Any, Self

from replay.engine.node import Node
from replay.sources.opening import Source, paths_of, read_whole
from replay.table.building import Building, Names
from replay.table.labels import label_of
from replay.times.durations import Duration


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
        from replay.engine.operators.joins.join_spec import join_spec
        from replay.engine.operators.joins.lookup_join import LookupJoin, described

        frame = read_whole(right)
        self._query.add_source_paths(paths_of(right))
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)
        frame = self._query.copy_lookup(frame, spec.right_key_names)
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)  # the keys may have widened
        return self._derived(lambda: LookupJoin(label, self._node, frame, spec))

    def _join(self, label: str, right: Building, on: Names, joins: Names | None, **as_of: Any) -> Self:
        from replay.engine.operators.joins.choice import live_join
        from replay.engine.operators.joins.join_spec import join_spec

        def build() -> Node:
            sides = self._node, right._node
            return live_join(label, *sides, join_spec(*sides, on, joins, self._query.readers, **as_of))

        return self._derived(build, right)
