"""The types of a CSV file's columns, decided from all their values.

Each block is cast to the narrowest type that Arrow accepts for it, and a tally records what that showed. Patterns
are needed only for what no cast reads: thousands marks, decimal commas and amounts.
"""

from collections import Counter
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
from replay.sources.long_integers import EXACT_IN_FLOAT
from replay.sources.timestamps.spellings import Spelling, as_text, iso_times, without_missing
from replay.times.faults import refuse, refuse_lost
from replay.times.zones import Zone, require_ruled

_MINUS = "[+\u2212-]?"
_SPACING = "'\u2019 \u00a0\u202f"
_GROUPING = {".": f"[,{_SPACING}]", ",": f"[.{_SPACING}]"}
_NUMBER = {
    mark: rf"(?i)^{_MINUS}((([0-9]+|[1-9][0-9]{{0,2}}({grouping}[0-9]{{3}})+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
    for mark, grouping in _GROUPING.items()
}
_AMOUNT = rf"^\(?{_MINUS}(\p{{Sc}}\s?)?{_MINUS}[0-9][0-9.,{_SPACING}]*(\s?[\p{{Sc}}%]|-)?\)?$"
_LONG_INTEGER = rf"^{_MINUS}([0-9]{{16,}}|[0-9]+(({_GROUPING['.']}[0-9]{{3}}){{5,}}|(\.[0-9]{{3}}){{5,}}))$"
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_HEAD_VALUES = 64


class Reading(NamedTuple):
    """How a column's text becomes values."""

    dtype: pl.DataType
    decimal_mark: str = "."


TEXT = Reading(pl.String())


@dataclass
class Tally:
    """What the values of a column show."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many values are "written", "present" rather than words for missing, "quoted", and "numbers"."""
    casts: set[pl.DataType] = field(default_factory=set)
    """The type that each block with values could be cast to; String if there was none."""
    examples: dict[str, tuple[str, int, Path | None]] = field(default_factory=dict)
    """The first value with each trait, its row and its file. `_traits` names the traits."""

    def add(self, other: Tally, path: Path, first_row: int) -> None:
        self.counts += other.counts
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
        return (
            2 * self.counts["numbers"] > self.counts["present"] and "leading zero" not in self.examples and not is_code
        )

    @property
    def only_cast(self) -> Reading:
        """The type that all blocks were cast to, or else text."""
        return Reading(next(iter(self.casts))) if len(self.casts) == 1 else TEXT

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which all the numbers read."""
        return [mark for mark in _NUMBER if f"not {mark}" not in self.examples]


def examine(text: pa.Array, quoted: int, is_time: bool) -> tuple[Tally, pl.Series]:
    """The tally of a block's column, and its values: cast if that was possible, and otherwise as text."""
    tally, present = Tally(Counter(quoted=quoted, written=len(text) - text.null_count)), text
    if (cast := _cast(text, is_time)) is None:
        words = without_missing(values := pl.Series(text))
        if words.null_count() > text.null_count:
            cast = _cast(present := words.to_arrow(), is_time)
    tally.counts["present"] = len(text) - present.null_count
    if not tally.counts["present"]:
        return tally, values if tally.counts["written"] else pl.Series(dtype=pl.Null).clear(len(text))
    if cast is None:
        examples = {} if is_time else _traits(words.drop_nulls(), tally.counts)
    else:
        values = pl.Series(cast)
        values = values.fill_nan(None) if values.dtype.is_float() and pc.is_nan(cast).true_count else values
        tally.counts["numbers"] = tally.counts["present"] * values.dtype.is_numeric()
        examples = _traits_of_cast(present.drop_null() if present.null_count else present, values)
        if (
            tally.counts["numbers"]
            and not is_time
            and max(map(abs, pc.min_max(cast).as_py().values())) >= EXACT_IN_FLOAT
        ):
            examples |= _past_float(pl.Series(present[:_HEAD_VALUES])) or _past_float(pl.Series(present))
    tally.casts.add(values.dtype)
    for trait, value in examples.items():
        tally.examples[trait] = value, 0 if text[0].as_py() == value else pc.index(text, value).as_py(), None
    return tally, values


