"""Takes each remedy out of its error message, applies it, and checks the values."""

import ast
import gzip
import lzma
import re
from datetime import datetime
from functools import partial
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from replay.errors import SourceError
from replay.sources.opening import open_recording

DAY = {"date": "2024-03-01"}
OFFER = re.compile(r"\b(\w+)=(\{(?:[^{}]|\{.*?\})*\}|'[^']*'|None)(?: for ([-\d:. ]*\d))?")


def offers(message):
    """The options that a message offers, each with what it says that the first value would become."""
    advice = re.split(r"(?i)\bpass\b|such as (?=\w+=)|as in (?=\w+=)|with (?=\w+=)", message, maxsplit=1)[1]
    return [({name: ast.literal_eval(value)}, shown) for name, value, shown in OFFER.findall(advice)]


def rows(source, **options):
    return pl.concat(open_recording(source, name=None, fallback_name="t", **options).frames())


def refusal(source, **options):
    with pytest.raises(SourceError) as caught:
        rows(source, **options)
    return str(caught.value)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="t.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


# The values, the options, and for each offer in turn the times that it must give: "01 09:30" is on 2024-03-01.
TIMES = [
    ("0930 1600", DAY, [["01 09:30", "01 16:00"], ["01 00:15:30", "01 00:26:40"], ..., ..., ...]),
    ("930 1600", DAY, [["01 09:30", "01 16:00"], ["01 00:15:30", "01 00:26:40"], ..., ..., ...]),
    ("0930 1600", {**DAY, "format": "%H%M%S"}, [["01 09:30", "01 16:00"]]),
    ("930 1600", {**DAY, "format": "%H%M%S"}, [["01 09:30", "01 16:00"], ["01 00:09:30", "01 00:16"]]),
    ("9.30 16.00", DAY, [["01 09:30", "01 16:00"], ["01 00:00:09.3", "01 00:00:16"], ..., ..., ...]),
    ("1 23", DAY, [["01 01:00", "01 23:00"], ..., ..., ["01 00:00:01", "01 00:00:23"], ..., ..., ...]),
    ("0.395833 0.75", DAY, [["01 00:00:00.395833", "01 00:00:00.75"], ..., ..., ...]),
    ("570 960", DAY, [["01 00:09:30", "01 00:16"], ..., ..., ...]),
    ("80000 83000", DAY, [["01 08:00", "01 08:30"], ["01 22:13:20", "01 23:03:20"], ..., ..., ...]),
    ("34200250 57699999", DAY, [["01 09:30:00.25", "01 16:01:39.999"], ..., ...]),
    ("093000400000123", {**DAY, "unit": "ns"}, [["01 09:30:00.400000123"], ["02 01:50:00.400000123"]]),
    ("040000400000123", {**DAY, "unit": "ns"}, [["01 04:00:00.400000123"]]),
    ("86399 86499", {**DAY, "unit": "s"}, [..., ..., ..., ["01 23:59:59", "02 00:01:39"]]),
    ("23:59:59 00:00:00", DAY, [["01 23:59:59", "02 00:00"], ["01 00:00", "01 23:59:59"]]),
    ("1709285400", DAY, [..., ..., ..., ["01 09:30"]]),
    ("2024030109", {}, [["01 09:00"], ...]),
    ("1 2", {}, [..., ..., ..., ...]),
    ("01/03/2024", {}, [["01 00:00"], ...]),
    ("2024-03-01T09:30Z 2024-03-01T09:31", {}, [["01 09:30", "01 09:31"]]),
    ("2024-03-01T09:30 NaT", {}, [["01 09:30"]]),
    ("2024-11-03T01:30", {"tz": "America/New_York"}, [..., ...]),
]


@pytest.mark.parametrize(("values", "options", "expected"), TIMES, ids=[case[0] for case in TIMES])
def test_remedies_for_times(values, options, expected):
    path = saved("Timestamp,N\n" + "".join(f"{value},{row}\n" for row, value in enumerate(values.split())))
    message = refusal(path, **options)
    assert any(value in message for value in values.split()) or "null time" in message
    assert len(offers(message)) == len(expected), message
    for (remedy, shown), times in zip(offers(message), expected, strict=True):
        frame = rows(path, **options | remedy)
        found = [pd.Timestamp(nanos) for nanos in frame["Timestamp"].dt.epoch("ns")]
        assert times is ... or found == [pd.Timestamp(f"2024-03-{time}") for time in times]
        if shown:
            assert found[frame["N"].arg_min()] == pd.Timestamp(shown if "-" in shown else f"2024-03-01 {shown}")


