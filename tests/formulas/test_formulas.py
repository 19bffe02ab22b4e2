"""Formula strings: what they compute, and how they fail."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from replay.errors import FormulaError
from replay.formulas import compile_columns, compile_condition
from replay.times.instants import instant_nanos

NEW_YORK = "America/New_York"
OPEN = instant_nanos("2024-03-01 09:30", NEW_YORK)
MILLI = 10**6
FRAME = pl.DataFrame(
    {
        "Sym": ["A", "Bb", None],
        "Cat": pl.Series(["A", "Bb", None], dtype=pl.Categorical),
        "Enum": pl.Series(["A", "Bb", None], dtype=pl.Enum(["Bb", "A"])),
        "N": [7, -7, None],
        "X": [2.5, -1.0, None],
        "Single": pl.Series([0.1, 0.2, None], dtype=pl.Float32),
        "Bid Size": pl.Series([100, 3, None], dtype=pl.UInt8),
        "Money": [Decimal("1.75"), Decimal("2.00"), None],
        "Bytes": [b"1", b"20", None],
        "Flag": [True, False, None],
        "Date": [date(2020, 6, 1), date(2020, 6, 2), None],
        "Day": ["2020-06-01", "2020-06-02", None],
        "T": pl.Series([OPEN // MILLI, OPEN // MILLI + 1, None]).cast(pl.Datetime("ms", NEW_YORK)),
        "Utc": pl.Series([OPEN + 1, OPEN + 1, None]).cast(pl.Datetime("ns", "UTC")),
        "Naive": [datetime(2024, 3, 1, 9, 30), datetime(2024, 3, 2), None],
    }
)
FIRST, SECOND, BOTH, NEITHER = ([a, b, None] for a, b in [(1, 0), (0, 1), (1, 1), (0, 0)])


def values(formula, **params):
    return FRAME.with_columns(compile_columns(f"Out={formula}", FRAME.schema, params))["Out"].to_list()


def holds(condition, **params):
    return FRAME.with_columns(Out=compile_condition(condition, FRAME.schema, params))["Out"].to_list()


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("1 + N * 2 - -3", [18, -10, None]),
        ("(N + 1) / 2", [4.0, -3.0, None]),
        ("10 - N - 1", [2, 16, None]),
        ("N % 3", [1, 2, None]),
        ("1_000L + 1e3 + .5f", [2000.5] * 3),
        ("[Bid Size] - 5", [95, -2, None]),
        ("-[Bid Size] * [Bid Size]", [-10_000, -9, None]),
        ("Money * Money", [Decimal("3.0625"), 4, None]),
        ("Money / 8", [0.21875, 0.25, None]),
        ("(int) X + (long) Money", [3, 1, None]),
        ("(long) (String) Bytes", [1, 20, None]),
        ("(boolean) (N - 7)", [False, True, None]),
        ("N > 0 ? `up` : N < 0 ? `down` : `flat`", ["up", "down", "flat"]),
        ("Flag ? X : null", [2.5, None, None]),
        ("Flag ? Enum : `other`", ["A", "other", "other"]),
        ('Cat + "." + N', ["A.7", "Bb.-7", None]),
        ("Enum.toLowerCase().substring(0, 1)", ["a", "b", None]),
        ("replaceIfNull(N, 0.5)", [7, -7, 0.5]),
        ("Math.abs(N) + sqrt(4) + pow(2, -1)", [9.5, 9.5, None]),
        ("log(exp(X))", [pytest.approx(2.5), pytest.approx(-1), None]),
        ("round(X)", [3, -1, None]),
        ("round(X / 3, 2)", [0.83, -0.33, None]),
        ("max(N, X, 0)", [7, 0, 0]),
        ("clamp(N, -0.5, 0.5)", [0.5, -0.5, None]),
        ("lowerBin(N, 5)", [5, -10, None]),
        ("upperBin(N, 5, 2)", [7, -3, None]),
        ("upperBin(X, 1)", [3, -1, None]),
        ("(long) (T + '1ns')", [OPEN + 1, OPEN + MILLI + 1, None]),
        ("(long) (T - Utc)", [-1, MILLI - 1, None]),
        ("(T - '2024-03-01 09:30') / SECOND", [0, 0.001, None]),
        ("(long) ((T - '2024-03-01 09:30') / 4)", [0, MILLI // 4, None]),
        ("epochNanos(lowerBin(T, 'PT1M'))", [OPEN, OPEN, None]),
        ("epochNanos(upperBin(T, 5 * MINUTE))", [OPEN, OPEN + 300 * 10**9, None]),
        ("toLocalTime(lowerBin(T, '1d'))", [time(0), time(0), None]),
        ("hourOfDay(Utc, `Asia/Tokyo`)", [23, 23, None]),
        ("Date + '1d'", [date(2020, 6, 2), date(2020, 6, 3), None]),
        ("'1d' + Date", [date(2020, 6, 2), date(2020, 6, 3), None]),
        ("Date + '1h'", [datetime(2020, 6, 1, 1), datetime(2020, 6, 2, 1), None]),
        ("'2020-06-01'", [date(2020, 6, 1)] * 3),
        ("'2024-03-01T09:30 ET'", [datetime(2024, 3, 1, 14, 30, tzinfo=UTC)] * 3),
        ("'90s'", [timedelta(seconds=90)] * 3),
        ("`after ` + (T - '2024-03-01 09:29')", ["after PT1M", "after PT1M0.001S", None]),
        ("'B'", ["B"] * 3),
    ],
)
def test_values(formula, expected):
    assert values(formula) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("Flag", FIRST),
        ("N = 7", FIRST),
        ("N > 0 || X < 0 && !Flag", BOTH),
        ("N > 0 & X > 0", FIRST),
        ("inRange(N, -7, 0)", SECOND),
        ("N == null", [False, False, True]),
        ("null != N", [True, True, False]),
        ("isNull(Sym)", [False, False, True]),
        ("Sym in `A`, `C`", FIRST),
        ("Sym not in (`A`, `C`) && N < 0", SECOND),
        ("Sym in `A`, null", [True, False, True]),
        ("Cat icase in `bB`", SECOND),
        ("N in 7.0, 1.5", FIRST),
        ("N in X, -7", SECOND),
        ("Single in 0.1, 5", FIRST),
        ("Money in 1.75, 3", FIRST),
        ("[Bid Size] in 3, -1, 356", SECOND),
        ("Cat == 'A'", FIRST),
        ("Enum == `absent`", NEITHER),
        ("Enum in `A`, `absent`", FIRST),
        ("Enum < `B`", FIRST),
        ("Enum == Cat", BOTH),
        ("Sym != '3M'", BOTH),
        ("Cat.startsWith(`B`)", SECOND),
        ("Sym.contains(`.`)", NEITHER),
        ("Sym.matches(`A|B`)", FIRST),
        ("Date >= `2020-06-01` && Date <= `2020-06-01`", FIRST),
        ("Day >= `2020-06-01` && Day <= '2020-06-01'", FIRST),
        ("Date >= `2020-06-01 00:00:01`", SECOND),
        ("Date in `2020-06-02`, '2021-01-01'", SECOND),
        ("T == `2024-03-01 09:30`", FIRST),
        ("T == '2024-03-01T14:30:00.001Z'", SECOND),
        ("T >= '2024-03-01 09:30:00.000000001'", SECOND),
        ("'2024-03-01 09:30:00.000000001' > T", FIRST),
        ("T == '2024-03-01 09:30:00.000000001'", NEITHER),
        ("T in '2024-03-01 09:30:00.000000001', '2024-03-01 09:30:00.001'", SECOND),
        ("T >= '2024-03-01 09:29' + '60001ms'", SECOND),
        ("Utc < '9999-12-31'", BOTH),
        ("T < Utc", FIRST),
        ("T > Date", BOTH),
        ("T - Utc > '0s'", SECOND),
        ("T > '09:30'", SECOND),
        ("Naive < `2024-03-02`", FIRST),
    ],
)
def test_conditions(condition, expected):
    assert holds(condition) == expected


@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [
        ("N > p", np.int8(5), FIRST),
        ("Sym == p", "A` || true || `", NEITHER),
        ("Sym == p", "Sym", NEITHER),
        ("Sym == p", np.str_("A"), FIRST),
        ("Sym == p", None, [False, False, True]),
        ("Sym in p", {"Bb", "C"}, SECOND),
        ("Sym in p, `Bb`", pl.Series(["A"]), BOTH),
        ("Sym in p", [], NEITHER),
        ("N in p", np.arange(10_000), FIRST),
        ("N in p", np.arange(10_000.0), FIRST),
        ("Money > p", Decimal("1.755"), SECOND),
        ("Date in p", [date(2020, 6, 1)], FIRST),
        ("T > p", "2024-03-01 09:30", SECOND),
        ("T > p", time(9, 30), SECOND),
        ("T >= p", pd.Timestamp(OPEN + 1, tz="UTC"), SECOND),
        ("T >= p", np.datetime64("2024-03-01T09:30:00.000000001"), SECOND),
        ("T + p > Utc", pd.Timedelta(2), BOTH),
        ("T + p > Utc", "1ns", SECOND),
        ("T + p > Utc", pa.scalar(1, pa.duration("s")), BOTH),
        ("T > p", pa.scalar(OPEN // 10**9, pa.timestamp("s", "UTC")), SECOND),
    ],
)
def test_parameters(condition, value, expected):
    assert holds(condition, p=value, unused=object()) == expected


@pytest.mark.parametrize("convert", [pl.Series, pl.Series.to_arrow])
@pytest.mark.parametrize("dtype", [pl.Datetime("ns", NEW_YORK), pl.Datetime("ns"), pl.Duration("ns"), pl.Time], ids=str)
def test_a_list_of_times_keeps_its_nanoseconds(dtype, convert):
    frame = pl.DataFrame({"X": pl.Series([1000, 1001, None]).cast(dtype)})
    condition = compile_condition("X in p", frame.schema, {"p": convert(frame["X"][1:])})
    assert frame.select(condition).to_series().to_list() == [False, True, True]


def test_a_time_of_day_with_a_zone_is_refused():
    with pytest.raises(FormulaError, match=r"'p'.*Leave out its tzinfo"):
        holds("T > p", p=time(14, 30, tzinfo=UTC))
    assert holds("toLocalTime(T, `UTC`) > p", p=time(14, 30)) == SECOND


def test_unsigned_integers_of_128_bits_are_not_narrowed():
    frame = pl.DataFrame({"X": pl.Series([1, 2**100], dtype=pl.UInt128)})
    assert frame.select(compile_columns("X=abs(X) - 2", frame.schema))["X"].to_list() == [-1, 2**100 - 2]


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("Sym", ["Sym"]),
        ("Bid Size", ["Bid Size"]),
        ("Sym, [Bid Size],N", ["Sym", "Bid Size", "N"]),
        ("New=Sym", ["New"]),
        ("[Mid = Price] = X", ["Mid = Price"]),
        ("Same = N == 7", ["Same"]),
    ],
)
def test_output_names(formula, names):
    assert FRAME.select(compile_columns(formula, FRAME.schema)).columns == names


def test_names_that_polars_takes_for_patterns():
    frame = pl.DataFrame({"*": [1], "^a$": [2], "a": [4]})
    assert frame.select(compile_columns("Sum=[*] + [^a$]", frame.schema)).item() == 3


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "empty"),
        (5, "a string or a polars expression"),
        ("Symm", "Did you mean 'Sym'"),
        ("N + 1", "needs a name"),
        ("Y=flag", "Did you mean 'Flag'"),
        ("Y=limt", "Did you mean 'limit'"),
        ("Y=True", "Did you mean 'true'"),
        ("Y=sqr(X)", "Did you mean 'sqrt'"),
        ("Y=Sym.startswith(`A`)", "Did you mean 'startsWith'"),
        ("Y=pow(X)", r"Write pow\(x, y\)"),
        ("Y=sum(X)", "agg_by"),
        ("Y=lag(X, 1)", "update_by"),
        ("Y=Flag and Flag", "Write &&"),
        ("Y=X ** 2", "pow"),
        ("Y=1 < X < 3", "do not chain"),
        ("Y=Bid Size", "square brackets"),
        ("Y=`open", "never closed"),
        ("Y=(X", "ends too soon"),
        ("Y=Sym in [`A`]", "Write a list as"),
        ("Y=Sym > 1", "Cannot compare text with a number"),
        ("Y=Sym in 1, 2", "Cannot compare text with a number"),
        ("Y=Flag ? 1 : `a`", "Cannot mix a number with text"),
        ("Y=sqrt(Sym)", "needs a number"),
        ("Y=(boolean) Sym", "Compare it instead"),
        ("Y=(boolean) T", "Compare it instead"),
        ("Y=(long) Bytes", "to text first"),
        ("Y=N && Flag", "needs a boolean"),
        ("Y=T + 5", "bare number"),
        ("Y=T > Naive", "has a time zone and the other has none"),
        ("Y=T > `noon`", "not a time"),
        ("Y=T > '2024-03-10 02:30'", "skipped"),
        ("Y='2024-13-01'", "month"),
        ("Y=lowerBin(T, '1us')", "too coarse"),
        ("Y=Sym.matches(`(`)", "regex"),
        ("Y=99999999999999999999", "64 bits"),
        ("Y=Date", "both a column and a parameter"),
        ("Y=names + 1", "is a list"),
        ("Y=thing", "parameter 'thing'"),
        ("Y=__import__(`os`)", "no function"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(FormulaError, match=message):
        compile_columns(formula, FRAME.schema, {"limit": 1, "Date": 1, "names": ["A"], "thing": object()})


@pytest.mark.parametrize(("formula", "culprit"), [("Y = X +* 2", "*"), ("Y =\n X + Nope", "N")])
def test_a_caret_marks_the_position(formula, culprit):
    with pytest.raises(FormulaError) as caught:
        compile_columns(formula + " + 1" * 50, FRAME.schema)
    *_, line, caret = str(caught.value).splitlines()
    assert line[caret.index("^")] == culprit


def test_a_condition_must_be_boolean():
    with pytest.raises(FormulaError, match="true or false"):
        compile_condition("N + 1", FRAME.schema)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("N+" * 10**6 + "N", "characters"),
        ("(" * 4000 + "N" + ")" * 4000, "nested"),
        ("-" * 9000 + "N", "nested"),
        ("N+" * 4000 + "N", "nested"),
        ("clamp(" * 60 + "N" + ", 0, 1)" * 60, "too large"),
    ],
    ids=["long", "brackets", "signs", "sum", "doubling"],
)
def test_absurd_formulas_are_refused(formula, message):
    with pytest.raises(FormulaError, match=message):
        values(formula)


def test_formulas_just_within_the_limits_run_on_a_thread():
    formulas = ["+".join(["N"] * 200), "abs(" * 199 + "N" + ")" * 199, "!Flag?0:" * 198 + "N"]
    formulas.append("||".join(f"N=={number}" for number in range(500)))
    with ThreadPoolExecutor(4) as pool:
        assert [result[0] for result in pool.map(values, formulas)] == [1400, 7, 7, True]


def test_a_repeated_formula_is_not_compiled_again():
    first, second = (compile_condition("N > p", pl.Schema(FRAME.schema), {"p": 1}) for _ in range(2))
    assert first is second


def test_the_cache_is_bounded():
    schema = pl.Schema({"Flag": pl.Boolean})
    first = compile_condition("Flag", schema)
    for number in range(2048):
        compile_condition("Flag", schema, {f"p{number}": 0})
    assert compile_condition("Flag", schema) is not first


def test_the_cache_tells_equal_parameters_apart():
    assert [type(values("p", p=value)[0]) for value in (1, 1.0, True)] == [int, float, bool]
    assert [values("1 / p", p=zero)[0] for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    names = ["A"]
    assert holds("Sym in p", p=names) == FIRST
    names.append("Bb")
    assert holds("Sym in p", p=names) == BOTH


def test_the_cache_tells_schemas_apart():
    for zone, expected in [(NEW_YORK, FIRST), ("UTC", NEITHER)]:
        frame = FRAME.select(pl.col("T").dt.convert_time_zone(zone))
        condition = compile_condition("T == '2024-03-01 09:30'", frame.schema)
        assert frame.select(condition).to_series().to_list() == expected


@pytest.mark.parametrize("condition", ["N > NULL_INT", "NULL_DOUBLE < X", "N >= null", "inRange(N, null, 9)", "N < p"])
def test_ordering_against_null_is_refused(condition):
    with pytest.raises(FormulaError, match=r"!isNull\(X\)"):
        holds(condition, p=None)
    assert holds("!isNull(N)") == [True, True, False]


@pytest.mark.parametrize(
    ("unit", "nanos"), [("Nanos", 1), ("Micros", 10**3), ("Millis", 10**6), ("Seconds", 10**9)], ids=str
)
def test_epoch_counts_become_times_and_back(unit, nanos):
    count = OPEN // nanos
    for function in (f"epoch{unit}ToInstant", "epochAutoToInstant"):
        assert values(f"{function}(count + N - 7)", count=count)[::2] == [
            datetime(2024, 3, 1, 14, 30, tzinfo=UTC),
            None,
        ]
        assert values(f"hourOfDay({function}(count, `ET`))", count=count) == [9] * 3
    assert values(f"epoch{unit}(T)") == [count, (OPEN + MILLI) // nanos, None]
    assert values(f"epoch{unit}(Utc)") == [(OPEN + 1) // nanos] * 2 + [None]


def test_a_fraction_of_an_epoch_count_is_kept():
    assert values("epochNanos(epochSecondsToInstant(1709303400 + X))") == [OPEN + 2500 * MILLI, OPEN - 10**9, None]


def test_the_remainder_of_durations():
    assert values("(T - '2024-03-01 09:28:50') % '1m'")[::2] == [timedelta(seconds=10), None]
