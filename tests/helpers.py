"""Small tables and simulations for tests that tell one story each."""

import polars as pl

import replay
from replay.testing import ManualTimer

SECOND = 10**9


def at(*seconds, zone="UTC", **columns):
    """A frame with a row at each of these seconds after 1970."""
    times = pl.Series([round(each * SECOND) for each in seconds], dtype=pl.Int64).cast(pl.Datetime("ns", zone))
    return pl.DataFrame({"Timestamp": times, **columns})


def counting(rows):
    return at(*range(rows), N=range(rows))


def stepping(step="1s", **options):
    """A simulation with a fixed step, on the manual timer."""
    return replay.AutoTuningSimulation(min_step=step, max_step=step, **{"timer": ManualTimer(), **options})


def collected(table, column):
    """A list that gains this column of each batch that a subscriber gets."""
    batches = []
    table.subscribe(lambda batch: batches.append(batch[column].to_list()))
    return batches


def clock_seconds(sim):
    return [nanos / SECOND for nanos in sim.get_statistics_table().to_polars()["DataTimestamp"].dt.epoch("ns")]
