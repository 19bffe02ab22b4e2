"""Moves the clock at a multiple of real time. Times here are the stopwatch's, so pauses do not count."""


class Pacer:
    """Both the clock and the cycles' deadlines count from one anchor, so no drift can add up."""

    def __init__(self, speed: float, period_ns: int, clock: int, elapsed: int) -> None:
        self.speed, self.period_ns = speed, period_ns
        self._anchor_clock, self._anchor_elapsed = clock, elapsed
        self.next_cycle_at = elapsed + period_ns

    def due(self, elapsed: int) -> int:
        """The data time that a live feed has reached."""
        return self._anchor_clock + round((elapsed - self._anchor_elapsed) * self.speed)

    def due_at(self, time_ns: int) -> int:
        """When a live feed delivers the rows of a data time."""
        return self._anchor_elapsed + round((time_ns - self._anchor_clock) / self.speed)

    def cycle_began(self, elapsed: int) -> None:
        periods = (elapsed - self._anchor_elapsed) // self.period_ns + 1
        self.next_cycle_at = self._anchor_elapsed + periods * self.period_ns

    def skip_to(self, time_ns: int, elapsed: int) -> None:
        """Make a later data time due now."""
        self._anchor_clock += max(time_ns - self.due(elapsed), 0)
