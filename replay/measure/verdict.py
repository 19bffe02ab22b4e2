"""The answer to "will it keep up?"."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.measure.costs import Load
from replay.measure.lag import RowLags
from replay.measure.paced_model import PacedModel
from replay.measure.wording import sentences
from replay.outputs.formats import to_pandas
from replay.outputs.partial_files import target_path

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

LEAST_LOAD = 0.001
"""No lower speed or volume is tried. A query that fails here fails at any."""
_MOST_LAG_POINTS = 5000


def timestamp(nanos: int, zone: str | None) -> "pd.Timestamp":
    import pandas as pd

    return pd.Timestamp(int(nanos), tz=zone)


def trials_frame(rows: list[tuple[object, ...]], zone: str | None) -> "pd.DataFrame":
    columns = {"Speed": pl.Float64, "Volume": pl.Float64, "Start": pl.Int64, "End": pl.Int64, "Passed": pl.Boolean}
    frame = pl.DataFrame(rows, columns | {"MaxLagNanos": pl.Int64, "WallNanos": pl.Int64}, orient="row")
    return to_pandas(frame.with_columns(pl.col("Start", "End").cast(pl.Datetime("ns", zone))))


@dataclass(frozen=True, repr=False)
class Capacity:
    """Whether a query keeps up with a live feed, and how much busier the feed can get. Print it to read it.

    `replay.capacity(query)` measures one, and `sim.capacity()` forecasts one. A figure that the evidence does not
    support is None.

    Attributes:
        max_lag_nanos: The lag that still counts as keeping up.
        measured: True if trials decided it, and False for a forecast.
        keeps_up: Whether lag stays within the limit at real time and the recorded volume.
        headroom: The largest `volume` that keeps up at real time; 0 if none does.
        headroom_is_lower_bound: Whether the search ended before it found the edge, or left a margin for growth.
        max_speed: The highest `speed` that keeps up at the recorded volume; infinity if all rows at once would.
        safe_speed: In place of `max_speed`, if the search ended before a speed failed: the highest that passed.
        rows_per_second: The highest even rate that it sustains, in the data's mix of tables.
        lag_nanos_p50, lag_nanos_p99, lag_nanos_max: At real time, from when each row was due until it was done.
        worst_lag_at, fails_at: The data times at which that lag is longest, and first passes the limit.
        peak_memory_bytes: Of the process, at real time.
        bottleneck, bottleneck_line: The step that takes most time where lag is worst, and where it was declared.
        busiest_start, busiest_end: The stretch in which a run at `max_speed` builds up its longest lag.
        coverage: The share of the rows that trials paced at real time.
        was_interrupted: Whether Ctrl-C ended the trials.
        reason: Why `keeps_up` is None.
        notes: Further sentences, such as what was covered.
        trials: A row for each trial.
        lags: The lag through the recording at real time, as `plot` draws it.
        profile: Where the time of the first trial went, as in `sim.profile()`.

    Example:
        >>> _, trades = replay.sample_market(quotes=0, trades=1000)
        >>> sim = replay.AutoTuningSimulation(timer=replay.testing.ManualTimer())
        >>> volume = sim.add_table(trades).agg_by("Volume=sum(Size)", "Sym")
        >>> forecast = sim.run().capacity()
        >>> forecast.keeps_up, forecast.measured
        (True, False)
    """

    max_lag_nanos: int
    max_speed: float | None = None
    keeps_up: bool | None = None
    rows_per_second: float | None = None
    busiest_start: "pd.Timestamp | None" = None
    busiest_end: "pd.Timestamp | None" = None
    reason: str | None = None
    safe_speed: float | None = None
    notes: tuple[str, ...] = ()
    measured: bool = False
    headroom: float = 0.0
    headroom_is_lower_bound: bool = False
    lag_nanos_p50: int | None = None
    lag_nanos_p99: int | None = None
    lag_nanos_max: int | None = None
    worst_lag_at: "pd.Timestamp | None" = None
    fails_at: "pd.Timestamp | None" = None
    peak_memory_bytes: int | None = None
    bottleneck: str | None = None
    bottleneck_line: str | None = None
    coverage: float | None = None
    was_interrupted: bool = False
    trials: "pd.DataFrame" = field(default_factory=lambda: trials_frame([], None), compare=False)
    lags: "pd.DataFrame | None" = field(default=None, compare=False)
    profile: "pd.DataFrame | None" = field(default=None, compare=False)

    def sustains(self, speed: float) -> bool | None:
        """Whether lag stays within the limit at a speed, or None if the evidence cannot tell.

        Args:
            speed: A multiple of real time.

        Example:
            >>> replay.Capacity(10**9, keeps_up=True, max_speed=40).sustains(100)
            False
        """
        if speed >= 1 and self.keeps_up is False:
            return False
        if speed <= (self.max_speed or self.safe_speed or 0):
            return None if self.keeps_up is None else True
        return None if self.max_speed is None and (self.keeps_up is not False or self.safe_speed) else False

    def lines(self) -> list[str]:
        """The verdict, then a sentence for each thing behind it.

        Example:
            >>> replay.Capacity(10**9, measured=True, keeps_up=True, headroom=62).lines()[0]
            'Keeps up: lag stays within 1 s at real time, and with up to 62× the recorded volume.'
        """
        return sentences(self)

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """Lag through the recording against the limit, and each trial's worst lag against its load.

        Args:
            figure: Where to draw; by default in a new figure.

        Example:
            >>> replay.Capacity(10**9).plot().savefig("verdict.png")
        """
        from replay.display.verdict_plot import verdict_figure

        return verdict_figure(self, figure)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page: the verdict, its charts, the trials, the profile and the machine.

        Args:
            path: The file to write. An earlier one is replaced only by a whole page.

        Example:
            >>> replay.Capacity(10**9).report("verdict.html").name
            'verdict.html'
        """
        from replay.display.report import write_verdict

        return write_verdict(self, target_path(path))

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        from replay.display.verdict_html import verdict_html

        return verdict_html(self)


