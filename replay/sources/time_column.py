"""Finding the time column among a source's columns."""

import re
from collections.abc import Callable

import polars as pl

from replay.errors import SourceError, require_column
from replay.sources.in_memory import UNNAMED_INDEX

DEFAULT_TIME_COLUMN = "Timestamp"

# What pandas and DuckDB call an index or a first column that has no name.
_UNNAMED = re.compile(rf"|column0+|Unnamed: 0|{UNNAMED_INDEX}")
_TIME_NAME = re.compile(r"time|date|epoch|stamp|(^|_)(ts|dt)($|_)|_(at|on)$", re.IGNORECASE)
_TIME_TEXT = r"\d:\d\d|\d[-/.]\w+[-/.]\d"


def find_time_columns(
    wanted: tuple[str, ...], schema: pl.Schema, sample: Callable[[], pl.DataFrame], subject: str
) -> tuple[list[str], str]:
    """The source's columns that hold the time, and the name of the column that is made of them."""
    found = [_find(name, schema, sample, subject) for name in wanted]
    if len(found) > 1:
        return found, found[-1] if DEFAULT_TIME_COLUMN in schema else DEFAULT_TIME_COLUMN
    if _UNNAMED.fullmatch(found[0]):
        return found, wanted[0] or DEFAULT_TIME_COLUMN
    return found, found[0]


def _find(name: str, schema: pl.Schema, sample: Callable[[], pl.DataFrame], subject: str) -> str:
    if name in schema:
        return name
    alike = [column for column in schema if column.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    holding_times = [column.name for column in sample() if _holds_times(column)]
    for column in holding_times:
        may_stand_in = name == DEFAULT_TIME_COLUMN or _UNNAMED.fullmatch(name) or column == UNNAMED_INDEX
        if may_stand_in and _UNNAMED.fullmatch(column):
            return column
    likely = [column for column in schema if column in holding_times or _TIME_NAME.search(column)]
    try:
        return require_column(name, schema, subject, SourceError)
    except SourceError as error:
        advice = f" Likely time columns: {', '.join(map(repr, likely))}." if likely else ""
        if any(re.search(rf"^column1$|^[0-9.]+$|{_TIME_TEXT}", column) for column in schema):
            advice += " If the file has no header, name its columns with reader_options={'names': [...]}."
        if len(schema) == 1 and re.search(r"\W", schema.names()[0]):
            advice += " If that is several, look for an open quote or pass reader_options={'delim': ...}."
        raise SourceError(f"{error}{advice} Name the time column with ts_column=.") from None


def _holds_times(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.count() > 0 and column.str.contains(_TIME_TEXT).all()
    return column.dtype in (pl.Datetime, pl.Date, pl.Time)
