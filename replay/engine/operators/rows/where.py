"""Keeps the rows for which every condition is true. A null condition is not true."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind, RowCounter
from replay.engine.inputs import calls_python
from replay.engine.jit import positions
from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node, Tick
from replay.engine.rows.row_wise import RowWise


class Where(Node):
    def __init__(self, label: str, parent: Node, conditions: Sequence[pl.Expr]) -> None:
        super().__init__(label, parent)
        condition = reduce(operator.and_, conditions) if conditions else pl.lit(True)
        self._condition = RowWise([condition.alias("passes")], parent.visible)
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
        is_kept = self._condition.passes(change.rows)
        if self.kind is Kind.APPENDS:
            return self._counter.appended(change.rows.take(positions(is_kept), self.schema), tick.is_history)
        kept = change.take(positions(is_kept), self.schema)
        kept.removed = np.concatenate([change.removed, change.ids[~is_kept]])
        return kept
