"""Arrow IPC files, which Feather files also are, and Arrow streams."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import polars as pl
import pyarrow as pa

from replay.sources.formats.frames import from_arrow
from replay.sources.inputs import Input, Load, Request, frame_rows
from replay.sources.spool import Spool, SpooledSegment, spooled_input

_FILE_MAGIC = b"ARROW1"


def open_arrow(path: Path, request: Request, spool: Spool) -> Input:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        file.seek(0)
        if is_stream:
            stream = pa.ipc.open_stream(file)
            wanted = request.narrow(stream.schema.names)
            return spool_stream(path, stream.schema, (rows.select(wanted) for rows in stream), request, spool)
        stored = pa.ipc.open_file(file).schema
        counter = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[0]))
        rows = [counter.get_batch(index).num_rows for index in range(counter.num_record_batches)]

    def read(span: range, columns: list[str]) -> pl.DataFrame:
        options = pa.ipc.IpcReadOptions(included_fields=sorted(map(stored.names.index, columns)))
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            return from_arrow(pa.Table.from_batches([reader.get_batch(index) for index in span]), request)[columns]

    return Input(
        path, schema_of(stored, rows, read, request), rows, read, row_bytes=path.stat().st_size // max(1, sum(rows))
    )


def schema_of(stored: pa.Schema, rows: list[int], read: Load, request: Request) -> pl.Schema:
    """The levels of ordered categories come with the rows rather than with the schema."""
    schema = from_arrow(stored.empty_table(), request).schema
    if rows and (ordered := [field.name for field in stored if is_ordered(field)]):
        schema.update(read(range(1), ordered).schema)
    return schema


def is_ordered(field: pa.Field) -> bool:
    return bool(pa.types.is_dictionary(field.type) and field.type.ordered)


def spool_stream(
    path: Path | None, stored: pa.Schema, stream: Iterable[pa.RecordBatch], request: Request, spool: Spool
) -> Input:
    """Keep rows that can be read only once, or only in order."""
    schema = from_arrow(stored.empty_table(), request).schema
    size, rows = frame_rows(schema), 0

    def frame_number(batch: pa.RecordBatch) -> int:
        nonlocal rows
        rows += batch.num_rows
        return int(rows - 1) // size

    frames = (from_arrow(pa.Table.from_batches(batches), request) for _, batches in groupby(stream, frame_number))
    return spool_frames(path, schema, frames, request, spool)


def spool_frames(
    path: Path | None, schema: pl.Schema, frames: Iterable[pl.DataFrame], request: Request, spool: Spool
) -> Input:
    """`schema` stands in for that of the frames if there are none."""
    parts = (rows for frame in frames for rows in frame.iter_slices(frame_rows(schema)))
    kept = [SpooledSegment(spool, rows, request) for rows in parts]
    return spooled_input(path, kept[-1].schema if kept else schema, kept)
