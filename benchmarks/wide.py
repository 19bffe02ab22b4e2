"""Inputs that nothing was tuned for, beside the polars loop, and every way in and out. Worst first."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import replay
from benchmarks.asof import join
from benchmarks.common import best_of, fixed_step, header, market, row, seconds, simulation, slices, times_faster
from benchmarks.contest import Job
from benchmarks.operators import TOTALS
from benchmarks.peers import polars_loops as loops

ROWS, KEYS, CYCLES = 2_000_000, 500, 200


def changed(*expressions):
    return lambda frame: frame.with_columns(*expressions)


def in_small_chunks(frame):
    return pl.concat(
        [part.select(pl.all().gather(pl.int_range(pl.len()))) for part in frame.iter_slices(500)], rechunk=False
    )


NUMBER = pl.col("Sym").str.slice(1).cast(pl.Int64)
SHAPES = {
    "1,000 rows": {"rows": 1000, "cycles": 50},
    "100,000 rows": {"rows": 100_000, "cycles": 50},
    "50M rows": {"rows": 50_000_000},
    "1 key": {"keys": 1},
    "1M keys": {"keys": 1_000_000, "cycles": 50},
    "option symbols": {"reshape": changed(pl.format("{} 240315C00150000", "Sym").alias("Sym"))},
    "integer keys": {"reshape": changed(NUMBER)},
    "category keys": {"reshape": changed(pl.col("Sym").cast(pl.Categorical))},
    "two-column keys": {
        "reshape": changed((NUMBER % 7).alias("Venue"), pl.col("Sym").str.head(4)),
        "by": ("Sym", "Venue"),
    },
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
    "4,000 small chunks": {"reshape": in_small_chunks},
    "100,000 cycles": {"rows": 1_000_000, "keys": 20, "cycles": 100_000, "only": 1},
}


def keyed_cases(rows=ROWS, keys=KEYS, cycles=CYCLES, reshape=None, by=("Sym",), payload=None, only=3):
    quotes, trades = market(rows, rows // 5, keys, seed=7)
    if reshape:
        quotes, trades = reshape(quotes), reshape(trades)
    columns = ["Price", "Size"]
    if payload:
        trades, columns = trades.rename({payload: "Payload"}), ["Price", "Payload"]
    jobs = [
        join("aj", quotes, trades, columns, "TradeTime", by),
        Job(
            "last_by", (quotes,), lambda table: table.last_by(by), {"polars": partial(loops.last_by, keys=by)}, list(by)
        ),
        Job(
            "agg_by",
            (quotes,),
            lambda table: table.agg_by(TOTALS, by),
            {"polars": partial(loops.agg_by, keys=by)},
            list(by),
        ),
    ]
    for job in jobs[:only]:
        ours, peers = job.time(cycles)
        yield job.name, ours, peers["polars"]


def many_tables():
    frames = [market(10_000, 1, 5, seed=seed)[0] for seed in range(200)]

    def loop(*tables):
        return [pl.concat(batches).sort("Timestamp", maintain_order=True) for batches in zip(*tables, strict=True)]

    ours, peers = Job("merge", tuple(frames), replay.merge, {"polars": loop}).time(CYCLES)
    yield "`merge`", "200 tables", ours, peers["polars"]


def ways_in(folder):
    """The join from each kind of source, beside polars reading that source and looping."""
    frames = market(ROWS, ROWS // 5, KEYS, seed=7)
    origin, step = fixed_step(frames, CYCLES)

    def saved(write, suffix):
        paths = [folder / f"{number}.{suffix}" for number in range(2)]
        for frame, path in zip(frames, paths, strict=True):
            write(frame, path)
        return paths

    def parsed(frame):
        return frame.with_columns(pl.col("Timestamp").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="ns"))

    kinds = {
        "pandas": ([frame.to_pandas() for frame in frames], pl.from_pandas),
        "Arrow": ([frame.to_arrow() for frame in frames], pl.from_arrow),
        "unsorted rows": (
            [frame[np.random.default_rng(0).permutation(frame.height)] for frame in frames],
            lambda frame: frame.sort("Timestamp", maintain_order=True),
        ),
        "LazyFrame": ([frame.lazy() for frame in frames], pl.LazyFrame.collect),
        "Parquet": (saved(pl.DataFrame.write_parquet, "parquet"), pl.read_parquet),
        "Arrow IPC": (saved(pl.DataFrame.write_ipc, "arrow"), pl.read_ipc),
        "CSV": (saved(pl.DataFrame.write_csv, "csv"), lambda path: parsed(pl.read_csv(path))),
        "JSON Lines": (
            saved(
                lambda frame, path: frame.with_columns(pl.col("Timestamp").dt.to_string("iso:strict")).write_ndjson(
                    path
                ),
                "jsonl",
            ),
            lambda path: parsed(pl.read_ndjson(path)),
        ),
    }
    for name, (sources, read) in kinds.items():

        def ours(sources=sources):
            sim = simulation(step)
            quotes, trades = map(sim.add_table, sources)
            return quotes.aj(trades, "Sym,Timestamp"), sim.run()

        def theirs(sources=sources, read=read):
            return loops.aj(*(slices(read(each), origin, step, CYCLES) for each in sources), ["Price", "Size"])

        yield "`aj`", f"from {name}", best_of(ours), best_of(theirs)


def ways_out(folder):
    """The join with each kind of output, beside the polars loop and polars' own conversion or writer."""
    frames = market(ROWS, ROWS // 5, KEYS, seed=7)
    origin, step = fixed_step(frames, CYCLES)

    def whole(method, *arguments):
        return lambda parts: getattr(pl.concat(parts), method)(*arguments)

    def subscriber(format, convert):
        return (
            lambda table: table.subscribe(len, format=format),
            None,
            lambda parts: [len(convert(each)) for each in parts],
        )

    kinds = {
        "`to_polars`": (None, replay.Table.to_polars, pl.concat),
        "`to_pandas`": (None, replay.Table.to_pandas, whole("to_pandas")),
        "`to_arrow`": (None, replay.Table.to_arrow, whole("to_arrow")),
        "a polars subscriber": subscriber("polars", lambda batch: batch),
        "a pandas subscriber": subscriber("pandas", pl.DataFrame.to_pandas),
        "an Arrow subscriber": subscriber("arrow", pl.DataFrame.to_arrow),
        "`write_parquet`": (
            lambda table: table.write_parquet(folder / "a"),
            None,
            whole("write_parquet", folder / "b"),
        ),
        "`write_csv`": (lambda table: table.write_csv(folder / "a"), None, whole("write_csv", folder / "b")),
    }
    for name, (before, after, finish) in kinds.items():

        def ours(before=before, after=after):
            sim = simulation(step)
            quotes, trades = map(sim.add_table, frames)
            joined = quotes.aj(trades, "Sym,Timestamp")
            return before and before(joined), sim.run(), after and after(joined)

        def theirs(finish=finish):
            return finish(loops.aj(*(slices(each, origin, step, CYCLES) for each in frames), ["Price", "Size"]))

        yield "`aj`", f"to {name}", best_of(ours), best_of(theirs)


def main(*names):
    results = []
    for shape, options in SHAPES.items():
        if not names or shape in names:
            results += [(f"`{name}`", shape, *times) for name, *times in keyed_cases(**options)]
    with tempfile.TemporaryDirectory() as folder:
        for name, cases in {
            "tables": many_tables(),
            "in": ways_in(Path(folder)),
            "out": ways_out(Path(folder)),
        }.items():
            results += cases if not names or name in names else []
    header("Query", "Case", "replay", "polars loop", "Ratio")
    for query, case, ours, theirs in sorted(results, key=lambda result: result[3] / result[2]):
        row(query, case, seconds(ours), seconds(theirs), times_faster(ours, theirs))
