"""Work that is slight at the recorded volume, or that a trial could skip, and that still decides the verdict."""

from collections import deque

import numpy as np
import polars as pl
import pytest
from manual_zoo import SECOND, bursty, charging, first_failure, noisy, usual, verdict_of
from workloads import MS, charge, evenly

import replay
from replay.outputs import output_files
from replay.testing import ManualTimer

pytestmark = pytest.mark.slow
CALM = bursty(300, rate=10, bursts=())
BURSTY = bursty(300)


def light(call):
    return MS + 5000 * call.rows


@pytest.mark.parametrize("row_ns", [300_000, 3_000_000])
@pytest.mark.parametrize("has_own_step", [True, False])
def test_a_handler_for_few_rows_sets_the_headroom(has_own_step, row_ns):
    timer, rows = ManualTimer(), CALM.with_columns(IsBlock=pl.int_range(pl.len()) % 700 == 400)

    def query(sim):
        table = charge(sim.add_table(rows), timer, MS, 1000)
        (table.where("IsBlock") if has_own_step else table).subscribe(
            lambda batch: timer.advance(row_ns * batch["IsBlock"].sum())
        )

    verdict = replay.capacity(query, timer=timer)
    assert 0.85 < verdict.headroom * row_ns / SECOND < 1 and not verdict.headroom_is_lower_bound


@pytest.mark.parametrize(("spread", "least"), [(0, 0.8), (0.1, 0.1)])
def test_a_slight_refit_on_all_rows_sets_the_headroom(spread, least):
    verdict = verdict_of(
        CALM, noisy(lambda call: light(call) + 100 * call.rows_before * call.crosses(70 * SECOND), spread)
    )
    rows_before = (CALM["Timestamp"].dt.epoch("s") < 280).sum()
    assert least < verdict.headroom * 100 * rows_before / SECOND < 1


@pytest.mark.parametrize(("start", "end", "row_ns"), [(135, 155, 3 * MS), (210, 240, 2 * MS)])
def test_rows_that_are_dear_for_a_while_set_the_headroom(start, end, row_ns):
    def cost(call):
        return usual(call) + row_ns * call.times.is_between(start * SECOND, end * SECOND).sum()

    headroom = verdict_of(BURSTY, cost).headroom
    assert first_failure(BURSTY, cost, volume=0.9 * headroom) is None
    assert first_failure(BURSTY, cost, volume=1.2 * headroom) is not None


def test_noise_is_not_rare_work():
    hiccups = np.random.default_rng(2)
    cost = noisy(lambda call: usual(call) + hiccups.exponential(5 * MS) * (hiccups.random() < 0.02), 0.05)
    verdict = verdict_of(BURSTY, cost)
    assert verdict.headroom == pytest.approx(36, rel=0.1) and not verdict.headroom_is_lower_bound


def test_what_cold_caches_could_explain_is_not_rare_work():
    timer, last_call = ManualTimer(), [0]

    def cost(call):
        """Now and then slower after more rows, but never by more than it is after a sleep."""
        has_slept, last_call[0] = timer.monotonic_ns() - last_call[0] > 50 * MS, timer.monotonic_ns()
        return min(400_000, 400_000 * has_slept + 40 * call.rows_before * call.crosses(70 * SECOND))

    def query(sim):
        charge(charging(CALM, cost, timer)(sim), timer, 0, 50_000)

    verdict = replay.capacity(query, "200ms", "10s", timer=timer)
    assert verdict.headroom > 300 and not verdict.headroom_is_lower_bound


@pytest.mark.parametrize("seed", range(2))
def test_a_sinks_flushes_do_not_follow_the_history(seed, monkeypatch, tmp_path):
    timer, rng = ManualTimer(), np.random.default_rng(seed)
    monkeypatch.setattr(output_files, "_BUFFERED_ROWS", 1000)
    monkeypatch.setattr(
        output_files.CsvFile, "_write", lambda _, file, rows: timer.advance(120_000 * len(rows) * rng.lognormal(0, 0.1))
    )
    rows = bursty(600, rate=20, bursts=(), seed=seed)
    verdict = replay.capacity(lambda sim: sim.add_table(rows).write_csv(tmp_path / "rows.csv"), timer=timer)
    assert 0.7 < verdict.headroom * 20 * 120_000 / SECOND < 1  # the share of its time that the sink is busy


def test_a_refit_with_a_fixed_part_still_follows_the_volume():
    def cost(call):
        return light(call) + (50 * MS + 300 * call.rows_before) * call.crosses(70 * SECOND)

    assert 700 < verdict_of(CALM, cost).headroom < 950 * MS / (300 * 2800)


def test_a_slight_refit_on_a_count_of_rows_is_seen():
    def cost(call):
        return light(call) + 1000 * call.rows_before * (call.rows_before % 2000 + call.rows >= 2000)

    headroom = verdict_of(CALM, cost).headroom
    assert headroom > 30 and first_failure(CALM, cost, volume=headroom) is None


