"""Where a run stands, read at a cost that does not grow with it."""

import math
from dataclasses import dataclass

from replay.simulation import AutoTuningSimulation
from replay.times.durations import NANOS_PER_SECOND, format_duration
from replay.times.instants import format_instant

RECENT_CYCLES = 100


def format_count(count: float) -> str:
    """Three digits and a suffix.

    >>> format_count(999_999), format_count(12_345), format_count(0.25)
    ('1M', '12.3k', '0.25')
    """
    rounded = float(f"{count:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


@dataclass(frozen=True)
class TableProgress:
    name: str
    released: int
    rows: int
    """Both leave out the history before `start`."""

    @property
    def fraction(self) -> float:
        return self.released / self.rows if self.rows else 1.0


@dataclass(frozen=True)
class Status:
    state: str
    tables: list[TableProgress]
    figures: dict[str, str]
    """The data time, rate, ratio and ETA as text, by name; empty before the first cycle."""
    recent_cycle_nanos: list[int]
    lag_nanos: int | None = None
    """Of the latest cycle that had rows, if the run is paced."""


def status_of(sim: AutoTuningSimulation) -> Status:
    log, recordings = sim.view.log, sim.view.recordings
    if not (cycles := log.cycles):
        return Status(sim.state, [TableProgress(each.name, 0, each.rows) for each in recordings], {}, [])
    recent = log.frame(max(cycles - RECENT_CYCLES, 0), cycles)
    clock, ratio = recent["DataTimestamp"].to_physical()[-1], recent["DataTimeRealTimeRatio"][-1]
    tables = [
        TableProgress(each.name, released - history, each.rows - history)
        for each, released, history in zip(recordings, recent["RowsReleased"][-1], log.rows_at_start, strict=True)
    ]
    rows, elapsed = recent["TotalRowsReleased"][-1] - sum(log.rows_at_start), sim.view.elapsed_ns
    figures = {
        "Data time": format_instant(clock - clock % NANOS_PER_SECOND, log.zone),
        "Rate": f"{format_count(rows * NANOS_PER_SECOND / elapsed) if elapsed else '?'} rows/s",
        "Ratio": f"{format_count(ratio) if ratio is not None and math.isfinite(ratio) else '?'}×",
        "ETA": format_duration(recent["ETANanos"][-1]),
    }
    lags = recent["LagNanos"]
    with_rows = lags.filter(recent["CycleRows"] > 0)
    lag = None if lags[-1] is None else with_rows[-1] if len(with_rows) else 0
    return Status(sim.state, tables, figures, recent["CycleNanos"].to_list(), lag)
