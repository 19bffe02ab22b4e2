"""The types of a CSV file's columns, decided from all their values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow as pa

from replay.errors import SourceError
from replay.sources.parts import place
from replay.times.spellings import without_missing

Converter = Callable[[pl.Series], pl.Series]

_MINUS = "[+\u2212-]?"
_SPACING = "'\u2019 \u00a0\u202f"
_GROUPING = {".": f"[,{_SPACING}]", ",": f"[.{_SPACING}]"}
_NUMBER = {
    mark: rf"(?i)^{_MINUS}((([0-9]+|[1-9][0-9]{{0,2}}({grouping}[0-9]{{3}})+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
    for mark, grouping in _GROUPING.items()
}
_DECORATED = rf"^\(?{_MINUS}(\p{{Sc}}\s?)?{_MINUS}[0-9][0-9.,{_SPACING}]*(\s?[\p{{Sc}}%]|-)?\)?$"
_DECORATION = r"[\p{Sc}%(]|-$"
_INTEGER = r"^[+-]?[0-9]+$"
_WORD = "^[A-HJ-Za-hj-z]"
"""Of the numbers, only "inf" starts with a letter."""
_LEADING_ZERO = r"^0[0-9]+$"
_ISO_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:"
_INTEGER_TYPES = ((pl.Int64(), -(2**63), 2**63), (pl.UInt64(), 0, 2**64))


@dataclass
class ColumnTally:
    """What the values of a column, as far as they are read, can still be."""

    name: str
    values: int = 0
    numbers: int = 0
    has_words_for_missing: bool = False
    has_leading_zeros: bool = False
    is_boolean: bool = True
    time_zones: list[str | None] = field(default_factory=lambda: [None, "UTC"])
    least: float = 0
    greatest: float = 0
    misfits: dict[str, str] = field(default_factory=dict)
    """By decimal mark, the first value that is no number with it, and its place."""
    stranger: str = ""
    """The first value that is no number with either mark."""
    examples: dict[str, str] = field(default_factory=dict)
    """By decimal mark, the first value that holds it."""
    has_exponents: bool = False

    def add(self, text: pl.Series, path: Path, first_row: int) -> None:
        values = without_missing(text).drop_nulls()
        self.has_words_for_missing |= len(values) < text.count()
        if values.is_empty():
            return
        self.values += len(values)
        self.is_boolean = self.is_boolean and values.str.contains("(?i)^(true|false)$").all()
        self.time_zones = [zone for zone in self.time_zones if _are_iso_times(values, zone)]
        self.has_leading_zeros |= values.filter(values.str.starts_with("0")).str.contains(_LEADING_ZERO).any()
        values = self._count_plain(values)
        if values.is_empty():
            return

        def first_of(chosen: pl.Series) -> str:
            value = values.filter(chosen)[0]
            return f"{value!r}{place(path, first_row + (text == value).arg_true()[0])}"

        self._note_integers(values.filter(values.str.contains(_INTEGER)).cast(pl.Int128, strict=False).fill_null(2**64))
        fits = {mark: values.str.contains(pattern) for mark, pattern in _NUMBER.items()}
        is_number = fits["."] | fits[","]
        if not is_number.all():
            self.stranger = self.stranger or first_of(~is_number)
            is_number |= values.str.contains(_DECORATED) & values.str.contains(_DECORATION)
        self.numbers += int(is_number.sum())
        if self.stranger:
            return
        self.has_exponents |= values.str.contains("(?i)[ei]").any()
        for mark, fit in fits.items():
            if mark not in self.misfits and not fit.all():
                self.misfits[mark] = first_of(~fit)
            if mark not in self.examples and (holds := values.str.contains(mark, literal=True)).any():
                self.examples[mark] = first_of(holds)

    def _count_plain(self, values: pl.Series) -> pl.Series:
        """Count the values that can tell nothing new, and return the others for the slower patterns."""
        if self.stranger:
            return values.filter(~values.str.contains(_WORD))
        has_points = "." in self.examples and "," in self.misfits
        plain = values.cast(pl.Float64, strict=False).fill_nan(None) if has_points else values.cast(int, strict=False)
        self.numbers += plain.count()
        if not has_points:
            self._note_integers(plain.drop_nulls())
        return values.filter(plain.is_null())

    def _note_integers(self, integers: pl.Series) -> None:
        if len(integers):
            self.least = min(self.least, integers[integers.arg_min() or 0])
            self.greatest = max(self.greatest, integers[integers.arg_max() or 0])

    @property
    def is_numeric(self) -> bool:
        """Mostly numbers, and no keys such as 007."""
        return 2 * self.numbers > self.values and not self.has_leading_zeros

    @property
    def marks(self) -> list[str]:
        return [mark for mark in _NUMBER if mark not in self.misfits]


def choose_converters(
    tallies: Sequence[ColumnTally], given_mark: str | None, has_semicolons: bool
) -> dict[str, Converter]:
    """How to read each column that is not plain text."""
    proven = {tally.marks[0] for tally in tallies if tally.is_numeric and len(tally.marks) == 1}
    file_mark = proven.pop() if len(proven) == 1 else None
    converters: dict[str, Converter] = {}
    for tally in tallies:
        if tally.is_numeric:
            mark = _decimal_mark(tally, given_mark, file_mark, has_semicolons)
            if dtype := _number_type(tally, mark):
                converters[tally.name] = number_converter(mark, dtype)
        elif tally.values and tally.is_boolean:
            converters[tally.name] = lambda text: without_missing(text).str.to_lowercase() == "true"
        elif tally.values and tally.time_zones:
            converters[tally.name] = _time_converter(tally.time_zones[0])
        elif not tally.values and not tally.has_words_for_missing:
            converters[tally.name] = number_converter(".", pl.Float64())
    return converters


def number_converter(mark: str, dtype: pl.DataType) -> Converter:
    """Reads numbers with the given decimal mark. What is no number becomes null."""

    def convert(text: pl.Series) -> pl.Series:
        text = without_missing(text)
        if mark == "." and (plain := text.cast(dtype, strict=False)).null_count() == text.null_count():
            return plain
        digits = text.str.replace_all(_GROUPING[mark], "").str.replace_many([mark, "\u2212"], [".", "-"])
        return digits.cast(dtype, strict=False).set(~text.str.contains(_NUMBER[mark]).fill_null(False), None)

    return convert


def _decimal_mark(tally: ColumnTally, given: str | None, file_mark: str | None, has_semicolons: bool) -> str:
    column = f"Column {tally.name!r}"
    stranger = tally.stranger or tally.misfits.get(given or "")
    if stranger:
        raise SourceError(
            f"{column} holds numbers, but {stranger} is not a plain number. Correct it, name it as missing "
            f"with reader_options={{'nullstr': [...]}}, or keep the column as text with "
            f"reader_options={{'types': {{{tally.name!r}: 'VARCHAR'}}}}."
        )
    if not tally.marks:
        raise SourceError(
            f"{column} mixes decimal points ({tally.misfits[',']}) and decimal commas "
            f"({tally.misfits['.']}). Write its numbers in one way."
        )
    if mark := given or (tally.marks[0] if len(tally.marks) == 1 else file_mark):
        return mark
    # Semicolons are used where the comma is the decimal mark, and there 1.234 is a thousand and more.
    doubtful = tally.examples.get(",") or (tally.examples.get(".") if has_semicolons else None)
    if doubtful:
        raise SourceError(
            f"{column} has numbers such as {doubtful}, whose mark may set off decimals or thousands. "
            "Pass reader_options={'decimal_separator': ','} or {'decimal_separator': '.'}."
        )
    return "."


def _number_type(tally: ColumnTally, mark: str) -> pl.DataType | None:
    """None for integers beyond 64 bits, which are identifiers and stay text."""
    if mark in tally.examples or tally.has_exponents:
        return pl.Float64()
    return next((dtype for dtype, low, high in _INTEGER_TYPES if low <= tally.least and tally.greatest < high), None)


def _time_converter(zone: str | None) -> Converter:
    return lambda text: pl.Series(without_missing(text).to_arrow().cast(pa.timestamp("ns", zone)))


def _are_iso_times(values: pl.Series, zone: str | None) -> bool:
    try:
        return values.str.contains(_ISO_TIME).all() and _time_converter(zone)(values).count() > 0
    except pa.ArrowInvalid:
        return False
