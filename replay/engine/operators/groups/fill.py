"""Gives each key a bar in every bucket from its first on.

The result is laid out as a matrix of cells, with a row for each bucket and a column for each key. A bar's id counts the
cells before it, row by row. Keys are ranked by their first bars, so a key keeps its column, and rows only get longer.
A cycle that only updates cells passes them on. One that changes the shape lays out all the open buckets again.
"""

from collections.abc import Sequence

import numpy as np

from replay.engine.change import Change, Kind
from replay.engine.jit import (
    INTS,
    MASK,
    NO_INTS,
    NO_POSITIONS,
    POSITIONS,
    Array,
    first_positions,
    grown,
    is_valid,
    kernel,
    writes,
)
from replay.engine.lineage import Ids, Lineage, grouped_by, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.groups.bars import NO_END, Bars
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import column_of_numbers, take
from replay.engine.rows.numbers import LOWEST
from replay.engine.rows.order import Order
from replay.engine.state.by_id import RowsById
from replay.engine.state.keys import KeyReaders
from replay.engine.state.store import RowStore
from replay.errors import QueryError
from replay.times.ticks import nanos_per_tick

_MOST_BARS_AT_ONCE = 50_000_000
_EMPTY_ID = np.array([-1])
_UNRANKED = np.iinfo(np.int32).max


@kernel((POSITIONS, POSITIONS, INTS, MASK, POSITIONS, INTS, INTS, writes(np.int32), *[writes(np.int64)] * 2))
def _find_cells(
    slots: Array,
    codes: Array,
    ends: Array,
    valid: Array,
    rank_of: Array,
    bucket_ends: Array,
    starts: Array,
    code_of: Array,
    end_of: Array,
    cell_of: Array,
) -> bool:
    """Record each bar's key and end. Returns whether every bar has stayed in its cell, or is new and has one."""
    fit = True
    for row, slot in enumerate(slots):
        code, end = codes[row], ends[row] if is_valid(valid, row) else NO_END
        if code_of[slot]:
            fit &= code_of[slot] == code and end_of[slot] == end
        elif fit:
            bucket = len(bucket_ends) - 1
            while bucket >= 0 and bucket_ends[bucket] != end:
                bucket -= 1
            cell_of[slot] = starts[max(bucket, 0)] + rank_of[code]
            fit = bucket >= 0 and cell_of[slot] < starts[bucket + 1]
        code_of[slot], end_of[slot] = code, end
    return fit


