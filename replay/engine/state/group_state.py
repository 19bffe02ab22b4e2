"""What an aggregate or a running function remembers of each group's rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay.engine.jit import FLAG, POSITIONS, Array, grown, kernel
from replay.engine.rows.numbers import INT_STATE

type Undo = Callable[[], None]


@kernel((INT_STATE, POSITIONS))
def _clear(state: Array, groups: Array) -> None:
    for field in range(state.shape[1]):
        for group in groups:
            state[np.uint32(group), field] = 0


@kernel((INT_STATE, POSITIONS, INT_STATE, FLAG))
def _copy(state: Array, groups: Array, fields: Array, back: bool) -> None:
    for field in range(len(fields)):
        for position in range(len(groups)):
            group = np.uint32(groups[position])
            if back:
                state[group, field] = fields[field, position]
            else:
                fields[field, position] = state[group, field]


class GroupState:
    """A row of numbers per group, all zero for a group that has had no rows.

    A subclass that keeps more than `state` extends each of these methods.
    """

    def __init__(self, number: type[np.number[Any]], width: int) -> None:
        self.number = number
        self.state: Array = np.zeros((0, width), number)

    def reserve(self, groups: int) -> None:
        self.state = grown(self.state, groups)

    def checkpoint(self, groups: Array) -> Undo:
        """A function that takes back the next batch folded into these distinct groups."""
        saved = self._bits(groups)
        return lambda: _copy(self.state.view(np.int64), groups, saved, True)

    def fields(self, groups: Array) -> Array:
        """The groups' state, one array per field."""
        return self._bits(groups).view(self.state.dtype)

    def _bits(self, groups: Array) -> Array:
        fields = np.empty((self.state.shape[1], len(groups)), np.int64)
        _copy(self.state.view(np.int64), groups, fields, False)
        return fields

    def clear(self, groups: Array) -> None:
        _clear(self.state.view(np.int64), groups)

    def state_bytes(self) -> int:
        return self.state.nbytes
