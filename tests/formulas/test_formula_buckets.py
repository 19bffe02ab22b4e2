from datetime import date

import numpy as np
import polars as pl
import pytest

from replay.errors import QueryError
from replay.formulas.buckets import bucket_end, bucket_start
from replay.times.durations import duration_nanos
from replay.times.instants import instant_nanos

MINUTE = 60 * 10**9
DAY = 1440 * MINUTE
CLOCK_CHANGES = [
    ("America/New_York", "2024-03-10"),
    ("America/New_York", "2024-11-03"),
    ("Asia/Kolkata", "2024-03-10"),
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Australia/Lord_Howe", "2024-10-06"),
    ("America/Sao_Paulo", "2018-11-04"),  # Midnight is skipped.
    ("America/Sao_Paulo", "2018-02-18"),
    ("America/Havana", "2024-11-03"),  # Midnight comes twice.
    ("Pacific/Apia", "2011-12-30"),  # The whole day is skipped.
]


def buckets(times, period, offset="0s"):
    arguments = pl.col("t"), times.dtype, duration_nanos(period), duration_nanos(offset)
    return pl.DataFrame({"t": times}).with_columns(start=bucket_start(*arguments), end=bucket_end(*arguments))


def minutes_around(day, zone):
    middle = instant_nanos(day, "UTC")
    return pl.Series(np.arange(middle - 6 * DAY, middle + 6 * DAY, MINUTE)).cast(pl.Datetime("ns", zone))


@pytest.mark.parametrize("unit", ["ns", "ms"])
@pytest.mark.parametrize("period", ["1m", "7m", "30m", "1h", "90m", "4h", "1d", "2d"])
@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
def test_buckets_tile_time_and_start_on_the_local_grid(zone, day, period, unit):
    times = minutes_around(day, zone)
    frame = buckets(times.dt.cast_time_unit(unit), period)
    assert frame.dtypes == [pl.Datetime(unit, zone)] * 3
    assert frame.select(pl.col("t").is_between("start", "end", closed="left").all()).item()
    distinct = frame.select("start", "end").unique(maintain_order=True)
    assert distinct["start"][1:].equals(distinct["end"][:-1])

    wall, period_ns = times.dt.replace_time_zone(None).to_physical(), duration_nanos(period)
    reaches_new_bucket = (wall.cum_max() // period_ns).diff() > 0
    expected = reaches_new_bucket if period_ns % DAY == 0 else reaches_new_bucket | (wall % period_ns == 0)
    assert (frame["t"] == frame["start"])[1:].equals(expected[1:])


@pytest.mark.parametrize(("zone", "day"), CLOCK_CHANGES)
def test_daily_buckets_are_local_dates_in_any_batches(zone, day):
    times = minutes_around(day, zone)
    whole = buckets(times, "1d")
    assert whole["start"].dt.date().equals(times.dt.date())
    assert pl.concat(buckets(times.slice(at, 1000), "1d") for at in range(0, len(times), 1000)).equals(whole)


def test_an_offset_keeps_its_wall_time_across_a_clock_change():
    starts = buckets(minutes_around("2024-03-10", "America/New_York"), "1d", offset="9h30m")["start"]
    assert starts.dt.strftime("%H:%M").unique().to_list() == ["09:30"]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kolkata", "Etc/GMT+5", "America/New_York"])
@pytest.mark.parametrize("period", ["1m", "1h", "1d"])
def test_nulls_and_distant_times_agree_with_polars(zone, period):
    times = pl.Series([None, -1, -20_000 * DAY + 5, 100_000 * DAY + 5]).cast(pl.Datetime("ns", zone))
    for batch in (times, times[:1], times[:0]):
        assert buckets(batch, period)["start"].equals(batch.dt.truncate(period), check_dtypes=True)


def test_dates_fall_into_whole_days():
    assert buckets(pl.Series([date(1970, 1, 4)]), "2d").row(0)[1:] == (date(1970, 1, 3), date(1970, 1, 5))


@pytest.mark.parametrize(
    ("dtype", "period", "reason"),
    [
        (pl.Datetime("ms"), "1us", "too coarse"),
        (pl.Datetime("ms"), "1500us", "too coarse"),
        (pl.Date(), "1h", "too coarse"),
        (pl.Datetime("ns"), "0s", "above zero"),
        (pl.String(), "1s", "not String"),
    ],
)
def test_refusals(dtype, period, reason):
    with pytest.raises(QueryError, match=reason):
        bucket_end(pl.col("t"), dtype, duration_nanos(period))


@pytest.mark.parametrize(
    ("zone", "day", "period"),
    [
        ("Africa/Monrovia", "1971-06-01", "1m"),
        ("Pacific/Kiritimati", "1975-06-01", "15m"),
        ("Asia/Singapore", "1935-06-01", "15m"),
    ],
)
def test_short_buckets_follow_old_offsets(zone, day, period):
    wall = buckets(minutes_around(day, zone), period).select(pl.all().dt.replace_time_zone(None))
    assert wall["start"].equals(wall["t"].dt.truncate(period))
