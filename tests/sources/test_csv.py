import bz2
import gzip
import lzma
import zipfile
from datetime import UTC, datetime
from random import Random

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from replay.errors import SettingError, SourceError
from replay.sources.formats import text
from replay.sources.opening import open_recording, read_whole

HEADER = "Timestamp,Sym,Account,Price,Size\n"
ROWS = (
    "2020-06-01 09:30:00.000000001,NA,007,10.5,100\n"
    "2020-06-01 09:30:01,Aé,12,1011.25,\n"
    "2020-06-01 09:30:02,IBM,13,12,3000\n"
)
CLEAN = HEADER + ROWS
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
START_NS = 1591003800 * 10**9
EXPECTED = pl.DataFrame(
    {
        "Timestamp": pl.Series([START_NS + 1, START_NS + 10**9, START_NS + 2 * 10**9], dtype=pl.Datetime("ns")),
        "Sym": ["NA", "Aé", "IBM"],
        "Account": ["007", "12", "13"],
        "Price": [10.5, 1011.25, 12.0],
        "Size": [100, None, 3000],
    }
)


def replayed(source, *arguments, **options):
    recording = open_recording(source, *arguments, name=None, fallback_name="table", **options)
    return pl.concat([recording.schema.to_frame(), *recording.frames()])


@pytest.fixture
def saved(tmp_path):
    def save(content, name="ticks.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def one_column(values, separator=","):
    return f"Timestamp{separator}Value\n" + "".join(f"2020-06-01{separator}{value}\n" for value in values)


LAYOUTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEADER.replace("\n", "\r\n") + ROWS,
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n", "\n,,,,\n"),
    "title": "Trades, June\nExported by the desk\n\n" + CLEAN,
    "padded title": "Trades,,,,\n,,,,\n" + CLEAN,
    "metadata that names the time column": "Timestamp,local time\n" + CLEAN,
    "title over semicolons": "Trades, June\n" + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "comments": "# a, b, c, d, e, f\n#\n" + CLEAN + "# the end\n",
    "comments among the rows": CLEAN.replace("100\n", "100\n#\n#-----\n## part 2\n  # late\n"),
    "many blank lines": "\n,,,,\n" * 200 + CLEAN,
    "header as a comment": "# " + CLEAN,
    "repeated header": CLEAN.replace("100\n", "100\n" + HEADER),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows": HEADER + ROWS.replace("\n", ",,\n"),
    "trailing separator on the header": HEADER.replace("\n", ",\n") + ROWS,
    "decimal commas": EUROPEAN,
    "decimal commas after a quoted value": EUROPEAN.replace("2020", '"2020')
    .replace(";NA", '";NA')
    .replace(";Aé", '";Aé')
    .replace(";IBM", '";IBM'),
    "quoted decimal commas": CLEAN.replace("10.5", '"10,5"').replace("1011.25", '"1011,25"'),
    "thousands": CLEAN.replace("1011.25", '"1,011.25"').replace("3000", '"3,000"'),
    "European thousands": EUROPEAN.replace("1011", "1.011").replace("3000", "3.000"),
    "word for a missing number": CLEAN.replace("25,\n", "25,N/A\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_read_as_the_clean_file_does(saved, layout):
    assert_frame_equal(replayed(saved(LAYOUTS[layout])), EXPECTED)


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_and_truncated_ones_are_named(saved, suffix):
    packed = COMPRESSORS[suffix](CLEAN.encode())
    assert_frame_equal(replayed(saved(packed, f"ticks.csv.{suffix}")), EXPECTED)
    with pytest.raises(SourceError, match=f"Table 'cut'.*cut.csv.{suffix} cannot be read"):
        replayed(saved(packed[:-12], f"cut.csv.{suffix}"))


def test_a_zip_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "ticks.zip", "w") as archive:
        archive.writestr("ticks.csv", CLEAN)
    assert_frame_equal(replayed(tmp_path / "ticks.zip"), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (CLEAN.encode("utf-16"), "encoding", {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), "encoding", {"encoding": "cp1252"}),
        (ROWS, "no header", {"header": False, "names": EXPECTED.columns}),
        (CLEAN.replace(",", "~"), "delim", {"delim": "~"}),
        (CLEAN.replace("25,\n", "25\n"), "row 1 .*null_padding", {"null_padding": True}),
        (CLEAN + "2020-06-01,A,1,1,5,1\n", "row 3 .*ignore_errors", {"ignore_errors": True}),
        (CLEAN.replace("25,\n", "25,?\n"), r"'Size' holds numbers, but '\?'.*row 1 ", {"nullstr": "?"}),
    ],
    ids=["utf-16", "cp1252", "no header", "odd separator", "short row", "long row", "stray word"],
)
def test_the_remedy_that_an_error_names_works(saved, content, message, remedy):
    with pytest.raises(SourceError, match=message):
        replayed(saved(content))
    assert_frame_equal(replayed(saved(content), reader_options=remedy), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-12], "truncated"),
        (CLEAN.replace(",3000\n", ',"30'), "quote"),
        (CLEAN.replace(",100\n", ',"100\n'), "quote"),
        (CLEAN + "Total: 3\n", "Total: 3"),
        (CLEAN.replace("Account", "Sym"), "are named 'Sym'"),
        (one_column(["1.5", "2,5"], ";"), "mixes decimal points"),
        (one_column(["$1.50", "$2.50"]), r"'\$1.50'.* is not a plain number"),
        ("", "is empty"),
        (bytes(range(256)), "corrupt"),
    ],
)
def test_broken_files_are_named(saved, content, message):
    with pytest.raises(SourceError, match=message) as caught:
        replayed(saved(content))
    assert "ticks.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["NA", "NA"], pl.Series(["NA", "NA"])),
        (["1", "A", "F", "@"], pl.Series(["1", "A", "F", "@"])),
        (["9007199254740993", ""], pl.Series([2**53 + 1, None])),
        (["18446744073709551615"], pl.Series([2**64 - 1], dtype=pl.UInt64)),
        (["1" * 45], pl.Series(["1" * 45])),
        (["1e3", "-inf", "NaN", "+2"], pl.Series([1000.0, float("-inf"), None, 2.0])),
        (["1.234", "\u22125"], pl.Series([1.234, -5.0])),
        (["TRUE", "false", ""], pl.Series([True, False, None])),
        (["", ""], pl.Series([None, None], dtype=pl.Float64)),
        (["2020-06-01"], pl.Series(["2020-06-01"])),
        (["2020-06-01T09:30Z"], pl.Series([datetime(2020, 6, 1, 9, 30, tzinfo=UTC)]).dt.cast_time_unit("ns")),
        (['"a,\n""b"""', "#c"], pl.Series(['a,\n"b"', "#c"])),
    ],
)
def test_column_types(saved, values, expected):
    assert_frame_equal(replayed(saved(one_column(values)))[["Value"]], expected.to_frame("Value"))


