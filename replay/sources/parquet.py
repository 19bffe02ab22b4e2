"""Parquet files, opened by their footers alone."""

import json
from functools import partial
from itertools import accumulate
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from replay.sources.arrow_files import spool_batches
from replay.sources.in_memory import from_arrow, has_fixed_offset
from replay.sources.parts import Extremes, Part, Request, frame_rows
from replay.sources.scratch import Spool

_STORED_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
# A row group is read whole. One of more frames than this is cut up into temporary files first.
_MOST_FRAMES_IN_GROUP = 8
_STREAM_BUFFER_BYTES = 2**20


def open_parquet(path: Path, request: Request, spool: Spool) -> Part:
    footer = pq.read_metadata(path)
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    group_rows = [group.num_rows for group in groups]
    starts = [0, *accumulate(group_rows)]
    row_bytes = sum(group.total_byte_size for group in groups) // max(1, starts[-1])
    stored = footer.schema.to_arrow_schema()
    scan = partial(pl.scan_parquet, path, glob=False, hive_partitioning=False)

    def read_with_polars(span: range, columns: list[str]) -> pl.DataFrame:
        first = starts[span.start]
        return scan().select(pl.selectors.by_name(columns)).slice(first, starts[span.stop] - first).collect()

    def read_with_arrow(span: range, columns: list[str]) -> pl.DataFrame:
        with pq.ParquetFile(path) as file:
            return from_arrow(file.read_row_groups(span, columns))[columns]

    if any(map(has_fixed_offset, stored)):
        schema, read = from_arrow(stored.empty_table()).schema, read_with_arrow
    else:
        schema, read = scan().collect_schema(), read_with_polars
    rows_per_frame = frame_rows(schema, row_bytes)
    if max(group_rows, default=0) > _MOST_FRAMES_IN_GROUP * rows_per_frame:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=_STREAM_BUFFER_BYTES) as file:
            batches = file.iter_batches(rows_per_frame, columns=request.narrow(stored.names))
            return spool_batches(path, stored, batches, spool)
    return Part(path, schema, group_rows, read, partial(_extremes, path, schema), row_bytes)


def _extremes(path: Path, schema: pl.Schema, column: str) -> list[Extremes | None]:
    # Read again, because the footers of a long recording would add up in memory.
    footer = pq.read_metadata(path)
    extremes: list[Extremes | None] = [None] * footer.num_row_groups
    for position in range(footer.num_columns):
        stored = footer.schema.column(position)
        if column in schema and stored.path == column and _stored_as_read(stored, schema[column]):
            for index in range(footer.num_row_groups):
                statistics = footer.row_group(index).column(position).statistics
                if statistics is not None and statistics.has_min_max and statistics.null_count == 0:
                    extremes[index] = (statistics.min_raw, statistics.max_raw)
    return extremes


def _stored_as_read(stored: pq.ColumnSchema, dtype: pl.DataType) -> bool:
    """Whether the integers in the statistics are the ones that polars will hold."""
    if isinstance(dtype, pl.Datetime):
        unit = json.loads(stored.logical_type.to_json()).get("timeUnit")
        return _STORED_UNITS.get(unit) == dtype.time_unit
    return dtype in (pl.Date, pl.Int32, pl.Int64)
