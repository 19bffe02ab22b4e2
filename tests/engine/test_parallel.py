"""Batches that are large enough to be shared between threads."""

import numpy as np
import polars as pl
import pytest
from helpers import stepping

from replay.engine import parallel
from replay.testing import assert_same_rows


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(parallel, "_threads", lambda: 4)


def test_shared_batches_equal_the_batch_answer():
    rows, n = 4 * parallel.SHARED_FROM_ROWS, pl.col("N")
    frame = pl.DataFrame({"N": np.arange(rows)}).with_columns(
        Timestamp=(n * 2000 // rows).cast(pl.Datetime("ms")),
        Key=n % 50 + n // 70_000 * 50,  # new keys come in every thread's share
        Size=pl.when(n % 7 > 0).then(n % 101),
    )
    sim = stepping()
    table = sim.add_table(frame)
    totals = table.where("N % 9 > 0").agg_by(["Sum=sum(Size)", "A=count_distinct(Size)", "B=count_distinct(N)"], "Key")
    joined = table.aj(table, "Key,Timestamp", "Last=N,LastSize=Size")
    sim.run()
    size, groups = pl.col("Size"), frame.filter(n % 9 > 0).group_by("Key", maintain_order=True)
    expected = groups.agg(Sum=size.sum(), A=size.n_unique().cast(pl.Int64), B=n.n_unique().cast(pl.Int64))
    assert_same_rows(totals.to_polars(), expected)
    lasts = {"Last": n.last().over("Key", "Timestamp"), "LastSize": size.last().over("Key", "Timestamp")}
    assert_same_rows(joined.to_polars(), frame.with_columns(**lasts))


def test_work_that_is_shared_again_keeps_its_order_and_its_errors():
    def shared(work, items):
        return parallel.map_in_parallel(work, items, parallel.SHARED_FROM_ROWS)

    products = shared(lambda one: shared(lambda other: one * other, range(8)), range(8))
    assert products == np.outer(range(8), range(8)).tolist()
    with pytest.raises(ZeroDivisionError):
        shared(lambda divisor: 1 / divisor, [3, 2, 1, 0])