HEADER, T = "Timestamp,A,B\n", "2024-03-01 09:30"
TEXT = {
    "utf-16": (f"{HEADER}{T},é,1\n".encode("utf-16"), [[("é", 1)]]),
    "cp1252": (f"{HEADER}{T},é,1\n".encode("cp1252"), [[("é", 1)]]),
    "no header": (f"{T},x,1\n{T},y,2\n", [[("x", 1), ("y", 2)]]),
    "no header, equal values": (f"{T},5,5\n{T},6,7\n", [[(5, 5), (6, 7)]]),
    "header one name short": (f"Timestamp,A\n{T},x,1\n{T},y,2\n", [[("x", 1), ("y", 2)]]),
    "row names": (f"Timestamp,B\nx,{T},1\ny,{T},2\n", [[("x", 1), ("y", 2)]]),
    "odd separator": (f"Timestamp~A~B\n{T}~x~1\n", [[("x", 1)]]),
    "long separator": (f"Timestamp~~A~~B\n{T}~~x~~1\n", [[("x", 1)]]),
    "short row": (f"{HEADER}{T},x\n{T},y,2\n", [[("x", None), ("y", 2)]]),
    "long row": (f"{HEADER}{T},x,1\n{T},y,2,5\n{T},z,3\n", [[("x", 1), ("z", 3)]]),
    "trailer": (f"{HEADER}{T},x,1\nEND\n", [[("x", 1)]]),
    "trailer under words": (f"A,Timestamp,B\nx,{T},1\nEND\n", [[("x", 1)]]),
    "padded trailer": (f"{HEADER}{T},x,1\nEND,1,\n", [[("x", 1)]]),
    "count of rows": (f"{HEADER}{T},x,1\n(1 row)\n", [[("x", 1)]]),
    "end-of-file byte": (f"{HEADER}{T},x,1\n\x1a", [[("x", 1)]]),
    "rows above the header": (f"{T},x,1\n{HEADER}{T},y,2\n", [[("y", 2)]]),
    "two tables": (f"Timestamp,A\n{T},x\n\n{HEADER}{T},y,2\n", [[("y", 2)]]),
    "late backslash": (HEADER + f"{T},x,1\n" * 200 + f'{T},"a \\"b\\"",2\n', [[("x", 1)] * 200 + [('a "b"', 2)]]),
    "quotes inside quotes": (f'{HEADER}{T},"a "b" c",1\n', [[('"a "b" c"', 1)]]),
    "open quote": (f'{HEADER}{T},"x,1\n{T},y,2\n', [[('"x', 1), ("y", 2)]]),
    "text after a quote": (f'{HEADER}{T},"x" y,1\n', [[('"x" y', 1)]]),
    "stray word": (
        f"{HEADER}{T},x,1\n{T},x,?\n{T},x,2\n",
        [[("x", 1), ("x", None), ("x", 2)], [("x", v) for v in "1?2"]],
    ),
    "amounts": (f"{HEADER}{T},x,$1\n{T},x,$2\n", [[("x", "$1"), ("x", "$2")]]),
    "either mark": (f"Timestamp;A;B\n{T};x;1,234\n", [[("x", 1234)], [("x", 1.234)]]),
    "short row with a hash": (
        f"A,Timestamp,B\n#1,{T}\n#2,{T},2\ny,{T},3\n",
        [[("#1", None), ("#2", 2), ("y", 3)], [("y", 3)]],
    ),
    "long row with a hash": (f"A,Timestamp,B\n# 1,{T},1,5\n#2,{T},2\ny,{T},3\n", [[("#2", 2), ("y", 3)]] * 2),
    "long integer": (
        f"{HEADER}{T},x,1.5\n{T},x,{2**53 + 1}\n",
        [[("x", "1.5"), ("x", str(2**53 + 1))], [("x", 1.5), ("x", 2.0**53)]],
    ),
    "long integer with marks": (
        f"Timestamp;A;B\n{T};x;1,5\n{T};x;-9.007.199.254.740.993\n",
        [[("x", "1,5"), ("x", "-9.007.199.254.740.993")], [("x", 1.5), ("x", -(2.0**53))]],
    ),
    "both marks": (f"Timestamp;A;B\n{T};x;1,5\n{T};x;2.5\n", [[("x", "1,5"), ("x", "2.5")]]),
}


