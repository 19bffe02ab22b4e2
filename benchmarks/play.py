"""`replay play` against polars' `write_ndjson`, and start-up against `import polars`, as whole processes."""

import subprocess
import sys
import tempfile
import time

import replay

QUOTES, TRADES = 5_000_000, 1_000_000
WRITE_NDJSON = """
import sys, polars
for path in sys.argv[1:]:
    polars.read_parquet(path).write_ndjson(sys.stdout.buffer)
"""


def best_seconds(arguments: list[str], folder: str, repeats: int) -> float:
    def seconds() -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    return min(seconds() for _ in range(repeats))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = ["quotes.parquet", "trades.parquet"]
        for frame, name in zip(replay.sample_market(QUOTES, TRADES), files, strict=True):
            frame.write_parquet(f"{folder}/{name}")

        print("| Input | `replay play` | `write_ndjson`, unmerged | Relative speed |\n|---|---|---|---|")
        for label, chosen in [(f"{QUOTES:,} quotes", files[:1]), (f"and {TRADES:,} trades", files)]:
            ours = best_seconds(["-m", "replay", "play", *chosen], folder, 3)
            theirs = best_seconds(["-c", WRITE_NDJSON, *chosen], folder, 3)
            print(f"| {label} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.2f}× |")

        print("\n| Start-up | Time | Relative to `import polars` |\n|---|---|---|")
        commands = {
            "import polars": ["-c", "import polars"],
            "import replay": ["-c", "import replay"],
            "replay --help": ["-m", "replay", "--help"],
            "from replay import AutoTuningSimulation": ["-c", "from replay import AutoTuningSimulation"],
        }
        times = {label: best_seconds(arguments, folder, 5) for label, arguments in commands.items()}
        for label, seconds in times.items():
            print(f"| `{label}` | {seconds * 1000:.0f} ms | {seconds / times['import polars']:.2f}× |")


if __name__ == "__main__":
    main()
