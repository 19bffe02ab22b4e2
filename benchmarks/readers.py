"""Replaying text files, from `add_table` to the last row, beside the libraries that only read them.

`python -m benchmarks readers large` measures the memory for a 5 GB CSV file instead. It needs 8 GB of disk.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

import replay
from benchmarks.common import DAY_START, best_of, header, market, row, seconds

READERS = {
    "csv": {"pyarrow": pyarrow.csv.read_csv},
    "jsonl": {"pyarrow": pyarrow.json.read_json, "polars": pl.read_ndjson},
}
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "quoted.csv": lambda frame, file: frame.write_csv(file, quote_style="non_numeric"),
    "jsonl": pl.DataFrame.write_ndjson,
}
# The title, the writer, the compression's suffix, the rows and the files.
CASES = [
    ("CSV", "csv", "", 2_000_000, 1),
    ("CSV, too large to keep in memory", "csv", "", 10_000_000, 1),
    ("CSV with its text in quotes", "quoted.csv", "", 2_000_000, 1),
    ("CSV, gzip", "csv", ".gz", 2_000_000, 1),
    ("CSV, zstd", "csv", ".zst", 2_000_000, 1),
    ("CSV", "csv", "", 2_000_000, 100),
    ("JSON Lines", "jsonl", "", 2_000_000, 1),
    ("JSON Lines, gzip", "jsonl", ".gz", 2_000_000, 1),
    ("JSON Lines, zstd", "jsonl", ".zst", 2_000_000, 1),
    ("JSON Lines", "jsonl", "", 2_000_000, 100),
]
LARGE_BYTES = 5 * 10**9
LARGE_PROGRAM = """
import sys, time, replay
began = time.perf_counter()
sim = replay.AutoTuningSimulation(progress=False)
totals = sim.add_table(sys.argv[1]).agg_by("N=count()", "Sym")
sim.run()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - began, peak * 1024, totals["N"].sum())
"""


def write(folder, writer, suffix, rows, files):
    paths = [folder / f"{number}.{writer}{suffix}" for number in range(files)]
    for path, frame in zip(paths, market(rows, 1, 5000)[0].iter_slices(rows // files), strict=True):
        WRITERS[writer](frame, plain := folder / "plain")
        codec = {".gz": "gzip", ".zst": "zstd"}.get(suffix)
        path.write_bytes(pa.Codec(codec, 1).compress(plain.read_bytes())) if codec else plain.rename(path)
    return paths


def replay_all(paths, rows):
    sim = replay.AutoTuningSimulation(progress=False)
    sim.add_table(paths)
    assert sim.run().summary().rows == rows


def compare(title, writer, suffix, rows, files):
    with tempfile.TemporaryDirectory() as folder:
        paths = write(Path(folder), writer, suffix, rows, files)
        ours = best_of(lambda: replay_all(paths, rows))
        readers = READERS[writer.split(".")[-1]]
        theirs = {name: best_of(lambda read=read: [read(path) for path in paths]) for name, read in readers.items()}
    fastest = min(theirs, key=theirs.get)
    reader = f"{seconds(theirs[fastest])} ({fastest})"
    row(title, f"{rows // 10**6}M", files, seconds(ours), reader, f"{ours / theirs[fastest]:.2f}×")


def large(size=LARGE_BYTES):
    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(folder, "quotes.csv"), 0
        with path.open("wb", buffering=0) as file:
            while file.tell() < size:
                quotes, _ = market(2_000_000, 1, 5000, seed=rows, start=DAY_START + rows // 2_000_000 * 86_400 * 10**9)
                quotes.write_csv(file, include_header=not rows)
                rows += quotes.height
        printed = subprocess.run([sys.executable, "-c", LARGE_PROGRAM, path], check=True, capture_output=True).stdout
        elapsed, peak, counted = map(float, printed.split())
        assert counted == rows
        header("CSV file", "Rows", "Time", "Peak memory")
        row(f"{path.stat().st_size / 1e9:.1f} GB", f"{rows / 1e6:.0f}M", seconds(elapsed), f"{peak / 1e6:,.0f} MB")


def main(*cases):
    if cases == ("large",):
        large()
        return
    header("Source", "Rows", "Files", "replay", "Reading alone", "replay ÷ reading")
    for case in CASES:
        compare(*case)
