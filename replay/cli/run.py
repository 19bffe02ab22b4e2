"""`replay run`."""

import dataclasses
import json
import math
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replay.cli import options
from replay.cli.failures import Exit, Failure, located

if TYPE_CHECKING:
    from replay.measure.verdict import Capacity
    from replay.simulation import AutoTuningSimulation


@click.command(
    epilog="Exit codes: 0 success, 1 failure, 2 wrong usage, 3 slower than --require-speed, 4 the run cannot"
    " tell whether it is, 130 interrupted."
)
@click.argument("file", metavar="QUERY.py", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.duration_option("--target-cycle", "100ms", "The wall time that one cycle should take.")
@options.duration_option("--min-step", None, "The least data time in one cycle.  [default: 1ms]")
@options.duration_option("--max-step", None, "The most data time in one cycle.  [default: 1h]")
@click.option(
    "--tuning",
    type=click.Choice(["lookahead", "ratio", "event"]),
    default="lookahead",
    show_default=True,
    help="The rule that picks each step.",
)
@options.speed_option("--speed", "Pace the clock at N times real time instead of tuning.")
@options.start_option
@options.end_option
@click.option("--history/--no-history", default=True, show_default=True, help="Load the rows before --start.")
@options.skip_gaps_option
@click.option("--keep-rows", type=click.IntRange(min=0), metavar="N", help="Keep only each table's last N rows.")
@click.option("--memory-budget", type=click.IntRange(min=0), metavar="BYTES", help="Spill results beyond this to disk.")
@options.progress_option
@options.duration_option("--max-lag", "1s", "The lag that still counts as keeping up.")
@options.speed_option("--require-speed", "Fail unless the query sustains N times real time.")
@options.output_option("--stats", "Write one row per cycle: as CSV if FILE ends in .csv, otherwise as Parquet.")
@options.report_option
@click.option("--json", "as_json", is_flag=True, help="Print the summary, verdict and profile as JSON.")
@click.option("--traceback", is_flag=True, help="Show the whole traceback if the query fails.")
def run(
    file: Path,
    max_lag: str,
    require_speed: float | None,
    stats: Path | None,
    report: Path | None,
    as_json: bool,
    traceback: bool,
    **settings: Any,
) -> None:
    """Run a file's query(sim), and say whether it keeps up.

    \b
    The file defines one function, which adds tables and builds on them:
        def query(sim):
            trades = sim.add_table("trades.parquet")
            trades.bars("1m", ["Volume=sum(Size)"], "Sym")
    """
    from replay.simulation import AutoTuningSimulation

    outputs = [path.resolve() for path in (stats, report) if path is not None]
    if len({file.resolve(), *outputs}) <= len(outputs):
        raise click.UsageError("The query, --stats and --report must be different files.")
    sim = AutoTuningSimulation(**settings)
    # What the query prints must not get into the JSON.
    with redirect_stdout(sys.stderr) if as_json else nullcontext(), _as_script(file, traceback):
        _held = _build(sim, file)  # a table keeps its rows only while it is held, and that work must count
        for output in outputs:
            sim.view.output_path(output)  # refuses the query's own sources and sinks
        try:
            sim.run()
        except KeyboardInterrupt:
            click.echo(sim.summary(), err=True)
            raise
    capacity = sim.capacity(max_lag)
    click.echo(_as_json(sim, capacity) if as_json else f"{sim.summary()}\n\n{capacity}")
    if stats is not None:  # after the run, since a live sink would add to the time between cycles
        table = sim.get_statistics_table()
        (table.write_csv if stats.suffix.lower() == ".csv" else table.write_parquet)(stats)
    if report is not None:
        sim.report(report, max_lag=max_lag)
    if require_speed is not None:
        _require(capacity, require_speed)


@contextmanager
def _as_script(file: Path, traceback: bool) -> Iterator[None]:
    """The file can import its neighbours, and its errors name its lines."""
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:  # an exit code of 0 would pass for --require-speed being met
        if traceback:
            sys.excepthook(type(error), error, error.__traceback__)
        raise located(error, file) from None
    finally:
        sys.path.remove(folder)


def _build(sim: "AutoTuningSimulation", file: Path) -> object:
    query = runpy.run_path(str(file), run_name="__query__").get("query")
    if not callable(query):
        raise Failure(f"{file} has no function query(sim). Define one that adds tables with sim.add_table.")
    tables = query(sim)
    if not sim.view.recordings:
        raise Failure(f"query(sim) in {file} added no table. Call sim.add_table in it.")
    return tables


def _as_json(sim: "AutoTuningSimulation", capacity: "Capacity") -> str:
    def plain(value: object) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return value.isoformat() if hasattr(value, "isoformat") else value

    def fields(record: Any) -> dict[str, object]:
        return {name: plain(value) for name, value in dataclasses.asdict(record).items()}

    verdict = {"unlimited": capacity.max_speed == math.inf, "verdict": str(capacity)}
    result = {
        "summary": fields(sim.summary()),
        "capacity": fields(capacity) | verdict,
        "profile": json.loads(sim.profile().to_json(orient="records")),
    }
    return json.dumps(result, indent=2, allow_nan=False)


def _require(capacity: "Capacity", speed: float) -> None:
    sustains = capacity.sustains(speed)
    if sustains is None:
        raise Failure(
            f"This run cannot tell whether the query sustains {speed:,.12g}×. {capacity.reason}", Exit.NO_ESTIMATE
        )
    if not sustains:
        raise Failure(f"The query does not sustain {speed:,.12g}× real time.", Exit.TOO_SLOW)
