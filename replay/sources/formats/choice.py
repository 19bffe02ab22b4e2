"""Choosing the reader for a source."""

from pathlib import Path

import polars as pl

from replay.errors import SettingError, SourceError
from replay.sources.formats.arrow import open_arrow
from replay.sources.formats.csv import open_csv
from replay.sources.formats.frames import open_frame
from replay.sources.formats.json_lines import open_json_lines
from replay.sources.formats.parquet import open_parquet
from replay.sources.formats.queries import open_query
from replay.sources.inputs import Input, Request, reading, stamp
from replay.sources.paths import File, format_of
from replay.sources.spool import Spool

# Text files are opened together, so that their columns are typed as if they were one file.
_TEXT_READERS = {"csv": open_csv, "json": open_json_lines}
_BINARY_READERS = {"parquet": open_parquet, "arrow": open_arrow}


def open_inputs(source: object, files: list[File], request: Request) -> list[Input]:
    formats = {file.path: format_of(file.path) for file in files}
    if request.reader_options and not _TEXT_READERS.keys() & formats.values():
        raise SettingError("reader_options= is for CSV and JSON Lines files. Leave it out for this source.")
    if not files:
        with reading(None):
            return [open_query(source, request) or open_frame(source, request)]
    stamps, opened, spool = {path: stamp(path) for path in formats}, dict[Path, Input](), Spool()
    for format, open_together in _TEXT_READERS.items():
        if paths := [path for path in formats if formats[path] == format]:
            opened |= zip(paths, open_together(paths, request), strict=True)
    for path, values, day in {file.path: file for file in files}.values():
        with reading(path):
            file = opened[path] = opened.get(path) or _BINARY_READERS[formats[path]](path, request, spool)
        file.stamp, file.day = stamps[path], day
        file.require_unchanged()
        if formats[path] in _TEXT_READERS:  # Its rows are spooled, so it may change from now on.
            file.stamp = None
        file.constants = {value.name: value for value in values if file.schema and value.name not in file.schema}
        file.schema = pl.Schema({**file.schema, **{name: value.dtype for name, value in file.constants.items()}})
    if not any(file.schema for file in opened.values()):
        raise SourceError(f"{files[0].path} is empty: it does not even name its columns.")
    return [opened[file.path] for file in files]
