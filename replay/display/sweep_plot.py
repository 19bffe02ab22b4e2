"""The chart of a sweep."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from replay.display.canvas import chart, from_zero, in_counts
from replay.errors import require_column
from replay.outputs.formats import to_polars
from replay.times.durations import format_duration

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("BatchRows", "RowsPerSecond", "TargetCycleNanos")


def sweep(frame: "pd.DataFrame | pl.DataFrame", ax: Axes | None = None) -> Axes:
    """Throughput against batch size. Each point is labelled with its target cycle.

    Args:
        frame: The result of `replay.sweep`.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.

    Example:
        >>> quotes, _ = replay.sample_market(quotes=2000, trades=0)
        >>> runs = replay.sweep(lambda sim: sim.add_table(quotes).last_by("Sym"), ["1ms", "10ms"])
        >>> replay.plot.sweep(runs).get_xlabel()
        'Rows per cycle'
    """
    runs = to_polars(frame)
    runs = runs.select(require_column(name, runs.columns, "The sweep") for name in _COLUMNS)
    runs = runs.drop_nulls().sort("BatchRows", "TargetCycleNanos")
    ax = chart(ax, "Rows per second, by target cycle")
    ax.plot(runs["BatchRows"].to_numpy(), runs["RowsPerSecond"].to_numpy(), marker="o")
    for rows, rate, target in runs.iter_rows():
        label = format_duration(target)
        ax.annotate(label, (rows, rate), (0, 7), textcoords="offset points", ha="center", fontsize="small")
    ax.set(xscale="log", xlabel="Rows per cycle")
    # Whole powers of ten, so that a narrow sweep has ticks too.
    low, high = np.log10(ax.get_xlim())
    ax.update_datalim([(10 ** np.floor(low), 0), (10 ** np.ceil(high), 0)], updatey=False)
    ax.autoscale(axis="x")
    from_zero(ax)
    in_counts(ax.xaxis)
    in_counts(ax.yaxis)
    return ax
