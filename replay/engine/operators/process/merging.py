"""Merges several tables' events by time, as runs from one table, so that a row costs no work to choose."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice

import numpy as np

from replay.engine.jit import INTS, Array, kernel, writes
from replay.engine.operators.process.events import Event, Run


@kernel((INTS, writes(np.int64), writes(np.int64)))
def _find_runs(layout: Array, order: Array, tables: Array) -> int:
    """`order` sorts the rows, which lie table after table, and `layout` has the tables' numbers and then their ends.

    Each run's table goes to `tables`, and its length over `order`. Returns how many there are.
    """
    numbers, ends = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    count = start = stop = 0
    for row in order:
        if not start <= row < stop:
            table = np.searchsorted(ends, row, "right")
            start, stop = ends[table - 1] if table else 0, ends[table]
            tables[count], order[count] = numbers[table], 0
            count += 1
        order[count - 1] += 1
    return count


def merged(events: Mapping[int, Iterator[Event]], times: Sequence[Array]) -> Iterator[Run]:
    """`events` are by table number, and `times` in the same order. Among equal times, the first table's rows lead."""
    if len(times) == 1:
        return iter(events.items())
    order = np.concatenate(times).argsort(kind="stable")
    tables = np.empty_like(order)
    count = _find_runs(np.array([*events, *accumulate(map(len, times))]), order, tables)
    numbers = tables.data[:count]  # a memoryview makes each Python integer only when it is asked for
    return zip(numbers, map(islice, map(events.__getitem__, numbers), order.data[:count], strict=True), strict=True)
