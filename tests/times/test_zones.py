"""Literals, `start=`, messages and columns follow one copy of the zone rules."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from helpers import collected, stepping

from replay.errors import SettingError, SourceError
from replay.sources.opening import open_recording
from replay.times.instants import format_instant, instant_nanos, unbounded_instant_nanos
from replay.times.zones import Zone, ZoneRules


# Vancouver's rules for this winter differ between releases of the database, and 2099 is polars' last year.
@pytest.mark.parametrize(("zone", "day"), [("America/Vancouver", "2026-12-15"), ("America/New_York", "2099-07-01")])
def test_a_local_time_means_the_same_everywhere(zone, day):
    walls = pl.Series([f"{day} {time}" for time in ("09:30", "10:00", "10:30", "11:00")]).str.to_datetime(
        time_unit="ns"
    )
    frame = pl.DataFrame({"Timestamp": walls.dt.replace_time_zone(zone), "N": range(4)})
    sim = stepping("1h")
    filtered = sim.add_table(frame).where(f"Timestamp >= '{day} 10:00'")
    sim.run()
    assert filtered.to_polars()["N"].to_list() == [1, 2, 3]

    sim = stepping("1h", start=f"{day} 10:00", end=f"{day} 10:30")
    batches = collected(sim.add_table(frame), "N")
    sim.run()
    assert [number for batch in batches for number in batch] == [1, 2]

    nanos, wall_ns = frame["Timestamp"].to_physical()[0], walls.to_physical()[0]
    assert format_instant(nanos, zone).startswith(f"{day} 09:30:00")
    assert Zone(zone).steady_offset_ns(wall_ns, wall_ns) == wall_ns - nanos


def times_of(source, column="Timestamp", **options):
    return pl.concat(open_recording(source, name=None, fallback_name="t", **options).frames())[column]


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Sydney"])
@pytest.mark.parametrize("stored", ["text", "text with offsets", "epoch", "naive", "zoned"])
@pytest.mark.parametrize("in_file", [False, True])
def test_times_after_the_last_daylight_saving_are_refused(tmp_path, zone, stored, in_file):
    moments = pl.Series([datetime(2099, 7, 1, 12), datetime(2150, 7, 1, 12)])
    values = {
        "text": moments.cast(pl.String),
        "text with offsets": moments.cast(pl.String) + "Z",
        "epoch": moments.dt.epoch("s"),
        "naive": moments,
        "zoned": moments.dt.convert_time_zone(zone),
    }
    source = pl.DataFrame({"Timestamp": values[stored]})
    if in_file:
        source.write_parquet(source := tmp_path / "t.parquet")
    options = {"unit": "s"} if stored == "epoch" else {}
    with pytest.raises(SourceError, match=rf"'Timestamp'.*row 1 .*after 2099.*{zone}.*tz='UTC'"):
        open_recording(source, name=None, fallback_name="t", tz=None if stored == "zoned" else zone, **options)
    assert times_of(source, tz="UTC", **options).dt.replace_time_zone(None).to_list() == moments.to_list()


def test_a_typed_csv_column_after_the_last_daylight_saving_is_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("Timestamp,Expiry\n2024-03-01 09:30,2150-07-01 12:00\n")
    options = {"reader_options": {"types": {"Expiry": "TIMESTAMPTZ"}}}
    with pytest.raises(SourceError, match=r"row 0 .*after 2099"):
        times_of(path, tz="America/New_York", **options)
    assert times_of(path, "Expiry", tz="Etc/GMT+4", **options)[0] == datetime(2150, 7, 1, 16, tzinfo=UTC)


@pytest.mark.parametrize(("zone", "wall"), [("Asia/Tokyo", "2150-07-01 12:00"), ("America/Denver", "2099-12-31 23:59")])
def test_late_times_that_need_no_unknown_rule_are_read(zone, wall):
    expected = datetime.fromisoformat(wall).replace(tzinfo=ZoneInfo(zone)).timestamp()
    assert times_of(pl.DataFrame({"Timestamp": [wall]}), tz=zone).dt.epoch("s")[0] == expected


@pytest.mark.parametrize(("zone", "offset"), [("America/New_York", "-04:00"), ("Australia/Sydney", "+10:00")])
def test_a_literal_after_the_last_daylight_saving_is_right_or_refused(zone, offset):
    remedy = f"2150-07-01 12:00:00{offset}"
    for value, data_zone in ("2150-07-01 12:00", zone), (f"2150-07-01 12:00 {zone}", "UTC"):
        with pytest.raises(SettingError, match="after 2099") as caught:
            instant_nanos(value, data_zone)
        assert f"Write '{remedy}'" in str(caught.value)
    assert instant_nanos(remedy, zone) // 10**9 == datetime.fromisoformat(remedy).timestamp()
    assert (
        unbounded_instant_nanos("9999-12-31", zone) // 10**9
        == datetime(9999, 12, 31, tzinfo=ZoneInfo(zone)).timestamp()
    )


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_the_rules_agree_with_pythons_for_a_past_year(zone):
    ours, pythons = ZoneRules(zone), ZoneInfo(zone)
    for half_hours in range(48 * 366):
        moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=30 * half_hours)
        assert moment.astimezone(ours).isoformat() == moment.astimezone(pythons).isoformat()
        assert moment.replace(tzinfo=ours).utcoffset() == moment.replace(tzinfo=pythons).utcoffset()
