"""The hidden file beside a target that rows go to until it is whole."""

import os
import shutil
import sys
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from replay.errors import OutputError

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".replay.partial"
_LONGEST_STEM = 40
"""Of the target's name, so that the whole stays within any file system's limit."""


def target_path(name: str | os.PathLike[str]) -> Path:
    """The full path of a file that a partial one may replace."""
    if not isinstance(name, str | os.PathLike):
        raise OutputError(f"Expected the path of a file to write, but got {name!r}.")
    if os.path.exists(given := Path(name).expanduser()) and not (given.is_file() or given.is_dir()):
        raise OutputError(
            f"{name} is a pipe or a device, which a finished file would replace. Name a regular file, or write to"
            " it from a subscriber."
        )
    return given.resolve()


class PartialFile:
    """Its process holds a lock on it, so one that has no lock was left by a process that was killed."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._path = target.with_name(f".{target.name[:_LONGEST_STEM]}.{uuid.uuid4().hex[:8]}{_SUFFIX}")
        mode = 0o600 if target.exists() else 0o666  # nobody may read here what they cannot read in the target
        self.file: BinaryIO = open(self._path, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        with suppress(OSError):  # on a file system with no locks, nobody else can take one either
            _lock(self.file.fileno())
        _open_files.add(self.file)

    def move_to(self, destination: Path) -> None:
        """Give the whole file its name, and the permissions of the target that it replaces or stands beside."""
        self.file.flush()
        os.fsync(self.file.fileno())
        if sys.platform == "win32":
            self.file.close()  # an open file cannot be renamed there
        elif self._target.exists():
            with suppress(PermissionError):
                os.chown(self._path, -1, self._target.stat().st_gid)
        if self._target.exists():
            shutil.copymode(self._target, self._path)
        self._path.replace(destination)
        self.file.close()

    def discard(self) -> None:
        with suppress(OSError):  # it cannot be flushed to a full disk
            self.file.close()
        self._path.unlink(missing_ok=True)


def _lock(descriptor: int) -> None:
    """Windows needs none, as it refuses to remove a file that is open."""
    if sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def clear_leftovers(folder: Path) -> None:
    """Remove the partial files of processes that were killed."""
    own = {Path(file.name) for file in list(_open_files)}  # on NFS, a lock does not keep out its own process
    for path in set(folder.glob(f".*{_SUFFIX}")) - own:
        with suppress(OSError):
            if path.is_file() and path.stat().st_size:  # an empty one may be about to get its lock
                with path.open("r+b") as file:
                    _lock(file.fileno())
                path.unlink()


_open_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _disconnect_after_fork() -> None:
    """A child would flush its copies of the buffers into the parent's files when it ends, and hold their locks."""
    for file in _open_files:
        if not file.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_after_fork)
