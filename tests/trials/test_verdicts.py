"""Measured verdicts on the manual timer, each checked by plain paced runs of the whole recording."""

import math
from types import SimpleNamespace

import pandas as pd
import polars as pl
import psutil
import pytest
from manual_zoo import COSTS, SECOND, WORSENING, bursty, charging, first_failure, noisy, outgrowing, usual, verdict_of
from workloads import MS, charge, evenly

import replay
from replay.testing import ManualTimer
from replay.trials.budget import Budget

pytestmark = pytest.mark.slow
ROWS = bursty(300)


def seconds(time):
    return time.value / SECOND


@pytest.mark.parametrize("name", COSTS)
def test_paced_runs_bear_out_the_verdict(name):
    cost, time_limit = COSTS[name], 40
    verdict, failure = verdict_of(ROWS, cost, time_limit=f"{time_limit}s"), first_failure(ROWS, cost)
    assert verdict.measured and verdict.keeps_up == (failure is None) and not verdict.headroom_is_lower_bound
    assert verdict.trials["WallNanos"].sum() <= time_limit * SECOND
    assert verdict.trials.loc[0, ["Speed", "Volume"]].tolist() == [1, 1]
    if failure is not None:
        assert seconds(verdict.fails_at) == pytest.approx(failure, abs=0.5)
    if verdict.headroom:
        assert first_failure(ROWS, cost, volume=0.9 * verdict.headroom) is None
    if name != "stall at a row":  # it passes once so few rows are left that the stall never comes
        assert first_failure(ROWS, cost, volume=1.1 * verdict.headroom or 0.01) is not None


@pytest.mark.parametrize("name", ["slower than the cycle", "square of the batch", "too slow for a burst"])
def test_paced_runs_bear_out_the_speed(name):
    def cost(call):
        return COSTS[name](call) + 200_000 * call.rows

    speed = verdict_of(ROWS, cost).max_speed
    assert first_failure(ROWS, cost, speed=speed) is None
    assert first_failure(ROWS, cost, speed=1.5 * speed) is not None


@pytest.mark.parametrize("name", WORSENING)
def test_a_headroom_that_was_extended_is_not_overstated(name):
    verdict = verdict_of(ROWS, WORSENING[name], time_limit="40s")
    assert verdict.headroom > 4 and verdict.headroom_is_lower_bound and "errs low" in str(verdict)
    assert first_failure(ROWS, WORSENING[name], volume=verdict.headroom) is None


def test_a_pass_that_was_extended_close_to_the_limit_is_no_pass():
    def cost(call):
        return usual(call) + 150_000 * outgrowing(call.calls_before, 1500)

    verdict = verdict_of(ROWS, noisy(cost, 0.02), time_limit="40s")
    assert first_failure(ROWS, cost) is not None
    assert (verdict.keeps_up, verdict.headroom) == (None, 0) and "grows with the history" in verdict.reason


def test_a_trial_of_the_whole_recording_is_a_paced_run():
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, speed=1)
    charging(ROWS, COSTS["pauses"], timer)(sim)
    summary, verdict = sim.run().summary(), verdict_of(ROWS, COSTS["pauses"])
    lags = verdict.lag_nanos_p50, verdict.lag_nanos_p99, verdict.lag_nanos_max
    assert lags == (summary.lag_nanos_p50, summary.lag_nanos_p99, summary.max_lag_nanos)
    assert verdict.coverage == 1 and "the whole recording" in str(verdict)
    assert verdict.peak_memory_bytes > 10**7 and verdict.fails_at is None


def test_speed_is_not_volume_on_real_equities(shared_data):
    timer = ManualTimer()

    def query(sim):
        quotes, trades = (sim.add_table(shared_data / "us-equities" / name) for name in ("quotes", "trades"))
        quotes.subscribe(lambda batch: timer.advance(3 * MS + 2000 * len(batch)))
        trades.subscribe(lambda batch: timer.advance(20_000 * len(batch)))

    verdict = replay.capacity(query, timer=timer)
    assert (verdict.headroom, verdict.max_speed) == pytest.approx((62, 2690), rel=0.04)
    assert verdict.keeps_up and 0 < verdict.coverage < 0.1 and "in bulk" in str(verdict)


