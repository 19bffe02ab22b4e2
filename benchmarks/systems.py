"""Other systems in the loop, on the real clock. It starts a Kafka broker of its own, unless REPLAY_KAFKA names one."""

import datetime
import json
import os
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

import replay
from benchmarks.common import header, market, row, seconds, timed, times_faster
from scripts.kafka_broker import Broker, java

CONSUMER = [sys.executable, str(Path(__file__).with_name("consumers.py"))]
ROW_SECONDS = 0.0005
PARTITIONS = 4
CLIENT = {"enable.idempotence": True, "partitioner": "murmur2_random", "queue.buffering.max.messages": 500_000}


def new_topic(servers):
    topic, admin = f"benchmark-{uuid.uuid4().hex}", AdminClient({"bootstrap.servers": servers, "log_level": 2})
    admin.create_topics([NewTopic(topic, PARTITIONS, config={"retention.ms": "-1"})])[topic].result()
    return topic


def contents(servers, topic):
    """Each partition's number of messages, and its first ones."""
    consumer, found = Consumer({"bootstrap.servers": servers, "group.id": "check", "enable.auto.commit": False}), []
    for partition in range(PARTITIONS):
        count = consumer.get_watermark_offsets(TopicPartition(topic, partition), 30)[1]
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING)])
        messages = consumer.consume(min(count, 2000), 30) if count else []
        rows = [json.loads(each.value()) for each in messages]
        times = [datetime.datetime.fromisoformat(each.pop("Timestamp")) for each in rows]
        found.append((count, rows, times, [(each.key(), each.timestamp()) for each in messages]))
    consumer.close()
    return found


def by_hand(quotes, servers, topic):
    producer = Producer({"bootstrap.servers": servers, **CLIENT})
    producer.list_topics(topic, 30)

    def publish():
        for quote, millis in zip(quotes.iter_rows(named=True), quotes["Timestamp"].dt.epoch("ms"), strict=True):
            quote["Timestamp"] = quote["Timestamp"].isoformat()
            value = json.dumps(quote)
            while True:
                try:
                    producer.produce(topic, value, quote["Sym"], timestamp=millis)
                    break
                except BufferError:
                    producer.poll(0.01)
        producer.flush()

    return timed(publish)[0]


def with_replay(quotes, servers, topic):
    sim = replay.AutoTuningSimulation(progress=False)
    sim.add_table(quotes).write_kafka(topic, servers, key="Sym")
    return sim.run().summary().wall_nanos / 1e9


def with_kafkas_own(rows, size, servers, topic):
    arguments = ["--topic", topic, "--num-records", rows, "--record-size", size, "--throughput", -1]
    command = java("org.apache.kafka.tools.ProducerPerformance", *arguments, "--bootstrap-server", servers)
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return rows / float(re.findall(rf"^{rows} records sent, ([\d.]+) records/sec", output, re.MULTILINE)[-1])


def publishing(servers, rows=500_000):
    quotes = market(int(rows), 1, 500)[0].with_columns(pl.col("Timestamp").dt.cast_time_unit("us"))
    with_replay(quotes, servers, new_topic(servers))  # the broker's own code is compiled as it runs
    ours, theirs = new_topic(servers), new_topic(servers)
    loop_time, our_time = by_hand(quotes, servers, theirs), with_replay(quotes, servers, ours)
    assert contents(servers, ours) == contents(servers, theirs)
    size = len(quotes.head(1000).write_ndjson()) // 1000
    own_time = with_kafkas_own(quotes.height, size, servers, new_topic(servers))
    header(f"Publishing {quotes.height:,} quotes of {size} bytes", "Time", "Messages a second", "Against the loop")
    for name, time in (
        ("`write_kafka`", our_time),
        ("`json.dumps` and `produce` in a loop", loop_time),
        ("Kafka's `ProducerPerformance`: random bytes, no keys", own_time),
    ):
        row(name, seconds(time), f"{quotes.height / time:,.0f}", times_faster(time, loop_time))


@contextmanager
def target(name, servers, row_seconds):
    """Gives the function that sends a table to a consumer of this cost."""
    if name == "A command":
        yield lambda table: table.send_to([*CONSUMER, str(row_seconds)])
        return
    topic, millis = new_topic(servers), "5000" if "5 s" in name else "100"
    with subprocess.Popen([*CONSUMER, str(row_seconds), servers, topic, topic, millis]) as consumer:
        try:
            yield lambda table: table.write_kafka(topic, servers, key="Sym", group=topic)
        finally:
            consumer.kill()


