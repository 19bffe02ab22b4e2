"""Polars expressions in place of formulas, and the calls that aggregates are written as."""

from datetime import timedelta

import polars as pl
import polars.selectors as cs
import pytest

from replay.errors import QueryError
from replay.formulas import FixedDuration, compile_call, compile_columns, compile_condition

FRAME = pl.DataFrame({"Sym": ["A", "B"], "Price": [1.5, None], "Size": [10, 20], "Legs": [[1, 2], [3]]})
SYM, PRICE, SIZE, LEGS = map(pl.col, FRAME.columns)


@pytest.mark.parametrize(
    "expr",
    [
        pl.lit(1),
        pl.when(SIZE > 10).then(PRICE).otherwise(0),
        SYM.is_in(["A"]),
        SYM.is_in(pl.Series(["A", "C"]).implode()) & (SIZE > 1),
        SIZE.is_in(LEGS),
        SYM.str.to_lowercase().cast(pl.Categorical),
        pl.from_epoch(SIZE).dt.hour(),
        LEGS.list.eval(pl.element().cum_sum()),
        PRICE.fill_null(0),
        SIZE.map_elements(lambda size: bin(size), return_dtype=pl.String),
        SIZE.map_elements(lambda size: bin(size)),
        (cs.numeric() * 2).name.suffix("2"),
        pl.all(),
    ],
    ids=str,
)
def test_row_wise_expressions_pass_unchanged(expr):
    compiled = compile_columns(expr, FRAME.schema)
    assert FRAME.select(compiled).equals(FRAME.select(expr))
    assert FRAME.clear().select(compiled).schema == FRAME.select(expr).schema


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (SIZE.cum_max(), "update_by.*cum_max"),
        (cs.numeric().shift(), "update_by.*lag"),
        (PRICE.forward_fill(), "update_by.*fill"),
        (PRICE.rolling_mean(2), "update_by.*rolling"),
        (PRICE - PRICE.mean(), "agg_by"),
        (SIZE.sum().over("Sym"), "agg_by"),
        (pl.int_range(pl.len()), "update_by"),
        (SIZE.rank(), "sort"),
        (SIZE.filter(SIZE > 1), "where"),
        (LEGS.explode(), "map_batches"),
        (SIZE.is_in((SIZE + 1).implode()), "natural_join"),
        (SIZE.cum_sum().is_in(pl.Series([1]).implode()), "cum_sum"),
        (SIZE.map_batches(lambda sizes: sizes, pl.Int64), "is_elementwise"),
        (SYM.str.to_datetime(), "Give the format"),
        (pl.lit(pl.Series([1, 2])), "one value per row"),
        (pl.col("Prise") + 1, "Did you mean 'Price'"),
        (pl.col("Sym", "Prise"), "Did you mean 'Price'"),
        (SYM * 2, "Cannot use"),
        (SIZE.map_elements(lambda size: {10: "ten"}[size]), "Pass return_dtype"),
    ],
)
def test_refusals_name_the_remedy(expr, message):
    with pytest.raises(QueryError, match=message):
        compile_columns(expr, FRAME.schema)


@pytest.mark.parametrize(("expr", "message"), [(SIZE, "true or false"), (cs.numeric() > 0, "all_horizontal")])
def test_a_condition_is_one_boolean_column(expr, message):
    with pytest.raises(QueryError, match=message):
        compile_condition(expr, FRAME.schema)


@pytest.mark.parametrize(
    ("formula", "output", "function", "arguments"),
    [
        ("Volume=sum(Size)", "Volume", "sum", [[10, 20]]),
        ("sum(Size * Size)", "Size", "sum", [[100, 400]]),
        ("count()", "count", "count", []),
        ("Vwap = wavg(Price, Size)", "Vwap", "wavg", [[1.5, None], [10, 20]]),
        ("ema(Price, '10s')", "Price", "ema", [[1.5, None], FixedDuration(10**10)]),
        ("ema(Price, 2 * window)", "Price", "ema", [[1.5, None], FixedDuration(2 * 10**9)]),
        ("ema(Price, text)", "Price", "ema", [[1.5, None], FixedDuration(10**6)]),
        ("lag(Size, -2)", "Size", "lag", [[10, 20], -2]),
        ("lag(Size, rows)", "Size", "lag", [[10, 20], 3]),
        ((SIZE * 2).sum().alias("Double"), "Double", "sum", [[20, 40]]),
        (SIZE.mean().name.suffix("Mean"), "SizeMean", "avg", [[10, 20]]),
        (SYM.n_unique(), "Sym", "count_distinct", [["A", "B"]]),
        (PRICE.count(), "Price", "count", [[1.5, None]]),
        (PRICE.len(), "Price", "count", []),
        (pl.len().alias("N"), "N", "count", []),
        (SIZE.std(), "Size", "std", [[10, 20]]),
        (SIZE.last(), "Size", "last", [[10, 20]]),
        (SIZE.cum_min(), "Size", "cum_min", [[10, 20]]),
        (PRICE.fill_null(strategy="forward"), "Price", "fill", [[1.5, None]]),
        (SIZE.shift(2), "Size", "lag", [[10, 20], 2]),
        (SIZE.diff(), "Size", "delta", [[10, 20]]),
    ],
)
def test_calls(formula, output, function, arguments):
    call = compile_call(formula, FRAME.schema, {"window": timedelta(seconds=1), "text": "1ms", "rows": 3})
    computed = [
        FRAME.select(argument).to_series().to_list() if isinstance(argument, pl.Expr) else argument
        for argument in call.arguments
    ]
    assert (call.output, call.function, computed) == (output, function, arguments)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Size", "Expected one call"),
        ("X=sum(Size) / 2", "Expected one call"),
        ("wavg(Price, Size)", "needs a name"),
        ("X=sum(Sise)", "Did you mean 'Size'"),
        ("X=sum(lag(Size, 1))", "update_by"),
        ("X=ema(Price, '10x')", "not a unit"),
        (SIZE, "outermost call"),
        (SIZE.quantile(0.5), "outermost call"),
        (SIZE.var(ddof=0), "default options"),
        (SIZE.cum_sum(reverse=True), "default options"),
        (SIZE.shift(1, fill_value=0), "default options"),
        (SIZE.diff(2), "default options"),
        (PRICE.forward_fill(limit=1), "default options"),
        (SIZE.diff().sum(), "delta"),
        (cs.numeric().sum(), "2 columns"),
        (pl.col("Sise").sum(), "Did you mean 'Size'"),
    ],
)
def test_calls_that_cannot_run(formula, message):
    with pytest.raises(QueryError, match=message):
        compile_call(formula, FRAME.schema)


@pytest.mark.parametrize("members", [pl.field("x").implode(), pl.concat_list(pl.field("x").shift())], ids=str)
def test_a_set_made_of_other_rows_is_refused(members):
    schema = pl.Schema({"S": pl.Struct({"x": pl.Int64})})
    with pytest.raises(QueryError, match="how the rows fall into cycles"):
        compile_columns(pl.col("S").struct.with_fields(pl.field("x").is_in(members)), schema)
