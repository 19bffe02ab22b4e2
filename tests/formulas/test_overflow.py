"""Arithmetic on integers and times is exact, or an error."""

import operator
import random

import polars as pl
import pytest
from helpers import at, stepping

from replay import QueryError
from replay.engine.rows.batch import Batch
from replay.engine.rows.row_wise import RowWise
from replay.formulas import calls_user_function, compile_columns, overflow_check

MOST = 2**63 - 1
A, B = pl.col("A"), pl.col("B")


def computed(formula, frame):
    columns = RowWise(compile_columns(formula, frame.schema), frame.schema).columns(Batch.of_frame(frame))
    return Batch.of_columns(columns, frame.height).frame()


def values(formula, **columns):
    frame = pl.DataFrame(columns)
    formula = f"Out={formula}" if isinstance(formula, str) else formula.alias("Out")
    return computed(formula, frame)["Out"].to_list()


def test_results_are_pythons_unless_a_step_leaves_64_bits():
    rng = random.Random(0)
    edges = [0, 1, -1, 2, 7, 2**31, 3037000499, 3037000500, 2**62, -(2**62), MOST - 1, MOST, -MOST, -MOST - 1]
    operators = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    refused = 0
    for _ in range(400):
        first, second = rng.choices(list(operators), k=2)
        rows = [rng.choices(edges, k=3) for _ in range(rng.randint(1, 2))]
        inner = [operators[first](a, b) for a, b, _ in rows]
        exact = [operators[second](c, value) for value, (_, _, c) in zip(inner, rows, strict=True)]
        formula, columns = f"C {second} (A {first} B)", dict(zip("ABC", zip(*rows, strict=True), strict=True))
        if all(-MOST - 1 <= value <= MOST for value in inner + exact):
            assert values(formula, **columns) == exact
        else:
            refused += 1
            with pytest.raises(QueryError, match="overflows Int64"):
                values(formula, **columns)
    assert 100 < refused < 350


