"""Against a real broker, whose address is in REPLAY_KAFKA: `python scripts/kafka_broker.py -- pytest` sets it."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from crews import partitioned
from helpers import at, counting, stepping
from kafka_broker import Broker

import replay
from replay.cli import commands

kafka = pytest.importorskip("confluent_kafka", reason="the kafka extra is not installed")
admin = pytest.importorskip("confluent_kafka.admin")


@pytest.fixture
def servers():
    if not os.environ.get("REPLAY_KAFKA"):
        pytest.skip("no broker: run the tests as `python scripts/kafka_broker.py -- pytest`")
    return os.environ["REPLAY_KAFKA"]


@pytest.fixture
def topic():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def nobody():
    """An address that refuses connections, since its port is bound but not listening."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{taken.getsockname()[1]}"


def create(servers, topic, partitions=2, **config):
    client = admin.AdminClient({"bootstrap.servers": servers})
    config = {"retention.ms": "-1"} | {name.replace("_", "."): value for name, value in config.items()}
    client.create_topics([admin.NewTopic(topic, partitions, config=config)])[topic].result()


def messages_in(servers, topic):
    consumer = kafka.Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": "reader",
            "enable.partition.eof": True,
            "enable.auto.commit": False,
            "fetch.wait.max.ms": 10,
        }
    )
    partitions = consumer.list_topics(topic, 60).topics[topic].partitions
    consumer.assign([kafka.TopicPartition(topic, each, kafka.OFFSET_BEGINNING) for each in partitions])
    found, ended, deadline = [], 0, time.monotonic() + 120
    while ended < len(partitions):
        assert time.monotonic() < deadline
        for message in consumer.consume(10_000, 0.05):
            ended += bool(message.error()) and message.error().code() == kafka.KafkaError._PARTITION_EOF
            found += [] if message.error() else [message]
    consumer.close()
    return found


def rows_in(servers, topic):
    return pl.read_ndjson(b"\n".join(each.value() for each in messages_in(servers, topic)))


@contextmanager
def consuming(servers, topic, handle=lambda message: None, **config):
    """A member of the group that is named as the topic. It commits each message once it is handled."""
    stop, is_assigned = threading.Event(), threading.Event()
    config = {"bootstrap.servers": servers, "group.id": topic, "enable.auto.commit": False, **config}
    consumer = kafka.Consumer({"heartbeat.interval.ms": 100, "fetch.wait.max.ms": 20, **config})
    consumer.subscribe([topic], on_assign=lambda *_: is_assigned.set())

    def work():
        while not stop.is_set():
            if (message := consumer.poll(0.02)) is not None and not message.error():
                handle(message)
                consumer.commit(message)
        consumer.close()

    (thread := threading.Thread(target=work)).start()
    try:
        assert is_assigned.wait(60)
        yield
    finally:
        stop.set()
        thread.join()


def test_a_message_has_the_rows_json_key_and_time(servers, topic):
    sim = stepping()
    frame = at(1e9, 1e9 + 1.5, Id=[7, None], Text=["a\nb", "é"])
    sim.add_table(frame).write_kafka(topic, servers, key="Id")
    assert "confirmed 2 of 2 rows" in sim.run().summary().notes[0]
    found = sorted((each.timestamp()[1], each.key(), json.loads(each.value())) for each in messages_in(servers, topic))
    assert found == [
        (10**12, b"7", {"Timestamp": "2001-09-09T01:46:40+00:00", "Id": 7, "Text": "a\nb"}),
        (10**12 + 1500, None, {"Timestamp": "2001-09-09T01:46:41.500+00:00", "Id": None, "Text": "é"}),
    ]
    client = admin.AdminClient({"bootstrap.servers": servers})
    [settings] = client.describe_configs([admin.ConfigResource("topic", topic)]).values()
    assert settings.result()["retention.ms"].value == "-1"


