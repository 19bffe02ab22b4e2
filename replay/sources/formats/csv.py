"""CSV files. DuckDB finds the separator, and Arrow splits and casts blocks of rows in parallel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from replay.errors import SettingError, SourceError, require_column
from replay.sources.formats.csv_dialect import Dialect, find_dialect
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.formats.csv_rows import Rows, last_row_end
from replay.sources.formats.csv_types import Reading, Tally, choose_readings, examine, only_reading, read
from replay.sources.formats.text import blocks, in_parallel
from replay.sources.inputs import Input, Request, locating, reading
from replay.sources.spool import Spool, SpooledSegment, spooled_input
from replay.sources.timestamps.spellings import without_missing
from replay.times.faults import ColumnFault


@dataclass
class _Parsed:
    frame: pl.DataFrame
    skipped: int
    tallies: dict[str, Tally]
    readings: dict[str, Reading | None]
    """How each column was read. None for one with no values, which can become any type."""


def open_csv(paths: Sequence[Path], request: Request) -> list[Input]:
    return _CsvReader(request).read(paths, {})


class _CsvReader:
    """Types each block by its own values, and reads the files again only if all their values say otherwise."""

    def __init__(self, request: Request) -> None:
        self._request, self._options = request, CsvOptions.parse(request)
        self._has_semicolons = False

    def read(self, paths: Sequence[Path], settled: Mapping[str, Reading]) -> list[Input]:
        spool, skipped = Spool(), Counter[Path]()
        tallies, used = defaultdict[str, Tally](Tally), defaultdict[str, set[Reading | None]](set)
        segments: dict[Path, list[SpooledSegment]] = {path: [] for path in paths}
        names: dict[Path, list[str]] = {path: [] for path in paths}
        for path, job in in_parallel(self._jobs(paths, settled)):
            first_row = sum(segment.rows for segment in segments[path])
            with reading(path), locating((), path, first_row):
                parsed = job.result()
            names[path] = parsed.frame.columns
            skipped[path] += parsed.skipped
            for name, tally in parsed.tallies.items():
                tallies[name].add(tally, path, first_row)
                used[name].add(parsed.readings[name])
            if parsed.frame.height:
                segments[path].append(SpooledSegment(spool, parsed.frame, filter(self._request.is_time, names[path])))
        for path in paths:
            if skipped[path] and not segments[path]:
                raise SourceError(f"None of the {skipped[path]:,} rows of {path} fits its columns {names[path]}.")
        if self._request.columns is None and tallies:
            for name in self._options.types:
                require_column(name, tallies, "reader_options has a type, but the file", SettingError)
        readings = settled or self._choose(tallies)
        if not settled and not all(_widens(each, readings[name]) for name in used for each in used[name]):
            del spool, segments
            return self.read(paths, readings)
        dtypes = {name: chosen.dtype for name, chosen in readings.items()}
        schemas = {path: pl.Schema({name: dtypes[name] for name in names[path]}) for path in paths}
        return [
            replace(spooled_input(path, schemas[path], segments[path]), skipped_rows=skipped[path]) for path in paths
        ]

    def _jobs(
        self, paths: Sequence[Path], settled: Mapping[str, Reading]
    ) -> Iterator[tuple[Path, Callable[[], _Parsed]]]:
        dialect: Dialect | None = None
        options = self._options
        for path in paths:
            is_first = True
            for block in blocks(path, options.encoding, partial(last_row_end, quote=options.quote.encode())):
                if is_first and not (dialect and dialect.fits(block)):
                    dialect = find_dialect(block, path, options, self._request)
                if dialect:
                    self._has_semicolons |= dialect.delimiter == ";"
                    yield path, partial(self._parse, block[len(dialect.preamble) * is_first :], dialect, settled)
                    is_first = False

    def _parse(self, block: bytes, dialect: Dialect, settled: Mapping[str, Reading]) -> _Parsed:
        request, rows = self._request, Rows(block, dialect, self._options)
        positions = {name: position for position, name in enumerate(dialect.names)}
        texts = {name: rows.text(positions[name]) for name in request.narrow(dialect.names)}
        examined = {name: examine(*texts[name], request.is_time(name)) for name in texts}
        tallies = {name: tally for name, (tally, _) in examined.items()}
        readings = {name: only_reading(tally) for name, tally in tallies.items()}
        with suppress(SourceError):  # The rest of the file may settle what this block cannot.
            readings = dict(settled or self._choose(tallies))
        columns, used = [], dict[str, Reading | None]()
        for name, (tally, values) in examined.items():
            text, chosen = texts[name][0], readings[name]
            used[name] = None if text.null_count == len(text) else chosen
            if request.is_time(name) and values.dtype == pl.String and len(text):
                _refuse_trailer(rows, values, self._options)
            if used[name] is None:
                values = pl.Series(dtype=pl.Null).clear(len(text))
            elif (
                (not tally.values and chosen.dtype != pl.String)
                or values.dtype != chosen.dtype
                or name in self._options.types
            ):
                try:
                    values = read(pl.Series(text), chosen, request.zone)
                except ColumnFault as fault:
                    fault.problem = f"in column {name!r} {fault.problem}"
                    raise
            columns.append(values.alias(name))
        return _Parsed(pl.DataFrame({column.name: column for column in columns}), rows.skipped, tallies, used)

    def _choose(self, tallies: Mapping[str, Tally]) -> dict[str, Reading]:
        request, options = self._request, self._options
        inferred = {
            name: tally for name, tally in tallies.items() if name not in options.types and not request.is_time(name)
        }
        readings = choose_readings(inferred, options, self._has_semicolons)
        for name in tallies.keys() - inferred.keys():
            dtype = options.types.get(name)
            if dtype is None or (request.is_time(name) and dtype == pl.Datetime):
                # Any other time stays text: a float would lose digits, and tz= and format= have yet to apply.
                dtype = only_reading(tallies[name]).dtype
                dtype = (
                    dtype
                    if dtype == pl.Int64 or (dtype == pl.Datetime and not request.keeps_time_text)
                    else pl.String()
                )
            readings[name] = Reading(dtype, options.decimal_separator or ".")
        return readings


def _widens(used: Reading | None, final: Reading) -> bool:
    """Whether values that were read in one way can be cast to what the other would give."""
    return used in (None, final) or (used == Reading(pl.Int64(), final.decimal_mark) and final.dtype == pl.Float64)


def _refuse_trailer(rows: Rows, times: pl.Series, options: CsvOptions) -> None:
    """A last row such as END|20240301|1000|| has all its separators, but no time."""
    row = len(times) - 1
    time, first = without_missing(times[row:])[0], rows.text(0)[0][row].as_py() or ""
    if row and time and not any(map(str.isdigit, time)) and (word := rows.trailer_word(first, row)):
        raise ColumnFault(
            f"starts a row with no time. If it is a trailer, pass {options.remedy(comment=word)}.", row, first
        )
