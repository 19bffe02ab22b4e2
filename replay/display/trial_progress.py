"""The progress bar of `replay.capacity`, which fills as its time limit is used up."""

from typing import Self

from replay.clock.timer import Timer
from replay.display.text_bar import TextBar, bar_file

_INTERVAL_NS = 250_000_000


class TrialProgress:
    def __init__(self, timer: Timer, progress: bool | None) -> None:
        file = bar_file(progress)
        self._bar, self._now = None if file is None else TextBar(file), timer.monotonic_ns
        self._due = self._now()

    def __enter__(self) -> Self:
        return self

    def show(self, share: float, activity: str) -> None:
        if self._bar is not None and self._now() >= self._due:
            self._bar.draw(share, activity)
            self._due = self._now() + _INTERVAL_NS

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if failure is None:
                self._bar.draw(1, "done")
            self._bar.close()