@pytest.mark.parametrize(
    ("formula", "column"),
    [
        ("-A", [-MOST - 1]),
        ("abs(A)", [-MOST - 1]),
        ("A * 2 > 0", [MOST]),
        ("sqrt(max(A * A, 1) + 1)", [2**32]),
        ("A > 0 ? A * A : 0", [None, 2**32]),
        ("A > 0 && (true ? A * A : 0) > 0", [-1, 2**32]),
        ("upperBin(A, 10)", [MOST]),
        ("lowerBin(A, 10)", [-MOST]),
        ("A + abs(4000000000) * 4000000000", [1]),
        ("A * A", pl.Series([2**32], dtype=pl.UInt64)),
        (A + -1, pl.Series([2**64 - 1], dtype=pl.UInt64)),
        ("A + '1d'", pl.Series([MOST - 5]).cast(pl.Datetime("ns", "UTC"))),
        ("upperBin(A, '1m')", pl.Series([MOST - 5]).cast(pl.Datetime("ns"))),
        ("A * 4", pl.Series([2**62]).cast(pl.Duration("ns"))),
        ("A / 0.1", pl.Series([2**62]).cast(pl.Duration("ns"))),
        ("epochSecondsToInstant(A)", [1709303400000]),
        (A * A, [2**32]),
        (A.pow(3), [-(2**22), 2**22]),
        (A - 5, pl.Series([3], dtype=pl.UInt32)),
        ((A + A).cast(pl.Float64), pl.Series([100], dtype=pl.Int8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_wrap_is_an_error(formula, column):
    with pytest.raises(QueryError, match="overflows"):
        values(formula, A=column)


def test_a_selector_is_checked_in_each_of_its_columns():
    frame = pl.DataFrame({"X": [0.5], "A": [1], "B": [2**40]})
    assert computed(pl.all() * 4, frame).row(0) == (2.0, 4, 2**42)
    with pytest.raises(QueryError, match="overflows"):
        computed(pl.all() * 2**40, frame)


def test_rows_that_a_test_rules_out_cannot_overflow():
    assert values("A < 9 ? A * A : 0", A=[3, MOST, None]) == [9, 0, 0]
    assert values("A > 9 ? 0 : A * A", A=[3, MOST]) == [9, 0]
    assert values("A < 9 && A * A > 4", A=[3, MOST]) == [True, False]
    assert values("A > 9 || A * A < 4", A=[3, MOST]) == [False, True]
    assert values("A != `` ? (long) A + 1 : 0", A=["", "4"]) == [0, 5]
    sizes = {"A": pl.Series([1, 7], dtype=pl.UInt8), "B": pl.Series([5, 2], dtype=pl.UInt8)}
    assert values(pl.when(A > B).then(A - B).otherwise(B - A), **sizes) == [4, 5]


@pytest.mark.parametrize(
    "query",
    [
        lambda table: table.agg_by("V=sum(A*B)"),
        lambda table: table.agg_by((A * B).sum()),
        lambda table: table.update_by("V=cum_sum(A*B)"),
        lambda table: table.where("A*B > 0"),
        lambda table: table.where(A * B > 0),
        lambda table: table.view("V=A*B"),
    ],
)
def test_a_run_names_the_values_and_a_remedy(query):
    sim = stepping()
    _result = query(sim.add_table(at(0, 1, A=[1, 500 * 10**9], B=[1, 2 * 10**7])))
    with pytest.raises(
        QueryError, match=r"500000000000 \* 20000000 overflows Int64.*\(double\) X.*\nIn .*, declared at"
    ):
        sim.run()


def test_the_remedy_works():
    assert values("(double) A * B", A=[500 * 10**9], B=[2 * 10**7]) == [1e19]


def test_floats_are_not_checked():
    assert overflow_check(A * B, pl.Schema({"A": pl.Float64, "B": pl.Int64})) is None


def test_built_in_functions_are_not_taken_for_the_users_code():
    schema = pl.Schema({"A": pl.Int64, "T": pl.Datetime("ns", "Asia/Tokyo")})
    for formula in ("B=A * A", "B=upperBin(T, '1d')", A * A):
        assert not calls_user_function(compile_columns(formula, schema)[0])
    assert calls_user_function(compile_columns(A.map_elements(abs, pl.Int64) * 2, schema)[0])


@pytest.mark.parametrize(("formula", "expected"), [("A + -2", 1), ("A % -2", -1), ("A & -2", 2)])
def test_an_unsigned_value_beside_a_negative_one_is_never_lost(formula, expected):
    assert values(formula, A=pl.Series([3], dtype=pl.UInt64)) == [expected]
    with pytest.raises(pl.exceptions.InvalidOperationError, match="conversion from `u64`"):
        values(formula, A=pl.Series([2**64 - 1], dtype=pl.UInt64))


L, E = pl.col("L"), pl.element()
INSIDE = {
    "sum_horizontal": pl.sum_horizontal(A, B),
    "a selector": pl.sum_horizontal(pl.col("A", "B"), ignore_nulls=False),
    "cum_sum_horizontal": pl.cum_sum_horizontal(A, B),
    "list.sum": L.list.sum() > 0,
    "arr.sum": L.list.to_array(2).arr.sum(),
    "list.diff": pl.concat_list(A, 0, -B - 1).list.diff(2),
    "lists": L * L,
    "structs": pl.struct(A, B) * 4,
    "list.eval": L.list.eval(E * 2 > 0),
    "list.filter": L.list.filter(E.pow(3) > 0),
    "pow to infinity": L.list.eval(E.pow(17)),
    "pow": A.pow(17),
    "list.agg": L.list.agg(E.product()),
    "sum": L.list.eval(E / E.sum()),
    "cum_sum": L.list.eval(E.cum_sum(reverse=True)),
    "cum_prod": L.list.eval(E.cum_prod()),
    "rolling_sum": L.list.eval(E.rolling_sum(2)),
    "dot": L.list.eval(E.dot(E)),
    "arr.eval": L.list.to_array(2).arr.eval(E + E),
    "with_fields": pl.struct(A, B).struct.with_fields(pl.field("A") + pl.field("B")),
    "lists of structs": pl.concat_list(pl.struct(A)).list.eval(E.struct.with_fields(pl.field("A") * 2)),
    "durations": L.cast(pl.List(pl.Duration("ns"))).list.sum(),
    "duration": pl.duration(seconds=A),
    "epoch": (A // 10**4).cast(pl.Datetime("ms")).dt.epoch("ns"),
    "total_nanoseconds": A.cast(pl.Duration("ms")).dt.total_nanoseconds(),
}


@pytest.mark.parametrize("case", INSIDE)
def test_arithmetic_inside_polars_functions(case):
    small = {"A": [3, None], "B": [4, 5], "L": [[3, 4], None]}
    assert values(INSIDE[case], **small) == pl.DataFrame(small).select(INSIDE[case]).to_series().to_list()
    with pytest.raises(QueryError, match="overflows"):
        values(INSIDE[case], A=[3, 2**62], B=[4, 2**62], L=[[3, 4], [2**62, 2**62]])


def test_what_only_looks_like_overflow_inside_a_function():
    assert values(L.list.eval(pl.when(E < 9).then(E * E)), L=[[3, MOST], []]) == [[9, None], []]
    assert values(L.list.eval(E // 0), L=[[3, 0]]) == [[None, None]]
    assert values(L.list.sum(), L=[[MOST, MOST, -MOST], [], [None]]) == [MOST, 0, 0]
    assert values(pl.when(A < 9).then(pl.sum_horizontal(A, A + 0)), A=[3, MOST]) == [6, None]
    assert values(pl.sum_horizontal(A.cast(pl.Float64), A), A=[2**62]) == [2.0**63]


def test_functions_over_the_result_of_a_lambda():
    pairs = A.map_elements(lambda value: [value, value], pl.List(pl.Int64))
    for total in pairs.list.sum(), pl.sum_horizontal(pairs.list.first(), A):
        assert values(total, A=[3]) == [6]
        with pytest.raises(QueryError, match="overflows"):
            values(total, A=[2**62])
    with pytest.raises(QueryError, match="a column of its own"):
        values(pairs.list.diff(), A=[3])
