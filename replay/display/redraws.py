"""When a display redraws: between cycles, a few times a second, and never for much of the run's time."""

from replay.simulation import AutoTuningSimulation

_INTERVAL_NS = 250_000_000
_RUN_PER_DRAW = 50
"""A slow redraw is put off until the run has had this many times as long."""


class Redrawing:
    """An observer of a simulation. Subclasses say what to draw."""

    def __init__(self, sim: AutoTuningSimulation) -> None:
        self._sim, self._now = sim, sim._loop.timer.monotonic_ns
        self._due = self._now()

    def draw(self) -> None:
        raise NotImplementedError

    def cycle_ended(self) -> None:
        if (began := self._now()) >= self._due:
            self.draw()
            ended = self._now()
            self._due = ended + max(_INTERVAL_NS, _RUN_PER_DRAW * (ended - began))

    def run_rested(self) -> None:
        self.draw()

    # The list is replaced and not changed, since the driver may be going through it.
    def attach(self) -> None:
        self._sim._driver.observers = [*self._sim._driver.observers, self]

    def detach(self) -> None:
        self._sim._driver.observers = [each for each in self._sim._driver.observers if each is not self]
