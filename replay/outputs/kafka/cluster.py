"""Questions to a Kafka cluster about one topic and one group. All that it ever changes is to create the topic."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, MutableSequence, Set
from concurrent.futures import Future, wait
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from replay.errors import OutputError, SettingError
from replay.outputs.kafka.flight import Found
from replay.outputs.kafka.settings import KafkaSettings
from replay.times.durations import NANOS_PER_SECOND, format_duration

_DEFAULT_RETENTION_MS = 7 * 86_400_000
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 6
"""A little more than the default time between commits."""
_SETTLE_SECONDS = 0.5
_NOT_YET = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.GROUP_ID_NOT_FOUND}
_PASSING = {
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
}
_READER = {
    "group.id": "replay-check",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_uncommitted",
}


class Cluster:
    def __init__(self, settings: KafkaSettings, timeout_ns: int, logger: logging.Logger) -> None:
        self._settings, self._timeout_ns, self._logger = settings, timeout_ns, logger
        self.errors: deque[KafkaError] = deque(maxlen=2)
        self.check: Callable[[], None] = lambda: None
        """Called while it waits. It may raise."""
        self._admin = self.client(AdminClient, {})

    def client(
        self,
        kind: Callable[[dict[str, Any]], Any],
        defaults: Mapping[str, Any],
        errors: MutableSequence[KafkaError] | None = None,
    ) -> Any:
        """Its errors go to `errors`, by default the cluster's, in place of its log."""
        settings, errors = self._settings, self.errors if errors is None else errors

        def on_error(error: KafkaError) -> None:
            errors.append(error)
            settings.config.get("error_cb", lambda _: None)(error)

        own = {"bootstrap.servers": settings.servers, "error_cb": on_error}
        try:
            return kind({"log_level": 2, **defaults, **settings.config, **own})
        except (KafkaException, TypeError, ValueError) as error:
            raise SettingError(f"Kafka's client refuses config: {self.words_of(error.args[0])}") from None

    def words_of(self, error: object) -> str:
        text = error.str() if isinstance(error, KafkaError) else str(error)
        return self._settings.without_secrets(text).rstrip(".") + "."

    def last_error(self) -> str:
        self._admin.poll(0)
        telling = [each for each in self.errors if each.code() != KafkaError._ALL_BROKERS_DOWN] or self.errors
        return f"The client's last error was: {self.words_of(telling[-1])}" if telling else ""

    def _answer(
        self, ask: Callable[..., Mapping[Any, Future[Any]]], *arguments: Any, passing: Set[int] = _PASSING
    ) -> list[Any]:
        """It asks again after a broker's errors that are `passing`, and after the client's own, which are negative."""
        deadline = time.monotonic_ns() + self._timeout_ns
        while (left_ns := deadline - time.monotonic_ns()) > 0:
            futures = ask(*arguments, request_timeout=max(left_ns / NANOS_PER_SECOND, _POLL_SECONDS)).values()
            while wait(futures, _POLL_SECONDS).not_done:
                self.check()
                self._admin.poll(0)
                if any(each.code() == KafkaError._AUTHENTICATION for each in self.errors):
                    raise OutputError(f"Kafka at {self._settings.servers} refused the login. {self.last_error()}")
            try:
                return [future.result() for future in futures]
            except KafkaException as failure:
                if (code := failure.args[0].code()) > 0 and code not in passing:
                    raise
            self.check()
            time.sleep(_POLL_SECONDS)
        waited = format_duration(self._timeout_ns)
        raise OutputError(
            f"Kafka at {self._settings.servers} did not answer within {waited}. Check that it runs there, and the"
            f" client's security.protocol. {self.last_error()}"
        )

    def _described(self, ask: Callable[..., Any], names: Any) -> Any:
        """None if there is no such thing."""
        try:
            return self._answer(ask, names)[0]
        except KafkaException as failure:
            if failure.args[0].code() in _NOT_YET:
                return None
            raise

    def _wait_until(self, is_ready: Callable[[], object], cause: str) -> None:
        deadline = time.monotonic_ns() + self._timeout_ns
        while not is_ready():
            if time.monotonic_ns() > deadline:
                raise OutputError(f"After {format_duration(self._timeout_ns)}, {cause}")
            self.check()
            time.sleep(_POLL_SECONDS)

    def _partitions(self) -> list[int]:
        topic = self._described(self._admin.describe_topics, TopicCollection([self._settings.topic]))
        has_leaders = topic is not None and all(each.leader is not None for each in topic.partitions)
        return [each.id for each in topic.partitions] if has_leaders else []

    def prepare_topic(self) -> None:
        """Create the topic if it is missing, and wait until it can be written to."""
        topic, has_data_times = self._settings.topic, self._settings.timestamp == "data"
        if not self._partitions():
            try:
                config = {"retention.ms": "-1"} if has_data_times else {}
                self._answer(self._admin.create_topics, [NewTopic(topic, -1, config=config)])
            except KafkaException as failure:
                if failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise
            self._wait_until(self._partitions, f"topic {topic!r} has a partition without a leader.")

    def retention_ms(self) -> float:
        """For how long after the timestamp that we give it the topic keeps a row."""
        if self._settings.timestamp == "send":
            return math.inf
        try:
            [entries] = self._answer(self._admin.describe_configs, [ConfigResource("topic", self._settings.topic)])
        except KafkaException:  # many accounts may write to a topic, but not read its settings
            return _DEFAULT_RETENTION_MS
        config = {name: entry.value for name, entry in entries.items()}
        retention_ms = int(config.get("retention.ms", _DEFAULT_RETENTION_MS))
        keeps_our_times = config.get("message.timestamp.type") != "LogAppendTime"
        deletes = retention_ms >= 0 and "delete" in config.get("cleanup.policy", "delete")
        return retention_ms if keeps_our_times and deletes else math.inf

    def ask_offsets(self, **options: float) -> Mapping[str, Future[Any]]:
        request = [ConsumerGroupTopicPartitions(self._settings.group)]  # type: ignore[arg-type]
        return self._admin.list_consumer_group_offsets(request, **options)  # type: ignore[no-any-return]

    def offsets_in(self, answer: Any) -> dict[int, int]:
        """For each partition in which the group has ever committed: the offset that it reads next."""
        ours = (each for each in answer.topic_partitions if each.topic == self._settings.topic)
        return {each.partition: each.offset for each in ours if each.offset >= 0}

    def _committed(self) -> dict[int, int]:
        return self.offsets_in(self._answer(self.ask_offsets)[0])

    def ask_members(self, **options: float) -> Mapping[str, Future[Any]]:
        return self._admin.describe_consumer_groups([self._settings.group], **options)  # type: ignore[no-any-return]

    def assignments_in(self, group: Any) -> list[frozenset[int]]:
        """Each member's partitions of the topic. There are none during a rebalance."""
        members = group.members if group is not None and group.state == ConsumerGroupState.STABLE else []
        return [
            frozenset(each.partition for each in one.assignment.topic_partitions if each.topic == self._settings.topic)
            for one in members
        ]

    def assignments(self) -> list[frozenset[int]]:
        return self.assignments_in(self._described(self._admin.describe_consumer_groups, [self._settings.group]))

    def await_group(self) -> None:
        """Wait until the group would see a new row, and see it at once."""
        topic, group, partitions = self._settings.topic, self._settings.group, self._partitions()
        # With no offset a consumer starts at the end by default. It would skip our rows, and then commit past them.
        if len(committed := self._committed()) < len(partitions):
            self._wait_until(
                lambda: committed or any(self.assignments()),
                f"no consumer of group {group!r} is reading topic {topic!r}. Start it, and check its group.id."
                " One that assigns its own partitions must commit an offset first.",
            )
            time.sleep(_SETTLE_SECONDS)
        firsts, ends = (self._offsets(partitions, spec) for spec in (OffsetSpec.earliest, OffsetSpec.latest))
        if ahead := [each for each in partitions if committed.get(each, 0) > ends[each]]:
            raise OutputError(
                f"Group {group!r} has committed past the end of partition {ahead[0]} of {topic!r}, so new rows would"
                " look done unread. Reset its offsets, or use a new group."
            )
        quiet_from, has_warned = time.monotonic(), False
        # The last offset may be a transaction's marker, which no consumer is handed.
        while any(committed.get(each, firsts[each]) < ends[each] - 1 for each in partitions):
            if time.monotonic() - quiet_from > _QUIET_SECONDS:
                return
            if not has_warned:
                has_warned = True
                self._logger.warning("Waiting for group %r to work off the rows that are in %r already.", group, topic)
            self.check()
            time.sleep(_POLL_SECONDS)
            if (now_committed := self._committed()) != committed:
                committed, quiet_from = now_committed, time.monotonic()

    def _offsets(self, partitions: list[int], spec: Callable[[], object]) -> dict[int, int]:
        request = {TopicPartition(self._settings.topic, each): spec() for each in partitions}
        found = self._answer(self._admin.list_offsets, request, passing=_PASSING | _NOT_YET)
        return {partition: each.offset for partition, each in zip(partitions, found, strict=True)}

    def end_offsets(self) -> dict[int, int]:
        return self._offsets(self._partitions(), OffsetSpec.latest)

    def find(self, messages: Set[tuple[int, bytes]], starts: dict[int, int]) -> Found:
        """Read the topic from these offsets on, and look for these messages. It joins no group, and commits nothing."""
        found: Found = {}
        ends, partitions = self.end_offsets(), {partition for partition, _ in messages}
        unread = {each for each in partitions & ends.keys() if ends[each] > starts.get(each, 0)}
        if not unread:
            return found
        reader = self.client(Consumer, _READER)
        reader.assign([TopicPartition(self._settings.topic, each, starts.get(each, 0)) for each in unread])

        def has_read_all() -> bool:
            for message in reader.consume(100_000, _POLL_SECONDS):
                partition, error = message.partition(), message.error()
                if error is None and (partition, message.value()) in messages:
                    found.setdefault((partition, message.value()), deque()).append(message.offset())
                if error is not None and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    self._logger.warning(
                        "Rows may be in %r twice, since it cannot be read to check.", self._settings.topic
                    )
                    return True
                if (
                    message.offset() + 1 >= ends[partition]
                    if error is None
                    else error.code() == KafkaError._PARTITION_EOF
                ):
                    unread.discard(partition)
            return not unread

        try:
            self._wait_until(has_read_all, "the topic could not be read to see which rows it has.")
        finally:
            reader.close()
        return found
