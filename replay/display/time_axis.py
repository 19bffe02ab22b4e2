"""An axis of data time, in the data's zone, on which nights and other long lulls are folded up."""

import datetime
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import Formatter, Locator

from replay.engine.jit import Array
from replay.times.durations import NANOS_PER_DAY

_SECOND = 1 / 86_400
_SEGMENTS = 2000
_QUIET_RATE = 0.05
"""A stretch is quiet below this share of the rate at which the typical row arrives."""
_FOLD_WIDTH, _ALL_FOLDS_WIDTH = 0.05, 0.3
"""How wide one folded stretch is drawn, and all of them together, as shares of the time that is not quiet."""
_FAR_DAYS = 1e6
_INCHES_PER_TICK = 0.6
_TICK_SECONDS = [
    *(digit * 10.0**power for power in range(-5, 1) for digit in (1, 2, 5)),
    *(unit * count for unit in (1, 60) for count in (10, 15, 30, 60, 120)),
    300,
    *(3600 * hours for hours in (3, 4, 6, 12, 24)),
]


def day_numbers(times: pl.Series) -> Array:
    """Datetimes as matplotlib counts them."""
    days: Array = times.dt.epoch("ns").to_numpy() / NANOS_PER_DAY + dates.date2num(np.datetime64(0, "s"))
    return days


def _quiet_stretches(edges: Array, rows: Array) -> list[tuple[float, float]]:
    """The start and end of each stretch in which rows come far more slowly than is typical."""
    released = np.concatenate([[0], np.cumsum(rows)])
    if len(rows) > _SEGMENTS:
        # Equal shares of the rows, so that the gaps between single events do not count as lulls.
        kept = np.searchsorted(released, np.linspace(0, released[-1], _SEGMENTS))
        kept = np.unique(np.append(kept, len(rows)))
        edges, released = edges[kept], released[kept]
    if not released[-1]:
        return []
    rows = np.diff(released)
    rates = rows / np.maximum(np.diff(edges), 1e-6 * _SECOND)
    typical = np.quantile(rates, 0.25, weights=rows, method="inverted_cdf")
    turns = np.flatnonzero(np.diff(rates < _QUIET_RATE * typical, prepend=False, append=False))
    return [(edges[start], edges[stop]) for start, stop in turns.reshape(-1, 2)]


class TimeAxis:
    """Times are matplotlib's day numbers, so that a caller can add marks and set limits with datetimes."""

    def __init__(self, edges: Array, rows: Array, zone: datetime.tzinfo | None) -> None:
        """`edges` has the start of the first cycle, then the end of each; `rows` has each cycle's rows."""
        self.zone = zone or datetime.UTC
        self._label = "Data time" + (f" ({zone})" if zone else "")
        self._first, self._last = edges[0], max(edges[-1], edges[0] + 1e-4 * _SECOND)
        quiet = _quiet_stretches(edges, rows)
        busy = self._last - self._first - sum(end - start for start, end in quiet)
        long = [(start, end) for start, end in quiet if end - start > 0.01 * busy]
        width = busy * min(_FOLD_WIDTH, _ALL_FOLDS_WIDTH / max(len(long), 1))
        self.folds = [(start, end) for start, end in long if end - start > 2 * width > 0]
        self._knots = np.array([self._first - _FAR_DAYS, *np.ravel(self.folds), self._last + _FAR_DAYS])
        saved = np.cumsum([0, *(end - start - width for start, end in self.folds)])
        self._places = self._knots - np.repeat(saved, 2)

    def place(self, times: Array) -> Array:
        """Where the times lie along the axis."""
        return np.interp(times, self._knots, self._places) if self.folds else times

    def stretches(self, low: float, high: float) -> list[tuple[float, float]]:
        """The parts of a range that are not folded."""
        clipped = np.clip(self._knots, low, high).reshape(-1, 2)
        return [(start, end) for start, end in clipped if start < end]

    def apply(self, ax: Axes) -> None:
        """Set the Axes up, unless an earlier chart has: a second run is then drawn on the same scale."""
        if isinstance(ax.xaxis.get_major_locator(), _Ticks):
            return
        ax.xaxis_date(self.zone)
        if self.folds:
            ax.set_xscale("function", functions=(self.place, self._time_at))
        for start, end in self.folds:
            ax.axvspan(start, end, color="gray", alpha=0.15, linewidth=0)
        ends = self.place(np.array([self._first, self._last]))
        # A margin keeps a spike in the first cycle clear of the frame.
        ax.set_xlim(*self._time_at(ends + np.ptp(ends) * np.array([-0.01, 0.01])))
        ax.xaxis.set_major_locator(_Ticks(self, ax))
        ax.xaxis.set_major_formatter(_Labels(self.zone))
        ax.set_xlabel(self._label + ("; quiet hours folded" if self.folds else ""))

    def _time_at(self, places: Array) -> Array:
        return np.interp(places, self._places, self._knots) if self.folds else places


