"""How a CSV file is written, found from its first lines: the separator, the header, and where the rows start."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import median_high

from replay.errors import SourceError
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.formats.frames import require_distinct
from replay.sources.inputs import Request, place
from replay.sources.timestamps.spellings import MISSING_WORDS

_HEAD_LINES = 200
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_TIME_LIKE = re.compile(r"\d:\d\d|\d[-/.]\w+[-/.]\d|^\d{5}")
_NUMBER_LIKE = re.compile(r"[-+]?\d[-+\d.,:/ TZ]*")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    escape: str
    preamble: bytes
    """All that stands before the first row."""
    header: list[str]
    names: list[str]
    width: int
    """How many values most rows have, with the empty ones after trailing separators."""

    def fits(self, block: bytearray) -> bool:
        """Whether another file has the same header, and so the same separator, which saves looking again."""
        first_row = block[len(self.preamble) : block.find(b"\n", len(self.preamble))]
        is_as_wide = first_row.count(self.delimiter.encode()) == self.width - 1
        has_digits = bool(re.search(rb"\d", first_row))  # A row of units has none.
        return bool(self.header) and block.startswith(self.preamble) and is_as_wide and has_digits


def find_dialect(block: bytearray, path: Path, options: CsvOptions, request: Request) -> Dialect | None:
    """None for a file with no text."""
    comments = ("#", options.comment or "#")
    below = (line[0].decode() for line in islice(_LINE.finditer(block), options.skip, None))
    remarks = sum(1 for _ in takewhile(lambda line: line.startswith(comments) or not line.strip(" ,;|\t\r\n"), below))
    lines = [line[0] for line in islice(_LINE.finditer(block), remarks + options.skip + _HEAD_LINES)]
    head = [line.decode().replace("\0", "") for line in lines[options.skip :]]
    uncommented = [line.rstrip("\r\n") for line in head if line.strip() and not line.startswith(comments)]
    delimiter = options.delim or _separator(uncommented, options, request)
    # Where quotes are escaped by doubling, one that ends a value is followed by a separator.
    is_backslashed = re.search(rf'\\"[^"\s{re.escape(delimiter)}]', "".join(head))
    escape = ("\\" if is_backslashed else "") if options.escape is None else options.escape
    # Python's reader tells at which line each row ends, which Arrow's does not. The space after a comment's "#"
    # is made a no-break space, so that it separates nothing.
    reader = csv.reader(
        (
            line[: csv.field_size_limit() // 2].replace("# ", "#\xa0", line.startswith("# ")).replace(delimiter, "\x1f")
            for line in head
        ),
        delimiter="\x1f",
        quotechar=options.quote or None,
        quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
        escapechar=escape if escape not in ("", options.quote) else None,
        skipinitialspace=True,
    )
    rows, widths = dict[int, list[str]](), dict[int, int]()
    for values in reader:
        row = [value.replace("\x1f", delimiter).strip() for value in values]
        while row and not row[-1]:
            row.pop()
        if row and not (options.comment and head[reader.line_num - 1].lstrip().startswith(options.comment)):
            rows[reader.line_num], widths[reader.line_num] = row, len(values)
    if not rows and (options.skip or options.comment) and block.strip():
        raise SourceError(f"{options.remedy()} leaves out all the lines of {path}. Correct 'skip' or 'comment'.")
    if not rows:
        return None
    start = _header_end(rows, path, options, request)
    header = rows.get(start, [])
    body = {end: row for end, row in rows.items() if end > start and not row[0].startswith("#")}
    names = list(options.names or _names(header or [""] * max(map(len, body.values()), default=1)))
    times = [value for row in body.values() for name, value in zip(names, row, strict=False) if request.is_time(name)]
    if (
        header
        and any(request.time_columns)
        and not any(_NUMBER_LIKE.fullmatch(time) or _TIME_LIKE.search(time) for time in times)
    ):
        _refuse_late_header(block, sum(map(len, lines)), header, path, options, request)
    if header and times and _has_units(list(body.values()), names, options, request):
        units = head[min(body) - 1].rstrip("\r\n")
        raise SourceError(
            f"{path} seems to have a row of units under its header: {units!r}. "
            f"To leave it out, pass {options.remedy(comment=units)}."
        )
    if options.header and not options.names:
        _require_header(names, list(body.values()), path, options, request)
    # Without a header, 1709285400,100|A may start with a whole time or with one that has a decimal comma.
    is_tie = delimiter != "," and all(line.count(",") == line.count(delimiter) for line in uncommented)
    if uncommented and is_tie and not (header or options.delim) and any("," in value for value in times):
        raise SourceError(
            f"The rows of {path}, such as {uncommented[0]!r}, split in two ways. "
            f"Pass {options.remedy(delim=',')} or {options.remedy(delim=delimiter)}."
        )
    require_distinct(names, place(path))
    width = max(len(names), median_high([widths[end] for end in body] or [0]))
    if not header:  # Remarks above the first row are a title, whatever separators they hold.
        start = max(takewhile(lambda end: rows[end][0].startswith("#\xa0") and widths[end] != width, rows), default=0)
    return Dialect(delimiter, escape, b"".join(lines[: options.skip + start]), header, names, width)


def _header_end(rows: dict[int, list[str]], path: Path, options: CsvOptions, request: Request) -> int:
    """The line at which the header ends, or 0 if there is none. `rows` are by the lines at which they end."""
    plain = {end: row for end, row in rows.items() if not row[0].startswith("#")} or rows
    if not options.header:
        # Some vendors began to write a header only in later files.
        leading = [end for end in rows if end <= min(plain) and "header" not in options.given]
        return max((end for end in leading if _is_header(_names(rows[end]), options, request)), default=0)
    row_length = median_high(map(len, list(plain.values())[len(plain) // 2 :]))

    def time_at(end: int) -> int | None:
        return next((at for at, name in enumerate(_names(rows[end])) if request.is_time(name)), None)

    def is_row_of(header_end: int, end: int) -> bool:
        time = rows[end][time_at(header_end) or 0] if end in plain and len(rows[end]) >= len(rows[header_end]) else ""
        return bool(_NUMBER_LIKE.fullmatch(time) and _TIME_LIKE.search(time))

    def likeness(end: int) -> tuple[bool, bool, bool]:
        """The header is the first line that names the time column, or else the first as long as the rows."""
        is_long = len(rows[end]) >= row_length
        return time_at(end) is not None, is_long, is_long and not rows[end][0].startswith("#")

    start = max(rows, key=likeness)
    above = [end for end in rows if end <= start]
    headers = [end for end in above if time_at(end) is not None]
    if lost := next((end for end in above if any(is_row_of(header, end) for header in headers)), None):
        raise SourceError(
            f"{path} has rows such as {rows[lost]} above its header {rows[start]}. Give each table its own file, "
            f"with the header on top. To leave those lines out, pass {options.remedy(skip=options.skip + start - 1)}."
        )
    return start


def _refuse_late_header(
    block: bytearray, head_end: int, header: list[str], path: Path, options: CsvOptions, request: Request
) -> None:
    """Look below the lines that were searched for one that names the time column and holds no number."""
    name = request.time_columns[0].encode().lower()
    for number, line in enumerate(block.splitlines() if name in block[head_end:].lower() else ()):
        if number >= options.skip + _HEAD_LINES and name in line.lower():
            text = line.decode()
            row = [value.strip(" #" + options.quote) for value in re.split("[,;|\t]", text)]
            row = row if row[1:] else row[0].split()
            if any(map(request.is_time, row)) and not {*header} <= {*row} and not any(map(_NUMBER_LIKE.fullmatch, row)):
                raise SourceError(
                    f"The header of {path} is not in its first {_HEAD_LINES} lines, but line {number + 1} is "
                    f"{text[:200]!r}. To leave out the title above that, pass {options.remedy(skip=number)}."
                )


def _has_units(body: list[list[str]], names: list[str], options: CsvOptions, request: Request) -> bool:
    """Whether the first row has no time and no number, and has a word above a column of numbers."""
    first, missing = body[0], {"", *MISSING_WORDS, *options.nullstr}
    times = "".join(value for name, value in zip(names, first, strict=False) if request.is_time(name))
    if re.search(r"\d", times) or any(map(_NUMBER_LIKE.fullmatch, first)):
        return False
    columns = (
        {row[at] for row in body[1:] if row[at:]} - missing for at, unit in enumerate(first) if unit not in missing
    )
    return any(values and all(map(_NUMBER_LIKE.fullmatch, values)) for values in columns)


def _is_header(row: list[str], options: CsvOptions, request: Request) -> bool:
    """Whether a row has a word for each of the names that were given, and no time."""
    times = [value for name, value in zip(options.names or (), row, strict=False) if request.is_time(name)]
    is_words = all(re.match(r"[^\W\d]", value) and value not in MISSING_WORDS for value in row)
    return is_words and len(row) == len(options.names or ()) and bool(re.fullmatch(r"\D+", "".join(times)))


def _separator(lines: list[str], options: CsvOptions, request: Request) -> str:
    """The mark that sets the time column's name apart, and splits the most lines into equally many values."""
    quoted = re.compile("Q[^Q]*Q".replace("Q", re.escape(options.quote or "\n")))

    def fit(mark: str, lines: list[str] = lines) -> tuple[bool, int]:
        widths = Counter(quoted.sub("", line).count(mark) + 1 for line in lines)
        names = (name.strip(" #" + options.quote) for line in lines if mark in line for name in line.split(mark))
        is_named = any(map(request.is_time, names)) or len(options.names or ()) in widths
        return is_named, max((count for width, count in widths.items() if width > 1), default=0)

    # Commas are the likeliest to stand inside values, so they lose a tie.
    # Spaces count only in a header with no other mark. Tabs that follow another mark only line the values up.
    late = re.sub(r"(?<=[|;,])\t+", "", "\n".join(lines[len(lines) // 2 :]))
    found = [mark for mark in "\t|;," if mark in late]
    best = max(found, key=fit) if found[1:] else "".join(found) or ","
    if not all(" " in line for line in lines) or (found and (options.names or fit(best)[0])):
        return best
    return " " if fit(" ", [line for line in lines if not {*found} & {*quoted.sub("", line)}])[0] else best


def _require_header(names: list[str], body: list[list[str]], path: Path, options: CsvOptions, request: Request) -> None:
    """Refuse a first line that cannot be the header, and offer the options under which the rows fit."""
    wanted = request.time_columns
    columns = _names([""] * max(map(len, [names, *body])))
    if wanted and not any(map(request.is_time, names)):
        times = [index for index, name in enumerate(names) if _TIME_LIKE.search(name)]
        for mark in re.findall(r"[^\w\s]+", names[0]) if len(names) == 1 else []:
            if any(map(request.is_time, names[0].split(mark))):
                raise SourceError(f"{path} has the one column {names[0]!r}. Pass {options.remedy(delim=mark)}.")
        if times and any(map(_NUMBER_LIKE.fullmatch, names)) and names[0] != "column0":
            for index, name in zip(times, wanted, strict=False):
                columns[index] = name
            raise SourceError(
                f"{path} seems to have no header, as it starts with {names}. "
                f"Name its columns, as in {options.remedy(names=columns)}."
            )
    elif body and all(len(row) > len(names) for row in body):
        # R leaves the column of row names out of the header.
        time = next((index for index, name in enumerate(names) if request.is_time(name)), 0)
        is_first = not _TIME_LIKE.search(body[0][time]) and _TIME_LIKE.search(body[0][time + 1])
        offered = columns[: -len(names)] + names if is_first else names + columns[len(names) :]
        raise SourceError(
            f"The header of {path} has {len(names)} names, but its rows have more values, as in {body[0]}. A value "
            "that holds the separator, such as a decimal comma, must be in quotes. If names are missing, give "
            f"them all, as in {options.remedy(header=True, names=offered)}."
        )


def _names(header: list[str]) -> list[str]:
    # NumPy and others write the header as a comment.
    names = [header[0].removeprefix("#\xa0").strip(), *header[1:]]
    return [name or f"column{index}" for index, name in enumerate(names)]
