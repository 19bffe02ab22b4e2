"""A file that defines `query(sim)`, run as a script would be."""

import runpy
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replay.cli.failures import Failure, located

if TYPE_CHECKING:
    from replay.simulation import AutoTuningSimulation

query_argument = click.argument(
    "file", metavar="QUERY.py", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
traceback_option = click.option("--traceback", is_flag=True, help="Show the whole traceback if the query fails.")


@contextmanager
def as_script(file: Path, *, traceback: bool, prints_json: bool) -> Iterator[None]:
    """The file can import its neighbours, its errors name its lines, and what it prints stays out of the JSON."""
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr) if prints_json else nullcontext():
            yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:  # an exit code of 0 would pass for a gate being met
        if traceback:
            sys.excepthook(type(error), error, error.__traceback__)
        raise located(error, file) from None
    finally:
        sys.path.remove(folder)


def query_of(file: Path, *outputs: Path | None) -> Callable[["AutoTuningSimulation"], object]:
    """The file is run afresh for each simulation, so that no trial inherits the globals of another.

    `outputs` are the command's own files, which must be none of the query's.
    """
    from replay.sources.paths import format_by_name

    if format_by_name(file):
        raise click.UsageError(
            f"{file} is named like data, but this command takes a Python file that defines query(sim). Call"
            f" sim.add_table in such a file, or write the rows out with: replay play {shlex.quote(str(file))}"
        )
    paths = [path.resolve() for path in outputs if path is not None]
    if len({file.resolve(), *paths}) <= len(paths):
        raise click.UsageError("The query, --stats and --report must be different files.")

    def build(sim: "AutoTuningSimulation") -> object:
        query = runpy.run_path(str(file), run_name="__query__").get("query")
        if not callable(query):
            raise Failure(f"{file} has no function query(sim). Define one that adds tables with sim.add_table.")
        tables = query(sim)
        if not sim.view.recordings:
            raise Failure(f"query(sim) in {file} added no table. Call sim.add_table in it.")
        for path in paths:
            sim.view.output_path(path)
        return tables

    return build
