"""The live panel of a notebook."""

import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from replay.display import markup
from replay.display.forms import simulation_text, status_html, table_html
from replay.display.notebook import cells, failure_text, in_notebook, shell, weakly
from replay.display.redraws import Redrawing
from replay.display.status import RECENT_CYCLES, status_of
from replay.errors import QueryError, StateError
from replay.run.settings import positive_duration, whole_number
from replay.simulation import AutoTuningSimulation
from replay.table import Table
from replay.times.durations import NANOS_PER_SECOND, Duration, format_duration

try:
    import ipywidgets
    from IPython.display import display, update_display
except ImportError as error:
    raise StateError("watch() needs ipywidgets. Install it with: pip install ipywidgets") from error

_UNPACED = 0.0
_SPEEDS = (1.0, 10.0, 100.0, 1000.0, 10_000.0)
_CHART_HEIGHT, _BAR_WIDTH = 48, 5
_LIVE_BUTTONS = {
    "ready": {"Resume", "Step"},
    "running": {"Pause", "Stop"},
    "paused": {"Resume", "Step", "Stop"},
    "stopped": {"Resume", "Step"},
    "failed": {"Resume", "Step"},
    "complete": set(),
}
_BLOCKED = "The controls are off while a cell waits for the run. Interrupt the kernel to get them back."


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
    """Progress, recent cycle times, the newest rows and the controls of a run. `sim.watch` makes one.

    `widget` fits any ipywidgets layout.

    Args:
        sim: The simulation to show and control.
        tables: Its tables whose newest rows to show.
        rows: How many rows of each.
        max_lag: The limit that a paced run's lag is shown against.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> panel = sim.watch(sim.add_table(replay.sample_market(quotes=1000, trades=0)[0]))
        >>> sim.wait(), "1,000 of 1,000 rows" in panel.body.value
        (True, True)
    """

    def __init__(self, sim: AutoTuningSimulation, tables: Sequence[Table], rows: int, max_lag: Duration) -> None:
        super().__init__(sim)
        for table in tables:
            if not isinstance(table, Table):
                raise QueryError(f"watch takes live tables, but got {type(table).__name__}.")
            if not sim.view.runs(table._query):
                raise QueryError(f"{table.name!r} belongs to another simulation. Watch it from that one.")
        self._tables, self._rows = tables, whole_number(rows, "rows", 1)
        self._max_lag_ns = positive_duration(max_lag, "max_lag")
        self._drawing = threading.RLock()
        self._refusal: str | None = None
        self._shown_in_cell: int | None = None
        self._id = f"replay-{uuid.uuid4().hex}"
        self._page, self._saved_state, self._saved_at = "", "", 0
        self._speed = _UNPACED
        self.pause_button = self._button("Pause", "pause", AutoTuningSimulation.pause)
        self.resume_button = self._button("Resume", "play", _carry_on)
        self.step_button = self._button("Step", "step-forward", AutoTuningSimulation.step)
        self.stop_button = self._button("Stop", "stop", AutoTuningSimulation.stop)
        self._buttons = [self.pause_button, self.resume_button, self.step_button, self.stop_button]
        self.speed_menu = ipywidgets.Dropdown(options=_speed_options(_UNPACED), value=_UNPACED, description="Speed")
        self.body = ipywidgets.HTML()
        controls = ipywidgets.HBox([*self._buttons, self.speed_menu], layout={"flex_flow": "row wrap"})
        self.widget = ipywidgets.VBox([controls, self.body]).add_class(f"{self._id}-live")
        self._on_speed = weakly(self._choose_speed)
        self.speed_menu.observe(self._on_speed, "value")
        self.draw()
        sim.view.attach(self)

    def _button(self, label: str, icon: str, action: Callable[[AutoTuningSimulation], object]) -> Any:
        button = ipywidgets.Button(description=label, icon=icon, layout={"width": "96px"})
        button.on_click(weakly(self._control, action))
        return button

    def _choose_speed(self, change: Any) -> None:
        self._control(change, lambda sim: sim.set_speed(change.new or None))

    def _control(self, event: object, action: Callable[[AutoTuningSimulation], object]) -> None:
        self._refusal = None
        try:
            action(self.sim)
        except Exception as error:  # a widget's callback has no caller to raise it to
            self._refusal = None if error is self.sim.view.failure else failure_text(error)
        self.draw()

    def draw(self) -> None:
        """Bring the panel up to date. The run does so itself, a few times a second.

        Example:
            >>> replay.AutoTuningSimulation().watch().draw()
        """
        sim = self.sim
        with self._drawing:
            status, failure = status_of(sim), sim.view.failure
            trouble = self._refusal if failure is None else failure_text(failure)
            alarm = f"border-left:3px solid {markup.ALARM};padding:4px 10px;white-space:pre-wrap;line-height:1.4"
            parts = [
                status_html(status, self._max_lag_ns),
                markup.text("pre", trouble, alarm) if trouble else "",
                _cycle_chart(status.recent_cycle_nanos, sim.settings.target_cycle_ns),
                *(table_html(table, self._rows) for table in self._tables),
            ]
            self._page = f'<div style="line-height:1.4">{"".join(parts)}</div>'
            is_blocked = sim.view.blocks_main_thread and status.state != "complete"
            # One widget holds it all, so a redraw is one message to the browser.
            self.body.value = (markup.text("div", _BLOCKED, "opacity:.7") if is_blocked else "") + self._page
            for button in self._buttons:
                button.disabled = is_blocked or button.description not in _LIVE_BUTTONS[status.state]
            self.speed_menu.disabled = is_blocked or status.state == "complete"
            self._show_speed(sim.settings.speed or _UNPACED)
            if self._shown_in_cell is not None:
                self._save(status.state)

    def _show_speed(self, speed: float) -> None:
        """Follow a speed that was set in code."""
        menu, has_changed, self._speed = self.speed_menu, speed != self._speed, speed
        if has_changed and menu.value != speed:
            menu.unobserve(self._on_speed, "value")  # new options select the first
            menu.options = _speed_options(speed)
            menu.value = speed
            menu.observe(self._on_speed, "value")

    def _save(self, state: str) -> None:
        """A notebook's file does not keep widgets, so a second output holds the panel as plain HTML."""
        if state == "complete":
            self._retire()
        elif state != "running" or state != self._saved_state or self._now() - self._saved_at >= NANOS_PER_SECOND:
            self._saved_state, self._saved_at = state, self._now()
            update_display(self._saved_copy(), display_id=f"{self._id}-saved", raw=True)

    def _saved_copy(self) -> dict[str, str]:
        """The copy is hidden while the widget is on the page. Otherwise it hides the front end's complaint."""
        live, saved, output = f".{self._id}-live", f".{self._id}", ".jp-OutputArea-child"
        style = f"body:has({live}) {saved}, {output}:has(+ {output} {saved}):not(:has({live})) {{display:none}}"
        page = self._page.replace(" data-figure=", " data-saved-figure=")
        return {"text/html": f'<div class="{self._id}"><style>{style}</style>{page}</div>', "text/plain": repr(self)}

    def _retire(self) -> None:
        """With nothing left to control, plain HTML takes the widget's place, and the simulation can be freed."""
        if self._saved_state != "complete":
            self._saved_state = "complete"
            update_display({"text/html": self._page, "text/plain": repr(self)}, display_id=self._id, raw=True)
            update_display({"text/plain": ""}, display_id=f"{self._id}-saved", raw=True)
        cells().release(self)

    def close(self) -> None:
        """Remove the panel. The run goes on while you hold its simulation or one of its tables.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> sim.watch().close()
            >>> sim.wait()
            True
        """
        self.sim.view.detach(self)
        with self._drawing:
            if self._shown_in_cell is not None:
                self._shown_in_cell, self._page = None, ""
                self._retire()
            self.widget.close()

    def show(self) -> None:
        """Display the panel in a notebook, at most once in a cell. Elsewhere it does nothing.

        Example:
            >>> replay.AutoTuningSimulation().watch().show()
        """
        if not in_notebook() or (cell := shell().execution_count) == self._shown_in_cell:
            return
        with self._drawing:
            self._shown_in_cell, self._saved_state, self.shows_failures = cell, "", True
            cells().keep(self)
            display(self.widget._repr_mimebundle_() | {"text/plain": ""}, display_id=self._id, raw=True)
            display(self._saved_copy(), display_id=f"{self._id}-saved", raw=True)
            self._save(self.sim.state)

    _ipython_display_ = show

    def __repr__(self) -> str:
        return f"Live panel of {simulation_text(self.sim)}"


def _carry_on(sim: AutoTuningSimulation) -> None:
    if sim.state == "paused":
        sim.resume()
    else:
        sim.start()
