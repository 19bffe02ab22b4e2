"""Sources that compute their rows: polars LazyFrames, pyarrow datasets and DuckDB relations."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from replay.sources.formats.arrow import spool_stream
from replay.sources.formats.frames import is_instance
from replay.sources.inputs import Input, Request, frame_rows, reading
from replay.sources.spool import Spool

_STREAM_ROWS = 100_000
_SQL_NAME = re.compile(r"""'((?:[^']|'')+)'|"([^"]+)"|(\w+(?:\.\w+)+)""")


def is_query(source: object) -> bool:
    return isinstance(source, pl.LazyFrame) or _is_dataset(source) or _is_relation(source)


def open_query(source: Any, request: Request) -> Input:
    if isinstance(source, pl.LazyFrame):
        query = source.select(pl.selectors.by_name(request.narrow(source.collect_schema().names())))
        schema = query.collect_schema()
        return Spool().keep_all(None, schema, query.collect_batches(chunk_size=frame_rows(schema)))
    if _is_dataset(source):
        # Arrow's scanner runs ahead of a slow consumer without bound, unless it has no threads.
        columns = request.narrow(source.schema.names)
        scanner = source.scanner(columns=columns, use_threads=False, batch_readahead=1, fragment_readahead=1)
        return spool_stream(None, scanner.projected_schema, scanner.to_batches(), request, Spool())
    import duckdb

    quoted = ('"' + name.replace('"', '""') + '"' for name in request.narrow(source.columns))
    with reading(None, duckdb.Error):
        stream = source.project(", ".join(quoted)).to_arrow_reader(_STREAM_ROWS)
        return spool_stream(None, stream.schema, stream, request, Spool())


def files_behind(source: Any) -> list[Path]:
    """The local files that a query reads, so that no sink may replace them."""
    names = getattr(source, "files", []) if _is_dataset(source) else []
    if isinstance(source, pl.LazyFrame):
        names = _scanned_by(source)
    elif _is_relation(source):
        names = _named_by(source)
    return list(dict.fromkeys(Path(name).absolute() for name in names if os.path.isfile(name)))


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


def _named_by(relation: Any) -> list[str]:
    """DuckDB's plans name no files, so any name in the SQL of the relation or of a view that it uses may be one."""
    sql = relation.sql_query()
    views = dict(relation.query("source", "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal").fetchall())
    while used := [name for name in views if name.casefold() in sql.casefold()]:
        sql += " ".join(map(views.pop, used))
    names = [os.path.expanduser("".join(found).replace("''", "'")) for found in _SQL_NAME.findall(sql)]
    patterns = [name for name in names if re.search(r"\w", name)]
    databases = relation.query("source", "SELECT path FROM duckdb_databases() WHERE path NOT NULL").fetchall()
    return (
        names + [file for name in patterns for file in glob.glob(name, recursive=True)] + [row[0] for row in databases]
    )


def _is_dataset(source: object) -> bool:
    return is_instance(source, "pyarrow.dataset", "Dataset")


def _is_relation(source: object) -> bool:
    return is_instance(source, "duckdb", "DuckDBPyRelation")
