"""The values that users pass as `params`, as constants that can be part of a cache key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa

from replay.errors import FormulaError, short_repr
from replay.formulas.names import is_list
from replay.formulas.syntax import IDENTIFIER
from replay.formulas.terms import Constant, FixedDuration, Moment, Scalar
from replay.times.durations import duration_nanos


@dataclass(frozen=True)
class Parameters:
    """Compared by `fingerprint`, because Python holds 1, 1.0 and True equal and a formula does not."""

    names: tuple[str, ...] = ()
    fingerprint: str = ""
    used: Mapping[str, Constant | tuple[Constant, ...]] = field(default_factory=dict, compare=False)


_NO_PARAMETERS = Parameters()


def read_parameters(params: Mapping[str, object] | None, text: str) -> Parameters:
    """Convert the parameters that `text` mentions. The others may be for other formulas of the call."""
    if params is None:
        return _NO_PARAMETERS
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise FormulaError(f"params must map names to values, like {{'limit': 5}}, not {short_repr(params)}.")
    words = set(re.findall(IDENTIFIER, text))
    used = {name: _read(name, value) for name, value in params.items() if name in words}
    return Parameters(tuple(params), repr(used), used)


def _read(name: str, value: object) -> Constant | tuple[Constant, ...]:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, pl.Series) and value.dtype.is_temporal():
        value = value.to_arrow()  # its own items are Python's types, which stop at microseconds
    try:
        if is_list(value) and not isinstance(value, Mapping):
            if iter(value) is value:
                raise FormulaError("an iterator can be read only once. Pass a list.")
            return tuple(map(_constant, value))
        return _constant(value)
    except (ValueError, OverflowError, NotImplementedError) as error:  # Ours, or from a value's own conversion.
        raise FormulaError(f"Cannot use the parameter {name!r}: {error}") from None


def _constant(value: object) -> Constant:
    constant = _from_arrow(value) if isinstance(value, pa.Scalar) else Constant(_scalar(value))
    if isinstance(constant.value, Moment):
        constant.value.nanos("UTC")  # refuses a missing or far-off time now, while the error can name the parameter
    return constant


def _from_arrow(scalar: pa.Scalar) -> Constant:
    """Times are read from their ticks, since `as_py` can lose nanoseconds."""
    dtype = scalar.type
    match scalar:
        case pa.TimestampScalar(is_valid=True):
            return Constant(Moment(str(np.datetime64(scalar.value, dtype.unit)) + ("Z" if dtype.tz else "")))
        case pa.DurationScalar(is_valid=True):
            return Constant(_scalar(np.timedelta64(scalar.value, dtype.unit)))
        case pa.Time64Scalar(is_valid=True):
            return Constant(scalar.cast(pa.string()).as_py(), quoted=True)
    return Constant(_scalar(scalar.as_py()))


def _scalar(value: object) -> Scalar:
    if isinstance(value, timedelta | np.timedelta64):
        return FixedDuration(duration_nanos(value, "a duration"))
    if isinstance(value, date):
        return Moment(value.isoformat())
    if isinstance(value, np.datetime64):
        is_date = np.datetime_data(value.dtype)[0] in ("Y", "M", "W", "D")
        return Moment(str(np.datetime_as_string(value, unit="D" if is_date else "ns")))
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, time) and value.tzinfo is not None:
        raise FormulaError(
            "a time of day is read in the column's zone. Leave out its tzinfo, and for another zone compare it with "
            "toLocalTime(Timestamp, `Asia/Tokyo`)."
        )
    if value is None or isinstance(value, bool | time):
        return value
    if isinstance(value, Decimal):
        return value if value.is_finite() else float("nan" if value.is_nan() else value)
    # Subclasses, such as enums and NumPy's scalars, become the plain type.
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise FormulaError(
        f"it holds a {type(value).__name__}. Pass a number, a string, a boolean, None, a date, a time, "
        "a duration, or a list of those."
    )
