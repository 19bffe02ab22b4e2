"""Tells whether a file has changed."""

from pathlib import Path


def stamp(path: Path) -> tuple[int, ...] | None:
    """Differs once the file is written to or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino
