"""JSON Lines files. polars finds the types, and Arrow holds every line to them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
_PARALLEL_BYTES = 2**20
_STRING_OR_NAN = re.compile(r'("(?:[^"\\]|\\.)*")|NaN')


def open_json_lines(paths: Sequence[Path], request: Request, spool: Spool) -> list[Part]:
    if unknown := set(request.reader_options) - {"encoding"}:
        raise SettingError(f"JSON Lines files take the reader option 'encoding' alone, not {unknown.pop()!r}.")
    encoding = request.reader_options.get("encoding", "utf-8")
    parser = _Parser(request, encoding)

    def read(path: Path) -> Part:
        with reading(path), ReadAhead(_blocks(path, encoding)) as blocks:
            return spool.part(path, parser.schema, (parser.parse(block, path) for block in blocks))

    parts = list(map(read, paths))
    return list(map(read, paths)) if parser.has_changed_types else parts


class _Parser:
    """Finding types costs more than parsing, so it is done only for a block that does not fit those known."""

    def __init__(self, request: Request, encoding: object) -> None:
        self._request, self._encoding = request, encoding
        self._known = pl.DataFrame()
        self.schema = pl.Schema()
        self.has_changed_types = False
        """Whether blocks have been parsed with different types, and so must be parsed again."""

    def parse(self, block: bytes, path: Path) -> pl.DataFrame:
        # A field that is not known yet may be wanted, unless all the wanted ones are known and have no fields.
        has_all = len(self.schema) < self._known.width and not any(each.is_nested() for each in self.schema.dtypes())
        with suppress(pa.ArrowInvalid):
            frame = _read(block, self.schema, _PARALLEL_BYTES, "ignore" if has_all else "error")
            if self.schema and frame.schema == self.schema:
                return frame
        found = _types(block, path, self._encoding).to_frame()
        self._known = known = pl.concat([self._known, found], how="diagonal_relaxed")
        before, wanted = self.schema, self._request.narrow(known.columns)
        self.schema = pl.Schema({name: _exact(name, known.schema[name], self._request) for name in wanted})
        self.has_changed_types |= bool(before) and before != self.schema
        try:
            return _read(block, self.schema, len(block), "ignore")
        except pa.ArrowInvalid as error:
            if mixed := re.search(r"Column\(/(.*)\) changed from (\w+) to (\w+)", str(error)):
                raise SourceError(
                    f"Field {mixed[1]!r} of {path} mixes {mixed[2]} and {mixed[3]} values. "
                    "Write it as one type, with null for what is missing, or leave it out with columns=."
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
    return pl.Decimal(38, 0) if dtype in (pl.Int128, pl.UInt128) else dtype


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
