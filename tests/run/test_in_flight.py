"""Tuning, lag and verdicts with another system in the loop."""

import numpy as np
import pytest
from helpers import SECOND, at, counting
from other_side import Consumer, Group

import replay
from replay.testing import ManualTimer

MS = 10**6
KINDS = {
    "answers": {},
    "commits often": {"commit_every_ns": 100 * MS},
    "commits seldom": {"commit_every_ns": 5 * SECOND},
}


def steady(rate, seconds):
    return at(*np.arange(rate * seconds) / rate)


def with_burst(rows, seconds=600):
    """Fifty rows a second, and so many at once in the middle."""
    return at(*np.sort(np.concatenate([np.arange(50 * seconds) / 50, np.full(rows, seconds / 2 + 0.09)])))


def simulation(frame, row_ns, other=(), **options):
    timer = ManualTimer()
    sim, consumer = replay.AutoTuningSimulation(timer=timer, **options), Consumer(timer, row_ns, **dict(other))
    consumer.attach(sim.add_table(frame))
    return sim, consumer


def verdict_on(frame, row_ns, other=(), time_limit="60s"):
    timer = ManualTimer()
    consumer = Consumer(timer, row_ns, **dict(other))
    verdict = replay.capacity(lambda sim: consumer.attach(sim.add_table(frame)), time_limit=time_limit, timer=timer)
    assert not any(consumer.backlogs_met)
    return verdict


@pytest.mark.parametrize(("kind", "backlog"), [("answers", 0.3), ("commits often", 2), ("commits seldom", 15)])
def test_a_tuned_run_finds_the_rate_and_keeps_little_outstanding(kind, backlog):
    sim, consumer = simulation(steady(100, 1000), MS, KINDS[kind])
    summary = sim.run().summary()
    assert summary.complete and consumer.rows == 100_000
    assert summary.rows_per_second == pytest.approx(1000, rel=0.1)
    assert consumer.longest_backlog_ns < backlog * SECOND
    assert "confirmed 100,000 of 100,000 rows, at 1,00" in summary.notes[0]
    assert sim.profile().iloc[0]["Label"] == "send_to(fake)" and sim.profile().iloc[0]["Share"] == pytest.approx(1)
    if kind == "answers":
        assert summary.cycle_nanos_p50 == pytest.approx(100 * MS, rel=0.2)


def test_a_long_round_trip_does_not_hold_a_tuned_run_back():
    sim, _ = simulation(steady(100, 1000), MS, {"delay_ns": 400 * MS})
    assert sim.run().summary().rows_per_second == pytest.approx(1000, rel=0.1)


def test_a_paced_run_sends_on_schedule_and_counts_lag_until_the_confirmation():
    sim, _ = simulation(steady(100, 10), 15 * MS, speed=1)
    statistics = sim.run().statistics
    assert np.diff(statistics["Timestamp"].astype("int64"))[:-1] == pytest.approx(100 * MS, abs=1000)
    assert sim.summary().max_lag_nanos == pytest.approx(5.2 * SECOND, rel=0.02)
    assert sim.summary().wall_nanos == pytest.approx(15.1 * SECOND, rel=0.01)
    assert sim.capacity().keeps_up is False and sim.capacity().bottleneck == "send_to(fake)"


def test_lag_shows_while_the_rows_are_still_unconfirmed():
    sim, _ = simulation(steady(100, 10), 50 * MS, speed=1)
    shown = []
    sim.get_statistics_table().subscribe(lambda row: shown.extend(row.select("LagNanos", "Complete").rows()))
    sim.run()
    assert shown[50][0] > 3 * SECOND
    assert [is_complete for _, is_complete in shown] == [False] * (len(shown) - 1) + [True]


def test_seldom_commits_are_not_taken_for_lag():
    sim, _ = simulation(steady(100, 30), MS, KINDS["commits seldom"], speed=1)
    assert sim.run().summary().max_lag_nanos < 400 * MS
    assert "committed about every 5 s" in str(sim.capacity())


def test_a_burst_between_two_commits_is_not_missed():
    sim, _ = simulation(with_burst(2000, seconds=22), MS, KINDS["commits seldom"], speed=1)
    assert sim.run().summary().max_lag_nanos >= 2 * SECOND
    assert not sim.capacity().keeps_up


def test_a_forecast_from_a_tuned_run_has_the_headroom_but_does_not_vouch():
    forecast = simulation(with_burst(100), MS)[0].run().capacity()
    assert forecast.keeps_up is None and forecast.headroom == pytest.approx(8.6, rel=0.15)


