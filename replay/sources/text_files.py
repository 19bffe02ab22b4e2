"""The text of a file, which may be compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from replay.errors import SettingError, SourceError
from replay.sources.parts import unreadable


@contextmanager
def open_text(path: Path, encoding: object = "utf-8") -> Iterator[IO[str]]:
    """The file as text, with every kind of line end as a newline."""
    try:
        codec = codecs.lookup(str(encoding)).name
    except LookupError:
        raise SettingError(f"{encoding!r} is not an encoding. Use one such as 'utf-16' or 'cp1252'.") from None
    try:
        with io.TextIOWrapper(_open_bytes(path), "utf-8-sig" if codec == "utf-8" else codec) as text:
            yield text
    except UnicodeError as error:
        raise SourceError(
            f"{path} is corrupt, or is not {encoding} text ({error}). Name its encoding, "
            "as in reader_options={'encoding': 'utf-16'} or {'encoding': 'cp1252'}."
        ) from error
    except (zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise unreadable(path, error) from error


def _open_bytes(path: Path) -> Any:
    match path.suffix.lower():
        case ".gz":
            return gzip.open(path)
        case ".bz2":
            return bz2.open(path)
        case ".xz":
            return lzma.open(path)
        case ".zst":
            return pa.input_stream(path, compression="zstd")
        case ".zip":
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
                if len(members) != 1:
                    raise SourceError(f"{path} holds {len(members)} files. Unpack it, and pass the folder.")
                return archive.open(members[0])
    return path.open("rb")
