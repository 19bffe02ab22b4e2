"""Sorting more rows than fit in memory, with DuckDB."""

from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa
from polars.datatypes import DataTypeClass

from replay.sources.arrow_files import gathered
from replay.sources.database import database
from replay.sources.scratch import no_room


def sort_externally(
    frames: Iterable[pl.DataFrame], schema: pl.Schema, time_column: str, frame_rows: int
) -> Iterator[pl.DataFrame]:
    """The rows of `frames`, stably sorted by time."""
    import duckdb

    # DuckDB takes names that differ in case alone for the same name.
    stored = pl.Schema({f"c{index}": _storable(dtype) for index, dtype in enumerate(schema.dtypes())})
    key = stored.names()[schema.names().index(time_column)]

    def as_stored(frame: pl.DataFrame) -> pa.Table:
        return pl.DataFrame(map(_recast, frame, stored.items())).to_arrow()

    with database(on_disk=True) as (connection, _):
        try:
            # The table is read once, so compressing it would cost more than it saves.
            connection.execute("SET force_compression = 'uncompressed'")
            connection.from_arrow(as_stored(schema.to_frame())).create("unsorted")
            for frame in frames:
                connection.from_arrow(as_stored(frame)).insert_into("unsorted")
            connection.execute("CHECKPOINT")
            batches = connection.sql(f"FROM unsorted ORDER BY {key}, rowid").to_arrow_reader(frame_rows)
            for frame in gathered(batches, frame_rows // 2):
                yield pl.DataFrame(map(_recast, frame, schema.items()))
        except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.FatalException, OSError) as error:
            raise no_room(error) from error


def _recast(column: pl.Series, field: tuple[str, pl.DataType]) -> pl.Series:
    name, dtype = field
    return (pl.Series(dtype=dtype).clear(len(column)) if dtype == pl.Null else column.cast(dtype)).alias(name)


def _storable(dtype: pl.DataType | DataTypeClass) -> pl.DataType | DataTypeClass:
    """A type that holds the same values, and that DuckDB hands back unchanged."""
    if isinstance(dtype, pl.List):
        return pl.List(_storable(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_storable(dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _storable(field.dtype) for field in dtype.fields})
    if dtype.is_temporal() or dtype == pl.Null:
        return pl.Int64
    if dtype == pl.Float16:
        return pl.Float32
    return pl.String if dtype in (pl.Categorical, pl.Enum, pl.Int128, pl.UInt128) else dtype