@pytest.mark.parametrize("drive", ["until", "step", "cycles"])
def test_every_way_to_run_waits_for_the_confirmations(drive):
    sim, consumer = simulation(counting(10), 300 * MS, min_step="1s", max_step="1s")
    if drive == "until":
        sim.run(until="1970-01-01 00:00:05")
        assert consumer.rows == 6 and consumer.free_at <= consumer.timer.monotonic_ns()
        sim.run()
    elif drive == "step":
        while sim.step():
            pass
    else:
        assert len(list(sim.cycles())) == 9
    assert sim.state == "complete" and sim.summary().wall_nanos == pytest.approx(3 * SECOND, rel=0.01)


def test_silence_fails_the_run_which_can_then_go_on():
    sim, _ = simulation(counting(3), lambda rows: 45 * SECOND if rows else MS, min_step="1s", max_step="1s")
    with pytest.raises(replay.OutputError, match=r"nothing for 30 s\. It is a fake\. 2 of the 3 rows sent were"):
        sim.run()
    assert sim.state == "failed" and not sim.summary().complete and not sim.capacity().keeps_up
    assert sim.run().summary().complete


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("frame", "headroom"), [(with_burst(100), 8.6), (steady(200, 600), 5)], ids=["a burst", "a steady feed"]
)
def test_the_headroom_is_right(kind, frame, headroom):
    verdict = verdict_on(frame, MS, KINDS[kind], "180s" if kind == "commits seldom" else "60s")
    assert verdict.keeps_up and verdict.bottleneck == "send_to(fake)"
    assert 0.85 * headroom < verdict.headroom < 1.05 * headroom
    assert ("committed about every" in str(verdict)) == (kind != "answers")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("frame", [with_burst(1300), steady(1030, 200)], ids=["a burst", "a steady feed"])
def test_a_consumer_that_is_too_slow_never_passes(kind, frame):
    assert verdict_on(frame, MS, KINDS[kind], "120s").keeps_up is False


def test_a_cost_that_grows_with_the_rows_so_far_is_found():
    assert not verdict_on(steady(100, 3000), lambda rows: 40 * rows + 1000).keeps_up


def test_a_delay_that_takes_no_capacity_is_lag_but_no_backlog():
    verdict = verdict_on(steady(200, 600), MS, {"delay_ns": 300 * MS})
    assert verdict.keeps_up and verdict.lag_nanos_max > 400 * MS and 4.3 < verdict.headroom < 5.2


def test_catching_up_after_a_stall_is_not_taken_for_work_on_several_batches_at_once():
    sim, _ = simulation(steady(100, 30), lambda rows: 9 * MS if rows else 60 * MS, speed=1)
    assert 1 <= sim.run().capacity().headroom < 1.12 and "at 109 a second" in sim.summary().notes[0]


@pytest.mark.parametrize("row_ns", [MS // 2, MS // 50])
def test_a_consumer_that_was_never_seen_with_a_backlog_gets_no_more_headroom_than_it_has(row_ns):
    verdict = verdict_on(with_burst(100), row_ns, KINDS["commits seldom"])
    assert verdict.keeps_up and 1 <= verdict.headroom < 9 * MS / row_ns
    assert verdict.headroom_is_lower_bound or verdict.headroom > 0.85 * 8.6 * MS / row_ns


def test_a_pause_in_which_the_other_side_caught_up_proves_nothing():
    sim, consumer = simulation(steady(100, 30), 10.5 * MS, speed=1)
    while sim.step():
        consumer.timer.advance(SECOND)
    assert sim.summary().max_lag_nanos < SECOND and not sim.capacity().keeps_up


@pytest.mark.parametrize("row_ms", [(10.5, 1), (5, 5)], ids=str)
def test_a_group_is_as_fast_as_its_slowest_member(row_ms):
    """Each member gets a hundred rows a second."""
    timer, frame, headroom = ManualTimer(), steady(200, 600), 10 / max(row_ms)
    group = Group(timer, *(round(each * MS) for each in row_ms))
    verdict = replay.capacity(lambda sim: group.attach(sim.add_table(frame)), time_limit="180s", timer=timer)
    assert verdict.keeps_up is (headroom > 1) and 0.85 * headroom < verdict.headroom < 1.05 * headroom
    sim = replay.AutoTuningSimulation(timer=timer)
    group.attach(sim.add_table(frame.head(40_000)))
    assert sim.run().capacity().headroom == pytest.approx(headroom, rel=0.1)


@pytest.mark.parametrize("first_commit_ms", [1200, 2500])
def test_a_short_wait_for_the_first_commit_is_not_taken_for_the_cadence(first_commit_ms):
    timer = ManualTimer()
    timer.advance(5 * SECOND - first_commit_ms * MS)
    consumer, frame = Consumer(timer, 4 * MS, commit_every_ns=5 * SECOND), steady(200, 600)
    verdict = replay.capacity(lambda sim: consumer.attach(sim.add_table(frame)), time_limit="120s", timer=timer)
    assert verdict.keeps_up and "warm-up" not in str(verdict)
