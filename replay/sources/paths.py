"""From a path, pattern, folder or list to files, their formats and the values that their paths hold."""

import datetime
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import polars as pl

from replay.errors import SettingError, SourceError, suggestion
from replay.sources.inputs import reading
from replay.sources.timestamps.dates import only_day, readings

PathName = str | os.PathLike[str]
Format = Literal["parquet", "arrow", "csv", "json"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".csv", ".tsv", ".psv", ".txt", ".dat"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
_MAGIC: dict[bytes, Format] = {b"PAR1": "parquet", b"ARRO": "arrow"}
_COMPRESSED = (".gz", ".gzip", ".zst", ".bz2", ".xz", ".zip")
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\..*)?|thumbs\.db|.*\.(md|pdf|html|png|py|ipynb|log|ini|ya?ml|toml|crc|checksum|md5|sha\d*)"
)
# These tables keep deleted rows in their files, and say elsewhere which still count.
_TABLE_LOGS = {
    "_delta_log": "a Delta Lake table. Pass polars.scan_delta({!r})",
    "metadata/*.metadata.json": "an Iceberg table. Pass polars.scan_iceberg of the newest metadata file in {!r}",
    ".hoodie": "a Hudi table. Pass the frame that a reader of Hudi makes of {!r}",
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WILDCARD = re.compile(r"[*?[]")
_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)\}")
_DATE = r"(?<!\d)(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)"
# Also a folder each for the year, month and day, and a year that comes last. `{date}` does not read those.
_ANY_DATE = rf"{_DATE}|(?<!\d)(?:19|20)\d\d(?:[/\\](?:\w+=)?\d\d?){{2}}(?!\d)"
_ANY_DATE += r"|(?<!\d)[0-3]\d[-_.]?(?:[0-3]\d|[A-Za-z]{3})[-_.]?(?:19|20)\d\d(?!\d)"
_SHORT_DATE = re.compile(r"(?<!\d)(\d\d)([-_.]?)(\d\d)\2(\d\d)(?!\d)")


class File(NamedTuple):
    path: Path
    values: pl.DataFrame
    """One row, of the values of the path's placeholders and `key=value` folders."""
    day: datetime.date | None
    """The path's `{date}`."""


def list_files(source: Any) -> list[File]:
    """A source's files, in the order that decides ties. There are none if it is not a path or a list of paths."""
    entries = source if isinstance(source, list | tuple) else [source]
    if not entries:
        raise SourceError("The list of files is empty.")
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return []
    found = [match for entry in entries for match in _matches(entry)]
    # Absolute, so that a later change of working directory cannot lose them.
    paths = [Path(os.path.abspath(file)) for file, _ in found]
    if len({"date" in values for _, values in found}) > 1:
        raise SourceError("Only some of the paths have {date}. Give it to all of them.")
    days = [_day(file, values.pop("date")) if "date" in values else None for file, values in found]
    folders = [{}] if len(paths) == 1 and Path(entries[0]).expanduser().is_file() else _partitions(paths)
    columns = _typed_columns([keys | values for keys, (_, values) in zip(folders, found, strict=True)])
    return [File(path, columns.slice(at, 1), days[at]) for at, path in enumerate(paths)]


def name_of(source: Any) -> str | None:
    """The name of the one file or folder that a source is."""
    entry = source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
    if not isinstance(entry, str | os.PathLike):
        return None
    path = Path(os.path.abspath(os.path.expanduser(entry)))
    if path.is_file():
        return Path(path.stem).stem if path.suffix.lower() in _COMPRESSED else path.stem
    return next(step.name or None for step in (path, *path.parents) if step.is_dir())


def require_one_day(files: list[File]) -> None:
    """Refuse `date=` for files whose paths say that they are of different days."""
    if files[0].day:
        raise SettingError("The path has {date}, which gives each file its day. Leave out date=.")
    texts = [str(file.path) for file in files]
    for found in [re.findall(_ANY_DATE, text) for text in texts], list(map(_short_dates, files)):
        dates = [each[-1] for each in found if each]
        if len(dates) < len(texts) or len({re.sub(r"[\W_]", "", date) for date in dates}) == 1:
            continue
        templates = [re.split(r"([/\\]|\{date\})", t.replace(d, "{date}")) for t, d in zip(texts, dates, strict=True)]
        pattern = "".join(steps[0] if len(set(steps)) == 1 else "*" for steps in zip(*templates, strict=False))
        advice = f"Leave out date=, and pass source={pattern!r}."
        if not all(re.fullmatch(_DATE, date) for date in dates):
            advice = "Add each day as a table with its own date=, and merge them."
        if all(map(_SHORT_DATE.fullmatch, dates)):
            advice += f" If those are symbols, pass source={pattern.replace('{date}', '{Sym}')!r}."
        raise SourceError(
            f"date= puts all the files on one day, but their paths have dates from {min(dates)} to {max(dates)}. "
            + advice
        )


def _short_dates(file: File) -> list[str]:
    """The six digits in a path that could be a past day, unless a placeholder or key says that they are not."""
    named = {str(column[0]) for column in file.values if not re.search("(?i)date|day|^dt$", column.name)}
    return [
        found[0]
        for found in _SHORT_DATE.finditer(str(file.path))
        if found[0] not in named
        and any(day <= datetime.date.today() for day in readings("-".join(found.group(1, 3, 4))).values())
    ]


def format_of(path: Path) -> Format:
    if (known := _known_format(path)) is None:
        raise SourceError(f"The format of {path} is not known. Its name must end in {', '.join(_FORMATS)}.")
    return known


def format_by_name(path: Path) -> Format | None:
    """The format that the suffix names, or the one before it if that is a compression's."""
    suffix = path.suffix.lower()
    return _FORMATS.get(Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix)


