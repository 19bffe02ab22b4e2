"""One job, done by replay and by each peer on the same batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from benchmarks.common import best_of, fixed_step, simulation, slices, timed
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

    def replayed(self, step):
        sim = simulation(step)
        result = self.query(*map(sim.add_table, self.frames))
        sim.run()
        # Sorted tables are arranged when they are read, so reading is part of their cost.
        return result, "arranged when read" in result.explain().splitlines()[0] and result.to_polars(), sim

    def time(self, cycles, repeats=4):
        """Seconds for replay, from `add_table` to the end of the run, and for each peer."""
        origin, step = fixed_step(self.frames, cycles)
        ours = partial(self.replayed, step)

        def theirs(loop):
            return loop(*(slices(frame, origin, step, cycles) for frame in self.frames))

        def best(run, first_seconds):
            # A run of several seconds has long been warm.
            return first_seconds if first_seconds > 3 else min(first_seconds, best_of(run, repeats - 1))

        first_seconds, (result, *_) = timed(ours)
        expected = (result.reverse() if result.name == "reverse()" else result).to_polars()
        peers = {}
        for peer, loop in self.loops.items():
            peers[peer], parts = timed(partial(theirs, loop))
            both = pl.concat(parts).select(expected.columns), expected
            both = (each.sort(self.sort_by) if self.sort_by else each for each in both)
            assert_same_rows(*both, f"{self.name}: {peer} disagrees. ", rtol=1e-6)
            del parts, both
        del result, expected, _
        return best(ours, first_seconds), {
            peer: best(partial(theirs, self.loops[peer]), seconds) for peer, seconds in peers.items()
        }
