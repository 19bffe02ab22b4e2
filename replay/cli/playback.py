"""Merges recordings into JSON Lines, a bounded piece at a time, and writes each line when it is due."""

from collections.abc import Iterator, Mapping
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
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND
from replay.times.ticks import nanos_per_tick

_PIECE_BYTES = 4 << 20
_SHORTEST_SLEEP_NS, _LONGEST_SLEEP_NS = 1_000_000, 1_000_000_000
_SKIPPED_WAIT_NS = 100_000_000


@dataclass(frozen=True)
class _Lines:
    times: npt.NDArray[np.int64]
    text: pa.LargeBinaryArray

    @classmethod
    def of(cls, times: pl.Series, text: memoryview) -> "_Lines":
        edges = np.concatenate([[0], np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1])
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(text)]
        return cls(times.dt.epoch("ns").to_numpy(), pa.Array.from_buffers(pa.large_binary(), len(times), buffers))

    def __getitem__(self, rows: slice) -> "_Lines":
        return _Lines(self.times[rows], self.text[rows])

    def write(self, output: BinaryIO) -> None:
        _, offsets, data = self.text.buffers()
        edges = np.frombuffer(offsets, np.int64)[self.text.offset :]
        _write(memoryview(data)[edges[0] : edges[len(self.text)]], output)


def _write(unwritten: memoryview, output: BinaryIO) -> None:
    while unwritten:  # an unbuffered pipe may take only a part
        unwritten = unwritten[output.write(unwritten) :]
    output.flush()


def write_lines(
    tables: Mapping[str, Recording], output: BinaryIO, *, speed: float | None, skip_gaps: bool, timer: Timer
) -> None:
    """Writing blocks while the reader is busy, and nothing piles up meanwhile."""
    encoded = [_encoded(tag, recording) for tag, recording in tables.items()]
    if len(encoded) == 1 and speed is None:  # nothing to merge or pace, so no need to search for the lines' ends
        for _, text in ReadAhead(encoded[0]):
            _write(text, output)
        return
    merged = _merged([ReadAhead(starmap(_Lines.of, pieces)) for pieces in encoded])
    for lines in merged if speed is None else _when_due(merged, speed, skip_gaps, timer):
        lines.write(output)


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


def _encoded(tag: str, recording: Recording) -> Iterator[tuple[pl.Series, memoryview]]:
    """The times and the text of each piece."""
    columns = json_columns(recording.schema, SourceError, "columns=")
    for frame in recording.frames():
        piece_rows = max(int(frame.height * _PIECE_BYTES / max(frame.estimated_size(), 1)), 1)
        for piece in frame.iter_slices(piece_rows):
            text = json_lines(piece.select(table=pl.lit(tag), row=pl.struct(columns)))
            yield piece.get_column(recording.time_column), memoryview(text)


def _merged(tables: list[ReadAhead[_Lines]]) -> Iterator[_Lines]:
    """Lines in order of time, then of table, then of row."""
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


def _interleaved(parts: list[_Lines]) -> _Lines:
    times = np.concatenate([part.times for part in parts])
    order = times.argsort(kind="stable")
    indices = pa.Array.from_buffers(pa.int64(), len(order), [None, pa.py_buffer(order)])  # loads no pandas
    return _Lines(times[order], pa.concat_arrays([part.text for part in parts]).take(indices))


def _when_due(merged: Iterator[_Lines], speed: float, skip_gaps: bool, timer: Timer) -> Iterator[_Lines]:
    pacer = None
    for lines in merged:
        pacer = pacer or Pacer(speed, _SHORTEST_SLEEP_NS, int(lines.times[0]), timer.monotonic_ns())
        while len(lines.times):
            now, upcoming = timer.monotonic_ns(), int(lines.times[0])
            if skip_gaps and pacer.due_at(upcoming) - now > _SKIPPED_WAIT_NS:
                pacer.skip_to(upcoming, now)
            if due := lines.times.searchsorted(min(pacer.due(now), int(lines.times[-1])), "right"):
                yield lines[:due]
                lines = lines[due:]
            else:
                timer.sleep(min(max(pacer.due_at(upcoming) - now, _SHORTEST_SLEEP_NS), _LONGEST_SLEEP_NS))
