"""Moves the clock at a multiple of real time. Times here are the stopwatch's, so pauses do not count."""


class Pacer:
    """Both the clock and the cycles' deadlines count from one anchor, so no drift can add up."""

    def __init__(self, speed: float, period_ns: int, clock: int, elapsed: int) -> None:
        self.speed, self.period_ns = speed, period_ns
        self._anchor_clock, self._anchor_elapsed = clock, elapsed
        self.next_cycle_at = elapsed + period_ns
        self._excused_ns = 0

    def due(self, elapsed: int) -> int:
        """The data time that a live feed has reached."""
        return self._anchor_clock + round((elapsed - self._anchor_elapsed) * self.speed)

    def due_at(self, time_ns: int) -> int:
        """When a live feed delivers the rows of a data time."""
        return self._anchor_elapsed + round((time_ns - self._anchor_clock) / self.speed)

    def cycle_began(self, elapsed: int) -> None:
        self.next_cycle_at = self.deadline_after(elapsed)

    def deadline_after(self, elapsed: int) -> int:
        return elapsed + self.period_ns - (elapsed - self._anchor_elapsed) % self.period_ns

    def skip_to(self, time_ns: int, elapsed: int) -> None:
        """Make a later data time due now."""
        self._anchor_clock += max(time_ns - self.due(elapsed), 0)

    def let_pass(self, nanos: int) -> None:
        """Go on as if so much more time had passed."""
        self._anchor_elapsed -= nanos
        self.next_cycle_at -= nanos

    def excuse(self, nanos: int) -> None:
        """Hold the feed for time that a live query would not spend, such as reading files. It is not lag."""
        self.let_pass(-nanos)
        self._excused_ns += nanos

    def wait_ns(self, elapsed: int) -> int:
        """How long until the next cycle. Idle time first makes up for what was excused, to keep to the wall clock."""
        if self._excused_ns and (made_up := min(self._excused_ns, self.next_cycle_at - elapsed)) > 0:
            self.excuse(-made_up)
        return self.next_cycle_at - elapsed
