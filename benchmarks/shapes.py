"""Every operator on inputs that nothing was tuned for. Each shape changes one thing from the plain one."""

import polars as pl

import replay
from benchmarks import operators
from benchmarks.asof import join
from benchmarks.common import market
from benchmarks.contest import Job

ROWS, KEYS, CYCLES = 2_000_000, 500, 200


def changed(*expressions):
    return lambda frame: frame.with_columns(*expressions)


def in_small_chunks(frame):
    return pl.concat(
        [part.select(pl.all().gather(pl.int_range(pl.len()))) for part in frame.iter_slices(500)], rechunk=False
    )


NUMBER = pl.col("Sym").str.slice(1).cast(pl.Int64)
NEED_ONE_VALUE = ("aj", "natural_join", "last_by", "first_by", "fill", "ema", "sort.head", "sort", "head", "tail")
SHAPES = {
    "plain": {},
    "1,000 rows": {"rows": 1000, "cycles": 50},
    "100,000 rows": {"rows": 100_000, "cycles": 50},
    # Joins off the clock, with the sorted copies that compare them with the loop, do not fit in 24 GB.
    "50M rows": {"rows": 50_000_000, "but": ("aj off the clock", "aj with lateness")},
    "1 key": {"keys": 1},
    "1M keys": {"keys": 1_000_000, "cycles": 50},
    "option symbols": {"reshape": changed(pl.format("{} 240315C00150000", "Sym").alias("Sym"))},
    "integer keys": {"reshape": changed(NUMBER)},
    "category keys": {"reshape": changed(pl.col("Sym").cast(pl.Categorical))},
    "two-column keys": {
        "reshape": changed((NUMBER % 7).alias("Venue"), pl.col("Sym").str.head(4)),
        "by": ("Sym", "Venue"),
    },
    "3 columns": {"reshape": lambda frame: frame[:, :3], "only": NEED_ONE_VALUE},
    "200 columns": {
        "rows": 500_000,
        "reshape": changed(*((NUMBER + n).alias(f"C{n}") for n in range(196))),
        "payload": "C1",
    },
    "short string payload": {"reshape": changed(pl.col("Sym").alias("Note")), "payload": "Note"},
    "long string payload": {
        "reshape": changed(pl.format("a note of some length on {}", "Sym").alias("Note")),
        "payload": "Note",
    },
    "heavy ties": {"reshape": changed(pl.col("Timestamp").dt.truncate("1m"))},
    "microseconds, with nulls": {
        "reshape": changed(
            pl.col("Timestamp").dt.cast_time_unit("us"), pl.when(NUMBER % 3 > 0).then(NUMBER).alias("Odd")
        ),
        "payload": "Odd",
    },
    "small chunks": {"reshape": in_small_chunks},
    "10,000 cycles": {"rows": 200_000, "keys": 20, "cycles": 10_000},
    # The loops take up to several minutes each.
    "100,000 cycles": {"rows": 1_000_000, "keys": 20, "cycles": 100_000, "only": ("aj", "last_by", "where")},
    "200 tables": {},
}


def shape_jobs(rows=ROWS, keys=KEYS, cycles=CYCLES, reshape=None, by=("Sym",), payload=None, only=None, but=()):
    quotes, trades = market(rows, rows // 5, keys, seed=7)
    if reshape:
        quotes, trades = reshape(quotes), reshape(trades)
    right = trades.rename({payload: "Payload"}) if payload else trades
    columns = [name for name in ("Price", "Payload" if payload else "Size") if name in right]
    as_of = join("aj", quotes, right, columns, "TradeTime", by)
    jobs = [job for job in [as_of, *operators.jobs(quotes, trades, by)] if job.name not in but]
    return [(job, cycles) for job in jobs if not only or job.name in only]


def many_tables():
    frames = [market(10_000, 1, 5, seed=seed)[0] for seed in range(200)]

    def loop(*tables):
        return [pl.concat(batches).sort("Timestamp", maintain_order=True) for batches in zip(*tables, strict=True)]

    return [(Job("merge", tuple(frames), replay.merge, {"polars": loop}), CYCLES)]


def jobs_of(shape):
    return many_tables() if shape == "200 tables" else shape_jobs(**SHAPES[shape])
