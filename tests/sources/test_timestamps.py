from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from replay.errors import SettingError, SourceError
from replay.sources.opening import open_recording

NEW_YORK = "America/New_York"


def recorded(columns, ts_column="Timestamp", **options):
    recording = open_recording(pl.DataFrame(columns), ts_column, name="ticks", fallback_name="", **options)
    frame = pl.concat(recording.frames())
    assert frame.schema == recording.schema
    return frame[recording.time_column]


def read(values, **options):
    return recorded({"Timestamp": values}, **options)


def nanos(*texts):
    return [int(np.datetime64(text, "ns").astype("int64")) for text in texts]


def nanos_of(times):
    return times.dt.epoch("ns").to_list()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2020-06-01T09:30:00", "2020-06-01T09:30"),
        ("2020-06-01 09:30:00.123456789", "2020-06-01T09:30:00.123456789"),
        ("2020-06-01 09:30:00,5", "2020-06-01T09:30:00.5"),
        (" 2020-06-01  9:30 ", "2020-06-01T09:30"),
        ("2020-06-01T24:00:00", "2020-06-02"),
        ("2020/6/1 09:30:00", "2020-06-01T09:30"),
        ("20160525 13:30:00.023", "2016-05-25T13:30:00.023"),
        ("20200601-09:30:00.123", "2020-06-01T09:30:00.123"),
        ("20200601T093000.25", "2020-06-01T09:30:00.25"),
        ("20200601093000", "2020-06-01T09:30"),
        ("20200601093000123", "2020-06-01T09:30:00.123"),
        ("202006010930", "2020-06-01T09:30"),
        ("2020.06.01D09:30:00.000000001", "2020-06-01T09:30:00.000000001"),
        ("2020-06-01", "2020-06-01"),
        ("20200601", "2020-06-01"),
        ("1 June 2020", "2020-06-01"),
        ("01-JUN-20 09:30", "2020-06-01T09:30"),
        ("01Jun2020:09:30:00", "2020-06-01T09:30"),
        ("01-DEC-2020 09:30", "2020-12-01T09:30"),
        ("Monday, June 1st, 2020, 9:30 PM", "2020-06-01T21:30"),
        ("Sept 1, 2020 12:05:00 a.m.", "2020-09-01T00:05"),
        ("Mon Jun  1 09:30:00 2020", "2020-06-01T09:30"),
        ("13/06/2020 09:30", "2020-06-13T09:30"),
        ("13.06.2020", "2020-06-13"),
        ("6/13/20 12:30 PM", "2020-06-13T12:30"),
        ("06/06/2020", "2020-06-06"),
    ],
)
def test_text_without_an_offset_is_naive(text, expected):
    times = read([text])
    assert times.dtype == pl.Datetime("ns")
    assert nanos_of(times) == nanos(expected)


def test_offsets_and_fractions_mix_in_one_column():
    times = read(
        [
            "2020-06-01T13:30:00Z",
            "2020-06-01 09:30:00.000000001-04:00",
            "2020-06-01T19:00:01+0530",
            "2020-06-01 15:30:02 +02",
            "Mon, 01 Jun 2020 13:30:03 GMT",
            "2020-06-01T09:30:04-04:00[America/New_York]",
            "20200601T133005Z",
        ]
    )
    start = nanos("2020-06-01T13:30")[0]
    assert times.dtype == pl.Datetime("ns", "UTC")
    assert nanos_of(times) == [start, start + 1, *(start + seconds * 10**9 for seconds in range(1, 6))]


def test_times_with_and_without_offsets_need_a_zone():
    mixed = ["2020-06-01T13:30:00Z", "2020-06-01T09:31:00"]
    with pytest.raises(SourceError, match=r"row 1 .*has no UTC offset.*tz="):
        read(mixed)
    assert nanos_of(read(mixed, tz=NEW_YORK)) == nanos("2020-06-01T13:30", "2020-06-01T13:31")


