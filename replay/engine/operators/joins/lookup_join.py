"""`natural_join` against a plain frame."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change
from replay.engine.jit import Array, grown, has_zero, positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.rows.source import SourceNode
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import take
from replay.engine.state.groups import GroupFinder
from replay.engine.state.store import RowStore
from replay.errors import QueryError


def duplicate_key_error(row: Batch, keys: Sequence[str]) -> QueryError:
    key = ", ".join(f"{name}={row.series(name).item()!r}" for name in keys) or "(no key columns)"
    return QueryError(
        f"natural_join needs one right row per key, but there are several for {key}. Keep one of each first:"
        " last_by(...) on a live table, or unique(...) on a frame."
    )


def described(frame: pl.DataFrame) -> Node:
    """A node that never runs, and only stands for the frame while a join is checked."""
    return SourceNode("frame", frame.schema, None, lambda _: None)


class LookupJoin(Node):
    def __init__(self, label: str, left: Node, frame: pl.DataFrame, spec: JoinSpec) -> None:
        super().__init__(label, left)
        self.declare(
            schema=left.schema | spec.added,
            kind=left.kind,
            order=left.order,
            time_column=left.time_column,
            clocks=left.clocks,
            bar_ends=spec.bar_ends,
            timed_by=[left],
            backlog=None,
            is_history=left.is_history,
            lineage=Lineage(unchanged(left.schema), keys=None, ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=True,
            path="a lookup by key",
        )
        self._keys = spec.left_keys
        right = Batch.of_frame(frame)
        right_codes, size = right.codes(spec.right_keys), self._keys.space.size
        codes, first, last = GroupFinder().ends(right_codes, size)
        if len(codes) < right.length:
            raise duplicate_key_error(
                right.take(first[positions(first != last)[:1]], frame.columns), spec.right_key_names
            )
        self._store = RowStore(spec.added)
        self._store.reserve(size)
        for name, original in spec.joins.items():
            self._store.columns[name].put(codes, right.column(original), first)
        self._slot_of_code = np.zeros(size, np.int32)
        self._slot_of_code[codes] = codes
        self._keys.space.users.append(self)

    def keys_in_use(self) -> Array:
        return positions(self._slot_of_code)

    def compute(self, tick: Tick) -> Change:
        change = self.incoming
        self._keys.space.begin_cycle(tick.clock)
        codes = change.rows.codes(self._keys)
        self._slot_of_code = grown(self._slot_of_code, self._keys.space.size)
        slots = take(self._slot_of_code, codes)
        return change.with_rows(change.rows.beside(self._store.take(slots, or_null=has_zero(slots)).added))
