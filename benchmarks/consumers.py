"""Consumers of a known cost per row, to run in a process of their own. They sleep, and so need no free core.

python consumers.py SECONDS                                       answers standard input
python consumers.py SECONDS SERVERS TOPIC GROUP COMMIT_MILLIS     reads a topic
"""

import os
import sys
import time


class Work:
    """Sleeps to a schedule, so that oversleeping does not add up."""

    def __init__(self, row_seconds):
        self.row_seconds, self.free_at = row_seconds, 0.0

    def was_idle(self):
        self.free_at = time.perf_counter()

    def do_row(self):
        self.free_at += self.row_seconds
        if (ahead := self.free_at - time.perf_counter()) > 0:
            time.sleep(ahead)


def answer_lines(work):
    while True:
        began, text = time.perf_counter(), os.read(0, 65536)
        if not text:
            return
        if time.perf_counter() - began > 1e-4 or not work.free_at:
            work.was_idle()
        for _ in range(text.count(b"\n")):
            work.do_row()
            os.write(1, b"\n")


def read_topic(work, servers, topic, group, commit_millis):
    from confluent_kafka import Consumer

    config = {"bootstrap.servers": servers, "group.id": group, "auto.commit.interval.ms": int(commit_millis)}
    consumer = Consumer({**config, "topic.metadata.refresh.interval.ms": 200, "log_level": 0})
    consumer.subscribe([topic])
    while True:
        if (message := consumer.poll(0)) is None:
            message = consumer.poll(1)
            work.was_idle()
        if message is not None and message.error() is None:
            work.do_row()


if __name__ == "__main__":
    (read_topic if sys.argv[2:] else answer_lines)(Work(float(sys.argv[1])), *sys.argv[2:])
