"""Follows a join's left columns back to the clock, to learn whether they are a fixed distance from it."""

from replay.engine.change import Kind
from replay.engine.lineage import Ids
from replay.engine.node import Node
from replay.engine.operators.rows.update import Update


def lead_ns(node: Node, column: str) -> int | None:
    """How far the column is at least ahead of the clock time at which its row comes, if it is that time shifted."""
    lead = 0
    while _comes_on_time(node):
        if node.follows_clock(column):
            return lead
        lineage = node.lineage
        if isinstance(node, Update) and column in node.shifts:
            column, shift_ns = node.shifts[column]
            lead += shift_ns
        elif column in lineage.copies and lineage.ids in (Ids.KEPT, Ids.RENUMBERED) and not lineage.is_presumed:
            column = lineage.copies[column]
        else:
            break
        node = node.parents[0]
    return None


def is_never_ahead(node: Node, column: str) -> bool:
    """Whether the column is each row's time on the clock, or that time moved back by a constant."""
    while not node.follows_clock(column):
        lineage = node.lineage
        if isinstance(node, Update) and column in node.shifts and node.shifts[column][1] <= 0:
            column = node.shifts[column][0]
        elif column in lineage.copies and lineage.ids in (Ids.KEPT, Ids.RENUMBERED) and not lineage.is_presumed:
            column = lineage.copies[column]
        else:
            return False
        if not node.clocks:  # its rows may come at any time
            return False
        node = node.parents[0]
    return True


def is_fixed(node: Node, column: str) -> bool:
    """Whether no row's value in the column ever changes, in a table for which `lead_ns` has an answer."""
    while node.kind is not Kind.APPENDS:
        if column not in node.lineage.copies:
            return False
        node, column = node.parents[0], node.lineage.copies[column]
    return True


def _comes_on_time(node: Node) -> bool:
    """Whether each row comes in the cycle that releases it, with the next id, and never leaves."""
    while node.kind is not Kind.APPENDS and node.passes_rows_at_once:
        node = node.parents[0]
    return node.kind is Kind.APPENDS and node.frontier_is_clock
