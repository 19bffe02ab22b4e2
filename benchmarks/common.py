"""Inputs, timing and tables for all the benchmarks."""

import gc
import time
import timeit
from pathlib import Path

import numpy as np
import polars as pl

import replay

REAL_DATA = Path(__file__).parents[2] / "shared" / "data" / "us-equities"
DAY_START, DAY_NANOS = 1_709_303_400 * 10**9, 23_400 * 10**9


def market(quotes, trades, keys, *, seed=0, start=DAY_START, skewed=True):
    """Quotes and trades spread evenly over a trading day. A symbol's share is 1 ÷ its rank, as in a real market.

    Even times give every engine the same batches, since Deephaven releases rows by count.
    """
    rng = np.random.default_rng(seed)
    symbols = pl.Series([f"S{number:04}" for number in range(keys)])

    weights = 1 / np.arange(1, keys + 1) if skewed else np.ones(keys)

    def events(rows):
        nanos = start + (np.cumsum(rng.random(rows)) * (1.99 * DAY_NANOS / rows)).astype(np.int64)
        times = pl.Series(nanos).cast(pl.Datetime("ns", "UTC"))
        return {"Timestamp": times, "Sym": symbols.gather(rng.choice(keys, rows, p=weights / weights.sum()))}

    bid = rng.integers(5_000, 15_000, quotes) / 100
    sizes = {name: rng.integers(1, 1000, quotes) for name in ("BidSize", "AskSize")}
    prices = {"Price": rng.integers(5_000, 15_000, trades) / 100, "Size": rng.integers(1, 1000, trades)}
    return (
        pl.DataFrame({**events(quotes), "Bid": bid, "Ask": bid + 0.01, **sizes}),
        pl.DataFrame({**events(trades), **prices}),
    )


def fixed_step(frames, cycles):
    """The first time, and the step that crosses the frames in so many cycles."""
    times = [frame["Timestamp"].dt.epoch("ns") for frame in frames]
    first, last = pl.concat(times).min(), pl.concat(times).max()
    return first, (last - first) // cycles + 1


def slices(frame, origin, step, cycles):
    """The batches that a simulation with this step releases."""
    edges = pl.Series(origin + step * np.arange(1, cycles + 1)).cast(pl.Datetime("ns"))
    ticks = edges.dt.cast_time_unit(frame.schema["Timestamp"].time_unit).to_physical()
    stops = frame["Timestamp"].to_physical().search_sorted(ticks, side="right").to_list()
    for start, stop in zip([0, *stops], stops, strict=False):
        yield frame.slice(start, stop - start)


def simulation(step, **options):
    sim = replay.AutoTuningSimulation(min_step="1ns", max_step="1ns", progress=False, **options)
    return sim.set_maximum_step_nanos(step).set_minimum_step_nanos(step)


def timed(run):
    """The seconds that a run takes, and its result, which is not freed on the clock."""
    gc.collect()
    began = time.perf_counter()
    result = run()
    return time.perf_counter() - began, result


def best_of(run, repeats=3, enough_seconds=3.0):
    """The shortest of several runs, fewer if they are long."""
    times = []
    while len(times) < repeats and (len(times) < 2 or sum(times) < enough_seconds):
        times.append(timed(run)[0])
    return min(times)


def polars_call_seconds():
    """The cheapest call that computes anything: the unit for the cost of small cycles."""
    few, expression = pl.DataFrame({"Bid": [1.0] * 5}), (pl.col("Bid") * 2).alias("Twice")
    return min(timeit.repeat(lambda: few.with_columns(expression), number=2000)) / 2000


def seconds(value):
    return "" if value is None else f"{value * 1000:.3g} ms" if value < 0.1 else f"{value:.3g} s"


def times_faster(ours, theirs):
    return "" if theirs is None else f"{theirs / ours:.1f}×" if theirs / ours >= 2 else f"{theirs / ours:.2f}×"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))