def test_every_row_of_a_day_arrives_once_in_each_keys_order_across_a_restart(servers, topic, shared_data):
    trades = pl.read_parquet(shared_data / "us-equities/trades/2013-10-08.parquet")
    trades = trades.sort("Timestamp", maintain_order=True).with_row_index("N")
    with Broker() as own:  # other tests are using the shared one
        sim = replay.AutoTuningSimulation(max_step="5m")
        table = sim.add_table(trades).write_kafka(topic, own.servers, key="Sym", timeout="3m")
        [sender] = [outlet.sender for outlet in sim._query.senders]
        has_crashed = False

        def crash_half_way(batch):
            nonlocal has_crashed
            if batch["N"][-1] > len(trades) / 2 and not has_crashed:
                own.process.kill()  # with this batch in flight
                has_crashed = True
                sender._cluster._timeout_ns = 10**9

        table.subscribe(crash_half_way)
        with pytest.raises(replay.OutputError, match=r"did not answer .* rows sent were confirmed"):
            sim.run()
        # The producer must hold no message, or it would send it again on its own.
        assert all(each.unacknowledged == len(each.given_back) + len(each._values) for each in sender._flights)
        own.stop()
        own.start()
        sender._cluster._timeout_ns = 180 * 10**9
        assert sim.run().state == "complete"
        arrived = rows_in(own.servers, topic)
    assert arrived.sort("Sym", maintain_order=True)["N"].equals(trades.sort("Sym", "N")["N"].cast(pl.Int64))


def test_a_full_queue_only_delays_rows(servers, topic):
    sim = stepping("1h")
    sim.add_table(counting(500).with_columns(K=1)).write_kafka(
        topic, servers, key="K", config={"queue.buffering.max.messages": 37}
    )
    sim.run()
    assert rows_in(servers, topic)["N"].to_list() == list(range(500))


def test_a_topic_that_would_delete_old_rows_gets_none_unless_they_have_the_send_time(servers, topic):
    create(servers, topic, retention_ms="604800000")
    sim = stepping()
    sim.add_table(counting(3)).write_kafka(topic, servers)
    with pytest.raises(replay.OutputError, match=r"deletes rows .* timestamp='send'"):
        sim.run()
    sim, began = stepping(), time.time() * 1000
    sim.add_table(counting(3)).write_kafka(topic, servers, timestamp="send")
    sim.run()
    assert [each.timestamp()[1] >= began - 1 for each in messages_in(servers, topic)] == [True] * 3


def test_rows_that_the_broker_refuses_fail_the_run_and_go_again(servers, topic):
    create(servers, topic, 1, message_timestamp_before_max_ms="1000")
    sim = stepping()
    sim.add_table(at(5, 6, 7, 8, N=range(4))).write_kafka(topic, servers)
    with pytest.raises(replay.OutputError, match=r"refused a row .* timestamp='send'.* 0 of the \d rows"):
        sim.run()
    client = admin.AdminClient({"bootstrap.servers": servers})
    entry = admin.ConfigEntry(
        "message.timestamp.before.max.ms", None, incremental_operation=admin.AlterConfigOpType.DELETE
    )
    resource = admin.ConfigResource("topic", topic, incremental_configs=[entry])
    client.incremental_alter_configs([resource])[resource].result()
    while client.describe_configs([resource])[resource].result()[entry.name].value == "1000":
        time.sleep(0.05)
    time.sleep(0.3)
    sim.run()
    assert [(json.loads(each.value())["N"], each.timestamp()[1]) for each in messages_in(servers, topic)] == [
        (n, 5000 + 1000 * n) for n in range(4)
    ]


def test_a_row_is_done_only_when_the_group_has_committed_past_it(servers, topic):
    """The topic has older rows, and another producer's rows and transaction markers lie between ours and after."""
    create(servers, topic)
    other = kafka.Producer({"bootstrap.servers": servers, "transactional.id": topic})
    other.init_transactions()

    def write_others(_):
        other.begin_transaction()
        for partition in (0, 1):
            other.produce(topic, b"{}", partition=partition)
        other.commit_transaction()

    write_others(None)
    handled, may_go_on = [], threading.Event()

    def handle(message):
        if (number := json.loads(message.value()).get("N")) is not None:
            may_go_on.wait(60 if number == 12 else 0)
            handled.append(number)

    with consuming(servers, topic, handle, **{"auto.offset.reset": "earliest"}):
        sim = stepping("5s")
        sim.add_table(counting(20).with_columns(K=1)).write_kafka(
            topic, servers, key="K", group=topic, timeout="3s"
        ).subscribe(write_others)
        with pytest.raises(
            replay.OutputError, match=r"confirmed nothing for 3 s. Check that its consumer runs.* 12 of the 20 rows"
        ):
            sim.run()
        may_go_on.set()
        assert sim.run().state == "complete" and handled == list(range(20))


