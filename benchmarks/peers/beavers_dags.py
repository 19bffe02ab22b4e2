"""The operators that beavers has, fed with the same batches. Its own replay driver would only add time."""

import importlib.util
import itertools

import polars as pl

IS_INSTALLED = importlib.util.find_spec("beavers") is not None


def _run(batches, build, *, keeps_all):
    import beavers
    import pandas as pd

    batches = iter(batches)
    first = next(batches)
    dag = beavers.Dag()
    source = dag.pl.source_df(first.schema)
    node, parts, now = build(dag, source), [], pd.Timestamp(0, tz="UTC")
    for batch in itertools.chain([first], batches):
        source.set_stream(batch)
        dag.execute(now)
        parts += [node.get_value()] if keeps_all else []
    return parts or [node.get_value()]


def last_by(batches):
    return _run(batches, lambda dag, source: dag.pl.last_by_keys(source, ["Sym"]), keeps_all=False)


def where(batches):
    return _run(
        batches, lambda dag, source: dag.pl.filter_stream(source, pl.col("BidSize") > 500), keeps_all=True
    )


def subscribe(batches, function):
    return _run(batches, lambda dag, source: dag.state(function).map(source), keeps_all=False)