class _Ticks(Locator):
    """Round local times, outside the folds and clear of each other."""

    def __init__(self, time_axis: TimeAxis, ax: Axes) -> None:
        self._time_axis, self._ax = time_axis, ax

    def __call__(self) -> Sequence[float]:
        axis, (low, high) = self._time_axis, sorted(self._ax.get_xlim())
        room = max(self._ax.bbox.width / self._ax.figure.dpi / _INCHES_PER_TICK, 2)
        gap = float(np.ptp(axis.place(np.array([low, high])))) / room
        parts = axis.stretches(low, high)
        stretches = [(start, end) for start, end in parts if end - start > gap / 5] or parts or [(low, high)]
        period = min((each * _SECOND for each in _TICK_SECONDS if each * _SECOND >= gap), default=None)
        if period is None:
            calendar = dates.AutoDateLocator(axis.zone, minticks=3)
            candidates = list(calendar.tick_values(*dates.num2date([low, high], axis.zone)))
        else:
            gap *= 1.6 if period < _SECOND else 1  # fractions of a second make long labels
            candidates = [tick for stretch in stretches for tick in self._round_times(*stretch, period)]
        ticks: list[float] = []
        for tick in candidates:
            if low <= tick <= high and not (ticks and np.ptp(axis.place(np.array([ticks[-1], tick]))) < 0.8 * gap):
                ticks.append(tick)
        return ticks

    def _round_times(self, start: float, end: float, period: float) -> list[float]:
        offset = dates.num2date(start, self._time_axis.zone).utcoffset() / datetime.timedelta(days=1)
        counts = np.arange(np.ceil((start + offset) / period - 1e-6), (end + offset) / period + 1e-6)
        return list(np.clip(counts * period - offset, start, end)) or [start]


class _Labels(Formatter):
    """The time of day as finely as the ticks need, with the date wherever it changes."""

    def __init__(self, zone: datetime.tzinfo) -> None:
        self._zone = zone

    def __call__(self, x: float, pos: int | None = None) -> str:
        return str(dates.num2date(x, self._zone))

    def format_ticks(self, values: list[float]) -> list[str]:
        gap = min((late - early for early, late in pairwise(values)), default=60 * _SECOND) / _SECOND
        decimals = 0 if gap > 0.99 else 3 if gap > 0.00099 else 5
        half_digit = datetime.timedelta(seconds=0.5 * 10**-decimals)
        moments = [dates.num2date(value, self._zone) + half_digit for value in values]
        if gap > 3 * 86_400 or (gap > 3600 and all(each.hour == each.minute == 0 for each in moments)):
            lines = [(f"{each.day} {each:%b}", f"{each:%Y}") for each in moments]
        else:
            length = 5 if gap > 59 else 9 + decimals if decimals else 8
            year = " %Y" if moments and moments[0].date() == moments[-1].date() else ""
            lines = [(f"{each:%H:%M:%S.%f}"[:length], f"{each.day} {each:%b{year}}") for each in moments]
        return [
            fine if number and coarse == lines[number - 1][1] else f"{fine}\n{coarse}"
            for number, (fine, coarse) in enumerate(lines)
        ]
