"""Histories of tables with thousands of open rows: the memory that they hold, and their previews."""

import numpy as np
import polars as pl
import pytest
from helpers import at, stepping


def held_bytes(table):
    history, owners = table._history, {}
    for batch in (*history._held, *history._recent, *history._parked._batches):
        for column in batch.added.values():
            array = column.values
            while isinstance(array.base, np.ndarray):
                array = array.base
            owners[id(array)] = array.nbytes
    return sum(owners.values())


def markout(sim, quote_every):
    times = np.sort(np.random.default_rng(0).random(72_000)) * 60
    trades = pl.DataFrame({"Timestamp": (times * 1e9).astype(np.int64)}).cast(pl.Datetime("ns", "UTC"))
    seconds = range(0, 60, quote_every)
    quotes = sim.add_table(at(*seconds, Bid=seconds))
    return sim.add_table(trades).update("Later=Timestamp + '20s'").aj(quotes, "Later>=Timestamp", "Bid")


QUERIES = {
    "few of the waiting rows change": lambda sim: markout(sim, 60),
    "few of the changed rows are final": lambda sim: markout(sim, 1).update_by("Sum=cum_sum(Bid)").update("X=Sum + 1"),
}


@pytest.mark.parametrize("query", QUERIES)
def test_a_history_holds_little_more_than_its_rows(query):
    sim = stepping()
    table = QUERIES[query](sim)
    sim.run()
    assert held_bytes(table) < 2 * table.to_polars().estimated_size()


@pytest.mark.parametrize("query", QUERIES)
def test_a_preview_has_the_newest_rows_however_many_are_open(query):
    sim = stepping("7s")
    table = QUERIES[query](sim)
    for _ in sim.cycles():
        assert table.preview(3).equals(table.to_polars().tail(3))


def test_a_preview_has_the_newest_rows_if_they_are_final_and_many_older_ones_are_open():
    sim = stepping("1d")
    left = sim.add_table(at(*range(12_000), Key=[0] * 11_999 + [1]))
    table = left.natural_join(sim.add_table(at(0, Key=[1], Value=[5])).first_by("Key"), "Key", "Value")
    sim.run()
    assert table.preview(2)["Value"].to_list() == [None, 5]
