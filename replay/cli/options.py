"""Kinds of value, and flags that several commands share."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from replay.errors import SettingError

type Option = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Count(click.IntRange):
    """click would say that a value is "not a valid integer range"."""

    def __init__(self, unit: str, least: int) -> None:
        super().__init__(min=least)
        self.name = f"whole number of {unit}"


def _positive(ctx: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter(f"{value:g} is not a positive number.")
    return value


def _duration(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    from replay.run.settings import positive_duration

    try:
        if value is not None:
            positive_duration(value, parameter.opts[0])
    except SettingError as error:
        raise click.UsageError(str(error), ctx) from None
    return value


def _writable(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Checked first, so that a long run is not lost to a mistyped folder."""
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is not a folder that can be written to.")
    return path


def positive_option(flag: str, help: str, **more: Any) -> Option:
    return click.option(flag, type=float, metavar="N", callback=_positive, help=help, **more)


def duration_option(flag: str, default: str | None, help: str) -> Option:
    return click.option(flag, metavar="DURATION", default=default, show_default=True, callback=_duration, help=help)


def output_option(flag: str, help: str) -> Option:
    return click.option(flag, type=click.Path(dir_okay=False, path_type=Path), callback=_writable, help=help)


start_option = click.option("--start", metavar="TIME", help="The first time to replay, such as '2024-03-01 09:30'.")
end_option = click.option("--end", metavar="TIME", help="The last time to replay.")
skip_gaps_option = click.option("--skip-gaps", is_flag=True, help="Jump over stretches with no rows.")
progress_option = click.option(
    "--progress/--no-progress", default=None, help="Show a progress bar.  [default: in a terminal]"
)
report_option = output_option("--report", "Write the verdict, plots and profile as one HTML page.")
history_option = click.option(
    "--history/--no-history", default=True, show_default=True, help="Load the rows before --start."
)
keep_rows_option = click.option(
    "--keep-rows", type=_Count("rows", 0), metavar="N", help="Keep only each table's last N rows."
)
memory_budget_option = click.option(
    "--memory-budget", type=_Count("bytes", 0), metavar="BYTES", help="Spill results beyond this to disk."
)
max_lag_option = duration_option("--max-lag", "1s", "The lag that still counts as keeping up.")
time_limit_option = duration_option("--time-limit", "60s", "How long the trials may take.")
volume_option = positive_option("--volume", "Release every row N times, or a share of them.", default=1)
new_keys_option = click.option(
    "--new-keys", metavar="A,B", help="Columns in which each copy of a row gets values of its own."
)
workers_option = click.option(
    "--workers", type=_Count("workers", 1), metavar="N", help="Share the rows out among N processes. Needs --by."
)
by_option = click.option("--by", metavar="COLUMN", help="The key that the workers share the rows out by.")


def require_both(by: str | None, workers: int | None) -> None:
    if (by is None) != (workers is None):
        raise click.UsageError("--workers and --by go together, as in --workers 4 --by Sym.")
