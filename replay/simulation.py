"""The simulation: its options, its tables and what it measured."""

import datetime
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay.clock.timer import SystemTimer, Timer
from replay.clock.tuning import Tuning
from replay.controls import Controls
from replay.engine.operators.rows.source import SourceNode
from replay.engine.operators.rows.time_table import TimeTable
from replay.errors import QueryError, SettingError, StateError, short_repr
from replay.measure.profile import Detail
from replay.measure.statistics import StatisticsHistory, StatisticsSource
from replay.measure.summary import Summary, summarise
from replay.run import process
from replay.run.loop import Loop
from replay.run.query import OF_ANOTHER_SIMULATION
from replay.run.settings import (
    Settings,
    checked_volume,
    key_names,
    positive_duration,
    positive_number,
    whole_number,
)
from replay.run.states import State
from replay.sources.feed import Feed
from replay.sources.opening import OnNull, Source, open_recording, require_plain_names
from replay.sources.recording import Recording, require_one_clock
from replay.sources.timestamps.readers import PastMidnight
from replay.sources.volume import Copier, VolumeFeed, with_new_keys
from replay.table import Table
from replay.table.containers import walk
from replay.table.labels import label_of
from replay.table.outputs import PathName
from replay.table.snapshots import refuse_table_before_its_run
from replay.times.durations import Duration
from replay.times.instants import Instant
from replay.times.zones import Ambiguous, Nonexistent

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from replay.display.panel import Panel
    from replay.measure.verdict import Capacity

type QueryFunction = Callable[[AutoTuningSimulation], object]
"""The user's `query(sim)`, which adds tables and builds on them."""


def _first_time(loop: Loop) -> int | None:
    """Where the rows begin, once the run has. That is before `start` if there is history, and after any stray times."""
    firsts = [feed.recording.first_ns for feed in loop.feeds if feed.recording.first_ns is not None]
    if loop.clock is None or not firsts:
        return None
    return min(firsts) if loop.clock.origin == loop.query.tick.start else loop.clock.origin


