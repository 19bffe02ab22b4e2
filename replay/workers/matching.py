"""Finds the row behind each one that an operator has numbered afresh, from the columns that it passed on."""

import numpy as np
import polars as pl

from replay.engine.change import Kind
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
    if node.inputs[0].kind is not Kind.APPENDS:
        pairs = {name: (after, before.gather(final)) for name, (after, before) in pairs.items()}
    if lineage.is_presumed:  # a column with values that it was not given has been worked out anew
        moved = [name for name, (after, before) in pairs.items() if not after.equals(before)]
        made = [name for name in moved if not pairs[name][0].hash().is_in(pairs[name][1].hash().implode()).all()]
        if is_as_long and moved == made:
            return ids, True
        pairs = {name: pair for name, pair in pairs.items() if name not in made}
    time, is_reordered = node.time_column or "", False
    for names in (list(pairs), [time] * (time in pairs)):
        sides = [pl.DataFrame({name: pairs[name][side] for name in names}) for side in (0, 1)]
        if names and (found := _matched(*(each.hash_rows().to_numpy() for each in sides))) is not None:
            rows, is_even = found
            if (rows[1:] >= rows[:-1]).all():
                return ids[rows], not lineage.is_presumed or (is_even and not is_reordered)
            is_reordered = True
    return ids[np.arange(change.rows.length) * len(ids) // change.rows.length], False


def _matched(after: Array, before: Array) -> tuple[Array, bool] | None:
    """Where each value is in `before`, if all are there. Equal values are spread over theirs, if possible evenly."""
    after_order, before_order = after.argsort(kind="stable"), before.argsort(kind="stable")
    after, before = after[after_order], before[before_order]
    first, start = before.searchsorted(after), after.searchsorted(after)
    given, made = before.searchsorted(after, "right") - first, after.searchsorted(after, "right") - start
    if not given.all():
        return None
    rows = np.empty(len(after), np.int64)
    rows[after_order] = before_order[first + (np.arange(len(after)) - start) * given // made]
    return rows, not (made % given).any()
