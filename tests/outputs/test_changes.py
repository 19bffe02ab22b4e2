import polars as pl
import pytest
from helpers import at, counting, stepping

import replay

QUERIES = {
    "appends": (lambda trades: trades.where("Size > 100"), "N"),
    "last_by": (lambda trades: trades.last_by("Sym"), "Sym"),
    "rows come and go": (lambda trades: trades.last_by("Sym").where("N % 2 == 0"), "Sym"),
    "top three": (lambda trades: trades.sort("Price").head(3), "N"),
    "tail": (lambda trades: trades.tail(7), "N"),
    "open bars": (lambda trades: trades.bars("30m", ["V=sum(Size)", "First=min(N)"], "Sym"), "First"),
}


@pytest.mark.parametrize("name", QUERIES)
def test_the_changes_rebuild_the_table_after_every_cycle(name):
    build, key = QUERIES[name]
    trades = replay.sample_market(quotes=0, trades=300, symbols=5)[1].with_row_index("N")
    sim, copy = stepping("7m"), {}

    def apply(batch):
        for row in batch.iter_rows(named=True):
            change = row.pop("Change")
            before = copy.pop(row[key], None)
            assert change == ("added" if before is None else "removed" if before == row else "modified")
            if change != "removed":
                copy[row[key]] = row

    table = build(sim.add_table(trades)).subscribe(apply, changes=True)
    for _ in sim.cycles():
        assert copy == {row[key]: row for row in table.to_polars().iter_rows(named=True)}
    assert copy


def test_a_row_from_before_the_start_is_added_before_it_is_modified_or_removed():
    sim, seen = stepping(start="1970-01-01 00:00:02"), []
    latest = sim.add_table(at(0, 1, 2, 3, 4, 5, K=list("abaaab"), V=[1, 1, 2, 3, -1, -1])).last_by("K").where("V > 0")
    latest.subscribe(lambda batch: seen.extend(batch.select("K", "V", "Change").rows()), changes=True)
    sim.set_minimum_step_nanos(10**8).set_maximum_step_nanos(10**8).run()
    assert seen == [("a", 2, "added"), ("a", 3, "modified"), ("a", 3, "removed")]


def test_a_column_of_that_name_is_refused():
    with pytest.raises(replay.QueryError, match="Rename the table's own"):
        stepping().add_table(counting(3).with_columns(Change=pl.lit(1))).subscribe(print, changes=True)
