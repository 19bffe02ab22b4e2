"""From a path, glob, folder or list to files, their formats and their partition values."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import polars as pl

from replay.errors import SourceError, suggestion

PathName = str | os.PathLike[str]
Format = Literal["parquet", "arrow", "csv", "json"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".csv", ".tsv", ".psv", ".txt", ".dat"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Listing:
    """The files of a source, in the order that decides ties."""

    name: str | None
    files: list[Path]
    partitions: pl.DataFrame
    """A row per file, of the values in its `key=value` folders."""


def names_files(source: object) -> bool:
    entries = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def list_files(source: PathName | Sequence[PathName]) -> Listing:
    entries = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not entries:
        raise SourceError("The list of files is empty.")
    given = [_local(entry) for entry in entries]
    files = [file for entry in given for file in _expand(entry)]
    # Absolute, so that a later change of working directory cannot lose them.
    absolute = [Path(os.path.abspath(file)) for file in files]
    is_one_file = len(given) == 1 and given[0].is_file()
    return Listing(_name(given), absolute, pl.DataFrame() if is_one_file else _partitions(absolute))


def format_of(path: Path) -> Format:
    known = _known_format(path)
    if known is None:
        raise SourceError(f"The format of {path} is not known. Its name must end in {', '.join(_FORMATS)}.")
    return known


def _known_format(path: Path) -> Format | None:
    if path.suffix.lower() in COMPRESSED:
        return _FORMATS.get(Path(path.stem).suffix.lower(), "csv")
    return _FORMATS.get(path.suffix.lower())


def _local(entry: PathName) -> Path:
    if re.match(r"\w\w+://", os.fspath(entry)):
        raise SourceError(f"{entry} is not a local path. Download it first, or pass a LazyFrame that scans it.")
    return Path(entry).expanduser()


def _expand(entry: Path) -> list[Path]:
    if entry.is_file():
        return [entry]
    if entry.is_dir():
        return _folder_files(entry)
    if not _WILDCARD.search(str(entry)):
        neighbours = os.listdir(entry.parent) if entry.parent.is_dir() else []
        raise SourceError(f"There is no file or folder {entry}.{suggestion(entry.name, neighbours)}")
    matches = [Path(match) for match in glob.glob(str(entry), recursive=True)]
    matches = [match for match in matches if _known_format(match) or not match.name.startswith("_")]
    files = {file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])}
    if not files:
        raise SourceError(f"No file matches {entry}.")
    return sorted(files, key=_natural_order)


def _folder_files(folder: Path) -> list[Path]:
    files = [
        file
        for file in (folder / match for match in glob.glob("**/*", root_dir=folder, recursive=True))
        # Writers of partitioned folders keep their bookkeeping under names that start with "_".
        if _known_format(file)
        and file.is_file()
        and not any(step.startswith("_") and "=" not in step for step in file.relative_to(folder).parts)
    ]
    formats = sorted({format_of(file) for file in files})
    if not formats:
        raise SourceError(f"The folder {folder} has no Parquet, Arrow, CSV or JSON Lines files.")
    if len(formats) > 1:
        raise SourceError(
            f"The folder {folder} mixes {' and '.join(formats)} files. "
            f"Choose with a glob such as '{folder / '**' / ('*' + files[0].suffix)}'."
        )
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    runs = re.split(r"([0-9]+)", str(path))
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], str(path)


def _name(given: list[Path]) -> str | None:
    if len(given) > 1:
        return None
    path = Path(os.path.abspath(given[0]))
    if path.is_file():
        return Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem
    return next(step.name or None for step in (path, *path.parents) if step.is_dir())


def _partitions(files: list[Path]) -> pl.DataFrame:
    # A folder further up, with a plain one between it and the data, is no partition.
    root = Path(os.path.commonpath([file.parent for file in files]))
    while "=" in root.name:
        root = root.parent
    folders = [file.parent.relative_to(root).parts for file in files]
    rows = [dict(step.split("=", 1) for step in steps if "=" in step) for steps in folders]
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        texts = [row.get(key, _HIVE_NULL) for row in rows]
        values = pl.Series(unquote(key), [None if t == _HIVE_NULL else unquote(t) for t in texts], pl.String)
        integers = values.cast(pl.Int64, strict=False)
        columns.append(integers if integers.cast(pl.String).equals(values) else values)
    return pl.DataFrame(columns)
