"""Tells which given row is behind each row that a user's function returned, from the columns that it passed through."""

import numpy as np
import polars as pl

from replay.engine.jit import Array, positions


def in_given_order(result: pl.DataFrame, given: pl.DataFrame) -> pl.DataFrame | None:
    """The result with each row where its input was, as far as the columns passed through show. None if unclear."""
    passed, moved = [], []
    for before in given if given.height > 1 else ():
        after = result.get_column(before.name, default=None)
        if after is not None and after.dtype == before.dtype != pl.Object:
            if after.equals(before):
                passed.append(before.name)
            elif after.hash().sum() == before.hash().sum():
                moved.append(before.name)
    if not moved:
        return result
    # Arithmetic can also turn numbers into one another, so only names and times prove that rows moved.
    names = [*moved, *passed]
    if all(given[name].dtype.is_numeric() or given[name].dtype == pl.Boolean for name in moved):
        return None
    before_order, after_order = (each[names].hash_rows().arg_sort() for each in (given, result))
    aligned = result[after_order.gather(before_order.arg_sort())]
    is_certain = given[names].is_unique().all() and aligned[names].equals(given[names])
    return aligned if is_certain else None


def rows_kept(result: pl.DataFrame, given: pl.DataFrame, time: str) -> Array | None:
    """The given rows that a filter has kept, if it left their order and their `time` as they were. None if unclear."""
    passed = [
        after.name
        for after in result
        if after.dtype == given.schema.get(after.name) != pl.Object
        and np.isin(after.hash().to_numpy(), given[after.name].hash().to_numpy()).all()
    ]
    if time not in passed:
        return None
    kept = positions(np.isin(given[passed].hash_rows().to_numpy(), result[passed].hash_rows().to_numpy()))
    return kept if given[passed][kept].equals(result[passed]) else None
