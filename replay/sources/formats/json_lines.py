"""JSON Lines files. polars finds the types, and Arrow holds every line to them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.json

from replay.errors import SettingError
from replay.sources.formats.frames import from_arrow
from replay.sources.formats.text import blocks, in_parallel
from replay.sources.inputs import Input, Request, locating, reading
from replay.sources.spool import Spool, SpooledSegment, spooled_input
from replay.sources.timestamps.spellings import iso_times
from replay.times.faults import ColumnFault

_HEAD_BYTES = 2**16
_HUGE_INTEGER = pl.Decimal(38, 0)
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]|\\.)*")|NaN')
_ONE_TYPE = "Write it as one type, with null for what is missing, or leave it out with columns=."


def open_json_lines(paths: Sequence[Path], request: Request) -> list[Input]:
    """Each block is held to the types found so far, and searched for its own only if it does not fit them."""
    if unknown := set(request.reader_options) - {"encoding"}:
        raise SettingError(f"JSON Lines files take the reader option 'encoding' alone, not {unknown.pop()!r}.")
    known, spool = pl.Schema(), Spool()
    segments: dict[Path, list[SpooledSegment]] = {path: [] for path in paths}

    def jobs() -> Iterator[tuple[Path, Callable[[], tuple[pl.Schema, pl.DataFrame]]]]:
        nonlocal known
        for path in paths:
            for block in blocks(path, request.reader_options.get("encoding", "utf-8")):
                if not known:
                    with suppress(pl.exceptions.PolarsError):
                        known = _types(block[: block.find(b"\n", _HEAD_BYTES) + 1 or None], request)
                if not block.isspace():
                    yield path, partial(_parse, block, known, request)

    for path, parsed in in_parallel(jobs()):
        with reading(path), locating((), path, sum(segment.rows for segment in segments[path])):
            types, frame = parsed.result()
            known = known if types == known else _widest([known, types])
        segments[path].append(SpooledSegment(spool, frame, filter(request.is_time, frame.columns)))
    schemas = [segment.schema for path in paths for segment in segments[path]]
    for name in filter(request.is_time, known):
        dtypes = {schema[name] for schema in schemas if name in schema} - {pl.Null()}
        if len(dtypes) > 1 and any(dtype.is_temporal() for dtype in dtypes):  # Only some blocks have ISO times.
            return open_json_lines(paths, replace(request, keeps_time_text=True))
    with locating((), paths[0] if len(paths) == 1 else None):
        schema = _widest(schemas)
    if request.columns is not None and not {*request.columns} <= {*schema}:
        # The error for a misspelt name should list the fields that were left unread, too.
        with suppress(pl.exceptions.PolarsError):
            head = next(blocks(paths[0], request.reader_options.get("encoding", "utf-8")), b"").replace(b"\r", b"\n")
            schema = pl.Schema({**dict.fromkeys(pl.scan_ndjson(head).collect_schema(), pl.Null()), **schema})
    return [spooled_input(path, schema, segments[path]) for path in paths]


def _parse(block: bytes, types: pl.Schema, request: Request) -> tuple[pl.Schema, pl.DataFrame]:
    """The types that the block's fields are stored in, and its rows."""
    is_complete = request.columns is not None and {*request.columns} <= {*types} and any(map(request.is_time, types))
    may_ignore = is_complete and not any(dtype.is_nested() for dtype in types.dtypes())
    try:
        if not types or _HUGE_INTEGER in types.dtypes():  # Arrow would take text and fractions for such integers.
            raise pa.ArrowInvalid
        table = _read(block, types, "ignore" if may_ignore else "error")
    except pa.ArrowInvalid:
        block = block.replace(b"\r", b"\n")  # polars does not take it for a line end.
        if b"NaN" in block:  # Not JSON, but what Python writes for a missing number.
            block = _STRING_OR_NAN.sub(lambda found: found[1] or b"null", block)
        try:
            types = _types(block, request)
            table = _read(block, types, "ignore")
        except (pa.ArrowInvalid, pl.exceptions.PolarsError) as error:
            _explain(block, error)
            raise
    for position, column in enumerate(table.column_names):
        is_text = request.is_time(column) and types[column] == pl.String and not request.keeps_time_text
        if is_text and (times := iso_times(table[column])) is not None:
            table = table.set_column(position, column, times)
    return types, from_arrow(table, request) if types else pl.DataFrame(height=table.num_rows)


def _types(block: bytes, request: Request) -> pl.Schema:
    def exact(name: str, dtype: pl.DataType) -> pl.DataType:
        if dtype.is_float() and request.is_time(name):
            return pl.Decimal(38, 18)  # A float has too few digits for seconds with nanoseconds.
        return _HUGE_INTEGER if dtype in (pl.Int128, pl.UInt128) else dtype

    found = pl.scan_ndjson(block, infer_schema_length=None).collect_schema()
    names = [name for name in found if request.columns is None or name in request.columns or request.is_time(name)]
    return pl.Schema(
        {name: exact(name, found[name]) for name in (names if any(map(request.is_time, names)) else found)}
    )


def _widest(schemas: list[pl.Schema]) -> pl.Schema:
    empties = [pl.DataFrame(schema=fields) for fields in dict.fromkeys(tuple(schema.items()) for schema in schemas)]
    try:  # polars would turn numbers into text to match.
        pa.unify_schemas([pa.schema([]), *(each.to_arrow().schema for each in empties)], promote_options="permissive")
    except pa.ArrowException as error:
        field = re.search("Field (.*?) has incompatible", str(error))
        raise ColumnFault(f"Field {field[1] if field else ''!r} mixes types ({error}). {_ONE_TYPE}") from None
    return pl.concat([pl.DataFrame(), *empties], how="diagonal_relaxed").schema


def _explain(block: bytes, error: Exception) -> None:
    if block.lstrip().startswith(b"["):
        raise ColumnFault("It holds a JSON array. Save it as JSON Lines, with one object a line.")
    if mixed := re.search(r"Column\(/(.*)\) changed from (\w+) to (\w+)", str(error)):
        raise ColumnFault(f"Field {mixed[1]!r} mixes {mixed[2]} and {mixed[3]} values. {_ONE_TYPE}")
    for row, line in enumerate(filter(bytes.strip, block.splitlines())):
        if len(line) > 10**6:
            raise ColumnFault("Arrow cannot read a line of over 1 MB. Pass polars.read_ndjson(path) instead.", row)
        with suppress(ValueError):
            if isinstance(json.loads(line, parse_constant=int), dict):
                continue
        problem = "is not JSON Lines, which has one whole object a line, with finite numbers. Is the file truncated?"
        raise ColumnFault(problem, row, line.decode().strip()[:80])


def _with_plain_lists(dtype: pa.DataType) -> pa.DataType:
    """Arrow's JSON reader does not take the large lists that polars asks for."""
    if pa.types.is_large_list(dtype):
        return pa.list_(_with_plain_lists(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct({field.name: _with_plain_lists(field.type) for field in dtype})
    return dtype


def _read(block: bytes, types: pl.Schema, other_fields: str) -> pa.Table:
    schema = pa.schema(_with_plain_lists(pa.struct(types.to_frame().to_arrow().schema)))
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_fields),
    )
    if table.schema != schema:  # Arrow widens a field of nulls instead of refusing its first value.
        raise pa.ArrowInvalid("A field is not of its type.")
    return table
