"""Arrow IPC files, which Feather files also are, and Arrow streams."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa

from replay.sources.in_memory import from_arrow
from replay.sources.parts import Part, Request, frame_rows
from replay.sources.scratch import Spool

_FILE_MAGIC = b"ARROW1"


def open_arrow(path: Path, request: Request, spool: Spool) -> Part:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        file.seek(0)
        if is_stream:
            stream = pa.ipc.open_stream(file)
            wanted = request.narrow(stream.schema.names)
            batches = (batch.select(wanted) for batch in stream)
            return spool_batches(path, stream.schema, batches, spool)
        schema = from_arrow(pa.ipc.open_file(file).schema.empty_table()).schema
        counter = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[0]))
        group_rows = [counter.get_batch(index).num_rows for index in range(counter.num_record_batches)]

    def read(groups: range, columns: list[str]) -> pl.DataFrame:
        options = pa.ipc.IpcReadOptions(included_fields=sorted(map(schema.names().index, columns)))
        with pa.OSFile(str(path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            return from_arrow(pa.Table.from_batches([reader.get_batch(group) for group in groups]))[columns]

    return Part(path, schema, group_rows, read, row_bytes=path.stat().st_size // max(1, sum(group_rows)))


def spool_batches(path: Path | None, schema: pa.Schema, batches: Iterable[pa.RecordBatch], spool: Spool) -> Part:
    """Keep batches that can be read only once, or only in order."""
    types = from_arrow(schema.empty_table()).schema
    return spool.part(path, types, gathered(batches, frame_rows(types) // 2))


def gathered(batches: Iterable[pa.RecordBatch], least_rows: int) -> Iterator[pl.DataFrame]:
    """The batches as frames, of which only the last has fewer than `least_rows`."""
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        rows += batch.num_rows
        if rows >= least_rows:
            yield from_arrow(pa.Table.from_batches(held))
            held, rows = [], 0
    if held:
        yield from_arrow(pa.Table.from_batches(held))
