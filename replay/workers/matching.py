"""Finds the row behind each one that an operator has numbered afresh, from the columns that it passed on."""

import numpy as np
import polars as pl

from replay.engine.jit import Array, positions
from replay.engine.node import Node


def ids_behind(node: Node) -> tuple[Array, bool]:
    """For each row of the node's change, the id of its row in the parent's; and whether that is certain."""
    change, given, lineage = node.change, node.inputs[0].change, node.lineage
    assert change is not None and given is not None
    final = positions(given.final)
    final = final[given.ids_at(final).argsort(kind="stable")]
    ids, is_as_long = given.ids_at(final), change.rows.length == len(final)
    if is_as_long and not lineage.is_presumed:
        return ids, True
    pairs = {
        name: (change.rows.series(name), given.rows.series(original))
        for name, original in lineage.copies.items()
        if node.schema.get(name) == node.inputs[0].schema[original] != pl.Object
    }
    if not given.is_all_final or node.inputs[0].kind:
        pairs = {name: (after, before.gather(final)) for name, (after, before) in pairs.items()}
    time = node.time_column or ""
    if is_as_long and (time not in pairs or pairs[time][0].equals(pairs[time][1])):
        return ids, True
    hashes = {name: [each.hash().to_numpy() for each in pair] for name, pair in pairs.items()}
    if lineage.is_presumed:
        hashes = {name: pair for name, pair in hashes.items() if np.isin(pair[0], pair[1]).all()}
    for names in (list(hashes), [time] * (time in hashes), []):
        after, before = np.zeros(change.rows.length, np.uint64), np.zeros(len(ids), np.uint64)
        for name in names:
            after, before = after * np.uint64(31) + hashes[name][0], before * np.uint64(31) + hashes[name][1]
        if (found := _matched(after, before)) is not None:
            break
    assert found is not None
    rows, is_even = found
    return ids[rows], not lineage.is_presumed or (is_even and (is_as_long or bool(names)))


def _matched(after: Array, before: Array) -> tuple[Array, bool] | None:
    """Where each value is in `before`, if all are there. Equal values are spread over theirs, and is that even?"""
    after_order, before_order = after.argsort(kind="stable"), before.argsort(kind="stable")
    after, before = after[after_order], before[before_order]
    first, start = before.searchsorted(after), after.searchsorted(after)
    given, made = before.searchsorted(after, "right") - first, after.searchsorted(after, "right") - start
    if not given.all():
        return None
    rows = np.empty(len(after), np.int64)
    rows[after_order] = before_order[first + (np.arange(len(after)) - start) * given // made]
    return rows, not (made % given).any()
