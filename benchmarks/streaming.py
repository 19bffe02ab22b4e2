"""Parquet files larger than memory, through `aj` and `agg_by` with default settings."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import DAY_START, header, market, row, seconds, timed, times_faster

PREAMBLE = """
import resource, sys, time, polars as pl, replay.simulation
began = time.perf_counter()
"""
REPLAY = """
sim = replay.AutoTuningSimulation()
quotes, trades = sim.add_table("quotes"), sim.add_table("trades")
joined = quotes.aj(trades, "Sym,Timestamp")
totals = joined.agg_by(["N=count()", "Volume=sum(Size)"], "Sym")
{forget}
sim.run()
answer = totals.to_polars()
"""
PROGRAMS = {
    "every table held": REPLAY.format(forget=""),
    "the join not held": REPLAY.format(forget="del joined"),
    "polars": """
quotes, trades = pl.read_parquet("quotes"), pl.read_parquet("trades")
joined = quotes.join_asof(trades, on="Timestamp", by="Sym", check_sortedness=False)
answer = joined.group_by("Sym").agg(N=pl.len(), Volume=pl.col("Size").sum())
""",
}
# Unlike ru_maxrss, VmHWM does not count the process that started this one.
REPORT = """
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - began, peak * 1024, answer["N"].sum(), answer["Volume"].sum())
"""
JOINED_ROW_BYTES = 72
DAY_QUOTES, DAY_TRADES = 16_000_000, 4_000_000


def write(folder, days, files_per_day):
    for name in ("quotes", "trades"):
        (folder / name).mkdir(parents=True)
    for day in range(days):
        frames = market(DAY_QUOTES, DAY_TRADES, 5000, seed=day, start=DAY_START + day * 86_400 * 10**9)
        for name, frame in zip(("quotes", "trades"), frames, strict=True):
            for number, part in enumerate(frame.iter_slices(frame.height // files_per_day)):
                part.write_parquet(folder / name / f"{day:02}-{number:03}.parquet")


def measure(folder, program, repeats):
    command = [sys.executable, "-c", PREAMBLE + PROGRAMS[program] + REPORT]
    runs = [subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout.split() for _ in range(repeats)]
    return min(float(run[0]) for run in runs), max(int(run[1]) for run in runs), runs[0][2:]


def seconds_to_write(size):
    """What the disk alone takes for as many bytes as a held join spills."""
    block = bytes(32 << 20)
    with tempfile.TemporaryFile(buffering=0) as file:
        return timed(lambda: [file.write(block) for _ in range(size // len(block))])[0]


def main():
    header("Rows", "Files", "Tables", "Time", "Peak memory", "polars, read and join once")
    for days, files_per_day in [(1, 1), (10, 1), (1, 50), (10, 50)]:
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), days, files_per_day)
            # polars needs some 2 GB a day, so it sits out the long runs.
            peer = measure(name, "polars", 3) if days == 1 else None
            for program in list(PROGRAMS)[:2]:
                elapsed, peak, answer = measure(name, program, 3 if days == 1 else 1)
                assert int(answer[0]) == days * DAY_QUOTES
                assert peer is None or answer == peer[2]
                against = (
                    f"{seconds(peer[0])} ({times_faster(elapsed, peer[0])}), {peer[1] / 1e6:,.0f} MB" if peer else ""
                )
                rows = f"{days * (DAY_QUOTES + DAY_TRADES) // 10**6}M"
                row(rows, f"{2 * days * files_per_day:,}", program, seconds(elapsed), f"{peak / 1e6:,.0f} MB", against)
    header("Writing the join's bytes to a temporary file", "Time")
    for size in (days * DAY_QUOTES * JOINED_ROW_BYTES for days in (1, 10)):
        row(f"{size / 1e9:.1f} GB", seconds(seconds_to_write(size)))
