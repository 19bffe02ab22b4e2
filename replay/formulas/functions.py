"""The functions and string methods that formulas can call. Each one's signature gives its arity."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import polars as pl

from replay.errors import FormulaError, suggestion
from replay.formulas.arithmetic import widen
from replay.formulas.buckets import bucket_end, bucket_start
from replay.formulas.coercion import align_times, read_as_temporal, resolve_quoted, unify
from replay.formulas.comparisons import compare
from replay.formulas.expressions import remedy_for
from replay.formulas.syntax import WORD_REMEDIES
from replay.formulas.terms import FixedDuration, Term, cast, constant_value, kind_of, require_kind
from replay.times.durations import MAX_NANOS, NANOS_PER_SECOND
from replay.times.ticks import nanos_per_tick
from replay.times.zones import ZONE_ALIASES, known_zone

type _Function = Callable[..., pl.Expr]

_EPOCH_UNITS = {"Nanos": 1, "Micros": 10**3, "Millis": 10**6, "Seconds": NANOS_PER_SECOND}


def is_row_function(name: str) -> bool:
    return name in _FUNCTIONS


def call_function(name: str, arguments: Sequence[Term]) -> pl.Expr:
    if name.lower() in WORD_REMEDIES:
        raise FormulaError(f"There is no function {name!r}. {WORD_REMEDIES[name.lower()]}")
    if name not in _FUNCTIONS and (remedy := remedy_for(name)):
        raise FormulaError(f"{name}() looks at other rows, and a formula sees one row at a time. {remedy}")
    return _call(_FUNCTIONS, "function", name, arguments)


def call_method(name: str, subject: Term, arguments: Sequence[Term]) -> pl.Expr:
    return _call(_METHODS, "string method", name, arguments, subject)


def _call(known: Mapping[str, _Function], noun: str, name: str, arguments: Sequence[Term], *subject: Term) -> pl.Expr:
    if name not in known:
        remedy = suggestion(name, known) or " A polars expression can do what formulas cannot."
        raise FormulaError(f"There is no {noun} {name!r}.{remedy}")
    signature = inspect.signature(known[name])
    try:
        signature.bind(*subject, *arguments)
    except TypeError:
        usage = ", ".join(map(_describe_parameter, list(signature.parameters.values())[len(subject) :]))
        raise FormulaError(f"Wrong number of arguments. Write {name}({usage}).") from None
    return known[name](*subject, *arguments)


def _describe_parameter(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return "..."
    return parameter.name if parameter.default is parameter.empty else f"[{parameter.name}]"


def _number(term: Term) -> pl.Expr:
    return widen(require_kind(term, "number", "This function"), signed=False).expr


def _float(term: Term) -> pl.Expr:
    return _number(term) if term.dtype.is_float() else _number(term).cast(pl.Float64)


def _text(term: Term) -> pl.Expr:
    return cast(require_kind(term, "text", "This method"), pl.String()).expr


def _in_one_type(*terms: Term) -> list[pl.Expr]:
    return [term.expr for term in unify(terms, "combine")]


def _on_float(method: Callable[[pl.Expr], pl.Expr]) -> _Function:
    return lambda x: method(_float(x))


def _absolute(x: Term) -> pl.Expr:
    x = resolve_quoted(x)
    return (x.expr if kind_of(x) == "duration" else _number(x)).abs()


def _round(x: Term, digits: Term | None = None) -> pl.Expr:
    places = 0 if digits is None else constant_value(digits)
    if type(places) is not int or not 0 <= places <= 18:
        raise FormulaError("The digits of round() must be a constant from 0 to 18, as in round(Price, 2).")
    return _number(x).round(places, mode="half_away_from_zero")


def _clamp(x: Term, low: Term, high: Term) -> pl.Expr:
    value, lowest, highest = _in_one_type(x, low, high)
    # Not `clip`, which would truncate the bounds to the type of the value.
    return pl.when(value < lowest).then(lowest).when(value > highest).then(highest).otherwise(value)


def _lower_bin(x: Term, width: Term, offset: Term | None = None) -> pl.Expr:
    x = resolve_quoted(x)
    if kind_of(x) == "number":
        shift, size = _numeric_grid(width, offset)
        return (widen(x, signed=True).expr - shift) // size * size + shift
    return bucket_start(x.expr, x.dtype, _duration_nanos(width), _duration_nanos(offset))


def _upper_bin(x: Term, width: Term, offset: Term | None = None) -> pl.Expr:
    x = resolve_quoted(x)
    if kind_of(x) == "number":
        shift, size = _numeric_grid(width, offset)
        return shift - (shift - widen(x, signed=True).expr) // size * size
    # One tick back, because Deephaven leaves a value that is on a boundary where it is.
    return bucket_end(x.expr.cast(pl.Int64) - 1, x.dtype, _duration_nanos(width), _duration_nanos(offset))


def _numeric_grid(width: Term, offset: Term | None) -> tuple[pl.Expr, pl.Expr]:
    size = constant_value(width)
    if isinstance(size, int | float) and not size > 0:
        raise FormulaError(f"A bin cannot be {size} wide. Use a width above zero.")
    return pl.lit(0) if offset is None else _number(offset), _number(width)


def _duration_nanos(term: Term | None) -> int:
    span = FixedDuration(0) if term is None else constant_value(read_as_temporal(term))
    if not isinstance(span, FixedDuration):
        raise FormulaError("Time bins need constant durations. Write them like '5m' or 5 * MINUTE.")
    return span.nanos


def _calendar(field: Callable[[pl.Expr], pl.Expr]) -> _Function:
    def in_zone(time: Term, zone: Term | None = None) -> pl.Expr:
        time = require_kind(resolve_quoted(time), "time", "This function")
        if zone is None:
            return field(time.expr)
        if not getattr(time.dtype, "time_zone", None):
            raise FormulaError("Only a zoned time can be shown in another zone. Pass tz= to add_table.")
        return field(time.expr.dt.convert_time_zone(_zone_name(zone)))

    return in_zone


def _to_epoch(nanos_per_count: int) -> _Function:
    def count(time: Term) -> pl.Expr:
        time = align_times([require_kind(resolve_quoted(time), "time", "This function")])[0]
        ticks, tick_ns = time.expr.to_physical(), nanos_per_tick(time.dtype)
        if tick_ns > nanos_per_count:
            return ticks * (tick_ns // nanos_per_count)
        return ticks if tick_ns == nanos_per_count else ticks // (nanos_per_count // tick_ns)

    return count


def _from_epoch(nanos_per_count: int) -> _Function:
    return lambda count, zone=None: _instant(_nanos(count, pl.lit(nanos_per_count, pl.Int64)), zone)


def _from_any_epoch(count: Term, zone: Term | None = None) -> pl.Expr:
    """Takes each count in the coarsest unit that keeps it within the years that nanoseconds reach."""
    size, nanos_per_count = _float(count).abs(), pl.lit(1, pl.Int64)
    for unit in (10**3, 10**6, NANOS_PER_SECOND):
        nanos_per_count = pl.when(size < MAX_NANOS / unit).then(unit).otherwise(nanos_per_count)
    return _instant(_nanos(count, nanos_per_count), zone)


def _nanos(count: Term, nanos_per_count: pl.Expr) -> pl.Expr:
    number = _number(count)
    if count.dtype.is_integer():
        return number.cast(pl.Int64) * nanos_per_count
    # A float has too few digits for the product, so the whole counts and the fraction are scaled apart.
    whole = number.floor()
    return whole.cast(pl.Int64) * nanos_per_count + ((number - whole) * nanos_per_count).round().cast(pl.Int64)


def _instant(nanos: pl.Expr, zone: Term | None) -> pl.Expr:
    return nanos.cast(pl.Datetime("ns", "UTC" if zone is None else _zone_name(zone)))


def _zone_name(zone: Term) -> str:
    name = constant_value(zone)
    if not isinstance(name, str) or (known := known_zone(ZONE_ALIASES.get(name, name))) is None:
        raise FormulaError("A zone must be a constant and a known name, like `Asia/Tokyo`.")
    return known


_FUNCTIONS: dict[str, _Function] = {
    "isNull": lambda x: x.expr.is_null(),
    "isNaN": _on_float(pl.Expr.is_nan),
    "isInf": _on_float(pl.Expr.is_infinite),
    "isFinite": _on_float(pl.Expr.is_finite),
    "replaceIfNull": lambda x, replacement: pl.coalesce(_in_one_type(x, replacement)),
    "replaceIfNaN": lambda x, replacement: _float(x).fill_nan(_float(replacement)),
    "abs": _absolute,
    "signum": lambda x: _number(x).sign(),
    "floor": lambda x: _number(x).floor(),
    "ceil": lambda x: _number(x).ceil(),
    "round": _round,
    "rint": lambda x: _number(x).round(mode="half_to_even"),
    "sqrt": _on_float(pl.Expr.sqrt),
    "cbrt": _on_float(pl.Expr.cbrt),
    "exp": _on_float(pl.Expr.exp),
    "log": _on_float(pl.Expr.log),
    "log10": _on_float(pl.Expr.log10),
    "log1p": _on_float(pl.Expr.log1p),
    "pow": lambda x, y: _float(x).pow(_float(y)),
    "sin": _on_float(pl.Expr.sin),
    "cos": _on_float(pl.Expr.cos),
    "tan": _on_float(pl.Expr.tan),
    "asin": _on_float(pl.Expr.arcsin),
    "acos": _on_float(pl.Expr.arccos),
    "atan": _on_float(pl.Expr.arctan),
    "tanh": _on_float(pl.Expr.tanh),
    "min": lambda x, y, *others: pl.min_horizontal(_in_one_type(x, y, *others)),
    "max": lambda x, y, *others: pl.max_horizontal(_in_one_type(x, y, *others)),
    "clamp": _clamp,
    "inRange": lambda x, low, high: compare(">=", x, low) & compare("<=", x, high),
    "lowerBin": _lower_bin,
    "upperBin": _upper_bin,
    **{f"epoch{name}": _to_epoch(unit) for name, unit in _EPOCH_UNITS.items()},
    **{f"epoch{name}ToInstant": _from_epoch(unit) for name, unit in _EPOCH_UNITS.items()},
    "epochAutoToInstant": _from_any_epoch,
    "toLocalDate": _calendar(lambda time: time.dt.date()),
    "toLocalTime": _calendar(lambda time: time.dt.time()),
    "year": _calendar(lambda time: time.dt.year()),
    "monthOfYear": _calendar(lambda time: time.dt.month()),
    "dayOfMonth": _calendar(lambda time: time.dt.day()),
    "dayOfWeekValue": _calendar(lambda time: time.dt.weekday()),
    "hourOfDay": _calendar(lambda time: time.dt.hour()),
    "minuteOfHour": _calendar(lambda time: time.dt.minute()),
    "secondOfMinute": _calendar(lambda time: time.dt.second()),
}

_METHODS: dict[str, _Function] = {
    "startsWith": lambda text, prefix: _text(text).str.starts_with(_text(prefix)),
    "endsWith": lambda text, suffix: _text(text).str.ends_with(_text(suffix)),
    "contains": lambda text, part: _text(text).str.contains(_text(part), literal=True),
    "matches": lambda text, pattern: _text(text).str.contains("^(?:" + _text(pattern) + ")$"),
    "equals": lambda text, other: _text(text) == _text(other),
    "length": lambda text: _text(text).str.len_chars().cast(pl.Int64),
    "isEmpty": lambda text: _text(text) == "",
    "toUpperCase": lambda text: _text(text).str.to_uppercase(),
    "toLowerCase": lambda text: _text(text).str.to_lowercase(),
    "trim": lambda text: _text(text).str.strip_chars(),
    "substring": lambda text, begin, end=None: _text(text).str.slice(
        _number(begin), None if end is None else (_number(end) - _number(begin)).clip(0)
    ),
}
