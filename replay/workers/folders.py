"""A sink of a partitioned run is a folder with a file from each worker. It appears whole, or not at all."""

import glob
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from replay.errors import OutputError
from replay.outputs.outlets import Outlet
from replay.outputs.partial_files import PartialFile, clear_leftovers
from replay.outputs.sinks import Sink

_PART = re.compile(r"part-\d+\.(parquet|csv(\.gz|\.zst)?)")
_SUFFIX, _LONGEST_STEM = ".replay.parts", 40


@dataclass(frozen=True)
class Parts:
    """Where the files of one run go until it has finished: a hidden folder beside each target."""

    workers: int
    run: str | None
    """Tells the run's folders from any other's. It is None in a trial, which leaves no files."""

    def folder(self, target: Path) -> Path:
        name = uuid.uuid5(uuid.NAMESPACE_URL, f"{self.run}/{target.name}").hex[:12]
        return target.with_name(f".{target.name[:_LONGEST_STEM]}.{name}{_SUFFIX}")

    def file(self, worker: int, target: Path, suffix: str) -> Path:
        if suffix == ".csv" and target.suffix.lower() in (".gz", ".zst"):
            suffix += target.suffix.lower()
        folder = self.folder(target)
        if self.run is None:
            return folder.with_name(folder.name + suffix)
        if not folder.is_dir():
            raise OutputError(
                f"Worker {worker} cannot see the folder of {target}. Write to a file system that every machine"
                " of the cluster has at the same path."
            )
        return folder / f"part-{worker:0{len(str(self.workers - 1))}}{suffix}"


class Folders:
    """The driver's side: it makes the hidden folders, and gives them their targets' names."""

    def __init__(self, workers: int, *, are_kept: bool) -> None:
        self.parts = Parts(workers, uuid.uuid4().hex if are_kept else None)
        self._locks: dict[Path, PartialFile | None] = {}
        """For each target, a file whose lock tells other runs that its hidden folder is in use."""

    def add(self, target: Path, suffix: str) -> Path:
        """Returns the file that the driver writes, if the table is one of the statistics."""
        if target in self._locks:
            raise OutputError(f"{target} is being written by another sink of this simulation. Choose another name.")
        for other in self._locks:
            if other in target.parents or target in other.parents:
                raise OutputError(
                    f"With workers, a sink replaces a whole folder, so {other} and {target} cannot be one inside the"
                    " other. Put them side by side."
                )
        _require_replaceable(target)
        self._locks[target] = None
        if self.parts.run is not None:
            _clear_leftovers(target)
            try:
                self.parts.folder(target).mkdir(0o700 if target.exists() else 0o777)
            except OSError as error:
                raise OutputError(
                    f"Cannot write {target}: name a folder inside one that exists and can be written to."
                ) from error
            lock = self._locks[target] = PartialFile(self.parts.folder(target) / "lock")
            lock.file.write(b"\n")
            lock.file.flush()
        return self.parts.file(0, target, suffix)

    def require_apart(self, sources: Iterable[Path]) -> None:
        for source in sources:
            if target := self._locks.keys() & {source, source.parent}:
                raise OutputError(f"{target.pop()} holds one of this simulation's sources. Write to another folder.")

    def publish(self) -> None:
        for target in self._locks:
            _require_replaceable(target)
        for target, lock in self._locks.items():
            assert lock is not None
            folder = self.parts.folder(target)
            lock.discard()
            if not any(folder.iterdir()):  # a trace that was never on
                continue
            if target.is_dir():
                shutil.copymode(target, folder)
            earlier = folder.with_suffix(".earlier")
            with suppress(FileNotFoundError):
                target.rename(earlier)
            try:
                folder.rename(target)
            except BaseException:
                with suppress(OSError):
                    earlier.rename(target)
                raise
            shutil.rmtree(earlier) if earlier.is_dir() else earlier.unlink(missing_ok=True)

    def discard(self) -> None:
        for target, lock in self._locks.items():
            if lock is not None:
                lock.discard()
                shutil.rmtree(self.parts.folder(target), ignore_errors=True)


def write_nothing(outlets: Iterable[Outlet]) -> None:
    """For the outlets that another process serves, whose sinks would otherwise leave empty files."""
    for outlet in outlets:
        if isinstance(outlet, Sink):
            outlet.file.leave()


def _require_replaceable(target: Path) -> None:
    for path in target.iterdir() if target.is_dir() else ():
        if not (_PART.fullmatch(path.name) and path.is_file()):
            raise OutputError(
                f"With workers, a sink replaces a whole folder, and {target} holds {path.name}, which no worker wrote."
                " Name a folder of its own."
            )


def _clear_leftovers(target: Path) -> None:
    """Remove the hidden folders of drivers that were killed."""
    for folder in target.parent.glob(f".{glob.escape(target.name[:_LONGEST_STEM])}.*{_SUFFIX}"):
        if locks := list(folder.glob(".lock.*")):
            clear_leftovers(folder)
            if not locks[0].exists():
                shutil.rmtree(folder, ignore_errors=True)
