"""What the loop asks of whoever holds the tables: this process, or workers. The loop keeps the clock and measures."""

from collections.abc import Callable
from dataclasses import dataclass

from replay.engine.node import Tick


@dataclass(frozen=True, slots=True)
class Work:
    compute: Callable[[Tick, int], int | None]
    """Given the tick and the timer's reading, releases the feeds' rows and brings every table up to date.

    It returns how much of its time a live query would not spend, if any, such as a worker's time to read files.
    """
    tidy: Callable[[int], None]
    """Housekeeping between cycles, within a memory budget."""
