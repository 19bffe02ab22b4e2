"""CSV files. DuckDB finds the dialect and splits the lines; every value arrives as text."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from replay.errors import SettingError, SourceError
from replay.sources.csv_options import CsvOptions
from replay.sources.csv_rows import data_rows
from replay.sources.csv_types import ColumnTally, Converter, choose_converters
from replay.sources.database import database
from replay.sources.in_memory import from_arrow
from replay.sources.parts import Part, Request, locating, reading
from replay.sources.read_ahead import ReadAhead
from replay.sources.scratch import Spool
from replay.sources.text_files import open_text

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

# Room for trailing separators, and for seeing that a row is too long.
_SPARE_COLUMNS = 4
_BATCH_VALUES = 1_000_000
# No value equals this, so an empty value stays apart from one that a short row lacks.
_NEVER_NULL = "\x01\x02"


def open_csv(paths: Sequence[Path], request: Request) -> list[Part]:
    """Read the files through once, so that their columns are typed as if they were one file."""
    options = CsvOptions.parse(request.reader_options)
    tallies: dict[str, ColumnTally] = {}
    delimiters = set()
    parts, spool = [], Spool()

    def tallied(path: Path, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        first_row = 0
        for frame in frames:
            for column in frame:
                if column.name in options.types:
                    with locating([column.name], path, first_row):
                        options.converter(column.name)(column)
                elif not request.is_time(column.name):
                    tallies.setdefault(column.name, ColumnTally(column.name)).add(column, path, first_row)
            first_row += frame.height
            yield frame

    with database() as (connection, folder):
        connection.execute("SET arrow_output_version = '1.4'; SET produce_arrow_string_view = true")  # as polars has it
        for path in paths:
            with reading(path):
                delimiter, lines = _split_lines(connection, path, folder / "text.csv", options)
                delimiters.add(delimiter)
                with ReadAhead(lines) as ahead:
                    rows = data_rows(iter(ahead), path, request, options)
                    parts.append(spool.part(path, pl.Schema(), tallied(path, rows)))
    options.require_columns([name for part in parts for name in part.schema], request)
    converters = choose_converters(list(tallies.values()), options.decimal_mark, ";" in delimiters)
    converters |= {name: options.converter(name) for name in options.types}
    return [_typed(part, converters) for part in parts]


def _split_lines(
    connection: "DuckDBPyConnection", path: Path, copy: Path, options: CsvOptions
) -> tuple[str, Iterator[pl.DataFrame]]:
    """The file's delimiter and all its lines, split into values and padded with nulls.

    Left to itself, DuckDB takes every line above a row that is too long for a title, and skips them.
    """
    import duckdb

    # DuckDB refuses mixed line ends and most encodings, so it is given a plain copy.
    with open_text(path, options.encoding) as text, copy.open("w", encoding="utf-8", newline="") as plain:
        shutil.copyfileobj(text, plain)

    def query(select: str, function: str, settings: dict[str, object]) -> "DuckDBPyRelation":
        arguments = "".join(f", {name} = ${name}" for name in settings)
        return connection.sql(f"{select} FROM {function}($path{arguments})", params={"path": str(copy), **settings})

    def explained(error: Exception) -> Exception:
        reason = str(error).split("Possible ")[0].split("Candidates")[0].replace(str(copy), str(path)).strip()
        if isinstance(error, duckdb.BinderException):
            return SettingError(f"reader_options has an option that DuckDB's read_csv refuses: {reason}")
        return SourceError(
            f"{path} cannot be read as CSV. Correct it, or describe it with reader_options=, "
            f"such as {{'delim': ';', 'quote': '', 'skip': 2}}. {reason}"
        )

    def batches(settings: dict[str, object], width: int) -> Iterator[pl.DataFrame]:
        try:
            for batch in query("SELECT *", "read_csv", settings).to_arrow_reader(_BATCH_VALUES // width):
                yield from_arrow(pa.table(batch))
        except (duckdb.Error, OSError) as error:
            raise explained(error) from error

    common = {"header": False, "null_padding": True, "quote": '"', **options.passed_on}
    lenient = {**common, "all_varchar": True, "strict_mode": False, "ignore_errors": True}
    try:
        [(delimiter, escape, width)] = query(
            'SELECT Delimiter, "Escape", len("Columns")', "sniff_csv", lenient
        ).fetchall()
    except duckdb.Error as error:
        raise explained(error) from error
    width = max(width, len(options.names or ())) + _SPARE_COLUMNS
    exact = {
        "delim": delimiter,
        "escape": escape if escape == "\\" else common["quote"],
        **common,
        "auto_detect": False,
        "columns": {f"c{index}": "VARCHAR" for index in range(width)},
        "nullstr": _NEVER_NULL,
        "parallel": False,  # Padding is refused in parallel once a value spans lines.
    }
    return delimiter, batches(exact, width)


def _typed(part: Part, converters: dict[str, Converter]) -> Part:
    def convert(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(
            converters[column.name](column).alias(column.name) for column in frame if column.name in converters
        )

    return replace(
        part,
        schema=convert(part.schema.to_frame()).schema,
        read=lambda groups, columns: convert(part.read(groups, columns)),
    )
