"""The command line beside polars scripts that do the same, and start-up, all as whole processes."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import best_of, header, market, row, seconds, times_faster

FILES = ["quotes.parquet", "trades.parquet"]
WRITE_NDJSON = """
import sys, polars as pl
for path in sys.argv[1:]:
    pl.read_parquet(path).write_ndjson(sys.stdout.buffer)
"""
QUERY = """
def query(sim):
    return sim.add_table("quotes.parquet").aj(sim.add_table("trades.parquet"), "Sym,Timestamp")
"""
LOOP = f"""
import sys; sys.path.append({str(Path(__file__).parents[1])!r})
import polars as pl
from benchmarks.common import fixed_step, slices
from benchmarks.peers.polars_loops import aj
frames = [pl.read_parquet(path) for path in {FILES}]
origin, step = fixed_step(frames, 388)
aj(*(slices(frame, origin, step, 388) for frame in frames), ["Price", "Size"], ["Sym"])
"""
"""The same join in as many cycles as steps of a minute make."""
COMMANDS = {
    "`replay run`, the join": (["run", "query.py", "--min-step", "1m", "--max-step", "1m"], [LOOP]),
    "`replay play`, one file": (["play", FILES[0]], [WRITE_NDJSON, FILES[0]]),
    "`replay play`, two files": (["play", *FILES], [WRITE_NDJSON, *FILES]),
}
START_UPS = {
    "import polars": ["-c", "import polars"],
    "import replay": ["-c", "import replay"],
    "replay --help": ["-m", "replay", "--help"],
    "from replay import AutoTuningSimulation": ["-c", "from replay import AutoTuningSimulation"],
}


def main():
    with tempfile.TemporaryDirectory() as folder:

        def best(*arguments):
            command = [sys.executable, *arguments]
            return best_of(lambda: subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True), 5)

        Path(folder, "query.py").write_text(QUERY)
        header("Command", "Quotes", "replay", "polars script", "Ratio")
        for quotes in (2_000_000, 20_000_000):
            for frame, name in zip(market(quotes, quotes // 5, 5000), FILES, strict=True):
                frame.write_parquet(Path(folder, name))
            for label, (arguments, script) in COMMANDS.items():
                ours, theirs = best("-m", "replay", *arguments), best("-c", *script)
                row(label, f"{quotes // 10**6}M", seconds(ours), seconds(theirs), times_faster(ours, theirs))

        header("Start-up", "Time")
        for label, arguments in START_UPS.items():
            row(f"`{label}`", seconds(best(*arguments)))