def test_a_rebalance_loses_no_confirmation(servers, topic):
    create(servers, topic, 4)
    handled = set()

    def handle(message):
        handled.add(json.loads(message.value())["N"])

    sim = stepping("10s")
    sim.add_table(counting(100)).write_kafka(topic, servers, key="N", group=topic)
    with consuming(servers, topic, handle, **{"auto.offset.reset": "earliest"}):
        sim.step()
        with consuming(servers, topic, handle, **{"auto.offset.reset": "earliest"}):
            sim.run(until="1970-01-01 00:01")
        sim.run()
        assert handled == set(range(100))


def test_no_row_is_sent_before_a_group_without_offsets_has_a_consumer(servers, topic):
    create(servers, topic)
    sim = stepping()
    sim.add_table(counting(3)).write_kafka(topic, servers, group=topic, timeout="2s")
    with pytest.raises(replay.OutputError, match=r"no consumer of group .* No row was sent"):
        sim.run()
    assert not messages_in(servers, topic)


def test_a_slow_consumer_with_default_commits_does_not_pass(servers, topic):
    """Its burst takes two seconds, and can lie between two commits."""
    create(servers, topic)
    consumer = subprocess.Popen(
        [sys.executable, Path(__file__).parents[2] / "benchmarks/consumers.py", "0.01", servers, topic, topic, "5000"]
    )
    try:
        sim = replay.AutoTuningSimulation(speed=1)
        sim.add_table(at(*[0.05] * 200)).write_kafka(topic, servers, group=topic)
        assert sim.run().summary().max_lag_nanos > 1.9e9 and not sim.capacity().keeps_up
    finally:
        consumer.kill()
        consumer.wait()


def test_play_publishes_each_file_to_its_topic_or_all_to_one(servers, topic, tmp_path):
    files = []
    for name, seconds in ((f"{topic}-a", (1, 3)), (f"{topic}-b", (2, 4))):
        at(*seconds, K=["x", "x"], N=seconds).write_parquet(tmp_path / f"{name}.parquet")
        files.append(str(tmp_path / f"{name}.parquet"))
    for more in ([], ["--topic", topic]):
        result = CliRunner().invoke(commands, ["play", *files, "--kafka", servers, "--key", "K", *more])
        assert result.exit_code == 0 and result.stdout == "" and "4 rows done" in result.stderr
    assert rows_in(servers, f"{topic}-b")["N"].to_list() == [2, 4]
    assert [each.value().decode() for each in messages_in(servers, topic)] == CliRunner().invoke(
        commands, ["play", *files]
    ).stdout.splitlines()


def test_with_no_broker_the_run_fails_and_no_password_shows(nobody, tmp_path, capfd):
    sim, login = stepping(), {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "me"}
    sim.add_table(counting(3)).write_kafka("t", nobody, timeout="1s", config={**login, "sasl.password": "hunter2"})
    with pytest.raises(replay.OutputError, match=r"did not answer within 1 s.* No row was sent") as failure:
        sim.run()
    report = sim.report(tmp_path / "report.html").read_text("utf-8")
    assert (
        "hunter2"
        not in f"{failure.value} {failure.value.__notes__} {sim.profile().to_csv()} {report} {capfd.readouterr()}"
    )


def test_a_refused_login_fails_at_once_and_no_password_shows(servers, topic, capfd):
    """The broker takes no logins. The user's own error_cb must not keep the refusal from us."""
    sim, errors = stepping(), []
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "me"}
    config = {**login, "sasl.password": "hunter2", "error_cb": errors.append}
    sim.add_table(counting(3)).write_kafka(topic, servers, config=config)
    with pytest.raises(replay.OutputError, match=r"refused the login.* No row was sent") as failure:
        sim.run()
    assert errors and "hunter2" not in f"{traceback.format_exception(failure.value)} {capfd.readouterr()}"