@pytest.mark.parametrize("case", TEXT)
def test_remedies_for_text_files(case):
    content, expected = TEXT[case]
    found = [rows(saved(content), **remedy) for remedy, _ in offers(refusal(saved(content)))]
    assert [frame.drop("Timestamp").rows() for frame in found] == expected
    assert all((frame["Timestamp"] == datetime(2024, 3, 1, 9, 30)).all() for frame in found)


def test_a_long_integer_in_another_file_than_the_decimals():
    paths = [saved(HEADER + f"{T},x,1\n" * 70 + f"{T},x,{2**53 + 1}\n", "a.csv"), saved(f"{HEADER}{T},x,0.5\n")]
    message = refusal(paths)
    assert "row 70 " in message
    assert rows(paths, **offers(message)[0][0])["B"][-2:].to_list() == [str(2**53 + 1), "0.5"]


@pytest.mark.parametrize(
    ("semicolons", "commas", "as_one", "apart"),
    [("1;2,5", '1,"1,500"', 1.5, 1500), ("2,5;1", '1,"1,500"', 1.5, 1500), ("1;2,5", "1,1.500", 1500, 1.5)],
)
def test_a_file_with_another_separator_does_not_tell_the_decimal_mark(semicolons, commas, as_one, apart):
    paths = [saved(f"Timestamp;A;B\n{T};{semicolons}\n", "a.csv"), saved(f"{HEADER}{T},{commas}\n")]
    message = refusal(paths)
    assert "another separator" in message and "t.csv" in message
    assert rows(paths, **offers(message)[0][0])["B"][1] == as_one
    assert rows(paths[1], reader_options={"decimal_separator": "."})["B"][0] == apart


@pytest.mark.parametrize("units", ["UTC,,USD", ",,[USD]", '"yyyy-mm-dd hh:mm","","USD"', "UTC,-", "UTC,-,USD,"])
def test_a_row_of_units(units):
    paths = [saved(f"{HEADER}{T},x,1\n", "a.csv"), saved(f"{HEADER}{units}\n{T},y,2\n")]
    message = refusal(paths)
    assert "row of units" in message
    assert rows(paths, **offers(message)[0][0]).drop("Timestamp").rows() == [("x", 1), ("y", 2)]


def test_a_first_row_with_no_time_is_not_one_of_units():
    assert rows(saved(f"{HEADER},x,NA\n{T},y,2\n"), on_null="drop")["A"].to_list() == ["y"]


@pytest.mark.parametrize("line", ["Notes", "Made on 2024-03-01, by the desk", "Timestamp is in UTC"])
@pytest.mark.parametrize("separator", ",;")
def test_a_long_title(line, separator):
    path = saved(f"{line}\n" + "More notes\n" * 299 + f"{HEADER}{T},x,1\n".replace(",", separator))
    message = refusal(path)
    assert "line 301" in message
    assert rows(path, **offers(message)[0][0]).drop("Timestamp").rows() == [("x", 1)]


@pytest.mark.parametrize("names", [("240301", "240304"), ("022824", "022924"), ("24-03-01", "24-03-04")])
def test_one_date_for_names_of_six_digits(names):
    for name in names:
        saved("Timestamp\n09:30\n", f"in/{name}.csv")
    message = refusal("in", **DAY)
    assert "with its own date=" in message
    assert rows(**offers(message)[0][0], **DAY)["Sym"].cast(str).to_list() == list(names)


def test_one_date_for_symbols_of_six_digits():
    assert len(rows([saved("Timestamp\n09:30\n", f"{name}.csv") for name in (600519, 600520, 300124)], **DAY)) == 3


def test_a_remedy_keeps_the_options_that_were_given():
    path = saved(f"{T},x,1\n{T},y\n")
    [(remedy, _)] = offers(refusal(path, reader_options={"names": ["Timestamp", "A", "B"]}))
    assert rows(path, **remedy)["B"].to_list() == [1, None]


def test_spaces_between_values_with_commas_and_no_header():
    path = saved("1709285400 a,b 1\n")
    [(remedy, _)] = offers(refusal(path, reader_options={"names": ["Timestamp", "A", "B"]}))
    assert rows(path, **remedy).drop("Timestamp").rows() == [("a,b", 1)]


