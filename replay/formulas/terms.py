"""The values that a formula is built from: constants, and expressions whose type is known."""

import re
from dataclasses import dataclass
from datetime import time
from decimal import Decimal
from typing import Literal

import polars as pl

from replay.errors import FormulaError, SettingError
from replay.times.durations import MAX_NANOS, NANOS_PER_DAY
from replay.times.instants import NANOS_PER_UNIT, unbounded_instant_nanos

type TimeUnit = Literal["ms", "us", "ns"]
type Kind = Literal["null", "boolean", "number", "text", "time", "time of day", "duration", "other"]

UNITS_COARSE_TO_FINE: tuple[TimeUnit, ...] = ("ms", "us", "ns")
DECIMAL_DIGITS = 38


@dataclass(frozen=True)
class FixedDuration:
    """A constant duration."""

    nanos: int


@dataclass(frozen=True)
class Moment:
    """A constant date or time. It stays as text until the zone to read it in is known."""

    text: str
    shift_ns: int = 0

    def nanos(self, zone: str | None) -> int:
        return unbounded_instant_nanos(self.text, zone, "a time") + self.shift_ns

    def own_zone(self) -> str | None:
        """UTC if the text gives a zone or an offset, and otherwise None."""
        try:
            self.nanos(None)
        except SettingError:
            return "UTC"
        return None

    def is_date(self) -> bool:
        return bool(re.fullmatch(r"[0-9-]{10}", self.text)) and self.shift_ns % NANOS_PER_DAY == 0


type Scalar = bool | int | float | Decimal | str | time | FixedDuration | Moment | None


@dataclass(frozen=True)
class Constant:
    """A literal or a parameter. `quoted` marks 'single-quoted' text, which may yet prove to be a time."""

    value: Scalar
    quoted: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.value, int) and not -(2**63) <= self.value < 2**64:
            raise FormulaError("This integer does not fit in 64 bits. Write it as a float, like 1e20.")
        if isinstance(self.value, Decimal) and _digits(self.value) > DECIMAL_DIGITS:
            raise FormulaError(f"This decimal has more than {DECIMAL_DIGITS} digits. Pass it as a float.")
        if isinstance(self.value, FixedDuration) and abs(self.value.nanos) > MAX_NANOS:
            raise FormulaError("This duration is longer than 292 years. Use a shorter one.")

    @property
    def expr(self) -> pl.Expr:
        match self.value:
            case FixedDuration(nanos):
                unit = coarsest_unit(nanos)
                return pl.lit(nanos // NANOS_PER_UNIT[unit], pl.Int64).cast(pl.Duration(unit))
            case Moment() as moment if moment.is_date():
                return pl.lit(moment.nanos(None) // NANOS_PER_DAY, pl.Int32).cast(pl.Date)
            case Moment() as moment:
                return moment_in_zone(moment, moment.own_zone()).expr
        return pl.lit(self.value)

    @property
    def dtype(self) -> pl.DataType:
        return _PLAIN_DTYPES.get(type(self.value)) or pl.select(self.expr).dtypes[0]


@dataclass(frozen=True, eq=False)
class Computed:
    """A row-wise expression and its type."""

    expr: pl.Expr
    dtype: pl.DataType


type Term = Constant | Computed

_PLAIN_DTYPES: dict[type, pl.DataType] = {
    type(None): pl.Null(),
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    str: pl.String(),
}
_KINDS: dict[type, Kind] = {
    pl.Null: "null",
    pl.Boolean: "boolean",
    pl.String: "text",
    pl.Categorical: "text",
    pl.Enum: "text",
    pl.Date: "time",
    pl.Datetime: "time",
    pl.Time: "time of day",
    pl.Duration: "duration",
}


def _digits(number: Decimal) -> int:
    """How many digits `number` has, before and after the point together."""
    return max(number.adjusted() + 1, 0) + max(-int(number.as_tuple().exponent), 0)


def kind_of(term: Term) -> Kind:
    """The family of types that `term` belongs to. Values of one kind can be compared."""
    dtype = term.dtype
    return "number" if dtype.is_numeric() else _KINDS.get(dtype.base_type(), "other")


def describe(term: Term) -> str:
    """The kind of `term`, as an error message puts it."""
    kind = kind_of(term)
    return f"a {term.dtype}" if kind == "other" else kind if kind in ("text", "null") else f"a {kind}"


def require_kind(term: Term, kind: Kind, needed_by: str) -> Term:
    """`term`, if it is of `kind`. A null takes a type, because polars computes little on untyped ones."""
    if kind_of(term) == "null":
        dtype = next((dtype for dtype, its_kind in _KINDS.items() if its_kind == kind), pl.Float64)
        return cast(term, pl.Datetime("ns") if kind == "time" else dtype())
    if kind_of(term) != kind:
        wanted = kind if kind == "text" else f"a {kind}"
        raise FormulaError(f"{needed_by} needs {wanted}, and this is {describe(term)}. Convert or compare it first.")
    return term


def constant_value(term: Term) -> Scalar | Computed:
    """The Python value of a constant. A computed term comes back as it is, so that it matches no value."""
    return term.value if isinstance(term, Constant) else term


def cast(term: Term, dtype: pl.DataType) -> Term:
    """`term` as `dtype`, with no cast in the expression unless one is needed."""
    return term if term.dtype == dtype else Computed(term.expr.cast(dtype), dtype)


def coarsest_unit(nanos: int) -> TimeUnit:
    """The coarsest unit that holds `nanos` exactly, so that a literal refines a column only if it must."""
    return next(unit for unit in UNITS_COARSE_TO_FINE if nanos % NANOS_PER_UNIT[unit] == 0)


def moment_in_zone(moment: Moment, zone: str | None) -> Computed:
    nanos = moment.nanos(zone)
    dtype = pl.Datetime(coarsest_unit(nanos), zone)
    return Computed(pl.lit(nanos // NANOS_PER_UNIT[dtype.time_unit], pl.Int64).cast(dtype), dtype)
