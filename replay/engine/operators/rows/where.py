"""Keeps the rows for which every condition is true. A null condition is not true."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import positions
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch


class Where(Node):
    is_stateless = True

    def __init__(self, label: str, parent: Node, conditions: Sequence[pl.Expr]) -> None:
        super().__init__(label, parent)
        self._condition = conditions[0] if len(conditions) == 1 else pl.all_horizontal(*conditions, True)
        self._kept = 0

    def step(self, tick: Tick) -> Change | None:
        change = self.incoming
        if self.kind is Kind.APPENDS:
            if self.order.keys:
                frame = change.rows.frame().filter(self._passes(change.rows))
            else:
                frame = self.evaluated(change.rows, lambda frame: frame.filter(self._condition))
            rows = Batch.of_frame(frame)
            self._kept += rows.length
            return Change(rows, self._kept - rows.length) if rows.length else None
        passes = self._passes(change.rows).to_numpy()
        kept = change.take(positions(passes), self.schema)
        kept.removed = np.concatenate([change.removed, change.ids[~passes]])
        return kept

    def _passes(self, rows: Batch) -> pl.Series:
        passes = self._condition.fill_null(False)
        return self.evaluated(rows, lambda frame: frame.with_columns(passes=passes))["passes"]
