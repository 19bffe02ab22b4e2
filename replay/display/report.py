"""A run as one page that needs no other file and no network."""

import base64
import os
import platform
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from importlib import metadata
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from replay.clock.timer import SystemTimer
from replay.display import charts, markup
from replay.display.canvas import png
from replay.display.cycles import Cycles
from replay.display.verdict_html import COLOURS, verdict_html
from replay.display.verdict_plot import lag_through_recording, trials_by_speed, trials_by_volume
from replay.engine.node import Node
from replay.errors import OutputError
from replay.measure.verdict import Capacity
from replay.measure.wording import format_factor, format_moment, format_step
from replay.outputs.formats import to_polars
from replay.outputs.partial_files import PartialFile
from replay.simulation import AutoTuningSimulation
from replay.times.durations import NANOS_PER_SECOND, format_duration
from replay.times.instants import format_instant

if TYPE_CHECKING:
    import pandas as pd

_DPI, _CHART_INCHES = 170, (4.7, 2.9)
_PACKAGES = ("table-replay", "polars", "pyarrow", "pandas", "numpy", "numba", "duckdb")
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 32px auto; padding: 0 16px;
  overflow-wrap: anywhere;  color: #1c1c1c; background: #fff; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 18px; margin: 32px 0 8px; border-bottom: 1px solid #8886; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 12px 28px; }
