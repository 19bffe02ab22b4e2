"""The progress bar of a run in the foreground."""

import shutil
import sys
from typing import TextIO

from replay.display.redraws import Redrawing
from replay.display.status import status_of
from replay.simulation import AutoTuningSimulation

_NOTEBOOK_COLUMNS = 100


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class ProgressBar(Redrawing):
    """One line of text, which needs no widgets and survives in a saved notebook."""

    def __init__(self, sim: AutoTuningSimulation, file: TextIO) -> None:
        from tqdm import tqdm

        super().__init__(sim)
        # Only tqdm's layout is used: its bar objects read the system clock and start a thread.
        self._lay_out = tqdm.format_meter
        self._file, self._width = file, 0

    def draw(self) -> None:
        status = status_of(self._sim)
        if not status.figures:
            return
        figures, rows = status.figures, sum(table.rows for table in status.tables)
        released = sum(table.released for table in status.tables)
        ending = f"ETA {figures['ETA']}" if status.state != "paused" else "paused"
        if self._sim._loop.is_finished:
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

    def run_rested(self) -> None:
        self.draw()
        if not self._sim._driver.is_paused:
            self.detach()
            self._write("\n" if self._width else "")

    def _write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except (OSError, ValueError):  # a closed terminal is no reason to lose the run
            self.detach()


def show_progress(sim: AutoTuningSimulation, *, even_if_piped: bool) -> None:
    """Attach a bar until the run next comes to rest."""
    driver, is_notebook = sim._driver, in_notebook()
    file = sys.stdout if is_notebook else sys.stderr  # notebooks paint standard error red
    has_bar = any(isinstance(each, ProgressBar) for each in driver.observers)
    if has_bar or driver.is_running or sim._loop.is_finished or file is None:
        return
    if even_if_piped or is_notebook or file.isatty():
        ProgressBar(sim, file).attach()
