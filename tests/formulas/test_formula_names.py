import pytest

from replay.errors import FormulaError
from replay.formulas import Pair, parse_names, parse_pairs


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        (None, []),
        ("", []),
        ([], []),
        ("Sym, Exchange", ["Sym", "Exchange"]),
        (["Bid Size", "A,B"], ["Bid Size", "A", "B"]),
        ("[a, b], Price [USD]", ["a, b", "Price [USD]"]),
    ],
)
def test_names(spec, names):
    assert parse_names(spec) == names


def test_pairs():
    assert parse_pairs("Sym, A == B,Timestamp>Quote Time, [x>y]<=[z]") == [
        Pair("Sym", "", "Sym"),
        Pair("A", "=", "B"),
        Pair("Timestamp", ">", "Quote Time"),
        Pair("x>y", "<=", "z"),
    ]


@pytest.mark.parametrize("name", ["a,b", "a>b", " padded ", "[a]"])
def test_known_names_are_taken_whole(name):
    assert parse_names([name], known=[name]) == [name]
    assert parse_pairs(name, known=[name]) == [Pair(name, "", name)]


@pytest.mark.parametrize("spec", ["a,,b", ",a", "a,", "a=", "=a", "a= ", "a=b=c", "a!=b", "a=>b", 5, ["a", 5]])
def test_malformed_pairs(spec):
    with pytest.raises(FormulaError):
        parse_pairs(spec)


def test_a_name_listed_twice():
    with pytest.raises(FormulaError, match="'Sym' is listed 2 times"):
        parse_names("Sym,Sym")
