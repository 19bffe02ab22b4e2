import asyncio
import threading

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


def test_calls_overlap_and_the_run_waits_for_the_last():
    started, returned = [], []

    async def handle(batch):
        started.append(batch["N"][0])
        while len(started) < 2:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)
        returned.extend(batch["N"])

    sim = stepping()
    sim.add_table(counting(4)).subscribe(handle, timeout="10s")
    sim.run()
    assert started == [0, 2, 3] and sorted(returned) == [0, 1, 2, 3]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_call_that_fails_gets_its_batch_again(fault):
    is_broken, seen = True, []

    async def handle(batch):
        if is_broken and 3 in batch["N"]:
            await asyncio.sleep(99 if fault == "hangs" else 0)
            raise KeyError("down")
        seen.extend(batch["N"])

    sim = stepping()
    sim.add_table(counting(6)).subscribe(handle, timeout="1s" if fault == "hangs" else "30s")
    with pytest.raises(KeyError if fault == "raises" else replay.OutputError, match="rows sent were confirmed"):
        sim.run()
    is_broken = False
    assert sim.run().state == "complete" and sorted(seen) == list(range(6))


def test_a_call_can_stop_the_run():
    async def handle(batch):
        sim.stop()

    sim = stepping()
    sim.add_table(counting(1000)).subscribe(handle)
    assert sim.run().state == "stopped"


def test_an_awaitable_from_a_plain_function_is_awaited_in_the_cycle():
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


@pytest.mark.parametrize("delay", [0, 0.2], ids=["before the next run", "during it"])
def test_a_call_that_blocks_past_the_timeout_and_then_returns_is_not_made_again(delay):
    may_return, seen = threading.Event(), []

    async def handle(batch):
        may_return.wait(60)
        seen.extend(batch["N"])

    sim = stepping()
    sim.add_table(counting(6)).subscribe(handle, timeout="200ms")
    with pytest.raises(replay.OutputError, match="confirmed nothing"):
        sim.run()
    sim._query.senders[0].sender.timeout_ns = 60 * 10**9
    threading.Timer(delay, may_return.set).start() if delay else may_return.set()
    assert "confirmed 6 of 6" in sim.run().summary().notes[0] and seen == list(range(6))
