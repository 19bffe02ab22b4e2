"""When a display redraws: between cycles, a few times a second, and never for much of the run's time."""

from replay.simulation import AutoTuningSimulation

_INTERVAL_NS = 250_000_000
_RUN_PER_DRAW = 50
"""A slow redraw is put off until the run has had this many times as long."""


class Redrawing:
    """An observer of a simulation. Subclasses say what to draw."""

    shows_failures = False

    def __init__(self, sim: AutoTuningSimulation) -> None:
        self.sim, self._now = sim, sim.view.timer.monotonic_ns
        self._due = self._now()

    def draw(self) -> None:
        raise NotImplementedError

    def cycle_ended(self) -> None:
        if (began := self._now()) >= self._due:
            self.draw()
            ended = self._now()
            self._due = ended + max(_INTERVAL_NS, _RUN_PER_DRAW * (ended - began))

    def state_changed(self) -> None:
        self.draw()
