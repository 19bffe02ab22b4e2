"""The as-of join through every way in and out, beside the polars loop with polars' own readers and writers."""

import duckdb
import numpy as np
import polars as pl
import pyarrow.dataset

import replay
from benchmarks.common import best_of, fixed_step, market, simulation, slices
from benchmarks.peers import polars_loops as loops
from benchmarks.shapes import CYCLES, KEYS, ROWS
from replay.testing import assert_same_rows


def ways_in(folder, is_wanted):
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

    parquet = saved(pl.DataFrame.write_parquet, "parquet")
    kinds = {
        "pandas": ([frame.to_pandas() for frame in frames], pl.from_pandas),
        "Arrow": ([frame.to_arrow() for frame in frames], pl.from_arrow),
        "unsorted rows": (
            [frame[np.random.default_rng(0).permutation(frame.height)] for frame in frames],
            lambda frame: frame.sort("Timestamp", maintain_order=True),
        ),
        "LazyFrame": ([frame.lazy() for frame in frames], pl.LazyFrame.collect),
        "Parquet": (parquet, pl.read_parquet),
        "an Arrow dataset": (list(map(pyarrow.dataset.dataset, parquet)), lambda rows: pl.from_arrow(rows.to_table())),
        "DuckDB": ([duckdb.read_parquet(str(path)) for path in parquet], lambda rows: rows.pl()),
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
            return loops.aj(*(slices(read(each), origin, step, CYCLES) for each in sources), ["Price", "Size"], ["Sym"])

        if is_wanted(name):
            assert_same_rows(ours()[0].to_polars(), pl.concat(theirs()), f"From {name}: the loop disagrees. ")
            yield f"from {name}", best_of(ours), best_of(theirs)


def ways_out(folder, is_wanted):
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
            return finish(
                loops.aj(*(slices(each, origin, step, CYCLES) for each in frames), ["Price", "Size"], ["Sym"])
            )

        if is_wanted(name):
            yield f"to {name}", best_of(ours), best_of(theirs)
