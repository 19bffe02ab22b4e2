"""Formula strings and polars expressions in; checked, row-wise polars expressions out."""

from replay.engine.formulas.buckets import bucket_grid
from replay.engine.formulas.calls import Call
from replay.engine.formulas.compiler import Formula, compile_call, compile_columns, compile_condition
from replay.engine.formulas.names import Pair, parse_names, parse_pairs
from replay.engine.formulas.terms import Span

__all__ = [
    "Call",
    "Formula",
    "Pair",
    "Span",
    "bucket_grid",
    "compile_call",
    "compile_columns",
    "compile_condition",
    "parse_names",
    "parse_pairs",
]
