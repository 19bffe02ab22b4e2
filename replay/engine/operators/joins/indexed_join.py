"""Any join of two live tables: as-of on other columns than the clock, or of tables whose rows change.

The right rows are indexed by key and as-of value. A changed right row can only concern the left rows between
it and its next neighbour, so those are matched again. A natural join is the case where every as-of value is the same.
"""

import numpy as np

from replay.engine.change import Change, Kind, concat_changes
from replay.engine.jit import NO_INTS, NO_POSITIONS, Array, first_positions, has_zero, positions
from replay.engine.node import Backlog, Node, Tick
from replay.engine.operators.joins.horizon import Horizon, horizon_of
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.leads import is_never_ahead
from replay.engine.operators.joins.left_rows import LeftRows
from replay.engine.operators.joins.reach import ParkedLeftRows, lowest_value
from replay.engine.operators.joins.sides import RightRows, Side
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.rows.numbers import HIGHEST, LOWEST

_PRUNED_FROM_ROWS = 1 << 16
_FEW_ROWS = 256
"""So few new rows are held and matched along with the older ones, which takes fewer calls than two changes do."""


class IndexedJoin(Node):
    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        self._spec, as_of = spec, spec.match
        self._forward = as_of is not None and as_of.forward
        self._match_is_final = as_of is None and right.kind is Kind.APPENDS
        settles = (
            as_of is not None
            and left.kind is not Kind.CHANGES
            and (spec.lateness is not None or right.follows_clock(as_of.right))
        )
        has_deadline = as_of is not None and (not as_of.forward or as_of.tolerance is not None)
        # Looking back from the clock at a table that is up to date, no row has to wait.
        is_prompt = as_of is not None and not as_of.forward and is_never_ahead(left, as_of.left)
        may_wait = settles and not (is_prompt and spec.lateness is None and right.frontier_is_clock)
        clocks = left.clocks & {left.time_column or ""} if settles else frozenset()
        self._right = RightRows(right, spec)
        for_ever = as_of is not None and left.kind is Kind.APPENDS and not settles
        self._left = LeftRows(left, spec, self._right, clocks, for_ever=for_ever)
        self._parked = ParkedLeftRows(left.schema) if for_ever else None
        self.declare(
            schema=left.schema | spec.added,
            kind=Kind.SETTLES if settles else Kind.CHANGES,
            order=left.order,
            time_column=left.time_column,
            clocks=clocks,
            bar_ends=spec.bar_ends,
            timed_by=[left],
            backlog=Backlog(self._left.oldest_time, has_deadline and right.settles_promptly) if may_wait else None,
            is_history=left.is_history,
            lineage=spec.lineage,
            runs_every_cycle=settles,
            can_retry=False,
            cost_follows_batch=right.kind is not Kind.CHANGES and not for_ever,  # one stale row can wake all the parked
            path="general: indexes both tables, and revises the rows that a change concerns",
        )
        if settles:
            right.require_clock()
        spec.left_keys.space.users.append(self)
        self._horizon = horizon_of(left, spec) if settles else None
        self._prune_at = _PRUNED_FROM_ROWS

    def compute(self, tick: Tick) -> Change | None:
        self._spec.left_keys.space.begin_cycle(tick.clock)
        left, settled = self._left, self._settled_through(tick)
        left_change, right_change = self.inputs[0].change, self.inputs[1].change
        if left_change is not None and not left.appends:
            left.drop(left.outdated_by(left_change))
        outdated, slots = self._take_in_right(right_change, settled)
        arrived, removed = [], NO_INTS
        if left_change is not None:
            codes, values, _ = self._read(left, left_change.rows)
            if self._horizon is not None:
                self._horizon.admit(left_change.rows, values, codes)
            if len(slots) and len(codes) < _FEW_ROWS:
                new = left.add(left_change, first_positions(len(codes)), codes, values)
                slots, removed = np.concatenate([slots, new]), left_change.removed
            else:
                arrived = [self._arrived(left_change, codes, values, settled)]
        changes = self._revised(slots, outdated, removed, settled) + arrived if len(slots) else arrived
        if self._horizon is not None and len(self._right.rows) > self._prune_at:
            self._prune(self._horizon, tick, settled)
        return concat_changes(changes, self.schema) if changes else None

    def keys_in_use(self) -> Array:
        return np.concatenate([self._left.codes[self._left.rows.slots.in_use()], self._right.keys_in_use()])

    def _settled_through(self, tick: Tick) -> int:
        """The as-of value up to which the right table is complete. At `HIGHEST`, every left row is final."""
        as_of, lateness = self._spec.match, self._spec.lateness
        if as_of is None or self.kind is Kind.CHANGES:
            return LOWEST
        if tick.ends_data:
            return HIGHEST
        frontier = self.parents[1].frontier(tick) - (0 if lateness is None else lateness.nanos)
        return min(max(frontier // as_of.nanos_per_value, LOWEST), HIGHEST - 1)

    def _read(self, side: Side, rows: Batch) -> tuple[Array, Array, Array]:
        found = side.read(rows)
        self._right.reserve(self._spec.left_keys.space.size)  # a key that is new to either side is looked up
        return found

    def _take_in_right(self, change: Change | None, settled: int) -> tuple[Array, Array]:
        """The slots of the right rows that are outdated, and of the left rows to match again."""
        if change is None:
            return NO_POSITIONS, self._left.to_match_again(NO_POSITIONS, NO_INTS, HIGHEST, settled)
        right = self._right
        old, (codes, values, valid) = right.outdated_by(change), self._read(right, change.rows)
        if self._spec.lateness is not None:
            self._spec.lateness.require_kept(change.rows, values, valid)
        changed = codes, values
        if len(old):
            changed = np.concatenate([right.codes[old], codes]), np.concatenate([right.values[old], values])
        lowest = LOWEST
        if self._parked is not None:
            lowest = lowest_value(changed[0], right.neighbours(*changed) if self._forward else changed[1])
            self._wake(self._parked, lowest)
        right.drop(old)
        right.add(change, codes, values)
        return old, self._left.to_match_again(*changed, lowest, settled)

    def _wake(self, parked: ParkedLeftRows, lowest: int) -> None:
        """Hold the parked rows from this value up, with the matches that they have had so far."""
        for change in parked.pop_reaching(lowest):
            codes, values, _ = self._read(self._left, change.rows)
            matched, _ = self._right.match(codes, values)
            self._left.add(change, first_positions(len(codes)), codes, values, matched)

    def _revised(self, slots: Array, outdated: Array, removed: Array, settled: int) -> list[Change]:
        """Match held rows again, and pass on those that have another match or have become final."""
        left = self._left
        codes, values = take(left.codes, slots), take(left.values, slots)
        matched, found = self._right.match(codes, values)
        deadlines = self._deadlines(codes, values, matched, found)
        slots, matched, final = left.revise(slots, matched, deadlines, outdated, settled)
        if not (len(slots) or len(removed)):
            return []
        rows, ids = self._joined(left.rows.store.take(slots), matched), take(left.rows.slots.ids, slots)
        left.drop(slots[final])
        return [Change(rows, ids, final, removed)]

    def _arrived(self, change: Change, codes: Array, values: Array, settled: int) -> Change:
        """Match new rows, and keep those that are not final at once."""
        matched, found = self._right.match(codes, values)
        deadlines = self._deadlines(codes, values, matched, found)
        final: Array | bool = False
        if deadlines is not None:
            final = deadlines <= settled
            if settled < HIGHEST and not change.is_all_final:
                final &= change.final
        if self._parked is None or not self._parked.try_push(change, codes, values):
            held = first_positions(len(codes)) if isinstance(final, bool) else positions(~final)
            self._left.add(change, held, codes, values, matched, deadlines)
        return change.with_final(final).with_rows(self._joined(change.rows, matched))

    def _deadlines(self, codes: Array, values: Array, matched: Array, found: Array) -> Array | None:
        """How far the right table must have settled for each match to be final, or None if no match ever is."""
        as_of = self._spec.match
        if self._match_is_final:  # such a join is settled through `LOWEST`, and never further
            return (matched == 0) + np.int64(LOWEST)  # type: ignore[no-any-return]
        if as_of is None or self.kind is Kind.CHANGES:
            return None
        deadlines = np.minimum(as_of.last_match_of(values), found) if self._forward else values
        return np.where(codes, deadlines, -HIGHEST) if has_zero(codes) else deadlines

    def _joined(self, rows: Batch, matched: Array) -> Batch:
        joins = self._spec.joins
        joined = self._right.rows.store.take(matched, joins.values(), or_null=has_zero(matched))
        return rows.beside({new: joined.column(old) for new, old in joins.items()})

    def _prune(self, horizon: Horizon, tick: Tick, settled: int) -> None:
        """Drop the right rows that no left row at or past the horizon can match."""
        left, right, as_of = self._left, self._right, self._spec.match
        assert as_of is not None
        waiting = left.rows.slots.in_use()
        may_return = waiting[~left.is_final[waiting] & (left.codes[waiting] > 0)]
        limit = horizon.advance(tick, int(left.values[may_return].min(initial=settled)))
        # Looking back, each key's last row before the limit can still match, unless it is too far.
        reach = LOWEST if as_of.tolerance is None else max(limit - int(as_of.tolerance), LOWEST)
        right.drop_before(limit, limit if self._forward else reach)
        self._prune_at = 2 * len(right.rows) + _PRUNED_FROM_ROWS
