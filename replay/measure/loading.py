"""Statistics from wherever they were kept, as one kind of frame."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from replay.errors import SourceError, require_column
from replay.outputs.formats import to_polars
from replay.sources.formats.frames import is_instance

_REQUIRED = ("Timestamp", "DataTimestamp", "CycleNanos", "RowsReleased", "CycleRows")
_TIMES = ("Timestamp", "DataTimestamp", "CompletionTarget")
_LISTS = {"RowsReleased": pl.Int64, "FractionComplete": pl.Float64}
_COUNTS = ("CycleNanos", "NextCycleDataStepNanos", "TotalRowsReleased", "ETANanos", "CycleRows", "LagNanos")
_RATIOS = ("DataTimeRealTimeRatio", "CycleRatio")
# NumPy writes a list as "[1 2]" or "[np.int64(1), np.int64(2)]".
_NUMBER = r"\b\d+\.?\d*(?:e[+-]?\d+)?"
_OFFSET = r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)$"


def as_polars(statistics: Any) -> pl.DataFrame:
    """The statistics in a simulation, a live table, a frame, or a Parquet or CSV file, with their own types.

    CSV keeps offsets but no zone, so its times come back in UTC.
    """
    frame = _read(statistics)
    for name in _REQUIRED:
        require_column(name, frame.columns, "This is not a table of statistics: it", SourceError)
    try:
        return frame.with_columns(map(_restored, frame))
    except pl.exceptions.PolarsError as error:
        raise SourceError(f"These statistics cannot be read: {str(error).splitlines()[0]}") from error


def _read(statistics: Any) -> pl.DataFrame:
    if isinstance(statistics, str | os.PathLike):
        return _read_file(Path(statistics).expanduser())
    if hasattr(type(statistics), "get_statistics_table"):
        statistics = statistics.get_statistics_table()
    if isinstance(statistics, pl.LazyFrame) or is_instance(statistics, "pandas", "DataFrame"):
        return to_polars(statistics)
    if hasattr(statistics, "__arrow_c_stream__"):
        return statistics if isinstance(statistics, pl.DataFrame) else pl.DataFrame(statistics)
    raise SourceError(
        f"Expected statistics, but got {type(statistics).__name__}. Pass a simulation, its statistics, or the"
        " path of a Parquet or CSV file that holds them."
    )


def _read_file(path: Path) -> pl.DataFrame:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            return pl.read_parquet(path, glob=False)
        return pl.read_csv(path, infer_schema=False, glob=False)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise SourceError(f"Cannot read statistics from {path}: {str(error).splitlines()[0]}") from error


def _restored(column: pl.Series) -> pl.Series:
    name, is_text = column.name, column.dtype == pl.String
    if name in _TIMES:
        return _times(column) if is_text else column.dt.cast_time_unit("ns")
    if name in _LISTS:
        return (column.str.extract_all(_NUMBER) if is_text else column).cast(pl.List(_LISTS[name]))
    if name in _COUNTS:
        # pandas may have made floats of integers that stood beside nulls.
        is_fractional = is_text and column.str.contains("[.e]").any()
        return (column.cast(pl.Float64) if is_fractional else column).cast(pl.Int64)
    if name == "Complete" and is_text:
        return column.str.to_lowercase() == "true"
    return column.cast(pl.Float64) if name in _RATIOS else column


def _times(text: pl.Series) -> pl.Series:
    offset = "%#z" if text.str.contains(_OFFSET).any() else ""
    return text.str.replace(" ", "T").str.to_datetime(f"%Y-%m-%dT%H:%M:%S%.f{offset}", time_unit="ns")
