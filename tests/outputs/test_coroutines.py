import asyncio

import pytest
from helpers import counting, stepping

import replay


def replayed_into_a_coroutine():
    seen, loops = [], set()

    async def handle(batch):
        await asyncio.sleep(0)
        seen.extend(batch["N"])
        loops.add(asyncio.get_running_loop())

    sim = stepping()
    sim.add_table(counting(5)).subscribe(handle)
    sim.run()
    return seen, len(loops)


def test_a_coroutine_gets_every_row_on_one_loop():
    assert replayed_into_a_coroutine() == ([0, 1, 2, 3, 4], 1)


def test_it_is_awaited_inside_a_running_loop_too():
    async def cell():
        return replayed_into_a_coroutine()

    assert asyncio.run(cell()) == ([0, 1, 2, 3, 4], 1)


def test_its_time_is_the_cycles_and_its_error_the_runs():
    timer = replay.testing.ManualTimer()

    async def handle(batch):
        timer.advance(7)
        return 1 / (3 - batch["N"][-1])

    sim = stepping(timer=timer)
    sim.add_table(counting(5)).subscribe(lambda batch: handle(batch))
    with pytest.raises(ZeroDivisionError):
        sim.run()
    assert sim.statistics["CycleNanos"].tolist() == [7, 7, 7]


def test_map_batches_awaits_its_function():
    async def doubled(batch):
        return batch.with_columns(batch["N"] * 2)

    sim = stepping()
    table = sim.add_table(counting(3)).map_batches(doubled)
    sim.run()
    assert table["N"].to_list() == [0, 2, 4]


def test_a_generator_function_is_refused():
    def handle(batch):
        yield batch

    with pytest.raises(replay.QueryError, match="handle has a yield"):
        stepping().add_table(counting(3)).subscribe(handle)