COMMAND, OFTEN, SELDOM = "A command", "Kafka, commits every 100 ms", "Kafka, commits every 5 s"


def feed(times):
    nanos = (1_700_000_000 * 10**9 + np.sort(times) * 1e9).astype(np.int64)
    symbols = pl.Series([f"S{number}" for number in range(50)]).gather(np.arange(len(nanos)) % 50)
    return pl.DataFrame({"Timestamp": pl.Series(nanos).cast(pl.Datetime("ns", "UTC")), "Sym": symbols})


def paced(servers, period_ns=10**7):
    header("Paced sends, 10,000 rows a second in 10 ms cycles", "After the schedule: median", "99%", "Worst")
    for name in (COMMAND, OFTEN):
        with target(name, servers, 0) as send:
            sim = replay.AutoTuningSimulation(speed=1, target_cycle=f"{period_ns}ns", progress=False)
            send(sim.add_table(frame := feed(np.arange(60_000) / 10_000)))
            cycles = sim.run().get_statistics_table().to_polars().head(-1)  # the last waits for the confirmations
        # At real time, the clock shows when a cycle began. It has handed over its rows by its end.
        began = cycles["DataTimestamp"].dt.epoch("ns").to_numpy() - frame["Timestamp"].dt.epoch("ns")[0]
        scheduled = (np.concatenate([[0], began[:-1]]) // period_ns + 1) * period_ns
        late = (began + cycles["CycleNanos"].to_numpy() - scheduled) / 1e9
        row(name, *map(seconds, np.quantile(late, [0.5, 0.99, 1])))


def tuned(servers):
    header(f"A tuned run, at {ROW_SECONDS * 1e6:.0f} µs a row", "Rows", "Rows a second", "Error", "Its note")
    for name, rows in ((COMMAND, 10_000), (OFTEN, 10_000), (SELDOM, 36_000)):
        with target(name, servers, ROW_SECONDS) as send:
            sim = replay.AutoTuningSimulation(progress=False)
            send(sim.add_table(feed(np.arange(rows) / 100)))
            summary = sim.run().summary()
        rate, noted = summary.rows_per_second, re.search(r"at [\d,]+ a second", summary.notes[0])
        row(name, f"{rows:,}", f"{rate:,.0f}", f"{rate * ROW_SECONDS - 1:+.1%}", noted[0] if noted else "none")


def true_headroom(times, row_seconds, period=0.1):
    """Of a queue that gets its rows at the end of each cycle, where no row may take more than a second."""
    released = np.ceil(times / period + 1e-9) * period
    low, high = 0.0, 1000.0
    while high - low > 1e-3:
        work = np.arange(len(times)) * (cost := row_seconds * (volume := (low + high) / 2))
        done = np.maximum.accumulate(released - work) + work + cost
        low, high = (volume, high) if (done - times).max() <= 1 else (low, volume)
    return low


def verdicts(servers):
    random = np.random.default_rng(0)
    times = np.sort(np.concatenate([[0], random.uniform(0, 600, 18_000), random.uniform(400, 400.5, 300)]))
    header("`replay.capacity`, ten minutes with a burst", "Cost of a row", "True headroom", "Found", "Keeps up")
    for name, row_seconds, limit in (
        (COMMAND, ROW_SECONDS, "20s"),
        (OFTEN, ROW_SECONDS, "25s"),
        (SELDOM, 0.006, "50s"),
    ):
        with target(name, servers, row_seconds) as send:
            frame = feed(times)
            verdict = replay.capacity(lambda sim: send(sim.add_table(frame)), time_limit=limit, progress=False)  # noqa: B023
        truth = true_headroom(times, row_seconds)
        assert truth > 1 or not verdict.keeps_up
        found = f"{verdict.headroom:.3g} ({verdict.headroom / truth - 1:+.0%})" if verdict.headroom else "none in time"
        row(name, seconds(row_seconds), f"{truth:.3g}", found, verdict.keeps_up)


CASES = {each.__name__: each for each in (publishing, paced, tuned, verdicts)}


def main(*cases):
    def run(servers):
        for name in cases or CASES:
            CASES[name](servers)

    if servers := os.environ.get("REPLAY_KAFKA"):
        run(servers)
    else:
        with Broker() as broker:
            run(broker.servers)
