"""The states of a run, and the one table of how it gets from each to the next."""

from enum import Enum, auto


class State(Enum):
    READY = auto()
    RUNNING = auto()
    """`run` or `start` turns the cycles."""
    PAUSED = auto()
    ITERATING = auto()
    """A `cycles()` loop turns them."""
    ITERATION_PAUSED = auto()
    STEPPING = auto()
    """`step` turns one, outside any run."""
    STOPPING = auto()
    """A stop was asked for, and the cycle or the files are not finished yet."""
    STOPPED = auto()
    FAILED = auto()
    COMPLETE = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, which a tiny step would notice

    @property
    def shown(self) -> str:
        """What `sim.state` calls it."""
        return "running" if self in WORKING else "paused" if self in HELD else self.name.lower()


class Event(Enum):
    RUN = auto()
    ITERATE = auto()
    STEP = auto()
    PAUSE = auto()
    RESUME = auto()
    STOP = auto()
    LEAVE = auto()
    """Whoever turned the cycles has ceased to, with rows still to come."""
    FAIL = auto()
    FINISH = auto()

    __hash__ = object.__hash__


WORKING = frozenset({State.RUNNING, State.ITERATING, State.STEPPING, State.STOPPING})
HELD = frozenset({State.PAUSED, State.ITERATION_PAUSED})
IDLE = frozenset(State) - WORKING - HELD

_BEGINNINGS = {Event.RUN: State.RUNNING, Event.ITERATE: State.ITERATING, Event.STEP: State.STEPPING}
_ENDINGS = {
    Event.STOP: State.STOPPING,
    Event.LEAVE: State.STOPPED,
    Event.FAIL: State.FAILED,
    Event.FINISH: State.COMPLETE,
}
# A loop may have been left without being closed, so another run may take over from it.
_IN_A_LOOP = {**_ENDINGS, Event.RUN: State.RUNNING, Event.ITERATE: State.ITERATING}

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.READY: _BEGINNINGS,
    State.RUNNING: {**_ENDINGS, Event.PAUSE: State.PAUSED},
    State.PAUSED: {**_ENDINGS, Event.RESUME: State.RUNNING, Event.STEP: State.PAUSED, Event.ITERATE: State.PAUSED},
    State.ITERATING: {**_IN_A_LOOP, Event.PAUSE: State.ITERATION_PAUSED, Event.STEP: State.ITERATING},
    State.ITERATION_PAUSED: {**_IN_A_LOOP, Event.RESUME: State.ITERATING, Event.STEP: State.ITERATION_PAUSED},
    State.STEPPING: _ENDINGS,
    State.STOPPING: _ENDINGS,
    State.STOPPED: {**_BEGINNINGS, Event.STOP: State.STOPPING},
    State.FAILED: {**_BEGINNINGS, Event.RESUME: State.RUNNING},
    State.COMPLETE: dict.fromkeys(_BEGINNINGS, State.COMPLETE),
}
"""Where an event is missing, RUN, ITERATE and STEP are refused, and the others change nothing."""
