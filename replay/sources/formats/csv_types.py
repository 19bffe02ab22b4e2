"""The types of a CSV file's columns, decided from all their values.

Each block is cast to the narrowest type that Arrow accepts for it, and a tally records what that showed. Patterns
are needed only for what no cast reads: thousands marks, decimal commas and amounts.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from re import fullmatch
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from replay.errors import SourceError
from replay.sources.formats.csv_options import CsvOptions
from replay.sources.inputs import place
from replay.sources.timestamps.spellings import Spelling, as_text, iso_times, without_missing
from replay.times.faults import refuse, refuse_lost
from replay.times.zones import Zone

_MINUS = "[+\u2212-]?"
_SPACING = "'\u2019 \u00a0\u202f"
_GROUPING = {".": f"[,{_SPACING}]", ",": f"[.{_SPACING}]"}
_NUMBER = {
    mark: rf"(?i)^{_MINUS}((([0-9]+|[1-9][0-9]{{0,2}}({grouping}[0-9]{{3}})+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
    for mark, grouping in _GROUPING.items()
}
_AMOUNT = rf"^\(?{_MINUS}(\p{{Sc}}\s?)?{_MINUS}[0-9][0-9.,{_SPACING}]*(\s?[\p{{Sc}}%]|-)?\)?$"
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_HEAD_VALUES = 64


class Reading(NamedTuple):
    """How a column's text becomes values."""

    dtype: pl.DataType
    decimal_mark: str = "."


_TEXT = Reading(pl.String())


@dataclass
class Tally:
    """What the values of a column show."""

    values: int = 0
    numbers: int = 0
    quoted: int = 0
    casts: set[pl.DataType] = field(default_factory=set)
    """The type that each block with values could be cast to; String if there was none."""
    examples: dict[str, tuple[str, int, Path | None]] = field(default_factory=dict)
    """The first value with each trait, its row and its file. `examine` names the traits."""

    def add(self, other: "Tally", path: Path, first_row: int) -> None:
        self.values += other.values
        self.numbers += other.numbers
        self.quoted += other.quoted
        self.casts |= other.casts
        for trait, (value, row, _) in other.examples.items():
            self.examples.setdefault(trait, (value, first_row + row, path))

    def example(self, trait: str) -> str:
        value, row, path = self.examples[trait]
        return f"{value!r}{place(path, row)}"

    @property
    def is_numeric(self) -> bool:
        """Mostly numbers, and no keys such as 007 or 1234E5."""
        is_code = "code" in self.examples and "." not in self.examples and "," not in self.examples
        return 2 * self.numbers > self.values and "leading zero" not in self.examples and not is_code

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which all the numbers read."""
        return [mark for mark in _NUMBER if f"not {mark}" not in self.examples]


def examine(text: pa.Array, quoted: int, is_time: bool) -> tuple[Tally, pl.Series]:
    """The tally of a block's column, and its values: cast if that was possible, and otherwise as text."""
    tally, present, cast = Tally(quoted=quoted), text, _cast(text)

    def note(trait: str, values: pl.Series | list[str]) -> None:
        if len(values):
            row = 0 if text[0].as_py() == values[0] else pc.index(text, values[0]).as_py()
            tally.examples[trait] = values[0], row, None

    written = words = None
    if cast is None:
        words = without_missing(written := pl.Series(text))
        if words.null_count() > text.null_count:
            note("word for missing", written.filter(words.is_null()).drop_nulls())
            cast = _cast(present := words.to_arrow())
    tally.values = len(text) - present.null_count
    if not tally.values:
        return tally, pl.Series(text)
    first = _head(present)[0].as_py()
    if (cast is None or pa.types.is_integer(cast.type) or pa.types.is_floating(cast.type)) and (
        is_zero := pc.starts_with(present, "0")
    ).true_count:
        zeros = present.filter(is_zero)
        zeros = zeros.filter(pc.greater_equal(zeros, "00"))  # not 0 or 0.5
        note("leading zero", zeros.filter(pc.match_substring_regex(zeros, "^0([0-9]+|[xX].*)$"))[:1].to_pylist())
    if cast is not None and "leading zero" not in tally.examples:
        values = pl.Series(cast)
        tally.casts.add(values.dtype)
        tally.numbers = tally.values * values.dtype.is_numeric()
        if values.dtype.is_float():
            values = values.fill_nan(None) if pc.is_nan(cast).true_count else values
            note(".", proof := [_proof_of_point(present) or ""])
            note("not ,", proof)
        elif not values.dtype.is_numeric():
            note("no number", [first])
        elif values.min() < 0:  # type: ignore[operator]
            note("negative", [first])
        return tally, values
    if written is None or words is None:
        written = words = pl.Series(text)
    words = words.drop_nulls() if words.has_nulls() else words
    is_boolean = first.lower() in ("true", "false") and words.str.to_lowercase().is_in(["true", "false"]).all()
    tally.casts.add(pl.Boolean() if is_boolean else pl.String())
    if not is_time and "leading zero" not in tally.examples:
        for trait, values in _traits(words, tally).items():
            note(trait, values)
    return tally, written


