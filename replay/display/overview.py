"""The six charts of a run in one figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from replay.display import charts
from replay.display.canvas import ShownFigure
from replay.display.cycles import Cycles, Statistics
from replay.simulation import AutoTuningSimulation
from replay.times.durations import Duration


def overview(
    statistics: Statistics,
    figure: Figure | None = None,
    *,
    target: Duration | None = None,
    min_step: Duration | None = None,
    max_step: Duration | None = None,
    names: Sequence[str] | None = None,
) -> Figure:
    """Six charts in one figure: cycle time, step size, rows per second, the ratio, progress and the ETA.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        figure: An empty matplotlib Figure to draw on; by default a new one. It is returned.
        target: The target cycle, such as "100ms", to draw as a line.
        min_step: The shortest step, such as "1ms", to draw as a line.
        max_step: The longest step, such as "1h", to draw as a line.
        names: A name for each table, in the order added; by default "table 1" and so on.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> figure = replay.plot.overview(sim.run().statistics, target="100ms")
        >>> len(figure.axes)
        6
    """
    cycles = Cycles.of(statistics)
    figure = ShownFigure(figsize=(11, 8), layout="constrained") if figure is None else figure
    axes = figure.subplots(3, 2).ravel()
    charts.cycle_time(cycles, axes[0], target=target)
    charts.step_size(cycles, axes[1], min_step=min_step, max_step=max_step)
    charts.throughput(cycles, axes[2])
    charts.ratio(cycles, axes[3])
    charts.progress(cycles, axes[4], names=names)
    charts.eta(cycles, axes[5])
    for ax in axes[:3]:
        ax.set_xlabel("")  # the lowest chart of data time in each column names the axis
    return figure


def overview_of(sim: AutoTuningSimulation, figure: Figure | None = None) -> Figure:
    settings = sim.settings
    has_bounds = settings.tuning != "event" and settings.speed is None
    return overview(
        sim.get_statistics_table().to_polars(),
        figure,
        target=np.timedelta64(settings.target_cycle_ns, "ns"),
        min_step=np.timedelta64(settings.bounds.shortest, "ns") if has_bounds else None,
        max_step=np.timedelta64(settings.bounds.longest, "ns") if has_bounds else None,
        names=[each.name for each in sim.view.recordings],
    )
