"""Reads and checks the `on` and `joins` of a join."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from replay.engine.lineage import Ids, Lineage, unchanged
from replay.engine.node import Node
from replay.engine.operators.joins.asof_match import AsOfMatch
from replay.engine.state.keys import KeyReader, KeyReaders
from replay.errors import QueryError
from replay.formulas import Pair, parse_pairs

if TYPE_CHECKING:
    from replay.engine.lateness import Lateness

Names = str | Sequence[str]
_LEFT, _RIGHT = "The left table", "The right table"


@dataclass(frozen=True)
class JoinSpec:
    left_keys: KeyReader
    right_keys: KeyReader
    right_key_names: list[str]
    joins: dict[str, str]
    """The right table's column behind each new one."""
    added: dict[str, pl.DataType]
    bar_ends: dict[str, bool]
    """Of the joined table."""
    match: AsOfMatch | None
    lateness: Lateness | None
    lineage: Lineage

    def state_bytes(self) -> int:
        return self.left_keys.state_bytes()


def join_spec(
    left: Node,
    right: Node,
    on: Names,
    joins: Names | None,
    readers: KeyReaders,
    *,
    forward: bool | None = None,
    tolerance: object = None,
    lateness: object = None,
) -> JoinSpec:
    """`forward` is None for a join with no as-of match."""
    pairs = parse_pairs(on, [*left.schema, *right.schema])
    keys, match = pairs, None
    if forward is not None:
        if not pairs:
            raise QueryError("An as-of join needs `on`, with the time column last, as in 'Sym,Timestamp'.")
        *keys, last = pairs
        strict = _is_strict(last, forward)
        match = AsOfMatch(left.require(last.left, _LEFT), right.require(last.right, _RIGHT), forward, strict, tolerance)
    _require_equalities(keys, "Only the last match of an as-of join can be an inequality")
    left_keys, right_keys = readers.for_join(
        [left.require(pair.left, _LEFT) for pair in keys], [right.require(pair.right, _RIGHT) for pair in keys]
    )
    if joins is None:
        matched = {pair.left for pair in pairs}
        wanted = [Pair(name, "", name) for name in right.visible if name not in matched]
    else:
        wanted = parse_pairs(joins, right.schema)
        _require_equalities(wanted, "`joins` lists columns, or renames them as 'New=Old'")
    originals: dict[str, str] = {}
    for pair in wanted:
        right.require(pair.right, _RIGHT)
        if pair.left in left.schema or pair.left in originals:
            renamed = ",".join(_spelling(each, each.left in left.schema or each is pair) for each in wanted)
            raise QueryError(f"The join would make two columns named {pair.left!r}. Rename one: joins={renamed!r}.")
        originals[pair.left] = pair.right
    added = {name: right.schema[original] for name, original in originals.items()}
    promise = None
    if match is not None and lateness is not None:
        from replay.engine.lateness import Lateness  # importing it compiles a kernel

        promise = Lateness(right, match.right, match.nanos_per_value, lateness)
    bar_ends = {**left.bar_ends, **right.bar_ends_in(originals)}
    lineage = Lineage(unchanged(left.schema), [(pair.left, pair.right) for pair in keys], Ids.KEPT)
    key_names = [pair.right for pair in keys]
    return JoinSpec(left_keys, right_keys, key_names, originals, added, bar_ends, match, promise, lineage)


def _spelling(pair: Pair, clashes: bool) -> str:
    name = f"Right{pair.left}" if clashes else pair.left
    return name if name == pair.right else f"{name}={pair.right}"


def _require_equalities(pairs: Sequence[Pair], rule: str) -> None:
    for pair in pairs:
        if pair.operator not in ("", "="):
            raise QueryError(f"{rule}, so '{pair.left}{pair.operator}{pair.right}' cannot be used there.")


def _is_strict(pair: Pair, forward: bool) -> bool:
    own, name, other_name = ("<", "raj", "aj") if forward else (">", "aj", "raj")
    if pair.operator not in ("", "=", own, own + "="):
        raise QueryError(
            f"{name} matches with {own} or {own}=, not '{pair.left}{pair.operator}{pair.right}'."
            f" Turn the comparison round, or use {other_name}."
        )
    return pair.operator == own
