"""Queries whose cost on the manual timer is known exactly."""

import numpy as np
import polars as pl

import replay
from replay.testing import ManualTimer

MS = 10**6


def charge(table, timer, fixed=0, per_row=0):
    return table.subscribe(lambda batch: timer.advance(fixed + per_row * batch.height))


def costed(sources, per_row, fixed=0, **options):
    """A simulation in which each table costs `fixed` in a cycle that has its rows, plus its `per_row`."""
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, keep_rows=0, progress=False, **options)
    for source, each in zip(sources, per_row, strict=True):
        charge(sim.add_table(source, columns="Timestamp"), timer, fixed, each)
    return sim


def at_nanos(nanos):
    return pl.DataFrame({"Timestamp": pl.Series(np.asarray(nanos, np.int64)).cast(pl.Datetime("ns"))})


def evenly(rows, every=MS, first=0):
    return at_nanos(first + every * np.arange(rows))
