"""Rows that are sent to another system now, and that it confirms later."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from replay.errors import OutputError
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND, format_duration

if TYPE_CHECKING:
    from replay.outputs.commits import Commits

LONGEST_WAIT_NS = 20_000_000
"""Waits are cut into pieces this long, so that Ctrl-C and the controls get their turn."""
_MOST_BYTES = 128 << 20
_COST_DECAY = 0.75
"""How much of the cost seen so far still counts after one more parcel."""
_GROWTH = 4
"""A tuned run has at most this many rows outstanding for each one that is confirmed."""
_OVERLAP, _OVERLAP_SAMPLES = 0.75, 5
"""Parcels overlap if most of the last few ended within this share of the quickest one's time after the one before."""


@dataclass(slots=True, eq=False)
class Parcel:
    """One batch. It is kept until it is confirmed, so that it can be sent again."""

    payload: Any
    rows: int
    size: int
    """In bytes."""
    rows_before: int
    sent_at: int
    done_at: int | None = None
    """When its last row was dealt with. Any thread may set it."""
    service_ns: int = 0
    """The other side's time for it, less the time that it queued. Known once it has been collected."""


class Sender:
    """Keeps account of the rows in flight and learns their cost. A subclass moves them.

    Nothing starts before `open`. After a failure, `open` goes on from the first unconfirmed row.
    """

    commits: "Commits | None" = None
    """For another side that only says now and then where it stands."""
    real_ns = staticmethod(time.monotonic_ns)
    """The other side lives in real time, whatever timer the run has."""

    def __init__(self, name: str, now: Callable[[], int], timeout_ns: int) -> None:
        self.name, self.now, self.timeout_ns = name, now, timeout_ns
        self.pending: deque[Parcel] = deque()
        self.sent = self.confirmed = self.pending_bytes = self.busy_ns = 0
        self.is_open = False
        self.wakeup = threading.Event()
        """Set by a subclass's threads, to end a `wait`."""
        self.delay_ns = 0
        """The part of each parcel's time that takes none of the other side's capacity, such as a round trip."""
        self._free_at = self._silent_ns = self._looked_at = 0
        self._recent_ns = self._recent_rows = 0.0
        self._quickest = MAX_NANOS, 0
        """The shortest time from sending a parcel until it was done, and that parcel's rows."""
        self._followers: deque[tuple[int, int]] = deque(maxlen=_OVERLAP_SAMPLES)
        """Of parcels sent while the one before was in flight: the time from that one's end to theirs, and rows."""

    def _connect(self, check: Callable[[], None]) -> None:
        """Get ready, and send what is pending again. While it waits it calls `check`, which may raise."""
        raise NotImplementedError

    def _transmit(self, parcel: Parcel) -> None:
        """Start the parcel on its way. It neither waits nor raises for the other side: `_poll` does."""
        raise NotImplementedError

    def _poll(self) -> None:
        """Bring `confirmed` and the parcels' `done_at` up to date, or `fail`."""
        raise NotImplementedError

    def _why_silent(self) -> str:
        """The likely cause of a timeout, and its remedy."""
        raise NotImplementedError

    def wait(self, nanos: int) -> None:
        """Let so much time pass, or less if `wakeup` is set."""
        self.wakeup.wait(nanos / NANOS_PER_SECOND)

    def end_input(self) -> None:
        """No more rows will come."""

    def finish(self) -> None:
        """After the last confirmation: let the other side end, and fail if it does so badly."""
        self.close()

    def close(self) -> None:
        self.is_open = False

    def open(self, check: Callable[[], None] = lambda: None) -> None:
        if not self.is_open:
            self._connect(check)
            self.is_open, self._silent_ns, self._looked_at = True, 0, self.real_ns()

    def send(self, payload: Any, rows: int, size: int) -> Parcel:
        if not self.pending:
            self._silent_ns, self._looked_at = 0, self.real_ns()
        self.pending.append(parcel := Parcel(payload, rows, size, self.sent, self.now()))
        self.sent, self.pending_bytes = self.sent + rows, self.pending_bytes + size
        if self.commits is not None:
            self.commits.sent(parcel)
        self._transmit(parcel)
        return parcel

    def collect(self) -> list[Parcel]:
        """The parcels that have been confirmed since the last call, in the order sent."""
        confirmed, done = self.confirmed, []
        self.wakeup.clear()
        self._poll()
        before, self._looked_at = self._looked_at, self.real_ns()
        # Time in which nobody looked, such as a pause, says little of the other side.
        self._silent_ns += min(self._looked_at - before, NANOS_PER_SECOND)
        if self.confirmed > confirmed or self.confirmed == self.sent:
            self._silent_ns = 0
        elif self._silent_ns > self.timeout_ns:
            self.fail(f"{self.name} has confirmed nothing for {format_duration(self.timeout_ns)}. {self._why_silent()}")
        while self.pending and (done_at := self.pending[0].done_at) is not None and self._is_counted(self.pending[0]):
            done.append(parcel := self.pending.popleft())
            parcel.payload, self.pending_bytes = None, self.pending_bytes - parcel.size
            self._learn(parcel, done_at)
        return done

    def _is_counted(self, parcel: Parcel) -> bool:
        """Another thread may have finished it since `_poll` looked."""
        return self.confirmed >= parcel.rows_before + parcel.rows

    def drain(self) -> None:
        self.collect()
        while self.pending:
            self.wait(LONGEST_WAIT_NS)
            self.collect()

    def fail(self, cause: str) -> NoReturn:
        self.is_open = False
        raise OutputError(f"{cause} {self.progress}")

    @property
    def progress(self) -> str:
        return f"{self.confirmed:,} of the {self.sent:,} rows sent were confirmed." if self.sent else "No row was sent."

    def _learn(self, parcel: Parcel, done_at: int) -> None:
        """Split a confirmed parcel's time into queueing, delay and work, and update the cost of a row."""
        took, gap = done_at - parcel.sent_at, done_at - self._free_at
        if took < self._quickest[0]:  # as when it catches up after a stall, which shows no overlap
            self._quickest, self.delay_ns = (took, parcel.rows), min(self.delay_ns, took)
        elif gap < took:
            self._followers.append((gap, parcel.rows))
        if len(self._followers) > _OVERLAP_SAMPLES // 2 and self.commits is None:
            # If parcels follow each other sooner than any can be done, the other side works on several at once.
            quickest_ns, its_rows = self._quickest
            overlaps = sum(gap < _OVERLAP * quickest_ns and 2 * rows >= its_rows for gap, rows in self._followers)
            self.delay_ns = min(self.delay_ns or quickest_ns, quickest_ns) if overlaps > _OVERLAP_SAMPLES // 2 else 0
        busy_ns = max(min(took - self.delay_ns, gap), 0)
        parcel.service_ns, self.busy_ns = busy_ns + self.delay_ns, self.busy_ns + busy_ns
        self._free_at, self._recent_ns = max(self._free_at, done_at), _COST_DECAY * self._recent_ns + busy_ns
        self._recent_rows = _COST_DECAY * self._recent_rows + parcel.rows

    @property
    def row_ns(self) -> float:
        """What a row has lately cost the other side; 0 while that is unknown."""
        if self.commits is not None:
            return self.commits.row_ns if self.commits.is_measured else 0.0
        return self._recent_ns / self._recent_rows if self._recent_rows else 0.0

    def planned_row_ns(self, target_ns: int) -> float:
        """The cost to tune by. While a consumer's is unknown, it keeps a batch well within the window."""
        if self.commits is None:
            return self.row_ns
        return max(self.row_ns, 2 * target_ns / self.commits.window(self._waited_ns, target_ns))

    @property
    def _waited_ns(self) -> int:
        return self.now() - self.pending[0].sent_at if self.pending else 0

    def is_full(self, target_ns: int | None) -> bool:
        """Whether to send no more for now. A tuned run gives its target cycle; any other is held only by memory."""
        if self.pending_bytes > _MOST_BYTES:
            return True
        if target_ns is None or len(self.pending) < 2:  # with fewer, the other side would idle between parcels
            return False
        outstanding = self.sent - self.confirmed
        if self.commits is not None:
            return outstanding > self.commits.window(self._waited_ns, target_ns)
        return outstanding > _GROWTH * self.confirmed or outstanding * self.row_ns > target_ns + self.delay_ns

    def unfinished_at(self, parcel: Parcel) -> int:
        """The latest time at which a pending parcel is known to have been unfinished."""
        if parcel.done_at is not None:
            return parcel.done_at
        return self.now() if self.commits is None else self.commits.unfinished_at(parcel, self.now())

    @property
    def is_silent(self) -> bool:
        """Whether it was sent rows, and has failed or confirmed none."""
        return self.sent > 0 and not (self.is_open and self.confirmed)

    @property
    def is_behind(self) -> bool:
        """Whether it is known to have work in hand."""
        return any(self.unfinished_at(first) > first.sent_at + self.delay_ns for first in islice(self.pending, 1))

    @property
    def idle_wait_ns(self) -> int:
        """How long a parcel may stay unconfirmed without any work being done on it."""
        return self.delay_ns if self.commits is None else self.commits.interval_ns

    def notes(self) -> list[str]:
        """For a summary."""
        note = f"{self.name} confirmed {self.confirmed:,} of {self.sent:,} rows"
        row_ns = self.row_ns if self.commits is not None else self.busy_ns / (self.sent - self.pending_rows or 1)
        rate = f", at {NANOS_PER_SECOND / row_ns:,.0f} a second while it was busy" if row_ns else ""
        return [f"{note}{rate}.", *(self.commits.notes(self.name) if self.commits else ())]

    @property
    def pending_rows(self) -> int:
        """The rows of the pending parcels, some of which may be confirmed."""
        return self.sent - self.pending[0].rows_before if self.pending else 0
