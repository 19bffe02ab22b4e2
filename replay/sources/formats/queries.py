"""Sources that compute their rows: polars LazyFrames, pyarrow datasets and DuckDB relations."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import polars as pl

from replay.sources.formats.arrow import spool_frames, spool_stream
from replay.sources.formats.frames import is_instance
from replay.sources.inputs import Input, Request, frame_rows, reading
from replay.sources.spool import Spool

_STREAM_ROWS = 100_000


def open_query(source: Any, request: Request) -> Input | None:
    """The rows, and the local files that they come from, so that no sink may replace those. None for a frame."""
    spool = Spool(copies=True)
    if isinstance(source, pl.LazyFrame):
        query = source.select(pl.selectors.by_name(request.narrow(source.collect_schema().names())))
        schema, names = query.collect_schema(), _scanned_by(source)
        rows = spool_frames(None, schema, query.collect_batches(chunk_size=frame_rows(schema)), request, spool)
    elif is_instance(source, "pyarrow.dataset", "Dataset"):
        # Arrow's scanner runs ahead of a slow consumer without bound, unless it has no threads.
        columns, names = request.narrow(source.schema.names), getattr(source, "files", [])
        scanner = source.scanner(columns=columns, use_threads=False, batch_readahead=1, fragment_readahead=1)
        rows = spool_stream(None, scanner.projected_schema, scanner.to_batches(), request, spool)
    elif is_instance(source, "duckdb", "DuckDBPyRelation"):
        import duckdb

        quoted = ('"' + name.replace('"', '""') + '"' for name in request.narrow(source.columns))
        with reading(None, duckdb.Error), _opened_by(source) as names:
            stream = source.project(", ".join(quoted)).to_arrow_reader(_STREAM_ROWS)
            rows = spool_stream(None, stream.schema, stream, request, spool)
    else:
        return None
    rows.files_behind = list(dict.fromkeys(Path(name).absolute() for name in names if os.path.isfile(name)))
    return rows


def _scanned_by(query: pl.LazyFrame) -> list[str]:
    # The printed plan names only the first file of each scan, and polars has no public way to list them.
    plan = query._ldf.visit()
    names, pending = list[str](), [plan.get_node()]
    while pending:
        plan.set_node(pending.pop())
        pending += plan.get_inputs()
        with suppress(NotImplementedError):  # raised for Python functions and scans of bytes
            names += getattr(plan.view_current_node(), "paths", [])
    return [str(name).removeprefix("file://") for name in names]


@contextmanager
def _opened_by(relation: Any) -> Iterator[list[str]]:
    """DuckDB's plans name no files, and SQL may compute their names, so its log is on while the relation is read."""

    connection = relation.query("source", "CALL range(1)")  # Unlike the relation, this opens no file at each query.

    def ask(sql: str) -> list[Any]:
        return [row[0] for row in connection.query("one", sql).fetchall()]

    # A filter may leave some of the files that the SQL names unopened.
    texts = [os.path.expanduser(text) for text in re.findall(r"'([^']*\w[^']*)'", relation.sql_query())]
    names = texts + [file for text in texts for file in glob.glob(text, recursive=True)]
    names += ask("SELECT path FROM duckdb_databases() WHERE path NOT NULL")
    settings = ("enable_logging", "enabled_log_types", "logging_level", "logging_mode", "logging_storage")
    [before] = ask("SELECT {" + ", ".join(f"{name}: current_setting('{name}')" for name in settings) + "}")
    # A log that the user keeps is theirs.
    if before["enable_logging"] or ask("SELECT current_setting('lock_configuration') OR count(*) FROM duckdb_logs")[0]:
        yield names
        return
    ask("CALL enable_logging('FileSystem', storage = 'memory')")
    try:
        yield names
    finally:
        names += ask("SELECT DISTINCT path FROM duckdb_logs_parsed('FileSystem')")
        ask("CALL truncate_duckdb_logs()")
        for name, value in before.items():
            connection.query("one", f"SET {name} = '{value}'")
