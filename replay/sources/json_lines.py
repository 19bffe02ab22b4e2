"""JSON Lines files. polars finds the types, and Arrow holds every line to them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.json

from replay.errors import SettingError, SourceError
from replay.sources.in_memory import from_arrow
from replay.sources.parts import Part, Request, reading
from replay.sources.read_ahead import ReadAhead
from replay.sources.scratch import Spool
from replay.sources.text_files import open_text

_BLOCK_CHARACTERS = 16 * 2**20
_PARALLEL_BYTES = _LONGEST_LINE_BYTES = 2**20
_HUGE_INTEGER = pl.Decimal(38, 0)
_STRING_OR_NAN = re.compile(r'("(?:[^"\\]|\\.)*")|NaN')


def open_json_lines(paths: Sequence[Path], request: Request) -> list[Part]:
    """Finding types costs more than parsing, so all blocks are searched only if one does not fit the first's."""
    if unknown := set(request.reader_options) - {"encoding"}:
        raise SettingError(f"JSON Lines files take the reader option 'encoding' alone, not {unknown.pop()!r}.")
    encoding = request.reader_options.get("encoding", "utf-8")

    def types(paths: Sequence[Path], most_blocks: int | None) -> pl.Schema:
        empty = pl.DataFrame()
        for path in paths:
            with reading(path):
                for block in islice(_blocks(path, encoding), most_blocks):
                    empty = pl.concat([empty, _types(block, path, encoding).to_frame()], how="diagonal_relaxed")
        return empty.schema

    def parts(found: pl.Schema, parse: Callable[[bytes, pl.Schema, Path], pl.DataFrame]) -> Iterator[Part]:
        schema = pl.Schema({name: _exact(name, found[name], request) for name in request.narrow(found.names())})
        spool = Spool()
        for path in paths:
            with reading(path), ReadAhead(_blocks(path, encoding)) as blocks:
                yield spool.part(path, schema, (parse(block, schema, path) for block in blocks))

    first = types(paths[:1], 1)
    with suppress(_MisfitError):
        return list(parts(first, lambda block, schema, _: _parse_if_fitting(block, schema, len(schema) < len(first))))
    return list(parts(types(paths, None), _parse))


class _MisfitError(Exception):
    """A block may have fields or types that the first has not."""


def _parse_if_fitting(block: bytes, schema: pl.Schema, has_all_wanted: bool) -> pl.DataFrame:
    may_ignore = has_all_wanted and not any(dtype.is_nested() for dtype in schema.dtypes())
    if schema and _HUGE_INTEGER not in schema.dtypes():  # Arrow would take text and fractions for such integers
        with suppress(pa.ArrowInvalid):
            frame = _read(block, schema, _PARALLEL_BYTES, "ignore" if may_ignore else "error")
            if frame.schema == schema:
                return frame
    raise _MisfitError


def _parse(block: bytes, schema: pl.Schema, path: Path) -> pl.DataFrame:
    try:
        return _read(block, schema, len(block), "ignore")
    except pa.ArrowInvalid as error:
        if mixed := re.search(r"Column\(/(.*)\) changed from (\w+) to (\w+)", str(error)):
            raise SourceError(
                f"Field {mixed[1]!r} of {path} mixes {mixed[2]} and {mixed[3]} values. "
                "Write it as one type, with null for what is missing, or leave it out with columns=."
            ) from error
        if max(map(len, block.splitlines())) > _LONGEST_LINE_BYTES:
            raise SourceError(
                f"{path} has a line of over 1 MB, which Arrow cannot read. Pass polars.read_ndjson(path) instead."
            ) from error
        raise


def _types(block: bytes, path: Path, encoding: object) -> pl.Schema:
    try:
        return pl.scan_ndjson(block, infer_schema_length=None).collect_schema()
    except pl.exceptions.PolarsError:
        _name_broken_line(path, encoding)
        raise


def _name_broken_line(path: Path, encoding: object) -> None:
    with open_text(path, encoding) as text:
        for number, line in enumerate(text, 1):
            try:
                json.loads(line.replace("Infinity", "?").strip() or "{}")
            except json.JSONDecodeError as error:
                raise SourceError(
                    f"Line {number} of {path} is not JSON ({error.msg}): {line.strip()[:80]!r}. "
                    "Each line must hold one whole object, with finite numbers. Is the file truncated?"
                ) from None


def _exact(name: str, dtype: pl.DataType, request: Request) -> pl.DataType:
    if dtype.is_float() and request.is_time(name):
        return pl.Decimal(38, 18)  # A float has too few digits for seconds with nanoseconds.
    return _HUGE_INTEGER if dtype in (pl.Int128, pl.UInt128) else dtype


def _blocks(path: Path, encoding: object) -> Iterator[bytes]:
    with open_text(path, encoding) as text:
        while block := text.read(_BLOCK_CHARACTERS) + text.readline():
            if block.lstrip().startswith("["):
                raise SourceError(f"{path} holds a JSON array. Save it as JSON Lines, with one object a line.")
            if "NaN" in block:  # Not JSON, but what Python writes for a missing number.
                block = _STRING_OR_NAN.sub(lambda found: found[1] or "null", block)
            if block.strip():
                yield block.encode()


def _with_plain_lists(dtype: pa.DataType) -> pa.DataType:
    """Arrow's JSON reader does not take the large lists that polars asks for."""
    if pa.types.is_large_list(dtype):
        return pa.list_(_with_plain_lists(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct({field.name: _with_plain_lists(field.type) for field in dtype})
    return dtype


def _read(block: bytes, schema: pl.Schema, bytes_per_thread: int, other_fields: str) -> pl.DataFrame:
    types = pa.schema(_with_plain_lists(pa.struct(schema.to_frame().to_arrow().schema)))
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(block_size=bytes_per_thread),
        pyarrow.json.ParseOptions(explicit_schema=types, unexpected_field_behavior=other_fields),
    )
    return from_arrow(table)
