#!/usr/bin/env python3
"""Runs Apache Kafka as one KRaft node on loopback, for the tests and for trying `write_kafka`.

    python scripts/kafka_broker.py                 on 127.0.0.1:9092, until Ctrl-C
    python scripts/kafka_broker.py -- COMMAND...   on a free port, while the command runs

The command finds the broker's address in REPLAY_KAFKA. This needs Java 25 and Maven, which fetches Kafka once into
the user's cache folder. The topics are deleted when the broker stops.
"""

import argparse
import base64
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

VERSION = "4.4.0"
JARS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"replay-kafka-{VERSION}"
ARTIFACTS = [
    ("org.apache.kafka", "kafka_2.13", VERSION),
    ("org.apache.kafka", "kafka-tools", VERSION),
    ("org.slf4j", "slf4j-simple", "1.7.36"),
]
SETTINGS = """
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:{controller_port}
log.dirs={logs}
num.partitions=4
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
log.cleaner.dedupe.buffer.size=8388608
"""
START_SECONDS, STOP_SECONDS = 180, 60


def fetch() -> None:
    """Put Kafka's jars in the cache. They appear all at once, so a fetch that is cut short leaves nothing."""
    for program in ["java"] if JARS.is_dir() else ["java", "mvn"]:
        if shutil.which(program) is None:
            sys.exit(f"{program} is not installed. The broker needs Java 25, and Maven.")
    if JARS.is_dir():
        return
    JARS.parent.mkdir(parents=True, exist_ok=True)
    names = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    dependencies = "".join(f"<dependency>{names.format(*each)}</dependency>" for each in ARTIFACTS)
    with tempfile.TemporaryDirectory(dir=JARS.parent) as folder:
        Path(folder, "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{names.format('replay', 'broker', 1)}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
        Path(folder, "jars").rename(JARS)


def java(main_class: str, *arguments: object) -> list[str]:
    """A command line for one of Kafka's programs. No JMX port is opened."""
    options = ["-Xmx512m", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]
    return ["java", *options, "-cp", str(JARS / "*"), main_class, *map(str, arguments)]


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class Broker:
    """Runs within a `with` block. There it can be stopped and started again, and keeps its topics."""

    def __init__(self, port: int | None = None) -> None:
        free_port, self._controller_port = free_ports(2)
        self.port = port or free_port
        self.servers = f"127.0.0.1:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Broker:
        fetch()
        self._folder = Path(tempfile.mkdtemp(prefix="replay-kafka-"))
        self._settings, self._log = self._folder / "server.properties", self._folder / "server.log"
        try:
            logs = (self._folder / "logs").as_posix()
            self._settings.write_text(SETTINGS.format(port=self.port, controller_port=self._controller_port, logs=logs))
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            command = java("kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", self._settings)
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise RuntimeError(f"Kafka could not format its folder:\n{done.stdout}{done.stderr[-2000:]}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(java("kafka.Kafka", self._settings), stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while "Kafka Server started" not in (text := self._log.read_text(errors="replace")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                causes = [line for line in text.splitlines() if "ERROR" in line or "Exception" in line]
                raise RuntimeError("Kafka did not start:\n" + ("\n".join(causes[:6]) or text[-2000:]))
            time.sleep(0.1)

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int)
    parser.add_argument("command", nargs="*")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Broker(arguments.port or (None if arguments.command else 9092)) as broker:
            if arguments.command:
                return subprocess.call(arguments.command, env={**os.environ, "REPLAY_KAFKA": broker.servers})
            print(f"Kafka is listening on {broker.servers}. Ctrl-C stops it.", flush=True)
            assert broker.process is not None
            return broker.process.wait()
    except KeyboardInterrupt:
        return 130 if arguments.command else 0
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
