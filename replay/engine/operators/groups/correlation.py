"""`corr` as an aggregate: Pearson's, over the rows in which neither value is null."""

import numpy as np

from replay.engine.jit import FLOATS, MASK, POSITIONS, Array, allocate, is_valid, kernel, reads, writes
from replay.engine.operators.groups.accumulators import Accumulator
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column
from replay.engine.rows.numbers import FLOAT_STATE
from replay.engine.state.moments import combined, correlation, loaded, of_pair, store


@kernel((FLOAT_STATE, POSITIONS, FLOATS, MASK, FLOATS, MASK))
def _add_pairs(state: Array, groups: Array, xs: Array, x_valid: Array, ys: Array, y_valid: Array) -> None:
    for row in range(len(groups)):
        if is_valid(x_valid, row) and is_valid(y_valid, row):
            group = np.uint32(groups[row])
            store(state, group, 0, combined(loaded(state, group, 0), of_pair(xs[row], ys[row], True)))


@kernel((FLOAT_STATE, POSITIONS, writes(np.float64), writes(np.bool_)))
def _read(state: Array, groups: Array, out: Array, valid: Array) -> None:
    for position, group in enumerate(groups):
        out[position], valid[position] = correlation(loaded(state, group, 0)), state[group, 0] > 0


@kernel((FLOAT_STATE, reads(np.int32, 2)))
def _merge(state: Array, merges: Array) -> None:
    for merge in range(len(merges)):
        into, other = np.uint32(merges[merge, 0]), np.uint32(merges[merge, 1])
        store(state, into, 0, combined(loaded(state, into, 0), loaded(state, other, 0)))


class Correlation(Accumulator):
    merge = staticmethod(_merge)

    def fold(self, groups: Array, rows: Batch) -> None:
        other = rows.column(self.inputs[1])
        _add_pairs(self.state, groups, *self._read(rows), other.numbers(np.float64), other.valid)

    def finish(self, groups: Array) -> Column:
        out, valid = allocate(len(groups), np.float64), allocate(len(groups), np.bool_)
        _read(self.state, groups, out, valid)
        return self._columns.of(out, valid)
