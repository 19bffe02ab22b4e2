"""The operations that work on the rows of each key."""

from typing import Self

import polars as pl

from replay.errors import SettingError, short_repr
from replay.formulas import Call
from replay.run.settings import positive_duration
from replay.table.building import Building, Formulas, Names, Params
from replay.table.labels import label_of
from replay.times.durations import Duration, duration_nanos


class Groups(Building):
    def last_by(self, by: Names | None = None) -> Self:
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
        return self._aggregated(label_of("last_by", by), self._whole_rows(by, "last"), by)

    def first_by(self, by: Names | None = None) -> Self:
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
        return self._aggregated(label_of("first_by", by), self._whole_rows(by, "first"), by)

    def agg_by(self, aggs: Formulas, by: Names | None = None, *, params: Params = None) -> Self:
        """One row of aggregates per key, in order of first appearance.

        Args:
            aggs: One aggregate or a list, each like "Notional=sum(Price * Size)" or `pl.col("Size").sum()`. The choices
                are `count()`, `count(x)`, `count_distinct(x)`, `sum(x)`, `avg(x)`, `wavg(x, weight)`, `var(x)`,
                `std(x)`, `min(x)`, `max(x)`, `first(x)`, `last(x)`, `median(x)`, `quantile(x, q)` and `corr(x, y)`.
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

    def _whole_rows(self, by: Names | None, function: str) -> list[Call]:
        """The calls that make `last_by` or `first_by` an aggregation."""
        keys = self._names(by)
        return [Call(name, function, (pl.col(name),)) for name in self.columns if name not in keys]

    def _aggregated(self, label: str, calls: list[Call], by: Names | None) -> Self:
        from replay.engine.operators.groups.aggregate import Aggregate

        return self._derived(lambda: Aggregate(label, self._node, calls, self._names(by), self._query.readers))

    def bars(
        self,
        period: Duration,
        aggs: Formulas,
        by: Names | None = None,
        *,
        offset: Duration | None = None,
        fill: bool = False,
        lateness: Duration | None = None,
        time: str | None = None,
        params: Params = None,
    ) -> Self:
        """Aggregates per key and time bucket `[start, end)`. The time column holds `end`.

        Snapshots show the open bars too. Subscribers get each bar once, when it has closed.

        Args:
            period: The length of a bucket, such as "1m". Buckets follow the local clock of the time column's zone.
            aggs: One aggregate or a list, each like "High=max(Price)". The choices are `count()`, `count(x)`,
                `count_distinct(x)`, `sum(x)`, `avg(x)`, `wavg(x, weight)`, `var(x)`, `std(x)`, `min(x)`, `max(x)`,
                `first(x)`, `last(x)`, `median(x)`, `quantile(x, q)` and `corr(x, y)`.
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.
            offset: Delays every bucket. With "30m", hourly bars start at 09:30, 10:30 and so on.
            fill: Whether each key gets a bar in every bucket from its first on. An empty bar has the aggregates of no
                rows: 0 for counts and sums, and null for the rest.
            lateness: For a `time` other than the clock, a promise that its values are at most this far behind the
                clock. A bar then closes that long after its end. A row that breaks it is an error.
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
        from replay.engine.operators.groups.bars import Bars

        label, calls = label_of("bars", period, aggs, by), self._calls(aggs, params)
        period_ns, keys, readers = positive_duration(period, "period"), self._names(by), self._query.readers
        if isinstance(fill, str):
            raise SettingError(
                f"fill is True or False, not {short_repr(fill)}. To carry values into the empty bars, follow"
                " fill=True with update_by, as in update_by('Close=fill(Close)', 'Sym')."
            )
        offset_ns = 0 if offset is None else duration_nanos(offset, "offset")
        bars = self._derived(
            lambda: Bars(
                label, self._node, period_ns, calls, keys, time, readers, offset_ns=offset_ns, lateness=lateness
            )
        )
        if not fill:
            return bars
        from replay.engine.operators.groups.fill import Fill

        return bars._derived(lambda: Fill(f"fill of {label}", bars._node, keys, readers))

    def sessions(
        self, gap: Duration, aggs: Formulas, by: Names | None = None, *, time: str | None = None, params: Params = None
    ) -> Self:
        """One row of aggregates per run of a key's rows with no pause longer than `gap`.

        `Start` is a session's first time. The time column holds its last time plus `gap`, which is when it closes.
        Snapshots show the open sessions too. Subscribers get each session once, when it has closed. The end of
        the data closes each key's last one, so for alerts on silence, follow with `final(past_clock=False)`.

        Args:
            gap: The longest pause within a session, such as "30m".
            aggs: One aggregate or a list, each like "N=count()". The choices are those of `agg_by`.
            by: The key columns, as "Sym,Exchange" or a list. With none, the whole table is one group.
            time: The datetime column to go by; by default the table's own.
            params: Values that the formulas refer to by name, as in `{"least": 100}`.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> bursts = trades.sessions("2m", "Volume=sum(Size)")
            >>> _ = sim.run()
            >>> [(f"{start:%H:%M}", f"{end:%H:%M}", volume) for end, start, volume in bursts.to_polars().rows()]
            [('09:30', '09:33', 30), ('09:36', '09:38', 30)]
        """
        from replay.engine.operators.groups.sessions import Sessions

        label, calls = label_of("sessions", gap, aggs, by), self._calls(aggs, params)
        gap_ns, keys = positive_duration(gap, "gap"), self._names(by)
        return self._derived(lambda: Sessions(label, self._node, gap_ns, calls, keys, time, self._query.readers))

    def update_by(
        self, ops: Formulas, by: Names | None = None, *, time: str | None = None, params: Params = None
    ) -> Self:
        """Add or replace running and rolling columns, worked out for each key from its rows so far.

        Args:
            ops: One call or a list, each like "Ema=ema(Bid, '10s')". The choices are `fill(x)`, `lag(x, n=1)`,
                `delta(x, n=1)`, `cum_sum(x)`, `cum_min(x)`, `cum_max(x)`, `ema(x, decay)`,
                `rolling_quantile(x, q, window)`, `rolling_corr(x, y, window)`, and with `(x, window)` `rolling_sum`,
                `rolling_avg`, `rolling_min`, `rolling_max`, `rolling_count`, `rolling_std` and `rolling_median`. A
                decay or window is a duration such as '1m', or a number of rows.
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
        from replay.engine.operators.windows.update_by import UpdateBy

        label, calls, keys = label_of("update_by", ops, by), self._calls(ops, params), self._names(by)
        return self._derived(lambda: UpdateBy(label, self._node, calls, keys, time, self._query.readers))
