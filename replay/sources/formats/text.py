"""What CSV and JSON Lines share: a file as blocks of whole lines, which are parsed in parallel."""

import codecs
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from replay.errors import SettingError, SourceError
from replay.sources.inputs import Request, locating, reading
from replay.sources.read_ahead import ReadAhead
from replay.sources.spool import Spool, SpooledSegment

type Job[T] = Callable[[], tuple[pl.DataFrame, T]]
"""Parses a block, and gives its rows and whatever else it showed."""

_BLOCK_BYTES = 8 * 2**20
_LONGEST_ROW_BYTES = 64 * 2**20
_MOST_THREADS = 8
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SUFFIXES_BY_MAGIC = {b"\x1f\x8b": ".gz", b"\x28\xb5": ".zst", b"\xfd7": ".xz"}


def last_line_end(data: bytearray) -> int:
    return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1


def blocks(path: Path, encoding: object, row_end: Callable[[bytearray], int]) -> Iterator[bytearray]:
    """The file's text in UTF-8. `row_end` tells where the last whole row of some bytes ends."""
    try:
        codec = codecs.lookup(str(encoding)).name
        "text".encode(codec)  # refuses codecs such as hex
    except LookupError:
        raise SettingError(f"{encoding!r} is not an encoding. Use one such as 'utf-16' or 'cp1252'.") from None
    with reading(path, zlib.error, lzma.LZMAError, zipfile.BadZipFile), _open_bytes(path) as file:
        try:
            text = pa.transcoding_input_stream(file, codec, "utf-8")
            block = bytearray(text.read_buffer(_BLOCK_BYTES))
            del block[: len(codecs.BOM_UTF8) * block.startswith(codecs.BOM_UTF8)]
            while block:
                more = text.read_buffer(_BLOCK_BYTES)
                end = row_end(block) if more.size else len(block)
                rest = block[end:]
                del block[end:]
                if len(rest) > _LONGEST_ROW_BYTES:
                    raise SourceError(f"{path} has a row of over 64 MB: {bytes(rest[:60])!r}... Is a quote left open?")
                if not block.isascii():
                    block.decode()
                if block:
                    yield block
                block = rest
                block += more
        except UnicodeError as error:
            if suffix := _SUFFIXES_BY_MAGIC.get(bytes(getattr(error, "object", b"")[:2])):
                raise SourceError(f"{path} is compressed. Add {suffix} to its name.") from error
            raise SourceError(
                f"{path} is corrupt, or is not {encoding} text ({error}). Name the encoding that it was saved in, "
                f"as in reader_options={ {'encoding': 'utf-16' if 0 in getattr(error, 'object', b'') else 'cp1252'} }."
            ) from error


def parse_blocks[T](
    paths: Sequence[Path],
    jobs_of: Callable[[Path], Iterable[Job[T]]],
    note: Callable[[T, Path, int], None],
    request: Request,
) -> dict[Path, list[SpooledSegment]]:
    """Run each file's jobs on threads and keep their rows. `note` gets the rest in order, with its file and row."""
    spool, kept = Spool(), {path: list[SpooledSegment]() for path in paths}
    with ThreadPoolExecutor(threads := min(pa.cpu_count(), _MOST_THREADS), "replay-parse") as pool:
        for path, job in ReadAhead(((each, pool.submit(job)) for each in paths for job in jobs_of(each)), threads + 1):
            first_row = sum(segment.rows for segment in kept[path])
            with reading(path), locating((), path, first_row):
                frame, found = job.result()
                note(found, path, first_row)
            kept[path].append(SpooledSegment(spool, frame, request))
    return kept


def _open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return pa.input_stream(lzma.open(path))
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not name.startswith("__MACOSX/") and name[-1] != "/"]
            if len(members) != 1:
                raise SourceError(f"{path} holds {len(members)} files. Unpack it, and pass the folder.")
            return pa.input_stream(archive.open(members[0]))
    return pa.input_stream(path, compression=_CODECS.get(suffix))
