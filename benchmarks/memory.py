"""Peak memory at ten times the rows, for operators whose state is bounded. Each run is a process of its own.

The rows come from Parquet files and no result is held, so what grows is the engine's state.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import DAY_START, header, row

FILE_ROWS, FEW_FILES, MANY_FILES = 250_000, 8, 80
ROWS_PER_SECOND, SYMBOLS = 10_000, 5000

PLAIN, TEXT, ORDERS = "Sym,Sent,Size", "Sym,Size,Text", "Order,Size"
KINDS = {PLAIN: "5,000 symbols", TEXT: "100 bytes of text", ORDERS: "keys that never repeat"}
CASES = [
    (PLAIN, "aj(rows, 'Sym,Timestamp', 'Other=Size')"),
    (PLAIN, "raj(rows, 'Sym,Timestamp<Timestamp', 'Other=Size', tolerance='1s')"),
    (PLAIN, "aj(rows, 'Sent', 'Other=Size', lateness='1s')"),
    (
        PLAIN,
        "update('T=Timestamp + 5 * SECOND').aj(rows, 'Sym,T>=Timestamp', 'Other=Size').agg_by('avg(Other)', 'Sym')",
    ),
    (PLAIN, "update('T=Timestamp - 5 * SECOND').aj(rows, 'Sym,T>=Timestamp', 'Other=Size')"),
    (PLAIN, "agg_by('sum(Size)', 'Sym')"),
    (PLAIN, "update_by(['A=ema(Size, `1s`)', 'B=rolling_sum(Size, `1s`)'], 'Sym')"),
    (PLAIN, "sort('Size').head(10)"),
    (PLAIN, "bars('1s', 'sum(Size)', 'Sym', fill=True).final()"),
    (PLAIN, "bars('1s', 'sum(Size)', 'Sym', time='Sent', lateness='1s')"),
    (PLAIN, "bars('1m', ['median(Size)', 'C=corr(Size, Size % 7)'], 'Sym')"),
    (PLAIN, "update_by(['A=rolling_median(Size, `1s`)', 'B=rolling_corr(Size, Size % 7, `1s`)'], 'Sym')"),
    (PLAIN, "window_join(rows, 'Sym', ('-1s', '1s'), ['A=sum(Size)', 'B=median(Size)'])"),
    (PLAIN, "where_in(rows.where('Size < 100'), 'Sym')"),
    (TEXT, "where('Size == 0')"),
    (TEXT, "last_by('Sym')"),
    (TEXT, "first_by('Sym')"),
    (TEXT, "bars('1m', 'last(Text)', 'Sym')"),
    (TEXT, "aj(rows, 'Sym,Timestamp', 'Other=Text')"),
    (ORDERS, "update_by('rolling_sum(Size, `1s`)', 'Order')"),
    (ORDERS, "aj(rows, 'Order,Timestamp', 'Other=Size', tolerance='1s')"),
    (ORDERS, "bars('1s', 'sum(Size)', 'Order')"),
    (ORDERS, "sessions('1s', 'sum(Size)', 'Order')"),
    (ORDERS, "window_join(rows, 'Order', ('-1s', '1s'), 'Other=sum(Size)')"),
    (ORDERS, "update_by('rolling_quantile(Size, 0.9, `1s`)', 'Order')"),
]
HELD = ("where(", "last_by", "first_by", "agg_by", "sort")
"""These results are small, so they are kept, with whatever they keep alive."""

# A fixed step gives short and long runs equal batches. Unlike ru_maxrss, VmHWM leaves out the parent process.
PROGRAM = """
import replay
sim = replay.AutoTuningSimulation(min_step="10s", max_step="10s", progress=False)
rows = sim.add_table({files!r}, columns={columns!r})
result = rows.{query}
del rows{others}
sim.run()
print(sim.summary().rows, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def write(folder):
    rng = np.random.default_rng(0)
    symbols = pl.Series([f"S{number:04}" for number in range(SYMBOLS)])
    for number in range(MANY_FILES):
        serials = np.arange(FILE_ROWS) + number * FILE_ROWS
        nanos = DAY_START + serials * (10**9 // ROWS_PER_SECOND)
        times = {"Timestamp": nanos, "Sent": nanos - rng.integers(0, 10**9, FILE_ROWS)}
        digits = pl.Series(serials).cast(pl.String)
        pl.DataFrame(times).cast(pl.Datetime("ns", "UTC")).with_columns(
            Sym=symbols.gather(rng.integers(0, SYMBOLS, FILE_ROWS)),
            Size=rng.integers(0, 1000, FILE_ROWS),
            Text=digits.str.pad_start(100, "x"),
            Order=digits.str.pad_start(16, "O"),
        ).write_parquet(folder / f"{number:03}.parquet", compression="lz4")
    return sorted(map(str, folder.iterdir()))


def peak_bytes(files, columns, query):
    others = "" if query.startswith(HELD) else ", result"
    program = PROGRAM.format(files=files, columns=columns.split(","), query=query, others=others)
    rows, kibibytes = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout.split()
    assert int(rows) == len(files) * FILE_ROWS
    return int(kibibytes) * 1024


def main(*operators):
    header("Query", "Rows have", *(f"{files * FILE_ROWS // 10**6}M rows" for files in (FEW_FILES, MANY_FILES)), "Ratio")
    with tempfile.TemporaryDirectory() as name:
        files = write(Path(name))
        for columns, query in CASES:
            if not operators or query.startswith(operators):
                few, many = (peak_bytes(files[:count], columns, query) for count in (FEW_FILES, MANY_FILES))
                sizes = (f"{each / 1e6:,.0f} MB" for each in (few, many))
                row(f"``{query}``", KINDS[columns], *sizes, f"{many / few:.2f}×")
