"""Chooses the fastest join that is right for two tables. A join's kernels compile on import, so only it is loaded."""

from replay.engine.change import Kind
from replay.engine.node import Node
from replay.engine.operators.joins.clock_aj import ClockAj
from replay.engine.operators.joins.join_spec import JoinSpec
from replay.engine.operators.joins.leads import is_fixed, lead_ns


def live_join(label: str, left: Node, right: Node, spec: JoinSpec) -> Node:
    if (join := _join_on_the_clock(label, left, right, spec)) is not None:
        left.require_clock()
        right.require_clock()
        return join
    from replay.engine.operators.joins.indexed_join import IndexedJoin

    return IndexedJoin(label, left, right, spec)


def _join_on_the_clock(label: str, left: Node, right: Node, spec: JoinSpec) -> Node | None:
    as_of = spec.match
    if as_of is None or not (
        right.order.is_by_arrival and right.follows_clock(as_of.right) and right.frontier_is_clock
    ):
        return None
    lead = lead_ns(left, as_of.left)
    if left.kind is Kind.APPENDS and left.follows_clock(as_of.left) and lead == 0:
        if not as_of.forward:  # a right row that is not final yet (an open bar) is later than the clock
            return ClockAj(label, left, right, spec)
        if right.kind is Kind.APPENDS:
            from replay.engine.operators.joins.clock_raj import ClockRaj

            return ClockRaj(label, left, right, spec)
    if lead is None or lead < 0 or as_of.forward or right.kind is not Kind.APPENDS or spec.lateness is not None:
        return None
    from replay.engine.operators.joins.ahead_aj import AheadAj

    return AheadAj(label, left, right, spec) if all(is_fixed(left, key) for key in spec.left_keys.names) else None
