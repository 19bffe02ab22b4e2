"""A run as one page that needs no other file and no network."""

import base64
import os
import platform
import uuid
from html import escape
from importlib import metadata
from pathlib import Path, PurePath

import numpy as np
from matplotlib.figure import Figure

from replay.display import charts, markup
from replay.display.canvas import png
from replay.display.cycles import Cycles
from replay.display.overview import overview_of
from replay.engine.node import Node
from replay.errors import OutputError
from replay.measure.verdict import Capacity
from replay.outputs.formats import to_polars
from replay.simulation import AutoTuningSimulation
from replay.times.durations import NANOS_PER_SECOND, Duration, format_duration
from replay.times.instants import format_instant

_DPI = 150
_PACKAGES = ("table-replay", "polars", "pyarrow", "pandas", "numpy", "numba", "duckdb")
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 32px auto; padding: 0 20px;
  color: #1c1c1c; background: #fff; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 18px; margin: 32px 0 8px; border-bottom: 1px solid #8886; }
img { width: 100%; }
th, td { vertical-align: top; }
@media screen and (prefers-color-scheme: dark) {
  body { color: #e6e6e6; background: #1a1a1a; }
  img { filter: invert(0.898) hue-rotate(180deg); }
}
</style>"""


def write_report(sim: AutoTuningSimulation, name: str | os.PathLike[str], max_lag: Duration) -> Path:
    path = sim.view.output_path(name)
    page = _page(sim, max_lag)
    temporary = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        try:
            temporary.write_text(page, encoding="utf-8", errors="replace")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that can be written to."
        ) from error
    return path


def _page(sim: AutoTuningSimulation, max_lag: Duration) -> str:
    capacity = sim.capacity(max_lag)
    title = "Replay of " + (", ".join(each.name for each in sim.view.recordings) or "no tables")
    written = sim.view.timer.time_ns()
    sections = {
        "Verdict": _verdict(capacity) + sim.summary()._repr_html_(),
        "Plots": _image(overview_of(sim), "Cycle time, step size, rate, ratio, progress and ETA")
        + _image(_cost_figure(sim, capacity), "Cycle cost and arrival rate"),
        "Profile": _profile(sim),
        "Query": _query(sim),
        "Settings": _settings(sim),
        "Machine and versions": _machine(),
    }
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections.items())
    byline = f"The run is {sim.state}. Written {format_instant(written - written % NANOS_PER_SECOND, 'UTC')}."
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>{_HEAD}<title>{escape(title)}</title>\n</head>\n<body>\n'
        f"{markup.text('h1', title)}{markup.text('div', byline, 'opacity:.7')}\n{body}\n</body>\n</html>\n"
    )


def _verdict(capacity: Capacity) -> str:
    headline, *details = capacity.lines()
    colour = {True: "#2e9e5b", False: "#d9534f", None: "#888"}[capacity.keeps_up]
    lines = markup.text("b", headline, "font-size:18px") + "".join(markup.text("div", each) for each in details)
    return f'<div style="border-left:4px solid {colour};padding:4px 14px;margin:12px 0">{lines}</div>'


def _image(figure: Figure, description: str) -> str:
    encoded = base64.b64encode(png(figure, _DPI)).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'


def _cost_figure(sim: AutoTuningSimulation, capacity: Capacity) -> Figure:
    cycles, speed = Cycles(sim.get_statistics_table().to_polars()), sim.settings.speed
    has_lag = cycles.frame["LagNanos"].is_not_null().any()
    figure = Figure(figsize=(11, 5.6 if has_lag else 3), layout="constrained")
    axes = figure.subplot_mosaic("CA;LL" if has_lag else "CA")
    charts.cycle_cost(cycles, axes["C"])
    charts.arrival_rate(cycles, axes["A"], capacity=capacity.rows_per_second, speed=speed or 1)
    if has_lag:
        charts.lag(cycles, axes["L"], max_lag=np.timedelta64(capacity.max_lag_nanos, "ns"))
    return figure


def _profile(sim: AutoTuningSimulation) -> str:
    profile = to_polars(sim.profile())
    figure = Figure(figsize=(11, 1 + 0.3 * min(len(profile), 12)), layout="constrained")
    charts.time_by_operator(profile, figure.subplots())
    rows = [
        (
            step["Label"],
            format_duration(step["Nanos"]),
            f"{step['Share']:.1%}",
            f"{step['Calls']:,}",
            f"{step['RowsIn']:,}",
            "" if step["RowsOut"] is None else f"{step['RowsOut']:,}",
            f"{step['StateBytes'] / 1000:,.0f} kB",
        )
        for step in profile.iter_rows(named=True)
    ]
    header = ["Step", "Time", "Share", "Calls", "Rows in", "Rows out", "State"]
    return _image(figure, "Time by operator") + markup.grid(header, rows, [False] + [True] * 6)


def _query(sim: AutoTuningSimulation) -> str:
    """Each line of code with its steps. Folders are left out, since the page is meant to be passed on."""
    lines: dict[str, list[str]] = {}
    for step in sim.view.steps():
        origin = step.origin
        code = markup.text("code", origin.code, "white-space:pre-wrap;margin-right:12px")
        place = markup.text("small", f"{PurePath(origin.file).name}:{origin.line}", "opacity:.7")
        described = f"{step.label}: {step.path}" if isinstance(step, Node) else step.label
        lines.setdefault(code + place, []).append(markup.text("li", described))
    listing = "".join(f'{line}<ul style="margin:2px 0 10px">{"".join(steps)}</ul>' for line, steps in lines.items())
    recordings = sim.view.recordings
    sources = [(each.name, f"{each.rows:,}", each.time_column, len(each.schema)) for each in recordings]
    return listing + markup.grid(["Table", "Rows", "Time column", "Columns"], sources, [False, True] * 2)


def _settings(sim: AutoTuningSimulation) -> str:
    settings = dict(vars(sim.settings))
    target, bounds = settings.pop("target_cycle_ns"), settings.pop("bounds")
    durations = {"target_cycle": target, "min_step": bounds.shortest, "max_step": bounds.longest}
    return markup.pairs([*((name, format_duration(each)) for name, each in durations.items()), *settings.items()])


def _processor() -> str:
    details = Path("/proc/cpuinfo")  # `platform` does not name the model on Linux
    lines = details.read_text().splitlines() if details.is_file() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # run from a checkout
        return "not installed"


def _machine() -> str:
    return markup.pairs(
        [
            ("Processor", f"{_processor()}, {os.cpu_count()} logical cores"),
            ("System", platform.platform()),
            ("Python", platform.python_version()),
            ("Packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)),
        ]
    )
