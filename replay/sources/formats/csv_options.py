"""`reader_options` for CSV files. They are named as in DuckDB's `read_csv`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import polars as pl

from replay.errors import SettingError, suggestion
from replay.sources.formats.frames import from_arrow
from replay.sources.inputs import Request
from replay.times.faults import require_choice

_KINDS: dict[str, Any] = {"types": Mapping, "names": list | tuple, "nullstr": str | list | tuple, "skip": int}
_KINDS |= dict.fromkeys(("header", "null_padding", "ignore_errors"), bool | int)


@dataclass(frozen=True)
class CsvOptions:
    encoding: str = "utf-8"
    header: bool = True
    names: Sequence[str] | None = None
    types: Mapping[str, pl.DataType] = field(default_factory=dict)
    decimal_separator: str | None = None
    nullstr: Sequence[str] = ()
    null_padding: bool = False
    ignore_errors: bool = False
    delim: str | None = None
    quote: str = '"'
    escape: str | None = None
    skip: int = 0
    comment: str = ""
    given: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, request: Request) -> Self:
        given: dict[str, Any] = dict(request.reader_options)
        known = [option.name for option in fields(cls) if option.name != "given"]
        for name, value in given.items():
            if name not in known:
                hint = suggestion(str(name), known)
                raise SettingError(f"{name!r} is not a reader option.{hint} They are: {', '.join(known)}.")
            is_too_long = name in ("quote", "escape") and len(str(value).encode()) > 1
            is_senseless = (name == "delim" and value in ("", "\n", "\r")) or (name == "skip" and "-" in str(value))
            if not isinstance(value, _KINDS.get(name, str)) or is_too_long or is_senseless:
                raise SettingError(f"The reader option {name!r} cannot be {value!r}. The sources page has examples.")
        if "decimal_separator" in given:
            require_choice("decimal_separator", given["decimal_separator"], (".", ","))
        if isinstance(given.get("nullstr"), str):
            given["nullstr"] = [given["nullstr"]]
        if given.get("delim") == "\\t":
            given["delim"] = "\t"
        if given.get("types"):
            given["types"] = _polars_types(given["types"], request)
        return cls(**{"header": "names" not in given, **given}, given=request.reader_options)

    def remedy(self, **options: object) -> str:
        """The argument that adds `options` to those that were given."""
        return f"reader_options={ {**self.given, **options} }"

    def type_remedy(self, column: str, type_name: str, **options: object) -> str:
        return self.remedy(types={**self.given.get("types", {}), column: type_name}, **options)


def _polars_types(types: Mapping[str, object], request: Request) -> dict[str, pl.DataType]:
    import duckdb  # Slow to import, and most sources do not need it.

    # The connection stays off the network.
    with duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    ) as connection:
        try:
            nulls = (f"NULL::{connection.sqltype(str(name))} AS c{index}" for index, name in enumerate(types.values()))
            empty = from_arrow(connection.sql(f"SELECT {', '.join(nulls)}").to_arrow_table(), request)
        except duckdb.Error as error:
            raise SettingError(f"The reader option 'types' takes DuckDB's names of types: {error}") from None
    # DuckDB gives TIMESTAMPTZ the machine's zone.
    zoned = pl.selectors.datetime(time_zone="*").dt.convert_time_zone(request.zone.name if request.zone else "UTC")
    return dict(zip(types, empty.with_columns(zoned).dtypes, strict=True))