def _cast(text: pa.Array, is_time: bool) -> pa.Array | None:
    """Booleans, plain integers, decimals with a point, or ISO times. A float would lose digits of a time."""
    # A cast that fails on every value is slow, so each is tried on the first few.
    head = (text.drop_null() if text.null_count else text)[:_HEAD_VALUES]
    first = head[0].as_py() if len(head) else ""
    if first.lower() in ("true", "false"):
        truths = pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"], text.type))
        return truths.cast(pa.bool_()) if truths.null_count == text.null_count else None
    if not first or first[0].isalpha():
        return None
    if (is_zero := pc.starts_with(text, "0")).true_count and pc.max(text.filter(is_zero)).as_py() >= "00":  # 007, 0x1F
        return None
    for dtype in [pa.int64()] if is_time else [pa.int64(), pa.float64()]:
        with suppress(pa.ArrowInvalid):
            if len(head.cast(dtype)) and (dtype == pa.int64() or pc.match_substring(head, ".").true_count):
                return text.cast(dtype)
    return iso_times(text)


def _traits_of_cast(text: pa.Array, values: pl.Series) -> dict[str, str]:
    """The same as `_traits` gives, as far as it matters, but nearly always from the first values alone."""
    if values.dtype == pl.Int64:
        return {"negative": text[0].as_py()} if values.min() < 0 else {}  # type: ignore[operator]
    if values.dtype != pl.Float64:
        return {"no number": text[0].as_py()}
    for value in (each.as_py() for each in text[:_HEAD_VALUES]):
        if "." in value and not fullmatch(_NUMBER[","], value):  # Its point cannot be a thousands mark.
            return {".": value, "not ,": value}
    return _traits(without_missing(pl.Series(text).unique(maintain_order=True)).drop_nulls(), Counter())


def _traits(words: pl.Series, counts: Counter[str]) -> dict[str, str]:
    """Count the numbers in text that no cast reads, and find the first values that tell how they are written."""
    if not fullmatch(_NUMBER["."], words[0]) and "A" <= str(words.min()) <= str(words.max()) < "\x7f":
        return {"no number": words[0]}
    if len(padded := words.filter(words.str.contains("^0([0-9]+|[xX].*)$"))):
        return {"leading zero": padded[0]}
    fits = {mark: words.str.contains(pattern) for mark, pattern in _NUMBER.items()}
    is_number = fits["."] | fits[","]
    numbers, others = words.filter(is_number), words.filter(~is_number)
    amounts = others.filter(others.str.contains(_AMOUNT) & others.str.contains(r"[\p{Sc}%(]|-$"))
    counts["numbers"] = len(numbers) + len(amounts)
    wide = numbers.filter(numbers.str.contains(r"^[+-]?[0-9]{19,}$"))
    exact = wide.cast(pl.Int128, strict=False).fill_null(2**64)
    found = {
        "no number": others,
        **{f"not {mark}": words.filter(is_number & ~fit) for mark, fit in fits.items()},
        **{mark: numbers.filter(numbers.str.contains(mark, literal=True)) for mark in _NUMBER},
        "exponent": numbers.filter(numbers.str.contains("(?i)[ei]")),
        "code": numbers.filter(numbers.str.contains("^([0-9]+E|[0-9]{2,}e)[0-9]+$")),
        "negative": numbers.filter(numbers.str.contains("^[\u2212-]")),
        "past Int64": wide.filter((exact >= 2**63) | (exact < -(2**63))),
        "past UInt64": wide.filter(exact >= 2**64),
    }
    return {trait: values[0] for trait, values in found.items() if len(values)} | _past_float(numbers)


def _past_float(numbers: pl.Series) -> dict[str, str]:
    """The first integer above 2**53, where floats begin to skip some."""
    long = numbers.filter(numbers.str.contains(_LONG_INTEGER))
    sizes = long.str.replace_all("[^0-9]", "").cast(pl.UInt64, strict=False)
    past = long.filter((sizes > EXACT_IN_FLOAT).fill_null(True))
    return {"past Float64": past[0]} if len(past) else {}


