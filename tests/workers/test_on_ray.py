"""Real workers. Starting them is slow, so most tests share seven, on a cluster of two nodes."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext

import polars as pl
import psutil
import pytest
from crews import assert_as_one_process, partitioned
from helpers import at
from keyed_queries import random_case

import replay
from replay.testing import ManualTimer
from replay.workers import crew
from replay.workers.local_ray import NO_TPUS, kept_to_loopback

ray = pytest.importorskip("ray", reason="workers need the `ray` extra")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="Ray has no clusters on Windows")]
TRADES = at(0, 0, 1, 1, 2, 3, Sym=list("BACBAC"), Size=[1, 2, 3, 4, 5, 6])


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class TestCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def seven(cls):
        from ray.cluster_utils import Cluster

        with kept_to_loopback():
            node = {"num_cpus": 4, "resources": dict(NO_TPUS), "include_dashboard": False, "include_log_monitor": False}
            cluster = Cluster(initialize_head=True, head_node_args=node, shutdown_at_exit=False)
            try:
                cluster.add_node(**node)
                ray.init(cluster.address, logging_level="ERROR")
                with crew.ray_crew(7) as workers:
                    yield workers
                assert ray.is_initialized()  # the connection is the user's
                assert len(workers.processes) == 7
                assert not any(map(is_running, workers.processes))
            finally:
                ray.shutdown()
                cluster.shutdown()

    @pytest.fixture
    def hire(self, seven):
        return lambda workers: nullcontext(crew.RayCrew(ray, seven.actors[:workers]))

    @pytest.mark.parametrize("workers", [1, 2, 3, 7])
    def test_random_queries_give_the_answer_of_one_process(self, hire, workers):
        for seed in range(2):
            query, options, context = random_case(f"ray {workers} {seed}")
            assert_as_one_process(query, workers, hire=hire, context=context, **options)

    def test_the_workers_are_spread_over_both_nodes(self, hire):
        def query(sim):
            nodes = set()
            rows = sim.add_table(at(*range(7), Sym=range(7)))
            rows.subscribe(lambda batch: nodes.add(ray.get_runtime_context().get_node_id()))
            return nodes

        assert len(set.union(*partitioned(query, 7, hire=hire).result)) == 2

    def test_frames_of_each_library_reach_the_workers(self, hire):
        typed = TRADES.with_columns(
            pl.col("Sym").cast(pl.Enum(["C", "B", "A"])), Kind=pl.col("Sym").cast(pl.Categorical)
        )
        frames = [typed, typed.to_pandas(), typed.to_arrow(), typed.lazy(), typed.cast({"Size": pl.Int128})]
        assert_as_one_process(lambda sim: [sim.add_table(frame).last_by("Sym") for frame in frames], 2, hire=hire)

    def test_an_exception_has_its_type_its_cause_and_its_lines(self, hire, capsys):
        class Mistake(Exception):
            pass

        def check(batch):
            if 6 in batch["Size"]:
                print("about to fail")
                try:
                    {}["missing"]
                except KeyError as error:
                    raise Mistake("too large") from error

        with pytest.raises(Mistake, match=r"(?s)too large.*declared at .*subscribe\(check\).*On worker") as raised:
            partitioned(lambda sim: sim.add_table(TRADES).subscribe(check), hire=hire)
        text = "".join(traceback.format_exception(raised.value))
        assert '{}["missing"]\nKeyError' in text
        assert 'in check\n    raise Mistake("too large") from error' in text
        assert capsys.readouterr().out == "about to fail\n"
        in_notebook = pytest.importorskip("IPython.core.ultratb").VerboseTB(theme_name="nocolor")
        assert 'raise Mistake("too large")' in in_notebook.text(Mistake, raised.value, raised.tb)

    def test_each_worker_sends_to_a_command_of_its_own(self, hire, tmp_path):
        copy = "import os, sys\nfor row in sys.stdin: print(open(f'{sys.argv[1]}/{os.getpid()}', 'a').write(row))"
        run = partitioned(
            lambda sim: sim.add_table(TRADES).send_to([sys.executable, "-uc", copy, str(tmp_path)]), hire=hire
        )
        assert sorted(pl.read_ndjson(path)["Size"].to_list() for path in tmp_path.iterdir()) == [[1, 4], [2, 5], [3, 6]]
        assert "confirmed 6 of 6 rows" in str(run.summary())

    def test_a_coroutine_counts_until_it_has_returned(self, hire):
        async def slow(batch):
            import asyncio

            await asyncio.sleep(0.3 * (6 in batch["Size"]))

        run = partitioned(lambda sim: sim.add_table(TRADES).subscribe(slow), hire=hire, speed=100)
        assert run.summary().max_lag_nanos >= 0.3e9

    def test_capacity(self, hire, monkeypatch):
        monkeypatch.setattr(crew, "ray_crew", hire)
        timer = ManualTimer()

        def query(sim):
            sim.add_table(at(0, 0, 5, Sym=list("ABA"))).subscribe(lambda batch: timer.advance(1e8 * len(batch)))

        verdict = replay.capacity(query, by="Sym", workers=2, timer=timer)
        assert verdict.keeps_up
        assert 7 < verdict.headroom < 10

    def test_more_workers_than_cpus_are_refused(self, seven):
        with pytest.raises(replay.SettingError, match="has 8 for 9"):
            replay.run_partitioned(lambda sim: sim.add_table(TRADES), "Sym", 9)

    def test_a_worker_that_dies_ends_the_run_and_leaves_no_output(self, hire, tmp_path):
        """It must be the last to use the workers."""

        def query(sim):
            trades = sim.add_table(TRADES).write_parquet(tmp_path / "out")
            trades.where("Size == 6").subscribe(lambda batch: os._exit(1))

        with pytest.raises(replay.StateError, match=r"Worker \d died"):
            partitioned(query, hire=hire)
        assert list(tmp_path.iterdir()) == []


QUERY = """
import pathlib
import replay

def note(batch):
    pathlib.Path("running").touch()

def query(sim):
    trades = sim.add_table(replay.sample_market(quotes=0, trades=100_000)[1])
    return trades.subscribe(note).write_parquet("out")
"""


def test_a_ray_that_we_start_keeps_to_loopback_and_ctrl_c_leaves_nothing_behind(tmp_path):
    script = f"{QUERY}\nreplay.run_partitioned(query, by='Sym', workers=2, speed=1, start='2024-03-01 12:00')"
    driver = psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    try:
        while not (tmp_path / "running").exists():
            assert driver.poll() is None, driver.stderr.read()
            time.sleep(0.05)
        processes = [driver, *driver.children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 4
        for address in (ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        assert {process.nice() for process in processes} == {driver.nice()}
        # The dashboard's process is the one that reports usage, and that asks the clouds' metadata addresses.
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
        driver.send_signal(signal.SIGINT)
        assert driver.communicate(timeout=60)[1].splitlines()[-1] == "KeyboardInterrupt"
    finally:
        driver.kill() if driver.poll() is None else None
    assert not any(map(is_running, processes))
    assert [path.name for path in tmp_path.iterdir()] == ["running"]
