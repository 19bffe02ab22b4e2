"""What operators declare about their cost."""

import polars as pl
import pytest
from helpers import at, stepping

IN_PYTHON = pl.col("N").map_elements(int.bit_length, pl.Int64)


def waiting(table, tolerance=None):
    return table.raj(table, "Sym,Timestamp<Timestamp", "Next=N", tolerance=tolerance)


@pytest.mark.parametrize(
    ("query", "follows"),
    [
        (lambda table: table.where("N > 1").update("M=2*N").sort("M").head(3), True),
        (lambda table: table.aj(table, "Sym,Timestamp", "M=N").bars("1m", "sum(M)").update_by("cum_sum(M)"), True),
        (lambda table: table.natural_join(table.first_by("Sym"), "Sym", "M=N").last_by("Sym"), True),
        (lambda table: waiting(table, "1s").update_by("cum_sum(Next)").agg_by("sum(Next)"), True),
        (lambda table: table.sessions("1m", "median(N)", "Sym").final(), True),
        (lambda table: table.agg_by("median(N)"), False),
        (lambda table: table.window_join(table, "Sym", ("-1h", "0s"), "count()"), False),
        (lambda table: table.map_batches(lambda batch: batch), False),
        (lambda table: table.subscribe(print), False),
        (lambda table: table.update(IN_PYTHON), False),
        (lambda table: table.where(IN_PYTHON > 1), False),
        (lambda table: table.natural_join(table.last_by("Sym"), "Sym", "M=N"), False),
        (lambda table: table.reverse().update_by("cum_sum(N)"), False),
        (lambda table: waiting(table).update_by("cum_sum(Next)"), False),
        (lambda table: waiting(table).agg_by("sum(Next)"), False),
        (lambda table: table.last_by("Sym").sort("N").head(3), False),
    ],
)
def test_cost_is_said_to_follow_the_batch_only_where_it_is_known_to(query, follows):
    sim = stepping()
    query(sim.add_table(at(0, Sym=["A"], N=[1])))
    assert all(each.cost_follows_batch for each in sim._query.steps()) is follows
