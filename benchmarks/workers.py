"""Two workers against one process, what a cycle's coordination costs, and a projection from those to 64 workers.

`python -m benchmarks workers 0.1` runs it on a tenth of the rows.
"""

import math
import tempfile
import time
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl

import replay
from benchmarks.common import header, market, row, seconds, timed, times_faster
from replay.sources.opening import open_recording
from replay.testing import assert_same_rows
from replay.workers.assignment import Key, assign
from replay.workers.crew import ray_crew
from replay.workers.run import run_on
from replay.workers.shares import share_of

KEYS, WINDOW, DAY_ROWS, MANY, CYCLE_SECONDS = 5000, 50, 10**9, 64, 0.1
SIGNALS = {"signals": {"Sym": pl.String, "Score": pl.Float64}}


def z_scores(sim, quotes, trades):
    """Each trade's price against its symbol's last fifty, in plain Python."""
    recent = {}

    def on_trade(row, ctx):
        prices = recent.setdefault(row.Sym, [])
        prices.append(row.Price)
        del prices[:-WINDOW]
        mean = sum(prices) / len(prices)
        spread = math.sqrt(sum((price - mean) ** 2 for price in prices) / len(prices))
        if spread and abs(score := (row.Price - mean) / spread) > 1.7:
            ctx.emit("signals", Sym=row.Sym, Score=score)

    return replay.process({sim.add_table(trades): on_trade}, outputs=SIGNALS)["signals"]


def new_highs(sim, quotes, trades):
    """About the least that a handler can do."""
    highs = {}

    def on_trade(row, ctx):
        if row.Price > highs.get(row.Sym, 0):
            highs[row.Sym] = row.Price
            ctx.emit("signals", Sym=row.Sym, Score=row.Price)

    return replay.process({sim.add_table(trades): on_trade}, outputs=SIGNALS)["signals"]


def built_in(sim, quotes, trades):
    joined = sim.add_table(trades).aj(sim.add_table(quotes), "Sym,Timestamp", "Bid,Ask")
    return joined.bars("30m", ["Volume=sum(Size)", "Bid=last(Bid)"], "Sym")


CASES = {"Python, a z-score a row": z_scores, "Python, one comparison a row": new_highs, "Built in: aj, bars": built_in}


def alone(query, **options):
    sim = replay.AutoTuningSimulation(progress=False, **options)
    return query(sim), sim.run()


def shared(crew, query, **options):
    return run_on(lambda _: nullcontext(crew), query, "Sym", len(crew), {"progress": False, **options})


def compare(crew, name, query):
    """Prints the better of two runs on each side, and returns a row's seconds in one process and on a worker."""
    own, theirs = [], []
    for _ in range(2):
        whole, (table, sim) = timed(lambda: alone(query))
        own.append((sim.summary().wall_nanos / 1e9, whole))
        whole, run = timed(lambda: shared(crew, query))
        theirs.append((run.summary().wall_nanos / 1e9, whole))
        assert_same_rows(run.result.to_polars(), table.to_polars(), name)
    (cycles, call), (their_cycles, their_call) = min(own), min(theirs)
    rows = run.summary().rows
    figures = seconds(cycles), seconds(their_cycles), times_faster(their_cycles, cycles), times_faster(their_call, call)
    row(name, f"{rows:,}", *figures, f"{run.imbalance:.2f}")
    return cycles / rows, their_cycles * len(crew) / run.imbalance / rows


