"""Publishes rows, and follows the broker's acknowledgements or a group's commits."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from replay.errors import OutputError
from replay.outputs.kafka.cluster import Cluster
from replay.outputs.kafka.flight import Flight
from replay.outputs.kafka.messages import Messages
from replay.outputs.kafka.settings import KafkaSettings
from replay.outputs.members import GroupCommits
from replay.outputs.sending import Parcel, Sender
from replay.times.durations import NANOS_PER_SECOND, format_duration

_DEFAULTS = {
    "enable.idempotence": True,
    # A message that timed out may have been written. Only the producer's own retries can tell, so it never gives up.
    "message.timeout.ms": 0,
    "reconnect.backoff.max.ms": 1000,
    "linger.ms": 1,
    "partitioner": "murmur2_random",  # as Java's producers place a key
    "queue.buffering.max.messages": 500_000,
}
_ASK_EVERY_NS, _LONGEST_POLL_NS = 20_000_000, 5_000_000
_ASK_MEMBERS_EVERY_NS = 500_000_000
_ASK_SECONDS, _CONNECT_SECONDS = 1, 5
_MOST_PURGES, _PURGE_SECONDS = 50, 0.05
_SEND_TIME = "Give timestamp='send'"
_REMEDIES = {
    KafkaError.INVALID_TIMESTAMP: f"The topic does not take the rows' times. {_SEND_TIME}.",
    KafkaError.INVALID_RECORD: f"{_SEND_TIME} if the topic limits timestamps, or a key if it is compacted.",
    KafkaError.MSG_SIZE_TOO_LARGE: "Drop columns, or raise message.max.bytes in config and the topic's own limit.",
}


class KafkaSender(Sender):
    """A group's progress is counted in the offsets of our own messages, so other rows and markers do not matter."""

    commits: GroupCommits | None

    def __init__(
        self, settings: KafkaSettings, now: Callable[[], int], timeout_ns: int, logger: logging.Logger
    ) -> None:
        name = f"Kafka topic {settings.topic!r}" if settings.group is None else f"Group {settings.group!r}"
        super().__init__(name, now, timeout_ns)
        self.commits = None if settings.group is None else GroupCommits()
        self._settings, self._logger = settings, logger
        self._producer: Any = None
        self._flights: deque[Flight] = deque()
        self._unsent: deque[Flight] = deque()
        self._delivery_errors: list[KafkaError] = []
        self._client_errors: list[KafkaError] = []
        self._ends: dict[int, int] = {}
        """By partition: an offset before which no unacknowledged message of ours can lie."""
        self._refusal: str | None = None
        self._question: Future[Any] | None = None
        self._members_question: Future[Any] | None = None
        self._asked_at = self._members_asked_at = 0
        self._committed: dict[int, int] = {}

    def _connect(self, check: Callable[[], None]) -> None:
        if self._producer is None:
            self._cluster = Cluster(self._settings, self.timeout_ns, self._logger)
        cluster = self._cluster
        cluster.check = check
        cluster.errors.clear()
        try:
            cluster.prepare_topic()
            if self._producer is None:
                self._retention_ms = cluster.retention_ms()
                if self.commits is not None and not self.commits.count:
                    cluster.await_group()
                if self.commits is not None:
                    self.commits.assign(cluster.assignments())
                self._ends = cluster.end_offsets()
                self._start_producer()
            elif self._refusal is not None:  # after a mere timeout the producer goes on by itself
                self._take_back()
                self._start_producer()
        except KafkaException as error:
            self.fail(f"Kafka refused to serve topic {self._settings.topic!r}: {cluster.words_of(error.args[0])}")
        except OutputError as error:
            self.fail(str(error).strip())

    def _start_producer(self) -> None:
        self._producer = self._cluster.client(Producer, _DEFAULTS, self._client_errors)
        with suppress(KafkaException):  # this only spares the first row the time to connect
            self._producer.list_topics(self._settings.topic, _CONNECT_SECONDS)
        self._unsent, self._refusal = deque(each for each in self._flights if not each.is_handed_over), None
        self._delivery_errors.clear()
        self._client_errors.clear()

    def _take_back(self) -> None:
        """End the old producer's work, and look in the topic for the messages whose fate it does not know."""
        self._producer.flush(_ASK_SECONDS)
        self._give_back_queue(in_flight=True)
        for flight in self._flights:
            flight.note_ends(self._ends)
        in_doubt = {message for flight in self._flights for message in flight.given_back}
        written = self._cluster.find(in_doubt, self._ends)
        for flight in self._flights:
            if flight.given_back:
                flight.take_back(written)

    def _recover_if_cut_off(self) -> None:
        """A broker that restarts forgets each producer whose timestamps are over a day old.

        It would then take that producer's retry of a message for a new one, so the retry is made here instead.
        """
        is_cut_off = any(each.code() == KafkaError._ALL_BROKERS_DOWN for each in self._client_errors)
        self._cluster.errors.extend(self._client_errors)
        self._client_errors.clear()
        is_exposed = self._settings.timestamp == "data" and self._refusal is None
        if is_cut_off and is_exposed and any(flight.unacknowledged for flight in self._flights):
            for _ in range(_MOST_PURGES):  # one purge can miss messages that are on their way back for a retry
                self._give_back_queue(in_flight=True)
                if not self._producer.flush(_PURGE_SECONDS):
                    break
            self._refusal, self.is_open = "The brokers are down.", False
            self.open(self._cluster.check)

    def _give_back_queue(self, *, in_flight: bool) -> None:
        self._producer.purge(in_flight=in_flight)
        self._producer.poll(0)

    def _transmit(self, parcel: Parcel) -> None:
        self._flights.append(flight := Flight(parcel, self._delivery_errors))
        self._unsent.append(flight)
        self._produce()

    def _produce(self) -> None:
        while self._unsent and self._refusal is None:
            flight = self._unsent[0]
            try:
                if (refusal := self._too_old(flight.parcel.payload)) is not None:
                    self._refusal = refusal
                    return
                flight.produce(self._producer, self._settings.topic)
                self._unsent.popleft()
            except BufferError:
                return
            except KafkaException as error:
                self._refuse(error.args[0])

    def _too_old(self, messages: Messages) -> str | None:
        now_ms = int(time.time() * 1000)
        oldest = now_ms if messages.millis is None else messages.millis.min(initial=now_ms, where=messages.millis != 0)
        if oldest < 0:
            return f"Kafka's timestamps begin in 1970, and these rows are older. {_SEND_TIME}."
        if now_ms - oldest < 0.9 * self._retention_ms:
            return None
        return (
            f"Topic {self._settings.topic!r} deletes rows {format_duration(int(self._retention_ms) * 10**6)} after"
            f" their timestamps, so these could be gone before they are read. {_SEND_TIME}, or set the topic's"
            " retention.ms to -1."
        )

    def _refuse(self, error: KafkaError) -> None:
        remedy = _REMEDIES.get(error.code(), "")
        self._refusal = f"Kafka refused a row for {self._settings.topic!r}: {self._cluster.words_of(error)} {remedy}"

    def wait(self, nanos: int) -> None:
        self._producer.poll(min(nanos, _LONGEST_POLL_NS) / NANOS_PER_SECOND)

    def _poll(self) -> None:
        self._producer.poll(0)
        if self._client_errors:
            self._recover_if_cut_off()
        self._produce()
        if self.commits is None:
            self._confirm_acknowledged()
        elif self._flights:
            self._follow_group(self.commits)
        while self._flights and not self._flights[0].unconfirmed:
            self._flights.popleft()
        if self._delivery_errors and self._refusal is None:
            self._refuse(self._delivery_errors[0])
            self._give_back_queue(in_flight=False)  # later rows must not overtake it
        if self._refusal is not None:
            self.fail(self._refusal.strip())

    def _confirm_acknowledged(self) -> None:
        for flight in self._flights:
            self.confirmed += flight.confirm_before(None, self._ends).total()
            if flight.unconfirmed:
                return
            flight.parcel.done_at = self.now()

    def _follow_members(self, commits: GroupCommits) -> None:
        if (question := self._members_question) is not None and question.done():
            self._members_question = None
            commits.assign(self._cluster.assignments_in(None if question.exception() else question.result()))
        elif question is None and self.real_ns() - self._members_asked_at >= _ASK_MEMBERS_EVERY_NS:
            self._members_asked_at = self.real_ns()
            [self._members_question] = self._cluster.ask_members(request_timeout=_ASK_SECONDS).values()

    def _follow_group(self, commits: GroupCommits) -> None:
        self._follow_members(commits)
        if self._question is not None and self._question.done():
            question, self._question = self._question, None
            if (error := question.exception()) is None:
                self._take_in(commits, self._cluster.offsets_in(question.result()))
            else:  # as while the coordinator moves; if it lasts, the timeout tells of it
                self._cluster.errors.append(error.args[0])
        if self._question is None and self.real_ns() - self._asked_at >= _ASK_EVERY_NS:
            self._asked_at = self.real_ns()
            [self._question] = self._cluster.ask_offsets(request_timeout=_ASK_SECONDS).values()

    def _take_in(self, commits: GroupCommits, committed: dict[int, int]) -> None:
        moved = {each for each, offset in committed.items() if offset != self._committed.get(each)}
        self._committed, passed = committed, []
        for flight in self._flights:
            if not flight.is_placed:
                if flight.unacknowledged:
                    break
                flight.is_placed = True
                commits.placed(flight.parcel, {each: len(offsets) for each, offsets in flight.offsets.items()})
            elif not moved:
                continue
            if (counts := flight.confirm_before(committed, self._ends)).total():
                self.confirmed += counts.total()
                passed.append((flight.parcel, counts))
        commits.passed(self.now(), passed, moved)

    def _why_silent(self) -> str:
        unacknowledged = sum(each.unacknowledged for each in self._flights)
        if unacknowledged:
            return f"The broker has yet to acknowledge {unacknowledged:,} rows. {self._cluster.last_error()}".strip()
        return (
            "Check that its consumer runs, and commits the offset after the last row that it has dealt with."
            f" If it is only slow to commit, raise the timeout. {self._cluster.last_error()}"
        ).strip()

    def close(self) -> None:
        if self._producer is not None:
            self._give_back_queue(in_flight=True)
            self._producer = self._question = self._members_question = None
            del self._cluster
        super().close()
