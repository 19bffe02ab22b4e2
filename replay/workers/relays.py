"""Rows that workers send to other systems. To the driver's loop, all workers' senders of one outlet are one sender.

A cycle's rows are confirmed when those of every worker are. Times travel as offsets from the start of a call, since
each machine has its own clock.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from replay.outputs.commits import Commits
from replay.outputs.outlets import SendingOutlet
from replay.outputs.sending import Parcel, Sender
from replay.times.durations import MAX_NANOS


class Consumer(NamedTuple):
    """What one worker has learnt from the commits that passed its own rows."""

    row_ns: float
    is_measured: bool
    commits: int
    interval_ns: int
    window: float
    unfinished_at: int | None
    """Of its oldest pending parcel."""


class SenderStatus(NamedTuple):
    """Of one worker's sender, since the last call."""

    rows: int
    """Those of the cycle, also if the outlet is muted."""
    sent: list[tuple[int, int]]
    """When the cycle's parcel was sent, if there was one, and its bytes."""
    done_at: list[int]
    confirmed: int
    consumer: Consumer | None


def status_of(outlet: SendingOutlet, called: int, target_ns: int) -> SenderStatus:
    sender, (parcels, rows), consumer = outlet.sender, outlet.take_sent(), None
    with outlet.blamed():
        done = sender.collect() if sender.is_open else []
    if (commits := sender.commits) is not None and sender.sent:
        oldest = sender.pending[0] if sender.pending else None
        window = commits.window(sender.now() - oldest.sent_at if oldest else 0, target_ns)
        unfinished_at = None if oldest is None else sender.unfinished_at(oldest) - called
        consumer = Consumer(
            commits.row_ns, commits.is_measured, commits.count, commits.interval_ns, window, unfinished_at
        )
    sent = [(parcel.sent_at - called, parcel.size) for parcel in parcels]
    return SenderStatus(rows, sent, [(parcel.done_at or 0) - called for parcel in done], sender.confirmed, consumer)


class _RelayedCommits(Commits):
    """Each worker measures the rate at which its own rows are consumed, and those rates add up."""

    _window, _interval_ns = math.inf, 0
    oldest_unfinished_at = 0

    def take_in(self, consumers: Sequence[Consumer]) -> None:
        if consumers:
            rate = sum(1 / max(each.row_ns, 1) for each in consumers)
            self.row_ns, self.is_measured = 1 / rate if rate else math.inf, any(each.is_measured for each in consumers)
            most_seen = max(consumers, key=lambda each: each.commits)
            self.count, self._interval_ns = most_seen.commits, most_seen.interval_ns
            self._window = sum(each.window for each in consumers)

    @property
    def interval_ns(self) -> int:
        return self._interval_ns or super().interval_ns

    def sent(self, parcel: Parcel) -> None:
        pass

    def unfinished_at(self, parcel: Parcel, now: int) -> int:
        return self.oldest_unfinished_at

    def window(self, waited_ns: int, target_ns: int) -> float:
        return self._window if self._window < math.inf else super().window(waited_ns, target_ns)


class Relay(Sender):
    def __init__(self, outlet: SendingOutlet, workers: int, call: Callable[..., object]) -> None:
        """Takes the place of the outlet's sender. `call` calls a method of that sender on every worker."""
        super().__init__(outlet.sender.name, outlet.sender.now, MAX_NANOS)  # each worker has its own timeout
        self.commits = None if outlet.sender.commits is None else _RelayedCommits()
        self._outlet, self._call, outlet.sender = outlet, call, self
        self._awaited: list[deque[Parcel]] = [deque() for _ in range(workers)]
        self._workers_left: Counter[Parcel] = Counter()
        self._latest: dict[Parcel, int] = {}
        """When the workers that have confirmed their part of a parcel were done."""
        self._confirmed = 0

    def take_in(self, statuses: Sequence[SenderStatus], called: int) -> None:
        parcel = None
        if sent := [each for one in statuses for each in one.sent]:
            parcel = self.send(True, sum(each.rows for each in statuses), sum(size for _, size in sent))
            parcel.sent_at = called + min(at for at, _ in sent)
        self._outlet.note(sum(each.rows for each in statuses), parcel)
        for awaited, each in zip(self._awaited, statuses, strict=True):
            if parcel is not None and each.sent:
                awaited.append(parcel)
                self._workers_left[parcel] += 1
        for awaited, each in zip(self._awaited, statuses, strict=True):
            for at in each.done_at:
                self._confirm(awaited.popleft(), called + at)
        self._confirmed = sum(each.confirmed for each in statuses)
        if isinstance(self.commits, _RelayedCommits):
            self.commits.take_in([each.consumer for each in statuses if each.consumer])
            oldest = next((each for each in self.pending if each.done_at is None), None)
            times = [
                called + (each.consumer.unfinished_at or 0)
                for awaited, each in zip(self._awaited, statuses, strict=True)
                if awaited and awaited[0] is oldest and each.consumer
            ]
            self.commits.oldest_unfinished_at = max(times, default=0)

    def _confirm(self, parcel: Parcel, at: int) -> None:
        self._latest[parcel] = max(self._latest.get(parcel, at), at)
        self._workers_left[parcel] -= 1
        if not self._workers_left[parcel]:
            parcel.done_at = self._latest.pop(parcel)
            del self._workers_left[parcel]

    def _connect(self, check: Callable[[], None]) -> None:
        self._call("open")

    def _transmit(self, parcel: Parcel) -> None:
        pass

    def _poll(self) -> None:
        self.confirmed = self._confirmed

    def wait(self, nanos: int) -> None:
        self._call("wait", nanos)

    def end_input(self) -> None:
        self._call("end_input")

    def finish(self) -> None:
        self._call("finish")
        self.close()
