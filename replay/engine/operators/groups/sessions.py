"""One row per run of a key's rows with no pause longer than a gap. It closes that gap after its last row.

A session has the id of its last row, so sessions stand in the order in which they close.
"""

from collections.abc import Sequence

import numpy as np

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.jit import INT, INTS, NO_INTS, NO_POSITIONS, POSITIONS, Array, allocate, grown, kernel, writes
from replay.engine.lineage import Ids, Lineage, grouped_by, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.groups.aggregates import Aggregates
from replay.engine.operators.groups.span_history import SpanHistory
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import column_of_numbers, take
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.rows.order import Order, SortKey, hidden_name
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.keys import KeyReaders
from replay.engine.state.pool import Pool
from replay.engine.state.timeline import Timed, Timeline
from replay.errors import QueryError
from replay.formulas import Call
from replay.times.durations import format_duration
from replay.times.ticks import nanos_per_tick


@kernel((POSITIONS, INTS, INT, writes(np.int64), writes(np.int32)))
def _find_starts(codes: Array, times: Array, gap: int, deadlines: Array, starts: Array) -> int:
    """List the rows that come after their key's deadline, which each row moves on."""
    count = 0
    for row in range(len(codes)):
        code, starts[np.uint32(count)] = np.uint32(codes[row]), row
        count += times[row] > deadlines[code]
        deadlines[code] = min(times[row], HIGHEST - gap) + gap
    return count


@kernel((POSITIONS, POSITIONS, POSITIONS, writes(np.int32), writes(np.int32)))
def _assign(codes: Array, starts: Array, new: Array, latest: Array, sessions: Array) -> None:
    """Give each row its key's latest session, which becomes `new[n]` at the row `starts[n]`."""
    row = 0
    for place in range(len(starts) + 1):
        stop = starts[place] if place < len(starts) else len(codes)
        while row < stop:
            sessions[np.uint64(row)] = latest[np.uint32(codes[np.uint64(row)])]
            row += 1
        if place < len(starts):
            latest[np.uint32(codes[stop])] = new[place]


