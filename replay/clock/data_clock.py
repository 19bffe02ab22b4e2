"""The one data clock: where it starts, where it stops, and where it goes next."""

import logging
from collections.abc import Callable, Sequence

from replay.clock.cost import CostModel
from replay.clock.pacing import Pacer
from replay.clock.timer import Stopwatch
from replay.clock.tuning import RULES, Event, StepBounds, Upcoming
from replay.engine.jit import Array
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY, format_duration

_STRAY_GAP_NS = 5 * 365 * NANOS_PER_DAY
_STRAY_GAP_STEPS = 10_000
_LONG_REPLAY_NS = 365 * NANOS_PER_DAY
"""Beyond this, stepping through the empty stretches an hour at a time would take many thousands of cycles."""


def is_stray_gap(gap_ns: int, longest_step: float) -> bool:
    """Whether a stretch with no rows is so long that only a wrong timestamp can explain it."""
    return gap_ns > max(_STRAY_GAP_NS, _STRAY_GAP_STEPS * longest_step)


class DataClock:
    def __init__(
        self,
        tables: Sequence[Upcoming],
        origin: int,
        end: int,
        *,
        tuning: str,
        bounds: StepBounds,
        target_ns: int,
        skip_gaps: bool,
        alarms: Sequence[Callable[[], int]],
        stopwatch: Stopwatch,
        logger: logging.Logger,
    ) -> None:
        self.now = self.origin = origin
        self.end = self.stop_at = end
        """`stop_at` is a time, up to the end, that no step passes."""
        self.cost = CostModel(len(tables), target_ns)
        self.rule = RULES[tuning](tables, self.cost, bounds, target_ns, logger)
        self.speed: float | None = None
        self.pacer: Pacer | None = None
        self.planned = origin
        """Where the next cycle takes the clock. With a pacer it is a forecast."""
        self.may_stretch = False
        """Whether the longest step is only a default, which gives way in the gaps of a long replay."""
        self.stray_gaps: list[tuple[int, int]] = []
        self.jumped_ns = 0
        """The data time in stray gaps, which does not count as replayed."""
        self._tables, self._skip_gaps, self._stopwatch, self._logger = tables, skip_gaps, stopwatch, logger
        self._alarms = alarms
        self._looks_for_gaps = skip_gaps or end - origin > _LONG_REPLAY_NS
        self._base, self._has_stretched = origin, False
        self._cycles = self._rows = self._cycle_nanos = 0
        self._last_began = 0

    def set_speed(self, speed: float | None) -> None:
        anchor = self._last_began if self.pacer else self._stopwatch.elapsed()
        self.speed, self._last_began = speed, anchor
        self.pacer = None if speed is None else Pacer(speed, self.rule.target_ns, self.now, anchor)

    def plan(self) -> None:
        base, pacer = self.now, self.pacer
        if pacer is not None:
            step = pacer.due(max(pacer.next_cycle_at, self._stopwatch.elapsed())) - base
        else:
            step = self.rule.step(base, self.end - base)
        if self._looks_for_gaps and not isinstance(self.rule, Event):
            upcoming = self.next_row_ns()
            if upcoming > base + step and (self._skip_gaps or self._is_stray(upcoming - base)):
                base = upcoming
                step = 0 if pacer else self.rule.step(base, self.end - base)
            elif self.may_stretch and pacer is None and upcoming > base + max(step, self.rule.bounds.longest):
                step, self._has_stretched = upcoming - base, True
        stop_at = self.stop_at
        self._base, self.planned = (base, base + step) if base + step < stop_at else (min(base, stop_at), stop_at)

    def _is_stray(self, gap_ns: int) -> bool:
        return is_stray_gap(gap_ns, self.pacer.speed * self.pacer.period_ns if self.pacer else self.rule.bounds.longest)

    def wait_ns(self) -> int:
        """How long until the next cycle may begin."""
        return self.pacer.wait_ns(self._stopwatch.elapsed()) if self.pacer else 0

    def skip_wait(self, *, and_empty_cycles: bool) -> None:
        """Let the time until the next paced cycle, or the next that has rows, pass at once."""
        assert self.pacer is not None
        pacer, elapsed = self.pacer, self._stopwatch.elapsed()
        begins_at = pacer.next_cycle_at
        if and_empty_cycles and self._base == self.now:
            due_at = pacer.due_at(min(self.next_row_ns(), self.stop_at))
            if due_at > begins_at and due_at > elapsed:
                begins_at = pacer.deadline_after(due_at - 1)
        if begins_at > elapsed:
            pacer.let_pass(begins_at - elapsed)

    def next_row_ns(self) -> int:
        """When there is next work. In a paced run a timer counts, since it must fire on time with or without a row."""
        upcoming = min([table.next_ns for table in self._tables if table.next_ns is not None], default=self.end)
        return min(upcoming, *[alarm() for alarm in self._alarms]) if self._alarms and self.pacer else upcoming

    def advance(self) -> int:
        """Move to the time of the cycle that begins now."""
        if self._base != self.now and self._is_stray(self._base - self.now):
            self.note_stray_gap(self.now, self._base)
            self.jumped_ns += self._base - self.now
        if self.pacer is not None:
            self._last_began = elapsed = self._stopwatch.elapsed()
            self.pacer.skip_to(self._base, elapsed)
            self.pacer.cycle_began(elapsed)
            self.planned = min(self.pacer.due(elapsed), self.stop_at)
        self.now = self.planned
        return self.now

    def note_stray_gap(self, before: int, after: int) -> None:
        self.stray_gaps.append((before, after))
        self._logger.warning(
            "The data has a gap of %s, which points to stray timestamps. The clock does not step through it.",
            format_duration(after - before),
        )

    def observe(self, rows: Array, total_rows: int, nanos: int) -> None:
        self.cost.observe(rows, nanos)
        self.rule.observe(self.now - self._base, total_rows, nanos)
        self._cycles += 1
        self._rows += total_rows
        self._cycle_nanos += nanos

    def eta(self, elapsed: int, waited: int, waits: int) -> int:
        """The wall time left, from the rows that remain. `waited` went to reading files, and `waits` is yet to."""
        parts, span, between = self.cost.parts, self.end - self._base, elapsed - self._cycle_nanos - waited
        row_nanos = 0.0
        rows_left = 0
        for number, table in enumerate(self._tables, 1):
            row_nanos += parts[number] * table.rows_left
            rows_left += table.rows_left
        if self.pacer is not None:
            nanos = max(span / self.pacer.speed, row_nanos + waits)
        else:
            cycles = self.rule.cycles_left(span, row_nanos, rows_left, self._rows / self._cycles)
            if self._has_stretched:  # the rule counts the empty cycles too
                cycles = min(cycles, rows_left * self._cycles / (self._rows or 1))
            nanos = row_nanos + waits + parts[0] * (cycles if cycles > 1 else 1)
            if between > 0:  # planning, spilling and drawing grow with the rows or with the cycles
                by_cycles, by_rows = cycles / self._cycles, rows_left / (self._rows or 1)
                nanos += between * (by_cycles if by_cycles < by_rows else by_rows)
        return int(nanos) if nanos < MAX_NANOS else MAX_NANOS
