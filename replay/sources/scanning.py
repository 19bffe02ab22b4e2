"""Choosing the reader for a source."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from replay.errors import SettingError, SourceError
from replay.sources.arrow_files import open_arrow, spool_batches
from replay.sources.csv_files import open_csv
from replay.sources.in_memory import is_instance, private_frame
from replay.sources.json_lines import open_json_lines
from replay.sources.parquet import open_parquet
from replay.sources.parts import Part, Request, frame_rows, reading
from replay.sources.paths import Listing, format_of
from replay.sources.scratch import Spool

_STREAM_BATCH_ROWS = 100_000


@dataclass(frozen=True)
class Scan:
    parts: list[Part]
    paths: tuple[Path, ...] = ()
    in_memory: bool = False


def scan_files(listing: Listing, request: Request) -> Scan:
    spool = Spool()
    formats = [format_of(path) for path in listing.files]
    if not {"csv", "json"} & set(formats):
        _refuse_reader_options(request)
    opened: dict[Path, Part] = {}
    for format, open_together in (("csv", open_csv), ("json", open_json_lines)):
        paths = [path for path, other in zip(listing.files, formats, strict=True) if other == format]
        if paths:
            opened |= dict(zip(paths, open_together(paths, request), strict=True))
    parts = []
    for index, (path, format) in enumerate(zip(listing.files, formats, strict=True)):
        with reading(path):
            part = opened.get(path) or (open_parquet if format == "parquet" else open_arrow)(path, request, spool)
        parts.append(_with_partition(part, listing.partitions.slice(index, 1)))
    if not any(part.schema for part in parts):
        raise SourceError(f"{listing.files[0]} is empty: it does not even name its columns.")
    return Scan(parts, tuple(listing.files))


def scan_object(source: Any, request: Request) -> Scan:
    _refuse_reader_options(request)
    with reading(None):
        if isinstance(source, pl.LazyFrame):
            query = source.select(pl.selectors.by_name(request.narrow(source.collect_schema().names())))
            schema = query.collect_schema()
            return Scan([Spool().part(None, schema, query.collect_batches(chunk_size=frame_rows(schema)))])
        if is_instance(source, "pyarrow.dataset", "Dataset"):
            return _scan_dataset(source, request)
        if is_instance(source, "duckdb", "DuckDBPyRelation"):
            return _scan_relation(source, request)
    frame = private_frame(source, request)
    return Scan([Part(None, frame.schema, [frame.height], lambda _, names: frame[names])], in_memory=True)


def _scan_dataset(dataset: Any, request: Request) -> Scan:
    columns = request.narrow(dataset.schema.names)
    # Arrow's scanner runs ahead of a slow consumer without bound, unless it has no threads.
    scanner = dataset.scanner(columns=columns, use_threads=False, batch_readahead=1, fragment_readahead=1)
    part = spool_batches(None, scanner.projected_schema, scanner.to_batches(), Spool())
    return Scan([part], tuple(Path(file).absolute() for file in getattr(dataset, "files", ())))


def _scan_relation(relation: Any, request: Request) -> Scan:
    import duckdb

    quoted = ('"' + name.replace('"', '""') + '"' for name in request.narrow(relation.columns))
    try:
        stream = relation.project(", ".join(quoted)).to_arrow_reader(_STREAM_BATCH_ROWS)
        return Scan([spool_batches(None, stream.schema, stream, Spool())])
    except duckdb.Error as error:
        raise SourceError(f"The DuckDB relation cannot be read: {error}") from error


def _refuse_reader_options(request: Request) -> None:
    if request.reader_options:
        raise SettingError("reader_options= is for CSV and JSON Lines files. Leave it out for this source.")


def _with_partition(part: Part, partition: pl.DataFrame) -> Part:
    """`part` with the values of its `key=value` folders as columns, unless it holds them itself."""
    values = {column.name: column for column in partition if column.name not in part.schema}
    if not values or not part.schema:
        return part

    def read(groups: range, columns: list[str]) -> pl.DataFrame:
        frame = part.read(groups, [name for name in columns if name not in values] or part.schema.names()[:1])
        return frame.with_columns(value.new_from_index(0, frame.height) for value in values.values())[columns]

    schema = pl.Schema({**part.schema, **{name: value.dtype for name, value in values.items()}})
    return replace(part, schema=schema, read=read)
