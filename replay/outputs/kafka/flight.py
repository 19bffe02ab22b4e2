"""One parcel's messages on their way: to the producer, to the broker, and past the group's commits."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from itertools import repeat
from operator import length_hint
from typing import Any

from confluent_kafka import KafkaError, Producer

from replay.outputs.kafka.messages import Messages
from replay.outputs.sending import Parcel

Found = dict[tuple[int, bytes], deque[int]]
"""The offsets of messages in a topic, by their partition and value."""


class Flight:
    def __init__(self, parcel: Parcel, errors: list[KafkaError]) -> None:
        """`errors` gains the reason for each message that the producer gives back."""
        self.parcel, self.unconfirmed, self.is_placed = parcel, parcel.rows, False
        self._values, self._keys, self._millis = self._unpacked()
        offsets: defaultdict[int, list[int]] = defaultdict(list)
        given_back: list[tuple[int, bytes]] = []

        def report(error: KafkaError | None, message: Any) -> None:
            if error is None:
                offsets[message.partition()].append(message.offset())
            else:
                errors.append(error)
                given_back.append((message.partition(), message.value()))

        self._report, self.given_back, self.offsets = report, given_back, offsets
        """`offsets` are by partition, of the messages that are acknowledged and not yet confirmed."""

    def _unpacked(self) -> tuple[list[Any], list[Any], list[Any]]:
        messages: Messages = self.parcel.payload
        rows = self.parcel.rows
        keys = [None] * rows if messages.keys is None else messages.keys.to_list()
        millis = [0] * rows if messages.millis is None else messages.millis.tolist()
        return messages.lines.split(b"\n")[:-1], keys, millis

    @property
    def is_handed_over(self) -> bool:
        return not self._values

    @property
    def unacknowledged(self) -> int:
        return self.unconfirmed - sum(map(len, self.offsets.values()))

    def produce(self, producer: Producer, topic: str) -> None:
        """Hand over the messages. If the producer raises, those that it did not take are kept."""
        values, taken = iter(self._values), len(self._values)
        any_partition, callback = repeat(-1), repeat(self._report)
        produce: Any = producer.produce
        try:
            calls = map(produce, repeat(topic), values, self._keys, any_partition, callback, repeat(None), self._millis)
            deque(calls, maxlen=0)  # runs the loop in C
        except Exception:
            taken -= length_hint(values) + 1
            raise
        finally:
            del self._values[:taken], self._keys[:taken], self._millis[:taken]

    def take_back(self, written: Found) -> None:
        """Have the messages that were given back go again, in their first order, unless they were written after all."""
        wanted = Counter(self._values)
        for partition, value in self.given_back:
            if offsets := written.get((partition, value)):
                insort(self.offsets[partition], offsets.popleft())
            else:
                wanted[value] += 1
        self.given_back.clear()
        columns, rows = self._unpacked(), []
        for row in reversed(range(self.parcel.rows)):  # of equal messages, the first are those that arrived
            if wanted[value := columns[0][row]]:
                wanted[value] -= 1
                rows.append(row)
        self._values, self._keys, self._millis = ([column[row] for row in reversed(rows)] for column in columns)

    def note_ends(self, ends: dict[int, int]) -> None:
        """Raise each partition's end to past the messages that are acknowledged."""
        for partition, offsets in self.offsets.items():
            if offsets:
                ends[partition] = max(ends.get(partition, 0), offsets[-1] + 1)

    def confirm_before(self, committed: dict[int, int] | None, ends: dict[int, int]) -> Counter[int]:
        """Confirm the messages below these offsets, or all that are acknowledged. Returns how many, by partition."""
        self.note_ends(ends)
        counts: Counter[int] = Counter()
        for partition, offsets in self.offsets.items():
            passed = len(offsets) if committed is None else bisect_left(offsets, committed.get(partition, 0))
            del offsets[:passed]
            counts[partition] = passed
        self.unconfirmed -= counts.total()
        return counts