class AutoTuningSimulation(Controls):
    """Releases several tables by one data-time clock, in steps tuned to take `target_cycle` each.

    Args:
        logger: Where warnings and traces go; by default `logging.getLogger("replay")`.
        target_cycle: The wall time that one cycle should take.
        min_step, max_step: Bounds on the data time of one cycle. Equal bounds give a fixed step. The defaults
            are 1 ms and 1 h, and give way to the other bound.
        tuning: `"lookahead"` learns what rows cost and looks at the times ahead; `"ratio"` scales the last
            step by target ÷ measured time; `"event"` steps to each distinct timestamp.
        speed: Pace the clock at this multiple of real time instead of tuning.
        start, end: The window to replay, both inclusive. Without a zone they are read in the data's.
        history: Whether tables hold the rows before `start`. Subscribers and sinks never get them.
        skip_gaps: Let the clock jump over stretches with no rows.
        keep_rows: Keep only this many of each table's last rows for snapshots.
        timer: The source of wall time; see `replay.testing.ManualTimer`.
        progress: Whether to show a progress bar; by default only in a terminal or notebook.
        memory_budget: The bytes of history to hold before spilling to a temporary file.
        volume: Release every row this many times, at its own time. A fraction takes an even share of the rows.
        new_keys: Columns in which each copy gets values of its own, as in `IBM`, `IBM~2` and `IBM~3`.

    Example:
        >>> sim = replay.AutoTuningSimulation(target_cycle="10ms")
        >>> quotes, trades = map(sim.add_table, replay.sample_market(quotes=1000, trades=200))
        >>> joined = trades.aj(quotes, "Sym,Timestamp")
        >>> sim.run().state, len(joined)
        ('complete', 200)
    """

    def __init__(
        self,
        logger: logging.Logger | None = None,
        *,
        target_cycle: Duration = "100ms",
        min_step: Duration | None = None,
        max_step: Duration | None = None,
        tuning: Tuning = "lookahead",
        speed: float | None = None,
        start: Instant | None = None,
        end: Instant | None = None,
        history: bool = True,
        skip_gaps: bool = False,
        keep_rows: int | None = None,
        timer: Timer | None = None,
        progress: bool | None = None,
        memory_budget: int | None = None,
        volume: float = 1,
        new_keys: str | Sequence[str] | None = None,
    ) -> None:
        process.require_working_polars()
        settings = Settings(
            target_cycle_ns=positive_duration(target_cycle, "target_cycle"),
            min_step_ns=None if min_step is None else positive_duration(min_step, "min_step"),
            max_step_ns=None if max_step is None else positive_duration(max_step, "max_step"),
            tuning=tuning,
            speed=None if speed is None else positive_number(speed, "speed"),
            start=start,
            end=end,
            history=history,
            skip_gaps=skip_gaps,
            keep_rows=None if keep_rows is None else whole_number(keep_rows, "keep_rows", 0),
            memory_budget=None if memory_budget is None else whole_number(memory_budget, "memory_budget, in bytes,", 0),
            volume=checked_volume(volume),
            new_keys=key_names(new_keys),
        )
        if not isinstance(logger, logging.Logger | logging.LoggerAdapter | None):
            raise SettingError(
                f"The first argument is a logger, not {short_repr(logger)}. Give the other options by name, and the"
                " data to add_table."
            )
        if not isinstance(timer, Timer | None):
            raise SettingError(
                f"timer needs monotonic_ns, time_ns and sleep, as ManualTimer has, but got {short_repr(timer)}."
            )
        super().__init__(settings, timer or SystemTimer(), logger or logging.getLogger("replay"))
        self._progress = progress
        self._query.copy_lookup = partial(with_new_keys, new_keys=settings.new_keys, volume=settings.volume)
        self._statistics = StatisticsSource(self._loop.log)
        self._query.statistics.graph.nodes.append(self._statistics)

    def add_table(
        self,
        source: Source,
        ts_column: str | tuple[str, str] = "Timestamp",
        *,
        name: str | None = None,
        unit: str | None = None,
        format: str | None = None,
        tz: str | datetime.tzinfo | None = None,
        date: str | datetime.date | None = None,
        past_midnight: PastMidnight = "raise",
        on_null: OnNull = "raise",
        ambiguous: Ambiguous = "raise",
        nonexistent: Nonexistent = "raise",
        columns: str | Sequence[str] | None = None,
        reader_options: Mapping[str, object] | None = None,
        volume: float | None = None,
    ) -> Table:
        """Add a frame, an Arrow stream or files, and return the live table that its rows are released into.

        Args:
            source: A pandas, polars or Arrow object, a DuckDB relation, or a path, glob, folder or list of paths.
                A placeholder, as in `"ticks/{Sym}/{date}.csv"`, matches like `*` and becomes a column, except
                that `{date}` is each file's `date`.
            ts_column: The time column, or a pair of date and time columns.
            name: What messages and plots call the table.
            unit: The unit of numeric times: "s", "ms", "us" or "ns".
            format: The `strptime` format of the times, or of their dates alone. `%f` reaches to nanoseconds.
            tz: The IANA zone of times that have none. Other times are shown in it.
            date: The day that times of day belong to.
            past_midnight: For times of day that pass midnight or start again after it: "raise", "next_day" if
                they run on into the next day, or "same_day" if the rows are only out of order.
            on_null: For rows with no time: "raise", or "drop" to leave them out and count them.
            ambiguous: For a local time that daylight saving repeats: "raise", "earliest" or "latest".
            nonexistent: For a local time that daylight saving skips: "raise", "shift" or "null".
            columns: Read only these columns, and the time.
            reader_options: For CSV, any of `encoding`, `header`, `names`, `types`, `decimal_separator`,
                `nullstr`, `null_padding`, `ignore_errors`, `delim`, `quote`, `escape`, `skip` and `comment`.
                For JSON Lines, `encoding`.
            volume: This table's own volume, in place of the simulation's; 1 keeps it as it was recorded.

        Example:
            >>> pl.DataFrame({"Time": [34200250], "Price": [10.5]}).write_csv("IBM_20240301.csv")
            >>> sim = replay.AutoTuningSimulation()
            >>> trades = sim.add_table("{Sym}_{date}.csv", "Time", unit="ms")
            >>> _ = sim.run()
            >>> trades.to_polars().row(0)
            (datetime.datetime(2024, 3, 1, 9, 30, 0, 250000), 10.5, 'IBM')
        """
        self._require_unstarted()
        refuse_table_before_its_run(source)
        volume = None if volume is None else checked_volume(volume)
        recording = self._open(
            source,
            ts_column,
            name=name,
            fallback_name=f"table {len(self._loop.feeds) + 1}",
            unit=unit,
            format=format,
            tz=tz,
            date=date,
            past_midnight=past_midnight,
            on_null=on_null,
            ambiguous=ambiguous,
            nonexistent=nonexistent,
            columns=columns,
            reader_options=reader_options,
            window=self._rows_to_read,
        )
        return self._add_recording(recording, volume)

    def _open(self, source: Source, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        return open_recording(source, ts_column, **options)

    def _at_volume(self, feed: Feed, own_volume: float | None) -> Feed | VolumeFeed:
        volume = self.settings.volume if own_volume is None else own_volume
        return feed if volume == 1 else VolumeFeed(feed, Copier(feed.recording.name, self.settings.new_keys), volume)

    def _build(self, query: QueryFunction) -> Any:
        """Call a `query(sim)` that trials or workers are to run, check what it has done, and return its result."""
        with self._query.being_built():
            returned = query(self)
        if any(isinstance(each, Table) and each._query is not self._query for each in walk(returned)):
            raise QueryError(OF_ANOTHER_SIMULATION)
        if not self._loop.feeds:
            raise QueryError("query(sim) added no table. Call sim.add_table in it, on the simulation that it is given.")
        if self.state != "ready":
            raise QueryError("query(sim) ran the simulation. Let it only build the tables, which are then run for you.")
        return returned

    def _require_unstarted(self) -> None:
        if self._loop.clock is not None or self._driver.state in (State.RUNNING, State.PAUSED):
            raise StateError(
                "A table cannot be added once the run has begun, since the clock may be past its rows."
                " Add every table first, or build a new simulation."
            )

    def _rows_to_read(self, zone: str | None) -> tuple[int | None, int | None]:
        """Every table's window is read in one zone, so that all stop at the same instant."""
        clock_zone = self._loop.log.zone
        start, end = self.settings.window(clock_zone if zone and clock_zone else zone)
        return None if self.settings.history else start, end

    def _add_recording(self, recording: Recording, own_volume: float | None) -> Table:
        loop = self._loop
        with self._query.between_cycles():
            self._require_unstarted()
            require_one_clock((feed.recording for feed in loop.feeds), recording)
            require_plain_names(recording.schema)
            table = self._at_volume(Feed(recording, loop.timer.monotonic_ns), own_volume)
            self._query.add_source_paths(recording.paths)
            self._query.source_checks.append(recording.require_unchanged)
            if not loop.feeds or (recording.rows and not any(feed.recording.rows for feed in loop.feeds)):
                loop.log.zone = recording.zone
            self._statistics = self._statistics.in_zone(loop.log.zone, self._query.statistics.graph.nodes)
            loop.add(table, own_volume)
            node = SourceNode(recording.name, table.recording.schema, recording.time_column, table.release)
            history = self._query.add(node, [])
        history.is_shared, history.reread = table.recording.in_memory, table.recording.head
        for warning in recording.warnings:
            self.logger.warning("%s", warning)
        return Table(self._query, node, history)

    def time_table(self, period: Duration) -> Table:
        """A live table with one row at each multiple of `period` on the data clock, from the data's first row on.

        Its only column is `Timestamp`. It does not lengthen the run, and `volume` does not multiply it.

        Args:
            period: The time between rows. Multiples count as for `bars`, so "1d" is each midnight in the data's zone.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> rows = {"Timestamp": ["09:29:30", "09:30:30", "09:32:30"], "Price": [10, 11, 12]}
            >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
            >>> sampled = sim.time_table("1m").aj(trades, "Timestamp")
            >>> _ = sim.run()
            >>> sampled["Price"].to_list()
            [10, 11, 11]
        """
        period_ns, loop = positive_duration(period, "period"), self._loop
        with self._query.between_cycles():
            if not loop.feeds:
                raise StateError("A time table takes its zone and its span from the data. Call add_table first.")
            node = TimeTable(label_of("time_table", period), period_ns, loop.log.zone, partial(_first_time, loop))
            return Table(self._query, node, self._query.add_time_table(node))

    def _show_progress(self) -> None:
        """Attach the progress bar, if it is wanted."""
        if self._progress is not False:
            from replay.display.progress import show_progress

            show_progress(self, self._progress)

    def get_statistics_table(self) -> Table:
        """The statistics as a live table, which gains a row at the end of each cycle.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> total = sim.get_statistics_table().agg_by("Rows=sum(CycleRows)")
            >>> _ = sim.run()
            >>> total["Rows"].item()
            1000
        """
        history = StatisticsHistory(self._statistics)
        self._query.held_tables.add(history)
        return Table(self._query, self._statistics, history)

    @property
    def statistics(self) -> "pd.DataFrame":
        """The statistics so far, one row per cycle.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> int(sim.run().statistics["CycleRows"].sum())
            1000
        """
        return self.get_statistics_table().to_pandas()

    def summary(self) -> Summary:
        """Rows per second, the ratio of data time to real time, percentiles of cycle time and lag, and notes.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> summary = sim.run().summary()
            >>> summary.rows, summary.complete
            (1000, True)
        """
        loop, query = self._loop, self._query
        return summarise(
            loop.log,
            loop.feeds,
            loop.volumes,
            target_ns=self.settings.target_cycle_ns,
            held_back=sum(each.rows_held_back for each in query.steps()),
            missed_rows=query.missed_rows(),
            ran_beside_another=self._driver.ran_beside_another,
            other_notes=[
                *loop.window_notes,
                *loop.in_flight.notes(),
                *(file.note for file in query.files if file.note),
            ],
        )

    def capacity(self, max_lag: Duration = "1s") -> "Capacity":
        """A forecast, at once, from this run: whether the query keeps up with real time, and its headroom.

        It cannot vouch for your own functions, unless the run was paced at real time. `replay.capacity` measures.

        Args:
            max_lag: The longest that a row may take from when it is due until it is done.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> latest = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0]).last_by("Sym")
            >>> sim.run().capacity("10s").keeps_up
            True
        """
        from replay.measure.forecast import Forecast  # a plain run need not load its kernel, or SciPy

        loop, settings = self._loop, self.settings
        with self._query.between_cycles():
            forecast = Forecast(
                loop.log,
                loop.feeds,
                volume=settings.volume,
                own_volumes=loop.own_volumes,
                max_lag_ns=positive_duration(max_lag, "max_lag"),
                period_ns=settings.target_cycle_ns,
                skip_gaps=settings.skip_gaps,
                others=loop.in_flight.others(),
            )
            steps = (*self._query.steps(), *loop.loop_bodies)
            return forecast.capacity(self.profile(), [step.label for step in steps if not step.cost_follows_batch])

    def profile(self, detail: Detail = "total") -> "pd.DataFrame":
        """Where the time went: a row per operator and subscriber, the slowest first.

        Args:
            detail: "total" for the whole run, "time" for each of at most 1,000 stretches of it, or "slowest" for
                each of the slowest cycles.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> wide = quotes.where("Ask > Bid")
            >>> int(sim.run().profile()["RowsIn"].max())
            1000
        """
        with self._query.between_cycles():
            return self._loop.profile.frame(detail, self._loop.log.zone)

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """Cycle time, step size, rows per second, the ratio, progress and ETA.

        Args:
            figure: A matplotlib figure to draw in; by default a new one.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.run().plot().savefig("statistics.png")
        """
        from replay.display.overview import overview_of

        return overview_of(self, figure)

    def watch(self, *tables: Table, rows: int = 5, max_lag: Duration = "1s") -> "Panel":
        """Show a live panel in a notebook. A run that has not begun is started in the background.

        Args:
            tables: The tables whose newest rows to show.
            rows: How many rows of each.
            max_lag: The limit that a paced run's lag is shown against.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> panel = sim.watch(quotes, rows=3)
            >>> sim.wait()
            True
        """
        from replay.display.panel import Panel

        panel = Panel(self, tables, rows, max_lag)
        panel.show()
        if self.state == "ready":
            self.start()
        return panel

    def report(self, path: PathName, *, max_lag: Duration = "1s", verdict: "Capacity | None" = None) -> Path:
        """Write one self-contained HTML page: verdict, plots, profile, query, settings and machine.

        Args:
            path: The file to write. An earlier one is replaced only by a whole page.
            max_lag: The lag that still counts as keeping up, for the forecast that the page opens with.
            verdict: One from `replay.capacity`, to open with instead.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sim.run().report("run.html").name
            'run.html'
        """
        from replay.display.report import write_report

        return write_report(self, self._query.output_path(path), verdict or self.capacity(max_lag))

    def __repr__(self) -> str:
        from replay.display.forms import simulation_text

        return simulation_text(self)

    def _repr_html_(self) -> str:
        from replay.display.forms import simulation_html

        return simulation_html(self)