class Sessions(Node):
    def __init__(
        self,
        label: str,
        parent: Node,
        gap_ns: int,
        calls: Sequence[Call],
        by: Sequence[str],
        time: str | None,
        readers: KeyReaders,
    ) -> None:
        super().__init__(label, parent)
        self._time, self._time_type = parent.require_time(time, "sessions")
        self._nanos_per_tick = nanos_per_tick(self._time_type)
        self._gap, rest = divmod(gap_ns, self._nanos_per_tick)
        if rest:
            raise QueryError(
                f"{self._time!r} counts in steps of {format_duration(self._nanos_per_tick)}, too coarse for this gap."
                " Use a whole number of steps, or cast the column to a finer unit."
            )
        keys = [parent.require(name) for name in by]
        # The ids of the last rows are in order of time only if the parent's rows are.
        is_in_order = parent.follows_clock(self._time) and parent.order.is_by_arrival
        self._end_columns = [self._time] if is_in_order else [self._time, hidden_name()]
        order = Order((SortKey(self._end_columns[-1]), *parent.order.keys), parent.order.ids_descend)

        self._aggregates = aggregates = Aggregates(parent, [(name, self._time_type) for name in self._end_columns])
        for name in by:
            aggregates.add_first(name, name)
        aggregates.add_first("Start", self._time)
        aggregates.add_calls(calls)
        for name in parent.hidden:
            aggregates.add_last(name, name)
        self._timeline = timeline = Timeline(parent, self._time, aggregates.inputs.schema)
        self._history = SpanHistory(parent.is_history)
        self.declare(
            schema=aggregates.schema,
            kind=Kind.SETTLES,
            order=parent.order if is_in_order else order,
            time_column=self._time,
            clocks=frozenset([self._time] if timeline.on_clock else []),
            bar_ends=parent.bar_ends_in(aggregates.copies),
            timed_by=[parent],
            backlog=None,
            is_history=self._history,
            lineage=Lineage(unchanged(by), grouped_by(by), Ids.KEPT),
            runs_every_cycle=True,
            can_retry=False,
            cost_follows_batch=timeline.on_clock and parent.settles_promptly and not aggregates.inputs.calls_python,
            path="tuned: one pass per cycle, one row per open session"
            if timeline.is_direct
            else "general: also holds the rows that can change, and refolds them for each touched key",
        )
        if timeline.on_clock:
            parent.require_clock()
        self._open = Pool()
        """The id of a session here is its key's code."""
        self._finder, self._by_end = GroupFinder(), Deadlines()
        self._latest, self._deadlines = NO_POSITIONS, NO_INTS
        """By key: its latest session, or 0 if that has closed, and the last time at which a row would extend it."""
        self._id_of, self._end_of = NO_INTS, NO_INTS
        """By session, as of its settled rows."""
        self._has_rows_after_start = np.zeros(0, np.bool_)
        """By session: whether any of its rows is not history."""
        self._keys = readers.for_groups(keys, self)

    def compute(self, tick: Tick) -> Change | None:
        change, space, arrived = self.inputs[0].change, self._keys.space, None
        if change is not None:
            space.begin_cycle(tick.clock)
            rows = self._aggregates.inputs.added_to(change.rows)
            arrived = Timed(change.with_rows(rows), change.rows.codes(self._keys))
            self._latest, self._deadlines = grown(self._latest, space.size), grown(self._deadlines, space.size, LOWEST)
        settled, touched = self._timeline.advance(arrived, space.size, tick)
        sessions, outdated = (NO_POSITIONS, NO_INTS) if settled is None else self._take_in(settled, tick)
        changes = []
        closed_through = HIGHEST if tick.ends_data else self._timeline.settled_through(tick) // self._nanos_per_tick
        if len(closing := self._closing(closed_through)):
            changes.append(self._stored(closing, tick, final=True))
            self._close(closing)
            sessions = sessions[take(self._end_of, sessions) > closed_through]
        if not self._timeline.is_direct and (arrived or settled):
            codes = np.union1d(touched, self._open.ids[sessions].astype(np.int32))
            held = self._timeline.held(codes)
            changes += self._with_held(codes, held, tick)
            # Any row that was not settled may have been the last of a session.
            ids = [each.change.ids for each in (arrived, settled, held) if each]
            ids += [outdated, self._id_of[self._latest_of(codes)], NO_INTS if change is None else change.removed]
            outdated = np.setdiff1d(np.concatenate(ids), np.concatenate([each.ids for each in changes]))
        elif len(sessions):
            changes.append(self._stored(sessions, tick, final=False))
        if not changes:
            return None
        result = concat_changes(changes, self.schema)
        result.removed = outdated
        return result

    def _fold(self, timed: Timed, tick: Tick) -> tuple[Array, Array, Array]:
        """Fold rows into their sessions. Returns those sessions, the last row of each, and the new ones among them."""
        (change, codes), aggregates = timed, self._aggregates
        starts, of_rows = allocate(len(codes) + 1, np.int32), allocate(len(codes), np.int32)
        count = _find_starts(codes, change.rows.times(self._time), self._gap, self._deadlines, starts)
        starts, new = starts[:count], NO_POSITIONS
        if count:
            new = self._open.assign(take(codes, starts))
            if (capacity := self._open.capacity) > len(self._id_of):
                self._id_of, self._end_of, self._has_rows_after_start = (
                    grown(each, capacity) for each in (self._id_of, self._end_of, self._has_rows_after_start)
                )
                aggregates.reserve(capacity)
            self._id_of[new] = -1
            aggregates.first_store.put(new, change.rows, starts)
        _assign(codes, starts, new, self._latest, of_rows)
        aggregates.fold(of_rows, change.rows)
        if tick.start is not None and not self._timeline.on_clock:
            self._has_rows_after_start[new] = False
            self._has_rows_after_start[of_rows[~self.parents[0].is_history(change.ids)]] = True
        sessions, _, last = self._finder.ends(of_rows, len(self._id_of))
        return sessions, last, new

    def _take_in(self, settled: Timed, tick: Tick) -> tuple[Array, Array]:
        """Fold rows in for good. Returns their sessions, and the ids that these had before."""
        sessions, last, new = self._fold(settled, tick)
        outdated, change = take(self._id_of, sessions), settled.change
        self._id_of[sessions], self._end_of[sessions] = change.ids_at(last), self._ends_of(change.rows, last)
        self._aggregates.last_store.put(sessions, change.rows, last)
        if len(new):
            self._by_end.add(take(self._end_of, new), new)
        return sessions, outdated[outdated >= 0]

    def _with_held(self, codes: Array, held: Timed | None, tick: Tick) -> list[Change]:
        """The open sessions of these keys, with the rows that are not settled folded in on trial."""
        latest = self._latest_of(codes)
        if held is None:
            return [self._stored(latest, tick, final=False)]
        saved = self._latest[codes], self._deadlines[codes]
        undos = [each.checkpoint(latest) for each in self._aggregates.accumulators.values()]
        sessions, last, new = self._fold(held, tick)
        ids, rows = held.change.ids_at(last), held.change.rows
        lasts = rows.take(last, self._aggregates.last_store.columns)
        tried = Change(self._rows(sessions, ids, self._ends_of(rows, last), tick, lasts), ids, False)
        for undo in undos:
            undo()
        self._close(new)
        self._latest[codes], self._deadlines[codes] = saved
        return [tried, self._stored(np.setdiff1d(latest, sessions), tick, final=False)]

    def _latest_of(self, codes: Array) -> Array:
        latest = take(self._latest, codes)
        return latest[latest > 0]

    def _ends_of(self, rows: Batch, last: Array) -> Array:
        return np.minimum(take(rows.times(self._time), last), HIGHEST - self._gap) + self._gap

    def _stored(self, sessions: Array, tick: Tick, *, final: bool) -> Change:
        ids = take(self._id_of, sessions)
        return Change(self._rows(sessions, ids, take(self._end_of, sessions), tick), ids, final)

    def _rows(self, sessions: Array, ids: Array, ends: Array, tick: Tick, lasts: Batch | None = None) -> Batch:
        if tick.start is not None:
            ends_later = ends > (tick.start - 1) // self._nanos_per_tick
            self._history.note(ids, goes_on=ends_later | self._has_rows_after_start[sessions])
        leading = dict.fromkeys(self._end_columns, column_of_numbers(self._time_type, ends))
        return self._aggregates.rows(sessions, leading, lasts=lasts)

    def _closing(self, closed_through: int) -> Array:
        """Each session waits under one end that it has had, and waits again if it has gone on since."""
        due = self._by_end.pop_through(closed_through)
        if not len(due):
            return NO_POSITIONS
        ends = take(self._end_of, due)
        goes_on = ends > closed_through
        self._by_end.add(ends[goes_on], due[goes_on])
        return due[~goes_on]

    def _close(self, sessions: Array) -> None:
        codes = take(self._open.ids, sessions).astype(np.int32)
        codes = codes[take(self._latest, codes) == sessions]
        self._latest[codes], self._deadlines[codes] = 0, LOWEST
        self._aggregates.clear(sessions)
        self._open.release(sessions)

    def keys_in_use(self) -> Array:
        return np.concatenate([self._open.ids[self._open.in_use()], self._timeline.keys_in_use()])
