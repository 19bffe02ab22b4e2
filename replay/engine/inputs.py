"""The arguments of aggregates and windows, as columns of a batch."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

import polars as pl

from replay.engine.node import Node
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import hidden_name
from replay.engine.rows.row_wise import RowWise, copied_column
from replay.errors import QueryError
from replay.formulas import Call, calls_user_function

_OUR_NAMES = {
    **dict.fromkeys(["mean", "average"], "avg"),
    **dict.fromkeys(["vwap", "weighted_avg", "weighted_mean"], "wavg"),
    **dict.fromkeys(["n_unique", "nunique"], "count_distinct"),
    **dict.fromkeys(["len", "size"], "count"),
    **dict.fromkeys(["stdev", "stddev"], "std"),
    **dict.fromkeys(["ewm", "ewma", "ewm_mean"], "ema"),
    **dict.fromkeys(["ffill", "forward_fill"], "fill"),
    "variance": "var",
    "percentile": "quantile",
    "shift": "lag",
    "diff": "delta",
}
"""By what pandas, polars and SQL call the same statistic."""


def calls_python(expressions: Iterable[pl.Expr]) -> bool:
    """Whether any holds a Python function, whose cost the engine cannot know."""
    return any(map(calls_user_function, expressions))


def require_function(call: Call, known: dict[str, str], operation: str) -> None:
    """Check a call against the usage of each known function, such as `lag(column[, rows])`."""
    if call.function not in known:
        hint = f" Did you mean {meant!r}?" if (meant := _function_meant(call.function, known)) else ""
        raise QueryError(f"{operation} has no function {call.function!r}.{hint} It has: {', '.join(known)}.")
    usage = known[call.function]
    most = usage.count(",") + 1
    if not most - usage.count("[") <= len(call.arguments) <= most:
        raise QueryError(f"{call.output!r} must be written as {call.output}={call.function}({usage}).")


def _function_meant(name: str, known: Iterable[str]) -> str | None:
    """The same statistic under our name, or with a slip mended. A name that is only similar computes something else."""
    family = re.match(r"(?:(rolling|cum)_?)?", name := name.lower())
    assert family is not None
    prefix, statistic = f"{family[1]}_" if family[1] else "", name[family.end() :]
    statistic = _OUR_NAMES.get(statistic, statistic)
    siblings = [each.removeprefix(prefix) for each in known if each.startswith(prefix)]
    nearest = get_close_matches(statistic, siblings, n=1, cutoff=1 if statistic in _OUR_NAMES.values() else 0.75)
    return prefix + nearest[0] if nearest else None


def require_new(name: str, taken: dict[str, pl.DataType]) -> None:
    if name in taken:
        raise QueryError(f"Two columns would be named {name!r}. Give one another name, as in 'Other=...'.")


class Inputs:
    """Collects what an operator reads. Columns are read where they are; the rest is computed in one call."""

    def __init__(self, parent: Node) -> None:
        self._parent = parent
        self._computed: list[pl.Expr] = []
        self.schema: dict[str, pl.DataType] = {}

    def column(self, name: str) -> str:
        self.schema[name] = self._parent.schema[name]
        return name

    def argument(self, argument: object, call: Call) -> tuple[str, pl.DataType]:
        if isinstance(argument, int | float):
            argument = pl.lit(argument)
        if not isinstance(argument, pl.Expr):
            raise QueryError(f"{call.function} in {call.output!r} takes a column here, not a duration.")
        name = copied_column(argument)
        if name is None:
            name = hidden_name()
            self._computed.append(argument.alias(name))
            self._row_wise = RowWise(self._computed, self._parent.visible)
            self.schema[name] = pl.DataFrame(schema=self._parent.visible).with_columns(self._computed[-1])[name].dtype
        else:
            self.column(name)
        return name, self.schema[name]

    @property
    def calls_python(self) -> bool:
        return calls_python(self._computed)

    def added_to(self, rows: Batch) -> Batch:
        if not self._computed:
            return rows
        return rows.beside(self._row_wise.columns(rows))
