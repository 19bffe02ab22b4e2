"""Any join of two live tables: as-of on other columns than the clock, or of tables whose rows change.

Both sides are indexed by key and as-of value. A changed right row can only concern the left rows between
it and its next neighbour, so those alone are matched again. A natural join is the case where every
as-of value is the same.
"""

import numpy as np

from replay.engine.change import Change, Kind, RowsById, concat_changes
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, first_positions, grown, positions
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.horizon import Horizon, horizon_of
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.leads import is_never_ahead
from replay.engine.operators.joins.lookup_join import duplicate_key_error
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST, LOWEST
from replay.engine.state.deadlines import Deadlines
from replay.engine.state.groups import GroupFinder
from replay.engine.state.keys import KeyReader
from replay.engine.state.sorted_index import SortedIndex
from replay.times.ticks import nanos_per_tick

_PRUNED_FROM_ROWS, _REMATCHED_ROWS = 1 << 16, 256


class _Side:
    """One table's rows. Those with no as-of value are under code 0, which the other side never looks up."""

    def __init__(self, node: Node, columns: list[str], keys: KeyReader, spec: JoinSpec, *, on_left: bool) -> None:
        self._appends = node.kind is Kind.APPENDS
        self.rows = RowsById({name: node.schema[name] for name in columns}, can_find=on_left or not self._appends)
        self.index = SortedIndex()
        self.codes, self.values = NO_POSITIONS, NO_INTS
        self._keys, self._as_of, self._on_left = keys, spec.match, on_left
        self._tie_sign = -1 if node.order.ids_descend and not on_left else 1

    def read(self, rows: Batch) -> tuple[Array, Array]:
        """Each row's code and as-of value."""
        codes = rows.codes(self._keys)
        if self._as_of is None:
            return codes, np.zeros(rows.length, np.int64)
        values, has_value = self._as_of.values(rows, on_left=self._on_left)
        return codes * has_value, values

    def outdated_by(self, change: Change) -> Array:
        """The slots of the rows that a change removes or replaces."""
        return NO_POSITIONS if self._appends else self.rows.find(np.concatenate([change.removed, change.ids]))

    def add(self, change: Change, rows: Array, codes: Array, values: Array) -> Array:
        """Hold some rows of a change, given the codes and values of all, and return their slots."""
        ids, codes, values = change.ids_at(rows), take(codes, rows), take(values, rows)
        slots = self.rows.put(ids, change.rows, rows)
        self.codes, self.values = (grown(each, self.rows.slots.capacity) for each in (self.codes, self.values))
        self.codes[slots], self.values[slots] = codes, values
        indexed = slice(None) if codes.all() else codes > 0
        self.index.insert(codes[indexed], values[indexed], self._tie_sign * ids[indexed], slots[indexed])
        return slots

    def drop(self, slots: Array) -> None:
        if len(slots):
            indexed = slots[self.codes[slots] > 0]
            self.index.remove(self.codes[indexed], self.values[indexed], self._tie_sign * self.rows.slots.ids[indexed])
            self.rows.slots.release(slots)

    def state_bytes(self) -> int:
        return self.rows.state_bytes() + self.index.state_bytes() + self.codes.nbytes + self.values.nbytes


