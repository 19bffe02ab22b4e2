"""The command line. Commands import the library only when they run, so that `--help` is instant."""

import click

from replay.cli.capacity import capacity
from replay.cli.demo import demo
from replay.cli.failures import Commands
from replay.cli.play import play
from replay.cli.run import run


@click.group(
    "replay",
    cls=Commands,
    commands=[demo, capacity, run, play],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with: replay demo",
)
@click.version_option(package_name="table-replay", message="replay %(version)s")
def commands() -> None:
    """Replay historical tables as if they were live, and learn whether your query keeps up."""


def main() -> None:
    commands(prog_name="replay")
