"""Ray is optional. These tests run whether or not it is installed."""

import subprocess
import sys
from types import SimpleNamespace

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


@pytest.mark.parametrize(("version", "remedy"), [((3, 14), "Install it with"), ((3, 15), "with Python 3.14")])
def test_without_ray_the_error_says_what_to_install(monkeypatch, version, remedy):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("replay.workers.local_ray.sys", SimpleNamespace(version_info=version))
    with pytest.raises(replay.SettingError, match=remedy + r".*table-replay\[ray\]"):
        replay.run_partitioned(lambda sim: sim.add_table(at(0, Sym=["A"])), "Sym", 2)
