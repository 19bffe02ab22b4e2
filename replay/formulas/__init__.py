"""Formula strings and polars expressions in; checked, row-wise polars expressions out."""

from replay.formulas.buckets import bucket_grid
from replay.formulas.calls import Call
from replay.formulas.compiler import Formula, compile_call, compile_columns, compile_condition
from replay.formulas.expressions import calls_user_function, operands_of
from replay.formulas.names import Pair, parse_names, parse_pairs
from replay.formulas.overflow import overflow_check
from replay.formulas.terms import FixedDuration

__all__ = [
    "Call",
    "FixedDuration",
    "Formula",
    "Pair",
    "bucket_grid",
    "calls_user_function",
    "compile_call",
    "compile_columns",
    "compile_condition",
    "operands_of",
    "overflow_check",
    "parse_names",
    "parse_pairs",
]
