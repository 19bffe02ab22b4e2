"""Works out when a consumer dealt with its rows, from commits that only say now and then where it stands.

A commit proves that the rows before it were done by then, and that the commit before did not have them. Within
those bounds the consumer is taken for a queue, with the highest cost per row that the commits allow.
"""

import math
from collections import deque
from collections.abc import Iterable

from replay.outputs.sending import Parcel
from replay.times.durations import NANOS_PER_SECOND, format_duration

_DEFAULT_INTERVAL_NS = 5 * NANOS_PER_SECOND
"""That of Kafka's clients. It stands in until commits have been seen."""
_TRANSIT_NS = 100_000_000
"""What a row may take to reach the consumer, and a commit to come to our notice."""
_SPAN_NS = NANOS_PER_SECOND
"""A rate is measured over at least so long, since the time of a commit is known only roughly."""
_FIRST_ROWS, _FIRST_ROWS_PER_SECOND, _GROWTH = 100, 2000, 4
"""Until the rate is measured, the window grows with the wait, or to a multiple of the last commit's rows."""
_RESERVE = 1.25
"""The window holds this many times the work that lasts until the next commit."""


class Commits:
    """What is known of one consumer. It may serve one sender after another."""

    def __init__(self) -> None:
        self.row_ns = math.inf
        self.is_measured = False
        """Whether the consumer was seen working off a backlog. Until then `row_ns` is only an upper bound."""
        self.first_rows_per_second: float = _FIRST_ROWS_PER_SECOND
        """The rate at which a tuned run sends until it knows better."""
        self.count = 0
        self._gaps: deque[int] = deque(maxlen=8)
        self.cadence_ns = self._last_wait_ns = 0
        self.begin()

    def begin(self) -> None:
        """Count rows from 0 again."""
        self._anchors: deque[tuple[int, int]] = deque()
        """Times before which the rows from a number on had not been begun: those of earlier commits."""
        self._standing: tuple[Parcel, int] | None = None
        """The first parcel that the last commit left unfinished, and that commit's time, if there was a backlog."""
        self._free_at = self._done = self.last_rows = 0
        self._recent: deque[Parcel] = deque()

    @property
    def interval_ns(self) -> int:
        """How long finished work may go uncommitted. One long wait is a stall; two in a row are the cadence."""
        if self.count < 2:
            return min(self._last_wait_ns or _DEFAULT_INTERVAL_NS, _DEFAULT_INTERVAL_NS)
        return min([self.cadence_ns, *self._gaps])

    @property
    def is_known(self) -> bool:
        """Whether both its rate and its cadence have been seen. The wait for a first commit is only part of one."""
        return self.is_measured and self.count >= 3

    def sent(self, parcel: Parcel) -> None:
        self._recent.append(parcel)

    def observe(self, at: int, done: int, oldest: Parcel, standing: Parcel | None, since: int | None) -> None:
        """Take in a commit, which brings the rows done up to `done`.

        `oldest` is the first parcel that it touches, and `standing` the first that it leaves unfinished. `since` is
        when the same consumer committed before.
        """
        wait = at - max(oldest.sent_at, since or 0)
        self.cadence_ns, self._last_wait_ns = max(self.cadence_ns, min(wait, self._last_wait_ns)), wait
        self._gaps.extend([] if since is None else [at - since])
        self.count, self.last_rows, self._done = self.count + 1, done - self._done, done
        anchors = self._anchors_at(at, done)
        bound, span = min(((at - time) / (done - rows), at - time) for time, rows in anchors)
        is_behind = standing is not None and at - standing.sent_at > _TRANSIT_NS
        is_overdue = at - max(time + (done + 1 - rows) * self.row_ns for time, rows in anchors) > _TRANSIT_NS
        self.row_ns = bound if is_behind and is_overdue else min(self.row_ns, bound)
        self.is_measured |= is_behind and span >= _SPAN_NS
        self._standing = (standing, at) if standing is not None and is_behind else None
        self._anchors.append((at, done))

    def _anchors_at(self, at: int, done: int) -> list[tuple[int, int]]:
        anchors, recent = self._anchors, self._recent
        while len(anchors) > 1 and at - anchors[1][0] >= _SPAN_NS:
            anchors.popleft()
        old_enough = [anchors[0]] if anchors and at - anchors[0][0] >= _SPAN_NS else []
        while old_enough and recent and recent[0].rows_before < old_enough[0][1]:
            recent.popleft()
        return [*old_enough, *self._sends_before(done)]

    def _sends_before(self, done: int) -> Iterable[tuple[int, int]]:
        for parcel in self._recent:
            if parcel.rows_before >= done:
                return
            yield parcel.sent_at, parcel.rows_before

    def done_at(self, parcel: Parcel, at: int) -> int:
        """For each parcel that the commit just observed completes, in the order sent."""
        queued = max(self._free_at, parcel.sent_at) + round(parcel.rows * self.row_ns)
        self._free_at = min(max(queued, at - self.interval_ns), at)
        return self._free_at

    def unfinished_at(self, parcel: Parcel, now: int) -> int:
        if self._standing is not None and self._standing[0] is parcel:
            return max(self._standing[1], now - self._overdue_after_ns)
        return now - self._overdue_after_ns

    @property
    def _overdue_after_ns(self) -> int:
        return (self.interval_ns if self.count >= 2 else _DEFAULT_INTERVAL_NS) + _TRANSIT_NS

    def window(self, waited_ns: int, target_ns: int) -> float:
        """The rows that a tuned run may have unconfirmed: enough to keep the consumer busy until its next commit."""
        if self.is_measured:
            return (_RESERVE * self._overdue_after_ns + target_ns) / self.row_ns
        return max(_GROWTH * self.last_rows, _FIRST_ROWS + self.first_rows_per_second * waited_ns / 1e9)

    def notes(self, name: str) -> list[str]:
        if not self.count:
            return []
        often = f"about every {format_duration(self.interval_ns)}" if self.count > 1 else "only once"
        rate = "its measured rate" if self.is_measured else "the lowest rate that they allow, so it may be too high"
        return [f"{name} committed {often}. Lag was sampled at the commits, and between them it follows from {rate}."]
