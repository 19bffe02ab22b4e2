"""Puts the rows of several workers into the order of one process, given their ranks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from replay.engine.jit import Array
from replay.engine.node import Node
from replay.engine.rows.batch import Batch
from replay.engine.rows.order import HIDDEN, Order, SortKey

_RANK, _SORT = HIDDEN + "rank", HIDDEN + "sort"


def _sort_keys(node: Node) -> list[SortKey]:
    return [key for key in node.order.keys if not key.holds_ids]


def ordering(node: Node, rows: Batch, ranks: Sequence[Array]) -> pl.DataFrame:
    """All that request a worker's rows, under names that are the same in every process."""
    sorts = [rows.series(key.column).alias(f"{_SORT}{place}") for place, key in enumerate(_sort_keys(node))]
    return pl.DataFrame([*sorts, *(pl.Series(f"{_RANK}{place}", rank) for place, rank in enumerate(ranks))])


def arranged(node: Node, orderings: Sequence[pl.DataFrame], keep_rows: int | None = None) -> Array:
    """The positions, among the rows of one worker after another, in the table's order."""
    frame = pl.concat(orderings, rechunk=True)
    ranks = [name for name in frame.columns if name.startswith(_RANK)]
    by_id: Array = frame.select(pl.arg_sort_by(ranks, maintain_order=True)).to_series().to_numpy()
    by_id = by_id if keep_rows is None else by_id[max(len(by_id) - keep_rows, 0) :]
    keys = tuple(replace(key, column=f"{_SORT}{place}") for place, key in enumerate(_sort_keys(node)))
    if not keys:
        return by_id[::-1] if node.order.ids_descend else by_id
    order = Order(keys, node.order.ids_descend)
    return by_id[order.arrange(Batch.of_frame(frame.drop(ranks)[by_id]), np.arange(len(by_id)))]


def places(node: Node, orderings: Sequence[pl.DataFrame]) -> list[Array]:
    """For each worker, the place in the table's order of each of these rows."""
    rows = arranged(node, orderings)
    found = np.empty(len(rows), np.int64)
    found[rows] = np.arange(len(rows))
    return np.split(found, np.cumsum([each.height for each in orderings[:-1]], dtype=np.int64))
