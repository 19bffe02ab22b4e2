"""From what a user passes to `add_table` to a `Recording`."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

import polars as pl

from replay.errors import SettingError, SourceError, short_repr
from replay.sources.formats.choice import open_inputs
from replay.sources.formats.frames import time_index_name
from replay.sources.inputs import Input, Request, locating
from replay.sources.layout import DEFAULT_TIME_COLUMN, Layout
from replay.sources.paths import PathName, list_files, name_of, require_one_day
from replay.sources.recording import Recording
from replay.sources.segments import TimedInput, segments_of
from replay.sources.sharing import owned
from replay.sources.sorting import merge_segments
from replay.sources.spool import Spool
from replay.sources.timestamps.dates import only_day
from replay.sources.timestamps.readers import PastMidnight, StoredTimes, TimeOptions, time_readers
from replay.sources.timestamps.strptime import Format
from replay.times.faults import ColumnFault, require_choice
from replay.times.zones import Ambiguous, Nonexistent, Zone


class ArrowStream(Protocol):
    """Frames of pandas and polars, Arrow tables and readers, DuckDB relations and the like."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class ArrowDataset(Protocol):
    def scanner(self) -> Any: ...


type Source = PathName | Sequence[PathName] | pl.DataFrame | pl.LazyFrame | ArrowStream | ArrowDataset
OnNull = Literal["raise", "drop"]
Window = Callable[[str | None], tuple[int | None, int | None]]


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
    window: Window = lambda zone: (None, None),
) -> Recording:
    """Check a source, and learn its schema, row count and first and last times.

    `window` is given the time column's zone and returns the inclusive bounds of the rows to keep.
    """
    require_choice("on_null", on_null, get_args(OnNull))
    zone = None if tz is None else Zone(str(tz), ambiguous, nonexistent)
    unit, format = ("s", None) if format == "%s" else (unit, format)
    day = only_day(date)
    if date is not None and day is None:
        raise SettingError(f"date={short_repr(date)} is not one clear date. Write it like '2024-03-01'.")
    options = TimeOptions(unit, None if format is None else Format(str(format)), zone, day, past_midnight)
    if ts_column == DEFAULT_TIME_COLUMN:
        ts_column = time_index_name(source, DEFAULT_TIME_COLUMN) or ts_column
    request = Request(_time_columns(ts_column), _columns(columns), reader_options or {}, zone, format is not None)
    with _naming(name or fallback_name):
        files = list_files(source)
    name = name or name_of(source) or fallback_name
    with _naming(name):
        if files and day:
            require_one_day(files)
        try:
            return _record(name, open_inputs(source, files, request), request, options, on_null, window)
        except SourceError as error:
            # Text files parse ISO times as they go. To quote one as it is written, they must be read again.
            if not (files and isinstance(error.__context__, ColumnFault)):
                raise
        request = replace(request, keeps_time_text=True)
        return _record(name, open_inputs(source, files, request), request, options, on_null, window)


def _record(
    name: str, inputs: list[Input], request: Request, options: TimeOptions, on_null: OnNull, window: Window
) -> Recording:
    layout = Layout(inputs, request)
    timed, in_memory = _with_times(layout, options, window), inputs[0].is_frame
    segments, require_unchanged = timed[0].whole() if in_memory else (segments_of(timed), lambda: None)
    nulls = [pair for each in timed for pair in each.nulls.items()]
    if (null_rows := sum(count for _, count in nulls)) and on_null == "raise":
        raise SourceError(
            f"Column {' + '.join(map(repr, layout.stored_times))} has {null_rows:,} null time{'s' * (null_rows > 1)}. "
            f"The first is in {nulls[0][0]}. Pass on_null='drop' to leave such rows out."
        )
    merged = partial(merge_segments, segments, layout.time_column, layout.frame_rows)
    # The user's frame must not be kept alive beside our copy, so nothing may refer to its input.
    steps = partial(int, timed[0].backward_steps()) if in_memory else lambda: sum(map(TimedInput.backward_steps, timed))
    return Recording(
        name=name,
        schema=_named(layout.with_times(layout.schema.to_frame(), pl.Series(dtype=timed[0].reader.dtype))).schema,
        time_column=layout.time_column,
        frames=partial(_frames, name, (lambda: (each.read() for each in segments)) if in_memory else merged),
        rows=sum(segment.rows for segment in segments),
        first_ns=min((segment.first_ns for segment in segments), default=None),
        last_ns=max((segment.last_ns for segment in segments), default=None),
        in_memory=in_memory,
        dropped_rows=null_rows,
        skipped_rows=sum(file.skipped_rows for file in inputs),
        backward_steps=steps,
        passes_end=any(each.passes_end for each in timed),
        paths=_paths(inputs),
        option_warnings=request.zone.warnings if request.zone else (),
        require_unchanged=_naming(name)(require_unchanged),
    )


def _with_times(layout: Layout, options: TimeOptions, window: Window) -> list[TimedInput]:
    require_plain_names(names := layout.stored_times)
    spool, first = Spool(), layout.inputs[0]
    timed = [TimedInput(file, layout, spool) for file in layout.inputs]
    columns = [StoredTimes(name, layout.schema[name], [each.survey for each in timed]) for name in names]
    with locating(names, first.path if len(timed) == 1 else None):
        reader_for = time_readers(columns, options, first.day is not None)
    for each in timed:
        with locating(names, each.file.path):
            each.reader = reader_for(each.survey, each.file.day or options.day)
        start_ns, end_ns = window(each.reader.dtype.time_zone)
        each.start_ns = each.start_ns if start_ns is None else start_ns
        each.end_ns = each.end_ns if end_ns is None else end_ns
    return timed


def _frames(name: str, read: Callable[[], Iterable[pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    with _naming(name):
        yield from map(_named, read())


def read_whole(
    source: Source,
    columns: str | Sequence[str] | None = None,
    note_paths: Callable[[tuple[Path, ...]], object] = lambda paths: None,
) -> pl.DataFrame:
    """All the rows of a source, in its own order. `note_paths` is told which files they come from."""
    request = Request((), _columns(columns), {})
    layout = Layout(inputs := open_inputs(source, list_files(source), request), request)
    require_plain_names(layout.schema)
    note_paths(_paths(inputs))
    frames = [layout.read(file, range(len(file.segment_rows))) for file in layout.inputs if any(file.segment_rows)]
    return _named(owned(pl.concat(frames)) if frames else layout.schema.to_frame())


def _paths(inputs: list[Input]) -> tuple[Path, ...]:
    return tuple(path for file in inputs for path in ([file.path] if file.path else file.files_behind))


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
    raise SettingError(
        f"ts_column={short_repr(ts_column)} must be a column's name, or a pair such as ('Date', 'Time')."
    )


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
