"""Each import below stands for a new process: the kernel is declared again, and finds what is on disk."""

import importlib
import sys

import pytest

from replay.engine import kernel_cache

KERNEL = """
from replay.engine.jit import INT, kernel
from cached_helper import SCALE, helper

@kernel((INT,))
def answer(x):
    return helper(x) * SCALE
"""
HELPER = """
from replay.engine.jit import inlined
from cached_constant import SCALE

@inlined
def helper(x):
    return x + {}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "cached_kernel.py").write_text(KERNEL)

    def load(added=1, scale=1):
        (tmp_path / "cached_helper.py").write_text(HELPER.format(added))
        (tmp_path / "cached_constant.py").write_text(f"SCALE = {scale}")
        kernel_cache._digest.cache_clear()
        importlib.invalidate_caches()
        answer = importlib.import_module("cached_kernel").answer
        for name in ("cached_kernel", "cached_helper", "cached_constant"):
            del sys.modules[name]
        return answer(10), "cached" if answer.stats.cache_hits else "compiled"

    return load


def test_a_change_in_another_file_reaches_the_kernel(load):
    assert load() == (11, "compiled")
    assert load() == (11, "cached")
    assert load(added=2) == (12, "compiled")
    assert load(added=2, scale=3) == (36, "compiled")


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_truncated_file_is_compiled_again(load, tmp_path, suffix, kept_bytes):
    load()
    (path,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert load() == (11, "compiled")
    assert load() == (11, "cached")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_compiling_is_announced_once_and_only_to_a_person(load, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    kernel_cache._say_compiling.cache_clear()
    load(), load(added=2)
    assert capsys.readouterr().err.count("is compiling") == is_terminal
    kernel_cache._say_compiling.cache_clear()
    load(added=2)
    assert not capsys.readouterr().err
