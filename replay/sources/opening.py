"""From what a user passes to `add_table` to a `Recording`."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import polars as pl

from replay.errors import SettingError, SourceError
from replay.sources.formats.choice import open_inputs
from replay.sources.formats.frames import overwrite_check, time_index_name
from replay.sources.formats.queries import files_behind, is_query
from replay.sources.inputs import Request, locating
from replay.sources.layout import Layout
from replay.sources.paths import Listing, PathName, list_files, require_one_day
from replay.sources.recording import Recording
from replay.sources.segments import TimedInput, Window
from replay.sources.sorting.merge import Segment, merge_segments, most_rows_overlapping
from replay.sources.sorting.on_disk import cut_on_disk
from replay.sources.spool import Spool
from replay.sources.timestamps.dates import parse_day
from replay.sources.timestamps.finding import DEFAULT_TIME_COLUMN
from replay.sources.timestamps.readers import PastMidnight, TimeOptions, time_readers
from replay.sources.timestamps.strptime import Format
from replay.times.faults import ColumnFault
from replay.times.zones import Ambiguous, Nonexistent, Zone, require_choice

# Segments that overlap by more frames than this are sorted on disk instead of merged in memory.
_MOST_FRAMES_HELD = 6
_FRAMES_SORTED_AT_ONCE = 3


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
    past_midnight: PastMidnight = "raise",
    on_null: OnNull = "raise",
    ambiguous: Ambiguous = "raise",
    nonexistent: Nonexistent = "raise",
    columns: str | Sequence[str] | None = None,
    reader_options: Mapping[str, object] | None = None,
    window: Callable[[str | None], Window] = lambda zone: (None, None),
) -> Recording:
    """Check a source, and learn its schema, row count and first and last times.

    `window` is given the time column's zone and returns the inclusive bounds of the rows to keep.
    """
    require_choice("on_null", on_null, ("raise", "drop"))
    zone = None if tz is None else Zone(str(tz), ambiguous, nonexistent)
    unit, format = ("s", None) if format == "%s" else (unit, format)
    options = TimeOptions(unit, None if format is None else Format(str(format)), zone, parse_day(date), past_midnight)
    if ts_column == DEFAULT_TIME_COLUMN:
        ts_column = time_index_name(source, DEFAULT_TIME_COLUMN) or ts_column
    request = Request(_time_columns(ts_column), _columns(columns), reader_options or {}, zone, format is not None)
    with _naming(name or fallback_name):
        listing = list_files(source)
    name = name or (listing and listing.name) or fallback_name
    with _naming(name):
        if listing and options.day:
            require_one_day(listing)
        record = partial(_record, source, listing, name, options, on_null, window)
        try:
            return record(request)
        except SourceError as error:
            # Text files parse ISO times as they go. To quote one as it is written, they must be read again.
            if not (listing and isinstance(error.__context__, ColumnFault)):
                raise
        return record(replace(request, keeps_time_text=True))


def _record(
    source: Source,
    listing: Listing | None,
    name: str,
    options: TimeOptions,
    on_null: OnNull,
    window: Callable[[str | None], Window],
    request: Request,
) -> Recording:
    inputs = open_inputs(source, listing, request)
    layout = Layout(inputs, request)
    timed, dtype = _with_times(layout, options, window)
    in_memory = listing is None and not is_query(source)
    owners = {segment: each for each in timed for segment in (each.whole() if in_memory else each.segments())}
    segments = list(owners)
    null_rows = sum(each.null_rows for each in timed)
    if null_rows and on_null == "raise":
        raise SourceError(
            f"Column {' + '.join(map(repr, layout.stored_times))} has {null_rows:,} null time{'s' * (null_rows > 1)}. "
            f"The first is in {next(each.first_null for each in timed if each.null_rows)}. "
            "Pass on_null='drop' to leave such rows out."
        )
    held = segments[0].read(range(1)) if inputs[0].is_shared and segments else None
    first_ns, last_ns = _true_bounds(owners)
    # A frame that had to be sorted must not be kept alive beside the sorted one.
    steps = partial(int, timed[0].backward_steps()) if in_memory else partial(_backward_steps, timed)
    return Recording(
        name=name,
        schema=_named(layout.with_times(layout.schema.to_frame(), pl.Series(dtype=dtype))).schema,
        time_column=layout.time_column,
        frames=partial(_frames, name, segments, layout.time_column, None if in_memory else layout.frame_rows),
        rows=sum(segment.rows for segment in segments),
        first_ns=first_ns,
        last_ns=last_ns,
        in_memory=in_memory,
        dropped_rows=null_rows,
        skipped_rows=sum(file.skipped_rows for file in inputs),
        backward_steps=steps,
        require_unchanged=overwrite_check(name, held),
        passes_end=any(each.passes_end for each in timed),
        paths=tuple(listing.files if listing else files_behind(source)),
    )


def _with_times(
    layout: Layout, options: TimeOptions, window: Callable[[str | None], Window]
) -> tuple[list[TimedInput], pl.Datetime]:
    require_plain_names(layout.stored_times)
    first = layout.inputs[0]
    stored = pl.Schema({column: layout.schema[column] for column in layout.stored_times})
    with locating(stored, first.path if len(layout.inputs) == 1 else None):
        reader_for = time_readers(stored, options, partial(layout.survey, layout.inputs), first.day is not None)
    readers = {}
    for file in layout.inputs:
        with locating(stored, file.path):
            readers[file] = reader_for(partial(layout.survey, [file]), file.day or options.day)
    dtype, spool = readers[first].dtype, Spool()
    bounds = window(dtype.time_zone)
    return [TimedInput(file, layout, reader, bounds, spool) for file, reader in readers.items()], dtype


def _true_bounds(owners: Mapping[Segment, TimedInput]) -> Window:
    """The first and last times. Only the segments whose bounds reach further than the times found are read."""
    first_ns = last_ns = None
    for segment in sorted(owners, key=lambda each: each.first_ns):
        if first_ns is None or segment.first_ns < first_ns:
            first_ns = min(owners[segment].true_end(segment, 0), segment.last_ns if first_ns is None else first_ns)
    for segment in sorted(owners, key=lambda each: -each.last_ns):
        if last_ns is None or segment.last_ns > last_ns:
            last_ns = max(owners[segment].true_end(segment, 1), segment.first_ns if last_ns is None else last_ns)
    return first_ns, last_ns


def _backward_steps(timed: list[TimedInput]) -> int:
    return sum(each.backward_steps() for each in timed)


def _frames(name: str, segments: list[Segment], time_column: str, frame_rows: int | None) -> Iterator[pl.DataFrame]:
    """The rows in time order. Without `frame_rows`, each segment is handed over as it is."""
    with _naming(name):
        if frame_rows is None:
            yield from (_named(segment.read(segment.span)) for segment in segments)
            return
        if most_rows_overlapping(segments) > _MOST_FRAMES_HELD * frame_rows:
            segments = cut_on_disk(segments, time_column, _FRAMES_SORTED_AT_ONCE * frame_rows)
        yield from map(_named, merge_segments(segments, time_column, frame_rows))


def read_whole(source: Source, columns: str | Sequence[str] | None = None) -> pl.DataFrame:
    """All the rows of a source, in its own order, as a frame that its owner cannot change."""
    request = Request((), _columns(columns), {})
    layout = Layout(open_inputs(source, list_files(source), request), request)
    frames = [layout.read(file, range(len(file.segment_rows))) for file in layout.inputs if any(file.segment_rows)]
    require_plain_names(layout.schema)
    return _named(pl.concat(frames) if frames else layout.schema.to_frame())


def paths_of(source: Source) -> list[Path]:
    """The files that a source reads, if any."""
    return listing.files if (listing := list_files(source)) else files_behind(source)


def require_plain_names(names: Iterable[str]) -> None:
    for name in names:
        if name == "*" or (name.startswith("^") and name.endswith("$")):
            raise SourceError(
                f"polars takes the column name {name!r} for a pattern. Rename it, or leave it out with columns=."
            )


def _named(frame: pl.DataFrame) -> pl.DataFrame:
    """polars keeps an empty name in some calls and not in others, so it gets the one that polars would give."""
    return frame.rename({"": f"column_{frame.columns.index('')}"}) if "" in frame.columns else frame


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
