"""`head` and `tail`: the first or last rows in the table's order."""

import numpy as np

from replay.engine.change import Change, Kind, RowsById
from replay.engine.jit import NO_POSITIONS, Array, grown, positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.numbers import fits_int64
from replay.engine.rows.ranking import Ranking
from replay.errors import QueryError, short_repr

_SPARE_CANDIDATES = 256
"""This many surplus rows are tolerated, since each pruning ranks them all."""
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
        order = parent.order.reversed() if from_end else parent.order
        self._ranking, self._sort_keys = Ranking(order, parent.schema), order.keys
        self._parent_appends = parent.kind is Kind.APPENDS
        self._candidates = RowsById(parent.schema)
        self._members = NO_POSITIONS
        self._is_final = self._flags = np.zeros(0, np.bool_)
        self._prune_at = 2 * rows + _SPARE_CANDIDATES
        self._cut: Array | None = None
        """The last member's first sort value, which lets most new rows be turned away unranked."""
        if order.keys:
            ties_lose = len(order.keys) == 1 and not order.ids_descend
            below, above = (np.less_equal, np.greater_equal) if ties_lose else (np.less, np.greater)
            self._misses_cut = below if order.keys[0].descending else above

    def compute(self, tick: Tick) -> Change | None:
        change = self._contenders(self.incoming) if self._parent_appends else self.incoming
        if change is None:
            return None
        candidates, before = self._candidates, self._members
        ids_before = candidates.slots.ids[before]
        slots = candidates.put(change.ids, change.rows)  # before any is discarded, so that no slot is used again yet
        candidates.discard(change.removed)
        if candidates.slots.capacity > len(self._is_final):
            self._is_final = grown(self._is_final, candidates.slots.capacity)
            self._flags = np.zeros(len(self._is_final), np.bool_)
        self._is_final[slots] = change.final

        is_put = self._among(before, slots)
        if (self._sort_keys and is_put.any()) or (len(change.removed) and not candidates.slots.find(ids_before).all()):
            members = self._members = self._best(candidates.slots.in_use())
        else:
            members = self._members = self._best(np.concatenate([slots, before[~is_put]]))
        shown = members[~self._among(members, before[~is_put])]
        rows, ids = candidates.store.take(shown), candidates.slots.ids[shown]
        self._prune()
        self._note_cut(members)
        return Change(rows, ids, False, ids_before[~self._among(before, members)])

    def _among(self, slots: Array, others: Array) -> Array:
        """Like `np.isin`, at a twentieth of its cost."""
        self._flags[others] = True
        found = self._flags[slots]
        self._flags[others] = False
        return found

    def _contenders(self, change: Change) -> Change | None:
        """Those of the new, final rows that may become members."""
        if self._cut is not None:
            values = change.rows.column(self._sort_keys[0].column)
            rows = positions(~self._misses_cut(values.numbers(self._cut.dtype.type), self._cut) | ~values.mask())
            if not len(rows):
                return None
            change = change.take(rows, self.schema)
        if change.rows.length > self._size + _SPARE_CANDIDATES:
            return change.take(self._ranking.first(change.rows, change.ids, self._size), self.schema)
        return change

    def _note_cut(self, members: Array) -> None:
        if self._parent_appends and len(members) == self._size > 0:
            name = self._sort_keys[0].column
            dtype, last = self.schema[name], self._candidates.store.take(members[:1], [name]).column(name)
            is_plain = (dtype.is_float() or fits_int64(dtype)) and last.mask().all()
            self._cut = last.numbers(np.float64 if dtype.is_float() else np.int64) if is_plain else None

    def _best(self, slots: Array) -> Array:
        ranks = self._candidates.store.take(slots, [key.column for key in self._sort_keys])
        return slots[self._ranking.first(ranks, self._candidates.slots.ids[slots], self._size)]

    def _prune(self) -> None:
        """A final row that enough other final rows outrank can never be a member."""
        slots = self._candidates.slots
        if len(slots) > self._prune_at:
            held = slots.in_use()
            final = held[self._is_final[held]]
            slots.release(final[~self._among(final, self._best(final))])
            self._prune_at = 2 * len(slots) + _SPARE_CANDIDATES
