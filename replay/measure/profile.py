"""Where the cycles' time went. Totals are exact; the detail over time takes constant memory."""

import heapq
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal

import polars as pl

from replay.engine.node import Node
from replay.engine.profiled import Profiled
from replay.errors import SettingError, short_repr
from replay.outputs.formats import to_pandas

if TYPE_CHECKING:
    import pandas as pd

Detail = Literal["total", "time", "slowest"]
SLOTS = 1000
SLOWEST_KEPT = 20


class Profile:
    """Each slot holds running totals as of its end. When the slots run out, pairs merge and cover twice the time."""

    def __init__(self, steps: Callable[[], Iterable[Profiled]]) -> None:
        self._steps = steps
        self.cycle_nanos = 0
        self._slot_nanos = 10_000_000
        self._slots: list[tuple[int, int, int, list[int]]] = []
        self._slot_ends_at = 0
        self._slowest: list[tuple[int, int, int, list[int]]] = []
        self._slow_from = -1
        self._known: dict[Profiled, None] = {}
        self._latest = (0, 0, 0)

    def record(self, cycles: int, clock: int, nanos: int, elapsed: int) -> None:
        self.cycle_nanos += nanos
        if elapsed >= self._slot_ends_at:
            self._open_slot(elapsed)
        self._latest = (elapsed, cycles, clock)
        if nanos > self._slow_from:
            heapq.heappush(self._slowest, (nanos, cycles - 1, clock, [step.last_nanos for step in self._all()]))
            if len(self._slowest) > SLOWEST_KEPT:
                heapq.heappop(self._slowest)
                self._slow_from = self._slowest[0][0]

    def _all(self) -> list[Profiled]:
        """The steps in the order first seen, so that one added mid-run shifts no stored figure."""
        self._known.update(dict.fromkeys(self._steps()))
        return list(self._known)

    def _open_slot(self, elapsed: int) -> None:
        if self._latest[1]:
            self._slots.append((*self._latest, [step.nanos - step.last_nanos for step in self._all()]))
        while elapsed >= SLOTS * self._slot_nanos:
            self._slot_nanos *= 2
            self._slots = list({slot[0] // self._slot_nanos: slot for slot in self._slots}.values())
        if self._slots and self._slots[-1][0] // self._slot_nanos == elapsed // self._slot_nanos:
            self._slots.pop()
        self._slot_ends_at = (elapsed // self._slot_nanos + 1) * self._slot_nanos

    def frame(self, detail: Detail, zone: str | None) -> "pd.DataFrame":
        if detail not in ("total", "time", "slowest"):
            raise SettingError(f"detail must be 'total', 'time' or 'slowest', not {short_repr(detail)}.")
        if detail == "total":
            return to_pandas(self._totals())
        steps, rows = self._all(), []
        if detail == "slowest":
            for nanos, cycle, clock, spent in sorted(self._slowest, reverse=True):
                rows += [(cycle, clock, nanos, *entry) for entry in self._named(steps, spent)]
        else:
            before = [0] * len(steps)
            latest = [(*self._latest, [step.nanos for step in steps])] if self._latest[1] else []
            for elapsed, cycles, clock, totals in [*self._slots, *latest]:
                spent = [total - earlier for total, earlier in zip(totals, before, strict=False)]
                before[: len(totals)] = totals
                rows += [(cycles - 1, clock, elapsed, *entry) for entry in self._named(steps, spent)]
        columns = {
            "Cycle": pl.Int64,
            "DataTimestamp": pl.Int64,
            "CycleNanos" if detail == "slowest" else "ElapsedNanos": pl.Int64,
            "Step": pl.Int64,
            "Label": pl.String,
            "Nanos": pl.Int64,
        }
        return to_pandas(pl.DataFrame(rows, columns, orient="row").cast({"DataTimestamp": pl.Datetime("ns", zone)}))

    @staticmethod
    def _named(steps: list[Profiled], spent: list[int]) -> list[tuple[int, str, int]]:
        return [(number, steps[number].label, nanos) for number, nanos in enumerate(spent)]

    def _totals(self) -> pl.DataFrame:
        rows = [
            (
                number,
                step.label,
                step.origin.place,
                step.origin.code,
                step.calls,
                step.rows_in,
                step.rows_out if isinstance(step, Node) else None,
                step.nanos,
                step.nanos / self.cycle_nanos if self.cycle_nanos else 0.0,
                step.state_bytes(),
            )
            for number, step in enumerate(self._all())
        ]
        columns = {"Step": pl.Int64, "Label": pl.String, "Line": pl.String, "Code": pl.String}
        columns |= dict.fromkeys(["Calls", "RowsIn", "RowsOut", "Nanos"], pl.Int64)
        frame = pl.DataFrame(rows, columns | {"Share": pl.Float64, "StateBytes": pl.Int64}, orient="row")
        return frame.sort("Nanos", descending=True, maintain_order=True)
