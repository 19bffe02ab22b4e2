"""The rows that other systems have been sent and have yet to confirm, as the loop sees them.

All waiting for them is done between cycles, where a run can be paused, stopped or interrupted.
"""

from array import array
from collections import deque
from dataclasses import dataclass

import numpy as np

from replay.clock.timer import Stopwatch, Timer
from replay.engine.jit import Array
from replay.measure.statistics import NO_LAG, Others, StatisticsLog
from replay.outputs.outlets import SendingOutlet
from replay.outputs.sending import Parcel
from replay.run.interrupts import Interrupts

_LOOK_EVERY_NS = 2_000_000
"""While waiting for one sender, how often to look at the others."""


@dataclass(slots=True)
class _Cycle:
    number: int
    parcels: list[tuple[SendingOutlet, Parcel]]
    lag: int
    """As far as it is known."""
    due_at: int
    """When its oldest row was due, on the stopwatch."""


class InFlight:
    def __init__(
        self,
        outlets: list[SendingOutlet],
        log: StatisticsLog,
        timer: Timer,
        stopwatch: Stopwatch,
        interrupts: Interrupts,
    ) -> None:
        self.outlets = outlets
        self.waits_ns = array("q")
        """For each cycle, the part of its time that went to waiting for room."""
        self._log, self._now, self._stopwatch, self._interrupts = log, timer.monotonic_ns, stopwatch, interrupts
        self._cycles: deque[_Cycle] = deque()
        self._waited: dict[SendingOutlet, int] = {}
        self._zero, self._was_paused = stopwatch.zero, False
        self.lag = 0
        """In a paced run, the longest lag that rows still unconfirmed are known to have."""

    @property
    def is_empty(self) -> bool:
        return not (self._cycles or any(outlet.sender.pending for outlet in self.outlets))

    @property
    def cycles_confirmed(self) -> int:
        """So many of the first cycles have their final lag and service times."""
        return self._cycles[0].number if self._cycles else self._log.cycles

    @property
    def is_behind(self) -> bool:
        return any(outlet.sender.is_behind for outlet in self.outlets)

    def open(self) -> None:
        """Connect, or go on after a failure. That is no part of the run's time."""
        for outlet in self.outlets:
            if not outlet.sender.is_open:
                with self._stopwatch.held(), outlet.blamed():
                    outlet.sender.open(self._check_for_interrupt)

    def _check_for_interrupt(self) -> None:
        if self._interrupts.is_pending:
            raise KeyboardInterrupt

    def collect(self) -> None:
        """Take in confirmations, and correct the lag of their cycles."""
        for outlet in self.outlets:
            with outlet.blamed():
                outlet.sender.collect()
        cycles, self.lag = self._cycles, 0
        self._was_paused |= bool(cycles) and self._zero != self._stopwatch.zero
        while cycles:
            cycle = cycles[0]
            if cycle.lag != NO_LAG:
                latest = max(outlet.sender.unfinished_at(parcel) for outlet, parcel in cycle.parcels)
                cycle.lag = max(cycle.lag, latest - self._stopwatch.zero - cycle.due_at)
                self._log.amend_lag(cycle.number, cycle.lag)
            if any(parcel.payload is not None for _, parcel in cycle.parcels):
                self.lag = max(cycle.lag, 0)
                if cycles[-1].lag != NO_LAG:  # what a display shows; its own confirmation will correct it
                    self._log.amend_lag(cycles[-1].number, max(cycles[-1].lag, self.lag))
                return
            for outlet, parcel in cycles.popleft().parcels:
                outlet.service_ns[cycle.number] = parcel.service_ns

    def wait(self, nanos: int, *, is_charged: bool = True) -> None:
        """Wait for any confirmation. If it `is_charged`, the time goes to the next cycle."""
        busy = [outlet for outlet in self.outlets if outlet.sender.pending]
        if busy:
            outlet, began = min(busy, key=lambda each: each.sender.pending[0].sent_at), self._now()
            outlet.sender.wait(nanos if len(busy) == 1 else min(nanos, _LOOK_EVERY_NS))
            self.collect()
            if is_charged:
                self._waited[outlet] = self._waited.get(outlet, 0) + self._now() - began

    def is_full(self, target_ns: int | None) -> bool:
        return any(outlet.sender.is_full(target_ns) for outlet in self.outlets)

    def _take_wait(self) -> int:
        """The time waited since the last call, which goes into the profile."""
        waited, self._waited = self._waited, {}
        for outlet, nanos in waited.items():
            outlet.nanos += nanos
            outlet.last_nanos += nanos
        return sum(waited.values())

    def cycle_ended(self, lag: int, elapsed: int, target_ns: int) -> tuple[int, int, int]:
        """Take note of what the cycle sent.

        Returns the lag to show for now, the wait before the cycle, and what its rows should cost the other side.
        """
        number, waited_ns, parcels, expected = self._log.cycles, self._take_wait(), [], 0.0
        _set(self.waits_ns, number, waited_ns)
        for outlet in self.outlets:
            sent, rows = outlet.take_sent()
            parcels += [(outlet, parcel) for parcel in sent]
            _set(outlet.cycle_rows, number, rows)
            _set(outlet.service_ns, number, round(rows * outlet.sender.row_ns))
            expected = max(expected, rows * outlet.sender.planned_row_ns(target_ns))
        if parcels:
            self._zero = self._stopwatch.zero
            self._cycles.append(_Cycle(number, parcels, lag, elapsed - lag))
        return max(lag, self.lag) if parcels and lag != NO_LAG else lag, waited_ns, round(expected)

    def last_cycle_ended(self) -> int:
        """Returns the wait for the last confirmation."""
        self.waits_ns[-1] += (waited_ns := self._take_wait())
        return waited_ns

    def end_input(self) -> None:
        for outlet in self.outlets:
            outlet.sender.end_input()

    def finish(self) -> None:
        """Let the other sides end, once they have confirmed everything."""
        for outlet in self.outlets:
            with self._stopwatch.held(), outlet.blamed():
                self._interrupts.guarded(lambda sender: sender.finish(), outlet.sender)

    def close(self) -> None:
        for outlet in self.outlets:
            outlet.sender.close()

    def others(self) -> Others | None:
        """What a forecast needs."""
        if not self.outlets:
            return None
        each_service = [_busy_ns(outlet, self._log.cycles) for outlet in self.outlets]
        service = np.max(each_service, axis=0, initial=0)
        busiest = max(self.outlets, key=lambda outlet: outlet.sender.busy_ns)
        commits = [each.sender.commits for each in self.outlets if each.sender.commits is not None]
        is_measured = all(each.is_measured for each in commits)
        return Others(
            _padded(self.waits_ns, self._log.cycles),
            service,
            busiest.label,
            is_measured,
            self._was_paused,
            next((each.label for each in self.outlets if each.sender.is_silent and not self._log.is_complete), None),
            self.notes(),
        )

    def notes(self) -> list[str]:
        return [note for outlet in self.outlets for note in outlet.sender.notes()]


def _set(by_cycle: array[int], cycle: int, value: int) -> None:
    """An outlet may have been added during the run."""
    by_cycle.extend([0] * (cycle - len(by_cycle)))
    by_cycle.append(value)


def _busy_ns(outlet: SendingOutlet, cycles: int) -> Array:
    if (commits := outlet.sender.commits) is not None and commits.count:  # early estimates knew less than this
        return _padded(outlet.cycle_rows, cycles) * commits.row_ns
    return _padded(outlet.service_ns, cycles) - outlet.sender.delay_ns


def _padded(by_cycle: array[int], cycles: int) -> Array:
    return np.pad(np.array(by_cycle[:cycles], np.int64), (0, max(cycles - len(by_cycle), 0)))
