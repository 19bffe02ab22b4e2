"""Splitting a block of a CSV file into columns of text, without its comments, blank rows and repeated headers."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replay.sources.formats.csv_dialect import Dialect
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.formats.text import last_line_end
from replay.times.faults import ColumnFault

_TRAILERS = ("END", "EOF", "TRAILER", "TOTAL")
_COMMENT = r"^#( |$|(datatype|group|default)$)"
"""Of the rows that have all their values, only those that start like this may be comments. #N/A is data."""


def last_row_end(data: bytes, quote: bytes) -> int:
    """Where the last line ends that is not inside quotes."""
    end = last_line_end(data)
    while quote and end and quote in data and np.count_nonzero(np.frombuffer(data, np.uint8, end) == quote[0]) % 2:
        # Either a value spans lines, or there is a stray quote, as in 5" pipe. Only the first follows a separator.
        values = re.finditer(rb"(?<![^,;|\t\n\r ])Q(?:[^Q]++|QQ)*+(Q?)".replace(b"Q", re.escape(quote)), data[:end])
        unclosed = next((value.start() for value in values if not value[1]), None)
        if unclosed is None:
            break
        end = last_line_end(data[:unclosed])
    return end


class Rows:
    """A block's rows. `text(position)` has trimmed values, or exactly what stood in quotes."""

    def __init__(self, block: bytes, dialect: Dialect, options: CsvOptions) -> None:
        self._dialect, self._options, self._has_hashes = dialect, options, b"#" in block
        self._quote = quote = options.quote if options.quote.encode() in block else ""
        # Arrow takes separators of one byte.
        self._delimiter = dialect.delimiter if len(dialect.delimiter.encode()) == 1 else "\x1f"
        if self._delimiter != dialect.delimiter:
            block = block.replace(dialect.delimiter.encode(), b"\x1f")
        if quote and dialect.escape not in ("", quote):
            escaped = re.escape(dialect.escape) + f"([{re.escape(dialect.escape + quote)}])"
            block = re.sub(escaped.encode(), lambda found: found[1] * (1 + (found[1] == quote.encode())), block)
        # Arrow sees a quote only straight after a separator, so a file in the style of `a, "b"` loses those spaces.
        first_line = block[: block.find(b"\n") % (len(block) + 1)].decode()
        if quote and first_line.partition(quote)[0].endswith(self._delimiter + " ") and quote in first_line:
            block = block.replace(f"{self._delimiter} {quote}".encode(), f"{self._delimiter}{quote}".encode())
        # Arrow does not tell which values were quoted. With each quote tripled, they keep one at each end.
        self._table, misfits = self._split(block.replace(quote.encode(), 3 * quote.encode()) if quote else block)
        broken = self._restore(misfits)
        is_data = self._drop_others()
        names = len(dialect.names)
        is_long = _any(pc.is_valid(self.text(position)[0]) for position in range(names, dialect.width))
        self.skipped = len(broken) + (0 if is_long is None else pc.sum(is_long).as_py())
        if self.skipped and not options.ignore_errors:
            if broken:
                position, line = broken[0]
                raise self._misfit(line, position if is_data is None else int(is_data[:position].sum()))
            row = pc.index(is_long, True).as_py()
            raise self._misfit(self._delimiter.join(column[row].as_py() or "" for column in self._table.columns), row)
        if is_long is not None:
            self._keep(pc.invert(is_long))

    def __len__(self) -> int:
        return len(self._table)

    def text(self, position: int) -> tuple[pa.Array, int]:
        """A column with nulls for empty values, and how many of its values were in quotes."""
        if position not in self._texts:
            self._texts[position] = self._clean(self._raw(position))
        return self._texts[position]

    def _raw(self, position: int) -> pa.Array:
        column = self._table.column(position)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def _clean(self, raw: pa.Array) -> tuple[pa.Array, int]:
        text, quote, quoted = raw, self._quote, 0
        # As signed bytes, all white space is at most 32, that beyond ASCII too.
        content = np.frombuffer(raw.buffers()[2] or b"", np.int8)
        if content.min(initial=127) <= ord(" "):
            text = pc.utf8_trim_whitespace(raw)
            if pc.min(pc.binary_length(text)).as_py() == 0:
                text = pc.if_else(pc.equal(text, ""), None, text)
        if quote and (quotes := np.count_nonzero(content == ord(quote))):
            is_quoted = pc.starts_with(raw, quote)
            quoted = is_quoted.true_count
            is_open = pc.and_not(is_quoted, pc.and_(pc.ends_with(text, quote), pc.not_equal(text, quote)))
            if is_open.true_count:
                row = pc.index(is_open, True).as_py()
                problem = "opens a quote that does not close at its end. The file may be truncated. If quotes are "
                problem += "part of the text, pass " + self._options.remedy(quote="") + "."
                raise ColumnFault(problem, row, raw[row].as_py().replace(3 * quote, quote)[:80])
            text = pc.if_else(is_quoted, pc.binary_slice(text.view(pa.binary()), 1, -1).view(pa.string()), text)
            if quotes > 2 * quoted:
                text = pc.replace_substring(text, 3 * quote, quote)
            if self._delimiter != self._dialect.delimiter:
                text = pc.replace_substring(text, self._delimiter, self._dialect.delimiter)
        if self._options.nullstr:
            text = pc.if_else(pc.is_in(text, pa.array(map(str, self._options.nullstr))), None, text)
        return text, quoted

    def _split(self, block: bytes) -> tuple[pa.Table, list[Any]]:
        misfits: list[Any] = []
        names = list(map(str, range(self._dialect.width)))
        self._texts: dict[int, tuple[pa.Array, int]] = {}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=self._quote or False,
                newlines_in_values=bool(self._quote),
                invalid_row_handler=lambda row: misfits.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table, misfits

    def _restore(self, misfits: list[Any]) -> list[tuple[int, str]]:
        """Put back the rows that only lack or have too many separators at the end. Return the broken ones."""
        names, delimiter = len(self._dialect.names), self._delimiter
        broken, positions, lines = [], list[int](), []
        for count, row in enumerate(misfits):
            line = row.text.rstrip(delimiter + " \t")
            if not line or line.lstrip().startswith(("#", self._options.comment or "#")):
                continue
            values = row.actual_columns - row.text.count(delimiter, len(line))
            if values <= names and (row.actual_columns >= names or self._options.null_padding):
                positions.append(row.number - 1 - count)
                lines.append(line + delimiter * (self._dialect.width - values))
            else:
                broken.append((row.number - 1 - count + len(lines), row.text))
        if lines:
            rows = len(self._table)
            both = pa.concat_tables([self._table, self._split("\n".join(lines).encode())[0]])
            self._table = both.take(np.insert(np.arange(rows), positions, np.arange(rows, len(both))))
        return broken

    def _drop_others(self) -> Any:
        """Drop the rows that are not data, and return a mask of those that are, or None if all are."""
        first, width = self._raw(0), self._dialect.width
        header = self._dialect.header or self._dialect.names

        def is_blank(position: int) -> pa.Array:
            text, quoted = self.text(position)
            return pc.equal(text, "").fill_null(True) if quoted else pc.is_null(text)

        def is_heading(position: int) -> pa.Array:
            # Files that were joined end to end repeat their header, each with its byte-order mark.
            if not header[position]:
                return is_blank(position)
            return _any(
                pc.equal(self.text(position)[0], mark + header[position])
                for mark in ("", "\ufeff")[: 2 - bool(position)]
            )

        tests = [_all(map(is_blank, range(width))), _all(map(is_heading, range(min(len(header), width))))]
        if self._options.comment:
            tests.append(pc.starts_with(first, self._options.comment))
        if self._has_hashes and pc.starts_with(first, "#").true_count:
            is_padded = _all([pc.match_substring_regex(first, _COMMENT), *map(is_blank, range(1, width))])
            always = "^#$" if self._delimiter == " " else "^#(datatype|group|default)$"  # InfluxDB's annotations
            tests += [is_padded, pc.match_substring_regex(first, always)]
        is_other = _any(tests)
        if is_other is None:
            return None
        self._keep(pc.invert(is_other))
        return ~is_other.to_numpy(zero_copy_only=False)

    def _keep(self, mask: pa.Array) -> None:
        self._table, self._texts = self._table.filter(mask), {}

    def _misfit(self, line: str, row: int) -> ColumnFault:
        names = self._dialect.names
        line = line.replace(3 * self._quote, self._quote).replace(self._delimiter, self._dialect.delimiter)
        advice = "A value that holds the separator, such as a decimal comma, must be in quotes. To skip such rows"
        remedy: dict[str, object] = {"ignore_errors": True}
        if self._quote and line.count(self._quote) % 2:
            advice, remedy = "A quote is left open. If quotes are part of the text", {"quote": ""}
        elif row == len(self) and (word := self.trailer_word(line, row)):
            advice, remedy = "If it is a trailer", {"comment": word}
        elif line.count(self._dialect.delimiter) < len(names) - 1:
            advice, remedy = "The file may be truncated. To fill short rows with nulls", {"null_padding": True}
        problem = (
            f"does not fit the {len(names)} columns {names[:20]}. {advice}, pass {self._options.remedy(**remedy)}."
        )
        return ColumnFault(problem, row, line[:200])

    def trailer_word(self, line: str, row: int) -> str | None:
        """The word that a line starts with, if that sets it apart from the rows before it."""
        if (word := re.match(r"[^\W\d]+", line)) is None:
            return None
        alike = f"^{word[0]}" if word[0].upper() in _TRAILERS else r"^\pL"
        return None if pc.match_substring_regex(self._raw(0)[:row], alike).true_count else word[0]


def _any(masks: Iterable[pa.Array | None]) -> pa.Array | None:
    """Where any mask is true, or None if that is nowhere."""
    found = None
    for mask in masks:
        if mask is not None and mask.true_count:
            found = mask.fill_null(False) if found is None else pc.or_(found, mask.fill_null(False))
    return found


def _all(masks: Iterable[pa.Array | None]) -> pa.Array | None:
    """Where all masks are true, or None as soon as that is nowhere."""
    found = None
    for mask in masks:
        found = mask if found is None or mask is None else pc.and_(found, mask)
        if found is None or not found.true_count:
            return None
    return found
