from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from replay.errors import SettingError
from replay.times.instants import format_instant, instant_nanos

NEW_YORK = "America/New_York"
OPEN = pd.Timestamp("2024-03-01 09:30", tz=NEW_YORK).value
MIDNIGHT = pd.Timestamp("2024-03-01", tz=NEW_YORK).value


@pytest.mark.parametrize(
    ("value", "nanos"),
    [
        ("2024-03-01", MIDNIGHT),
        (date(2024, 3, 1), MIDNIGHT),
        (np.datetime64("2024-03"), MIDNIGHT),
        ("2024-03-01 9:30", OPEN),
        ("2024-03-01T09:30:00.000000001", OPEN + 1),
        ("2024-03-01T09:30:00.5", OPEN + 500_000_000),
        ("2024-03-01T14:30:00Z", OPEN),
        ("2024-03-01T20:00+05:30", OPEN),
        ("2024-03-01 06:30 -0800", OPEN),
        ("2024-03-01T14:30 UTC", OPEN),
        ("2024-03-01T09:30 ET", OPEN),
        ("2024-03-01 23:30 Asia/Tokyo", OPEN),
        (datetime(2024, 3, 1, 9, 30), OPEN),
        (datetime(2024, 3, 1, 14, 30, tzinfo=UTC), OPEN),
        (np.datetime64("2024-03-01T09:30:00.000000007"), OPEN + 7),
        (pd.Timestamp("2024-03-01 09:30:00.000001007"), OPEN + 1007),
        (pd.Timestamp(OPEN + 7, tz="Asia/Tokyo"), OPEN + 7),
    ],
)
def test_spellings_are_read_in_the_zone_of_the_data(value, nanos):
    assert instant_nanos(value, NEW_YORK) == nanos


def test_data_without_a_zone_takes_times_as_written():
    assert instant_nanos("1970-01-01 00:00:01", None) == 10**9
    assert instant_nanos(np.datetime64(-1, "ns"), None) == -1
    with pytest.raises(SettingError, match="the data has none"):
        instant_nanos("2024-03-01T14:30Z", None)


def test_a_zoned_datetime_picks_its_side_of_the_repeated_hour():
    first, second = (datetime(2024, 11, 3, 1, 30, tzinfo=ZoneInfo(NEW_YORK), fold=fold) for fold in (0, 1))
    assert instant_nanos(second, NEW_YORK) - instant_nanos(first, NEW_YORK) == 3600 * 10**9


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("2024-03-10 02:30", "skipped"),
        ("2024-11-03 01:30", "came twice.*01:30:00-04:00.*01:30:00-05:00"),
        ("2024-02-30", "day"),
        ("yesterday", "not an ISO"),
        ("2024-03-01 09:30 Mars/Olympus", "not a time zone"),
        ("2024-03-01 09:30 America", "not a time zone"),
        ("2024-03-01 09:30+99:00", "not a time zone"),
        ("9999-01-01", "2261"),
        (np.datetime64("20000-01-01"), "year"),
        (1709303400, "not a date"),
        (pd.NaT, "missing"),
        (np.datetime64("NaT", "ns"), "missing"),
    ],
)
def test_refusals_name_the_setting_and_the_cause(value, reason):
    with pytest.raises(SettingError, match=f"as start: .*{reason}"):
        instant_nanos(value, NEW_YORK, "start")


@pytest.mark.parametrize(
    ("nanos", "zone", "text"),
    [
        (OPEN, NEW_YORK, "2024-03-01 09:30:00-05:00"),
        (OPEN + 100_000, "UTC", "2024-03-01 14:30:00.000100+00:00"),
        (-1, None, "1969-12-31 23:59:59.999999999"),
    ],
)
def test_formatted_times_read_back(nanos, zone, text):
    assert format_instant(nanos, zone) == text
    assert instant_nanos(text, zone) == nanos
