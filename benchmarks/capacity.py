"""Measured verdicts on the real clock: how they agree with each other, and with runs that really sleep."""

import gc
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial

import pandas as pd

import replay
from benchmarks.common import REAL_DATA, header, row, timed
from benchmarks.zoo import NEEDS_CALLS, NEEDS_ROWS, ZOO

VERDICTS, DEMOS = 5, 20
CYCLE, AROUND = pd.Timedelta("100ms"), pd.Timedelta("3s")
MEMORY_SCRIPT = """
import resource, sys, replay
sim = replay.AutoTuningSimulation(volume=float(sys.argv[2]), new_keys="Sym")
latest = sim.add_table(sys.argv[1]).last_by("Sym")
sim.run()
print(sim.summary().rows, sim.statistics["CycleRows"].max(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def deciding_time(verdict):
    """Where the lowest volume that failed did so, if any did."""
    trials = verdict.trials.query("Speed == 1 and Passed == False and Volume > @verdict.headroom")
    return trials.sort_values("Volume")["End"].iloc[0] if len(trials) else None


def lag_when_really_sleeping(query, volume, origin, moment):
    """A plain paced run around a moment, after any history that the query needs.

    With history its cycles fall as a whole run's do. Without, they count from its first row, as a live feed's might.
    """
    start = origin + (moment - AROUND - origin) // CYCLE * CYCLE
    options = {"start": start, "history": False}
    if query in NEEDS_ROWS | NEEDS_CALLS:
        options = {"min_step": "30d"} if query in NEEDS_CALLS else {}
    sim, works = replay.AutoTuningSimulation(volume=volume, progress=False, **options), [False]
    _held = query(sim, lambda: works[0])
    if query in NEEDS_CALLS:
        make_the_calls_of_real_time(sim, works, volume, start)
    if "start" not in options:
        sim.run(until=start)
    works[0] = True
    sim.set_speed(1).run(until=moment + AROUND)
    return sim.summary().max_lag_nanos / 1e9


def make_the_calls_of_real_time(sim, works, volume, until):
    """A run that is behind makes fewer calls. Every 200th does its work, and the next are spaced by its time."""
    plain = replay.AutoTuningSimulation(volume=volume, progress=False)
    trades = plain.add_table(REAL_DATA / "trades")
    plain.run()
    times = trades["Timestamp"].dt.epoch("ns").to_numpy()
    clock, cost = times[0], 0
    for call in itertools.count():
        due = times[times.searchsorted(clock, "right")]
        clock = clock + cost if due <= clock + cost and cost > CYCLE.value else due + -(due - times[0]) % CYCLE.value
        if clock >= until.value:
            break
        works[0], began = call % 200 == 0, time.perf_counter_ns()
        sim.run(until=pd.Timestamp(clock, tz="UTC"))
        cost = time.perf_counter_ns() - began if works[0] else cost
    works[0] = False


def zoo(names):
    header("Query", "Keeps up", "Headroom, five verdicts", "Spread", "Seconds", "Lag at 0.85", "Lag at 1.15")
    for name, query in ZOO.items():
        if names and name not in names:
            continue
        runs = [timed(partial(replay.capacity, partial(query, works=lambda: True))) for _ in range(VERDICTS)]
        seconds, verdicts = zip(*runs, strict=True)
        headrooms = [each.headroom for each in verdicts]
        middle = sorted(verdicts, key=lambda each: each.headroom)[VERDICTS // 2]
        moment, lags = deciding_time(middle) or busiest_second(), []
        for share in (0.85, 1.15) if middle.headroom else ():
            gc.collect()
            lag = lag_when_really_sleeping(query, share * middle.headroom, middle.trials["Start"][0], moment)
            lags.append(f"{lag:.2f} s")
        row(
            name,
            "/".join(sorted({{True: "yes", False: "no", None: "not known"}[each.keeps_up] for each in verdicts})),
            ", ".join(f"{'≥' * each.headroom_is_lower_bound}{each.headroom:,.4g}" for each in verdicts),
            f"{max(headrooms) / min(headrooms) - 1:.0%}" if min(headrooms) else "",
            f"{min(seconds):.0f}–{max(seconds):.0f}",
            *lags,
        )


def busiest_second():
    times = pd.read_parquet(REAL_DATA / "quotes", columns=["Timestamp"])["Timestamp"]
    return times.dt.floor("1s").value_counts().idxmax()


def demos():
    figures, seconds = [], []
    for _ in range(DEMOS):
        began = time.perf_counter()
        shown = subprocess.run([sys.executable, "-m", "replay", "demo"], capture_output=True, text=True, check=True)
        seconds.append(time.perf_counter() - began)
        figures += [float(each.replace(",", "")) for each in re.findall(r"with up to ([\d,.]+)×", shown.stdout)]
    header("Runs of `replay demo`", "With a limit found", "Lowest", "Median", "Highest", "Seconds")
    spread = (f"{each(figures):,.0f}×" for each in (min, statistics.median, max))
    row(DEMOS, len(figures), *spread, f"{min(seconds):.1f}–{max(seconds):.1f}")


def memory():
    header("Volume", "Rows", "Rows in the largest cycle", "Peak memory")
    for volume in (1, 10, 100):
        command = [sys.executable, "-c", MEMORY_SCRIPT, REAL_DATA / "quotes", str(volume)]
        rows, largest, kilobytes = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
        row(volume, f"{rows:,}", f"{largest:,}", f"{kilobytes / 1000:,.0f} MB")


def main(*cases):
    """`cases` are "demo", "memory" or names of the zoo's queries."""
    if not cases or "demo" in cases:
        demos()
    if not REAL_DATA.is_dir():
        print("The rest needs the real quotes and trades.")
        return
    if not cases or "memory" in cases:
        memory()
    if not cases or ZOO.keys() & cases:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            zoo(cases)
