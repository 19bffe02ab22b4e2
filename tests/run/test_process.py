"""A run and the process around it: other runs, signal handlers and forks."""

import gc
import subprocess
import sys
import threading

import pytest
from helpers import at, counting, stepping

import replay
from replay.run.process import is_any_simulation_running

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and sigaction")


def endless():
    sim = replay.AutoTuningSimulation(speed=1, target_cycle="5ms")
    return sim, sim.add_table(at(0, 3600))


def printed(program, folder):
    ended = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.splitlines()


def test_a_measurement_beside_another_run_says_so():
    def measured():
        sim = stepping()
        sim.add_table(counting(3))
        return sim.run().summary()

    other, _ = endless()
    other.start().pause()
    assert not is_any_simulation_running()
    assert not measured().ran_beside_another
    other.resume()
    assert is_any_simulation_running()
    assert "Another simulation was running" in str(measured())
    assert other.stop().summary().ran_beside_another
    assert not is_any_simulation_running()


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("control", ["start", "watch"])
def test_a_run_stops_once_nothing_refers_to_it(control, is_paused, tmp_path, caplog):
    (tmp_path / "out.csv").write_text("earlier")
    sim, table = endless()
    table.write_csv(tmp_path / "out.csv")
    before = set(threading.enumerate())
    getattr(sim, control)()
    [thread] = set(threading.enumerate()) - before
    if is_paused:
        sim.pause()
    del sim
    gc.collect()
    thread.join(0.06)
    assert thread.is_alive()
    del table
    while thread.is_alive():
        gc.collect()
        thread.join(0.1)
    assert "nothing refers to" in caplog.text
    assert (tmp_path / "out.csv").read_text() == "earlier"


@on_linux
def test_the_native_handler_of_ctrl_c_is_away_during_a_run_and_back_after_it(tmp_path):
    program = """
import ctypes, signal, polars as pl, replay
ctypes.pythonapi.PyOS_getsig.restype = ctypes.c_void_p
handler = lambda: ctypes.pythonapi.PyOS_getsig(signal.SIGINT)
polars_own = handler()

def built(**options):
    sim = replay.AutoTuningSimulation(**options)
    sim.add_table(replay.sample_market(50, 0)[0]).subscribe(lambda _: during.add(handler()))
    return sim

during = set()
for drive in (
    lambda: built().run(),
    lambda: built().step(),
    lambda: [built().run() for _ in built(min_step="24h").cycles()],
    lambda: built().start().wait(),
    lambda: built(speed=1).start().pause().resume().stop(),
):
    drive()
    print(handler() == polars_own)
print(polars_own not in during)
sim = built(speed=1).start()
signal.signal(signal.SIGINT, signal.SIG_IGN)
sim.stop()
print(handler() == signal.SIG_IGN)
"""
    assert printed(program, tmp_path) == ["True"] * 7


@on_linux
def test_forked_workers_work_or_say_to_use_spawn(tmp_path):
    program = """
import multiprocessing, replay

def work(rows):
    try:
        sim = replay.AutoTuningSimulation()
    except replay.StateError as error:
        return "spawn" in str(error)
    table = sim.add_table(replay.sample_market(rows, 0)[0]).where("Bid > 0").last_by("Sym").agg_by("N=count()")
    return sim.run().summary().rows

for prepare in (replay.AutoTuningSimulation, lambda: work(10)):
    prepare()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map_async(work, [100, 200]).get(30))
"""
    assert printed(program, tmp_path) == ["[100, 200]", "[True, True]"]


@on_linux
def test_a_forked_child_that_exits_leaves_the_files_alone(tmp_path):
    program = """
import os, sys, warnings, polars as pl, replay
warnings.simplefilter("ignore", DeprecationWarning)
rows = replay.sample_market(300_000, 0)[0]
sim = replay.AutoTuningSimulation(min_step="3h", memory_budget=0)
table = sim.add_table(rows).update("Bid=Bid*1").write_parquet("out.parquet").write_csv("out.csv")
table.subscribe(lambda _: os.wait() if os.fork() else sys.exit(0))
sim.run()
print(pl.read_parquet("out.parquet").equals(rows), pl.read_csv("out.csv").height, table.to_polars().equals(rows))
print(*sorted(os.listdir()))
"""
    assert printed(program, tmp_path) == ["True 300000 True", "out.csv out.parquet"]


def test_the_statistics_have_the_schema_that_they_declare():
    sim = stepping()
    sim.add_table(counting(2))
    assert sim.get_statistics_table().schema == sim.run().view.log.frame(0, 1).schema