def _proven_marks(tallies: Mapping[str, Tally]) -> set[str]:
    return {tally.marks[0] for tally in tallies.values() if tally.is_numeric and len(tally.marks) == 1}


def require_own_marks(
    tallies: Mapping[str, Tally], readings: Mapping[str, Reading], options: CsvOptions, separator: str
) -> None:
    """Refuse a number such as 1,500 whose reading rests on files with another separator, and so another writer."""
    for name, tally in tallies.items():
        (dtype, mark), written = readings[name], _NUMBER.keys() & tally.examples.keys()
        usual = {"."} if separator != ";" and "," not in written else set()
        if dtype.is_numeric() and written and tally.marks[1:] and (_proven_marks(tallies) or usual) != {mark}:
            raise SourceError(
                f"Column {name!r} has numbers such as {tally.example(min(written))}, whose mark may set off decimals "
                "or thousands, and files with another separator cannot tell which. Add the files of each separator "
                f"as a table, and merge them. If all have the decimal mark {mark!r}, pass "
                f"{options.remedy(decimal_separator=mark)}."
            )


def choose_readings(tallies: Mapping[str, Tally], options: CsvOptions, has_semicolons: bool) -> dict[str, Reading]:
    numeric = {name: tally for name, tally in tallies.items() if tally.is_numeric}
    proven = _proven_marks(tallies)
    has_bare_numbers = any(not tally.counts["quoted"] for tally in numeric.values())
    readings = {}
    for name, tally in tallies.items():
        # Quotes mean text where other numbers go without, unless they are needed around the file's own commas.
        quoted = tally.counts["quoted"]
        is_quoted_text = has_bare_numbers and quoted >= tally.counts["present"] and "," not in tally.examples
        has_foreign_commas = quoted and tally.marks == [","] and "." in proven and options.decimal_separator != ","
        if name in numeric and not is_quoted_text and not has_foreign_commas:
            mark = _decimal_mark(name, tally, options, min(proven) if len(proven) == 1 else None, has_semicolons)
            readings[name] = _number_reading(name, tally, options, mark)
        elif not tally.counts["written"]:
            readings[name] = Reading(pl.Float64())
        else:
            is_text = tally.counts["numbers"] or (is_quoted_text and tally.casts == {pl.Boolean()})
            readings[name] = TEXT if is_text else tally.only_cast
    return readings


def _decimal_mark(name: str, tally: Tally, options: CsvOptions, file_mark: str | None, has_semicolons: bool) -> str:
    given = options.decimal_separator
    as_text = options.type_remedy(name, "VARCHAR")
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


def _number_reading(name: str, tally: Tally, options: CsvOptions, mark: str) -> Reading:
    traits = tally.examples.keys()
    if traits & {mark, "exponent"}:
        if "past Float64" in traits:
            raise SourceError(
                f"Column {name!r} holds decimals, and integers such as {tally.example('past Float64')} that are too "
                f"long for a float. Keep it as text with {options.type_remedy(name, 'VARCHAR')}, or round them with "
                f"{options.type_remedy(name, 'DOUBLE', decimal_separator=mark)}."
            )
        return Reading(pl.Float64(), mark)
    if "past Int64" not in traits:
        return Reading(pl.Int64(), mark)
    # Integers beyond 64 bits are identifiers.
    return TEXT if traits & {"past UInt64", "negative"} else Reading(pl.UInt64(), mark)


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
            refuse(text.is_not_null(), text, f"in {text.name!r} has no UTC offset. Name its zone, such as tz='UTC'.")
        values = values.cast(dtype)
        require_ruled(values)
    elif dtype in (pl.Date, pl.Time):
        values = text.str.strptime(dtype, "%F" if dtype == pl.Date else None, strict=False)  # type: ignore[arg-type]
    elif dtype == pl.Boolean:
        values = text.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=dtype)
    else:
        values = text.cast(dtype, strict=False)
    refuse_lost(values, text, f"in column {text.name!r} is not of the type {dtype} that reader_options asks for.")
    return values
