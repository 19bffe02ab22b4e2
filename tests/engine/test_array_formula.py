"""Expressions that are worked out on arrays must give polars' answer, to the last bit."""

import math
import operator
import os
import random
from datetime import timedelta

import polars as pl
import pytest

from replay.engine.rows.array_formula import array_formula
from replay.engine.rows.batch import Batch
from replay.engine.rows.row_wise import RowWise
from replay.errors import QueryError
from replay.formulas import compile_columns, overflow_check

REALS = [0.0, -0.0, 1.0, 3.0, -2.5, 0.1, 1e308, 5e-324, 2.0**53, math.inf, -math.inf, math.nan, None]
WHOLE = [0, 1, -1, 3, 10, -100, None]
HUGE = [*WHOLE, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
COLUMNS = {
    "Bid": (pl.Float64, REALS),
    "Ask": (pl.Float64, REALS[:-1]),
    "Single": (pl.Float32, REALS),
    "Size": (pl.Int64, WHOLE),
    "Huge": (pl.Int64, HUGE),
    "Small": (pl.Int8, WHOLE),
    "Count": (pl.UInt32, [0, 3, 2**32 - 1, None]),
    "Time": (pl.Datetime("ns", "UTC"), HUGE),
    "Coarse": (pl.Datetime("ms", "UTC"), WHOLE),
    "Span": (pl.Duration("ns"), WHOLE),
    "Day": (pl.Date, WHOLE),
}
CONSTANTS = [pl.lit(each) for each in (0, 3, 10, -1, 0.1, 0.0, 5e-324, math.nan, 2**53 + 1, 2**64, None, timedelta(1))]
CONSTANTS += [pl.lit(0.1, pl.Float32), pl.lit(5).cast(pl.Duration("ns")), pl.lit(7, pl.Int64)]
UNARY = [operator.neg, abs, pl.Expr.sign, pl.Expr.sqrt]
UNARY += [lambda each, dtype=dtype: each.cast(dtype) for dtype in (pl.Int64, pl.Float64, pl.Int8)]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def digits(series):
    """polars keeps a negative zero when it adds a constant 0, which IEEE arithmetic does not."""
    return ["0" if each == 0 else repr(each) for each in series.to_physical()]


def number(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return pl.col(rng.choice([*COLUMNS, "Bid", "Ask", "Size"])) if rng.random() < 0.75 else rng.choice(CONSTANTS)
    if rng.random() < 0.3:
        return rng.choice(UNARY)(number(rng, depth - 1))
    return rng.choice(ARITHMETIC)(number(rng, depth - 1), number(rng, depth - 1))


def condition(rng, depth):
    if depth == 0:
        return rng.choice(COMPARISONS)(number(rng, rng.randrange(2)), number(rng, 0))
    return rng.choice([operator.and_, operator.or_])(condition(rng, depth - 1), condition(rng, rng.randrange(depth)))


@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("REPLAY_SOAK", "1"))))
def test_random_expressions_equal_polars(seed):
    rng, compared = random.Random(seed), 0
    frame = pl.DataFrame(
        [pl.Series(name, rng.choices(values, k=80), dtype) for name, (dtype, values) in COLUMNS.items()]
    )
    for _ in range(700):
        expression = rng.choice([number, condition])(rng, rng.randrange(3)).alias("X")
        rows = frame.slice(rng.randrange(70), rng.choice([2, 80]))
        try:
            expected = rows.with_columns(expression)["X"]
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            continue
        if array_formula(expression, frame.schema, print) is None:
            continue
        row_wise, batch = RowWise([expression], frame.schema), Batch.of_frame(rows)
        try:
            (overflow_check(expression, frame.schema) or len)(rows)
        except QueryError:
            with pytest.raises(QueryError, match="overflows"):
                row_wise.columns(batch)
            continue
        found = row_wise.columns(batch)["X"].series("X")
        assert found.dtype == expected.dtype, str(expression)
        assert digits(found) == digits(expected), str(expression)
        if expected.dtype == pl.Boolean:
            assert row_wise.passes(batch).tolist() == expected.fill_null(False).to_list(), str(expression)
        compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    "formula", ["(Bid + Ask)/2", "2*abs(Bid - Ask)", "Time + '5s'", "Small*Size", "Size >= 100 && Bid < Ask"]
)
def test_everyday_formulas_need_no_polars(formula):
    schema = pl.Schema({name: dtype for name, (dtype, _) in COLUMNS.items()})
    (expression,) = compile_columns(f"X={formula}", schema)
    assert array_formula(expression, schema, print) is not None