@pytest.mark.parametrize(("value", "with_point", "with_comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_a_mark_that_reads_both_ways_is_not_guessed(saved, value, with_point, with_comma):
    path = saved(one_column([value], ";"))
    with pytest.raises(SourceError, match="decimal_separator"):
        replayed(path)
    assert replayed(path, reader_options={"decimal_separator": "."})["Value"].item() == with_point
    assert replayed(path, reader_options={"decimal_separator": ","})["Value"].item() == with_comma


def test_late_values_count(saved, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 60_000)
    integers = ["1"] * 30_000
    assert replayed(saved(one_column([*integers, "2.5"])))["Value"][-1] == 2.5
    assert replayed(saved(one_column([*integers, '"2"'])))["Value"][-1] == 2
    assert replayed(saved(one_column([*integers, "007"])))["Value"][-2:].to_list() == ["1", "007"]
    assert replayed(saved(one_column([*integers, str(2**63)])))["Value"][-1] == 2**63
    reals = ["1.5"] * 30_000
    assert replayed(saved(one_column([*reals, '"1,000.5"'])))["Value"][-1] == 1000.5
    with pytest.raises(SourceError, match=r"mixes decimal points .*'2,5'.*row 30000 "):
        replayed(saved(one_column([*reals, '"2,5"'])))
    with pytest.raises(SourceError, match=r"'x'.*row 0 "):
        replayed(saved(one_column(["x", *reals])))
    with pytest.raises(SourceError, match=r"'x'.*row 30000 "):
        replayed(saved(one_column([*integers, "x"])))
    with pytest.raises(SourceError, match=r"ticks\.csv"):
        replayed(saved(one_column([*integers, "1," * 20 + "1"])))


def test_files_are_typed_and_dated_as_one_file(saved):
    first = saved("Timestamp,Key,Price\n01/06/2020,12,1\n", "a.csv")
    second = saved("Price;Key;Timestamp\n2.5;007;13/06/2020\n", "b.csv")
    assert replayed([first, saved("", "c.csv"), second]).rows() == [
        (datetime(2020, 6, 1), "12", 1.0),
        (datetime(2020, 6, 13), "007", 2.5),
    ]


def test_types_can_be_given(saved):
    types = {"Account": "INTEGER", "Size": "VARCHAR", "Price": "DECIMAL(9, 2)"}
    frame = replayed(saved(CLEAN), reader_options={"types": types})
    assert frame.dtypes[2:] == [pl.Int32, pl.Decimal(9, 2), pl.String]
    assert frame["Account"].to_list() == [7, 12, 13]
    with pytest.raises(SourceError, match=r"row 0 .*'10.5' in column 'Price' is not of the type"):
        replayed(saved(CLEAN), reader_options={"types": {"Price": "BIGINT"}})


@pytest.mark.parametrize(
    "options", [{"skiprows": 1}, {"types": {"Prize": "DOUBLE"}}, {"encoding": "runes"}, {"skip": -1}]
)
def test_bad_reader_options(saved, options):
    with pytest.raises(SettingError, match=r"skip|Prize|runes"):
        replayed(saved(CLEAN), reader_options=options)


def test_columns_leaves_a_bad_column_unread(saved):
    path = saved(CLEAN.replace("3000", "many").replace("25,\n", "25,1\n"))
    assert_frame_equal(replayed(path, columns=["Price"]), EXPECTED["Timestamp", "Price"])


def test_a_header_alone_is_an_empty_table(saved):
    frame = replayed(saved(HEADER))
    assert (frame.columns, frame.height) == (EXPECTED.columns, 0)


def test_a_table_without_times_under_a_title(saved):
    assert read_whole(saved("Sectors\nSym,Sector\nNA,Banks\n")).to_dicts() == [{"Sym": "NA", "Sector": "Banks"}]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (['"12,37",10.25', '"2,10",1'], ["12,37", "2,10"]),
        (["1234E5,1", "123400000,1"], ["1234E5", "123400000"]),
        (["0x1F,1", "12,1"], ["0x1F", "12"]),
        (['"12",1', '"13",1'], ["12", "13"]),
        (['" padded ",1', " bare ,1", '"",1', ",1"], [" padded ", "bare", "", None]),
        (['"a\r\nb",1', '5" pipe,1', '"""",1'], ["a\r\nb", '5" pipe', '"']),
        (['"a \\"b\\", c",1'], ['a "b", c']),
        ([' "a, b", 1'], ["a, b"]),
    ],
)
def test_text_is_as_written(saved, lines, expected):
    path = saved("Timestamp,Value,Price\n" + "".join(f"2020-06-01,{line}\n" for line in lines))
    assert replayed(path)["Value"].to_list() == expected