def _cast(text: pa.Array) -> pa.Array | None:
    # A cast that fails on every value is slow, so each is tried on the first few.
    head = _head(text)
    if not len(head) or head[0].as_py()[:1].isalpha():
        return None
    with suppress(pa.ArrowInvalid):
        if fullmatch(r"-?[0-9]+", "".join(head[:1].to_pylist())) and len(head.cast(pa.int64())):
            return text.cast(pa.int64())
    with suppress(pa.ArrowInvalid):
        if len(head.cast(pa.float64())) and _proof_of_point(head):
            return text.cast(pa.float64())
    return iso_times(text)


def _head(text: pa.Array) -> pa.Array:
    return (text.drop_null() if text.null_count else text)[:_HEAD_VALUES]


def _proof_of_point(text: pa.Array) -> str | None:
    """One of the first values whose point cannot be a thousands mark."""
    head = (value.as_py() for value in _head(text))
    return next((value for value in head if "." in value and not fullmatch(_NUMBER[","], value)), None)


def _traits(words: pl.Series, tally: Tally) -> dict[str, pl.Series]:
    """Count the numbers in text that no cast reads, and find the values that tell how they are written."""
    if not fullmatch(_NUMBER["."], words[0]) and "A" <= str(words.min()) <= str(words.max()) < "\x7f":
        return {"no number": words}
    fits = {mark: words.str.contains(pattern) for mark, pattern in _NUMBER.items()}
    is_number = fits["."] | fits[","]
    numbers, others = words.filter(is_number), words.filter(~is_number)
    tally.numbers = len(numbers) + int((others.str.contains(_AMOUNT) & others.str.contains(r"[\p{Sc}%(]|-$")).sum())
    integers = numbers.filter(numbers.str.contains(r"^[+-]?[0-9]+$"))
    sizes = integers.cast(pl.Float64).abs()
    wide = integers.filter(sizes > 9e18)
    exact = wide.cast(pl.Int128, strict=False).fill_null(2**64)
    return {
        "no number": others,
        **{f"not {mark}": words.filter(is_number & ~fit) for mark, fit in fits.items()},
        **{mark: numbers.filter(numbers.str.contains(mark, literal=True)) for mark in _NUMBER},
        "exponent": numbers.filter(numbers.str.contains("(?i)[ei]")),
        "code": numbers.filter(numbers.str.contains("^([0-9]+E|[0-9]{2,}e)[0-9]+$")),
        "negative": numbers.filter(numbers.str.contains("^[\u2212-]")),
        "past Int64": wide.filter((exact >= 2**63) | (exact < -(2**63))),
        "past UInt64": wide.filter(exact >= 2**64),
    }


def choose_readings(tallies: Mapping[str, Tally], options: CsvOptions, has_semicolons: bool) -> dict[str, Reading]:
    numeric = {name: tally for name, tally in tallies.items() if tally.is_numeric}
    proven = {tally.marks[0] for tally in numeric.values() if len(tally.marks) == 1}
    has_bare_numbers = any(not tally.quoted for tally in numeric.values())
    readings = {}
    for name, tally in tallies.items():
        # Quotes mean text where other numbers go without, unless they are needed around the file's own commas.
        is_quoted_text = has_bare_numbers and tally.quoted >= tally.values and "," not in tally.examples
        has_foreign_commas = (
            tally.quoted and tally.marks == [","] and "." in proven and options.decimal_separator != ","
        )
        if name in numeric and not is_quoted_text and not has_foreign_commas:
            mark = _decimal_mark(name, tally, options, min(proven) if len(proven) == 1 else None, has_semicolons)
            readings[name] = _number_reading(tally, mark)
        elif not tally.values and "word for missing" not in tally.examples:
            readings[name] = Reading(pl.Float64())
        else:
            readings[name] = _TEXT if tally.numbers else only_reading(tally)
    return readings


