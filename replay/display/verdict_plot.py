"""The charts of a verdict: lag through the recording, and each trial's worst lag."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from replay.display.canvas import REFERENCE, ShownFigure, chart, in_counts, in_durations, legend, note
from replay.display.time_axis import TimeAxis, day_numbers
from replay.display.verdict_html import COLOURS
from replay.measure.verdict import Capacity
from replay.measure.wording import format_factor
from replay.outputs.formats import to_polars
from replay.times.durations import NANOS_PER_SECOND, format_duration

_HIGHEST_SHOWN = 2
"""In multiples of the limit. A longer lag is drawn there, so that it does not flatten the rest."""


def verdict_figure(verdict: Capacity, figure: Figure | None = None) -> Figure:
    figure = (
        ShownFigure(figsize=(11, 6.4 if verdict.measured else 3.4), layout="constrained") if figure is None else figure
    )
    axes = figure.subplot_mosaic("LL;VS" if verdict.measured else "L")
    lag_through_recording(verdict, axes["L"])
    if verdict.measured:
        trials_by_volume(verdict, axes["V"])
        trials_by_speed(verdict, axes["S"])
    return figure


def _against_limit(ax: Axes, verdict: Capacity, highest_seconds: float) -> Axes:
    limit = verdict.max_lag_nanos / NANOS_PER_SECOND
    ax.axhline(limit, **REFERENCE, label=f"limit {format_duration(verdict.max_lag_nanos)}")
    ax.set_ylim(0, 1.1 * max(limit, highest_seconds))
    in_durations(ax.yaxis)
    legend(ax)
    return ax


def _seconds(nanos: object, verdict: Capacity) -> np.typing.NDArray[np.float64]:
    return np.minimum(np.asarray(nanos, np.float64), _HIGHEST_SHOWN * verdict.max_lag_nanos) / NANOS_PER_SECOND


def lag_through_recording(verdict: Capacity, ax: Axes) -> Axes:
    """Upright lines, since a line that joined them would show lag in stretches that no trial paced."""
    ax = chart(ax, "Lag at real time" + ("" if verdict.measured else ", by forecast"))
    if verdict.lags is None:
        return note(ax, "No lag has been measured")
    lags = to_polars(verdict.lags)
    days = day_numbers(lags["DataTimestamp"])
    seconds, is_late = _seconds(lags["LagNanos"], verdict), (lags["LagNanos"] > verdict.max_lag_nanos).to_numpy()
    margin = max((days[-1] - days[0]) / 100, 1 / 86_400)
    TimeAxis(np.array([days[0] - margin, days[-1] + margin]), np.ones(1), lags["DataTimestamp"][0].tzinfo).apply(ax)
    ax.vlines(days, 0, seconds, colors=np.where(is_late, COLOURS[False], "C0").tolist(), linewidth=1.3)
    worst = seconds.argmax()
    colour = COLOURS[False] if is_late[worst] else "C0"
    ax.plot(
        days[worst], seconds[worst], "o", color=colour, label=f"worst {format_duration(verdict.lag_nanos_max or 0)}"
    )
    ax.set_xlim(days[0] - margin, days[-1] + margin)
    return _against_limit(ax, verdict, seconds.max())


def trials_by_volume(verdict: Capacity, ax: Axes) -> Axes:
    found = ("at least " * verdict.headroom_is_lower_bound) + format_factor(verdict.headroom)
    return _trials(verdict, chart(ax, f"Headroom: {found}"), "Volume", "Speed", "Volume of each trial, at real time")


def trials_by_speed(verdict: Capacity, ax: Axes) -> Axes:
    return _trials(verdict, chart(ax, "Speed"), "Speed", "Volume", "Speed of each trial, at the recorded volume")


def _trials(verdict: Capacity, ax: Axes, varied: str, fixed: str, label: str) -> Axes:
    trials = to_polars(verdict.trials).filter(**{fixed: 1.0}).drop_nulls("Passed")
    if trials.is_empty():
        return note(ax, "No trial was finished")
    for passed, marker, name in ((True, "o", "passed"), (False, "X", "failed")):
        if (alike := trials.filter(Passed=passed)).height:
            ax.plot(
                alike[varied],
                _seconds(alike["MaxLagNanos"], verdict),
                marker,
                color=COLOURS[passed],
                alpha=0.7,
                label=name,
            )
    values = trials[varied].to_numpy()
    ax.set(xscale="log", xlabel=label, xlim=(values.min() / 2.1, values.max() * 2.1))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if values.max() < 20 * values.min() else (1,)))
    in_counts(ax.xaxis, "×")
    return _against_limit(ax, verdict, _seconds(trials["MaxLagNanos"], verdict).max())