class IndexedJoin(Node):
    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        self._spec, as_of = spec, spec.match
        self._forward, self._strict = (as_of.forward, as_of.strict) if as_of else (False, False)
        needed = [*spec.joins.values(), *right.hidden, *([] if as_of else spec.right_key_names)]
        self._left = _Side(left, list(left.schema), spec.left_keys, spec, on_left=True)
        self._right = _Side(right, needed, spec.right_keys, spec, on_left=False)
        self._matched = self._slot_of_key = NO_POSITIONS
        """The right slot of each held left row; and in a natural join, of each key."""
        self._left_is_final, self._right_is_new = np.zeros((2, 1), np.bool_)
        self._match_is_final = as_of is None and right.kind is Kind.APPENDS
        self._finder = GroupFinder()
        self._by_deadline, self._by_time = Deadlines(), Deadlines()
        settles = (
            as_of is not None
            and left.kind is not Kind.CHANGES
            and (spec.lateness is not None or right.follows_clock(as_of.right))
        )
        has_deadline = as_of is not None and (not as_of.forward or as_of.tolerance is not None)
        # Looking back from the clock at a table that is up to date, no row has to wait.
        is_prompt = as_of is not None and not as_of.forward and is_never_ahead(left, as_of.left)
        may_wait = settles and not (is_prompt and spec.lateness is None and right.frontier_is_clock)
        self.declare(
            schema=left.schema | spec.added,
            kind=Kind.SETTLES if settles else Kind.CHANGES,
            order=left.order,
            time_column=left.time_column,
            clocks=left.clocks & {left.time_column or ""} if settles else frozenset(),
            bar_ends=spec.bar_ends,
            timed_by=[left],
            backlog=Backlog(self._oldest_open, has_deadline and right.settles_promptly) if may_wait else None,
            is_history=left.is_history,
            lineage=spec.lineage,
            runs_every_cycle=settles,
            can_retry=False,
            cost_follows_batch=right.kind is not Kind.CHANGES,
            path="general: indexes both tables, and revises the rows that a change concerns",
        )
        if settles:
            right.require_clock()
        spec.left_keys.space.users.append(self)
        self._horizon = horizon_of(left, spec) if settles else None
        self._prune_at = _PRUNED_FROM_ROWS

    def compute(self, tick: Tick) -> Change | None:
        self._spec.left_keys.space.begin_cycle(tick.clock)
        left = self._left
        left_change, right_change = (each.change for each in self.inputs)
        if left_change is not None:
            left.drop(left.outdated_by(left_change))
        new_right, concerned = self._take_in_right(right_change)
        if self.kind is Kind.SETTLES:
            due = self._by_deadline.pop_through(self._settled_through(tick))
            concerned = left.rows.slots.in_use() if tick.ends_data else np.concatenate([concerned, left.rows.find(due)])

        changes = self._revised(concerned, new_right, tick) if len(concerned) else []
        if left_change is not None:
            changes.append(self._arrived(left_change, tick))
        self._by_time.earliest(left.rows.slots.find)  # drops the times of rows that have become final
        if self._horizon is not None and len(self._right.rows) > self._prune_at:
            self._prune(self._horizon, tick)
        return concat_changes(changes, self.schema) if changes else None

    def _prune(self, horizon: Horizon, tick: Tick) -> None:
        """Drop the right rows that no left row at or past the horizon can match."""
        left, right, as_of = self._left, self._right, self._spec.match
        assert as_of is not None
        waiting = left.rows.slots.in_use()
        may_return = waiting[~self._left_is_final[waiting] & (left.codes[waiting] > 0)]
        limit = horizon.advance(
            tick, int(left.values[may_return].min(initial=max(self._settled_through(tick), LOWEST)))
        )
        # Looking back, each key's last row before the limit can still match, unless it is too far.
        reach = LOWEST if as_of.tolerance is None else max(limit - int(as_of.tolerance), LOWEST)
        right.rows.slots.release(right.index.remove_before(limit, limit if self._forward else reach))
        slots = right.rows.slots.in_use()
        right.rows.slots.release(slots[right.codes[slots] == 0])
        self._prune_at = 2 * len(right.rows) + _PRUNED_FROM_ROWS

    def keys_in_use(self) -> Array:
        return np.concatenate([side.codes[side.rows.slots.in_use()] for side in (self._left, self._right)])

    def _read(self, side: _Side, change: Change) -> tuple[Array, Array]:
        """A change's codes and values. A key that is new to one side is looked up in both."""
        found = side.read(change.rows)
        for each in (self._left, self._right):
            each.index.reserve(self._spec.left_keys.space.size)
        self._slot_of_key = grown(self._slot_of_key, self._spec.left_keys.space.size)
        return found

    def _take_in_right(self, change: Change | None) -> tuple[Array, Array]:
        """The slots of the right rows put, and of the left rows whose match may have changed."""
        if change is None:
            return NO_POSITIONS, NO_POSITIONS
        right = self._right
        old, (codes, values) = right.outdated_by(change), self._read(right, change)
        if self._spec.lateness is not None:
            self._spec.lateness.require_kept(change.rows, values, codes > 0)
        old_codes, old_values = right.codes[old], right.values[old]
        right.drop(old)
        slots = right.add(change, first_positions(len(codes)), codes, values)
        if self._spec.match is None:
            self._require_unique(slots)
            self._slot_of_key[old_codes], self._slot_of_key[codes] = 0, slots
        if len(self._left.rows) <= len(codes) + _REMATCHED_ROWS:  # cheaper than finding those that are concerned
            return slots, self._left.rows.slots.in_use()
        return slots, self._concerned(np.concatenate([old_codes, codes]), np.concatenate([old_values, values]))

    def _revised(self, slots: Array, new_right: Array, tick: Tick) -> list[Change]:
        """Match held rows again, and pass on those that have another match or have become final."""
        left = self._left
        slots, _, _ = self._finder.ends(slots, left.rows.slots.capacity)
        matched, deadlines = self._look_up(left.codes[slots], left.values[slots])
        final = self._is_final(self._left_is_final[slots], matched, deadlines, tick)
        is_new = self._right_is_new = grown(self._right_is_new, self._right.rows.slots.capacity)
        is_new[new_right] = True
        changed = positions(final | (matched != self._matched[slots]) | is_new[matched])
        is_new[new_right] = False
        if not len(changed):
            return []
        slots, matched, deadlines, final = (take(each, changed) for each in (slots, matched, deadlines, final))
        self._matched[slots] = matched
        change = Change(left.rows.store.take(slots), left.rows.slots.ids[slots], final)
        left.drop(slots[final])
        return [self._joined(change, matched, deadlines)]

    def _arrived(self, change: Change, tick: Tick) -> Change:
        """Match new rows, and hold those that are not final at once."""
        codes, values = self._read(self._left, change)
        if self._horizon is not None:
            self._horizon.admit(change.rows, values, codes > 0)
        matched, deadlines = self._look_up(codes, values)
        final = self._is_final(change.final, matched, deadlines, tick)
        held = positions(~final)
        slots = self._left.add(change, held, codes, values)
        capacity = self._left.rows.slots.capacity
        self._matched, self._left_is_final = grown(self._matched, capacity), grown(self._left_is_final, capacity)
        self._matched[slots], self._left_is_final[slots] = take(matched, held), take(change.final, held)
        return self._joined(Change(change.rows, change.ids, final, change.removed), matched, deadlines)

    def _is_final(self, left_is_final: Array, matched: Array, deadlines: Array, tick: Tick) -> Array:
        if self.kind is Kind.SETTLES:
            return tick.ends_data | (left_is_final & (deadlines <= self._settled_through(tick)))
        return left_is_final & (matched > 0) & self._match_is_final

    def _joined(self, change: Change, matched: Array, deadlines: Array) -> Change:
        if self.kind is Kind.SETTLES:
            self._wait(change.rows, change.ids, deadlines, ~change.final)
        joined = self._right.rows.store.take(matched, self._spec.joins.values(), or_null=True)
        return change.with_rows(change.rows.beside({new: joined.column(old) for new, old in self._spec.joins.items()}))

    def _settled_through(self, tick: Tick) -> int:
        """The as-of value up to which the right table is complete."""
        assert self._spec.match is not None
        behind = 0 if self._spec.lateness is None else self._spec.lateness.nanos
        return (self.parents[1].frontier(tick) - behind) // self._spec.match.nanos_per_value

    def _concerned(self, codes: Array, values: Array) -> Array:
        _, neighbours = self._right.index.nearest(codes, values, forward=not self._forward, strict=True)
        lows, highs = (neighbours, values) if self._forward else (values, neighbours)
        return self._left.index.between(codes, lows, highs)

    def _look_up(self, codes: Array, values: Array) -> tuple[Array, Array]:
        """Each left row's right slot, and, if the join settles, the value at which that match is final."""
        as_of = self._spec.match
        if as_of is None:
            return take(self._slot_of_key, codes), values
        matched, found = self._right.index.nearest(codes, values, forward=self._forward, strict=self._strict)
        if self.parents[1].order.keys:
            self._break_ties(matched, codes, found)
        if as_of.tolerance is not None:
            matched[as_of.is_too_far(values, found)] = 0
        if self.kind is Kind.CHANGES:
            return matched, values
        deadlines = np.minimum(as_of.last_match_of(values), found if self._forward else HIGHEST)
        return matched, np.where(codes > 0, deadlines, -HIGHEST)

    def _break_ties(self, matched: Array, codes: Array, found: Array) -> None:
        """The index orders equal values by id, which is not the order of a sorted table."""
        right, rows = self._right, positions(matched > 0)
        tied = right.index.between(codes[rows], found[rows], found[rows])
        ranks = right.rows.store.take(tied, self.parents[1].hidden)
        tied = tied[self.parents[1].order.arrange(ranks, right.rows.slots.ids[tied])]
        runs, _ = right.index.nearest(right.codes[tied], right.values[tied], forward=self._forward, strict=False)
        runs, first, last = self._finder.ends(runs, right.rows.slots.capacity)
        by_run = np.argsort(runs)
        matched[rows] = tied[first if self._forward else last][by_run[runs[by_run].searchsorted(matched[rows])]]

    def _wait(self, rows: Batch, ids: Array, deadlines: Array, is_open: Array) -> None:
        has_deadline = is_open & (deadlines < HIGHEST)
        self._by_deadline.add(deadlines[has_deadline], ids[has_deadline])
        for name in self.clocks:
            self._by_time.add(rows.times(name)[is_open] * nanos_per_tick(self.schema[name]), ids[is_open])

    def _require_unique(self, slots: Array) -> None:
        repeated = slots[self._right.index.sizes(self._right.codes[slots]) > 1]
        if len(repeated):
            raise duplicate_key_error(self._right.rows.store.take(repeated[:1]), self._spec.right_key_names)

    def _oldest_open(self) -> int | None:
        return self._by_time.earliest(self._left.rows.slots.find)
