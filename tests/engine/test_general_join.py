"""The general join at the sizes at which it parks, scans and indexes its rows."""

import numpy as np
import polars as pl
import pytest
from helpers import stepping

from replay.engine.state.sorted_index import SortedIndex
from replay.testing import assert_same_rows


def delayed(rows, seed, most_ms, outlier_ms=0):
    """A hundred seconds of rows that were sent up to `most_ms` earlier, one in 10,000 of them far from that."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.integers(0, 100_000, rows))
    sent = times - rng.integers(0, most_ms, rows) + outlier_ms * (rng.random(rows) < 1e-4)
    frame = pl.DataFrame({"Timestamp": times, "Sent": sent, "Key": rng.zipf(1.5, rows) % 50, "N": np.arange(rows)})
    frame = frame.with_columns(Sent=pl.when(pl.col("N") % 97 > 0).then("Sent"))
    return frame.cast({"Timestamp": pl.Datetime("ms"), "Sent": pl.Datetime("ms")})


def batch_answer(left, right, strategy):
    right = right.drop_nulls().select("Key", "Sent", Other="N").sort("Sent", maintain_order=True)
    matched = (
        left.drop_nulls().sort("Sent").join_asof(right, on="Sent", by="Key", strategy=strategy, check_sortedness=False)
    )
    return left.join(matched.select("N", "Other"), on="N", how="left", maintain_order="left")


@pytest.mark.parametrize(("method", "strategy"), [("aj", "backward"), ("raj", "forward")])
@pytest.mark.parametrize(
    ("most_ms", "outlier_ms", "lateness"),
    [(500, 0, None), (500, -40_000, None), (500, 40_000, None), (500, 0, "500ms"), (20_000, 0, "20s")],
)
def test_large_batches_equal_the_batch_answer_after_every_cycle(method, strategy, most_ms, outlier_ms, lateness):
    sim, frames = stepping("7s"), (delayed(80_000, 0, most_ms, outlier_ms), delayed(30_000, 1, most_ms, outlier_ms))
    left, right = map(sim.add_table, frames)
    joined = getattr(left, method)(right, "Key,Sent", "Other=N", lateness=lateness)
    doubled = joined.update("Other=2*Other")
    for _ in sim.cycles():
        expected = batch_answer(left.to_polars(), right.to_polars(), strategy)
        assert len(joined) == expected.height
        assert_same_rows(joined.to_polars(), expected)
        assert_same_rows(joined.preview(5), expected.tail(5))
        assert_same_rows(doubled.to_polars(), expected.with_columns(pl.col("Other") * 2))


def test_keep_rows_shows_the_last_rows_of_a_join_that_changes():
    sim, frames = stepping("7s", keep_rows=3), (delayed(80_000, 0, 500), delayed(30_000, 1, 500))
    joined = sim.add_table(frames[0]).aj(sim.add_table(frames[1]), "Key,Sent", "Other=N")
    sim.run()
    expected = batch_answer(*frames, "backward").tail(3)
    assert_same_rows(joined.to_polars(), expected)
    assert_same_rows(joined.preview(5), expected)


def test_rows_that_no_right_row_reaches_back_to_are_not_copied():
    sim, frame = stepping("10s"), delayed(200_000, 0, 100)
    joined = sim.add_table(frame).aj(sim.add_table(delayed(1000, 1, 100)), "Key,Sent", "Other=N")
    sim.run()
    assert len(joined._node._left.rows) < frame.height / 20
    assert len(joined._history._open) < frame.height / 20


@pytest.mark.parametrize("disorder", [1, 30, 100_000])
def test_an_index_sorts_entries_however_they_come(disorder):
    rng, index, rows = np.random.default_rng(disorder), SortedIndex(), 20_000
    codes, ties = (rng.zipf(2, rows) % 7).astype(np.int32), rng.permutation(rows)
    values, slots = np.arange(rows) // 3 + rng.integers(0, disorder, rows), np.arange(1, rows + 1, dtype=np.int32)
    index.reserve(7)
    for some in np.split(np.arange(rows), [0, 1, 70, 5000, 5003, 12_000]):
        index.insert(codes[some], values[some], ties[some], slots[some])
    assert (index.members(np.arange(7, dtype=np.int32)) == slots[np.lexsort((ties, values, codes))]).all()


def test_a_join_that_parks_rows_does_not_promise_a_steady_cost():
    table = stepping().add_table(delayed(10, 0, 100))
    assert not table.aj(table, "Key,Sent", "Other=N")._node.cost_follows_batch
    assert table.aj(table, "Key,Sent", "Other=N", lateness="1s")._node.cost_follows_batch