def test_a_mistyped_line_of_settings_is_not_quoted(nobody, tmp_path):
    counting(1).write_parquet(tmp_path / "t.parquet")
    (tmp_path / "config").write_text("linger.ms=5\nsasl.password: hunter2==\n", "utf-8-sig")
    flags = ["--kafka", nobody, "--kafka-config", str(tmp_path / "config")]
    result = CliRunner().invoke(commands, ["play", str(tmp_path / "t.parquet"), *flags])
    assert result.exit_code == 2 and "Line 2" in result.output and "hunter2" not in result.output


def test_a_group_that_has_committed_past_the_end_confirms_nothing(servers, topic):
    create(servers, topic, 1)
    consumer = kafka.Consumer({"bootstrap.servers": servers, "group.id": topic})
    consumer.list_topics(topic, 60)
    consumer.commit(offsets=[kafka.TopicPartition(topic, 0, 1000)], asynchronous=False)
    consumer.close()
    sim = stepping()
    sim.add_table(counting(3)).write_kafka(topic, servers, group=topic)
    with pytest.raises(replay.OutputError, match=r"committed past the end .* No row was sent"):
        sim.run()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topic": "host:9092"}, "cannot be a topic"),
        ({"servers": ""}, "must name the brokers"),
        ({"key": "n"}, "Did you mean 'N'"),
        ({"timestamp": "now"}, "'data' or 'send'"),
        ({"config": {"group.id": "g"}}, "as group"),
        ({"config": {"acks": 0}}, "confirms nothing"),
        ({"config": {"transactional.id": "t"}}, "not sent in transactions"),
        ({"config": {"no.such.setting": 1}}, "No such configuration property"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, nobody):
    sim = stepping()
    with pytest.raises(replay.ReplayError, match=message):
        sim.add_table(counting(3)).write_kafka(**{"topic": "t", "servers": nobody, **arguments})
        sim.run()


def test_rows_that_were_written_but_not_acknowledged_do_not_go_again(servers, topic):
    """What a crash does by chance: the broker has the first three rows, and the producer does not know it."""
    create(servers, topic, 1)
    sim, frame = stepping("1h"), at(5, 5, 5, 5, 6, N=[0, 1, 2, 2, 3])
    table = sim.add_table(frame).write_kafka(topic, servers, config={"linger.ms": 60_000})
    [sender] = [outlet.sender for outlet in sim._query.senders]

    def cut_off(batch):
        other = kafka.Producer({"bootstrap.servers": servers})
        for line in frame.head(3).write_ndjson().splitlines():
            other.produce(topic, line)
        other.flush()
        sender._settings.config["linger.ms"] = 1
        sender._client_errors.append(kafka.KafkaError(kafka.KafkaError._ALL_BROKERS_DOWN))

    table.subscribe(cut_off)
    assert "confirmed 5 of 5" in sim.run().summary().notes[0]
    assert rows_in(servers, topic)["N"].to_list() == [0, 1, 2, 2, 3]


def test_the_guides_example_runs(servers, topic, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/systems.md").read_text("utf-8")
    [example] = re.findall(r"```python kafka\n(.*?)```", page, re.DOTALL)
    exec(
        example.replace("127.0.0.1:9092", servers).replace('"trades"', f'"{topic}"').replace('"pricer"', f'"{topic}"'),
        {},
    )
    assert "confirmed 2,000 of 2,000 rows" in capsys.readouterr().out


def test_each_worker_publishes_its_share_and_waits_for_the_group(servers, topic):
    pytest.importorskip("ray", reason="a query is pickled by Ray's pickler")
    frame, handled = at(*[1e9 + row for row in range(60)], Sym=list("ABC") * 20, N=range(60)), []
    create(servers, topic)
    with consuming(servers, topic, lambda message: handled.append(json.loads(message.value()))):
        run = partitioned(lambda sim: sim.add_table(frame).write_kafka(topic, servers, key="Sym", group=topic))
        assert pl.DataFrame(handled).sort("Sym", maintain_order=True)["N"].equals(frame.sort("Sym", "N")["N"])
    assert "confirmed 60 of 60 rows" in str(run.summary())
