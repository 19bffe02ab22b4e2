"""`replay play --exec` and `--kafka`: lines go to another system, which confirms them."""

import logging
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

import click
import numpy as np
import polars as pl

from replay.cli.playback import Lines, encoded, merged, when_due
from replay.clock.timer import SystemTimer
from replay.outputs.commands import CommandSender, checked_command
from replay.outputs.kafka.messages import Messages, as_millis, key_column
from replay.outputs.kafka.settings import TOPIC, KafkaSettings, Timestamp
from replay.outputs.sending import LONGEST_WAIT_NS, Parcel, Sender
from replay.run.interrupts import Interrupts
from replay.sources.recording import Recording
from replay.times.durations import NANOS_PER_SECOND, format_duration

_TARGET_NS = 100_000_000
"""About so much work goes into one parcel."""
_FIRST_ROWS, _GROWTH = 8, 4
_SETTING = re.compile(r"[\w.]+")
_BIN = 1.01
"""Lags are counted in bins of this ratio, so that an endless run takes constant memory."""


@dataclass(frozen=True)
class Route:
    lines: Iterator[Lines]
    senders: list[Sender]
    split: Callable[[Lines], Iterator[tuple[Sender, Lines, Any]]]
    """Each sender's share of some lines, with its payload."""


def to_command(tables: Mapping[str, Recording], command: str, timeout_ns: int) -> Route:
    try:
        arguments = shlex.split(command, posix=os.name != "nt")
    except ValueError as error:
        raise click.UsageError(f"Cannot split --exec into arguments: {str(error).lower()}.") from None
    if not arguments or {"|", "<", ">", ">>", "&&"} & set(arguments):
        raise click.UsageError("--exec takes one program and its arguments. For a pipeline, give \"sh -c '...'\".")
    sender = CommandSender(checked_command(arguments), SystemTimer.monotonic_ns, timeout_ns)
    pieces = [encoded(recording, tag) for tag, recording in tables.items()]
    return Route(merged(pieces), [sender], lambda lines: iter([(sender, lines, lines.joined())]))


def to_kafka(
    tables: Mapping[str, Recording],
    servers: str,
    topic: str | None,
    key: str | None,
    group: str | None,
    timestamp: Timestamp,
    config_file: TextIO | None,
    timeout_ns: int,
) -> Route:
    """A message is the bare row, unless several tables share a topic. Then it has the tag, as a line does."""
    config = _properties(config_file) if config_file else {}
    if not topic and (unfit := [tag for tag in tables if not TOPIC.fullmatch(tag)]):
        raise click.UsageError(f"The tag {unfit[0]!r} cannot be a topic. Give --name for each file, or one --topic.")
    topics = [KafkaSettings(each, servers, group, timestamp, config) for each in ([topic] if topic else tables)]
    from replay.outputs.kafka.sender import KafkaSender

    senders: list[Sender] = [
        KafkaSender(each, SystemTimer.monotonic_ns, timeout_ns, logging.getLogger("replay")) for each in topics
    ]
    pieces = []
    for number, (tag, recording) in enumerate(tables.items()):
        beside = [pl.repeat(number % len(topics), pl.len(), dtype=pl.Int32).alias("Sender")]
        beside += [] if key is None else [key_column(key, recording.schema, tag).cast(pl.Binary).alias("Key")]
        pieces.append(encoded(recording, tag if len(tables) > len(topics) else None, beside))

    def split(lines: Lines) -> Iterator[tuple[Sender, Lines, Messages]]:
        assert lines.beside is not None
        for number, sender in enumerate(senders):
            share = lines.take(np.flatnonzero(lines.beside["Sender"].to_numpy() == number)) if senders[1:] else lines
            if len(share) and share.beside is not None:
                millis = as_millis(share.times.view("datetime64[ns]")) if timestamp == "data" else None
                keys = share.beside.get_column("Key", default=None)
                yield sender, share, Messages(bytes(share.joined()), keys, millis)

    return Route(merged(pieces), senders, split)


def _properties(file: TextIO) -> dict[str, str]:
    config = {}
    for number, line in enumerate(map(str.strip, file), 1):
        if line and not line.startswith("#"):
            name, equals, value = line.partition("=")
            if not (equals and _SETTING.fullmatch(name.strip())):  # an error would quote the name, password and all
                raise click.UsageError(f"Line {number} of {file.name} is not of the form name=value.")
            config[name.strip()] = value.strip()
    return config


