"""Sessions close one gap after their last row, and at no other time."""

from datetime import timedelta

import polars as pl
import pytest
from helpers import at, collected, stepping

import replay


def test_a_pause_of_exactly_the_gap_does_not_end_a_session():
    sim = stepping()
    sessions = sim.add_table(at(0, 2, 4.5, 9)).sessions("2s", "N=count()")
    closed = sessions.final()
    seen = [(len(sessions), len(closed)) for _ in sim.cycles()]
    assert sessions.to_polars().equals(
        at(4, 6.5, 11).with_columns(Start=at(0, 4.5, 9)["Timestamp"], N=pl.Series([2, 1, 1]))
    )
    assert list(dict.fromkeys(seen)) == [(1, 0), (1, 1), (2, 1), (2, 2), (3, 3)]


def test_a_session_that_closes_after_start_is_handed_over_though_its_rows_are_history():
    sim = stepping(start="1970-01-01 00:00:05")
    table = sim.add_table(at(1, 2, 3, 4, 9, Key=list("abccd")))
    keys = collected(table.sessions("3s", "N=count()", "Key"), "Key")
    sim.run()
    assert [key for batch in keys for key in batch] == ["b", "c", "d"]


def test_a_session_that_is_open_at_end_is_held_back_and_counted():
    sim = stepping(end="1970-01-01 00:00:07")
    counts = collected(sim.add_table(at(0, 1, 6, 20)).sessions("2s", "N=count()").final(), "N")
    sim.run()
    assert (counts, sim.summary().held_back_rows) == ([[2]], 1)


@pytest.mark.parametrize("step", ["1s", "1h"])
def test_final_can_leave_out_the_sessions_that_only_the_end_of_the_data_closes(step):
    sim = stepping(step)
    rows = sim.add_table(at(0, 7, 8, 9, Key=list("abcd")).cast({"Timestamp": pl.Datetime("ms")}))
    sessions = rows.sessions("2s", [], "Key")
    keys = collected(sessions.final(past_clock=False), "Key")
    sim.run()
    assert [key for batch in keys for key in batch] == ["a", "b"]
    assert sessions.final(past_clock=False)["Key"].to_list() == ["a", "b"]
    with pytest.raises(replay.QueryError, match="no column of last_by"):
        rows.last_by("Key").final(past_clock=False)


def test_a_gap_finer_than_the_column_is_refused():
    table = stepping().add_table(at(0).cast({"Timestamp": pl.Datetime("ms")}))
    with pytest.raises(replay.QueryError, match="too coarse for this gap"):
        table.sessions("1500us", "count()")


def test_an_alert_comes_thirty_minutes_into_each_silence_and_at_no_other_time(shared_data):
    paths = [shared_data / "sensors" / f"{name}_6005.csv" for name in ("speed", "occupancy")]
    frame = pl.concat(
        pl.read_csv(path, try_parse_dates=True).select("timestamp", Sensor=pl.lit(path.stem)) for path in paths
    )
    sim, alerts = stepping("10m"), []

    readings = sim.add_table(frame, "timestamp")
    silences = readings.sessions("30m", "Readings=count()", "Sensor").final(past_clock=False)
    silences.subscribe(alerts.append)

    handed_over_at = []
    for _ in sim.cycles():
        handed_over_at += [sim._query.tick.clock] * (sum(map(len, alerts)) - len(handed_over_at))
    time, gap = pl.col("timestamp"), timedelta(minutes=30)
    is_last = (time.shift(-1).over("Sensor") - time > gap).fill_null(True)
    expected = frame.filter(is_last).select(time + gap, "Sensor").sort("timestamp", maintain_order=True)
    expected = expected.filter(time <= frame["timestamp"].max())  # the end of the recording is no silence
    got = pl.concat(alerts)
    assert got.select(expected.columns).rows() == expected.rows()
    assert len(expected) == 71
    delays = pl.Series(handed_over_at) - got["timestamp"].dt.epoch("ns")
    assert delays.is_between(0, 600 * 10**9, closed="left").all()
