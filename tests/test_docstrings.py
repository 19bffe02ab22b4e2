"""The examples in the package's docstrings, which are what a notebook user sees on Shift-Tab."""

import doctest
import importlib
import inspect
import pkgutil
import re

import polars as pl
import pytest
from crews import InProcess

import replay
from replay.engine.operators.process.context import Context, Timer
from replay.measure.summary import Summary


def docstrings_with_examples():
    names = [module.name for module in pkgutil.walk_packages(replay.__path__, "replay.")]
    modules = [replay, *(importlib.import_module(name) for name in names if not name.endswith("__main__"))]
    return [test for module in modules for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.mark.parametrize("docstring", docstrings_with_examples(), ids=lambda test: test.name)
def test_example_prints_what_it_shows(docstring, tmp_path, monkeypatch):
    if docstring.name.startswith("replay.workers."):
        pytest.importorskip("ray", reason="workers need the `ray` extra")
    if ".PartitionedRun" in docstring.name:  # the example of `run_partitioned` starts Ray, which takes seconds
        monkeypatch.setattr("replay.workers.run.ray_crew", InProcess)
    monkeypatch.chdir(tmp_path)
    # An example gets none of its module's imports, so that it also works when pasted into a notebook.
    own_name = {name: value for name, value in docstring.globs.items() if name in docstring.name.split(".")}
    docstring.globs = own_name | {"__name__": "__main__", "replay": replay, "pl": pl}
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(docstring, out=report.append).failed, "".join(report)


def public_objects():
    """The functions and classes that users import, and the methods and properties of those and of a handler's `ctx`."""
    for module in (replay, replay.plot, replay.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                yield pytest.param(value, id=f"{module.__name__}.{name}")
            if inspect.isclass(value):
                yield from public_members(value, f"{module.__name__}.{name}")
    for value in (Context, Timer, Summary):
        yield from public_members(value, value.__name__)


def public_members(value, name):
    for member_name, member in inspect.getmembers_static(value):
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if inspect.isfunction(member) and not member_name.startswith("_"):
            yield pytest.param(member, id=f"{name}.{member_name}")


def parameters_of(value):
    if value is replay.Table or (inspect.isclass(value) and issubclass(value, Exception)):
        return []  # users do not construct these
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


@pytest.mark.parametrize("value", list(public_objects()))
def test_a_public_name_explains_each_parameter_and_has_an_example(value):
    docstring = value.__doc__ or ""
    assert ">>> " in docstring
    # An entry of "Args:" starts its line, and may be shared, as in "start, end: ...".
    entries = re.findall(r"^ +((?:\*{0,2}\w+, )*\*{0,2}\w+): \S", docstring.split(">>> ")[0], re.MULTILINE)
    explained = re.findall(r"\w+", " ".join(entries))
    assert [name for name in parameters_of(value) if name not in explained] == []
