"""`head` and `tail`: the first or last rows in the table's order."""

import numpy as np

from replay.engine.change import Change, Kind, RowsById
from replay.engine.jit import NO_INTS, Array, grown, positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import fits_int64
from replay.errors import QueryError, short_repr

_SPARE_CANDIDATES = 256
"""This many surplus rows are tolerated, since each pruning costs a sort."""
_MOST_ROWS = 2**32 - 1
"""No polars frame is longer."""


def limit(label: str, parent: Node, rows: int, *, from_end: bool) -> Node:
    if isinstance(rows, bool) or not isinstance(rows, int | np.integer) or rows < 0:
        raise QueryError(f"The number of rows must be a whole number from 0 up, not {short_repr(rows)}.")
    if parent.kind is not Kind.APPENDS or parent.order.keys:
        return Best(label, parent, min(int(rows), _MOST_ROWS), from_end)
    return (Oldest if from_end == parent.order.ids_descend else Newest)(label, parent, min(int(rows), _MOST_ROWS))


def _copy_of_range(node: Node, rows: Batch, start: int, stop: int) -> Batch:
    # A copy, since a few rows should not keep the whole block that they came from.
    return rows.take(np.arange(start, stop, dtype=np.int32), node.schema)


class Oldest(Node):
    def __init__(self, label: str, parent: Node, rows: int) -> None:
        super().__init__(label, parent)
        self.declare(
            schema=parent.schema,
            kind=parent.kind,
            order=parent.order,
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=[], ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="the first rows to arrive",
        )
        self._room = rows

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        taken = min(self._room, change.rows.length)
        self._room -= taken
        return change.with_rows(_copy_of_range(self, change.rows, 0, taken)) if taken else None


class Newest(Node):
    def __init__(self, label: str, parent: Node, rows: int) -> None:
        super().__init__(label, parent)
        self.declare(
            schema=parent.schema,
            kind=Kind.CHANGES,
            order=parent.order,
            time_column=parent.time_column,
            clocks=frozenset(),
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=[], ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="the last rows to arrive",
        )
        self._size = rows
        self._seen = 0

    def compute(self, tick: Tick) -> Change:
        change = self.incoming
        before, length = self._seen, change.rows.length
        self._seen += length
        oldest = max(self._seen - self._size, 0)
        removed = np.arange(max(before - self._size, 0), min(oldest, before))
        entering = _copy_of_range(self, change.rows, max(oldest - before, 0), length)
        return Change(entering, max(oldest, before), False, removed)


class Best(Node):
    """The top rows of a ranking, called its members. All rows are ranked again only if a member leaves or moves."""

    def __init__(self, label: str, parent: Node, rows: int, from_end: bool) -> None:
        super().__init__(label, parent)
        self.declare(
            schema=parent.schema,
            kind=Kind.CHANGES,
            order=parent.order,
            time_column=parent.time_column,
            clocks=frozenset(),
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=[], ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=parent.settles_promptly,
            path="keeps the rows that can still make the cut",
        )
        self._size = rows
        self._ranking = parent.order.reversed() if from_end else parent.order
        self._candidates = RowsById(parent.schema)
        self._is_final = np.zeros(0, np.bool_)
        self._member_ids = NO_INTS
        self._prune_at = 2 * rows + _SPARE_CANDIDATES
        self._cut: Array | None = None
        """The last member's first sort value, which lets most new rows be turned away unranked."""
        keys = self._ranking.keys
        if keys:
            ties_lose = len(keys) == 1 and not self._ranking.ids_descend
            below, above = (np.less_equal, np.greater_equal) if ties_lose else (np.less, np.greater)
            self._misses_cut = below if keys[0].descending else above

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        candidates, before = self._candidates, self._member_ids
        if self.parents[0].kind is Kind.APPENDS:
            if self._cut is not None:
                values = change.rows.column(self._ranking.keys[0].column)
                contenders = positions(
                    ~self._misses_cut(values.numbers(self._cut.dtype.type), self._cut) | ~values.mask()
                )
                if not len(contenders):
                    return None
                change = change.take(contenders, self.schema)
            if change.rows.length > self._size + _SPARE_CANDIDATES:
                change = change.take(self._ranking.arrange(change.rows, change.ids, self._size), self.schema)
        ids = change.ids
        candidates.discard(change.removed)
        slots = candidates.put(ids, change.rows)
        self._is_final = grown(self._is_final, candidates.slots.capacity)
        self._is_final[slots] = change.final

        moved = np.concatenate([change.removed, ids]) if self._ranking.keys else change.removed
        if self.parents[0].kind is not Kind.APPENDS and np.isin(before, moved).any():
            members = self._best(candidates.slots.in_use())
        else:
            members = self._best(np.union1d(slots, candidates.find(before)))
        after = self._member_ids = candidates.slots.ids[members]
        is_put = ~np.isin(after, before) | np.isin(after, ids)
        rows = candidates.store.take(members[is_put])
        self._prune()
        self._note_cut(members)
        return Change(rows, after[is_put], False, before[~np.isin(before, after)])

    def _note_cut(self, members: Array) -> None:
        if self.parents[0].kind is Kind.APPENDS and len(members) == self._size > 0:
            name = self._ranking.keys[0].column
            dtype, last = self.schema[name], self._candidates.store.take(members[-1:], [name]).column(name)
            is_plain = (dtype.is_float() or fits_int64(dtype)) and last.mask().all()
            self._cut = last.numbers(np.float64 if dtype.is_float() else np.int64) if is_plain else None

    def _best(self, slots: Array) -> Array:
        ranks = self._candidates.store.take(slots, self.hidden)
        return slots[self._ranking.arrange(ranks, self._candidates.slots.ids[slots], self._size)]

    def _prune(self) -> None:
        """A final row that enough other final rows outrank can never be a member."""
        slots = self._candidates.slots
        if len(slots) > self._prune_at:
            held = slots.in_use()
            final = held[self._is_final[held]]
            slots.release(np.setdiff1d(final, self._best(final)))
            self._prune_at = 2 * len(slots) + _SPARE_CANDIDATES
