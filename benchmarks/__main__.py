"""`python -m benchmarks [SECTION [CASE...]]` prints the tables of docs/benchmarks.md and benchmarks-detail.md."""

import importlib
import sys

SECTIONS = (
    "asof",
    "queries",
    "operators",
    "process",
    "wide",
    "scaling",
    "overheads",
    "streaming",
    "readers",
    "memory",
    "tuning",
    "capacity",
    "workers",
    "cli",
    "systems",
)

if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] not in SECTIONS:
        sys.exit(f"The sections are: {', '.join(SECTIONS)}.")
    for section in sys.argv[1:2] or SECTIONS:
        print(f"\n## {section}")
        importlib.import_module(f"benchmarks.{section}").main(*sys.argv[2:])
