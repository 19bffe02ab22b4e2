"""Keeps the rows for which every condition is true. A null condition is not true."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter
from replay.engine.inputs import calls_python
from replay.engine.jit import positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch


class Where(Node):
    def __init__(self, label: str, parent: Node, conditions: Sequence[pl.Expr]) -> None:
        super().__init__(label, parent)
        self._condition = conditions[0] if len(conditions) == 1 else pl.all_horizontal(*conditions, True)
        self._counter = RowCounter()
        appends = parent.kind is Kind.APPENDS
        self.declare(
            schema=parent.schema,
            kind=parent.kind,
            order=parent.order,
            time_column=parent.time_column,
            clocks=parent.clocks,
            bar_ends=parent.bar_ends,
            timed_by=[parent],
            backlog=None,
            is_history=self._counter.is_history if appends else parent.is_history,
            lineage=Lineage(unchanged(parent.schema), keys=None, ids=Ids.RENUMBERED if appends else Ids.KEPT),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=not calls_python(conditions),
            path="row by row",
        )

    def compute(self, tick: Tick) -> Change | None:
        change = self.incoming
        if self.kind is Kind.APPENDS:
            if self.order.keys:
                frame = change.rows.frame().filter(self._passes(change.rows))
            else:
                frame = self.evaluated(change.rows, lambda frame: frame.filter(self._condition))
            return self._counter.appended(Batch.of_frame(frame), tick.is_history)
        passes = self._passes(change.rows).to_numpy()
        kept = change.take(positions(passes), self.schema)
        kept.removed = np.concatenate([change.removed, change.ids[~passes]])
        return kept

    def _passes(self, rows: Batch) -> pl.Series:
        passes = self._condition.fill_null(False)
        return self.evaluated(rows, lambda frame: frame.with_columns(passes=passes))["passes"]
