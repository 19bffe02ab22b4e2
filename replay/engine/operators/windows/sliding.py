"""Aggregates over many windows that overlap, at a cost that follows the rows and not the sum of the windows' lengths.

Windows that share a row are cut in two there. Each one's first part is then the next one's first part plus a few rows,
and its second part is the second part of the one before plus a few rows. So each row is folded into an accumulator at
most twice, and the rest is merging of states. Nothing is subtracted, so a row leaves no trace outside its windows.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from replay.engine.jit import FLAG, POSITIONS, Array, allocate, first_positions, kernel, reads, writes
from replay.engine.operators.groups.accumulators import (
    Accumulator,
    Combined,
    CountDistinct,
    Extreme,
    RealSum,
    Spread,
)
from replay.engine.operators.groups.aggregates import Aggregates
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, column_of_numbers, concat_columns, take
from replay.engine.rows.numbers import FLOAT_STATE, INT_STATE, beats, carry
from replay.engine.state.key_log import Windows
from replay.engine.state.store import RowStore

_PAIRS_AT_ONCE = 1 << 20
_MERGES = reads(np.int32, 2)
"""Pairs of groups. In turn, the second of each is merged into the first."""


@kernel((POSITIONS, POSITIONS, POSITIONS, writes(np.int32), writes(np.int32), writes(np.int32, 2)))
def _plan(slots: Array, starts: Array, stops: Array, folded: Array, groups: Array, merges: Array) -> tuple[int, int]:
    """List the rows to fold, with their groups, and then the merges. Returns how many there are of each.

    A window's result, and before that its first part, is the group of its own number. Its second part is a further one.
    """
    windows = len(starts)
    rows = merged = first = 0
    while first < windows:
        cut, last = stops[first], first
        while last + 1 < windows and starts[last + 1] < cut:
            last += 1
        for window in range(first, last + 1):
            for row in range(starts[window], starts[window + 1] if window < last else cut):
                folded[rows], groups[rows], rows = slots[row], window, rows + 1
            for row in range(stops[window - 1] if window > first else cut, stops[window]):
                folded[rows], groups[rows], rows = slots[row], windows + window, rows + 1
        for window in range(last - 1, first - 1, -1):
            merges[merged, 0], merges[merged, 1], merged = window, window + 1, merged + 1
        for window in range(first + 1, last + 1):
            if stops[window - 1] > cut:
                merges[merged, 0], merges[merged, 1], merged = windows + window, windows + window - 1, merged + 1
            if stops[window] > cut:
                merges[merged, 0], merges[merged, 1], merged = window, windows + window, merged + 1
        first = last + 1
    return rows, merged


@kernel((INT_STATE, _MERGES, FLAG), (FLOAT_STATE, _MERGES, FLAG))
def _merge_sums(state: Array, merges: Array, carries: bool) -> None:
    for merge in range(len(merges)):
        into, other = np.uint32(merges[merge, 0]), np.uint32(merges[merge, 1])
        if carries:
            state[into, 1] += carry(np.int64(state[into, 0]), np.int64(state[other, 0]))
        for field in range(state.shape[1]):
            state[into, field] += state[other, field]


@kernel((INT_STATE, _MERGES, FLAG), (FLOAT_STATE, _MERGES, FLAG))
def _merge_extremes(state: Array, merges: Array, largest: bool) -> None:
    for merge in range(len(merges)):
        into, other = np.uint32(merges[merge, 0]), np.uint32(merges[merge, 1])
        if state[other, 0] and (not state[into, 0] or beats(state[other, 1], state[into, 1], largest)):
            state[into, 0], state[into, 1] = 1, state[other, 1]


@kernel((FLOAT_STATE, _MERGES))
def _merge_spreads(state: Array, merges: Array) -> None:
    for merge in range(len(merges)):
        into, other = np.uint32(merges[merge, 0]), np.uint32(merges[merge, 1])
        count, more = state[into, 0], state[other, 0]
        if count == 0:
            for field in range(state.shape[1]):
                state[into, field] = state[other, field]
        elif more:
            share = more / (count + more)
            distance = (state[other, 3] - state[into, 3]) + (state[other, 1] - state[into, 1])
            state[into, 0], state[into, 1] = count + more, state[into, 1] + distance * share
            state[into, 2] += state[other, 2] + distance * distance * count * share


@kernel((POSITIONS, POSITIONS, POSITIONS, writes(np.int32), writes(np.int64)))
def _count_distinct(codes: Array, starts: Array, stops: Array, seen: Array, counts: Array) -> None:
    start = stop = count = 0
    for window in range(len(starts)):
        for row in range(stop, stops[window]):
            count += seen[codes[row]] == 0
            seen[codes[row]] += 1
        for row in range(start, starts[window]):
            seen[codes[row]] -= 1
            count -= seen[codes[row]] == 0
        start, stop, counts[window] = starts[window], stops[window], count


class _CycleWindows:
    """The windows of one cycle, and what is worked out once for all of their aggregates."""

    def __init__(self, windows: Windows, store: RowStore, names: list[str]) -> None:
        self.windows, self._store, self._names = windows, store, names

    @cached_property
    def rows(self) -> Batch:
        return self._store.take(self.windows.slots, self._names)

    @cached_property
    def plan(self) -> tuple[Array, Batch, Array, Array]:
        """The groups to fold into, the rows to fold, the merges, and the groups that all this uses."""
        slots, starts, stops, _ = self.windows
        folded, groups = allocate(4 * len(slots), np.int32).reshape(2, -1)
        merges = allocate(6 * len(starts), np.int32).reshape(-1, 2)
        rows, merged = _plan(slots, starts, stops, folded, groups, merges)
        used = first_positions(len(starts) * (2 if merged else 1))
        return groups[:rows], self._store.take(folded[:rows], self._names), merges[:merged], used


def _by_merging(accumulator: Accumulator, merge: Callable[[Array, Array], None], cycle: _CycleWindows) -> Column:
    groups, rows, merges, used = cycle.plan
    accumulator.reserve(len(used))
    accumulator.fold(groups, rows)
    merge(accumulator.state, merges)
    result = accumulator.finish(cycle.windows.places)
    accumulator.state[: len(used)] = 0
    return result


def _distinct(accumulator: CountDistinct, cycle: _CycleWindows) -> Column:
    _, starts, stops, places = cycle.windows
    counts, (codes, size) = allocate(len(starts), np.int64), accumulator.codes_of(cycle.rows)
    _count_distinct(codes, starts, stops, np.zeros(size, np.int32), counts)
    return column_of_numbers(accumulator.dtype, take(counts, places))


def _one_by_one(accumulator: Accumulator, cycle: _CycleWindows) -> Column:
    """For the types that only polars can combine: every window folds all of its rows."""
    _, starts, stops, places = cycle.windows
    lengths, parts = stops - starts, []
    cuts = np.diff(lengths.cumsum(dtype=np.int64) // _PAIRS_AT_ONCE).nonzero()[0] + 1
    for firsts, sizes in zip(np.split(starts, cuts), np.split(lengths, cuts), strict=True):
        groups = first_positions(len(sizes)) + 1
        rows = np.arange(sizes.sum()) + (firsts + sizes - sizes.cumsum()).repeat(sizes)
        accumulator.reserve(len(sizes) + 1)
        accumulator.fold(groups.repeat(sizes), cycle.rows.take(rows.astype(np.int32), accumulator.inputs))
        parts.append(accumulator.finish(groups))
        accumulator.clear(groups)
    return concat_columns(parts).take(places)


def _method(accumulator: Any) -> Callable[[_CycleWindows], Column]:
    """How to work out an aggregate. Quantiles and correlations go by name, as importing them would compile them."""
    function = accumulator.call.function
    if function in ("median", "quantile"):
        return lambda cycle: accumulator.of_windows(cycle.rows, *cycle.windows[1:3]).take(cycle.windows.places)
    if isinstance(accumulator, CountDistinct):
        return partial(_distinct, accumulator)
    if isinstance(accumulator, Combined):
        return partial(_one_by_one, accumulator)
    if function == "corr" or isinstance(accumulator, Spread):
        return partial(_by_merging, accumulator, accumulator.merge if function == "corr" else _merge_spreads)
    if isinstance(accumulator, Extreme):
        return partial(_by_merging, accumulator, lambda *given: _merge_extremes(*given, function == "max"))
    carries = function != "count" and not isinstance(accumulator, RealSum)
    return partial(_by_merging, accumulator, lambda *given: _merge_sums(*given, carries))


class Sliding:
    def __init__(self, aggregates: Aggregates) -> None:
        self._aggregates = aggregates
        self._methods = {name: _method(each) for name, each in aggregates.accumulators.items()}

    def columns(self, windows: Windows, store: RowStore) -> Mapping[str, Column]:
        """The aggregates of each window, of which there is at least one."""
        aggregates, (slots, starts, stops, places) = self._aggregates, windows
        cycle = _CycleWindows(windows, store, list(aggregates.accumulated))
        columns = {name: method(cycle) for name, method in self._methods.items()}
        for copies, rows in ((aggregates.firsts, stops - 1), (aggregates.lasts, starts)) if aggregates.copies else ():
            ends = take(np.append(slots, np.int32(0)), np.where(starts < stops, rows, len(slots))[places])
            values = store.take(ends, copies.values(), or_null=True)
            columns |= {name: values.column(original) for name, original in copies.items()}
        return {name: columns[name] for name in aggregates.schema}
