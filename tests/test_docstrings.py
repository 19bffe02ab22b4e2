"""The examples in the package's docstrings, which are what a notebook user sees on Shift-Tab."""

import doctest
import importlib
import pkgutil

import polars as pl
import pytest

import replay


def docstrings_with_examples():
    names = [module.name for module in pkgutil.walk_packages(replay.__path__, "replay.")]
    modules = [replay, *(importlib.import_module(name) for name in names if not name.endswith("__main__"))]
    return [test for module in modules for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("docstring", docstrings_with_examples(), ids=lambda test: test.name)
def test_example_prints_what_it_shows(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An example gets none of its module's imports, so that it also works when pasted into a notebook.
    own_name = {name: value for name, value in docstring.globs.items() if name in docstring.name.split(".")}
    docstring.globs = own_name | {"__name__": "__main__", "replay": replay, "pl": pl}
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(docstring, out=report.append).failed, "".join(report)
