"""The operators that beavers has, fed with the same batches."""

import bisect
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


def last_by(batches, keys):
    return _run(batches, lambda dag, source: dag.pl.last_by_keys(source, keys), keeps_all=False)


def where(batches):
    return _run(batches, lambda dag, source: dag.pl.filter_stream(source, pl.col("BidSize") > 500), keeps_all=True)


def replayed(frame, function):
    """One cycle per distinct time, through beavers' replay driver."""
    import beavers
    import pandas as pd
    from beavers.replay import ReplayContext, ReplayDriver

    nanos = frame["Timestamp"].to_physical().to_list()

    class Source:
        position = 0

        def read_to(self, timestamp):
            start, self.position = self.position, bisect.bisect_right(nanos, timestamp.value, self.position)
            return frame.slice(start, self.position - start)

        def get_next(self):
            return pd.Timestamp(nanos[self.position] if self.position < len(nanos) else nanos[-1] + 1, tz="UTC")

    dag = beavers.Dag()
    dag.state(function).map(dag.pl.source_df(frame.schema, "rows"))
    first, last = (pd.Timestamp(each, tz="UTC") for each in (nanos[0], nanos[-1]))
    ReplayDriver.create(dag, ReplayContext(first, last, pd.Timedelta(1)), {"rows": lambda _: Source()}, {}).run()
    assert dag.get_cycle_id() >= len(nanos)