class Player:
    """Unpaced, it keeps a little work outstanding. Paced, it sends on schedule whatever the other side does."""

    def __init__(self, route: Route) -> None:
        self._route, self._senders, self._timer = route, route.senders, SystemTimer()
        self._interrupts = Interrupts()
        self._due_at: dict[Parcel, int] = {}
        self._rows_by_lag: Counter[int] = Counter()
        self._worst_ns = self._most_rows = 0

    def play(self, speed: float | None, skip_gaps: bool, say: Callable[[str], object]) -> None:
        now, began, ended = self._timer.monotonic_ns, None, None
        try:
            with self._interrupts:  # Kafka's client cannot take Ctrl-C in the middle of a call
                for sender in self._senders:
                    sender.open(self._check)
                for lines, due_at in when_due(self._route.lines, speed, skip_gaps, now, self._wait):
                    began = began or now()
                    self._send(lines, due_at)
                for sender in self._senders:
                    sender.end_input()
                while self._due_at:
                    self._wait(LONGEST_WAIT_NS)
            ended = now()
            for sender in self._senders:
                sender.finish()
        finally:
            if began is not None:
                say(self._summary((ended or now()) - began, is_paced=speed is not None))
            for sender in self._senders:
                sender.close()

    def _send(self, lines: Lines, due_at: Callable[[int], int] | None) -> None:
        while len(lines):
            self._collect()
            while any(sender.is_full(None if due_at else _TARGET_NS) for sender in self._senders):
                self._wait(LONGEST_WAIT_NS)
            row_ns = max(sender.planned_row_ns(_TARGET_NS) for sender in self._senders)
            rows = max(int(min(_TARGET_NS / (row_ns or 1), max(_GROWTH * self._most_rows, _FIRST_ROWS))), 1)
            part, lines = lines[:rows], lines[rows:]
            self._most_rows = max(self._most_rows, len(part))
            for sender, share, payload in self._route.split(part):
                parcel = sender.send(payload, len(share), len(share.joined()))
                self._due_at[parcel] = due_at(int(share.times[0])) if due_at else parcel.sent_at

    def _wait(self, nanos: int) -> None:
        if busy := [sender for sender in self._senders if sender.pending]:
            min(busy, key=lambda sender: sender.pending[0].sent_at).wait(min(nanos, LONGEST_WAIT_NS // len(busy)))
        else:
            self._timer.sleep(min(nanos, _TARGET_NS))
        self._collect()

    def _check(self) -> None:
        if self._interrupts.is_pending:
            raise KeyboardInterrupt

    def _collect(self) -> None:
        self._check()
        for sender in self._senders:
            for parcel in sender.collect():
                lag = max(sender.unfinished_at(parcel) - self._due_at.pop(parcel), 1)
                self._rows_by_lag[math.ceil(math.log(lag, _BIN))] += parcel.rows
                self._worst_ns = max(self._worst_ns, lag)

    def _summary(self, nanos: int, *, is_paced: bool) -> str:
        rows = sum(sender.confirmed for sender in self._senders)
        lines = [f"{rows:,} rows done in {format_duration(nanos)}: {rows * NANOS_PER_SECOND / nanos:,.0f} a second."]
        if self._rows_by_lag:
            bins, weights = zip(*self._rows_by_lag.items(), strict=True)
            found = _BIN ** np.quantile(bins, [0.5, 0.99], weights=weights, method="inverted_cdf")
            median, p99, worst = (format_duration(min(each, self._worst_ns)) for each in (*found, self._worst_ns))
            lines.append(
                f"Lag from when a row was {'due' if is_paced else 'sent'}: median {median}, 99% {p99}, max {worst}."
            )
        waiting = [
            sender.unfinished_at(each) - self._due_at[each] for sender in self._senders for each in sender.pending
        ]
        if max(waiting, default=0) > self._worst_ns:
            lines.append(f"The oldest row that is not done has a lag of {format_duration(max(waiting))} already.")
        return "\n".join([*lines, *(note for sender in self._senders for note in sender.notes())])
