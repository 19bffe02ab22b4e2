"""Anything that runs inside a cycle and has a row in the profile: an operator, an outlet or a loop's body."""

import numpy as np

from replay.engine.origin import caller


class Profiled:
    cost_follows_batch = False
    """Whether its time in a cycle is known to depend on that cycle's rows alone, and not on those before."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.origin = caller()
        self.calls = self.rows_in = self.rows_out = self.nanos = 0
        self.last_nanos = 0
        """The time taken in the latest cycle."""
        self.rows_held_back = 0
        """The rows that it has not handed over because they are not final. Counted only if `end` cuts the run short."""

    def state_bytes(self) -> int:
        """The memory that it keeps between cycles: its arrays, and the attributes that can measure themselves."""
        return sum(
            held.nbytes if isinstance(held, np.ndarray) else held.state_bytes()
            for held in vars(self).values()
            if not isinstance(held, Profiled) and (isinstance(held, np.ndarray) or hasattr(held, "state_bytes"))
        )
