"""Several runs side by side."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from replay.errors import SettingError, StateError, short_repr
from replay.measure.fit import fit_cost, rows_per_cycle
from replay.measure.loading import as_polars
from replay.outputs.formats import to_pandas
from replay.run.settings import positive_duration
from replay.simulation import AutoTuningSimulation, QueryFunction
from replay.times.durations import Duration

if TYPE_CHECKING:
    import pandas as pd

_SWEEP_DEFAULTS: dict[str, Any] = {"max_step": "365d", "progress": False}
"""The usual longest step would cap the batches, whatever the target."""


def sweep(
    query: QueryFunction,
    target_cycles: Iterable[Duration] = ("1ms", "10ms", "100ms", "1s"),
    **options: Any,
) -> "pd.DataFrame":
    """Throughput against batch size: a pandas frame with a row for each target cycle. `replay.plot.sweep` draws it.

    Args:
        query: A function that adds its tables to the simulation that it is given, and returns those to keep. It is
            built and run once for each target.
        target_cycles: The target cycles to try, as durations.
        **options: Options of `AutoTuningSimulation`, for every run. `max_step` is a year unless given.

    Example:
        >>> quotes, _ = replay.sample_market(quotes=2000, trades=0)
        >>> runs = replay.sweep(lambda sim: sim.add_table(quotes).last_by("Sym"), ["1ms", "10ms"])
        >>> runs[["TargetCycleNanos", "Rows"]].to_numpy().tolist()
        [[1000000, 2000], [10000000, 2000]]
    """
    if not callable(query):
        raise SettingError(f"sweep needs a function query(sim), but got {short_repr(query)}.")
    targets = list(target_cycles) if isinstance(target_cycles, Iterable) and not isinstance(target_cycles, str) else []
    if not targets or "target_cycle" in options:
        raise SettingError("Give the targets as a list, as in target_cycles=['10ms', '100ms'].")
    target_nanos = [positive_duration(target, "Each of target_cycles") for target in targets]
    figures = []
    for target in targets:
        sim = AutoTuningSimulation(target_cycle=target, **_SWEEP_DEFAULTS | options)
        tables = query(sim)  # a table keeps its rows only while it is held, and that work must count
        figures.append(_figures(sim.run(), f"The run at {target}"))
        del tables
    return to_pandas(pl.concat(figures).insert_column(0, pl.Series("TargetCycleNanos", target_nanos)))


def compare(runs: Mapping[str, Any]) -> "pd.DataFrame":
    """A pandas frame with a row per run. `Speedup` is a run's rows per second over the first run's.

    Args:
        runs: The runs by name. Each is a simulation, its statistics, a file that holds them, or an
            `AutoTuningIncrementalReleaseFilter`.

    Example:
        >>> quotes, _ = replay.sample_market(quotes=2000, trades=0)
        >>> plain, keyed = replay.AutoTuningSimulation(), replay.AutoTuningSimulation()
        >>> tables = plain.add_table(quotes), keyed.add_table(quotes).last_by("Sym")
        >>> replay.compare({"plain": plain.run(), "keyed": keyed.run()})["Rows"].to_dict()
        {'plain': 2000, 'keyed': 2000}
    """
    if not isinstance(runs, Mapping) or not runs:
        raise SettingError("Name the runs, as in compare({'before': first, 'after': second}).")
    figures = pl.concat(_figures(run, repr(name)) for name, run in runs.items())
    rate = pl.col("RowsPerSecond")
    frame = to_pandas(figures.insert_column(1, (rate / rate.first()).alias("Speedup")))
    return frame.set_axis(list(runs)).rename_axis("Run")


def _figures(run: Any, name: str) -> pl.DataFrame:
    statistics = as_polars(getattr(run, "_sim", run))  # a release filter's own statistics leave out too much
    if not statistics["CycleRows"].sum():
        raise StateError(f"{name} has released no rows. Add tables to it, and run it first.")
    fit, table_rows = fit_cost(statistics), rows_per_cycle(statistics).sum(axis=0)
    rows, nanos, wall = pl.col("CycleRows"), pl.col("CycleNanos"), pl.col("Timestamp").dt.epoch("ns")

    def of_median_row(column: pl.Expr) -> pl.Expr:
        """Counting cycles instead would let the ramp-up and the quiet hours outvote the bulk of the rows."""
        return column.sort().filter(2 * rows.sort_by(column).cum_sum() >= rows.sum()).first()

    return statistics.select(
        RowsPerSecond=pl.when(nanos.sum() > 0).then(rows.sum() * 1e9 / nanos.sum()),
        BatchRows=of_median_row(rows),
        CycleNanos=of_median_row(nanos),
        MaxCycleNanos=nanos.max(),
        FixedNanos=fit.fixed_nanos,
        NanosPerRow=float(np.average(fit.nanos_per_row, weights=table_rows)),
        Rows=rows.sum(),
        Cycles=pl.len().cast(pl.Int64),
        WallNanos=wall.last() - wall.first() + nanos.first(),
        MaxLagNanos=pl.col("LagNanos").max() if "LagNanos" in statistics else pl.lit(None, pl.Int64),
    )