img { width: 100%; }
th, td { vertical-align: top; }
@media screen and (prefers-color-scheme: dark) {
  body { color: #e6e6e6; background: #1a1a1a; }
  img { filter: invert(0.898) hue-rotate(180deg); }
}
</style>"""


def write_report(sim: AutoTuningSimulation, path: Path, verdict: Capacity) -> Path:
    title = "Replay of " + (", ".join(each.name for each in sim.view.recordings) or "no tables")
    sections = {
        "Verdict": _failure(sim) + verdict_html(verdict) + (_verdict_charts(verdict) if verdict.measured else ""),
        "Run": sim.summary()._repr_html_(),
        "Plots": _run_charts(sim, verdict),
        "Profile": _profile(sim.profile()),
        "Trials": _trials(verdict),
        "Query": _query(sim),
        "Settings": _settings(sim),
    }
    return _write(path, _page(title, f"The run is {sim.state}. ", sim.view.timer.time_ns(), sections))


def write_verdict(verdict: Capacity, path: Path) -> Path:
    sections = {
        "Verdict": verdict_html(verdict) + _verdict_charts(verdict),
        "Profile at real time": "" if verdict.profile is None else _profile(verdict.profile),
        "Trials": _trials(verdict),
    }
    return _write(path, _page("Will it keep up?", "", SystemTimer.time_ns(), sections))


def _write(path: Path, page: str) -> Path:
    try:
        partial_file = PartialFile(path)
        try:
            partial_file.file.write(page.encode(errors="replace"))
            partial_file.move_to(path)
        finally:
            partial_file.discard()
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror}. Name a file in a folder that can be written to."
        ) from error
    return path


def _page(title: str, byline: str, written: int, sections: dict[str, str]) -> str:
    sections["Machine and versions"] = _machine()
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in sections.items() if content)
    byline += f"Written {format_instant(written - written % NANOS_PER_SECOND, 'UTC')}."
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<head>{_HEAD}<title>{escape(title)}</title>\n</head>\n<body>\n'
        f"{markup.text('h1', title)}{markup.text('div', byline, 'opacity:.7')}\n{body}\n</body>\n</html>\n"
    )


def _failure(sim: AutoTuningSimulation) -> str:
    if (failure := sim.view.failure) is None:
        return ""
    message = "The run failed: " + "".join(traceback.format_exception_only(failure)).strip()
    for place in {step.origin.place for step in sim.view.steps()}:
        message = message.replace(place, PurePath(place).name)
    return markup.text("pre", message, f"border-left:4px solid {COLOURS[False]};padding:4px 14px;white-space:pre-wrap")


def _charts(drawings: Iterable[Callable[[Axes], Axes]]) -> str:
    """A picture for each, small enough that its text can be read on a phone. A wider page sets them side by side."""
    images = []
    for draw in drawings:
        figure = Figure(figsize=_CHART_INCHES, layout="constrained")
        title = draw(figure.subplots()).get_title("left")
        images.append(
            f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(png(figure, _DPI)).decode()}">'
        )
    return f'<div class="charts">{"".join(images)}</div>'


def _verdict_charts(verdict: Capacity) -> str:
    drawings = [lag_through_recording, *([trials_by_volume, trials_by_speed] if verdict.measured else [])]
    return _charts(partial(draw, verdict) for draw in drawings)


def _run_charts(sim: AutoTuningSimulation, verdict: Capacity) -> str:
    cycles, settings = Cycles(sim.get_statistics_table().to_polars()), sim.settings
    drawings: list[Callable[[Axes], Axes]] = [
        partial(charts.cycle_time, cycles, target=np.timedelta64(settings.target_cycle_ns, "ns")),
        *(partial(draw, cycles) for draw in (charts.step_size, charts.throughput, charts.ratio)),
        partial(charts.progress, cycles, names=[each.name for each in sim.view.recordings]),
        *(partial(draw, cycles) for draw in (charts.eta, charts.cycle_cost)),
        partial(charts.arrival_rate, cycles, capacity=verdict.rows_per_second, speed=settings.speed or 1),
    ]
    if cycles.frame["LagNanos"].is_not_null().any():
        drawings.append(partial(charts.lag, cycles, max_lag=np.timedelta64(verdict.max_lag_nanos, "ns")))
    return _charts(drawings)


def _profile(profile: "pd.DataFrame") -> str:
    """A list, since a table's figures would be off a phone's screen."""
    entries = []
    for step in to_polars(profile).iter_rows(named=True):
        rows_out = "" if step["RowsOut"] is None else f", {step['RowsOut']:,} out"
        state = f"{step['StateBytes'] / 1000:,.0f} kB of state"
        counts = f"{step['Calls']:,} calls, {step['RowsIn']:,} rows in{rows_out}, {state}"
        entries.append(
            markup.text("b", f"{step['Share']:.0%}, {format_duration(step['Nanos'])} ")
            + markup.text("span", format_step(step["Label"], step["Line"]))
            + f'<div style="height:6px;width:{step["Share"]:.1%};background:{markup.ACCENT}"></div>'
            + markup.text("div", counts, "opacity:.7;font-size:85%;margin-bottom:10px")
        )
    return "".join(entries)


def _trials(verdict: Capacity) -> str:
    rows = [
        (
            format_factor(trial.Volume),
            format_factor(trial.Speed),
            {True: "passed", False: "failed"}.get(trial.Passed, "cut short"),
            *map(format_duration, (trial.MaxLagNanos, trial.WallNanos)),
            *map(format_moment, (trial.Start, trial.End)),
        )
        for trial in verdict.trials.itertuples()
    ]
    header = ["Volume", "Speed", "Result", "Worst lag", "Took", "From", "To"]
    return markup.grid(header, rows, [True, True, False, True, True, False, False]) if rows else ""


def _query(sim: AutoTuningSimulation) -> str:
    """Each line of code with its steps. Folders are left out, since the page is meant to be passed on."""
    lines: dict[str, list[str]] = {}
    for step in sim.view.steps():
        origin = step.origin
        code = markup.text("code", origin.code, "white-space:pre-wrap;margin-right:12px")
        place = markup.text("small", PurePath(origin.place).name, "opacity:.7")
        described = f"{step.label}: {step.path}" if isinstance(step, Node) else step.label
        lines.setdefault(code + place, []).append(markup.text("li", described))
    listing = "".join(f'{line}<ul style="margin:2px 0 10px">{"".join(steps)}</ul>' for line, steps in lines.items())
    recordings = sim.view.recordings
    sources = [(each.name, f"{each.rows:,}", each.time_column, len(each.schema)) for each in recordings]
    return listing + markup.grid(["Table", "Rows", "Time column", "Columns"], sources, [False, True] * 2)


def _settings(sim: AutoTuningSimulation) -> str:
    settings = dict(vars(sim.settings))
    target, bounds = settings.pop("target_cycle_ns"), settings.pop("bounds")
    del settings["min_step_ns"], settings["max_step_ns"]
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
