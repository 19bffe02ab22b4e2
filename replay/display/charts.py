"""One function per chart. Each draws on the Axes given, or on a new one, and returns it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from replay.display import canvas
from replay.display.canvas import REFERENCE, chart, in_counts, in_durations, legend, note
from replay.display.cycles import Cycles, Statistics, quotient
from replay.display.markup import shortened
from replay.errors import SettingError, require_column, short_repr
from replay.measure.fit import fit_cost, rows_per_cycle
from replay.run.settings import positive_duration, positive_number
from replay.times.durations import NANOS_PER_SECOND, Duration, format_duration

if TYPE_CHECKING:
    import pandas as pd

_NO_CYCLES = "No cycles yet"
_SCATTER_CELLS = 300
_LONGEST_LABEL = 48


def _mark(ax: Axes, name: str, duration: Duration | None, style: Literal["--", ":"] = "--") -> list[float]:
    """Draw a reference line, if there is one, and return its height."""
    if duration is None:
        return []
    nanos = positive_duration(duration, name)
    label = f"{name.replace('_', ' ')} {format_duration(nanos)}"
    ax.axhline(nanos / NANOS_PER_SECOND, **REFERENCE, label=label).set_linestyle(style)
    return [nanos / NANOS_PER_SECOND]


def cycle_time(
    statistics: Statistics, ax: Axes | None = None, *, target: Duration | None = None, label: str | None = None
) -> Axes:
    """How long each cycle took, against data time.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        target: The target cycle, such as "100ms", to draw as a line.
        label: Names the line in the legend, to set several runs side by side on one Axes.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.cycle_time(sim.run().statistics, target="100ms")
        >>> ax.get_title("left")
        'Cycle time'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Cycle time")
    if not cycles:
        return note(ax, _NO_CYCLES)
    cycles.draw(ax, cycles.seconds("CycleNanos"), label)
    _mark(ax, "target", target)
    canvas.from_zero(ax)
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def step_size(
    statistics: Statistics,
    ax: Axes | None = None,
    *,
    min_step: Duration | None = None,
    max_step: Duration | None = None,
    label: str | None = None,
) -> Axes:
    """The data time that each cycle covered.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        min_step: The shortest step, such as "1ms", to draw as a line.
        max_step: The longest step, such as "1h", to draw as a line.
        label: Names the line in the legend, to set several runs side by side on one Axes.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.step_size(sim.run().statistics, max_step="1h")
        >>> ax.get_title("left")
        'Step size'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Step size")
    if not cycles:
        return note(ax, _NO_CYCLES)
    cycles.draw(ax, cycles.steps, label)
    bounds = _mark(ax, "max_step", max_step) + _mark(ax, "min_step", min_step, ":")
    canvas.log_if_wide(ax, np.append(cycles.steps, bounds))
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def throughput(statistics: Statistics, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The rows that each cycle processed, per second of its cycle time.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        label: Names the line in the legend, to set several runs side by side on one Axes.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.throughput(sim.run().statistics, label="before")
        >>> ax.get_title("left")
        'Rows per second'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Rows per second")
    if not cycles:
        return note(ax, _NO_CYCLES)
    cycles.draw(ax, quotient(cycles.numbers("CycleRows"), cycles.seconds("CycleNanos")), label)
    canvas.from_zero(ax)
    in_counts(ax.yaxis)
    legend(ax)
    return ax


def ratio(statistics: Statistics, ax: Axes | None = None) -> Axes:
    """Data time ÷ real time, in each cycle and so far. Below 1× the query falls behind a live feed.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.ratio(sim.run().statistics)
        >>> ax.get_title("left")
        'Data time ÷ real time'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Data time ÷ real time")
    if not cycles:
        return note(ax, _NO_CYCLES)
    each, overall = (cycles.numbers(name) for name in ("CycleRatio", "DataTimeRealTimeRatio"))
    each, overall = (np.where(np.isfinite(values), values, np.nan) for values in (each, overall))
    cycles.draw(ax, each, "each cycle")
    cycles.draw(ax, overall, "so far")
    ax.axhline(1, **REFERENCE, label="real time")
    canvas.log_if_wide(ax, np.concatenate([each, overall, [1]]))
    in_counts(ax.yaxis, "×")
    legend(ax)
    return ax


