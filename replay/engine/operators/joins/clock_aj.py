"""`aj` on two clock columns: each left row has its match in the cycle that releases it."""

from replay.engine.change import Change
from replay.engine.node import Node, Tick
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.latest_rows import LatestRows, times_and_codes


class ClockAj(Node):
    def __init__(self, label: str, left: Node, right: Node, spec: JoinSpec) -> None:
        super().__init__(label, left, right)
        assert spec.match is not None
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
            lineage=spec.lineage,
            runs_every_cycle=False,
            can_retry=False,
            cost_follows_batch=True,
            path="tuned: one pass per cycle, one row per key",
        )
        self._keys, self._time, self._right = spec.left_keys, spec.match.left, LatestRows(right, spec)
        spec.left_keys.space.users.append(None if spec.match.tolerance is None else self._right)

    def compute(self, tick: Tick) -> Change | None:
        self._keys.space.begin_cycle(tick.clock)
        change = self.inputs[0].change
        picks = self._right.match(*times_and_codes(None if change is None else change.rows, self._time, self._keys))
        return None if change is None else change.with_rows(change.rows.beside(self._right.columns(picks)))
