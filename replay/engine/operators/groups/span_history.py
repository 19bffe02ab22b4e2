"""Which bars and sessions are history."""

import numpy as np

from replay.engine.jit import NO_INTS, Array
from replay.engine.node import IdTest


class SpanHistory:
    """A bar or session has the id of one of its rows. It is history if that row is, unless it goes on past `start`."""

    def __init__(self, of_rows: IdTest) -> None:
        self._across_start = NO_INTS
        # For bars of bars, keep a flat list of the levels, since recursion would overflow the stack on a long chain.
        self._of_rows: IdTest = of_rows._of_rows if isinstance(of_rows, SpanHistory) else of_rows
        self._levels: list[SpanHistory] = [*of_rows._levels, self] if isinstance(of_rows, SpanHistory) else [self]

    def __call__(self, ids: Array) -> Array:
        is_history = self._of_rows(ids)
        if is_history.any():
            is_history &= ~np.isin(ids, np.concatenate([level._across_start for level in self._levels]))
        return is_history

    def note(self, ids: Array, *, goes_on: Array) -> None:
        """Record, for spans that have just been put, whether each goes on past `start`."""
        began_before = self._of_rows(ids)
        if began_before.any():
            self._across_start = np.union1d(np.setdiff1d(self._across_start, ids), ids[began_before & goes_on])
