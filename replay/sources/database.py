"""A private DuckDB connection."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from replay.sources.scratch import scratch_folder

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "192MB",
    # Each thread needs its own share of the memory limit.
    "threads": 2,
}


@contextmanager
def database(*, on_disk: bool = False) -> Iterator[tuple["DuckDBPyConnection", Path]]:
    """A connection that stays within a memory limit and off the network, and its temporary folder."""
    import duckdb  # Slow to import, and most sources do not need it.

    with scratch_folder() as folder:
        file = str(Path(folder, "rows.duckdb")) if on_disk else ":memory:"
        with duckdb.connect(file, config={**_SETTINGS, "temp_directory": folder}) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection, Path(folder)
