"""Finding the time column among a source's columns."""

import re
from collections.abc import Callable

import polars as pl

from replay.errors import SourceError, require_column

DEFAULT_TIME_COLUMN = "Timestamp"
UNNAMED_INDEX = "__index_level_0__"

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
        advice = " or ".join(f"ts_column={column!r}" for column in likely) or "its name as ts_column="
        raise SourceError(f"{error} To name the time column, pass {advice}.") from None


def _holds_times(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.count() > 0 and column.str.contains(_TIME_TEXT).all()
    return column.dtype in (pl.Datetime, pl.Date, pl.Time)
