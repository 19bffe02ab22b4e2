"""Runs `deephaven_worker.py` in the Python that DEEPHAVEN_PYTHON names, if it is set."""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import pyarrow.parquet as pq


def timings(quotes, trades, jobs, most_seconds=math.inf):
    """Seconds for each (query name, cycles), infinite if it was cut off; or nothing if Deephaven is not installed."""
    python = os.environ.get("DEEPHAVEN_PYTHON")
    if not python or not jobs:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in {"quotes": quotes, "trades": trades}.items():
            # Deephaven's reader fails on the pages that pyarrow writes by default.
            pq.write_table(
                frame.to_arrow(), Path(folder, f"{name}.parquet"), data_page_version="1.0", compression="zstd"
            )
        # -P keeps this folder off the path, where this file would hide the real package.
        worker = [python, "-P", str(Path(__file__).with_name("deephaven_worker.py")), folder, json.dumps(jobs)]
        ended = subprocess.run([*worker, str(most_seconds)], capture_output=True, text=True)
        if ended.returncode:
            raise RuntimeError(f"Deephaven failed:\n{ended.stdout[-2000:]}{ended.stderr[-4000:]}")
        return dict(zip(jobs, json.loads(Path(folder, "seconds.json").read_text()), strict=True))
