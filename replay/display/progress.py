"""The progress bar of a run in the foreground."""

from typing import TextIO

from replay.display.redraws import Redrawing
from replay.display.status import status_of
from replay.display.text_bar import TextBar, bar_file
from replay.simulation import AutoTuningSimulation


class ProgressBar(Redrawing):
    def __init__(self, sim: AutoTuningSimulation, file: TextIO) -> None:
        super().__init__(sim)
        self._bar = TextBar(file)

    def draw(self) -> None:
        status = status_of(self.sim)
        if not status.figures:
            return
        figures, rows = status.figures, sum(table.rows for table in status.tables)
        released = sum(table.released for table in status.tables)
        ending = f"ETA {figures['ETA']}" if status.state != "paused" else "paused"
        if self.sim.view.log.is_complete:
            ending, released = "done", rows
        text = f"{figures['Data time'][:19]}  {figures['Rate']}  {figures['Ratio']}  {ending}"
        self._bar.draw(released / rows if rows else 1, text)

    def state_changed(self) -> None:
        state = self.sim.state
        if state == "paused":
            self.draw()
        elif state != "running":
            self.draw()
            self.sim.view.detach(self)
            self._bar.close()


def show_progress(sim: AutoTuningSimulation, progress: bool | None) -> None:
    """Attach a bar until the run next ends."""
    has_bar = any(isinstance(each, ProgressBar) for each in sim.view.observers)
    if not has_bar and sim.state not in ("running", "paused", "complete") and (file := bar_file(progress)):
        sim.view.attach(ProgressBar(sim, file))