def coordination(crew, cycles):
    """Prints the cost of tiny cycles. Returns the seconds that workers add to one, and the driver's for each worker."""
    _, trades = market(1, 10 * cycles, 100)
    step = f"{23_400_000 // cycles}ms"

    def query(sim):
        return sim.add_table(trades).last_by("Sym")

    (table, sim), began = alone(query, min_step=step, max_step=step), time.process_time()
    run = shared(crew, query, min_step=step, max_step=step)
    cpu = time.process_time() - began
    assert_same_rows(run.result.to_polars(), table.to_polars())
    header("Cycles of ten rows", "Mean, all in", "Median, as measured", "99%")
    means = []
    for name, summary in (("One process", sim.summary()), ("Two workers", run.summary())):
        means.append(summary.wall_nanos / summary.cycles)
        row(name, *(f"{nanos / 1e6:.3f} ms" for nanos in (means[-1], summary.cycle_nanos_p50, summary.cycle_nanos_p99)))
    row("Coordination", f"{(means[1] - means[0]) / 1e6:.3f} ms", "", "")
    return (means[1] - means[0]) / 1e9, cpu / summary.cycles / len(crew)


def reading(path):
    """Processor seconds a row: for a worker to read a file and keep its share, and for the driver to count its keys."""
    key, whole = Key("Sym", has_copies=False), open_recording(path, name=None, fallback_name="")
    began = time.process_time()
    counts = key.count(open_recording(path, name=None, fallback_name="", columns="Sym").frames())
    counted, owners = time.process_time(), assign(counts, MANY)
    for _ in share_of(whole, 0, lambda frame: owners[key.buckets(frame["Sym"])] == 0).frames():
        pass
    return (time.process_time() - counted) / whole.rows, (counted - began) / whole.rows, counts


def project(own_seconds, row_seconds, round_trip, per_worker, path):
    read, count, skewed = reading(path)
    print("\n### Projection")
    header("Measured input", "Value")
    row("A row of the z-score query, in one process", f"{own_seconds * 1e6:.2f} µs")
    row("The same on a worker, with its waits for the other", f"{row_seconds * 1e6:.2f} µs")
    row("Reading a row of Parquet, on every worker", f"{read * 1e9:.0f} ns")
    row("Counting a row's key, on the driver", f"{count * 1e9:.0f} ns")
    row("A cycle's round trip to two workers", f"{round_trip * 1e3:.2f} ms")
    row("The driver's time in a cycle for each further worker", f"{per_worker * 1e3:.2f} ms")
    row(f"The largest of {KEYS:,} symbols, whose shares are 1 ÷ rank", f"{skewed.max() / skewed.sum():.1%} of the rows")
    header("Projected, not measured: a billion rows", "Workers", "Busiest share", "Time for the day", "Speed-up")
    even = np.where(skewed > 0, 1, 0)
    one = DAY_ROWS * own_seconds
    row("One process", 1, "100%", f"{one / 60:.0f} min", "")
    for name, counts, workers in [*(("Skewed symbols", skewed, n) for n in (4, 16, MANY)), ("Even keys", even, MANY)]:
        share = np.bincount(assign(counts, workers), counts).max() / counts.sum()
        work, waiting = DAY_ROWS * share * row_seconds, round_trip + (workers - 2) * per_worker
        day = work + work / (CYCLE_SECONDS - waiting) * waiting + DAY_ROWS * (read + count)
        row(name, workers, f"{share:.1%}", f"{day / 60:.1f} min", times_faster(day, one))


def main(scale="1"):
    if find_spec("ray") is None:
        print("Ray is not installed.")
        return
    trades = int(2_000_000 * float(scale))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("quotes.parquet", "trades.parquet")]
        for path, frame in zip(paths, market(4 * trades, trades, KEYS), strict=True):
            frame.write_parquet(path)
        began = time.perf_counter()
        with ray_crew(2) as crew:
            start = time.perf_counter() - began
            header("Query", "Rows", "One process", "Two workers", "Speed-up", "With set-up and gathering", "Imbalance")
            costs = [compare(crew, name, lambda sim, case=case: case(sim, *paths)) for name, case in CASES.items()]
            print(f"\nBelow 1×, workers lose. Starting Ray and the workers takes {seconds(start)} more in each call.")
            round_trip, per_worker = coordination(crew, int(3000 * float(scale)))
        project(*costs[0], round_trip, per_worker, paths[1])
