"""Works out where a worker's rows stand among those of all workers.

A table is ordered by its sort columns and then by id, and a worker's ids mean nothing to another. So each is traced
back to a rank: a few numbers which compare as the ids of one process would. For a source, that is the row's number.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from replay.engine.change import Kind
from replay.engine.jit import Array
from replay.engine.lineage import Ids
from replay.engine.node import Node, Tick
from replay.engine.operators.process.dispatch import Process
from replay.times.ticks import nanos_per_tick
from replay.workers.logs import IntLog
from replay.workers.made_rows import Calls, FilledBars
from replay.workers.matching import ids_behind
from replay.workers.shares import ShareFeed
from replay.workers.splits import Splits


def followed(tables: Iterable[Node], nodes: Iterable[Node], splits: Splits) -> list[Node]:
    """Those of the nodes that give these tables their ids, as far as they are split."""
    pending, seen = [table.producer for table in tables], set[Node]()
    while pending:
        if (node := pending.pop()) not in seen and splits.is_split(node):
            seen.add(node)
            pending += node.inputs if node.lineage.ids in (Ids.MERGED, Ids.NEW) else node.inputs[:1]
    return [node for node in nodes if node in seen]


def maker_of(node: Node) -> type[Calls | FilledBars] | None:
    """What ranks the rows of an operator that makes up its own."""
    if isinstance(node, Process):
        return Calls
    return FilledBars if node.lineage.ids is Ids.NEW and node.parents and not node.lineage.is_presumed else None


class Ranks:
    def __init__(self, nodes: Sequence[Node], feeds: Mapping[Node, ShareFeed], tick: Tick) -> None:
        """`nodes` are those to follow."""
        self._followed, self._feeds, self._tick = set(nodes), feeds, tick
        self.makers = {node: maker(node) for node in nodes if (maker := maker_of(node))}  # type: ignore[arg-type]
        self._logs = {node: IntLog(1) for node in nodes if node in feeds or node.lineage.ids is Ids.RENUMBERED}
        self._logs |= {
            node: IntLog(3) for node in nodes if node.lineage.ids is Ids.MERGED and node.kind is Kind.APPENDS
        }
        self.unsure: set[Node] = set()
        """User code that has returned rows which could have come from more than one of those that it was given."""

    def note_cycle(self) -> None:
        for maker in self.makers.values():
            maker.note_cycle()
        for node, log in self._logs.items():
            if node.change is None:
                continue
            if node in self._feeds:
                log.add(self._feeds[node].numbers)
            elif node.lineage.ids is Ids.MERGED:
                log.add(*_interleaved(node))
            else:
                ids, is_sure = ids_behind(node)
                log.add(ids)
                if not is_sure:
                    self.unsure.add(node)

    def of(self, table: Node, ids: Array) -> list[Array]:
        """The ranks of the rows with these ids, as columns of which the first counts most."""
        node, ties = table.producer, list[Array]()
        if node not in self._followed:  # a whole table has the same ids everywhere
            return [ids]
        while node.lineage.ids in (Ids.KEPT, Ids.RENUMBERED):
            if node in self._logs:
                ties = [ids, *ties] if node.lineage.is_presumed else ties  # user code can make several rows of one
                (ids,) = self._logs[node].columns(ids)
            node = node.inputs[0]
        if node in self._feeds:
            return [*self._logs[node].columns(ids), *ties]
        if node.lineage.ids is Ids.MERGED:
            return [*self._of_merged(node, ids), *ties]
        return [*self.makers[node if node in self.makers else node.inputs[0]].ranks(node, ids, self._tick), *ties]

    def _of_merged(self, merge: Node, ids: Array) -> list[Array]:
        if merge in self._logs:
            *leading, numbers, ids = self._logs[merge].columns(ids)
        else:
            leading, (ids, numbers) = [], np.divmod(ids, len(merge.parents))
        ranks: list[Array] = []
        for number, parent in enumerate(merge.parents):
            rows = np.flatnonzero(numbers == number)
            for place, column in enumerate(self.of(parent, ids[rows])):
                if place == len(ranks):
                    ranks.append(np.zeros(len(ids), np.int64))
                ranks[place][rows] = -column if parent.order.ids_descend else column
        return [*leading, numbers, *ranks]


def _interleaved(merge: Node) -> Sequence[Array]:
    """For each of the cycle's rows: its time, the number of its table, and its id there."""
    time, parts = merge.time_column or "", []
    for number, parent in enumerate(merge.inputs):
        if (change := parent.change) is not None:
            times = change.rows.times(time) * (
                nanos_per_tick(parent.schema[time]) // nanos_per_tick(merge.schema[time])
            )
            parts.append([times, np.full(len(times), number), change.ids])
    columns = np.hstack(parts)
    return list(columns[:, columns[0].argsort(kind="stable")])
