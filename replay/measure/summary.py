"""A run in a few figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from replay.measure.lag import RowLags
from replay.measure.statistics import NO_LAG, StatisticsLog
from replay.sources.feed import Feed
from replay.times.durations import format_duration
from replay.times.instants import format_instant


@dataclass(frozen=True)
class Summary:
    """A run in a few figures, from `sim.summary()`. Print it to read it. Times are in nanoseconds.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
        >>> sim.run().summary().rows
        1000
    """

    complete: bool
    cycles: int
    rows: int
    """Rows released in cycles, which leaves out history before `start`."""
    wall_nanos: int
    """Pauses left out."""
    data_nanos: int
    rows_per_second: float
    data_time_real_time_ratio: float
    cycle_nanos_p50: int
    cycle_nanos_p95: int
    cycle_nanos_p99: int
    cycle_nanos_max: int
    target_cycle_nanos: int
    read_wait_nanos: int
    """Time spent waiting for files, which no cycle is charged."""
    max_lag_nanos: int | None
    lag_nanos_p50: int | None
    lag_nanos_p99: int | None
    """Of a paced run, over its rows: from when each was due until it was done."""
    dropped_rows: dict[str, int]
    """Per table, the rows left out for their null times."""
    skipped_rows: dict[str, int]
    """Per table, the rows of text files that `ignore_errors` left out."""
    backward_steps: dict[str, int]
    """Per table that had to be sorted, the rows that were earlier than the row before them."""
    held_back_rows: int
    """Rows that subscribers, sinks and functions have not got, since `end` came before they were final."""
    notes: tuple[str, ...]
    missed_rows: dict[str, int] = field(default_factory=dict)
    """Per subscriber or sink, the rows of the batches in which it failed. It does not get them again."""
    ran_beside_another: bool = False
    """Whether another simulation of the process ran at the same time, which makes this one look slower."""

    def lines(self) -> list[tuple[str, str]]:
        """Each figure's name and value, as they are printed.

        Example:
            >>> replay.AutoTuningSimulation().summary().lines()
            [('Rows', 'none yet')]
        """
        if not self.cycles:
            return [("Rows", "none yet"), *(("Note", note) for note in self.notes)]
        percentiles = zip(
            ("median", "95%", "99%", "max"),
            (self.cycle_nanos_p50, self.cycle_nanos_p95, self.cycle_nanos_p99, self.cycle_nanos_max),
            strict=True,
        )
        cycle_time = ", ".join(f"{name} {format_duration(nanos)}" for name, nanos in percentiles)
        ratio, cycles = self.data_time_real_time_ratio, f"{self.cycles:,} cycle{'s' * (self.cycles > 1)}"
        lines = [
            ("Rows", f"{self.rows:,} in {cycles}" + ("" if self.complete else " so far")),
            ("Time", f"{format_duration(self.data_nanos)} of data in {format_duration(self.wall_nanos)}"),
            ("Rows per second", f"{self.rows_per_second:,.0f}"),
            ("Data time / real time", f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"),
            ("Cycle time", f"{cycle_time} (target {format_duration(self.target_cycle_nanos)})"),
        ]
        if self.read_wait_nanos:
            lines.append(("Waiting for files", format_duration(self.read_wait_nanos)))
        if self.max_lag_nanos is not None:
            lags = {"median": self.lag_nanos_p50, "99%": self.lag_nanos_p99, "max": self.max_lag_nanos}
            shown = (f"{name} {format_duration(nanos)}" for name, nanos in lags.items() if nanos is not None)
            lines.append(("Lag of rows", ", ".join(shown)))
        return lines + [("Note", note) for note in self.notes]

    def __repr__(self) -> str:
        return "\n".join(f"{name + ':':<23}{value}" for name, value in self.lines())

    def _repr_html_(self) -> str:
        from replay.display.markup import pairs

        return pairs(self.lines())


def summarise(
    log: StatisticsLog,
    feeds: Sequence[Feed],
    volumes: Sequence[float],
    *,
    target_ns: int,
    held_back: int,
    missed_rows: Mapping[str, int],
    ran_beside_another: bool,
    other_notes: Sequence[str],
) -> Summary:
    cycles, zone = log.cycles, log.zone
    nanos, lags = log.field("nanos", cycles), log.field("lag", cycles)
    last = log.frame(cycles - 1, cycles).row(0, named=True) if cycles else None
    rows = last["TotalRowsReleased"] - sum(log.rows_at_start) if last else 0
    wall = int(log.field("elapsed", cycles)[-1]) if last else 0
    data = int(log.replayed(log.field("clock", cycles)[-1:])[0]) if last else 0
    median, p95, p99, slowest = map(round, np.percentile(nanos, [50, 95, 99, 100]) if last else [0] * 4)
    recordings = [feed.recording for feed in feeds]
    dropped = {each.name: each.dropped_rows for each in recordings if each.dropped_rows}
    notes = [note for each in recordings for note in each.notes]
    notes += [
        f"No rows from {format_instant(before, zone)} to {format_instant(after, zone)}: look for stray timestamps."
        " The clock did not step through this gap, and the ratio leaves it out."
        for before, after in log.jumps
    ]
    if held_back and log.is_complete:
        notes.append(
            f"Held back {held_back:,} row{'s' * (held_back > 1)} still open at `end`. Give a later end to get them."
        )
    notes += [f"{label} failed, and missed {count:,} row{'s' * (count > 1)}." for label, count in missed_rows.items()]
    if ran_beside_another:
        notes.append("Another simulation was running in this process at the same time, so these times are too long.")
    is_paced = bool((lags != NO_LAG).any())
    lag_p50, lag_p99 = RowLags.of(log, feeds, volumes).median_and_p99() if is_paced else (None, None)
    per_nano = 1 / wall if wall else float("nan")
    return Summary(
        bool(last and last["Complete"]),
        cycles,
        rows,
        wall,
        data,
        rows * 1e9 * per_nano,
        data * per_nano,
        median,
        p95,
        p99,
        slowest,
        target_cycle_nanos=target_ns,
        read_wait_nanos=sum(feed.waited_ns for feed in feeds),
        max_lag_nanos=int(lags.max()) if is_paced else None,
        lag_nanos_p50=lag_p50,
        lag_nanos_p99=lag_p99,
        dropped_rows=dropped,
        skipped_rows={each.name: each.skipped_rows for each in recordings if each.skipped_rows},
        backward_steps={each.name: steps for each in recordings if (steps := each.backward_steps())},
        held_back_rows=held_back,
        notes=(*notes, *other_notes),
        missed_rows=dict(missed_rows),
        ran_beside_another=ran_beside_another,
    )
