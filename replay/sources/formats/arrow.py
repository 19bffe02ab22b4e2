"""Arrow IPC files, which Feather files also are, and Arrow streams."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

from replay.sources.formats.frames import from_arrow
from replay.sources.inputs import Input, Request, frame_rows
from replay.sources.spool import Spool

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

    schema = from_arrow(stored.empty_table(), request).schema
    if rows and (ordered := ordered_columns(stored)):
        schema.update(read(range(1), ordered).schema)
    return Input(path, schema, rows, read, row_bytes=path.stat().st_size // max(1, sum(rows)))


def ordered_columns(stored: pa.Schema) -> list[str]:
    """The ordered categories, whose levels come with the rows rather than with the schema."""
    return [field.name for field in stored if pa.types.is_dictionary(field.type) and field.type.ordered]


def spool_stream(
    path: Path | None, stored: pa.Schema, stream: Iterable[pa.RecordBatch], request: Request, spool: Spool
) -> Input:
    """Keep rows that can be read only once, or only in order."""
    schema = from_arrow(stored.empty_table(), request).schema

    def frames() -> Iterator[pl.DataFrame]:
        held, rows, least_rows = [], 0, frame_rows(schema) // 2
        for record_batch in stream:
            held.append(record_batch)
            rows += record_batch.num_rows
            if rows >= least_rows:
                yield from_arrow(pa.Table.from_batches(held), request)
                held, rows = [], 0
        if held:
            yield from_arrow(pa.Table.from_batches(held), request)

    return spool.keep_all(path, schema, frames())