class Fill(Node):
    def __init__(self, label: str, bars: Node, by: Sequence[str], readers: KeyReaders) -> None:
        super().__init__(label, bars)
        assert isinstance(bars, Bars)
        self._bars, self._time = bars, bars.time_column or ""
        self._nanos_per_tick = nanos_per_tick(bars.schema[self._time])
        self.declare(
            schema=bars.visible,
            kind=Kind.SETTLES,
            order=Order(),
            time_column=self._time,
            clocks=bars.clocks,
            bar_ends=bars.bar_ends,
            timed_by=[bars],
            backlog=None,
            is_history=self._is_history,
            # Bars that never close are filled up to the latest of any key.
            lineage=Lineage(unchanged([self._time, *by]), grouped_by(by if bars.closes else []), Ids.NEW),
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=False,  # each bucket brings a bar for every key so far
            path="holds the open bars, and one row per key",
        )
        self._keys = readers.for_groups([bars.require(name) for name in by])
        self._key_store = RowStore({name: bars.schema[name] for name in by})
        self._values = [name for name in self.schema if name != self._time and name not in by]
        self._held = RowsById({name: bars.schema[name] for name in (*by, *self._values, *bars.hidden)})
        self._empty = self._held.put(_EMPTY_ID, bars.empty_bar()).item()
        self._code_of, self._end_of, self._cell_of = NO_POSITIONS, NO_INTS, NO_INTS
        """By held bar. A cell is a place among the open bars."""
        self._ranked, self._rank_of, self._settled_keys = NO_POSITIONS, NO_POSITIONS, 0
        """The keys in their order, the place of each in it, and how many have a first bar that has closed."""
        self._ends, self._starts = NO_INTS, np.zeros(1, np.int64)
        """The end of each open bucket, and its first cell. The last start is that of the bars beyond the matrix."""
        self._closed_bars = self._open_bars = self._history_bars = 0
        self._closed_end = self._next_bucket_at = LOWEST

    def _is_history(self, ids: Array) -> Array:
        return ids < self._history_bars

    def compute(self, tick: Tick) -> Change | None:
        change, closed_through = self.inputs[0].change, self._bars.closed_through(tick)
        result = None if change is None else self._take_in(change)
        is_new_bucket = self._bars.closes and tick.clock // self._nanos_per_tick >= self._next_bucket_at
        is_closing = tick.ends_data or (len(self._ends) and self._ends[0] <= closed_through)
        if (change is not None and result is None) or is_closing or (is_new_bucket and self._open_bars):
            return self._lay_out(closed_through, tick)
        return result

    def _take_in(self, change: Change) -> Change | None:
        """Hold these bars. Returns them under their cells' ids, or None if they change the shape of the matrix."""
        held, rows = self._held, change.rows
        codes, ids = rows.codes(self._keys), change.ids
        self._rank_of = grown(self._rank_of, self._keys.space.size, _UNRANKED)
        self._release(held.find(change.removed))
        slots = held.put(ids, rows)
        if (capacity := held.slots.capacity) > len(self._code_of):
            self._code_of, self._end_of, self._cell_of = (
                grown(each, capacity) for each in (self._code_of, self._end_of, self._cell_of)
            )
        grid, known = (self._rank_of, self._ends, self._starts), (self._code_of, self._end_of, self._cell_of)
        fit = _find_cells(slots, codes, rows.times(self._time), rows.column(self._time).valid, *grid, *known)
        if fit and not len(change.removed) and not self._bars.order.keys and change.is_all_open:
            return Change(rows, take(self._cell_of, slots) + self._closed_bars, False)
        return None

    def _lay_out(self, closed_through: int, tick: Tick) -> Change | None:
        """Put every cell of the open buckets, and forget the buckets that have closed."""
        held = self._held
        slots = held.slots.in_use()
        slots = slots[slots != self._empty]
        slots = slots[self._bars.order.arrange(held.store.take(slots, self._bars.hidden), held.slots.ids[slots])]
        slots = slots[take(self._end_of, slots).argsort(kind="stable")]
        codes, ends = take(self._code_of, slots), take(self._end_of, slots)
        through = self._last_end(ends, tick)
        within = int(ends.searchsorted(through, "right"))  # a later bar, or one with no time, follows the matrix

        # Each bucket has a cell for every key whose first bar is no later. A cell with no bar shows the empty one.
        first_ends = self._rank_keys(slots, within)
        after = self._closed_end if self._settled_keys else int(first_ends.min(initial=through + 1)) - 1
        bucket_ends = self._bucket_ends(after, through)
        lengths = self._settled_keys + first_ends.searchsorted(bucket_ends, "right")
        starts = np.concatenate([[0], lengths.cumsum()])
        self._require_few(starts[-1])
        cells = starts[bucket_ends.searchsorted(ends[:within])] + take(self._rank_of, codes[:within])
        cells = np.concatenate([cells, starts[-1] + np.arange(len(slots) - within)])
        cell_ends = np.concatenate([bucket_ends.repeat(lengths), ends[within:]])
        ranks = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
        shown = np.full(len(cell_ends), self._empty, np.int32)
        shown[cells] = slots
        rows = self._rows(shown, np.concatenate([self._ranked[ranks], codes[within:]]), cell_ends)

        # Cells are counted from the first open one, so the numbering moves on by those that have closed.
        first, closed = self._closed_bars, int(cell_ends.searchsorted(closed_through, "right"))
        removed = np.arange(first + rows.length, first + self._open_bars)
        if tick.start is not None and self._history_bars >= first:
            is_later = ~self._bars.is_history(held.slots.ids[slots])
            last_end = min(tick.start // self._nanos_per_tick, ends[is_later].min(initial=NO_END) - 1)
            self._history_bars = first + int(cell_ends.searchsorted(last_end, "right"))
        closed_buckets = bucket_ends.searchsorted(closed_through, "right")
        if closed_buckets:
            self._closed_end, self._settled_keys = (
                int(bucket_ends[closed_buckets - 1]),
                int(lengths[closed_buckets - 1]),
            )
        self._ends, self._starts, self._cell_of[slots] = (
            bucket_ends[closed_buckets:],
            starts[closed_buckets:] - closed,
            cells - closed,
        )
        self._closed_bars, self._open_bars = first + closed, rows.length - closed
        self._release(slots[cells < closed])
        return Change(rows, first, np.arange(rows.length) < closed, removed) if rows.length or len(removed) else None

    def _release(self, slots: Array) -> None:
        if len(slots):
            self._code_of[slots] = 0
            self._held.slots.release(slots)

    def _last_end(self, ends: Array, tick: Tick) -> int:
        """The end of the last bucket to fill: the clock's, or else that of the latest bar."""
        if not self._bars.closes:
            return int(ends[ends != NO_END].max(initial=LOWEST))
        if tick.clock > LOWEST:
            self._next_bucket_at = self._bars.grid.edges(1, np.array([tick.clock // self._nanos_per_tick])).item()
        return self._next_bucket_at

    def _rank_keys(self, slots: Array, within: int) -> Array:
        """Place the keys whose first bar is among the first `within` of these, and return the ends of those bars."""
        self._rank_of[self._ranked[self._settled_keys :]] = _UNRANKED
        unranked = (take(self._rank_of, take(self._code_of, slots)) == _UNRANKED).nonzero()[0]
        firsts = np.sort(unranked[np.unique(self._code_of[slots[unranked]], return_index=True)[1]])
        self._key_store.reserve(len(self._rank_of))
        keys = self._held.store.take(slots[firsts], self._key_store.columns)
        self._key_store.put(self._code_of[slots[firsts]], keys, first_positions(len(firsts)))
        slots = slots[firsts[firsts < within]]
        self._ranked = np.concatenate([self._ranked[: self._settled_keys], self._code_of[slots]])
        self._rank_of[self._code_of[slots]] = np.arange(self._settled_keys, len(self._ranked))
        return take(self._end_of, slots)

    def _bucket_ends(self, after: int, through: int) -> Array:
        """The bucket ends in `(after, through]`."""
        grid = self._bars.grid
        self._require_few((through - after) // grid.lengths.item(0))
        return grid.ends_between(after, through)

    def _require_few(self, bars: int) -> None:
        if bars > _MOST_BARS_AT_ONCE:
            raise QueryError(
                f"fill would make {bars:,} bars or more in one cycle, and the limit is {_MOST_BARS_AT_ONCE:,}. Use a"
                " longer period, fewer keys or a shorter max_step."
            )

    def _rows(self, slots: Array, codes: Array, ends: Array) -> Batch:
        columns = {self._time: column_of_numbers(self.schema[self._time], ends, ends != NO_END)}
        columns |= self._key_store.take(codes).added
        return Batch.of_columns(columns | dict(self._held.store.take(slots, self._values).added), len(slots))
