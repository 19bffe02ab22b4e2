"""Checks on polars expressions: that they fit the table, and give the same answer in any batches."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from replay.errors import FormulaError, QueryError, ReplayError, require_column

OWN_FUNCTION = "input of a built-in function"
"""The alias of an input of each Python function that this package puts into an expression."""

_SHOWN_CHARACTERS = 200
# By the name of a polars method, or of one of our own aggregates, that looks beyond its row.
_REMEDIES = {
    r"cum_(sum|min|max)": "Use update_by, as in update_by('Total={name}(X)', by).",
    r"shift|lag": "Use update_by, as in update_by('Previous=lag(X, 1)', by).",
    r"diff|delta|pct_change": "Use update_by, as in update_by('Change=delta(X)', by).",
    r"fill|fill_null_with_strategy|interpolate": "Use update_by, as in update_by('X=fill(X)', by).",
    r"ema|ewm_\w+": "Use update_by, as in update_by(\"Smooth=ema(X, '10s')\", by).",
    r"rolling\w*": "Use update_by, as in update_by(\"Recent=rolling_sum(X, '1m')\", by).",
    r"sum|mean|avg|wavg|min|max|median|quantile|std|var|count|len|first|last|n_unique|count_distinct": (
        "Use agg_by or bars, and natural_join to set the result beside each row; or use update_by for a running value."
    ),
    r"sort|sort_by|rank|top_k|reverse|slice": "Use the table's sort, reverse, head or tail.",
    r"unique|is_unique|is_duplicated|is_(first|last)_distinct": "Use first_by or last_by.",
    r"filter|drop_nulls|drop_nans": "Use where.",
    r"explode": "Use map_batches.",
    r"strptime": "Give the format, which polars would otherwise guess anew for each batch.",
    r"python_udf|fold|reduce": (
        "If the function treats each row alone, use Expr.map_batches(..., is_elementwise=True). "
        "Otherwise use the table's map_batches."
    ),
    r"is_in": "Pass is_in a list, or use natural_join to look values up in another table.",
}
_GENERAL_REMEDY = "Use update_by for running values, agg_by for totals, or map_batches for your own code."


def remedy_for(function: str) -> str | None:
    """The advice for a function that looks beyond its own row, if it is a known one."""
    for names, remedy in _REMEDIES.items():
        if re.fullmatch(names, function):
            return remedy.format(name=function)
    return None


def check_row_wise(expr: pl.Expr, schema: pl.Schema, further_advice: str = "") -> pl.Schema:
    """The columns that `expr` gives. It must fit `schema` and depend on nothing but its own row."""
    with polars_errors(f"Cannot use {show(expr)}", schema):
        outputs = pl.DataFrame(schema=schema).select(expr).schema
        if is_row_wise(expr, schema):
            return outputs
    called = re.findall(r"(\w+)\(", re.sub(r'"[^"]*"', "", str(expr)))
    remedy = next(filter(None, map(remedy_for, called)), _GENERAL_REMEDY)
    raise QueryError(
        f"{show(expr)} does not give one value per row from that row alone, so its result would depend on "
        f"how the rows fall into cycles. {remedy}{further_advice}"
    )


@contextmanager
def polars_errors(context: str, schema: pl.Schema) -> Iterator[None]:
    """Turn whatever polars, or a function that it calls, raises into a FormulaError."""
    try:
        yield
    except ReplayError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        if missing := re.match(r'unable to find column "(.*?)";|"(.*?)" not found', str(error)):
            require_column(missing[1] or missing[2] or "", schema, error=FormulaError)
        reason = str(error).split("\n\n")[0].strip().rstrip(".")
        remedy = " Pass return_dtype." if "without return type" in reason else ""
        raise FormulaError(f"{context}: {reason}.{remedy}") from error


def calls_user_function(expr: pl.Expr) -> bool:
    text = str(expr)
    return text.count("python_udf") > text.count(OWN_FUNCTION)


def operands_of(expr: pl.Expr, schema: pl.Schema) -> list[pl.Expr]:
    """The inputs of the outermost step of `expr`, from left to right."""
    return expr.meta.pop(schema=schema)[::-1]


def to_json(expr: pl.Expr, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """`expr` as nested dicts and lists, since polars has no other way to replace a part of an expression."""
    return json.loads(expr.meta.serialize(format="json"), object_hook=object_hook)


def from_json(tree: object) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")


def show(expr: pl.Expr) -> str:
    text = str(expr)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def is_row_wise(expr: pl.Expr, schema: pl.Schema) -> bool:
    """Whether `expr` gives one value for each row, from that row alone."""
    meta = _without_lookup_series(expr, schema).meta
    return meta.is_row_separable(schema=schema) and (
        meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
    )


def _without_lookup_series(expr: pl.Expr, schema: pl.Schema) -> pl.Expr:
    """`expr` with every constant `is_in` set emptied, since polars mistakes a series for rows."""

    def replace(node: dict[str, Any]) -> dict[str, Any]:
        if "IsIn" in str(node.get("function")) and _is_constant(from_json(node["input"][1]), schema):
            node["input"][1] = to_json(pl.lit([]))
        return node

    if "is_in" not in str(expr):
        return expr
    try:
        return from_json(to_json(expr, replace))
    except pl.exceptions.PolarsError:
        return expr


def _is_constant(expr: pl.Expr, schema: pl.Schema) -> bool:
    """Whether `expr` is built from literals alone, and so reads no column, field or row count."""
    inputs = expr.meta.pop(schema=schema)
    return all(_is_constant(each, schema) for each in inputs) if inputs else expr.meta.is_literal()
