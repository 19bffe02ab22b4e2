"""`reader_options`: those of DuckDB's `read_csv`, some of which apply after it has split the lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from replay.errors import SettingError, require_column
from replay.sources.csv_types import Converter, number_converter
from replay.sources.database import database
from replay.sources.in_memory import from_arrow
from replay.sources.parts import Request
from replay.times.faults import refuse_lost
from replay.times.spellings import as_text
from replay.times.zones import require_choice

_ALIASES = {
    **dict.fromkeys(("sep", "separator", "delimiter"), "delim"),
    **dict.fromkeys(("dtypes", "column_types"), "types"),
    "column_names": "names",
    "null": "nullstr",
}
# The name of the file tells its compression, and the copy that DuckDB reads has plain line ends.
_NEEDLESS = ("compression", "new_line")
_TIME_FORMATS = ("dateformat", "timestampformat", "date_format", "timestamp_format")


@dataclass(frozen=True)
class CsvOptions:
    encoding: str
    has_header: bool
    names: list[str] | None
    types: dict[str, pl.DataType]
    null_words: list[str]
    decimal_mark: str | None
    pads_short_rows: bool
    skips_bad_rows: bool
    passed_on: dict[str, object]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        rest = {_ALIASES.get(name, name): value for name, value in given.items() if name not in _NEEDLESS}
        for name in rest:
            if name in _TIME_FORMATS:
                raise SettingError(f"Pass format= to add_table instead of the reader option {name!r}.")
            if not name.isidentifier():
                raise SettingError(f"{name!r} is not an option of DuckDB's read_csv.")
        if "columns" in rest:
            rest["types"] = rest.pop("columns")
            rest["names"] = list(rest["types"])
        names = rest.pop("names", None)
        types = rest.pop("types", {})
        if not isinstance(types, Mapping):
            raise SettingError("The reader option 'types' must map names to types, as in {'Id': 'VARCHAR'}.")
        null_words = rest.pop("nullstr", [])
        mark = rest.pop("decimal_separator", {",": ".", ".": ","}.get(rest.pop("thousands", "")))
        if mark is not None:
            require_choice("decimal_separator", mark, (".", ","))
        return cls(
            encoding=rest.pop("encoding", "utf-8"),
            has_header=bool(rest.pop("header", names is None)),
            names=None if names is None else list(names),
            types=_polars_types(types),
            null_words=[null_words] if isinstance(null_words, str) else list(null_words),
            decimal_mark=mark,
            pads_short_rows=bool(rest.pop("null_padding", False)),
            skips_bad_rows=bool(rest.get("ignore_errors", False)),
            passed_on=rest,
        )

    def require_columns(self, columns: Sequence[str], request: Request) -> None:
        if request.columns is None and columns:
            for name in self.types:
                require_column(name, dict.fromkeys(columns), "reader_options has a type, but the file", SettingError)

    def converter(self, column: str) -> Converter:
        """Reads a column as the type that was asked for."""
        dtype = self.types[column]

        def convert(text: pl.Series) -> pl.Series:
            text = as_text(text)
            if dtype.is_numeric():
                values = number_converter(self.decimal_mark or ".", dtype)(text)
            elif isinstance(dtype, pl.Datetime):
                values = text.str.to_datetime(time_unit=dtype.time_unit, time_zone=dtype.time_zone, strict=False)
            elif dtype == pl.Date:
                values = text.str.to_date("%F", strict=False)
            elif dtype == pl.Time:
                values = text.str.to_time(strict=False)
            elif dtype == pl.Boolean:
                truths = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
                values = text.str.to_lowercase().replace_strict(truths, default=None, return_dtype=dtype)
            else:
                values = text.cast(dtype, strict=False)
            refuse_lost(values, text, f"is not of the type {dtype} that reader_options asks for.")
            return values

        return (lambda text: text) if dtype == pl.String else convert


def _polars_types(types: Mapping[str, object]) -> dict[str, pl.DataType]:
    if not types:
        return {}
    import duckdb

    with database() as (connection, _):
        try:
            nulls = ", ".join(
                f"NULL::{connection.sqltype(str(name))}" + f" AS c{i}" for i, name in enumerate(types.values())
            )
        except duckdb.Error as error:
            raise SettingError(f"The reader option 'types' takes DuckDB's names of types: {error}") from None
        empty = from_arrow(connection.sql(f"SELECT {nulls}").to_arrow_table())
    return dict(zip(types, empty.dtypes, strict=True))