def only_reading(tally: Tally) -> Reading:
    """The type that all blocks were cast to, or else text."""
    return Reading(next(iter(tally.casts))) if len(tally.casts) == 1 else _TEXT


def _decimal_mark(name: str, tally: Tally, options: CsvOptions, file_mark: str | None, has_semicolons: bool) -> str:
    given, as_text = (
        options.decimal_separator,
        options.remedy(types={**options.given.get("types", {}), name: "VARCHAR"}),
    )
    for trait in sorted({"no number", f"not {given}"} & set(tally.examples)):
        value = tally.examples[trait][0]
        as_missing = f"name it as missing with {options.remedy(nullstr=[*options.nullstr, value])}, "
        raise SourceError(
            f"Column {name!r} holds numbers, but {tally.example(trait)} is not a plain number. Correct it, "
            f"{'' if any(map(str.isdigit, value)) else as_missing}or keep the column as text with {as_text}."
        )
    if not tally.marks:
        raise SourceError(
            f"Column {name!r} mixes decimal points ({tally.example('not ,')}) and decimal commas "
            f"({tally.example('not .')}). Write its numbers in one way, or keep the column as text with {as_text}."
        )
    if mark := given or (tally.marks[0] if len(tally.marks) == 1 else file_mark):
        return mark
    # Semicolons are used where the comma is the decimal mark, and there 1.234 is a thousand and more.
    for trait in sorted({",", "." if has_semicolons else ","} & set(tally.examples)):
        text = pl.Series([tally.examples[trait][0]])
        choices = (
            f"{options.remedy(decimal_separator=mark)} for {read(text, Reading(pl.Float64(), mark))[0]}"
            for mark in _NUMBER
        )
        raise SourceError(
            f"Column {name!r} has numbers such as {tally.example(trait)}, whose mark may set off decimals or "
            f"thousands. Pass {' or '.join(choices)}."
        )
    return "."


def _number_reading(tally: Tally, mark: str) -> Reading:
    traits = tally.examples.keys()
    if traits & {mark, "exponent"}:
        return Reading(pl.Float64(), mark)
    if "past Int64" not in traits:
        return Reading(pl.Int64(), mark)
    # Integers beyond 64 bits are identifiers.
    return _TEXT if traits & {"past UInt64", "negative"} else Reading(pl.UInt64(), mark)


def read(text: pl.Series, reading: Reading, zone: Zone | None = None) -> pl.Series:
    """Text as values of a type that was chosen or asked for."""
    dtype, mark = reading
    if dtype == pl.String:
        return text
    text = as_text(text)
    if dtype.is_numeric():
        digits = text.str.replace_all(_GROUPING[mark], "").str.replace_many([mark, "\u2212"], [".", "-"])
        values = digits.cast(dtype, strict=False).set(~text.str.contains(_NUMBER[mark]).fill_null(False), None)
    elif isinstance(dtype, pl.Datetime):
        values = Spelling(lambda: [text], None, zone if dtype.time_zone else None).read(text)
        if dtype.time_zone and values.dtype == pl.Datetime("ns"):
            refuse(text.is_not_null(), text, "has no UTC offset. Name the zone that it is in, such as tz='UTC'.")
        values = values.cast(dtype)
    elif dtype == pl.Date:
        values = text.str.to_date("%F", strict=False)
    elif dtype == pl.Time:
        values = text.str.to_time(strict=False)
    elif dtype == pl.Boolean:
        values = text.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=dtype)
    else:
        values = text.cast(dtype, strict=False)
    refuse_lost(values, text, f"is not of the type {dtype} that reader_options asks for.")
    return values
