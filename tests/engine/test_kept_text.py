"""A few kept rows do not hold on to all the text that they came with."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from helpers import at, stepping

from replay.engine.rows import text
from replay.engine.rows.column import to_arrow
from replay.engine.state import parked
from replay.run import loop

ROWS, BLOCK_ROWS, TEXT_BYTES = 40_000, 1000, 107
NOTE = pl.col("N").cast(pl.String).str.zfill(TEXT_BYTES)
SHAPES = {
    "text": NOTE,
    "bytes": NOTE.cast(pl.Binary),
    "list": pl.concat_list(NOTE, None),
    "array": pl.concat_arr(NOTE),
    "struct": pl.when(pl.col("N") % 3 > 0).then(pl.struct(n=pl.col("N"), notes=pl.concat_list(pl.struct(NOTE)))),
}
QUERIES = {
    "where": lambda table, _: table.where("N % 1000 == 1"),
    "last_by": lambda table, _: table.last_by("Key"),
    "first_by": lambda table, _: table.first_by("Key"),
    "bars": lambda table, _: table.bars("1000s", "Note=last(Note)"),
    "aj": lambda table, sim: sim.add_table(at(*range(1, ROWS, 1000))).aj(table, "Timestamp", "Note"),
}


def held_bytes(frames):
    return pa.chunked_array([to_arrow(frame["Note"]) for frame in frames]).get_total_buffer_size()


def build(query, shape):
    """The text is made in the cycle, so that each batch has buffers of its own, as the blocks of a file do."""
    sim, numbers = stepping(f"{BLOCK_ROWS}s"), np.arange(ROWS)
    frame = pl.DataFrame({"Timestamp": pl.Series(numbers * 10**9).cast(pl.Datetime("ns", "UTC")), "N": numbers})
    table = sim.add_table(frame).update(SHAPES[shape].alias("Note"), (pl.col("N") // 1000).alias("Key"))
    return sim, QUERIES[query](table, sim)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("query", QUERIES)
def test_a_small_result_holds_little_text(query, shape, monkeypatch):
    sim, untrimmed = build(query, shape)
    sim.run()
    monkeypatch.setattr(text, "_TOLERATED_BYTES", 1000)
    monkeypatch.setattr(loop, "_TIDY_EVERY_ROWS", BLOCK_ROWS)
    sim, table = build(query, shape)
    batches = []
    table.subscribe(batches.append)
    sim.run()
    assert table.to_polars().equals(untrimmed.to_polars())
    assert held_bytes([table.to_polars()]) < ROWS * TEXT_BYTES / 8
    assert held_bytes(batches) < ROWS * TEXT_BYTES / 8


@pytest.mark.parametrize("shape", SHAPES)
def test_a_copy_has_the_same_values_in_less_memory(shape):
    frame = pl.DataFrame({"N": range(3000)}).with_columns(Note=SHAPES[shape])[[1, 3, 2000]]
    copy = text.with_own_text(frame)
    assert copy.equals(frame)
    assert copy.schema == frame.schema
    assert held_bytes([copy]) < 2000 < held_bytes([frame])


def test_parked_rows_hold_little_text(monkeypatch):
    monkeypatch.setattr(text, "_TOLERATED_BYTES", 1000)
    monkeypatch.setattr(parked, "_PARKED_FROM_ROWS", 1)
    sim, table = build("where", "text")
    joined = table.aj(sim.add_table(at(0, N=[0], Other=[7])), "N", "Other")
    sim.run()
    assert joined.to_polars().equals(table.to_polars().with_columns(Other=pl.lit(7, pl.Int64)))
    for rows in (joined._history._parked, joined._node._parked._parked):
        assert rows.rows == ROWS // 1000
        assert held_bytes([change.rows.frame() for change in rows.last(None)]) < ROWS * TEXT_BYTES / 8
