"""The three things that a formula can be (a condition, columns, a call) and the cache in front of them."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import cast

import polars as pl

from replay.errors import FormulaError, require_column, short_repr
from replay.formulas.calls import Call, call_from_expression, call_from_text
from replay.formulas.expressions import check_row_wise, show
from replay.formulas.names import BRACKETED_NAME, parse_names
from replay.formulas.parameters import Parameters, read_parameters
from replay.formulas.syntax import parse, require_readable, split_assignment
from replay.formulas.terms import kind_of
from replay.formulas.translator import Translator, column

type Formula = str | pl.Expr

type _Compile[Compiled] = Callable[[str, pl.Schema, Parameters], Compiled]

_CACHE_ENTRIES = 2048
_PLAIN_NAME = rf"\s*+(?:{BRACKETED_NAME}|\w[\w ]*+)\s*+"
_NAME_LIST = re.compile(rf"{_PLAIN_NAME}(?:,{_PLAIN_NAME})*")


def compile_condition(formula: Formula, schema: pl.Schema, params: Mapping[str, object] | None = None) -> pl.Expr:
    """One Boolean, row-wise expression."""
    if not isinstance(formula, pl.Expr):
        return _compile_text(_condition, formula, schema, params)
    outputs = check_row_wise(formula, schema)
    if len(outputs) != 1:
        raise FormulaError(
            f"A condition must give one column, and {show(formula)} gives {len(outputs)}. "
            "Combine them with pl.all_horizontal or pl.any_horizontal."
        )
    _require_boolean(show(formula), outputs.dtypes()[0])
    return formula


def compile_columns(formula: Formula, schema: pl.Schema, params: Mapping[str, object] | None = None) -> list[pl.Expr]:
    """Named, row-wise expressions. One that came in as a selector may still stand for several columns."""
    if not isinstance(formula, pl.Expr):
        return list(_compile_text(_columns, formula, schema, params))
    check_row_wise(formula, schema)
    return [formula]


def compile_call(formula: Formula, schema: pl.Schema, params: Mapping[str, object] | None = None) -> Call:
    """An aggregate or running function, and the row-wise expressions and constants that it takes."""
    if isinstance(formula, pl.Expr):
        return call_from_expression(formula, schema)
    return _compile_text(call_from_text, formula, schema, params)


def _compile_text[Compiled](
    compile_as: _Compile[Compiled], text: object, schema: pl.Schema, params: Mapping[str, object] | None
) -> Compiled:
    if not isinstance(text, str):
        raise FormulaError(f"A formula is a string or a polars expression, not {short_repr(text)}.")
    require_readable(text)
    return cast(Compiled, _cached(compile_as, text, tuple(schema.items()), read_parameters(params, text)))


@lru_cache(maxsize=_CACHE_ENTRIES)
def _cached(
    compile_as: _Compile[object], text: str, columns: tuple[tuple[str, pl.DataType], ...], parameters: Parameters
) -> object:
    return compile_as(text, pl.Schema(columns), parameters)


def _condition(text: str, schema: pl.Schema, parameters: Parameters) -> pl.Expr:
    if text in schema:
        _require_boolean(repr(text), schema[text])
        return column(text)
    translator, node = Translator(text, schema, parameters), parse(text)
    condition = translator.finish(node, translator.translate(node))
    if kind_of(condition) == "null":
        return condition.expr.cast(pl.Boolean)
    _require_boolean(repr(text), condition.dtype)
    return condition.expr


def _columns(text: str, schema: pl.Schema, parameters: Parameters) -> tuple[pl.Expr, ...]:
    output, start = split_assignment(text)
    if output is None or text in schema:
        return tuple(column(name).alias(name) for name in _listed_columns(text, schema))
    translator, node = Translator(text, schema, parameters), parse(text, start)
    return (translator.finish(node, translator.translate(node)).expr.alias(output),)


def _listed_columns(text: str, schema: pl.Schema) -> list[str]:
    is_known = text in schema or all(name.strip() in schema for name in text.split(","))
    if not is_known and not _NAME_LIST.fullmatch(text):
        parse(text)  # A syntax error, with its position, says more than the error below.
        raise FormulaError(f"The formula {text!r} needs a name for its result. Write 'Name={text.strip()}'.")
    return [require_column(name, schema, error=FormulaError) for name in parse_names(text, schema)]


def _require_boolean(shown: str, dtype: pl.DataType) -> None:
    if dtype != pl.Boolean:
        raise FormulaError(f"A condition must be true or false, and {shown} gives {dtype}. Compare it, as in Size > 0.")
