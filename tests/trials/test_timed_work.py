"""Work that the clock triggers, in cycles that have no rows."""

import pytest
from manual_zoo import SECOND
from workloads import MS, at_nanos

import replay
from replay.testing import ManualTimer

ROWS = at_nanos([number * SECOND // 2 for number in range(6000)])
DUE = 2000 * SECOND + 250 * MS
ROWS_BEFORE = 4001


def by_timer(sim, on_rows, work):
    waiting = [work]

    def on_row(row, ctx):
        on_rows(1)
        if waiting and ctx.now < DUE:
            ctx.call_at(DUE, lambda ctx, call: call(), waiting.pop())

    replay.process({sim.add_table(ROWS): on_row}, outputs={})


def by_time_table(sim, on_rows, work):
    sim.add_table(ROWS).subscribe(lambda batch: on_rows(len(batch)))
    sim.time_table(f"{DUE}ns").where("epochNanos(Timestamp) > 0").subscribe(lambda batch: work())


def verdict_of(trigger, work_ns, **options):
    """`work_ns` gives the timed work's cost from the number of rows so far."""
    timer = ManualTimer()

    def query(sim):
        seen = []

        def on_rows(rows):
            seen.append(rows)
            timer.advance(20_000 * rows)

        trigger(sim, on_rows, lambda: timer.advance(work_ns(sum(seen))))

    return replay.capacity(query, timer=timer, **options)


@pytest.mark.slow
@pytest.mark.parametrize("row_ns", [50_000, 6000, 1000])
@pytest.mark.parametrize("trigger", [by_timer, by_time_table])
def test_a_refit_on_all_rows_limits_the_headroom(trigger, row_ns):
    verdict, limit = verdict_of(trigger, lambda rows: row_ns * rows), SECOND / (row_ns * ROWS_BEFORE)
    assert verdict.keeps_up and limit / 5 < verdict.headroom < limit


@pytest.mark.parametrize("trigger", [by_timer, by_time_table])
def test_a_stall_that_fails_at_real_time_fails_at_every_volume(trigger):
    verdict = verdict_of(trigger, lambda rows: 1500 * MS, time_limit="10s")
    assert (verdict.keeps_up, verdict.headroom) == (False, 0) and not verdict.max_speed


def test_a_short_steady_timer_is_named_and_costs_no_headroom():
    verdict = verdict_of(by_timer, lambda rows: 200 * MS)
    assert verdict.bottleneck == "timers(on_row)" and verdict.headroom > 10_000


def test_a_process_without_timers_gets_no_note_on_them():
    def query(sim):
        replay.process({sim.add_table(ROWS.head(20)): lambda row, ctx: None}, outputs={})

    assert "No rows reached" not in str(replay.capacity(query, timer=ManualTimer(), time_limit="1s"))
