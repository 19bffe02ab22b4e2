"""Chooses the fastest join that is right for two tables."""

from replay.engine.change import Kind
from replay.engine.node import Node
from replay.engine.operators.joins.clock_aj import ClockAj
from replay.engine.operators.joins.clock_raj import ClockRaj
from replay.engine.operators.joins.indexed_join import IndexedJoin
from replay.engine.operators.joins.join_spec import JoinSpec


def live_join(label: str, left: Node, right: Node, spec: JoinSpec) -> Node:
    as_of = spec.match
    if (
        as_of is not None
        and left.kind is Kind.APPENDS
        and right.order.is_by_arrival
        # Looking back, a row that is not final yet (an open bar) is later than the clock and cannot match.
        and (right.kind is Kind.APPENDS if as_of.forward else right.frontier_is_clock)
        and right.follows_clock(as_of.right)
        and left.follows_clock(as_of.left)
    ):
        left.require_clock()
        right.require_clock()
        return (ClockRaj if as_of.forward else ClockAj)(label, left, right, spec)
    return IndexedJoin(label, left, right, spec)