LONG = bursty(3000, rate=8)
HIDDEN = {
    "calls": lambda call: usual(call) + 60_000 * call.calls_before,
    "calls, beside a large fixed cost": lambda call: 30 * MS + 60_000 * call.calls_before,
    "calls squared": lambda call: usual(call) + 8 * call.calls_before**2,
    "rows": lambda call: usual(call) + 30_000 * call.rows_before,
    "a stall at a time": lambda call: usual(call) + 2 * SECOND * call.reaches(1500 * SECOND),
    "a stall at a row": lambda call: (
        usual(call) + 2 * SECOND * (call.rows_before < 20_000 <= call.rows_before + call.rows)
    ),
    "a refit that grows": lambda call: usual(call) + 40_000 * call.rows_before * call.crosses(400 * SECOND),
    "rows that are dear for a while": lambda call: (
        usual(call) + 150 * MS * call.times.is_between(1400 * SECOND, 1412 * SECOND).sum()
    ),
}


@pytest.mark.parametrize("cost", HIDDEN.values(), ids=HIDDEN)
def test_a_failure_between_the_stretches_is_found(cost):
    verdict = verdict_of(LONG, cost, time_limit="40s")
    assert verdict.keeps_up is False and verdict.coverage < 0.5 and verdict.headroom < 1
    assert seconds(verdict.fails_at) == pytest.approx(first_failure(LONG, cost), rel=0.15)


def test_growth_is_named_even_if_its_state_outlives_the_trials():
    timer, batches = ManualTimer(), []

    def keep(batch):
        batches.append(batch)
        timer.advance(MS + 60_000 * len(batches))

    verdict = replay.capacity(lambda sim: sim.add_table(LONG).subscribe(keep), timer=timer)
    assert verdict.keeps_up is False
    assert "The cost of subscribe(keep) at test_verdicts.py:" in str(verdict) and "number of calls" in str(verdict)


@pytest.mark.parametrize(("each", "keeps_up"), [(150, True), (1500, False)])
def test_a_slow_call_for_each_bar(each, keeps_up):
    timer, (_, trades) = ManualTimer(), replay.sample_market(0, 100_000)

    def query(sim):
        table = sim.add_table(trades).subscribe(lambda batch: timer.advance(2 * MS + 5000 * len(batch)))
        table.bars("30m", "Volume=sum(Size)").subscribe(lambda bars: timer.advance(each * MS * len(bars)))

    verdict = replay.capacity(query, timer=timer)
    assert verdict.keeps_up is keeps_up and (verdict.headroom > 100) is keeps_up


@pytest.mark.parametrize(("per_row", "keeps_up"), [(980_000, True), (1_004_000, False)])
def test_a_backlog_that_builds_slowly_is_no_pass(per_row, keeps_up):
    rows, cost = evenly(200_000), lambda call: per_row * call.rows
    verdict = verdict_of(rows, cost, time_limit="120s")
    assert verdict.keeps_up is keeps_up and verdict.headroom == pytest.approx(MS / per_row, rel=0.04)
    assert (first_failure(rows, cost) is None) is keeps_up


@pytest.mark.parametrize("noisy_call", [0, 700, 2700, 2750, 2800, 2900])
def test_one_noisy_moment_decides_nothing(noisy_call):
    calls = iter(range(10**9))
    noisy = verdict_of(ROWS, lambda call: usual(call) + 2 * SECOND * (next(calls) == noisy_call))
    assert noisy.keeps_up and noisy.lag_nanos_max < SECOND
    assert noisy.headroom == pytest.approx(verdict_of(ROWS, usual).headroom, rel=0.04)


def test_a_stall_that_comes_with_the_calls_is_not_noise():
    verdict = verdict_of(ROWS, lambda call: usual(call) + 2 * SECOND * (call.calls_before == 1500))
    assert verdict.keeps_up is False


def test_a_machine_that_slows_down_is_not_growth():
    calls = iter(range(10**9))
    verdict = verdict_of(LONG, lambda call: (20 * MS + 30_000 * call.rows) * (1.5 if next(calls) > 150 else 1))
    assert verdict.keeps_up and "grows" not in str(verdict)


def test_what_a_real_sleep_costs_is_counted():
    class ColdTimer(ManualTimer):
        is_cold = False

        def sleep(self, nanos):
            self.is_cold = True
            super().sleep(nanos)

    def cost(call):
        was_cold, timer.is_cold = timer.is_cold, False
        return MS + 80 * MS * was_cold

    timer = ColdTimer()
    verdict = replay.capacity(charging(ROWS, cost, timer), max_lag="150ms", timer=timer)
    assert verdict.keeps_up is False and "80 ms that a cycle loses after a real sleep" in str(verdict)


def test_the_bottleneck_is_where_lag_is_worst():
    timer = ManualTimer()

    def steady(batch):
        timer.advance(5 * MS)

    def bursts(batch):
        timer.advance(MS * len(batch) * (len(batch) > 100))

    verdict = replay.capacity(lambda sim: sim.add_table(ROWS).subscribe(steady).subscribe(bursts), timer=timer)
    assert (verdict.profile["Label"][0], verdict.bottleneck) == ("subscribe(steady)", "subscribe(bursts)")
    assert abs(verdict.worst_lag_at - pd.Timestamp(186 * SECOND)) < pd.Timedelta("1s")


