"""The tuning rules on real timestamps, on the manual timer: a cycle costs 2 ms plus 5 µs a row, give or take 5%."""

import random

import replay
from benchmarks.common import REAL_DATA, header, row

TARGET_NS, SEEDS = 100_000_000, 10


def measure(tuning, seed):
    timer, rng = replay.testing.ManualTimer(), random.Random(seed)
    sim = replay.AutoTuningSimulation(tuning=tuning, timer=timer, progress=False)
    tables = [sim.add_table(REAL_DATA / name, columns="Sym") for name in ("quotes", "trades")]
    for cycle in sim.cycles():
        timer.advance((2e6 + 5e3 * sum(len(cycle.rows(table)) for table in tables)) * rng.gauss(1, 0.05))
    statistics = sim.statistics
    nanos = statistics["CycleNanos"]
    left = nanos.sum() - nanos.cumsum()
    quarter = (left <= 0.75 * nanos.sum()).idxmax()
    near = nanos[nanos.between(0.8 * TARGET_NS, 1.2 * TARGET_NS)].sum() / nanos.sum()
    return nanos.max() / TARGET_NS, near, abs(statistics["ETANanos"][quarter] / left[quarter] - 1)


def main():
    if not REAL_DATA.is_dir():
        print(f"Skipped: the real data is not in {REAL_DATA}.")
        return
    header("Rule", "Slowest cycle ÷ target", "Time in cycles within 20% of it", "ETA error at a quarter of the way")
    for tuning in ("lookahead", "ratio"):
        slowest, near, eta = zip(*(measure(tuning, seed) for seed in range(SEEDS)), strict=True)
        row(f"`{tuning}`", f"{max(slowest):.2f}×", f"{min(near):.1%}", f"{max(eta):.1%}")
