"""From the tree of a formula to a polars expression, with the type of every step checked."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from replay.errors import FormulaError, ReplayError, require_column, suggestion
from replay.formulas.arithmetic import apply_prefix, calculate, convert
from replay.formulas.coercion import resolve_quoted, unify
from replay.formulas.comparisons import compare, is_among, join_all
from replay.formulas.expressions import polars_errors
from replay.formulas.functions import call_function, call_method
from replay.formulas.names import unbracket
from replay.formulas.parameters import Parameters
from replay.formulas.syntax import Syntax, error_at
from replay.formulas.terms import Computed, Constant, FixedDuration, Scalar, Term, require_kind
from replay.times.durations import duration_nanos

_KEYWORDS: dict[str, Scalar] = {"true": True, "false": False, "null": None}
_TIME_UNITS = {"MICRO": "us", "MILLI": "ms", "SECOND": "s", "MINUTE": "m", "HOUR": "h", "DAY": "d", "WEEK": "w"}
_NULL_TYPES = ("BYTE", "SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "BOOLEAN")
# Unlike keywords, these give way to a column or a parameter of the same name.
_CONSTANTS: dict[str, Scalar] = {
    **{name: FixedDuration(duration_nanos(f"1{unit}")) for name, unit in _TIME_UNITS.items()},
    **{f"NULL_{name}": None for name in _NULL_TYPES},
    "NaN": math.nan,
    "Infinity": math.inf,
}
# Some functions repeat an argument, so nesting them could double the expression at every level.
_MAX_EXPRESSION_CHARACTERS = 100_000


def column(name: str) -> pl.Expr:
    """The one column called `name`, even if `pl.col` would take that name for a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        escaped = pl.escape_regex(name)
        return pl.col(f"^{escaped}$")
    return pl.col(name)


class Translator:
    """Translates the nodes of one formula, for one schema and one set of parameters."""

    def __init__(self, text: str, schema: pl.Schema, parameters: Parameters) -> None:
        self._text = text
        self._schema = schema
        self._parameters = parameters
        self._no_rows = pl.DataFrame(schema=schema)

    def translate(self, node: Syntax) -> Term:
        """The value of `node`. Single-quoted text is left for the caller to `finish`."""
        if node.kind == "method" and self._is_java_math(node.children[0]):
            node = Syntax("call", node.token, node.position, node.children[1:])
        if node.kind == "membership":
            operands = [self.translate(node.children[0]), *self._members(node.children[1:])]
        else:
            operands = list(map(self.translate, node.children))
        with self._pointing_at(node):
            result = self._apply(node, operands)
            return self._typed(result) if isinstance(result, pl.Expr) else result

    def finish(self, node: Syntax, term: Term) -> Computed:
        """`term` as an expression that has been tried on a frame with no rows."""
        with self._pointing_at(node):
            return self._typed(resolve_quoted(term).expr)

    @contextmanager
    def _pointing_at(self, node: Syntax) -> Iterator[None]:
        try:
            with polars_errors("Cannot compute this", self._schema):
                yield
        except ReplayError as error:
            raise error_at(self._text, node.position, str(error)) from None

    def _apply(self, node: Syntax, operands: list[Term]) -> Term | pl.Expr:
        token = node.token
        match node.kind:
            case "number":
                return Constant(_read_number(token))
            case "text" | "quoted":
                return Constant(token[1:-1], quoted=node.kind == "quoted")
            case "name":
                return self._look_up(token)
            case "column":
                return self._column(unbracket(token))
            case "unary":
                return apply_prefix(token, *operands)
            case "cast":
                return convert(token[1:-1].strip(), *operands).expr
            case "binary":
                return calculate(token, *operands)
            case "comparison":
                return compare("==" if token == "=" else token, *operands)
            case "membership":
                found = is_among(operands[0], operands[1:], ignore_case="icase" in token)
                return ~found if "not" in token else found
            case "logic":
                tests = [require_kind(operand, "boolean", token).expr for operand in operands]
                return join_all(operator.and_ if token == "&&" else operator.or_, tests)
            case "choice":
                test = require_kind(operands[0], "boolean", "The test before ?")
                if_true, if_false = unify(operands[1:], "mix")
                return pl.when(test.expr).then(if_true.expr).otherwise(if_false.expr)
            case "call":
                return call_function(token, operands)
            case "method":
                return call_method(token, operands[0], operands[1:])
        raise FormulaError("A list can only follow 'in'. Write one value here.")

    def _typed(self, expr: pl.Expr) -> Computed:
        if len(str(expr)) > _MAX_EXPRESSION_CHARACTERS:
            raise FormulaError("The formula expands to too large an expression. Split it into several columns.")
        return Computed(expr, self._no_rows.select(expr).dtypes[0])

    def _members(self, nodes: tuple[Syntax, ...]) -> list[Term]:
        members: list[Term] = []
        for node in nodes:
            with self._pointing_at(node):
                listed = self._parameter(node.token) if node.kind == "name" else None
                if node.kind == "column" and unbracket(node.token) not in self._schema:
                    raise FormulaError("Square brackets name a column. Write a list as (1, 2) or as 1, 2.")
            if isinstance(listed, tuple):
                members += listed
            elif node.kind == "group":
                members += self._members(node.children)
            else:
                members.append(self.translate(node))
        return members

    def _look_up(self, name: str) -> Term:
        if name in _KEYWORDS:
            return Constant(_KEYWORDS[name])
        parameter = self._parameter(name)
        if isinstance(parameter, tuple):
            raise FormulaError(f"The parameter {name!r} is a list. Use it after 'in', as in Sym in {name}.")
        if parameter is not None:
            return parameter
        if name not in self._schema:
            if name in _CONSTANTS:
                return Constant(_CONSTANTS[name])
            nearest = suggestion(name, [*self._parameters.names, *_KEYWORDS, *self._schema])
            if nearest != suggestion(name, self._schema):
                raise FormulaError(f"There is no column or parameter {name!r}.{nearest}")
        try:
            return self._column(name)
        except FormulaError as error:
            raise FormulaError(
                f"{error} Write text in quotes, as in `{name}`, and pass a Python variable in params={{{name!r}: ...}}."
            ) from None

    def _parameter(self, name: str) -> Constant | tuple[Constant, ...] | None:
        if name in self._parameters.used and name in self._schema:
            raise FormulaError(f"{name!r} is both a column and a parameter. Rename the parameter.")
        return self._parameters.used.get(name)

    def _column(self, name: str) -> Computed:
        return Computed(column(require_column(name, self._schema, error=FormulaError)), self._schema[name])

    def _is_java_math(self, node: Syntax) -> bool:
        return node.kind == "name" and node.token == "Math" and "Math" not in self._schema


def _read_number(token: str) -> int | float:
    digits = token.replace("_", "").rstrip("lL")
    return int(digits) if digits.isdigit() else float(digits.rstrip("fFdD"))
