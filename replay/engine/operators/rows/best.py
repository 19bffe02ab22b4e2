"""`head` and `tail` of a table that is sorted, or whose rows change."""

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import INTS, MASK, NO_POSITIONS, POSITIONS, Array, grown, kernel, positions, writes
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.column import take
from replay.engine.rows.numbers import fits_int64
from replay.engine.rows.ranking import Ranking
from replay.engine.state.by_id import RowsById

_SPARE_CANDIDATES = 256
"""This many surplus rows are tolerated, since each pruning ranks them all."""
_PUT, _WAS_MEMBER, _IS_MEMBER = 1, 2, 4
"""A slot's marks, which are all zero between cycles."""


@kernel((POSITIONS, POSITIONS, MASK, writes(np.bool_), writes(np.int8)))
def _mark_changes(members: Array, put: Array, final: Array, is_final: Array, marks: Array) -> bool:
    """Returns whether a member is among the rows put."""
    for slot in members:
        marks[slot] = _WAS_MEMBER
    is_among = False
    for row, slot in enumerate(put):
        is_among |= marks[slot] != 0
        marks[slot] |= _PUT
        is_final[slot] = final[row]
    return is_among


@kernel((POSITIONS, POSITIONS, POSITIONS, INTS, writes(np.int8), writes(np.int32), writes(np.int64)))
def _compare(
    before: Array, members: Array, put: Array, ids: Array, marks: Array, shown: Array, removed: Array
) -> tuple[int, int]:
    """List the members that are new or changed, and the ids of those that have left. Returns how many of each."""
    showing = leaving = 0
    for slot in members:
        shown[showing] = slot
        showing += marks[slot] != _WAS_MEMBER
        marks[slot] = _IS_MEMBER
    for slot in before:
        removed[leaving] = ids[slot]
        leaving += marks[slot] != _IS_MEMBER
    for slots in (before, members, put):
        for slot in slots:
            marks[slot] = 0
    return showing, leaving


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
        self._is_final, self._marks = np.zeros(0, np.bool_), np.zeros(0, np.int8)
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
        slots = candidates.put(change.ids, change.rows)  # before any is discarded, so that no slot is used again yet
        candidates.discard(change.removed)
        if candidates.slots.capacity > len(self._is_final):
            self._is_final = grown(self._is_final, candidates.slots.capacity)
            self._marks = np.zeros(len(self._is_final), np.int8)
        ids = candidates.slots.ids
        is_member_put = _mark_changes(before, slots, change.final, self._is_final, self._marks)

        if (self._sort_keys and is_member_put) or (
            len(change.removed) and not candidates.slots.find(take(ids, before)).all()
        ):
            members = self._members = self._best(candidates.slots.in_use())
        else:
            others = before[take(self._marks, before) == _WAS_MEMBER] if is_member_put else before
            members = self._members = self._best(np.concatenate([slots, others]))
        shown, removed = np.empty(len(members), np.int32), np.empty(len(before), np.int64)
        showing, leaving = _compare(before, members, slots, ids, self._marks, shown, removed)
        shown, result = shown[:showing], None
        if showing or leaving:
            result = Change(candidates.store.take(shown), take(ids, shown), False, removed[:leaving])
            self._note_cut(members)
        self._prune()
        return result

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
        return take(slots, self._ranking.first(ranks, take(self._candidates.slots.ids, slots), self._size))

    def _prune(self) -> None:
        """A final row that enough other final rows outrank can never be a member."""
        slots = self._candidates.slots
        if len(slots) > self._prune_at:
            held = slots.in_use()
            final = held[self._is_final[held]]
            slots.release(np.setdiff1d(final, self._best(final), assume_unique=True))
            self._prune_at = 2 * len(slots) + _SPARE_CANDIDATES