def test_a_query_that_costs_nothing_gets_a_finite_lower_bound(monkeypatch):
    monkeypatch.setattr("replay.trials.budget._MOST_BATCH_BYTES", 1 << 20)
    sizes = []
    verdict = verdict_of(ROWS, lambda call: sizes.append(call.rows) or 0)
    assert verdict.headroom_is_lower_bound and 100 < verdict.headroom < math.inf
    assert "at least" in str(verdict) and "memory limit" in str(verdict)
    assert 8 * max(sizes) < 1.01 * 2**20


def test_a_table_with_its_own_volume_is_not_scaled():
    timer = ManualTimer()

    def query(sim):
        sim.add_table(ROWS).subscribe(lambda batch: timer.advance(30_000 * len(batch)))
        sim.add_table(ROWS.with_columns(pl.col("Timestamp")), volume=1).subscribe(
            lambda batch: sizes.append(len(batch))
        )

    sizes = []
    assert replay.capacity(query, timer=timer).headroom > 10 and max(sizes) <= len(ROWS)


def test_a_backlog_that_would_not_fit_in_memory_ends_the_search(monkeypatch):
    free_bytes, batches = 1_600_000, []
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_bytes))
    monkeypatch.setattr(Budget, "memory_bytes", lambda budget: 0)

    def cost(call):
        batches.append(call.rows)
        return 9 * SECOND * call.reaches(30 * SECOND)  # within max_lag, and ninety cycles' rows come meanwhile

    verdict = verdict_of(bursty(60, bursts=()), cost, max_lag="10s")
    assert verdict.keeps_up and verdict.headroom_is_lower_bound and "memory limit" in str(verdict)
    assert 8 * max(batches) <= free_bytes / 8


TRADES = bursty(60, rate=10).filter(pl.col("Timestamp").dt.epoch("s") >= 2).with_columns(Sym=pl.lit("A"))


def watch_list(rows):
    """Only its first row is of the symbol that trades."""
    return evenly(rows).with_columns(Sym=pl.Series(["A"] + ["B"] * (rows - 1)), On=1)


def assert_paced_runs_bear_out_the_headroom(query, **options):
    def worst_lag(volume):
        sim = replay.AutoTuningSimulation(timer=(timer := ManualTimer()), speed=1, volume=volume, **options)
        query(sim, timer)
        return sim.run().summary().max_lag_nanos

    timer = ManualTimer()
    verdict = replay.capacity(lambda sim: query(sim, timer), timer=timer, time_limit="20s", **options)
    assert verdict.keeps_up and worst_lag(0.9 * verdict.headroom) < SECOND < worst_lag(1.2 * verdict.headroom)


@pytest.mark.parametrize(
    ("rows", "own_volume", "options"),
    [
        (1, None, {}),
        (300, None, {}),
        (300, 1, {"start": "1970-01-01 00:00:01"}),
        (300, None, {"start": "1970-01-01 00:00:01", "new_keys": "Sym"}),
    ],
    ids=["small", "large", "in the history, at its own volume", "in the history, with new keys"],
)
def test_a_search_does_not_skip_the_rows_that_a_join_looks_up(rows, own_volume, options):
    def query(sim, timer):
        watched = sim.add_table(watch_list(rows), volume=own_volume)
        trades = charge(sim.add_table(TRADES), timer, MS, 3000)
        charge(trades.aj(watched, "Sym,Timestamp", "On").where("On == 1"), timer, per_row=300_000)

    assert_paced_runs_bear_out_the_headroom(query, **options)


def test_a_search_does_not_skip_the_rows_that_a_subscriber_looks_up():
    def query(sim, timer):
        watched = set()
        sim.add_table(watch_list(1)).subscribe(lambda batch: watched.update(batch["Sym"]))
        sim.add_table(TRADES).subscribe(lambda batch: timer.advance(MS + len(batch) * (300_000 if watched else 3000)))

    assert_paced_runs_bear_out_the_headroom(query)


def test_a_search_does_not_skip_the_rows_that_open_a_filter():
    def query(sim, timer):
        trades = charge(sim.add_table(TRADES.with_row_index("Id")), timer, MS, 3000)
        charge(trades.update_by("First=cum_min(Id)").where("First == 0"), timer, per_row=300_000)

    assert_paced_runs_bear_out_the_headroom(query)
