"""Choosing the reader for a source."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from replay.errors import SettingError, SourceError
from replay.sources.formats.arrow import open_arrow
from replay.sources.formats.csv import open_csv
from replay.sources.formats.frames import open_frame
from replay.sources.formats.json_lines import open_json_lines
from replay.sources.formats.parquet import open_parquet
from replay.sources.formats.queries import is_query, open_query
from replay.sources.inputs import Input, Request, reading
from replay.sources.paths import Listing, format_of
from replay.sources.spool import Spool
from replay.sources.stamps import stamp

# Text files are opened together, so that their columns are typed as if they were one file.
_TEXT_READERS = {"csv": open_csv, "json": open_json_lines}
_BINARY_READERS = {"parquet": open_parquet, "arrow": open_arrow}


def open_inputs(source: object, listing: Listing | None, request: Request) -> list[Input]:
    formats = {path: format_of(path) for path in listing.files} if listing else {}
    if request.reader_options and not _TEXT_READERS.keys() & formats.values():
        raise SettingError("reader_options= is for CSV and JSON Lines files. Leave it out for this source.")
    if listing is None:
        with reading(None):
            return [open_query(source, request) if is_query(source) else open_frame(source, request)]
    checks = {path: _change_check(path) for path in formats}
    opened, spool = dict[Path, Input](), Spool()
    for format, open_together in _TEXT_READERS.items():
        if paths := [path for path in formats if formats[path] == format]:
            opened |= zip(paths, open_together(paths, request), strict=True)
    for path, format in formats.items():
        if format in _BINARY_READERS:
            with reading(path):
                opened[path] = _checked(_BINARY_READERS[format](path, request, spool), checks[path])
        checks[path]()
    if not any(file.schema for file in opened.values()):
        raise SourceError(f"{listing.files[0]} is empty: it does not even name its columns.")
    return [
        replace(_with_constants(opened[path], listing.columns.slice(index, 1)), day=listing.days[index])
        for index, path in enumerate(listing.files)
    ]


def _change_check(path: Path) -> Callable[[], None]:
    def check() -> None:
        if stamp(path) != before:
            raise SourceError(
                f"{path} has changed since add_table opened it, so its rows would be a mix of old and new. "
                "Build the simulation again once the file is complete."
            )

    with reading(path):
        before = stamp(path)
    return check


def _checked(file: Input, check: Callable[[], None]) -> Input:
    def read(span: range, columns: list[str]) -> pl.DataFrame:
        # Checked afterwards, so that a change during the read counts, and explains a read that failed.
        try:
            return file.read(span, columns)
        finally:
            check()

    return replace(file, read=read)


def _with_constants(file: Input, constants: pl.DataFrame) -> Input:
    """`file` with the values in its path as columns, unless it holds them itself."""
    values = {column.name: column for column in constants if column.name not in file.schema}
    if not values or not file.schema:
        return file

    def read(span: range, columns: list[str]) -> pl.DataFrame:
        frame = file.read(span, [name for name in columns if name not in values] or file.schema.names()[:1])
        return frame.with_columns(value.new_from_index(0, frame.height) for value in values.values())[columns]

    schema = pl.Schema({**file.schema, **{name: value.dtype for name, value in values.items()}})
    return replace(file, schema=schema, read=read)
