"""CSV files. Arrow splits and casts blocks of rows in parallel."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from replay.errors import SettingError, SourceError, require_column
from replay.sources.formats.csv_dialect import Dialect, find_dialect
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.formats.csv_rows import Rows, last_row_end
from replay.sources.formats.csv_types import TEXT, Reading, Tally, choose_readings, examine, read, require_own_marks
from replay.sources.formats.text import Job, blocks, parse_blocks
from replay.sources.inputs import Input, Request
from replay.sources.spool import SpooledSegment, spooled_input

_Findings = tuple[dict[str, Tally], Counter[str], str]
"""A block's tally of each column, how many of its rows each option left out, and its separator."""


def open_csv(paths: Sequence[Path], request: Request) -> list[Input]:
    """Each block is cast by its own values. The files are read again if that is not what all their values say."""
    reader = _CsvReader(request)
    kept = reader.read(paths)
    readings = reader.readings()
    stored = {each for segments in kept.values() for segment in segments for each in segment.schema.items()}
    if wrong := {name: readings[name] for name, dtype in stored if not reader.is_right(name, dtype, readings[name])}:
        del kept
        reader.settled |= wrong
        kept = reader.read(paths)
    schemas = ({name: readings[name].dtype for each in kept[path][:1] for name in each.schema} for path in paths)
    return [
        replace(spooled_input(path, pl.Schema(schema), kept[path]), skipped_rows=reader.left_out[path]["ignore_errors"])
        for path, schema in zip(paths, schemas, strict=True)
    ]


class _CsvReader:
    def __init__(self, request: Request) -> None:
        self._request, self._options = request, CsvOptions.parse(request)
        self._dialect: Dialect | None = None
        # tz= and format= have yet to apply to the time column.
        self.settled = {
            name: Reading(dtype, self._options.decimal_separator or ".")
            for name, dtype in self._options.types.items()
            if not (request.is_time(name) and dtype == pl.Datetime)
        }

    def read(self, paths: Sequence[Path]) -> dict[Path, list[SpooledSegment]]:
        self._tallies, self.left_out = defaultdict[str, Tally](Tally), defaultdict[Path, Counter[str]](Counter)
        self._by_separator = defaultdict[str, dict[str, Tally]](lambda: defaultdict(Tally))
        kept = parse_blocks(paths, self._jobs, self._note, self._request)
        for path in paths:
            for option, rows in self.left_out[path].items():
                # Among other files, one may have nothing but its trailer.
                if rows > (option == "comment" and len(paths) > 1) and not any(each.rows for each in kept[path]):
                    raise SourceError(
                        f"None of the {rows:,} rows of {path} is left, as the reader option {option!r} skips them all. "
                        f"Its columns are {kept[path][0].schema.names()}."
                    )
        return kept

    def readings(self) -> dict[str, Reading]:
        if self._request.columns is None and self._tallies:
            for name in self._options.types:
                require_column(name, self._tallies, "reader_options has a type, but the file", SettingError)
        tallies = {name: tally for name, tally in self._tallies.items() if name not in self.settled}
        times = {name: tallies.pop(name).only_cast for name in list(filter(self._request.is_time, tallies))}
        readings = choose_readings(tallies, self._options, ";" in self._by_separator) | times | self.settled
        if len(self._by_separator) > 1 and not self._options.decimal_separator:
            for separator, own in self._by_separator.items():
                require_own_marks(own, readings, self._options, separator)
        return readings

    def is_right(self, name: str, stored: pl.DataType, reading: Reading) -> bool:
        """Whether a block's values are those of `reading`, or can be widened to them."""
        if stored == pl.Float64 and name not in self.settled:
            return reading == Reading(stored, ".")
        return stored in (pl.Null, reading.dtype) or (stored == pl.Int64 and reading.dtype == pl.Float64)

    def _jobs(self, path: Path) -> Iterator[Job[_Findings]]:
        options, dialect = self._options, None
        for block in blocks(path, options.encoding, partial(last_row_end, quote=options.quote.encode())):
            if dialect is None:
                is_alike = self._dialect and self._dialect.fits(block)
                dialect = self._dialect = (
                    self._dialect if is_alike else find_dialect(block, path, options, self._request)
                )
                del block[: len(dialect.preamble) if dialect else 0]
            if dialect:
                yield partial(self._parse, block, dialect)

    def _parse(self, block: bytearray, dialect: Dialect) -> tuple[pl.DataFrame, _Findings]:
        request, rows = self._request, Rows(block, dialect, self._options)
        columns, tallies = {}, {}
        for name in request.narrow(dialect.names):
            (text, quoted), is_time = rows.columns[name], request.is_time(name)
            if reading := self.settled.get(name, TEXT if is_time and request.keeps_time_text else None):
                tallies[name], columns[name] = Tally(), read(pl.Series(name, text), reading, request.zone)
            else:
                tallies[name], columns[name] = examine(text, quoted, is_time)
            if is_time and columns[name].dtype == pl.String:
                rows.refuse_trailer(columns[name])
        return pl.DataFrame(columns), (tallies, rows.left_out, dialect.delimiter)

    def _note(self, findings: _Findings, path: Path, first_row: int) -> None:
        self.left_out[path] += findings[1]
        for name, tally in findings[0].items():
            self._tallies[name].add(tally, path, first_row)
            self._by_separator[findings[2]][name].add(tally, path, first_row)
