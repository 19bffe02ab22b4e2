"""JSON Lines files. polars finds the types, and Arrow holds every line to them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.json

from replay.errors import SettingError
from replay.sources.formats.frames import from_arrow
from replay.sources.formats.text import Job, blocks, last_line_end, parse_blocks
from replay.sources.inputs import Input, Request, locating
from replay.sources.long_integers import EXACT_IN_FLOAT, first_rounded, float_parts, is_long
from replay.sources.spool import SpooledSegment, spooled_input
from replay.sources.timestamps.spellings import iso_times
from replay.times.faults import ColumnFault

_HEAD_BYTES = 2**16
_HUGE_INTEGER = pl.Decimal(38, 0)
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\]|\\.)*")|NaN')
_LONG_INTEGER = re.compile(rb"(?<![-+.\w])-?[0-9]{16,}+(?=\s*[,\]}])")
_ONE_TYPE = "Write it as one type, with null for what is missing, or leave it out with columns=."


def open_json_lines(paths: Sequence[Path], request: Request) -> list[Input]:
    """Each block is held to the types found so far, and searched for its own only if it does not fit them."""
    if unknown := set(request.reader_options) - {"encoding"}:
        raise SettingError(f"JSON Lines files take the reader option 'encoding' alone, not {unknown.pop()!r}.")
    known = pl.Schema()

    def jobs_of(path: Path) -> Iterator[Job[pl.Schema]]:
        for block in blocks(path, request.reader_options.get("encoding", "utf-8"), last_line_end):
            if not block.isspace():
                yield partial(_parse, block, known, request)

    def note(types: pl.Schema, *_: object) -> None:
        nonlocal known
        known = known if types == known else _widest([known, types])

    kept = parse_blocks(paths, jobs_of, note, request)
    schemas = [segment.schema for segments in kept.values() for segment in segments]
    for name in filter(request.is_time, known):
        dtypes = {schema[name] for schema in schemas if name in schema} - {pl.Null()}
        if len(dtypes) > 1 and any(dtype.is_temporal() for dtype in dtypes):  # Only some blocks have ISO times.
            return open_json_lines(paths, replace(request, keeps_time_text=True))
    # The fields that were left unread are listed too, for the error about a misspelt name.
    schema = pl.Schema({**known, **_widest(schemas)})
    for path, segments in kept.items():
        with locating((), path):
            for segment in segments:
                _require_exact_when_widened(segment, schema)
    return [spooled_input(path, schema, kept[path]) for path in paths]


def _parse(block: bytes | bytearray, types: pl.Schema, request: Request) -> tuple[pl.DataFrame, pl.Schema]:
    """The block's rows, and the types that its fields are stored in."""
    try:
        types = types or _types(block[: block.find(b"\n", _HEAD_BYTES) + 1 or None], request)
        if _HUGE_INTEGER in types.dtypes():  # Arrow would take text and fractions for such integers.
            raise pa.ArrowInvalid
        # A new field must make the read fail, so that it is found, unless all that are wanted are known already.
        is_complete = request.columns is not None and {*request.columns} <= {*types}
        is_complete &= any(map(request.is_time, types))
        table = _read(block, types, request, is_complete and not any(dtype.is_nested() for dtype in types.dtypes()))
    except pa.ArrowInvalid, pl.exceptions.PolarsError:
        block = bytes(block).replace(b"\r", b"\n")  # polars does not take it for a line end.
        if b"NaN" in block:  # Not JSON, but what Python writes for a missing number.
            block = _STRING_OR_NAN.sub(lambda found: found[1] or b"null", block)
        try:
            table = _read(block, types := _types(block, request), request, ignores_others=True)
        except (pa.ArrowInvalid, pl.exceptions.PolarsError) as error:
            _explain(block, error)
            raise
    for position, column in enumerate(table.column_names):
        is_text = request.is_time(column) and types[column] == pl.String and not request.keeps_time_text
        if is_text and (times := iso_times(table[column])) is not None:
            table = table.set_column(position, column, times)
    frame = from_arrow(table, request) if table.num_columns else pl.DataFrame(height=table.num_rows)
    for values in frame:
        if any(is_long(part).any() for part in float_parts(values, values.dtype)):
            _refuse_rounded(values.name, _parsed_as_float(values, block, request))
    return frame, types


def _parsed_as_float(values: pl.Series, block: bytes | bytearray, request: Request) -> int | None:
    """The first long integer that Arrow made a float of. Such floats change when those integers are set to 0."""
    [zeroed] = pl.DataFrame(_read(_LONG_INTEGER.sub(b"0", block), values.to_frame().schema, request, True))
    pairs = zip(float_parts(values, values.dtype), float_parts(zeroed, values.dtype), strict=True)
    changed = {number for before, after in pairs for number in before.filter(before != after)}
    written = _LONG_INTEGER.findall(block) if changed else []
    return next((int(each) for each in written if float(each) in changed and abs(int(each)) > EXACT_IN_FLOAT), None)


def _require_exact_when_widened(segment: SpooledSegment, schema: pl.Schema) -> None:
    if widened := [name for name, dtype in segment.schema.items() if dtype not in (pl.Null, schema[name])]:
        for values in segment.load()[widened]:
            _refuse_rounded(values.name, first_rounded(values, schema[values.name]))


def _refuse_rounded(field: str, integer: object) -> None:
    if integer:
        raise ColumnFault(
            f"Field {field!r} holds floats, and integers such as {integer} that a float would round. "
            "Write its values as strings, or leave it out with columns=."
        )


def _types(block: bytes | bytearray, request: Request) -> pl.Schema:
    """The types of all the fields. Those that are not wanted are Null."""

    def exact(name: str, dtype: pl.DataType) -> pl.DataType:
        if dtype.is_float() and request.is_time(name):
            return pl.Decimal(38, 18)  # A float has too few digits for seconds with nanoseconds.
        return pl.Null() if not request.wants(name) else _HUGE_INTEGER if dtype in (pl.Int128, pl.UInt128) else dtype

    found = pl.scan_ndjson(bytes(block), infer_schema_length=None).collect_schema()
    return pl.Schema({name: exact(name, dtype) for name, dtype in found.items()})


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


def _read(block: bytes | bytearray, types: pl.Schema, request: Request, ignores_others: bool) -> pa.Table:
    wanted = pl.Schema({name: dtype for name, dtype in types.items() if request.wants(name)})
    schema = pa.schema(_with_plain_lists(pa.struct(wanted.to_arrow(compat_level=pl.CompatLevel.oldest()))))
    return pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if ignores_others else "error"),
    )
