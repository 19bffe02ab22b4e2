"""Charts of a run's statistics, which may be a pandas or polars frame, or a Parquet or CSV file."""

from replay.display.charts import (
    arrival_rate,
    cycle_cost,
    cycle_time,
    eta,
    lag,
    progress,
    ratio,
    step_size,
    throughput,
    time_by_operator,
)
from replay.display.overview import overview
from replay.display.sweep_plot import sweep

__all__ = [
    "arrival_rate",
    "cycle_cost",
    "cycle_time",
    "eta",
    "lag",
    "overview",
    "progress",
    "ratio",
    "step_size",
    "sweep",
    "throughput",
    "time_by_operator",
]