def test_rows_that_split_in_two_ways():
    path = saved("1709285400,100|A\n")
    message = refusal(path, reader_options={"names": ["Timestamp", "X"]})
    found = [rows(path, **remedy).select(pl.first().dt.epoch("ms"), "X").row(0) for remedy, _ in offers(message)]
    assert found == [(1709285400000, "100|A"), (1709285400100, "A")]


def test_the_time_column_that_is_offered():
    [(remedy, _)] = offers(refusal(saved(f"when,A\n{T},x\n")))
    assert rows("t.csv", **remedy).rows() == [(datetime(2024, 3, 1, 9, 30), "x")]


def test_files_of_several_days_under_one_date():
    for name in "IBM/20240301_trade.csv", "AIG/20240304_trade.csv":
        saved("Timestamp\n09:30\n", name)
    [(remedy, _)] = offers(refusal("*/*_trade.csv", **DAY))
    assert rows(**remedy).to_series().to_list() == [datetime(2024, 3, 1, 9, 30), datetime(2024, 3, 4, 9, 30)]


def test_a_folder_with_files_that_would_be_left_out():
    for name in "a.csv", "b.csv.1", "README.md":
        saved(f"Timestamp\n{T}\n", f"in[1]/{name}")
    message = refusal("in[1]")
    assert "b.csv.1" in message and "README" not in message
    assert len(rows(**offers(message)[0][0])) == 1


@pytest.mark.parametrize("day", ["2024/03/0{}/t", "year=2024/month=3/day={}/t", "0{}032024", "cm0{}MAR2024"])
def test_one_date_for_days_that_the_placeholder_cannot_read(day):
    for path in (Path("in", day.format(number) + ".csv") for number in (1, 4)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Timestamp\n09:30\n")
    assert "with its own date=" in refusal("in", **DAY)


def test_a_pattern_is_offered_only_if_it_matches_all_the_files_of_the_kind():
    for name in "a.csv", "b.tsv", "c.bin":
        saved(f"Timestamp\n{T}\n", f"in/{name}")
    assert "Move those out" in refusal("in")


@pytest.mark.parametrize("trailer", ["END", "END,,,3"])
def test_the_remedy_for_a_trailer_keeps_symbols_that_start_like_it(trailer, monkeypatch):
    monkeypatch.setattr("replay.sources.formats.text._BLOCK_BYTES", 100)
    path = saved(f"A,Timestamp,B\nENDP,{T},1\n" + f"Z,{T},1\n" * 21 + trailer)
    [(remedy, _)] = offers(refusal(path))
    assert rows(path, **remedy)["A"].to_list() == ["ENDP"] + ["Z"] * 21


def test_a_zoned_type_for_times_without_offsets():
    path, options = saved(f"Timestamp,U\n{T},{T}\n"), {"types": {"Timestamp": "TIMESTAMPTZ", "U": "TIMESTAMPTZ"}}
    [(remedy, _)] = offers(refusal(path, reader_options=options))
    for zone, seconds in (remedy["tz"], 1709285400), ("America/New_York", 1709303400):
        frame = rows(path, reader_options=options, tz=zone)
        assert frame.select(pl.all().dt.epoch("s")).row(0) == (seconds, seconds)


def test_an_offset_that_no_zone_has():
    frame = pd.DataFrame({"Timestamp": pd.to_datetime(["2024-03-01 10:47+01:17"])})
    [(remedy, _)] = offers(refusal(frame))
    assert rows(frame, **remedy)["Timestamp"].dt.epoch("s").item() == 1709285400


def test_a_value_is_quoted_as_the_file_has_it():
    path = saved("Date,Time\n13/06/2020,09:30\n14/06/2020,09:61\n")
    assert "'14/06/2020 09:61'" in refusal(path, ts_column=("Date", "Time"))
    assert "'25:00'" in refusal(saved("Timestamp\n25:00\n"), **DAY)
    assert "format='%H:%M:%S,%f'" in refusal(saved("Timestamp\n09:30\n"), format="%H:%M:%S,%f", **DAY)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, partial(pa.compress, codec="zstd", asbytes=True)])
def test_a_compressed_file_under_a_plain_name(compress):
    content = compress(f"{HEADER}{T},x,1\n".encode())
    suffix = re.search(r"Add (\S+) to its name", refusal(saved(content)))[1]
    assert rows(saved(content, "t.csv" + suffix))["A"].to_list() == ["x"]
