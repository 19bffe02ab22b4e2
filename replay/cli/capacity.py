"""`replay capacity`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replay.cli import json_output, options
from replay.cli.failures import Exit, Failure
from replay.cli.query_files import as_script, query_argument, query_of, traceback_option

if TYPE_CHECKING:
    from replay.measure.verdict import Capacity


@click.command(
    epilog="Exit codes: 0 success, 1 failure, 2 wrong usage, 3 less headroom than --require-headroom, 4 the trials"
    " could not tell, 130 interrupted."
)
@query_argument
@options.max_lag_option
@options.time_limit_option
@options.positive_option("--require-headroom", "Fail unless the query keeps up with N times the recorded volume.")
@options.new_keys_option
@options.workers_option
@options.by_option
@options.duration_option("--target-cycle", None, "The time from one cycle to the next.  [default: 100ms]")
@options.start_option
@options.end_option
@options.history_option
@options.skip_gaps_option
@options.keep_rows_option
@options.memory_budget_option
@options.progress_option
@options.report_option
@click.option("--json", "as_json", is_flag=True, help="Print the verdict, its trials and the profile as JSON.")
@traceback_option
def capacity(
    file: Path, require_headroom: float | None, report: Path | None, as_json: bool, traceback: bool, **settings: Any
) -> None:
    """Measure whether a file's query(sim) keeps up with a live feed, and at how many times the volume.

    The file is run again for each trial, so its subscribers are called many times. Its sinks leave no files.
    """
    import replay

    options.require_both(settings["by"], settings["workers"])
    query = query_of(file, report)
    with as_script(file, traceback=traceback, prints_json=as_json):
        verdict = replay.capacity(query, **{name: value for name, value in settings.items() if value is not None})
    profile = [] if verdict.profile is None else json_output.records(verdict.profile)
    click.echo(
        json_output.dumps({"capacity": json_output.verdict_fields(verdict), "profile": profile}) if as_json else verdict
    )
    if verdict.was_interrupted:
        raise KeyboardInterrupt
    if report is not None:
        verdict.report(report)
    if require_headroom is not None and verdict.headroom < require_headroom:
        raise _shortfall(verdict, require_headroom)


def _shortfall(verdict: "Capacity", required: float) -> Failure:
    from replay.trials.search import RESOLUTION

    trials, volume = verdict.trials, f"{required:,.12g}× the recorded volume"
    failed = trials.query("Speed == 1 and Passed == False and Volume > @verdict.headroom")["Volume"]
    if verdict.keeps_up is not None and (failed <= required * RESOLUTION**2).any():
        return Failure(f"The query does not keep up with {volume}.", Exit.TOO_SLOW)
    remedy = verdict.reason or "The search ended first. Raise --time-limit, or require less."
    return Failure(f"The trials cannot tell whether the query keeps up with {volume}. {remedy}", Exit.NO_ESTIMATE)
