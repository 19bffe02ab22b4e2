"""The progress bar of a run in the foreground."""

import shutil
import sys
from typing import TextIO

from replay.display.notebook import in_notebook
from replay.display.redraws import Redrawing
from replay.display.status import status_of
from replay.simulation import AutoTuningSimulation

_NOTEBOOK_COLUMNS = 100


class ProgressBar(Redrawing):
    """One line of text, which needs no widgets and survives in a saved notebook."""

    def __init__(self, sim: AutoTuningSimulation, file: TextIO) -> None:
        from tqdm import tqdm

        super().__init__(sim)
        # Only tqdm's layout is used: its bar objects read the system clock and start a thread.
        self._lay_out = tqdm.format_meter
        self._file, self._width = file, 0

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
        encoding = getattr(self._file, "encoding", None) or "utf-8"
        is_ascii = not encoding.lower().startswith("utf")
        columns = _NOTEBOOK_COLUMNS if in_notebook() else shutil.get_terminal_size().columns - 1
        line = self._lay_out(
            released if rows else 1,
            rows or 1,
            0,
            ncols=columns,
            prefix=(text.replace("×", "x").replace("µ", "u") if is_ascii else text).ljust(58),
            ascii=is_ascii,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )
        self._write("\r" + line.ljust(self._width))
        self._width = len(line)

    def state_changed(self) -> None:
        state = self.sim.state
        if state == "paused":
            self.draw()
        elif state != "running":
            self.draw()
            self.sim.view.detach(self)
            self._write("\n" if self._width else "")

    def _write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except (OSError, ValueError):  # a closed terminal is no reason to lose the run
            self.sim.view.detach(self)


def show_progress(sim: AutoTuningSimulation, *, even_if_piped: bool) -> None:
    """Attach a bar until the run next ends."""
    is_notebook = in_notebook()
    file = sys.stdout if is_notebook else sys.stderr  # notebooks paint standard error red
    has_bar = any(isinstance(each, ProgressBar) for each in sim.view.observers)
    if has_bar or sim.state in ("running", "paused", "complete") or file is None:
        return
    if even_if_piped or is_notebook or file.isatty():
        sim.view.attach(ProgressBar(sim, file))
