"""`replay run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replay.cli import json_output, options
from replay.cli.failures import Exit, Failure
from replay.cli.query_files import as_script, query_argument, query_of, traceback_option

if TYPE_CHECKING:
    from replay.measure.verdict import Capacity
    from replay.workers.run import PartitionedRun


@click.command(
    epilog="Exit codes: 0 success, 1 failure, 2 wrong usage, 3 slower than --require-speed, 4 the trials"
    " could not tell, 130 interrupted."
)
@query_argument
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
@options.positive_option("--speed", "Pace the clock at N times real time instead of tuning.")
@options.start_option
@options.end_option
@options.volume_option
@options.new_keys_option
@options.workers_option
@options.by_option
@options.history_option
@options.skip_gaps_option
@options.keep_rows_option
@options.memory_budget_option
@options.progress_option
@options.max_lag_option
@options.positive_option("--require-speed", "Then fail unless a trial at N times real time keeps up.")
@options.time_limit_option
@options.output_option("--stats", "Write one row per cycle: as CSV if FILE ends in .csv, otherwise as Parquet.")
@options.report_option
@click.option("--json", "as_json", is_flag=True, help="Print the summary, verdict and profile as JSON.")
@traceback_option
def run(
    file: Path,
    by: str | None,
    workers: int | None,
    max_lag: str,
    time_limit: str,
    require_speed: float | None,
    stats: Path | None,
    report: Path | None,
    as_json: bool,
    traceback: bool,
    **settings: Any,
) -> None:
    """Run a file's query(sim), and forecast whether it keeps up.

    \b
    The file defines one function, which adds tables and builds on them:
        def query(sim):
            trades = sim.add_table("trades.parquet")
            trades.bars("1m", ["Volume=sum(Size)"], "Sym")
    """
    import replay
    from replay.simulation import AutoTuningSimulation

    options.require_both(by, workers)
    query, sim, gate = query_of(file, stats, report), AutoTuningSimulation(**settings), None
    held: list[object] = []  # a table keeps its rows only while it is held, and that work must count
    measured: AutoTuningSimulation | PartitionedRun = sim
    with as_script(file, traceback=traceback, prints_json=as_json):
        if by is not None and workers is not None:
            measured = replay.run_partitioned(lambda each: held.append(query(each)), by, workers, **settings)
            sim = measured.simulation
        else:
            held.append(query(sim))
            try:
                sim.run()
            except KeyboardInterrupt:
                click.echo(sim.summary(), err=True)
                raise
    forecast = sim.capacity(max_lag)
    if not as_json:
        click.echo(f"{sim.summary()}\n\n{forecast}")
    if stats is not None:  # after the run, since a live sink would add to the time between cycles
        table = sim.get_statistics_table()
        (table.write_csv if stats.suffix.lower() == ".csv" else table.write_parquet)(stats)
    if report is not None:
        sim.report(report, verdict=forecast)
    if require_speed is not None:
        from replay.measure.costs import Load
        from replay.trials.capacity import judge

        del settings["speed"]
        with as_script(file, traceback=traceback, prints_json=as_json):
            load = Load(require_speed, settings.pop("volume"))
            gate = judge(query, load, max_lag, time_limit, by=by, workers=workers, **settings)
    if as_json:
        result: dict[str, object] = {
            "summary": json_output.fields(sim.summary()),
            "capacity": json_output.verdict_fields(forecast),
            "profile": json_output.records(measured.profile()),
            "gate": gate and {"passed": gate.keeps_up, "trials": json_output.records(gate.trials), "notes": gate.notes},
        }
        click.echo(json_output.dumps(result))
    if gate is not None:
        _require(gate, f"{require_speed:,.12g}× real time", is_quiet=as_json)


def _require(gate: "Capacity", speed: str, *, is_quiet: bool) -> None:
    from replay.measure.wording import format_moment

    if gate.was_interrupted:
        raise KeyboardInterrupt
    notes = " ".join(gate.notes)
    if gate.keeps_up is None:
        raise Failure(f"The trials cannot tell whether the query sustains {speed}. {gate.reason}", Exit.NO_ESTIMATE)
    if gate.fails_at is not None:
        when = format_moment(gate.fails_at)
        raise Failure(f"The query does not sustain {speed}: it falls behind at {when}. {notes}", Exit.TOO_SLOW)
    if not is_quiet:
        click.echo(f"\nMeasured: the query sustains {speed}. {notes}")
