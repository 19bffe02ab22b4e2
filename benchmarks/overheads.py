"""What the instrument itself costs: per cycle, per feature, and as the data grows."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

import replay
from benchmarks.common import (
    best_of,
    fixed_step,
    header,
    market,
    polars_call_seconds,
    row,
    seconds,
    simulation,
    slices,
    timed,
    times_faster,
)
from benchmarks.peers import beavers_dags
from replay.clock.timer import SystemTimer
from replay.formulas import compile_columns
from replay.measure.profile import Profile

JOINS = "Price,Size,TradeTime=Timestamp"


def micros(value):
    return f"{value * 1e6:,.0f} µs" if value >= 1e-4 else f"{value * 1e6:.3g} µs"


def joining(frames, cycles, decorate=None):
    step = fixed_step(frames, cycles)[1]

    def run():
        sim = simulation(step)
        quotes, trades = map(sim.add_table, frames)
        joined = quotes.aj(trades, "Sym,Timestamp", JOINS)
        kept = decorate and decorate(sim, joined)
        sim.wait() if sim.state == "running" else sim.run()
        return sim, joined, kept

    return run


def slowdown(plain, loaded, pairs=15):
    """The median over runs taken in turns, since the difference is smaller than the machine's drift."""
    ratios = [best_of(loaded, 1) / best_of(plain, 1) for _ in range(pairs)]
    return f"{statistics.median(ratios) - 1:+.1%}"


def small_cycles():
    frames = market(150_000, 60_000, 100)
    call = polars_call_seconds()
    cycle = best_of(joining(frames, 30_000), 5, 10) / 30_000
    row("A whole `aj` cycle of 7 rows", f"{micros(cycle)}; one `with_columns` call takes {micros(call)}")

    events = frames[1].head(30_000).unique("Timestamp", maintain_order=True)

    def stepping():
        sim = replay.AutoTuningSimulation(tuning="event", progress=False)
        return sim.add_table(events).subscribe(len), sim.run()

    ours, against = best_of(stepping) / events.height, ""
    if beavers_dags.IS_INSTALLED:
        theirs = best_of(lambda: beavers_dags.replayed(events, len)) / events.height
        against = f"; beavers takes {micros(theirs)} ({times_faster(ours, theirs)})"
    row("An event with a subscriber", micros(ours) + against)


def features(frames):
    plain = joining(frames, 2000)

    def without_profile():
        with mock.patch.object(Profile, "record", lambda *_: None):
            return plain()

    reading = min(timeit.repeat(SystemTimer.monotonic_ns, number=100_000)) / 100_000
    share = 3 * reading * 2000 / best_of(plain)
    row("The profile, at 2,000 cycles", f"{slowdown(without_profile, plain)}, and {share:.2%} for its clock readings")
    row("An idle trace, at 2,000 cycles", slowdown(plain, joining(frames, 2000, lambda sim, table: table.trace())))
    watched = joining(frames, 20_000, lambda sim, table: sim.watch(table))
    row("The live panel, at 20,000 cycles", slowdown(joining(frames, 20_000), watched, 7))


def growth():
    for keys in (5000, 500_000):
        nanos = joining(market(10_000_000, 2_000_000, keys), 10_000)()[0].statistics["CycleNanos"].to_numpy()
        early, late = (micros(np.median(part) / 1e9) for part in (nanos[2000:3000], nanos[-1000:]))
        row(f"A cycle of 1,200 rows with {keys:,} keys", f"{early} a quarter of the way in, {late} at the end")


MILLION = """
import polars as pl, replay
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
frame = pl.DataFrame({"Timestamp": pl.int_range(10**6, eager=True).cast(pl.Datetime("ms")), "N": 1})
sim = replay.AutoTuningSimulation(tuning="event")
table = sim.add_table(frame)
joined = table.aj(table, "Timestamp", "M=N")
sim.step()
before = resident()
sim.run()
print((resident() - before) / 1e6)
"""
FIRST_JOIN = """
import replay
sim = replay.AutoTuningSimulation()
quotes, trades = map(sim.add_table, replay.sample_market())
joined = trades.aj(quotes, "Sym,Timestamp", "Bid,Ask")
sim.run()
joined.to_pandas()
"""


def processes():
    added = float(subprocess.run([sys.executable, "-c", MILLION], check=True, capture_output=True).stdout)
    row("A million cycles of `aj`, results kept", f"{added:.0f} MB more memory")
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(replay.__path__[0], f"{folder}/replay", ignore=shutil.ignore_patterns("__pycache__"))
        for place, _, _ in os.walk(package):
            Path(place, "__pycache__").touch()  # a file in the folder's place stops even root from writing there
        command, own_cache = [sys.executable, "-c", FIRST_JOIN], os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}
        first, second = (timed(lambda: subprocess.run(command, check=True, cwd=folder, env=own_cache))[0] for _ in "12")
    row(
        "The README's join as a program, installed read-only",
        f"{seconds(first)}, then {seconds(second)} ({first / second:.1f}×)",
    )


def row_wise_chain(quotes):
    mid, spread, is_wide = (pl.col("Bid") + pl.col("Ask")) / 2, pl.col("BidSize") / pl.col("Mid"), pl.col("Depth") > 5

    def ours(frame, step):
        sim = simulation(step)
        chain = sim.add_table(frame).update(mid.alias("Mid")).update(spread.alias("Depth")).where(is_wide)
        return chain, sim.run()

    def theirs(frame, origin, step, cycles):
        batches = slices(frame, origin, step, cycles)
        return [batch.with_columns(Mid=mid).with_columns(Depth=spread).filter(is_wide) for batch in batches]

    for frame, cycles in ((quotes.head(100_000), 10_000), (quotes, 200)):
        origin, step = fixed_step([frame], cycles)
        own, loop = best_of(partial(ours, frame, step)), best_of(partial(theirs, frame, origin, step, cycles))
        cost = f"{micros(own / cycles)}; three polars calls take {micros(loop / cycles)} ({times_faster(own, loop)})"
        row(f"`update`, `update` and `where` on {frame.height // cycles:,} rows", cost)


def formulas(schema):
    texts = [f"X=Bid > {number} ? (Bid + Ask)/2 : abs(Ask - Bid)" for number in range(500)]
    cold, cached = (
        timeit.timeit(lambda: [compile_columns(text, schema) for text in texts], number=1) for _ in range(2)
    )
    row(
        "Compiling a formula",
        f"{micros(cold / 500)} cold, {micros(cached / 500)} cached ({times_faster(cached, cold)})",
    )


def main():
    header("What", "Cost")
    frames = market(20_000_000, 4_000_000, 5000)
    small_cycles()
    row_wise_chain(frames[0])
    features(frames)
    growth()
    processes()
    formulas(frames[0].schema)
    source, target = np.ones(50_000_000), np.ones(50_000_000)
    row(
        "For comparison, copying memory on one core",
        f"{source.nbytes / best_of(lambda: np.copyto(target, source)) / 1e9:.0f} GB/s",
    )
