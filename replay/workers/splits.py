"""Follows the key through a query, and refuses the operations whose rows would have to meet across workers."""

from collections.abc import Collection, Iterable, Sequence

from replay.engine.lineage import Ids
from replay.engine.node import Node
from replay.errors import QueryError

type Claim = tuple[Node, str]
"""That a column which user code makes holds only the keys of its worker."""
type Keys = dict[str, frozenset[Claim]]
"""The columns of a table that hold the key, and the claims on which each rests."""


class Splits:
    """A table is split if each worker has a share of its rows. Any other is whole on every worker."""

    def __init__(self, nodes: Iterable[Node], sources: Collection[Node], by: str) -> None:
        """`nodes` are in the order that they run in, and `sources` are those that are shared out."""
        self._by = by
        self._keys: dict[Node, Keys] = {source: {by: frozenset()} for source in sources}
        self._may_repeat: set[Node] = set()
        self.claims: set[Claim] = set()
        """Those that the answer depends on."""
        for node in nodes:
            if len({each.follows_statistics for each in node.inputs}) > 1:
                raise _refusal(node, "combines rows, which the workers have, with the statistics, which they do not")
            if any(map(self.is_split, node.inputs)):
                self._keys[node] = self._keys_of(node)

    def is_split(self, node: Node) -> bool:
        return node.producer in self._keys

    def _keys_of(self, node: Node) -> Keys:
        lineage, inputs = node.lineage, [self._keys.get(each) for each in node.inputs]
        if lineage.ids is Ids.NEW and lineage.is_presumed:
            return self._emitted_keys(node, inputs)
        givers = node.inputs if lineage.ids is Ids.MERGED else node.inputs[:1]
        if not all(map(self.is_split, givers)):
            raise _refusal(node, f"needs every {self._by} for the rows of a table that is not shared out by it")
        if lineage.keys is not None and not any(keys is None for keys in inputs):
            self._require_key(node, lineage.keys)
        keys = {
            name: frozenset[Claim]().union(*(self._keys[each][original] for each in givers))
            for name, original in lineage.copies.items()
            if all(original in self._keys[each] for each in givers)
        }
        return _presumed(node, keys) if lineage.is_presumed else keys

    def _require_key(self, node: Node, keys: Sequence[Sequence[str]]) -> None:
        for columns in keys:
            claims = [self._keys[each].get(name) for each, name in zip(node.inputs, columns, strict=True)]
            if None not in claims:
                self.claims.update(*filter(None, claims))
                return
        if node.lineage.ids is Ids.NEW:
            raise _refusal(node, f"would fill bars that never close up to the latest of any {self._by}")
        names = [next(iter(self._keys[each]), None) for each in node.inputs]
        spelt = "=".join(dict.fromkeys(filter(None, names)))
        first = "" if all(names) else f"keep {self._by!r} unchanged in the operations before, and "
        remedy = f"; or, if it takes keys, {first}add {spelt if all(names) else self._by!r} to them"
        raise _refusal(node, f"would mix rows of several {self._by}, which are on different workers", remedy)

    def _emitted_keys(self, node: Node, inputs: Sequence[Keys | None]) -> Keys:
        """Of `process`, which has no columns, or of one of its outputs."""
        names = [self._by, *(name for keys in inputs if keys for name in keys)]
        keys = _presumed(node, [name for name in names if name in node.schema or not node.schema])
        if None in inputs:
            self._may_repeat.add(node)
        elif node.inputs[0] in self._may_repeat:
            if not keys:
                raise _refusal(
                    node.inputs[0],
                    f"gets a table without {self._by!r} whole on every worker, so each might emit the same row to"
                    f" {node.label!r}",
                    f", or give that output a column {self._by!r}",
                )
            self.claims.add((node, next(iter(keys))))
        return keys


def _presumed(node: Node, names: Iterable[str]) -> Keys:
    return {name: frozenset([(node, name)]) for name in names}


def _refusal(node: Node, fault: str, other_remedy: str = "") -> QueryError:
    return QueryError(
        f"{node.label} {fault}. Return its input from the query and do it on run.result{other_remedy}.\n"
        f"In {node.label}, declared at {node.origin}"
    )
