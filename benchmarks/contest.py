"""One job, done by replay and by each peer on the same batches."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from benchmarks.common import best_of, fixed_step, simulation, slices
from replay.testing import assert_same_rows


@dataclass
class Job:
    name: str
    frames: tuple[pl.DataFrame, ...]
    query: Callable
    """From live tables to the result."""
    loops: dict[str, Callable]
    """For each peer, from each table's batches to the parts of the result."""
    sort_by: list[str] = field(default_factory=list)
    """Columns that put the rows in one order, where a peer's order is its own."""

    def time(self, cycles):
        """Seconds for replay, from `add_table` to the end of the run, and for each peer."""
        origin, step = fixed_step(self.frames, cycles)

        def ours():
            sim = simulation(step)
            result = self.query(*map(sim.add_table, self.frames))
            sim.run()
            # Sorted tables are arranged when they are read, so reading is part of their cost.
            return result, "arranged when read" in result.explain().splitlines()[0] and result.to_polars()

        def theirs(loop):
            return loop(*(slices(frame, origin, step, cycles) for frame in self.frames))

        result = ours()[0]
        expected = (result.reverse() if result.name == "reverse()" else result).to_polars()
        peers = {}
        for peer, loop in self.loops.items():
            began = time.perf_counter()
            parts = theirs(loop)
            first_run = time.perf_counter() - began
            both = pl.concat(parts).select(expected.columns), expected
            both = (each.sort(self.sort_by) if self.sort_by else each for each in both)
            assert_same_rows(*both, f"{self.name}: {peer} disagrees. ", rtol=1e-6)
            del parts, both
            # A peer that takes many seconds has long been warm.
            peers[peer] = first_run if first_run > 5 else min(first_run, best_of(partial(theirs, loop)))
        del result, expected
        return best_of(ours, 5), peers
