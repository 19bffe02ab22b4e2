"""What the charts share: figures that pyplot does not know of, units, legends and thinning."""

import io
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator

from replay.display.status import format_count
from replay.engine.jit import Array
from replay.times.durations import NANOS_PER_SECOND, format_duration

REFERENCE: dict[str, Any] = {"color": "gray", "linestyle": "--", "linewidth": 1}
_BY_TITLE: dict[str, Any] = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "borderaxespad": 0,
    "columnspacing": 1,
    "handlelength": 1.5,
    "handletextpad": 0.4,
    "frameon": False,
}
_CHARACTERS_PER_INCH = 12.5
_BUCKETS = 1000
_ROUND_SECONDS = np.array([*10.0 ** np.arange(-9, 2), 60, 600, 3600, 6 * 3600, *86_400 * 10.0 ** np.arange(6)])


def png(figure: Figure, dpi: float = 100) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi)
    return image.getvalue()


class ShownFigure(Figure):
    """Shows itself as a cell's result. A pyplot figure would be shown a second time when the cell ends."""

    def _repr_png_(self) -> bytes:
        return png(self)


class ShownAxes(Axes):
    def _repr_png_(self) -> bytes:
        return png(cast(Figure, self.figure))


def chart(ax: Axes | None, title: str) -> Axes:
    """The given Axes or a new one, titled and tidied."""
    if ax is None:
        ax = ShownFigure(figsize=(8, 3.4), layout="constrained").add_subplot(axes_class=ShownAxes)
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize="small")
    ax.xaxis.label.set_fontsize("small")
    return ax


def note(ax: Axes, message: str) -> Axes:
    """Say why there is nothing to draw."""
    ax.text(0.5, 0.5, message, transform=ax.transAxes, ha="center", va="center", color="gray")
    ax.set(xticks=[], yticks=[])
    return ax


def legend(ax: Axes) -> None:
    """Names are shown as they are, though matplotlib would hide `_this` and typeset `$that$`."""
    named = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    if named:
        characters = sum(len(str(line.get_label())) + 5 for line in named) + len(ax.get_title("left"))
        fits_by_title = characters <= _CHARACTERS_PER_INCH * _inches_across(ax)
        place = _BY_TITLE | {"ncols": len(named)} if fits_by_title else {"loc": "best"}
        box = ax.legend(named, ["name"] * len(named), fontsize="small", edgecolor="none", **place)
        for entry, line in zip(box.get_texts(), named, strict=True):
            entry.set(text=line.get_label(), parse_math=False)
        if fits_by_title:
            ax.add_artist(_TitleGuard(ax, box))


class _TitleGuard(Artist):
    """Moves a legend into the chart if it would cover the title, which is known only once the figure is laid out."""

    def __init__(self, ax: Axes, legend: Legend) -> None:
        super().__init__()
        self._ax, self._legend = ax, legend
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        ax, legend = self._ax, self._legend
        if ax.get_legend() is not legend:
            return
        box = legend.get_window_extent(renderer)
        titles = [
            each for each in ax.get_children() if isinstance(each, Text) and each.get_text() == ax.get_title("left")
        ]
        if any(box.overlaps(title.get_window_extent(renderer)) for title in titles):
            legend.set_bbox_to_anchor(None)
            legend.set_loc("best")
            legend.set_frame_on(True)


def _inches_across(ax: Axes) -> float:
    """Of the chart's place in its figure, since the Axes has not been laid out yet."""
    place = ax.get_subplotspec()
    share = ax.get_position().width if place is None else len(place.colspan) / place.get_gridspec().ncols
    return share * ax.figure.bbox.width / ax.figure.dpi


def from_zero(ax: Axes) -> None:
    """Keep zero in view, and leave the top free to grow with the next chart on this Axes."""
    ax.update_datalim([(0, 0)], updatex=False)
    for line in ax.get_lines():
        line.sticky_edges.y.append(0)
    ax.margins(y=0.12)


class _RoundDurations(Locator):
    def __call__(self) -> list[float]:
        assert isinstance(self.axis, Axis)
        low, high = sorted(self.axis.get_view_interval())
        inside = _ROUND_SECONDS[(low <= _ROUND_SECONDS) & (high >= _ROUND_SECONDS)]
        if self.axis.get_scale() == "log" and len(inside) > 2:
            return list(inside[:: len(inside) // 9 + 1])
        unit = max((each for each in (60, 3600, 86_400) if high > 3 * each), default=1)
        return [unit * tick for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low / unit, high / unit)]


def in_durations(axis: Axis) -> None:
    """Label an axis whose values are seconds."""
    axis.set_major_locator(_RoundDurations())
    _label(axis, lambda seconds: format_duration(seconds * NANOS_PER_SECOND))


def in_counts(axis: Axis, suffix: str = "") -> None:
    _label(axis, lambda count: format_count(count) + suffix)


def _label(axis: Axis, spell: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_locator(NullLocator())


def log_if_wide(ax: Axes, values: Array) -> None:
    """A log scale where the values span more than two powers of ten; otherwise a linear one from zero."""
    positive = values[values > 0]
    if ax.get_yscale() == "log" or (len(positive) and positive.max() > 100 * positive.min()):
        ax.set_yscale("log", nonpositive="mask")
    else:
        from_zero(ax)


def thinned(x: Array, y: Array, places: Array | None = None) -> tuple[Array, Array]:
    """Only the lowest and highest value in each thousandth of the axis, which looks the same as drawing them all.

    `places` says where each x lies, on an axis that is not linear.
    """
    if len(x) <= 4 * _BUCKETS:
        return x, y
    places = x if places is None else places
    # The first and last points stay as they are, so that the line starts and ends where it should.
    edges = np.searchsorted(places, np.linspace(places[0], places[-1], _BUCKETS))
    starts = np.unique([*edges, 1, len(x) - 1])
    extremes = np.column_stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)])
    return np.repeat(x[np.append(starts[1:], len(x)) - 1], 2), extremes.ravel()
