"""Parquet files, opened by their footers alone."""

import base64
import json
from functools import partial
from itertools import accumulate
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from replay.sources.formats.arrow import is_ordered, schema_of, spool_stream
from replay.sources.formats.frames import fixed_offset_minutes, from_arrow
from replay.sources.inputs import Extremes, Input, Request, frame_rows, locating
from replay.sources.spool import Spool
from replay.times.durations import MAX_NANOS
from replay.times.faults import OUT_OF_RANGE, refuse

_STORED_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
# A row group is read whole. One of more frames than this is cut up into a temporary file first.
_MOST_FRAMES_IN_ROW_GROUP = 8
_STREAM_BUFFER_BYTES = 2**20


def open_parquet(path: Path, request: Request, spool: Spool) -> Input:
    footer = pq.read_metadata(path)
    row_groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    rows = [row_group.num_rows for row_group in row_groups]
    starts = [0, *accumulate(rows)]
    row_bytes = sum(row_group.total_byte_size for row_group in row_groups) // max(1, starts[-1])
    stored = footer.schema.to_arrow_schema()
    legacy = [each.path for each in footer.schema if each.physical_type == "INT96" and each.path in stored.names]
    _require_in_range(path, [name for name in legacy if name in request.narrow(stored.names)])
    in_utc = [name for name in legacy if not _is_declared_naive(footer.metadata or {}, name)]
    scan = partial(pl.scan_parquet, path, glob=False, hive_partitioning=False)

    def read_with_polars(span: range, columns: list[str]) -> pl.DataFrame:
        first = starts[span.start]
        return scan().select(pl.selectors.by_name(columns)).slice(first, starts[span.stop] - first).collect()

    def zoned(table: pa.Table) -> pa.Table:
        utc = pa.timestamp("ns", "UTC")
        return table.cast(pa.schema(field.with_type(utc) if field.name in in_utc else field for field in table.schema))

    def read_with_arrow(span: range, columns: list[str]) -> pl.DataFrame:
        with pq.ParquetFile(path) as file:
            return from_arrow(zoned(file.read_row_groups(span, columns)), request)[columns]

    # polars is faster, but refuses most fixed offsets and drops the order of categories.
    if legacy or any(is_ordered(field) or fixed_offset_minutes(field) is not None for field in stored):
        schema, read = schema_of(zoned(stored.empty_table()).schema, rows, read_with_arrow, request), read_with_arrow
    else:
        schema, read = scan().collect_schema(), read_with_polars
    rows_per_frame = frame_rows(schema, row_bytes)
    if max(rows, default=0) > _MOST_FRAMES_IN_ROW_GROUP * rows_per_frame:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=_STREAM_BUFFER_BYTES) as file:
            stream = file.iter_batches(rows_per_frame, columns=request.narrow(stored.names))
            return spool_stream(path, stored, map(zoned, stream), request, spool)
    return Input(path, schema, rows, read, partial(_extremes, path, schema), row_bytes)


def _is_declared_naive(metadata: dict[bytes, bytes], column: str) -> bool:
    """Spark, Hive and Impala write INT96 times as UTC instants. Arrow records whether they were."""
    if b"ARROW:schema" not in metadata or any(key.startswith(b"org.apache.spark") for key in metadata):
        return False
    declared = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
    return column in declared.names and not declared.field(column).type.tz


def _require_in_range(path: Path, columns: list[str]) -> None:
    """INT96 times reach further than nanoseconds do, and would wrap around or be clipped without a word."""
    for column in columns:
        first_row = 0
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="ms", pre_buffer=False) as file:
            for times in (pl.Series(rows[0]) for rows in file.iter_batches(columns=[column])):
                with locating([column], path, first_row):
                    is_far = times.to_physical().abs() >= MAX_NANOS // 10**6
                    refuse(is_far, times, f"{OUT_OF_RANGE} Other columns than the time can be left out with columns=.")
                first_row += len(times)


def _extremes(path: Path, schema: pl.Schema, column: str) -> list[Extremes | None]:
    def of(found: pq.Statistics | None) -> Extremes | None:
        if found is None or not found.has_min_max or found.null_count != 0:
            return None
        # The raw values of an unsigned column are signed.
        return (found.min, found.max) if schema[column].is_unsigned_integer() else (found.min_raw, found.max_raw)

    footer = pq.read_metadata(path)  # Read again, because the footers of a long recording would add up in memory.
    for position, stored in enumerate(footer.schema):
        if column in schema and stored.path == column and _stored_as_read(stored, schema[column]):
            return [of(footer.row_group(at).column(position).statistics) for at in range(footer.num_row_groups)]
    return []


def _stored_as_read(stored: pq.ColumnSchema, dtype: pl.DataType) -> bool:
    """Whether the integers in the statistics are the ones that polars will hold."""
    if isinstance(dtype, pl.Datetime):
        unit = json.loads(stored.logical_type.to_json()).get("timeUnit")
        return _STORED_UNITS.get(unit) == dtype.time_unit
    return dtype in (pl.Date, pl.Int32, pl.Int64, pl.UInt32, pl.UInt64)
