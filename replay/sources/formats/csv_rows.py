"""Splitting a block of a CSV file into columns of text, without its comments, blank rows and repeated headers."""

import re
from collections import Counter
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from replay.sources.formats.csv_dialect import Dialect
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.formats.text import last_line_end
from replay.sources.timestamps.spellings import without_missing
from replay.times.faults import ColumnFault

_TRAILERS = ("END", "EOF", "TRAILER", "TOTAL")
_PADDED_VALUE = r"(?<![^{0}\r\n]) *({1}(?:[^{1}]++|{1}{1})*+{1})(?= *(?:[{0}\r\n]|$))"
"""A whole quoted value after any spaces, given the separator and the quote."""
_NOT_DATA = r"^([{0}\s]|{1})*$|^#[#=*-]*( [^{0}]*)?[{0}\s]*$|^#(datatype|group|default){0}"
"""Blanks, a remark and then blanks, or InfluxDB's annotations. #N/A is data."""


def last_row_end(data: bytearray, quote: bytes) -> int:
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
    def __init__(self, block: Any, dialect: Dialect, options: CsvOptions) -> None:
        self._dialect, self._options = dialect, options
        self._quote = quote = options.quote if options.quote.encode() in block else ""
        # Arrow takes separators of one byte.
        self._delimiter = dialect.delimiter if len(dialect.delimiter.encode()) == 1 else "\x1f"
        self._comment = options.comment.replace(dialect.delimiter, self._delimiter)
        self._not_data = _NOT_DATA.format(rf"\x{ord(self._delimiter):02x}", re.escape(2 * quote))
        self._not_data += "|^# " * (self._delimiter == " ")
        if self._delimiter != dialect.delimiter:
            block = block.replace(dialect.delimiter.encode(), b"\x1f")
        if quote and dialect.escape not in ("", quote):
            escaped = re.escape(dialect.escape) + f"([{re.escape(dialect.escape + quote)}])"
            block = re.sub(escaped.encode(), lambda found: found[1] * (1 + (found[1] == quote.encode())), block)
        # Arrow sees a quote only straight after a separator, so a file in the style of `a, "b"` loses those spaces.
        if quote and self._delimiter != " " and f"{self._delimiter} {quote}".encode() in block:
            block = re.sub(_PADDED_VALUE.format(re.escape(self._delimiter), re.escape(quote)).encode(), rb"\1", block)
        # Arrow does not tell which values were quoted. With each quote tripled, they keep one at each end.
        self._table, misfits = self._split(block.replace(quote.encode(), 3 * quote.encode()) if quote else block)
        self.left_out = Counter[str]()
        """How many rows each option left out."""
        self._keep_data(self._restore(misfits))
        self.columns = dict(zip(dialect.names, self._cleaned, strict=False))
        """Trimmed values or exactly what stood in quotes, with nulls for empty ones; and how many were quoted."""

    def _split(self, block: Any) -> tuple[pa.Table, list[Any]]:
        misfits: list[Any] = []
        types = dict.fromkeys(map(str, range(self._dialect.width)), pa.string())
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=list(types)),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=self._quote or False,
                newlines_in_values=bool(self._quote),
                invalid_row_handler=lambda row: misfits.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )
        return table, misfits

    def _restore(self, misfits: list[Any]) -> list[tuple[int, str]]:
        """Put back the rows that only lack or have too many separators at the end. Return the broken ones."""
        names, delimiter = len(self._dialect.names), self._delimiter
        broken, positions, lines = [], list[int](), []
        for count, row in enumerate(misfits):
            line = row.text.rstrip(delimiter + " \t")
            written = row.text.lstrip().replace(3 * self._quote, self._quote)
            if re.match(self._not_data, written) or (self._comment and written.startswith(self._comment)):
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

    def _keep_data(self, broken: list[tuple[int, str]]) -> None:
        """Drop the rows that are not data. Refuse or count those, like the `broken` ones, whose values do not fit."""
        dialect, comment = self._dialect, self._comment
        self._cleaned = list(map(self._clean, self._table.columns))
        first, extras = self._cleaned[0][0], [text for text, _ in self._cleaned[len(dialect.names) :]]
        header = dialect.header or dialect.names
        # The first value rules out nearly every block. A repeated header may have its own byte-order mark.
        suspects = [first.is_null(), pc.ends_with(first, header[0] or "\ufeff"), *map(pc.is_valid, extras)]
        comment_start = comment.split(self._delimiter)[0].strip(" " + self._quote)
        suspects += [pc.starts_with(first, mark) for mark in {"#", comment_start or "#"}]
        suspects += [pc.equal(first, "")] if self._quote else []
        if not broken and not any(mask.true_count for mask in suspects):
            return
        lines = pl.Series(pc.binary_join_element_wise(*self._table.columns, self._delimiter, null_handling="replace"))
        noise = f"[ \ufeff{re.escape(self._quote)}]"
        heading = re.sub(noise, "", self._delimiter.join(header))
        is_other = lines.str.replace_all(noise, "").str.strip_chars_end(self._delimiter) == heading
        is_comment = lines.str.starts_with(comment) & bool(comment)
        is_other |= lines.str.contains(self._not_data) | is_comment
        is_long = reduce(or_, map(pl.Series, map(pc.is_valid, extras)), lines.is_null()) & ~is_other
        broken += zip(is_long.arg_true(), lines.filter(is_long), strict=True)
        self.left_out.update(comment=int(is_comment.sum()), ignore_errors=len(broken))
        self._table = self._table.filter((~is_other & ~is_long).to_arrow())
        if broken and not self._options.ignore_errors:
            position, line = min(broken)
            raise self._misfit(line, position - int(is_other[:position].sum()))
        self._cleaned = list(map(self._clean, self._table.columns))

    def _clean(self, column: pa.ChunkedArray) -> tuple[pa.Array, int]:
        raw = text = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        quote, quoted = self._quote, 0
        # As signed bytes, all white space is at most 32, that beyond ASCII too.
        content = np.frombuffer(raw.buffers()[2] or b"", np.int8)
        if content.min(initial=127) <= ord(" "):
            text = pc.utf8_trim_whitespace(raw)
            if pc.min(pc.binary_length(text)).as_py() == 0:
                text = pc.if_else(pc.equal(text, ""), None, text)
        if quote and (quotes := np.count_nonzero(content == ord(quote))):
            quoted = (is_quoted := pc.starts_with(raw, quote)).true_count
            inner = pc.binary_slice(text.view(pa.binary()), 1, -1).view(pa.string())
            is_closed = pc.and_(pc.ends_with(text, quote), pc.not_equal(text, quote))
            if quotes > 2 * quoted:  # A doubled quote has become three. Any other closed the value early.
                is_closed = pc.and_not(is_closed, pc.match_substring(pc.replace_substring(inner, 3 * quote, ""), quote))
            if (is_open := pc.and_not(is_quoted, is_closed)).true_count:
                row = pc.index(is_open, True).as_py()
                value = raw[row].as_py().replace(3 * quote, quote)[:80]
                problem = "opens a quote that does not close at its end. The file may be truncated."
                raise ColumnFault(f"{problem} {self._quote_advice(value)}", row, value)
            text = inner if quoted == len(text) - text.null_count else pc.if_else(is_quoted, inner, text)
            if quotes > 2 * quoted:
                text = pc.replace_substring(text, 3 * quote, quote)
            if self._delimiter != self._dialect.delimiter:
                text = pc.replace_substring(text, self._delimiter, self._dialect.delimiter)
        if self._options.nullstr:
            text = pc.if_else(pc.is_in(text, pa.array(map(str, self._options.nullstr))), None, text)
        return text, quoted

    def refuse_trailer(self, times: pl.Series) -> None:
        """A last row such as END|20240301|1000|| has all its separators, but no time."""
        if (row := len(times) - 1) > 0 and re.fullmatch(r"\D+", without_missing(times[row:])[0] or ""):
            first = self._table.column(0)[row].as_py() or ""
            if start := self._trailer_start(first + self._dialect.delimiter, row):
                remedy = self._options.remedy(comment=start)
                raise ColumnFault(f"starts a row with no time. If it is a trailer, pass {remedy}.", row, first)

    def _misfit(self, line: str, row: int) -> ColumnFault:
        names, remedy = self._dialect.names, self._options.remedy
        line = line.replace(3 * self._quote, self._quote).replace(self._delimiter, self._dialect.delimiter)
        if self._quote and (line.count(self._quote) % 2 or f"\\{self._quote}" in line):
            advice = f"A quote is left open. {self._quote_advice(line)}"
        elif row == len(self._table) and (start := self._trailer_start(line, row)):
            advice = f"If it is a trailer, pass {remedy(comment=start)}."
        elif row == len(self._table) and not re.search(r"\d", line):
            advice = f"If it is a trailer, pass {remedy(ignore_errors=True)}."
        elif not (row or self._dialect.header or self._options.delim) and line.count(" ") == len(names) - 1 > 1:
            advice = f"If spaces separate its values, pass {remedy(delim=' ')}."
        elif line.count(self._dialect.delimiter) < len(names) - 1:
            advice = f"The file may be truncated. To fill short rows with nulls, pass {remedy(null_padding=True)}."
        else:
            advice = "A value that holds the separator, such as a decimal comma, must be in quotes. "
            advice += f"To skip such rows, pass {remedy(ignore_errors=True)}."
        if hash_mark := re.match("# ?", line.lstrip()):
            advice += f" If all lines that start like it are comments, pass {remedy(comment=hash_mark[0])}."
        return ColumnFault(f"does not fit the {len(names)} columns {names[:20]}. {advice}", row, line[:200])

    def _quote_advice(self, text: str) -> str:
        if f"\\{self._quote}" in text and not self._dialect.escape:
            return "If a backslash escapes quotes, pass " + self._options.remedy(escape="\\") + "."
        return f"If quotes are part of the text, pass {self._options.remedy(quote='')}."

    def _trailer_start(self, line: str, row: int) -> str | None:
        """The word or sign that a line starts with, if that sets it apart from the rows before it."""
        if (word := re.match(r"[^\W\d]+|[(\[*=\x1a]", line)) is None:
            return None
        firsts = self._table.column(0)[:row]
        if not pc.any(pc.match_substring_regex(firsts, r"^[\pL(\[*=]")).as_py():
            return word[0]
        # Rows of other blocks may start with the word, as ENDP does with END, so its separator must follow.
        is_unique = word[0].upper() in _TRAILERS and pc.index(firsts, word[0]).as_py() < 0
        return start if is_unique and line.startswith(start := word[0] + self._dialect.delimiter) else None
