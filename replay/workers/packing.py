"""Packs a query for the workers. The frames that it refers to go beside it, for Ray's object store to share."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from replay.errors import QueryError
from replay.sources.formats.frames import is_instance
from replay.workers.local_ray import import_ray


@dataclass(frozen=True)
class PackedQuery:
    pickled: bytes
    frames: list[object]

    @classmethod
    def of(cls, value: object) -> PackedQuery:
        frames: list[object] = []
        places: dict[int, tuple[int, object]] = {}  # holds each frame, so that no other gets its id

        def place_of(member: object) -> int | None:
            if id(member) not in places and (frame := _shareable(member)) is not None:
                places[id(member)] = len(frames), member
                frames.append(frame)
            return places.get(id(member), [None])[0]

        class Packer(import_ray().cloudpickle.CloudPickler):  # type: ignore[misc]
            persistent_id = staticmethod(place_of)

        try:
            Packer(file := io.BytesIO()).dump(value)
        except Exception as error:
            raise QueryError(
                f"The query cannot be sent to the workers, since it refers to something that cannot be: {error}. Open"
                " connections, files and streams inside query(sim), and use no table or simulation from outside it."
            ) from error
        return cls(file.getvalue(), frames)

    def opened(self) -> Any:
        frames = [frame.opened() if isinstance(frame, _Batches) else frame for frame in self.frames]

        class Opener(pickle.Unpickler):
            persistent_load = frames.__getitem__

        return Opener(io.BytesIO(self.pickled)).load()


def dumps(value: object) -> bytes:
    """Unlike `pickle`, it also takes what a notebook or a script has defined."""
    return import_ray().cloudpickle.dumps(value)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Batches:
    """A frame as Arrow's batches. polars would pickle a copy, and Ray's own way with tables fails on string views."""

    batches: list[pa.RecordBatch]
    schema: pa.Schema
    is_polars: bool

    def opened(self) -> object:
        table = pa.Table.from_batches(self.batches, self.schema)
        return pl.from_arrow(table, rechunk=False) if self.is_polars else table


def _shareable(value: Any) -> object:
    """A frame in a form that the workers on one machine read from the same memory. None for anything else."""
    if isinstance(value, pl.DataFrame):
        with suppress(pa.ArrowException, pl.exceptions.PolarsError):  # Arrow lacks some of polars' types
            table = value.to_arrow(compat_level=pl.CompatLevel.newest())
            if pl.DataFrame(table.slice(0, 0)).schema == value.schema:
                return _Batches(table.to_batches(), table.schema, is_polars=True)
        return None
    if isinstance(value, pa.Table):
        return _Batches(value.to_batches(), value.schema, is_polars=False)
    return value if is_instance(value, "pandas", "DataFrame") else None