@pytest.mark.parametrize("seed", range(6))
def test_blocks_may_end_anywhere(saved, monkeypatch, seed):
    random = Random(seed)
    notes = ["".join(random.choices('a,"\n #', k=random.randrange(1, 6))) + "x" for _ in range(60)]
    frame = pl.DataFrame({"Note": notes, "N": [*range(59), 0.5]}, strict=False)
    lines = ['"{}",{:g}{}\n'.format(note.replace('"', '""'), n, "," * random.randrange(3)) for note, n in frame.rows()]
    monkeypatch.setattr(text, "_BLOCK_BYTES", random.randrange(30, 200))
    assert_frame_equal(read_whole(saved("Note,N\n" + "".join(lines))), frame)


def test_hash_marks(saved):
    assert read_whole(saved("Channel,Topic\n#random,\n# a comment,\n#N/A,x\n")).rows() == [
        ("#random", None),
        ("#N/A", "x"),
    ]
    spaced = "# made by hand\n# Timestamp is UTC\nTimestamp Sym Price\n1591003800 A 1.5\n# a b\n1591003801 B 2\n"
    for options in {}, {"delim": " "}:
        assert replayed(saved(spaced), reader_options=options).drop("Timestamp").rows() == [("A", 1.5), ("B", 2)]
    influx = "#group,false,false\n#datatype,dateTime:RFC3339,double\n#default,,\n"
    influx += ",_time,_value\n,2020-06-01T09:30:00Z,1.5\n\n"
    assert replayed(saved(influx * 2), "_time")["_value"].to_list() == [1.5, 1.5]


def test_remarks_above_a_file_without_a_header(saved):
    path = saved("# trades, June\n" + ROWS)
    assert_frame_equal(replayed(path, reader_options={"names": EXPECTED.columns}), EXPECTED)


@pytest.mark.parametrize(("value", "expected"), [("a,b", "a,b"), ("@|F", "@|F"), ("a,b|c;d", "a,b|c;d"), ("1,5", 1.5)])
def test_values_between_spaces_may_hold_other_separators(saved, value, expected):
    path = saved(f"Timestamp Value N\n1591003800 {value} 1\n1591003801 {value} 2\n")
    assert replayed(path).drop("Timestamp").rows() == [(expected, 1), (expected, 2)]


