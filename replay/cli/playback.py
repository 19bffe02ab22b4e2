"""Merges recordings into JSON Lines, a bounded piece at a time, and writes each line when it is due."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, starmap
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from replay.clock.pacing import Pacer
from replay.clock.timer import Timer
from replay.errors import SourceError
from replay.outputs.json_rows import json_columns, json_lines
from replay.sources.read_ahead import ReadAhead
from replay.sources.recording import Recording
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND, format_duration
from replay.times.ticks import nanos_per_tick

_PIECE_BYTES = 4 << 20
_SHORTEST_SLEEP_NS, _LONGEST_SLEEP_NS = 1_000_000, 1_000_000_000
_SKIPPED_WAIT_NS = 100_000_000
_LATE_NS = 250_000_000

Piece = tuple[pl.Series, memoryview, pl.DataFrame | None]
"""The arguments of `Lines.of`."""


@dataclass(frozen=True)
class Lines:
    times: npt.NDArray[np.int64]
    text: pa.LargeBinaryArray
    beside: pl.DataFrame | None
    """Further values for each line, such as its key."""

    @classmethod
    def of(cls, times: pl.Series, text: memoryview, beside: pl.DataFrame | None) -> Lines:
        edges = np.concatenate([[0], np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1])
        array = pa.Array.from_buffers(pa.large_binary(), len(times), [None, pa.py_buffer(edges), pa.py_buffer(text)])
        return cls(times.dt.epoch("ns").to_numpy(), array, beside)

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice) -> Lines:
        return Lines(self.times[rows], self.text[rows], None if self.beside is None else self.beside[rows])

    def take(self, rows: npt.NDArray[np.int64]) -> Lines:
        indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])  # loads no pandas
        return Lines(self.times[rows], self.text.take(indices), None if self.beside is None else self.beside[rows])

    def joined(self) -> memoryview:
        _, offsets, data = self.text.buffers()
        edges = np.frombuffer(offsets, np.int64)[self.text.offset :]
        return memoryview(data)[edges[0] : edges[len(self.text)]]


def _write(unwritten: memoryview, output: BinaryIO) -> None:
    while unwritten:  # an unbuffered pipe may take only a part
        unwritten = unwritten[output.write(unwritten) :]
    output.flush()


def write_lines(
    tables: Mapping[str, Recording],
    output: BinaryIO,
    *,
    speed: float | None,
    skip_gaps: bool,
    timer: Timer,
    warn: Callable[[str], object] = print,
) -> None:
    """Writing blocks while the reader is busy, and nothing piles up meanwhile."""
    pieces = [encoded(recording, tag) for tag, recording in tables.items()]
    if len(pieces) == 1 and speed is None:  # nothing to merge or pace, so no need to search for the lines' ends
        for _, text, _ in ReadAhead(pieces[0]):
            _write(text, output)
        return
    worst_ns = 0
    try:
        for lines, due_at in when_due(merged(pieces), speed, skip_gaps, timer.monotonic_ns, timer.sleep):
            _write(lines.joined(), output)
            if due_at is not None and (late_ns := timer.monotonic_ns() - due_at(int(lines.times[0]))) > worst_ns:
                if worst_ns <= _LATE_NS < late_ns:
                    warn("The lines are going out late: the reader, or this program, is too slow for this speed.")
                worst_ns = late_ns
    finally:
        if worst_ns > _LATE_NS:
            warn(f"Fell behind the schedule by up to {format_duration(worst_ns)}. --exec measures the reader's lag.")


def looped(tables: Mapping[str, Recording]) -> dict[str, Recording]:
    """The tables again and again. Each lap begins the mean time between two rows after the one before has ended."""
    filled = [each for each in tables.values() if each.rows]
    if not filled:
        return dict(tables)
    span = max(each.last_ns or 0 for each in filled) - min(each.first_ns or 0 for each in filled)
    pause = max(span // (sum(each.rows for each in filled) - 1 or 1), 1) if span else NANOS_PER_SECOND
    tick = max(nanos_per_tick(each.schema[each.time_column]) for each in filled)
    lap_ns = -(-(span + pause) // tick) * tick
    return {
        tag: replace(each, frames=partial(_laps, each, lap_ns)) if each.rows else each for tag, each in tables.items()
    }


def _laps(recording: Recording, lap_ns: int) -> Iterator[pl.DataFrame]:
    name, dtype = recording.time_column, recording.schema[recording.time_column]
    for shift_ns in count(0, lap_ns):
        if max(recording.last_ns or 0, 0) + shift_ns > MAX_NANOS:
            raise SourceError("--loop has reached the last time that can be held. Loop less, with --start and --end.")
        shift = shift_ns // nanos_per_tick(dtype)
        for frame in recording.frames():
            yield frame.with_columns((frame[name].to_physical() + shift).cast(dtype))


def encoded(recording: Recording, tag: str | None, beside: Sequence[pl.Expr] = ()) -> Iterator[Piece]:
    """With no tag, a line is the bare row."""
    columns = json_columns(recording.schema, SourceError, "columns=")
    shown = columns if tag is None else [pl.lit(tag).alias("table"), pl.struct(columns).alias("row")]
    for frame in recording.frames():
        piece_rows = max(int(frame.height * _PIECE_BYTES / max(frame.estimated_size(), 1)), 1)
        for piece in frame.iter_slices(piece_rows):
            text = memoryview(json_lines(piece.select(shown)))
            yield piece.get_column(recording.time_column), text, piece.select(beside) if beside else None


def merged(pieces: Sequence[Iterator[Piece]]) -> Iterator[Lines]:
    """Lines in order of time, then of table, then of row."""
    tables = [ReadAhead(starmap(Lines.of, each)) for each in pieces]
    heads = {number: lines for number, table in enumerate(tables) if (lines := table.next()) is not None}
    while heads:
        # No line yet to be read can come before the end of the piece that ends first.
        horizon, ending = min((lines.times[-1], number) for number, lines in heads.items())
        parts = []
        for number, lines in heads.items():
            due = lines.times.searchsorted(horizon, "right" if number <= ending else "left")
            parts += [lines[:due]] if due else []
            heads[number] = lines[due:]
        yield parts[0] if len(parts) == 1 else _interleaved(parts)
        if (following := tables[ending].next()) is None:
            del heads[ending]
        else:
            heads[ending] = following


def _interleaved(parts: list[Lines]) -> Lines:
    times = np.concatenate([part.times for part in parts])
    beside = [part.beside for part in parts if part.beside is not None]
    lines = Lines(times, pa.concat_arrays([part.text for part in parts]), pl.concat(beside) if beside else None)
    return lines.take(times.argsort(kind="stable"))


def when_due(
    pieces: Iterator[Lines], speed: float | None, skip_gaps: bool, now: Callable[[], int], sleep: Callable[[int], None]
) -> Iterator[tuple[Lines, Callable[[int], int] | None]]:
    """With the lines comes, if they are paced, what turns a data time into the time at which it was due."""
    if speed is None:
        yield from ((lines, None) for lines in pieces)
        return
    pacer = None
    for lines in pieces:
        pacer = pacer or Pacer(speed, _SHORTEST_SLEEP_NS, int(lines.times[0]), now())
        while len(lines):
            moment, upcoming = now(), int(lines.times[0])
            if skip_gaps and pacer.due_at(upcoming) - moment > _SKIPPED_WAIT_NS:
                pacer.skip_to(upcoming, moment)
            if due := lines.times.searchsorted(min(pacer.due(moment), int(lines.times[-1])), "right"):
                yield lines[:due], pacer.due_at
                lines = lines[due:]
            else:
                sleep(min(max(pacer.due_at(upcoming) - moment, _SHORTEST_SLEEP_NS), _LONGEST_SLEEP_NS))