def progress(statistics: Statistics, ax: Axes | None = None, *, names: Sequence[str] | None = None) -> Axes:
    """The share of each table that has been released.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        names: A name for each table, in the order added; by default "table 1" and so on.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.progress(sim.run().statistics, names=["quotes"])
        >>> ax.get_title("left")
        'Progress'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Progress")
    if not cycles:
        return note(ax, _NO_CYCLES)
    fractions = cycles.frame["FractionComplete"]
    tables = len(fractions[0])
    names = [f"table {number + 1}" for number in range(tables)] if names is None else names
    if isinstance(names, str) or len(names) != tables:
        raise SettingError(
            f"names must be a list with a name for each of the {tables} tables, not {short_repr(names)}."
        )
    for number, name in enumerate(names):
        shares = fractions.list.get(number).to_numpy()
        cycles.draw(ax, shares, name, start=0 if cycles.is_from_first_row and shares[0] < 1 else shares[0])
        ax.get_lines()[-1].set_linestyle("--" if number % 2 else "-")  # tables often progress alike
    ax.set_ylim(0, 1.03)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    legend(ax)
    return ax


def eta(statistics: Statistics, ax: Axes | None = None) -> Axes:
    """The estimate of the time left and, once the run is complete, the time that was really left.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.eta(sim.run().statistics)
        >>> ax.get_title("left")
        'Time left'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Time left")
    if not cycles:
        return note(ax, _NO_CYCLES)
    elapsed, marker = cycles.elapsed, "o" if len(cycles) == 1 else ""
    estimates = cycles.seconds("ETANanos")
    ax.plot(*canvas.thinned(elapsed, estimates), linewidth=1.3, marker=marker, label="ETA")
    if cycles.frame["Complete"][-1]:
        ax.plot([0, elapsed[-1]], [elapsed[-1], 0], **REFERENCE, label="really left")
    ax.set_xlabel("Wall time")
    ax.margins(x=0)
    canvas.from_zero(ax)
    # A wild first guess would flatten the rest.
    ceiling = 3 * (elapsed[-1] + estimates[-1])
    if 0 < ceiling < estimates.max():
        ax.set_ylim(0, max(ceiling, 1.2 * np.median(estimates)))
    in_durations(ax.xaxis)
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def cycle_cost(statistics: Statistics, ax: Axes | None = None) -> Axes:
    """Cycle time against batch size, with the fitted cost at the run's own mix of tables.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.cycle_cost(sim.run().statistics)
        >>> ax.get_title("left")
        'Cycle cost'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Cycle cost")
    if not cycles:
        return note(ax, _NO_CYCLES)
    rows, seconds = cycles.numbers("CycleRows"), cycles.seconds("CycleNanos")
    # One point for each spot of the picture, so that a million draw quickly and no outlier is lost.
    across, up = (np.rint(each * _SCATTER_CELLS / (each.max() or 1)) for each in (rows, seconds))
    shown = pl.Series(across * (_SCATTER_CELLS + 1) + up).arg_unique().to_numpy()
    ax.plot(rows[shown], seconds[shown], "o", markersize=3.5, alpha=0.6, markeredgewidth=0, label="cycles")
    if rows.any():
        fit, mix = fit_cost(cycles.frame), rows_per_cycle(cycles.frame).sum(axis=0) / rows.sum()
        ends = np.array([0, rows.max()])
        per_row = float(np.dot(fit.nanos_per_row, mix))
        label = f"{format_duration(fit.fixed_nanos)} + {format_duration(per_row)} a row"
        ax.plot(ends, fit.predict(np.outer(ends, mix)) / NANOS_PER_SECOND, linewidth=1.3, label=label)
    ax.set_xlabel("Rows in the cycle")
    canvas.from_zero(ax)
    in_counts(ax.xaxis)
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def lag(
    statistics: Statistics, ax: Axes | None = None, *, max_lag: Duration | None = None, label: str | None = None
) -> Axes:
    """How late each cycle's oldest row was done, in a run with `speed=`.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        max_lag: The lag allowed, such as "1s", to draw as a line.
        label: Names the line in the legend, to set several runs side by side on one Axes.

    Example:
        >>> sim = replay.AutoTuningSimulation(speed=1_000_000)
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.lag(sim.run().statistics, max_lag="1s")
        >>> ax.get_title("left")
        'Lag'
    """
    cycles, ax = Cycles.of(statistics), chart(ax, "Lag")
    if not cycles or cycles.frame["LagNanos"].is_null().all():
        return note(ax, "Lag is measured in paced runs: pass speed=" if cycles else _NO_CYCLES)
    cycles.draw(ax, cycles.seconds("LagNanos"), label)
    _mark(ax, "max_lag", max_lag)
    canvas.from_zero(ax)
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def arrival_rate(
    statistics: Statistics, ax: Axes | None = None, *, capacity: float | None = None, speed: float = 1
) -> Axes:
    """Rows arriving per second, averaged over each cycle, against what the query can take.

    Args:
        statistics: `sim.statistics`, as a pandas or polars frame, or the path of a Parquet or CSV file that holds it.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        capacity: The rows per second to draw as a line; by default the run's rows ÷ its total cycle time.
        speed: The multiple of real time at which the rows arrive.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> ax = replay.plot.arrival_rate(sim.run().statistics, speed=10)
        >>> ax.get_title("left")
        'Arrival rate, rows per second'
    """
    speed = positive_number(speed, "speed")
    cycles, ax = Cycles.of(statistics), chart(ax, "Arrival rate, rows per second")
    if not cycles:
        return note(ax, _NO_CYCLES)
    rows, busy = cycles.numbers("CycleRows"), cycles.seconds("CycleNanos").sum()
    rates = speed * quotient(rows, cycles.steps)
    cycles.draw(ax, rates, f"arriving at {speed:,g}×")
    if capacity is None and busy and rows.any():
        capacity = rows.sum() / busy
    if capacity is not None:
        ax.axhline(positive_number(capacity, "capacity"), **REFERENCE, label="capacity")
    canvas.log_if_wide(ax, np.append(rates, capacity or 0))
    in_counts(ax.yaxis)
    legend(ax)
    return ax


def time_by_operator(profile: "pd.DataFrame | pl.DataFrame", ax: Axes | None = None, *, most: int = 12) -> Axes:
    """The time spent in the slowest operators and subscribers, as bars.

    Args:
        profile: `sim.profile()`, as a pandas or polars frame.
        ax: The matplotlib Axes to draw on; by default a new one. It is returned.
        most: How many bars to draw at most.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> quotes = sim.add_table(replay.sample_market(quotes=2000, trades=0)[0])
        >>> latest = quotes.last_by("Sym")
        >>> ax = replay.plot.time_by_operator(sim.run().profile(), most=5)
        >>> ax.get_title("left")
        'Time by operator'
    """
    for column in ("Label", "Nanos", "Share"):
        require_column(column, profile.columns, "This is not sim.profile(): it", SettingError)
    ax = chart(ax, "Time by operator")
    steps = zip(profile["Nanos"], profile["Share"], profile["Label"], strict=True)
    slowest = sorted(steps, reverse=True)[:most]
    if not slowest or not slowest[0][0]:
        return note(ax, "No time measured yet")
    nanos, shares, labels = zip(*slowest, strict=True)
    bars = ax.barh(range(len(nanos)), np.array(nanos) / NANOS_PER_SECOND, height=0.6)
    ax.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3, fontsize="small")
    short = [shortened(each, _LONGEST_LABEL) for each in labels]
    ax.set_yticks(range(len(nanos)), short, parse_math=False)
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.08)
    ax.grid(False, axis="y")
    in_durations(ax.xaxis)
    return ax