def test_a_space_inside_a_name_separates_nothing(saved):
    with pytest.raises(SourceError, match="ts_column='Timestamp UTC'"):
        replayed(saved("Timestamp UTC,Price\n2020-06-01 09:30,1\n"))


@pytest.mark.parametrize("large", [str(2**53), "1e20", "12345678901234567.5"])
def test_large_numbers_that_are_floats(saved, large):
    assert replayed(saved(one_column(["1.5", large])))["Value"].to_list() == [1.5, float(large)]


def test_files_of_two_separators_that_each_tell_their_decimal_mark(saved):
    paths = [saved(CLEAN.replace("3000", '"3,000"')), saved(CLEAN.replace(",", ";"), "b.csv")]
    assert replayed(paths)["Size"].to_list() == [100, 100, None, None, 3000, 3000]


def test_empty_words_for_null_and_thousands_of_columns(saved):
    path = saved(one_column(["1", "?", ""]))
    assert replayed(path, reader_options={"nullstr": ["?", ""]})["Value"].to_list() == [1, None, None]
    wide = "Timestamp," + ",".join(f"c{n}" for n in range(3000)) + "\n2020-06-01," + ",".join(map(str, range(3000)))
    assert replayed(saved(wide)).row(0)[1:] == tuple(range(3000))


def test_skipping_every_row_is_an_error(saved):
    with pytest.raises(SourceError, match="None of the 3 rows"):
        replayed(saved(ROWS), reader_options={"names": ["Timestamp", "Sym"], "ignore_errors": True})


@pytest.mark.parametrize(
    ("content", "options"),
    [(CLEAN, {"comment": "2020"}), (ROWS, {"comment": "2", "names": EXPECTED.columns}), (CLEAN, {"skip": 9})],
)
def test_an_option_that_leaves_no_rows_is_an_error(saved, content, options):
    other = saved("\n" * 9 + content.replace("2020-", "1999-"), "other.csv")
    for source in saved(content), [other, saved(content)]:
        with pytest.raises(SourceError, match=rf"ticks\.csv.*'{next(iter(options))}'"):
            replayed(source, reader_options=options)


def test_one_of_several_files_may_hold_only_its_trailer(saved):
    paths = [saved(CLEAN + "END,3,,,\n"), saved(HEADER + "END,0,,,\n", "holiday.csv")]
    assert_frame_equal(replayed(paths, reader_options={"comment": "END"}), EXPECTED)


@pytest.mark.parametrize("option", ["filename", "sep", "dateformat"])
def test_other_options_are_refused_by_name(saved, option):
    with pytest.raises(SettingError, match=f"'{option}' is not a reader option"):
        replayed(saved(CLEAN), reader_options={option: True})


def test_spaces_before_quotes_go_in_any_row_and_those_inside_them_stay(saved):
    values = ["plain", '"he said, ""hi"""', '"a, "', ' "b"']
    path = saved('"Timestamp", "Value"\n' + "".join(f'"2020-06-01", {value}\n' for value in values))
    assert replayed(path)["Value"].to_list() == ["plain", 'he said, "hi"', "a, ", "b"]


def test_tabs_after_commas_only_line_values_up(saved):
    path = saved("Sym,\tSize,\tTimestamp\nA,\t1,\t2020-06-01\n")
    assert replayed(path).drop("Timestamp").rows(named=True) == [{"Sym": "A", "Size": 1}]


def test_quoted_truths_beside_bare_numbers_are_text(saved):
    assert replayed(saved('Timestamp,A,B,C\n2020-06-01,1,"TRUE",TRUE\n')).row(0)[1:] == (1, "TRUE", True)


def test_files_without_headers_each_have_their_own_separator(saved):
    paths = [saved("1591003800,2\n", "a.csv"), saved("1591003801;1,5\n", "b.csv")]
    assert replayed(paths, reader_options={"names": ["Timestamp", "Price"]})["Price"].to_list() == [2, 1.5]


@pytest.mark.parametrize("header", ["symbol,time", "# symbol,time"])
def test_names_for_files_of_which_only_some_have_a_header(saved, header):
    paths = [saved("A,June 1 2020\n", "a.csv"), saved(f"{header}\nB,June 2 2020\n", "b.csv")]
    assert replayed(paths, reader_options={"names": ["Sym", "Timestamp"]})["Sym"].to_list() == ["A", "B"]
