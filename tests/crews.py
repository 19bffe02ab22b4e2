"""Workers that run in this process, one after another. All but the calls through Ray is the code of a real run."""

import replay
from replay.testing import assert_same_rows
from replay.workers.messages import arguments_for
from replay.workers.results import leaves
from replay.workers.run import run_on
from replay.workers.worker import Worker


class InProcess:
    def __init__(self, workers):
        self.workers, self.processes = [Worker(number) for number in range(workers)], []

    def __len__(self):
        return len(self.workers)

    def load(self, packed_query):
        self.call("load", packed_query.opened)

    def call(self, method, *arguments):
        return [getattr(each, method)(*arguments_for(number, arguments)) for number, each in enumerate(self.workers)]

    def note_children(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.call("close")


def partitioned(query, workers=3, by="Sym", hire=InProcess, **options):
    return run_on(hire, query, by, workers, options)


def assert_as_one_process(query, workers=3, by="Sym", hire=InProcess, context="", **options):
    run = partitioned(query, workers, by, hire, **options)
    sim = replay.AutoTuningSimulation(**options)
    expected = query(sim)
    sim.run()
    for found, table in zip(leaves(run.result), leaves(expected), strict=True):
        assert_same_rows(found.to_polars(), table.to_polars(), f"{context} on {workers} workers:\n{table.explain()}\n")
    assert run.summary().rows == sim.summary().rows
    return run
