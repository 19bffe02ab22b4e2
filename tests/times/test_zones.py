"""Literals, `start=`, messages and columns follow one copy of the zone rules."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from helpers import collected, stepping

from replay.times.instants import format_instant
from replay.times.zones import Zone, ZoneRules


# Vancouver's rules for this winter differ between releases of the database, and polars has none after 2099.
@pytest.mark.parametrize(("zone", "day"), [("America/Vancouver", "2026-12-15"), ("America/New_York", "2150-07-01")])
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


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_the_rules_agree_with_pythons_for_a_past_year(zone):
    ours, pythons = ZoneRules(zone), ZoneInfo(zone)
    for half_hours in range(48 * 366):
        moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(minutes=30 * half_hours)
        assert moment.astimezone(ours).isoformat() == moment.astimezone(pythons).isoformat()
        assert moment.replace(tzinfo=ours).utcoffset() == moment.replace(tzinfo=pythons).utcoffset()
