"""What is handed over is final, and is not history."""

import polars as pl
import pytest
from helpers import at, collected, counting, stepping

import replay

START = "1970-01-01 00:00:05"


def flat(batches):
    return [value for batch in batches for value in batch]


@pytest.mark.parametrize("step", ["1s", "1h"])
def test_revised_rows_from_before_start_are_not_handed_over(step):
    sim = stepping(step, start=START)
    trades, quotes = sim.add_table(at(1, 2, 7, N=[1, 2, 7])), sim.add_table(at(0, 6, Bid=[10, 11]))
    joined = trades.natural_join(quotes.last_by(), [], "Bid")
    tables = joined, joined.tail(5), joined.sort("N").head(5), replay.merge(joined, joined.where("false"))
    seen = [collected(table, "N") for table in tables]
    first = collected(joined.first_by(), "N")
    sim.run()
    assert (seen, first) == ([[[7]]] * 4, [])


def test_a_group_from_before_start_is_handed_over_when_its_values_change():
    sim = stepping(start=START)
    highs = collected(sim.add_table(at(1, 6, 8, N=[5, 3, 9])).agg_by("max(N)"), "N")
    sim.run()
    assert highs == [[9]]


def test_a_bar_off_the_clock_is_handed_over_if_it_has_a_row_from_after_start():
    sim = stepping(start=START)
    table = sim.add_table(at(1, 3, 6).with_columns(Sent=at(0, 2, 3)["Timestamp"]))
    counts = collected(table.bars("2s", "N=count()", time="Sent"), "N")
    sim.run()
    assert counts == [[2]]


def test_a_sink_on_operators_added_after_the_run_leaves_history_out(tmp_path):
    sim = stepping(start=START)
    table = sim.add_table(counting(9))
    sim.run()
    replay.merge(table.where("N % 2 == 0"), table.where("N == 7")).write_parquet(tmp_path / "rows")
    table.bars("2s", "sum(N)").write_parquet(tmp_path / "bars")
    assert pl.read_parquet(tmp_path / "rows")["N"].to_list() == [6, 7, 8]
    assert pl.read_parquet(tmp_path / "bars")["N"].to_list() == [4 + 5, 6 + 7, 8]


def markout(table):
    return table.update("Later=Timestamp + '3s'").aj(table, "Later>=Timestamp", "Then=N")


@pytest.mark.parametrize("step", ["1s", "1h"])
@pytest.mark.parametrize(
    ("query", "handed_over", "held_back"),
    [
        (markout, [0, 1, 2, 3, 4], 3),
        (lambda table: markout(table).where("N != 6"), [0, 1, 2, 3, 4], 2),
        (lambda table: markout(table).update_by("cum_sum(N)"), [0, 1, 3, 6, 10], 3),
        (lambda table: table.raj(table.where("N % 5 == 0"), "Timestamp", "Then=N"), [0, 1, 2, 3, 4, 5], 2),
        (lambda table: table.bars("3s", "sum(N)"), [3, 12], 1),
        (lambda table: table.bars("3s", "sum(N)").map_batches(lambda batch: batch), [3, 12], 1),
    ],
)
def test_rows_still_open_at_end_are_held_back_and_counted(query, handed_over, held_back, step):
    sim = stepping(step, end="1970-01-01 00:00:07.5")
    seen = collected(query(sim.add_table(counting(20))), "N")
    sim.run()
    assert (flat(seen), sim.summary().held_back_rows) == (handed_over, held_back)
    assert "still open" in repr(sim.summary())


def test_an_end_past_the_data_holds_nothing_back():
    sim = stepping(end="1970-01-01 00:01")
    seen = collected(markout(sim.add_table(counting(5))), "N")
    sim.run()
    assert (flat(seen), sim.summary().held_back_rows) == ([0, 1, 2, 3, 4], 0)


@pytest.mark.parametrize("step", ["1s", "4s", "1h"])
def test_a_function_gets_each_bar_once_and_may_return_any_rows(step):
    given = []

    def large_twice(batch):
        given.extend(batch["N"])
        return batch.filter(pl.col("N") > 3).select(pl.col("N").repeat_by(2).explode(empty_as_null=False))

    sim = stepping(step)
    result = sim.add_table(counting(10)).bars("3s", "sum(N)").map_batches(large_twice)
    for _ in sim.cycles():
        assert result["N"].to_list() == [12, 12, 21, 21, 9, 9][: len(result)]
    assert (given, len(result)) == ([3, 12, 21, 9], 6)


@pytest.mark.parametrize("step", ["1s", "4s", "1h"])
def test_a_function_that_drops_rows_gets_each_row_of_a_markout_once(step):
    given = []

    def odd(batch):
        given.extend(batch["N"])
        return batch.filter(pl.col("N") % 2 == 1).with_columns(pl.col("Then") * 10)

    sim = stepping(step)
    result = markout(sim.add_table(counting(8))).map_batches(odd)
    sim.run()
    assert (given, result["Then"].to_list()) == (list(range(8)), [40, 60, 70, 70])
