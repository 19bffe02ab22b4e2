"""A progress bar that is one line of text, which needs no widgets and survives in a saved notebook."""

import shutil
import sys
from contextlib import suppress
from typing import TextIO

from replay.display.notebook import in_notebook

_NOTEBOOK_COLUMNS, _TEXT_COLUMNS = 100, 58


def bar_file(progress: bool | None) -> TextIO | None:
    """Where a bar goes, if one is wanted: by default only in a terminal or a notebook."""
    file = sys.stdout if in_notebook() else sys.stderr  # notebooks paint standard error red
    is_wanted = file is not None and (in_notebook() or file.isatty() if progress is None else progress)
    return file if is_wanted else None


class TextBar:
    def __init__(self, file: TextIO) -> None:
        from tqdm import tqdm

        # Only tqdm's layout is used: its bar objects read the system clock and start a thread.
        self._lay_out = tqdm.format_meter
        self._file, self._width = file, 0

    def draw(self, share: float, text: str) -> None:
        is_ascii = not (getattr(self._file, "encoding", None) or "utf-8").lower().startswith("utf")
        line = self._lay_out(
            share,
            1,
            0,
            ncols=_NOTEBOOK_COLUMNS if in_notebook() else shutil.get_terminal_size().columns - 1,
            prefix=(text.replace("×", "x").replace("µ", "u") if is_ascii else text).ljust(_TEXT_COLUMNS),
            ascii=is_ascii,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
        )
        self._write("\r" + line.ljust(self._width))
        self._width = len(line)

    def close(self) -> None:
        self._write("\n" if self._width else "")

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # a closed terminal is no reason to lose the run
            self._file.write(text)
            self._file.flush()
