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
        """Whether another file starts in the same way, which saves looking again."""
        first_row = block[len(self.preamble) : block.find(b"\n", len(self.preamble))]
        return block.startswith(self.preamble) and first_row.count(self.delimiter.encode()) == self.width - 1


def find_dialect(block: bytearray, path: Path, options: CsvOptions, request: Request) -> Dialect | None:
    """None for a file with no text."""
    remarks = sum(1 for _ in takewhile(lambda line: line[0].startswith(b"#"), _LINE.finditer(block)))
    lines = [line[0] for line in islice(_LINE.finditer(block), remarks + options.skip + _HEAD_LINES)]
    head = [line.decode().replace("\0", "") for line in lines[options.skip :]]
    comments = ("#", options.comment or "#")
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
        if row and not (options.comment and row[0].startswith(options.comment)):
            rows[reader.line_num], widths[reader.line_num] = row, len(values)
    if not rows and (options.skip or options.comment) and block.strip():
        raise SourceError(f"{options.remedy()} leaves out all the lines of {path}. Correct 'skip' or 'comment'.")
    if not rows:
        return None
    plain = [row for row in rows.values() if not row[0].startswith("#")] or list(rows.values())
    row_length = median_high(map(len, plain[len(plain) // 2 :]))
    header, start = list[str](), 0
    if options.header:

        def likeness(end: int) -> tuple[bool, bool, bool]:
            """The header is the first line that names the time column, or else the first as long as the rows."""
            names = _names(rows[end])
            is_long = len(names) >= row_length
            return any(map(request.is_time, names)), is_long, is_long and not rows[end][0].startswith("#")

        start = max(rows, key=likeness)
        header = rows[start]
    body = {end: row for end, row in rows.items() if end > start and not row[0].startswith("#")}
    names = list(options.names or _names(header or [""] * max(map(len, body.values()), default=1)))
    if options.header and not options.names:
        _require_header(names, list(body.values()), path, options, request)
    require_distinct(names, place(path))
    width = max(len(names), median_high([widths[end] for end in body] or [0]))
    return Dialect(delimiter, escape, b"".join(lines[: options.skip + start]), header, names, width)


def _separator(lines: list[str], options: CsvOptions, request: Request) -> str:
    """The mark that sets the time column's name apart, and splits the most lines into equally many values."""
    quoted = re.compile("Q[^Q]*Q".replace("Q", re.escape(options.quote or "\n")))

    def fit(mark: str) -> tuple[bool, int]:
        widths = Counter(quoted.sub("", line).count(mark) + 1 for line in lines)
        names = (name.strip(" #" + options.quote) for line in lines if mark in line for name in line.split(mark))
        is_named = any(map(request.is_time, names)) or len(options.names or ()) in widths
        return is_named, max((count for width, count in widths.items() if width > 1), default=0)

    # Commas are the likeliest to stand inside values, so they lose a tie. Spaces count only if nothing else does.
    found = [mark for mark in "\t|;," if any(mark in line for line in lines[len(lines) // 2 :])]
    if found:
        return max(found, key=fit) if found[1:] else found[0]
    return " " if all(" " in line for line in lines) and fit(" ")[0] else ","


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
