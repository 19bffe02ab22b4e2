"""What a query returned, put together again from the workers' shares."""

import copy
from collections.abc import Callable, Mapping, Sequence, ValuesView
from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow as pa

from replay.engine.node import Node, Tick
from replay.engine.operators.rows.source import SourceNode
from replay.engine.rows.batch import Batch
from replay.errors import QueryError
from replay.run.query import Query
from replay.run.turns import Turns
from replay.sources.formats.frames import is_instance
from replay.table import Table
from replay.table.containers import members_of, walk
from replay.workers.messages import Share
from replay.workers.ordering import arranged


def holds_empty_frame(value: object) -> bool:
    return any(
        (isinstance(each, pl.DataFrame | pa.Table) or is_instance(each, "pandas", "DataFrame")) and not len(each)
        for each in walk(value)
    )


def mapped(returned: Any, convert: Callable[[Any], Any]) -> Any:
    """The same containers, with each table converted, and each value that holds no table or cannot be rebuilt."""
    is_view = isinstance(returned, Mapping | ValuesView) and not isinstance(returned, dict)
    if is_view or isinstance(returned, Table) or not any(isinstance(each, Table) for each in walk(returned)):
        return convert(returned)
    members = {name: mapped(member, convert) for name, member in members_of(returned).items()}
    if isinstance(returned, tuple):
        return getattr(returned, "_make", tuple)(members.values())
    result = copy.copy(returned)
    for name, member in members.items():
        (type(result).__setitem__ if isinstance(result, dict | list) else object.__setattr__)(result, name, member)
    return result


def leaves(returned: object) -> list[Any]:
    found: list[Any] = []
    mapped(returned, found.append)
    return found


def gathered(node: Node, shares: Sequence[Share], keep_rows: int | None) -> pl.DataFrame:
    """The whole table, from each worker's share of it."""
    # A function's guessed schema gives way to its first real batch's, which a worker may never have had.
    frames = [share.rows for share in shares if share.rows.height] or [shares[0].rows]
    if any(frame.schema != frames[0].schema for frame in frames):
        raise QueryError(
            f"{node.label} returned other columns or types on one worker than on another. Declare them with schema=.\n"
            f"In {node.label}, declared at {node.origin}"
        )
    return pl.concat(frames, rechunk=True)[arranged(node, [share.ordering for share in shares], keep_rows)]


def finished_query(like: Query) -> Query:
    """One with no tables, but this one's settings and its guard over the sources, and a clock that has ended too."""
    query = Query(like.now, like.logger, like._keep_rows, Turns())
    query.copy_lookup = like.copy_lookup
    query.add_source_paths(like._source_paths)
    query.tick, query.data.clock = replace(like.tick, start=None), like.tick.clock
    query.publish(may_replace=True, failure=None, is_complete=True)
    return query


def finished_table(query: Query, like: Node, frame: pl.DataFrame, rows_seen: int) -> Table:
    """A table of a finished query with these rows, on which further operations are worked out at once.

    They are refused if it has seen more rows, which `keep_rows` has let go.
    """
    time = like.time_column if isinstance(frame.schema.get(like.time_column or ""), pl.Datetime) else None
    node = SourceNode(like.label, frame.schema, time, lambda _: Batch.of_frame(frame))
    node.bar_ends, node.path = like.bar_ends, "gathered from the workers"
    node.clocks = frozenset(name for name in like.clocks if name in frame and frame[name].is_sorted())
    history = query.add(node, [])
    if (change := node.compute(Tick(query.tick.clock))) is not None:
        history.apply(change)
    history._final_rows = rows_seen
    return Table(query, node, history)
