"""Telling a CSV file's header and rows from its titles, comments, blank lines and broken lines."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import median_high

import polars as pl

from replay.errors import SourceError
from replay.sources.csv_options import CsvOptions
from replay.sources.in_memory import require_distinct
from replay.sources.parts import Request, place

_HEAD_LINES = 500
_COMMENT = "#"


def data_rows(
    batches: Iterator[pl.DataFrame], path: Path, request: Request, options: CsvOptions
) -> Iterator[pl.DataFrame]:
    """The rows under the header, trimmed, with empty values as nulls. The first frame may be empty.

    In `batches` an empty value is "", and a null means that the line ended before that column.
    """
    trimmed = (batch.select(pl.all().str.strip_chars()) for batch in batches)
    filled = (batch.filter(pl.any_horizontal(pl.all() != "")) for batch in trimmed)
    first = next((batch for batch in filled if batch.height), None)
    if first is None:
        return
    head = [_without_trailing_blanks(line) for line in first.head(_HEAD_LINES).iter_rows()]
    header: list[str] = []
    if options.has_header:
        position = _header_position(head, request)
        header, first = head[position], first.slice(position + 1)
    names = options.names or _names(header or [""] * max(map(len, head)))
    require_distinct(names, place(path))
    wanted = request.narrow(names)
    first_row = 0
    for batch in chain([first], filled):
        rows = _whole_rows(batch, len(names), header or names, options, path, first_row)
        first_row += rows.height
        values = rows.select(pl.nth(range(len(names))).replace(["", *options.null_words], None))
        yield values.rename(dict(zip(values.columns, names, strict=True)))[wanted]


def _without_trailing_blanks(line: tuple[str | None, ...]) -> list[str]:
    reach = max(index for index, value in enumerate(line) if value) + 1
    return [value or "" for value in line[:reach]]


def _header_position(head: list[list[str]], request: Request) -> int:
    """The first line that names the time column, or else the first that is as long as the rows are."""
    row_length = median_high(map(len, head[len(head) // 2 :]))

    def likeness(position: int) -> tuple[bool, bool, bool]:
        line = head[position]
        is_comment = line[0].startswith(_COMMENT)
        is_long = len(line) >= row_length
        return any(map(request.is_time, _names(line))), is_long, is_long and not is_comment

    return max(range(len(head)), key=likeness)


def _names(header: list[str]) -> list[str]:
    # NumPy and others write the header as a comment.
    first = header[0].removeprefix(_COMMENT + " ").strip()
    return [name or f"column{index}" for index, name in enumerate([first, *header[1:]])]


def _whole_rows(
    lines: pl.DataFrame, width: int, header: list[str], options: CsvOptions, path: Path, first_row: int
) -> pl.DataFrame:
    is_short = pl.nth(width - 1).is_null()
    is_long = pl.any_horizontal(pl.nth(range(width, lines.width)) != "").fill_null(False)
    is_padded = pl.all_horizontal(pl.lit(True), pl.nth(range(1, lines.width)).fill_null("") == "")
    # A whole row that starts with "#" is data: a spreadsheet's #N/A, or a channel's name.
    is_comment = pl.first().str.starts_with(_COMMENT).fill_null(False) & (is_short | is_padded)
    # Files that were joined end to end repeat their header.
    is_header = pl.all_horizontal(pl.nth(index).eq_missing(name) for index, name in enumerate(header))
    rows = lines.filter(~is_comment & ~is_header)
    is_broken = is_long if options.pads_short_rows else is_long | is_short
    if options.skips_bad_rows:
        return rows.filter(~is_broken)
    broken = rows.select(is_broken).to_series()
    if broken.any():
        row = broken.arg_true()[0]
        values = [value for value in rows.row(row) if value is not None]
        advice = (
            "The file may be truncated, or a quote left open. To fill short rows with nulls, "
            "pass reader_options={'null_padding': True}"
            if len(values) < width
            else "A value that holds the separator, such as a decimal comma, must be in quotes. "
            "To skip such rows, pass reader_options={'ignore_errors': True}"
        )
        raise SourceError(
            f"The values {values}{place(path, first_row + row)} do not fit the {width} columns {header}. {advice}."
        )
    return rows
