"""What CSV and JSON Lines share: a file as blocks of whole lines, which are parsed in parallel."""

import codecs
import lzma
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from replay.errors import SettingError, SourceError
from replay.sources.inputs import reading

T = TypeVar("T")

_BLOCK_BYTES = 8 * 2**20
_LONGEST_ROW_BYTES = 64 * 2**20
_MOST_THREADS = 8
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def last_line_end(data: bytes) -> int:
    return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1


def blocks(path: Path, encoding: object, row_end: Callable[[bytes], int] = last_line_end) -> Iterator[bytes]:
    """The file's text in UTF-8. `row_end` tells where the last whole row of some bytes ends."""
    try:
        codec = codecs.lookup(str(encoding)).name
        "text".encode(codec)  # refuses codecs such as hex
    except LookupError:
        raise SettingError(f"{encoding!r} is not an encoding. Use one such as 'utf-16' or 'cp1252'.") from None
    with reading(path, zlib.error, lzma.LZMAError, zipfile.BadZipFile), _open_bytes(path) as file:
        try:
            text = pa.transcoding_input_stream(file, codec, "utf-8")
            data = text.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
            while data:
                more = text.read(_BLOCK_BYTES)
                end = row_end(data) if more else len(data)
                if end:
                    block = data[:end]
                    if not block.isascii():
                        block.decode()
                    yield block
                elif len(data) > _LONGEST_ROW_BYTES:
                    raise SourceError(f"{path} has a row of over 64 MB: {data[:60]!r}... Is a quote left open?")
                data = data[end:] + more
        except UnicodeError as error:
            raise SourceError(
                f"{path} is corrupt, or is not {encoding} text ({error}). Name the encoding that it was saved in, "
                f"as in reader_options={ {'encoding': 'utf-16' if 0 in getattr(error, 'object', b'') else 'cp1252'} }."
            ) from error


def in_parallel(jobs: Iterable[tuple[Path, Callable[[], T]]]) -> Iterator[tuple[Path, "Future[T]"]]:
    """Run the jobs on threads, only a few ahead of the consumer, and hand them back in order."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    running: deque[tuple[Path, Future[T]]] = deque()
    with ThreadPoolExecutor(threads, "replay-parse") as pool:
        for path, job in jobs:
            running.append((path, pool.submit(job)))
            if len(running) > threads + 1:
                yield running.popleft()
        yield from running


def _open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not name.startswith("__MACOSX/") and name[-1] != "/"]
            if len(members) != 1:
                raise SourceError(f"{path} holds {len(members)} files. Unpack it, and pass the folder.")
            return archive.open(members[0])
    return pa.input_stream(path, compression=_CODECS.get(suffix))