@pytest.mark.parametrize(("row_ns", "keeps_up"), [(150_000, False), (50_000, True)])
def test_a_refit_on_a_count_of_calls_is_met_with_the_whole_history(row_ns, keeps_up):
    rows = bursty(900, rate=8)

    def cost(call):
        return 8 * MS + usual(call) + row_ns * call.rows_before * (call.calls_before % 100 == 99)

    verdict = verdict_of(rows, cost)
    assert verdict.keeps_up is keeps_up and verdict.coverage < 0.5
    assert 0 < verdict.headroom < SECOND / (row_ns * len(rows))


def last_30_seconds(row_ns):
    """The cost of a pass over the rows of a window, in each call."""
    window = deque()

    def cost(call):
        if not call.calls_before:
            window.clear()
        window.append(call.times.to_numpy())
        while window[0][-1] < call.time - 30 * SECOND:
            window.popleft()
        rows = sum(map(len, window)) - window[0].searchsorted(call.time - 30 * SECOND)
        return usual(call) + row_ns(call) * rows

    return cost


@pytest.mark.parametrize("row_ns", [lambda call: 300 * call.rows, lambda call: 20_000], ids=["each row", "each call"])
def test_a_window_is_full_when_a_stretch_begins(row_ns):
    cost = last_30_seconds(row_ns)
    verdict = verdict_of(BURSTY, cost)
    assert first_failure(BURSTY, cost, volume=0.9 * verdict.headroom) is None
    too_high = verdict.headroom * (3 if verdict.headroom_is_lower_bound else 1.2)
    assert first_failure(BURSTY, cost, volume=too_high) is not None


def test_a_window_that_fills_is_not_growth():
    verdict = verdict_of(bursty(3000, rate=8), last_30_seconds(lambda call: 100_000))
    assert verdict.keeps_up and "grows" not in str(verdict)


def test_a_volume_that_only_just_passed_is_no_lower_bound(monkeypatch):
    monkeypatch.setattr("replay.trials.budget._MOST_BATCH_BYTES", 8 * 1000)
    rows, cost = evenly(20, 10 * SECOND), lambda call: 890_000 * call.rows
    verdict = verdict_of(rows, cost)
    assert verdict.trials["Passed"][verdict.trials["Speed"] == 1].all() and verdict.trials["Volume"].max() > 990
    assert verdict.headroom_is_lower_bound and verdict.headroom == pytest.approx(810, rel=0.02)


@pytest.mark.parametrize("time_limit", ["4s", "8s"])
def test_a_volume_whose_trial_does_not_fit_gives_way_to_a_lower_one(time_limit):
    verdict = verdict_of(evenly(60_000, 5 * MS), usual, time_limit=time_limit)
    assert 100 < verdict.headroom < 163 and verdict.headroom_is_lower_bound
    assert "held on all of it" not in str(verdict)


def every_minute(sim, table, work):
    def tick(ctx):
        work()
        ctx.call_at(ctx.now + 60 * SECOND, tick)

    first_row = sim.add_table(table.head(1), volume=1)
    replay.process({first_row: lambda row, ctx: ctx.call_at(60 * SECOND, tick)}, outputs={})


def test_a_steady_timer_through_a_day_leaves_time_for_the_search():
    timer, rows = ManualTimer(), bursty(23_400, rate=1)

    def query(sim):
        charge(sim.add_table(rows), timer, 2 * MS, 30_000)
        every_minute(sim, rows, lambda: timer.advance(20 * MS))

    verdict = replay.capacity(query, timer=timer)
    assert verdict.keeps_up and 25 < verdict.headroom < 37 and "no room to look" in str(verdict)
    assert timer.monotonic_ns() < 60 * SECOND


def test_a_timer_that_reads_another_tables_rows_follows_their_volume():
    timer, rows = ManualTimer(), bursty(900, rate=8)

    def query(sim):
        sizes = []
        charge(sim.add_table(rows), timer, 2 * MS, 30_000).subscribe(lambda batch: sizes.append(len(batch)))
        every_minute(sim, rows, lambda: timer.advance(8000 * sum(sizes)))

    assert 5 < replay.capacity(query, timer=timer).headroom < SECOND / (8000 * 0.93 * len(rows))


def test_batches_between_stretches_stay_too_short_to_pass_for_stalls():
    timer, trials = ManualTimer(), []
    rows = bursty(3000, rate=100, bursts=[(0.1 + number / 200, 300) for number in range(12)])

    def query(sim):
        trials.append(costs := [])
        return charging(rows, lambda call: costs.append(5 * MS + 25_000 * call.rows) or costs[-1], timer)(sim)

    assert replay.capacity(query, timer=timer).keeps_up
    assert max(trials[0]) < 250 * MS