def _known_format(path: Path) -> Format | None:
    """By the name, or else by the first bytes: Hive's files have no suffix, and a `.parquet.gz` is plain Parquet."""
    suffix = path.suffix.lower()
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    with reading(path), path.open("rb") as file:
        by_name = (format_by_name(path) or "csv") if suffix in _COMPRESSED else None
        return _MAGIC.get(file.read(4), by_name)


def _matches(given: PathName) -> list[tuple[Path, dict[str, str]]]:
    """The files of one entry, each with the values of the entry's placeholders."""
    if re.match(r"\w\w+://", os.fspath(given)):
        raise SourceError(f"{given} is not a local path. Download it first, or pass a LazyFrame that scans it.")
    entry = Path(given).expanduser()
    if entry.exists() or not _PLACEHOLDER.search(str(entry)):
        return [(file, {}) for file in _expand(entry)]
    pattern, named = "", set()
    for token in re.findall(r"\{\w+\}|\*\*/|\[[^/]+?\]|.", entry.as_posix()):
        if (placeholder := _PLACEHOLDER.fullmatch(token)) is None:
            wildcards = {"**/": "(?:.*/)?", "*": "[^/]*?", "?": "[^/]"}
            pattern += wildcards.get(token, "[^/]" if token.endswith("]") and len(token) > 1 else re.escape(token))
        elif (key := placeholder[1]) in named:
            pattern += f"(?P={key})"
        else:
            # The shape of a date settles where it starts in a name such as BRK_B_20240301.
            # "\0" matches nothing, and marks where any text is allowed if a path has no date of that shape.
            pattern += f"(?P<date>{_DATE}|\0)" if key == "date" else f"(?P<{key}>[^/]*?)"
            named.add(key)
    files = _expand(Path(re.sub(f"({_PLACEHOLDER.pattern})+", "*", str(entry))))
    found = []
    for file in files:
        spellings = (pattern, pattern.replace("\0", "[^/]*?"))
        if match := next(filter(None, (re.fullmatch(f"{each}(/.*)?", file.as_posix()) for each in spellings)), None):
            found.append((file, match.groupdict()))
    if not found:
        raise SourceError(f"No file matches {entry}.")
    return found


def _day(file: Path, text: str) -> datetime.date:
    if (day := only_day(text.replace("_", "-"))) is None:
        raise SourceError(f"{{date}} is {text!r} in {file}, which is not one clear date. Name it like 2024-03-01.")
    return day


def _expand(entry: Path) -> list[Path]:
    if entry.is_file():
        return [entry]
    if entry.is_dir():
        return _folder_files(entry)
    if not _WILDCARD.search(str(entry)):
        neighbours = os.listdir(entry.parent) if entry.parent.is_dir() else []
        raise SourceError(f"There is no file or folder {entry}.{suggestion(entry.name, neighbours)}")
    matches = [Path(match) for match in glob.glob(str(entry), recursive=True)]
    matches = [match for match in matches if match.suffix in _FORMATS or not match.name.startswith("_")]
    files = {file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])}
    if not files:
        raise SourceError(f"No file matches {entry}.")
    _refuse_table_logs(files)
    return sorted(files, key=_natural_order)


def _folder_files(folder: Path) -> list[Path]:
    files = [
        folder / match
        for match in glob.glob("**/*", root_dir=folder, recursive=True)
        # Writers of partitioned folders keep their bookkeeping under names that start with "_".
        if not any(step.startswith("_") and "=" not in step for step in Path(match).parts)
        and (folder / match).is_file()
        and not _NOT_DATA.fullmatch(Path(match).name)
    ]
    _refuse_table_logs(files)
    formats = {file: _known_format(file) for file in sorted(files, key=_natural_order)}
    first = next((file for file, format in formats.items() if format), None)
    if first is None:
        raise SourceError(f"The folder {folder} has no Parquet, Arrow, CSV or JSON Lines files.")
    if others := [str(file.relative_to(folder)) for file, format in formats.items() if format != formats[first]]:
        ending = "".join(first.suffixes[-2 if first.suffix in _COMPRESSED else -1 :])
        advice = "Move those out, or pass a list of the files to read."
        if all(file.name.endswith(ending) == (format == formats[first]) for file, format in formats.items()):
            advice = f"To leave those out, pass source={str(Path(glob.escape(str(folder)), '**', '*' + ending))!r}."
        raise SourceError(
            f"The folder {folder} mixes {formats[first]} files with others: {', '.join(others[:10])}"
            f"{', ...' * (len(others) > 10)}. {advice}"
        )
    return list(formats)


def _refuse_table_logs(files: Iterable[Path]) -> None:
    for folder in {folder for file in files for folder in file.absolute().parents}:
        for log, advice in _TABLE_LOGS.items():
            if glob.glob(log, root_dir=folder):
                raise SourceError(f"The files may hold deleted rows, as {folder} is {advice.format(str(folder))}.")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    runs = re.split(r"([0-9]+)", str(path))
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], str(path)


def _partitions(files: list[Path]) -> list[dict[str, str]]:
    # A folder further up, with a plain one between it and the data, is no partition.
    root = Path(os.path.commonpath([file.parent for file in files]))
    while "=" in root.name:
        root = root.parent
    folders = [file.parent.relative_to(root).parts for file in files]
    return [dict(map(unquote, step.split("=", 1)) for step in steps if "=" in step) for steps in folders]  # type: ignore[misc]


def _typed_columns(rows: list[dict[str, str]]) -> pl.DataFrame:
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        values = pl.Series(key, [row.get(key) for row in rows], pl.String).replace(_HIVE_NULL, None)
        integers = values.cast(pl.Int64, strict=False)
        columns.append(integers if integers.cast(pl.String).equals(values) else values)
    return pl.DataFrame(columns)
