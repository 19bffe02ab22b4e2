"""The live panel of a notebook."""

import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from replay.display import markup
from replay.display.forms import simulation_text, status_html, table_html
from replay.display.progress import in_notebook
from replay.display.redraws import Redrawing
from replay.display.status import RECENT_CYCLES, status_of
from replay.errors import QueryError, StateError
from replay.run.settings import whole_number
from replay.simulation import AutoTuningSimulation
from replay.table import Table
from replay.times.durations import format_duration

try:
    import ipywidgets
    from IPython.core.getipython import get_ipython
    from IPython.display import display
except ImportError as error:
    raise StateError("watch() needs ipywidgets. Install it with: pip install ipywidgets") from error

_UNPACED = 0.0
_SPEEDS = (1.0, 10.0, 100.0, 1000.0, 10_000.0)
_CHART_HEIGHT, _BAR_WIDTH = 48, 5


def _speed_options(speed: float) -> list[tuple[str, float]]:
    paced = sorted({*_SPEEDS, speed} - {_UNPACED})
    return [*((f"{each:,g}× real time", each) for each in paced), ("As fast as possible", _UNPACED)]


def _cycle_chart(nanos: Sequence[int], target_ns: int) -> str:
    """SVG by hand, since a matplotlib figure would take longer than many cycles."""
    if not nanos:
        return ""
    # Against a target far above them, the cycles would be a flat line.
    shows_target = 10 * max(nanos) >= target_ns
    top = max(*nanos, 1.2 * target_ns if shows_target else 1)
    scale, width = _CHART_HEIGHT / top, RECENT_CYCLES * _BAR_WIDTH
    bars = "".join(
        f"M{(number + 0.5) * _BAR_WIDTH} {_CHART_HEIGHT}v-{max(each * scale, 1):.1f}"
        for number, each in enumerate(nanos)
    )
    target = f"M0 {_CHART_HEIGHT - target_ns * scale:.1f}h{width}" if shows_target else ""
    latest, longest, aim = map(format_duration, (nanos[-1], max(nanos), target_ns))
    caption = f"Cycle time: {latest}, longest shown {longest}, target {aim}"
    return (
        markup.text("div", caption, "opacity:.7;font-size:85%;margin-top:8px")
        + f'<svg width="{width}" height="{_CHART_HEIGHT}" role="img" aria-label="Recent cycle times">'
        f'<path d="{bars}" stroke="{markup.ACCENT}" stroke-width="{_BAR_WIDTH - 1}"/>'
        f'<path d="{target}" stroke="currentColor" stroke-dasharray="4 4" opacity=".6"/></svg>'
    )


class Panel(Redrawing):
    """Progress, recent cycle times, the newest rows and the controls. `widget` fits any ipywidgets layout."""

    def __init__(self, sim: AutoTuningSimulation, tables: Sequence[Table], rows: int) -> None:
        super().__init__(sim)
        for table in tables:
            if not isinstance(table, Table):
                raise QueryError(f"watch takes live tables, but got {type(table).__name__}.")
            if table._query is not sim._query:
                raise QueryError(f"{table.name!r} belongs to another simulation. Watch it from that one.")
        self._tables, self._rows = tables, whole_number(rows, "rows", 1)
        self._drawing = threading.RLock()
        self._failure: Exception | None = None
        self._shown_in_cell: int | None = None
        self._speed = _UNPACED
        self._unhooks: list[Callable[[], object]] = [lambda: self.speed_menu.unobserve(self._choose_speed, "value")]
        self.pause_button = self._button("Pause", "pause", sim.pause)
        self.resume_button = self._button("Resume", "play", self._resume)
        self.step_button = self._button("Step", "step-forward", sim.step)
        self.speed_menu = ipywidgets.Dropdown(options=_speed_options(_UNPACED), value=_UNPACED, description="Speed")
        self.body = ipywidgets.HTML()
        controls = ipywidgets.HBox([self.pause_button, self.resume_button, self.step_button, self.speed_menu])
        self.widget = ipywidgets.VBox([controls, self.body])
        self.speed_menu.observe(self._choose_speed, "value")
        self.draw()
        self.attach()

    def _button(self, label: str, icon: str, action: Callable[[], object]) -> Any:
        button = ipywidgets.Button(description=label, icon=icon, layout={"width": "96px"})

        def clicked(_: object) -> None:
            self._control(action)

        button.on_click(clicked)
        self._unhooks.append(partial(button.on_click, clicked, remove=True))
        return button

    def _resume(self) -> None:
        if self._sim._driver.is_running:
            self._sim.resume()
        else:
            self._sim.start()

    def _choose_speed(self, change: Any) -> None:
        self._control(partial(self._sim.set_speed, change.new or None))

    def _control(self, action: Callable[[], object]) -> None:
        self._failure = None
        try:
            action()
        except Exception as failure:  # a widget's callback has no caller to raise it to
            self._failure = failure
            self._sim.logger.exception("A control of the panel failed.")
        self.draw()

    def draw(self) -> None:
        sim = self._sim
        with self._drawing:
            status = status_of(sim)
            parts = [
                status_html(status),
                self._failure_html(),
                _cycle_chart(status.recent_cycle_nanos, sim.settings.target_cycle_ns),
                *(table_html(table, self._rows) for table in self._tables),
            ]
            # One widget holds it all, so a redraw is one message to the browser.
            self.body.value = f'<div style="line-height:1.4">{"".join(parts)}</div>'
            is_running, is_complete = status.state == "running", status.state == "complete"
            self.pause_button.disabled = not is_running
            self.resume_button.disabled = self.step_button.disabled = is_running or is_complete
            self.speed_menu.disabled = is_complete
            if is_complete:
                self._unhook()
            else:
                self._show_speed(sim.settings.speed or _UNPACED)

    def _unhook(self) -> None:
        """ipywidgets keeps every widget, so one that can still call back keeps the simulation and all its rows."""
        while self._unhooks:
            self._unhooks.pop()()

    def _show_speed(self, speed: float) -> None:
        """Follow a speed that was set in code."""
        menu, has_changed, self._speed = self.speed_menu, speed != self._speed, speed
        if has_changed and menu.value != speed:
            menu.unobserve(self._choose_speed, "value")  # new options select the first
            menu.options = _speed_options(speed)
            menu.value = speed
            menu.observe(self._choose_speed, "value")

    def _failure_html(self) -> str:
        failure = self._failure or self._sim._driver.failure
        if failure is None:
            return ""
        message = "".join(traceback.format_exception_only(failure)).strip()
        return markup.text("pre", message, "border-left:3px solid #d9534f;padding:4px 10px;white-space:pre-wrap")

    def close(self) -> None:
        """Remove the panel. The run goes on."""
        self.detach()
        self._unhook()
        self.widget.close()

    def show(self) -> None:
        """Display the panel in a notebook, at most once in a cell."""
        shell = get_ipython()
        if shell and in_notebook() and (cell := shell.execution_count) != self._shown_in_cell:
            self._shown_in_cell = cell
            # Viewers with no kernel get the text instead.
            display(self.widget._repr_mimebundle_() | {"text/plain": repr(self)}, raw=True)

    _ipython_display_ = show

    def __repr__(self) -> str:
        return f"Live panel of {simulation_text(self._sim)}"
