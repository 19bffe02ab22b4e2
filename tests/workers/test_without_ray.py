"""Ray is optional. These tests run whether or not it is installed."""

import subprocess
import sys

import pytest
from helpers import at

import replay


def test_one_process_imports_nothing_of_workers():
    script = (
        "import sys, replay, replay.cli; replay.capacity; sim = replay.AutoTuningSimulation();"
        " sim.add_table(replay.sample_market(quotes=9, trades=0)[0]); sim.run();"
        " sys.exit('ray' in sys.modules or 'replay.workers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(replay.SettingError, match=r"table-replay\[ray\]"):
        replay.run_partitioned(lambda sim: sim.add_table(at(0, Sym=["A"])), "Sym", 2)