def test_one_late_date_settles_the_order_for_the_whole_column():
    assert nanos_of(read(["01/06/2020", "13/06/2020"])) == nanos("2020-06-01", "2020-06-13")
    assert nanos_of(read(["01/06/2020", "01/13/2020"])) == nanos("2020-01-06", "2020-01-13")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1591003800], "2020-06-01T09:30"),
        ([1591003800123], "2020-06-01T09:30:00.123"),
        ([1591003800123456], "2020-06-01T09:30:00.123456"),
        ([1591003800123456789], "2020-06-01T09:30:00.123456789"),
        (["1591003800123456789"], "2020-06-01T09:30:00.123456789"),
        (["1591003800.123456789"], "2020-06-01T09:30:00.123456789"),
        (["1591003800123,456"], "2020-06-01T09:30:00.123456"),
        ([1591003800.123], "2020-06-01T09:30:00.123"),
        ([1591003800123.0], "2020-06-01T09:30:00.123"),
        ([Decimal("1591003800.000000001")], "2020-06-01T09:30:00.000000001"),
    ],
)
def test_epoch_numbers_are_exact_and_in_utc(values, expected):
    times = read(values)
    assert times.dtype == pl.Datetime("ns", "UTC")
    assert nanos_of(times) == nanos(expected)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([20200601], {}, ["2020-06-01"]),
        ([20200601.0], {}, ["2020-06-01"]),
        ([20200601093000], {}, ["2020-06-01T09:30"]),
        ([1591003800000, 0, 1591003800000], {}, ["1970-01-01", "2020-06-01T09:30", "2020-06-01T09:30"]),
        ([1500], {"unit": "ms"}, ["1970-01-01T00:00:01.5"]),
        (["-1.5"], {"unit": "µs"}, ["1969-12-31T23:59:59.9999985"]),
        (["1/2/2020 0:05"], {"format": "%m/%d/%Y %H:%M"}, ["2020-01-02T00:05"]),
        (["1/2/2020 0:05"], {"format": "%d/%m/%Y"}, ["2020-02-01T00:05"]),
        (["09.30.00.25 153/2020"], {"format": "%H.%M.%S.%f %j/%Y"}, ["2020-06-01T09:30:00.25"]),
        (["1/2/2020 10:00 +0100"], {"format": "%d/%m/%Y %H:%M %z"}, ["2020-02-01T09:00"]),
        ([2020060109], {"format": "%Y%m%d%H"}, ["2020-06-01T09:00"]),
        ([1062020], {"format": "%d%m%Y"}, ["2020-06-01"]),
        (["2020-06-01 09:30"], {"tz": NEW_YORK}, ["2020-06-01T13:30"]),
        ([1591003800], {"tz": NEW_YORK}, ["2020-06-01T09:30"]),
        ([datetime(2020, 6, 1, 9, 30)], {"tz": "UTC"}, ["2020-06-01T09:30"]),
        ([date(2020, 6, 1)], {"tz": NEW_YORK}, ["2020-06-01T04:00"]),
    ],
)
def test_readings(values, options, expected):
    times = read(values, **options)
    assert nanos_of(times) == nanos(*expected)
    assert times.dtype.time_zone == options.get("tz", times.dtype.time_zone)


CLOCKS = [
    (["09:30:00.25"], {}),
    (["9:30:00.250 AM"], {}),
    (["34200.25"], {}),
    ([34200.25], {}),
    ([34200250], {"unit": "ms"}),
    ([93000250], {"format": "%H%M%S%3f"}),
    ([time(9, 30, 0, 250_000)], {}),
    ([timedelta(seconds=34200.25)], {}),
]


@pytest.mark.parametrize(("clock", "options"), CLOCKS)
def test_time_of_day_with_a_date_option(clock, options):
    times = read(clock, date="2020-06-01", tz=NEW_YORK, **options)
    assert nanos_of(times) == nanos("2020-06-01T13:30:00.25")


@pytest.mark.parametrize("day", [date(2020, 6, 13), datetime(2020, 6, 13), 20200613, "13/06/2020"])
@pytest.mark.parametrize(("clock", "options"), CLOCKS)
def test_separate_date_and_time_columns(day, clock, options):
    times = recorded({"Date": [day], "Time": clock}, ("Date", "Time"), **options)
    assert times.name == "Timestamp"
    assert nanos_of(times) == nanos("2020-06-13T09:30:00.25")