def with_lag(verdict: Capacity, rows: RowLags, clocks: Array, lags: Array, zone: str | None) -> Capacity:
    """Add the lag at real time, given over rows and for each cycle in time order."""
    if not len(lags):
        return verdict
    (median, p99), worst, is_late = rows.median_and_p99(), lags.argmax(), lags > verdict.max_lag_nanos
    cycles = pl.DataFrame({"DataTimestamp": clocks, "LagNanos": lags.astype(np.int64)})
    bucket = (clocks - clocks[0]) // ((clocks[-1] - clocks[0]) // _MOST_LAG_POINTS + 1)
    peaks = cycles.group_by(pl.Series("Bucket", bucket), maintain_order=True).agg(
        pl.all().get(pl.col("LagNanos").arg_max())
    )
    return replace(
        verdict,
        lag_nanos_p50=median,
        lag_nanos_p99=p99,
        lag_nanos_max=round(lags[worst]),
        worst_lag_at=timestamp(clocks[worst], zone),
        fails_at=timestamp(clocks[is_late.argmax()], zone) if is_late.any() else None,
        lags=to_pandas(peaks.drop("Bucket").cast({"DataTimestamp": pl.Datetime("ns", zone)})),
    )


def with_busiest(verdict: Capacity, model: PacedModel, origin: int, zone: str | None) -> Capacity:
    """Add the stretch in which a run at the highest speed falls furthest behind; with no such speed, at real time."""
    speed = verdict.max_speed or 1.0
    run = model.run(Load(speed if speed < model.all_at_once else 1.0))
    if not len(run.lag):
        return verdict
    worst = int(run.strain(model.period_ns).argmax())
    times = model.arrivals.times
    first, last = run.oldest[run.backlog_start(worst)], times[times.searchsorted(run.clock[worst], "right") - 1]
    start, end = (timestamp(origin + int(each), zone) for each in (first, last))
    return replace(verdict, busiest_start=start, busiest_end=end)
