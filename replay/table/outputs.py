"""Sending a live table's rows out as the replay runs."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import polars as pl

from replay.errors import QueryError
from replay.outputs.coroutines import Awaiting, CoroutineSender, is_coroutine_function
from replay.outputs.formats import Format, converter
from replay.outputs.json_rows import json_writer
from replay.outputs.kafka.messages import message_packer
from replay.outputs.kafka.settings import KafkaSettings, Timestamp
from replay.outputs.outlets import SendingOutlet, Subscriber
from replay.outputs.output_files import CsvFile, OutputFile, ParquetFile
from replay.outputs.sending import Sender
from replay.outputs.sinks import Sink, Trace
from replay.outputs.user_function import name_of
from replay.run.settings import positive_duration, whole_number
from replay.sources.paths import format_by_name
from replay.table.labels import label_of
from replay.table.snapshots import Snapshots
from replay.times.durations import Duration

type PathName = str | os.PathLike[str]

_OTHER_SEPARATORS = {".tsv", ".psv"}


class Outputs(Snapshots):
    def subscribe(
        self,
        fn: Callable[[Any], object],
        *,
        format: Format = "polars",
        changes: bool = False,
        timeout: Duration = "30s",
    ) -> Self:
        """Call `fn` with the rows added or changed, in each cycle that has any. Returns this table.

        Its time counts as cycle time. `replay.capacity` builds the query anew for each trial, and so calls the
        function again with rows that it has seen.

        Args:
            fn: Takes one batch. If it raises, the run stops, and carries on without giving it that batch again.
                The calls of an `async def` function overlap: each starts in its cycle, and its rows are done when
                it returns. One that raises gets its batch again if the run carries on.
            format: The kind of frame that it gets: "polars", "pandas" or "arrow".
            changes: Add a column `Change`, which is "added", "modified" or "removed". The function then also gets
                rows that are still open, and those that leave the table, which come first, with their last values.
            timeout: For an `async def` function: how long to wait for any call to return before the run fails.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> sizes = []
            >>> _ = quotes.subscribe(lambda batch: sizes.append(len(batch)))
            >>> _ = sim.run()
            >>> sum(sizes)
            1000
        """
        convert, name, timeout_ns = converter(format), name_of(fn), positive_duration(timeout, "timeout")
        convert(pl.DataFrame(schema=self.schema))  # so that no cycle is charged for importing pandas
        label = label_of("subscribe", name)
        if is_coroutine_function(fn) and not self._node.follows_statistics:
            sender = CoroutineSender(name, lambda frame: fn(convert(frame)), self._query.now, timeout_ns)
            return self._sent(label, sender, lambda frame: (frame, int(frame.estimated_size())), changes=changes)
        call = partial(self._query.interrupts.guarded, Awaiting(fn))
        self._query.attach(Subscriber(label, self._node, lambda frame: call(convert(frame)), changes=changes))
        return self

    def send_to(self, command: Sequence[PathName], *, timeout: Duration = "30s") -> Self:
        """Feed a program what a subscriber would get, as JSON Lines on its standard input. Returns this table.

        A row is done when the program has written one line of output for it. Lag, tuning and capacity count until
        then. The program starts with the run, and anew in each trial of `replay.capacity`.

        Args:
            command: The program and its arguments, as a list. No shell runs it.
            timeout: How long to wait for an answer before the run fails. If the run carries on, the program is
                started again, and gets the rows from the first unanswered one.

        Example:
            >>> import sys
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> _ = quotes.send_to([sys.executable, "-c", "for line in open(0): print('ok', flush=True)"])
            >>> sim.run().summary().notes[0]
            'python... confirmed 1,000 of 1,000 rows, at ... a second while it was busy.'
        """
        from replay.outputs.commands import CommandSender, checked_command

        sender = CommandSender(checked_command(command), self._query.now, positive_duration(timeout, "timeout"))
        as_json = json_writer(self.schema)
        return self._sent(label_of("send_to", sender.name), sender, lambda frame: (text := as_json(frame), len(text)))

    def write_kafka(
        self,
        topic: str,
        servers: str,
        *,
        key: str | None = None,
        group: str | None = None,
        config: Mapping[str, object] | None = None,
        timestamp: Timestamp = "data",
        timeout: Duration = "30s",
    ) -> Self:
        """Publish what a subscriber would get to Kafka, as one JSON message a row. Returns this table.

        A row is done when `group` has committed past it or, with no group, when the broker has acknowledged it. Lag,
        tuning and capacity count until then. Each trial of `replay.capacity` publishes rows again. This needs the
        `kafka` extra.

        Args:
            topic: It is created if it is missing.
            servers: The brokers, as in "host1:9092,host2:9092".
            key: The column whose value, as text, is the message's key. Each key's rows keep their order.
            group: The `group.id` of the consumer to measure, which must be running.
            config: Any settings of librdkafka, such as those for TLS and SASL.
            timestamp: "data" gives each message its row's time, and "send" the time at which it is sent.
            timeout: How long to wait for the broker, or for any commit, before the run fails.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> _ = quotes.write_kafka("quotes", "127.0.0.1:9092", key="Sym", group="pricer")  # doctest: +SKIP
            >>> sim.run().summary()  # doctest: +SKIP
        """
        settings = KafkaSettings(topic, servers, group, timestamp, {} if config is None else config)
        time_column = self._node.time_column if timestamp == "data" else None
        if timestamp == "data" and not isinstance(self.schema.get(time_column or ""), pl.Datetime | pl.Date):
            raise QueryError("The table has no time column to give its messages a timestamp. Give timestamp='send'.")
        from replay.outputs.kafka.sender import KafkaSender

        sender = KafkaSender(settings, self._query.now, positive_duration(timeout, "timeout"), self._query.logger)
        return self._sent(label_of("write_kafka", topic), sender, message_packer(self.schema, key, time_column))

    def _sent(
        self, label: str, sender: Sender, pack: Callable[[pl.DataFrame], tuple[Any, int]], *, changes: bool = False
    ) -> Self:
        if self._node.follows_statistics:
            raise QueryError(
                f"{label} cannot take a table made from the statistics, since they measure it. Use subscribe."
            )
        self._query.attach(SendingOutlet(label, self._node, sender, pack, changes=changes))
        return self

    def write_parquet(self, path: PathName) -> Self:
        """Write what a subscriber would get to a Parquet file, as the replay runs. Returns this table.

        Args:
            path: The file. An earlier one is replaced only when the run finishes or is stopped; a run that fails
                leaves its rows beside it, and says where.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> _ = quotes.write_parquet("quotes.parquet")
            >>> _ = sim.run()
            >>> pl.read_parquet("quotes.parquet").height
            1000
        """
        return self._written(
            label_of("write_parquet", path),
            ParquetFile(self._query.sink_path(path, ".parquet"), self.schema, is_kept=self._query.keeps_files),
        )

    def write_csv(self, path: PathName, *, verbatim: bool = False) -> Self:
        """Write what a subscriber would get to a CSV file, as the replay runs. Returns this table.

        Args:
            path: The file, compressed if its name ends in `.gz` or `.zst`. It is replaced as in `write_parquet`.
            verbatim: Write all text as it is. By default, text that a spreadsheet would run as a formula, such as
                `=1+1`, gets a leading apostrophe.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> _ = quotes.write_csv("quotes.csv")
            >>> _ = sim.run()
            >>> pl.read_csv("quotes.csv").height
            1000
        """
        return self._written(
            label_of("write_csv", path),
            CsvFile(
                self._query.sink_path(path, ".csv"), self.schema, is_kept=self._query.keeps_files, verbatim=verbatim
            ),
        )

    def _written(self, label: str, file: OutputFile) -> Self:
        self._warn_of_misleading_name(file)
        self._query.attach_sink(Sink(label, self._node, file), self._history)
        return self

    def _warn_of_misleading_name(self, file: OutputFile) -> None:
        format, contents, remedy = (
            ("csv", "comma-separated text", ".csv, .csv.gz or .csv.zst; for Parquet, use write_parquet")
            if isinstance(file, CsvFile)
            else ("parquet", "Parquet", ".parquet; for CSV, use write_csv")
        )
        if format_by_name(file.path) not in (None, format) or _OTHER_SEPARATORS & set(
            map(str.lower, file.path.suffixes)
        ):
            message = "%s will hold %s, which is not what its name tells a reader. End the name in %s."
            self._query.logger.warning(message, file.path, contents, remedy)

    def trace(self, path: PathName | None = None, *, level: int = logging.DEBUG) -> Self:
        """Record the rows that pass while `level` is enabled on the simulation's logger. Returns this table.

        Args:
            path: A file for the rows: CSV if it has the suffix `.csv`, and otherwise Parquet. By default they go to
                the logger.
            level: The logging level that turns the trace on.

        Example:
            >>> sim = replay.AutoTuningSimulation()
            >>> quotes = sim.add_table(replay.sample_market(quotes=1000, trades=0)[0])
            >>> import logging
            >>> _ = quotes.trace("seen.csv", level=logging.CRITICAL)
            >>> _ = sim.run()
            >>> pl.read_csv("seen.csv").height
            1000
        """
        file = None
        if path is not None:
            is_csv = ".csv" in map(str.lower, self._query.output_path(path).suffixes)
            kind, target = (
                CsvFile if is_csv else ParquetFile,
                self._query.sink_path(path, ".csv" if is_csv else ".parquet"),
            )
            file = kind(target, self.schema, is_kept=self._query.keeps_files)
            self._warn_of_misleading_name(file)
        level = whole_number(level, "level", 0)
        self._query.attach(Trace(label_of("trace", path), self._node, file, self._query.logger, level), file)
        return self