@pytest.mark.parametrize("format", ["%d/%m/%Y", "%d/%m/%Y %H:%M"])
def test_format_for_separate_columns(format):
    times = recorded({"Date": ["01/06/2020"], "Time": ["09:30"]}, ("Date", "Time"), format=format)
    assert nanos_of(times) == nanos("2020-06-01T09:30")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["01/06/2020 09:30"], {}, r"format='%d/%m/%Y' for day first \(2020-06-01\) or format='%m/%d/%Y'"),
        (["13/06/20"], {}, "day first.*year first"),
        (["13/06/2020", "06/14/2020"], {}, "can only be month first"),
        (["2020-06-01", "2020-02-30"], {}, r"row 1 .*'2020-02-30' is not a date"),
        (["2020-06-01 25:00"], {}, "is not a date"),
        (["2020-06-01 09:30 EST"], {}, "format="),
        (["2020-06-01", "soon"], {"on_null": "drop"}, "'soon' is not a date"),
        ([20200601, 20201301], {}, "'20201301' is not a date"),
        (["2020-06-01"], {"format": "%d/%m/%Y %H:%M"}, "does not match format="),
        ([1, 2, 3], {}, "unit='s' for 1970-01-01 00:00:01 or unit='ms'"),
        ([1591003800, 1591003800000], {}, "mix units"),
        ([43983.39], {}, "spreadsheet's day numbers"),
        ([2020060109], {}, "digits of a date and time, or a count"),
        (["1.591E+12"], {}, "rounded"),
        (["1591003800", "later"], {}, "row 1 .*'later' is not a number"),
        (["09:30:00"], {}, "time of day alone. Pass date="),
        ([time(9, 30)], {}, "date="),
        ([93000], {"date": "2020-06-01"}, "format='%H%M%S'"),
        (["083000"], {"date": "2020-06-01"}, "format='%H%M%S'"),
        ([1591003800], {"date": "2020-06-01", "unit": "s"}, "past the end of the day.*date=None"),
        ([datetime(2020, 6, 1)], {"date": "2020-06-01"}, "Leave out date="),
        ([True], {}, "Boolean are not times"),
        (["2020-06-01", "2300-01-01"], {}, "row 1 .*nanosecond range"),
        (["2300-01-01 00:00"], {"format": "%F %R"}, "nanosecond range"),
        ([datetime(2020, 1, 1), datetime(9999, 12, 31)], {}, "row 1 .*nanosecond range"),
        ([date(1, 1, 1)], {}, "nanosecond range"),
        ([1591003800000], {"unit": "s"}, "nanosecond range"),
        (["1591003800000.5"], {"unit": "s"}, "nanosecond range"),
        (["2020-06-01", None, "NaT", ""], {}, r"3 null times.*row 1 .*on_null='drop'"),
        ([1591003800.0, float("nan")], {}, "1 null time"),
    ],
)
def test_what_cannot_be_read_in_one_way_says_why(values, options, message):
    with pytest.raises(SourceError, match=f"Table 'ticks': Column 'Timestamp'.*{message}"):
        read(values, **options)


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("2020 9 PM", "%Y %I %p"),
        ("2020-06-01 09:30:00,120", "%Y-%m-%d %H:%M:%S,%f"),
        ("20200601 093000120", "%Y%m%d %H%M%S%f"),
        ("20200601093000123456", "%Y%m%d%H%M%S%f"),
        ("2020-06-01 09:30:00:5", "%Y-%m-%d %H:%M:%S:%f"),
        ("01/06/69 12:05", "%d/%m/%y %I:%M"),
        ("Mon  1 JUNE 2020 9h30", "%a %d %B %Y %Hh%M"),
        ("2020-23-1 (100%)", "%G-%V-%u (100%%)"),
        ("2020-06", "%Y-%m"),
        ("2020-06-01 09:30Z", "%Y-%m-%d %H:%M%z"),
        ("2020-06-01 09:30 -04:00", "%Y-%m-%d %H:%M %z"),
        ("Mon Jun  1 09:30:00 2020", "%c"),
    ],
)
def test_formats_mean_what_they_do_in_python(text, format):
    assert read([text], format=format).item() == datetime.strptime(text, format)


@pytest.mark.parametrize(
    ("values", "format", "expected"),
    [
        (["09:30:00,120"], "%H:%M:%S,%f", ["09:30:00.12"]),
        (["093000120"], "%H%M%S%f", ["09:30:00.12"]),
        ([13000120, 93000120], "%H%M%S%f", ["01:30:00.12", "09:30:00.12"]),
        ([93000400000123, 160000000000001], "%H%M%S%f", ["09:30:00.400000123", "16:00:00.000000001"]),
        ([5, 93000], "%H%M%S", ["00:00:05", "09:30"]),
        (["93000.5"], "%H%M%S.%f", ["09:30:00.5"]),
    ],
)
def test_fractions_reach_nanoseconds_and_lost_zeros_are_restored(values, format, expected):
    assert nanos_of(read(values, format=format, date="2020-06-01")) == nanos(*(f"2020-06-01T{at}" for at in expected))


@pytest.mark.parametrize(
    "options",
    [{"unit": "days"}, {"tz": "Mars/Base"}, {"date": "01/02/2020"}, {"format": "iso"}, {"on_null": "skip"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(SettingError, match=f"{next(iter(options))}="):
        read(["2020-06-01"], **options)


@pytest.mark.parametrize("spelled", [str, datetime.fromisoformat])
def test_a_repeated_local_time_needs_a_choice(spelled):
    values = [spelled("2020-11-01 00:30"), spelled("2020-11-01 01:30")]
    with pytest.raises(SourceError, match=r"row 1 .*happens twice.*ambiguous='earliest'"):
        read(values, tz=NEW_YORK)
    assert nanos_of(read(values, tz=NEW_YORK, ambiguous="earliest"))[1:] == nanos("2020-11-01T05:30")
    assert nanos_of(read(values, tz=NEW_YORK, ambiguous="latest"))[1:] == nanos("2020-11-01T06:30")


def test_a_skipped_local_time_needs_a_choice():
    values = ["2020-03-08 01:30", "2020-03-08 02:30"]
    with pytest.raises(SourceError, match=r"row 1 .*never happens.*nonexistent='shift'"):
        read(values, tz=NEW_YORK)
    shifted = read(values, tz=NEW_YORK, nonexistent="shift")
    assert nanos_of(shifted) == nanos("2020-03-08T06:30", "2020-03-08T07:30")
    assert len(read(values, tz=NEW_YORK, nonexistent="null", on_null="drop")) == 1


def test_the_time_column_is_found_in_any_case_or_likely_ones_are_listed():
    assert recorded({"TIMESTAMP": [1591003800]}).name == "TIMESTAMP"
    with pytest.raises(SourceError, match="ts_column='recv_ts' or ts_column='when'"):
        recorded({"Sym": ["A"], "recv_ts": [1], "when": ["2020-06-01 09:30"]})
