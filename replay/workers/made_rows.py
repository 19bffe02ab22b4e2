"""Ranks the rows that an operator makes up, which no worker can do alone.

Each worker reports what caused its rows. The driver puts all the causes in order, and sends their places back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from replay.engine.jit import NO_INTS, Array
from replay.engine.node import Node, Tick
from replay.engine.operators.process.dispatch import Process
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import HIDDEN
from replay.outputs.history import History
from replay.times.ticks import nanos_per_tick
from replay.workers.logs import IntLog
from replay.workers.ordering import ordering, places

type RanksOf = Callable[[Node, Array], list[Array]]
_PLACE, _FIRST_TIME, _FIRST_PLACE = HIDDEN + "place", HIDDEN + "first time", HIDDEN + "first place"
_TIMER = 2**31
"""Stands for a timer's table. It is after every real one, as timers fire after the rows of their time."""


class Calls:
    """For `process`. Handlers are called in the order of their rows, and timers in that of the calls that set them."""

    def __init__(self, process: Process) -> None:
        self._process, self._context = process, process.trace()
        self._calls = IntLog(3)
        """Each call's time and table, and the id of its row or the call that set its timer."""
        self._emitters = {name: IntLog(1) for name in self._context.emitters}
        self._sort_columns = [[pl.DataFrame(schema=parent.hidden)] for parent in process.parents]
        self.histories: list[History] = []
        self.places = NO_INTS

    def note_cycle(self) -> None:
        context = self._context
        given, context.given = context.given, {}
        if not context.calls:
            return
        times, turns = np.array(context.calls).reshape(-1, 2).T
        tables, causes, handled = np.full(len(times), _TIMER), ~turns, np.flatnonzero(turns >= 0)
        if len(handled):
            rows = np.concatenate([each for _, each in given.values()]).argsort(kind="stable")[turns[handled]]
            for number, (change, _) in given.items():
                is_own, hidden = (rows >= 0) & (rows < change.rows.length), self._process.parents[number].hidden
                causing = change.take(rows[is_own].astype(np.int32), hidden)
                tables[handled[is_own]], causes[handled[is_own]] = number, causing.ids
                self._sort_columns[number] += [causing.rows.frame()] if hidden else []
                rows -= change.rows.length
        self._calls.add(times, tables, causes)
        context.calls.clear()
        for name, emitters in context.emitters.items():
            self._emitters[name].add(np.array(emitters))
            emitters.clear()

    def report(self, ranks_of: RanksOf) -> tuple[Array, list[pl.DataFrame]]:
        _, tables, causes = calls = self._calls.columns()
        return calls, [
            ordering(parent, Batch.of_frame(pl.concat(sorts)), ranks_of(parent, causes[tables == number]))
            for number, (parent, sorts) in enumerate(zip(self._process.parents, self._sort_columns, strict=True))
        ]

    @staticmethod
    def placed(process: Node, reports: Sequence[tuple[Array, list[pl.DataFrame]]]) -> list[Array]:
        counts = [calls.shape[1] for calls, _ in reports]
        times, tables, causes = np.hstack([calls for calls, _ in reports])
        starts, rows = np.cumsum([0, *counts[:-1]]), np.zeros(len(times), np.int64)
        for number, parent in enumerate(process.parents):
            rows[tables == number] = np.concatenate(places(parent, [each[number] for _, each in reports]))
        setters = np.where(tables == _TIMER, causes + starts.repeat(counts), np.arange(len(times)))
        ranks = _dense_ranks(times, tables, rows)
        while True:  # each round looks twice as far back along the chains of timers that set timers
            ranks = _dense_ranks(ranks, ranks[setters])
            if ranks.max(initial=-1) + 1 == len(ranks) or (setters == setters[setters]).all():
                return np.split(ranks, starts[1:])
            setters = setters[setters]

    def ranks(self, output: Node, ids: Array, tick: Tick) -> list[Array]:
        return [self.places[self._emitters[output.label].columns(ids)[0]], ids]


def _dense_ranks(*columns: Array) -> Array:
    frame = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
    ranks: Array = frame.to_struct().rank("dense").cast(pl.Int64).to_numpy() - 1
    return ranks


class FilledBars:
    """For `bars(fill=True)`. Its rows stand by time, and then in the order of their keys' first bars."""

    def __init__(self, fill: Node) -> None:
        self._bars = fill.parents[0]
        self.histories = [History(self._bars, None), History(fill, None)]
        self.places = NO_INTS

    def note_cycle(self) -> None:
        pass

    def report(self, ranks_of: RanksOf) -> pl.DataFrame:
        bars = self.histories[0].contents().as_change()
        return ordering(self._bars, bars.rows, ranks_of(self._bars, bars.ids))

    @staticmethod
    def placed(fill: Node, reports: Sequence[pl.DataFrame]) -> list[Array]:
        return places(fill.parents[0], reports)

    def ranks(self, fill: Node, ids: Array, tick: Tick) -> list[Array]:
        time, keys = fill.time_column or "", [name for (name,) in fill.lineage.keys or ()]
        real, filled = (history.contents().as_change() for history in self.histories)
        bars = real.rows.frame().select(time, *keys).with_columns(pl.Series(_PLACE, self.places))
        firsts = bars.sort(time, _PLACE, nulls_last=True).unique(keys, keep="first", maintain_order=True)
        firsts = firsts.cast({time: pl.Int64}).rename({time: _FIRST_TIME, _PLACE: _FIRST_PLACE})
        rows = filled.rows.frame().select(time, *keys)[filled.ids.searchsorted(ids)]
        left: dict[str, Any] = {"how": "left", "nulls_equal": True, "maintain_order": "left"}
        rows = rows.join(firsts, keys, **left).join(bars, [time, *keys], **left)
        # Bars that are ahead of the clock's bucket, or have no time, are not filled and keep their own order.
        ticks = rows[time].to_physical().fill_null(np.iinfo(np.int64).max).to_numpy()
        is_alone = ticks > self._bars.grid.edges(1, np.array([tick.clock // nanos_per_tick(fill.schema[time])]))  # type: ignore[attr-defined]
        first_times, first_places, own = (
            rows[name].fill_null(0).to_numpy() for name in (_FIRST_TIME, _FIRST_PLACE, _PLACE)
        )
        return [ticks, np.where(is_alone, 0, first_times), np.where(is_alone, own, first_places)]
