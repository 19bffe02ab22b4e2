"""`replay play`."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TextIO

import click

from replay.cli import options
from replay.cli.failures import discard_output, is_closed_pipe
from replay.errors import OutputError, SettingError, SourceError

if TYPE_CHECKING:
    from replay.sources.recording import Recording

_KEYWORD = re.compile(
    r"\b(ts_column|unit|format|tz|date|past_midnight|on_null|ambiguous|nonexistent|columns|reader_options)="
)


def _per_file(flag: str, help: str, **more: Any) -> options.Option:
    return click.option(flag, multiple=True, help=help, **more)


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.positive_option("--speed", "Write at N times real time.  [default: as fast as the reader takes them]")
@options.start_option
@options.end_option
@options.skip_gaps_option
@click.option("--loop", is_flag=True, help="Start again at the end, with times shifted so that they keep rising.")
@options.positive_option("--volume", "Write every row N times, at its own time. A fraction takes a share of the rows.")
@click.option("--new-keys", metavar="A,B", help="Columns in which each copy gets its own values: IBM, IBM~2, IBM~3.")
@click.option("--exec", "command", metavar="COMMAND", help="Feed this program, which answers each line with a line.")
@click.option("--kafka", "servers", metavar="SERVERS", help="Publish to these brokers, such as host:9092.")
@click.option("--topic", help="The one topic for all files.  [default: each table's tag]")
@click.option("--key", metavar="COLUMN", help="The column that gives each message its key.")
@click.option("--group", help="Count a row as done when this consumer group has committed past it.")
@click.option("--timestamp", type=click.Choice(["data", "send"]), help="Each message's time.  [default: data]")
@click.option(
    "--kafka-config",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    metavar="FILE",
    help="Client settings, a name=value on each line.",
)
@options.duration_option("--timeout", "30s", "How long to wait for the program or Kafka before failing.")
@_per_file("--name", "The table's tag.  [default: the file's name]")
@_per_file("--ts-column", "The time column, or 'Date,Time' for a pair.  [default: Timestamp]", metavar="NAME")
@_per_file("--unit", "The unit of numeric times.", type=click.Choice(["s", "ms", "us", "ns"]))
@_per_file("--format", "The strftime spelling of text times.")
@_per_file("--tz", "The zone of times that have none.", metavar="ZONE")
@_per_file("--date", "The day that times of day belong to.", metavar="DATE")
@_per_file("--past-midnight", "For times of day that pass midnight: next_day or same_day.", metavar="RULE")
@_per_file("--on-null", "What to do with rows that have no time.", type=click.Choice(["raise", "drop"]))
@_per_file("--ambiguous", "Which of two equal local times is meant: earliest or latest.", metavar="RULE")
@_per_file("--nonexistent", "What to do with a skipped local time: shift or null.", metavar="RULE")
@_per_file("--columns", "Write only these columns, and the time.", metavar="A,B")
@_per_file("--reader-options", "Options for the CSV reader, such as \"{'delim': ';'}\".", metavar="DICT")
def play(
    files: tuple[str, ...],
    speed: float | None,
    start: str | None,
    end: str | None,
    skip_gaps: bool,
    loop: bool,
    volume: float | None,
    new_keys: str | None,
    command: str | None,
    servers: str | None,
    topic: str | None,
    key: str | None,
    group: str | None,
    timestamp: Literal["data", "send"] | None,
    kafka_config: TextIO | None,
    timeout: str,
    **per_file: tuple[str, ...],
) -> None:
    """Write the files' rows as JSON Lines, merged in time order.

    Each FILE is one table: a Parquet, CSV, JSON Lines or Arrow file, a folder, or a quoted glob. Give the
    options from --name on either once for all files, or once for each. A line looks like this:

    \b
        {"table":"trades","row":{"Timestamp":"2024-03-01T09:30:00-05:00","Price":10.5}}

    With --exec or --kafka the rows go there instead, and a summary of rate and lag goes to standard error.
    """
    from replay.cli.playback import looped, write_lines
    from replay.clock.timer import SystemTimer
    from replay.run.settings import positive_duration, require_window

    if command is not None and servers is not None:
        raise click.UsageError("Give either --exec or --kafka.")
    if servers is None and any((topic, key, group, timestamp, kafka_config)):
        raise click.UsageError("--topic, --key, --group, --timestamp and --kafka-config need --kafka SERVERS.")
    say = partial(click.echo, err=True)
    try:
        require_window(start, end)
        tables = _at_volume(_open(files, per_file, start, end), volume, new_keys)
        tables = looped(tables) if loop else tables
        if command is None and servers is None:
            write_lines(tables, sys.stdout.buffer, speed=speed, skip_gaps=skip_gaps, timer=SystemTimer(), warn=say)
            return
        from replay.cli.play_to import Player, to_command, to_kafka

        timeout_ns = positive_duration(timeout, "--timeout")
        if servers is None:
            route = to_command(tables, command or "", timeout_ns)
        else:
            route = to_kafka(tables, servers, topic, key, group, timestamp or "data", kafka_config, timeout_ns)
        Player(route).play(speed, skip_gaps, say)
    except OutputError as error:
        error.args = (str(error).replace("timestamp='send'", "--timestamp send"),)
        raise
    except OSError as error:
        if not is_closed_pipe(error):
            raise
        discard_output()
    except (SettingError, SourceError) as error:
        message = _KEYWORD.sub(lambda match: f"--{match[1].replace('_', '-')} ", str(error))
        message = message.replace("new_keys", "--new-keys")
        error.args = (re.sub(r" +([ .,])", r"\1", message),)
        raise


def _open(
    files: Sequence[str], per_file: Mapping[str, Sequence[str]], start: str | None, end: str | None
) -> dict[str, "Recording"]:
    from replay.clock.span import empty_window_notes
    from replay.sources.opening import open_recording
    from replay.sources.recording import require_one_clock
    from replay.times.instants import window_nanos

    for option, values in per_file.items():
        if len(values) not in (0, 1, len(files)):
            raise click.UsageError(f"Give --{option.replace('_', '-')} once, or once for each file.")
    recordings: list[Recording] = []

    def window(zone: str | None) -> tuple[int | None, int | None]:
        """Every table's window is read in the first one's zone, so that all stop at the same instant."""
        first_zone = next((each.zone for each in recordings if each.rows), None)
        return window_nanos(start, end, first_zone if zone and first_zone else zone)

    for number, file in enumerate(files):
        given = {option: values[number % len(values)] for option, values in per_file.items() if values}
        recording = open_recording(file, fallback_name=file, window=window, **_source_options(given))
        require_one_clock(recordings, recording)
        recordings.append(recording)
        for warning in recording.warnings:
            click.echo(warning, err=True)
    zone = next((each.zone for each in recordings if each.rows), recordings[0].zone)
    for note in empty_window_notes(recordings, *window(zone), zone):
        click.echo(note, err=True)
    uses = Counter(each.name for each in recordings)
    tags = [each.name if uses[each.name] == 1 else file for each, file in zip(recordings, files, strict=True)]
    if len(set(tags)) < len(tags) or (per_file["name"] and len(uses) < len(tags)):
        raise click.UsageError("Two tables have the same tag. Give --name once for each file, with different names.")
    return dict(zip(tags, recordings, strict=True))


def _at_volume(tables: dict[str, "Recording"], volume: float | None, new_keys: str | None) -> dict[str, "Recording"]:
    from replay.run.settings import checked_volume, key_names
    from replay.sources.volume import Copier, Volume, require_new_keys

    keys = key_names(new_keys)
    require_new_keys(list(tables.values()), keys)
    if volume in (None, 1):
        return tables
    copies = Volume(checked_volume(volume))
    return {tag: Copier(tag, keys).recording(each, copies) for tag, each in tables.items()}


def _source_options(given: Mapping[str, str]) -> dict[str, Any]:
    source_options: dict[str, Any] = {"name": None, **given}
    if "," in given.get("ts_column", ""):
        source_options["ts_column"] = tuple(name.strip() for name in given["ts_column"].split(","))
    if "reader_options" in given:
        with suppress(ValueError, SyntaxError, TypeError):
            source_options["reader_options"] = ast.literal_eval(given["reader_options"])
        if not isinstance(source_options["reader_options"], dict):
            raise click.UsageError("--reader-options takes a Python dictionary, such as \"{'delim': ';'}\".")
    return source_options
