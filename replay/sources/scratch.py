"""Temporary storage for rows that are read once and needed again."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from replay.errors import SourceError
from replay.sources.parts import Part, frame_rows

_MEMORY_BYTES = 64 * 2**20
_UNCOMPRESSED_BYTES = 512 * 2**20
"""Compressing doubles the time to keep a frame, so it starts only where the room matters."""
_PREFIX = "replay-source-"


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts for one `with` block."""
    return tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)


class Spool:
    """Keeps frames in memory while they are small, then in files that last as long as it does."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._files = 0

    def part(self, path: Path | None, schema: pl.Schema, frames: Iterable[pl.DataFrame]) -> Part:
        """Keep all of `frames`. `schema` stands in for theirs if there are none."""
        loaders, group_rows, total_bytes = [], [], 0
        for frame in frames:
            schema = frame.schema
            total_bytes += int(frame.estimated_size())
            for group in frame.iter_slices(frame_rows(schema)):
                loaders.append(self._keep(group))
                group_rows.append(group.height)

        def read(groups: range, columns: list[str]) -> pl.DataFrame:
            return pl.concat(loaders[group](columns) for group in groups)

        return Part(path, schema, group_rows, read, row_bytes=total_bytes // max(1, sum(group_rows)))

    def _keep(self, frame: pl.DataFrame) -> Callable[[list[str]], pl.DataFrame]:
        # Each value of a text column has a 16-byte view, which polars leaves out of its estimate.
        self._held_bytes += int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
        if self._held_bytes <= _MEMORY_BYTES:
            return lambda columns: frame[columns]
        self._files += 1
        name = f"{self._files}.arrow"
        is_large = self._held_bytes > _UNCOMPRESSED_BYTES
        try:
            frame.write_ipc(self._folder / name, compression="lz4" if is_large else "uncompressed")
        except OSError as error:
            raise no_room(error) from error
        return partial(self._load, name)

    def _load(self, name: str, columns: list[str]) -> pl.DataFrame:
        return pl.scan_ipc(self._folder / name, glob=False).select(pl.selectors.by_name(columns)).collect()

    @cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix=_PREFIX)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def no_room(error: Exception) -> SourceError:
    return SourceError(
        f"Temporary files cannot be written in {tempfile.gettempdir()}. "
        f"Free some space, or set TMPDIR to another folder. {error}"
    )
