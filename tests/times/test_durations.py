from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from replay.errors import SettingError
from replay.times.durations import duration_nanos, format_duration

SECOND = 10**9


@pytest.mark.parametrize(
    ("value", "nanos"),
    [
        ("250ms", 250_000_000),
        ("1h30m", 5400 * SECOND),
        ("2 h 5 min", 7500 * SECOND),
        ("1.5s", 1_500_000_000),
        ("-1m30s", -90 * SECOND),
        ("0s", 0),
        ("2d", 172_800 * SECOND),
        ("3us", 3000),
        ("3µs", 3000),
        ("9223372036.854775807s", 2**63 - 1),
        ("PT1M", 60 * SECOND),
        ("P1D", 86_400 * SECOND),
        ("P1DT1H0.000000001S", 90_000 * SECOND + 1),
        ("-PT5s", -5 * SECOND),
        ("PT-5S", -5 * SECOND),
        ("PT01:02:03.5", 3_723_500_000_000),
        (timedelta(days=-1, microseconds=1), -86_400 * SECOND + 1000),
        (np.timedelta64(3, "10ms"), 30_000_000),
        (np.timedelta64(2000, "ps"), 2),
        (np.timedelta64(1, "W"), 604_800 * SECOND),
        (pd.Timedelta(days=200, nanoseconds=1), 200 * 86_400 * SECOND + 1),
    ],
)
def test_spellings_are_exact(value, nanos):
    assert duration_nanos(value) == nanos


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (5, "bare number"),
        (np.float64(0.5), "bare number"),
        ("5", "a number and a unit"),
        ("", "a number and a unit"),
        ("P", "a number and a unit"),
        ("P1DT", "a number and a unit"),
        ("1" * 5000 + "s", "a number and a unit"),
        ("5 parsecs", "'parsecs' is not a unit"),
        ("1mo", "no fixed length"),
        ("1M", "no fixed length"),
        ("P1M", "no fixed length"),
        (np.timedelta64(1, "Y"), "no fixed length"),
        (np.timedelta64("NaT", "s"), "missing"),
        (pd.NaT, "not a duration"),
        (None, "not a duration"),
        ("0.5ns", "whole number"),
        ("9223372036854775808ns", "292 years"),
        (timedelta.max, "292 years"),
        (np.timedelta64(2**62, "D"), "292 years"),
    ],
)
def test_refusals_name_the_setting_and_the_cause(value, reason):
    with pytest.raises(SettingError, match=f"as min_step: .*{reason}"):
        duration_nanos(value, "min_step")


@pytest.mark.parametrize(
    ("nanos", "text"),
    [
        (0, "0 s"),
        (12, "12 ns"),
        (1_500_000, "1.5 ms"),
        (999_900_000, "1 s"),
        (59.99 * SECOND, "1 min"),
        (-90 * SECOND, "-1 min 30 s"),
        (3599.9 * SECOND, "1 h"),
        (7500 * SECOND, "2 h 5 min"),
        (90_000 * SECOND, "1 d 1 h"),
        (float("inf"), "forever"),
    ],
)
def test_format(nanos, text):
    assert format_duration(nanos) == text
