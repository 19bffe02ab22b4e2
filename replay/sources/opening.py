"""From what a user passes to `add_table` to a `Recording`."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, cast

import polars as pl

from replay.errors import SettingError, SourceError
from replay.sources.external_sort import sort_externally
from replay.sources.in_memory import time_index_name
from replay.sources.layout import Layout
from replay.sources.ordering import Piece, bounds_ns, merge_pieces, most_rows_overlapping
from replay.sources.parts import Request, frame_rows, locating
from replay.sources.paths import Listing, PathName, list_files, names_files
from replay.sources.pieces import Bounds, Cutter
from replay.sources.recording import Recording
from replay.sources.scanning import Scan, scan_files, scan_object
from replay.sources.time_column import DEFAULT_TIME_COLUMN
from replay.times.column import TimeOptions, parse_day, time_reader
from replay.times.zones import Ambiguous, Nonexistent, Zone, require_choice

# Pieces that overlap by more frames than this are sorted on disk instead of merged in memory.
_MOST_FRAMES_HELD = 6


class ArrowStream(Protocol):
    """Frames of pandas and polars, Arrow tables and readers, DuckDB relations and the like."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class ArrowDataset(Protocol):
    def scanner(self) -> Any: ...


Source: TypeAlias = PathName | Sequence[PathName] | pl.DataFrame | pl.LazyFrame | ArrowStream | ArrowDataset
OnNull = Literal["raise", "drop"]


def open_recording(
    source: Source,
    ts_column: str | tuple[str, str] = DEFAULT_TIME_COLUMN,
    *,
    name: str | None,
    fallback_name: str,
    unit: str | None = None,
    format: str | None = None,
    tz: str | datetime.tzinfo | None = None,
    date: str | datetime.date | None = None,
    on_null: OnNull = "raise",
    ambiguous: Ambiguous = "raise",
    nonexistent: Nonexistent = "raise",
    columns: str | Sequence[str] | None = None,
    reader_options: Mapping[str, object] | None = None,
    window: Callable[[str | None], Bounds] = lambda zone: (None, None),
) -> Recording:
    """Check a source, and learn its schema, row count and first and last times.

    `window` is given the time column's zone and returns the inclusive bounds of the rows to keep.
    """
    require_choice("on_null", on_null, ("raise", "drop"))
    zone = None if tz is None else Zone(str(tz), ambiguous, nonexistent)
    options = TimeOptions(unit, format, zone, parse_day(date))
    if ts_column == DEFAULT_TIME_COLUMN:
        ts_column = time_index_name(source, DEFAULT_TIME_COLUMN) or ts_column
    request = Request(_time_columns(ts_column), _columns(columns), reader_options or {})
    with _naming(name or fallback_name):
        listing = _listing(source)
    name = name or (listing and listing.name) or fallback_name
    with _naming(name):
        scan = _scan(source, listing, request)
        layout = Layout(scan.parts, request)
        require_plain_names(layout.time_inputs)
        stored = pl.Schema({column: layout.schema[column] for column in layout.time_inputs})
        with locating(layout.time_inputs, layout.parts[0].path if len(layout.parts) == 1 else None):
            reader = time_reader(stored, options, layout.survey)
        cutter = Cutter(layout, reader, window(reader.dtype.time_zone))
        schema = layout.with_times(layout.schema.to_frame(), pl.Series(dtype=reader.dtype)).schema
        rows_per_frame = frame_rows(schema, max(part.row_bytes for part in layout.parts))
        if scan.in_memory:
            frame = cutter.read_once(layout.parts[0], range(1))
            times = frame[layout.time_column]
            pieces = [Piece(len(times), *bounds_ns(times), lambda: frame)] if len(times) else []
        else:
            pieces = cutter.pieces(rows_per_frame)
        if cutter.null_rows and on_null == "raise":
            raise SourceError(
                f"Column {' + '.join(map(repr, stored))} has {cutter.null_rows:,} null "
                f"time{'s' * (cutter.null_rows > 1)}. The first is in {cutter.first_null}. "
                "Pass on_null='drop' to leave such rows out."
            )

    # `frames` must not hold the scan, which keeps an unsorted frame alive beside the sorted one.
    time_column, in_memory = layout.time_column, scan.in_memory

    def frames() -> Iterator[pl.DataFrame]:
        with _naming(name):
            if in_memory:
                yield _named(frame)
            elif most_rows_overlapping(pieces) <= _MOST_FRAMES_HELD * rows_per_frame:
                yield from map(_named, merge_pieces(pieces, time_column, rows_per_frame))
            else:
                unsorted = (piece.read() for piece in pieces)
                yield from map(_named, sort_externally(unsorted, schema, time_column, rows_per_frame))

    return Recording(
        name=name,
        schema=_named(schema.to_frame()).schema,
        time_column=time_column,
        frames=frames,
        rows=sum(piece.rows for piece in pieces),
        first_ns=min((piece.first_ns for piece in pieces), default=None),
        last_ns=max((piece.last_ns for piece in pieces), default=None),
        in_memory=in_memory,
        dropped_rows=cutter.null_rows,
        passes_end=cutter.passes_end,
        paths=scan.paths,
    )


def read_whole(source: Source, columns: str | Sequence[str] | None = None) -> pl.DataFrame:
    """All the rows of a source, in its own order, as a frame that its owner cannot change."""
    request = Request((), _columns(columns), {})
    layout = Layout(_scan(source, _listing(source), request).parts, request)
    frames = [layout.read(part, range(len(part.group_rows))) for part in layout.parts if any(part.group_rows)]
    require_plain_names(layout.schema)
    return _named(pl.concat(frames) if frames else layout.schema.to_frame())


def paths_of(source: Source) -> list[Path]:
    """The files that a source names, if any."""
    return listing.files if (listing := _listing(source)) else []


def require_plain_names(names: Iterable[str]) -> None:
    for name in names:
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise SourceError(
                f"polars takes the column name {name!r} for a pattern. Rename it, or leave it out with columns=."
            )


def _named(frame: pl.DataFrame) -> pl.DataFrame:
    """polars keeps an empty name in some calls and not in others, so it gets the one that polars would give."""
    return frame.rename({"": f"column_{frame.columns.index('')}"}) if "" in frame.columns else frame


def _listing(source: Source) -> Listing | None:
    return list_files(cast("PathName | Sequence[PathName]", source)) if names_files(source) else None


def _scan(source: Source, listing: Listing | None, request: Request) -> Scan:
    return scan_files(listing, request) if listing else scan_object(source, request)


def _time_columns(ts_column: object) -> tuple[str, ...]:
    if isinstance(ts_column, str):
        return (ts_column,)
    if isinstance(ts_column, tuple | list) and [type(name) for name in set(ts_column)] == [str, str]:
        return tuple(ts_column)
    raise SettingError(f"ts_column={ts_column!r} must be a column's name, or a pair such as ('Date', 'Time').")


def _columns(columns: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if isinstance(columns, str):
        return tuple(name.strip() for name in columns.split(","))
    return None if columns is None else tuple(columns)


@contextmanager
def _naming(table: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        error.args = (f"Table {table!r}: {error}",)
        raise
