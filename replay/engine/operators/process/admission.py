"""Which tables a handler may read, and at what time it gets each row."""

from collections.abc import Callable

from replay.engine.change import Kind
from replay.engine.node import Node
from replay.errors import QueryError

_USE_ON_OUTPUTS = "Give process the tables before that operation, and apply it to the outputs instead."


def due_time(table: Node) -> tuple[str, int]:
    """A column, and the nanoseconds after it at which a row is surely final. Any other table is refused."""
    if table.kind is Kind.CHANGES:
        raise _changes_error(table)
    if not table.frontier_is_clock:
        culprit = _first_without(table, lambda node: node.frontier_is_clock)
        raise QueryError(
            f"A handler must not see the future, and {culprit.label} may give a row values from after its own time."
            f" {_USE_ON_OUTPUTS} If it only looks back, match on the time column or on that less a constant, as in"
            " \"Before=Timestamp - '5s'\", with no lateness."
        )
    if table.clocks:
        return min(table.clocks), 0
    from replay.engine.operators.groups.bars import closing_bars_behind  # its kernels compile on import

    if table.time_column is not None and (bars := closing_bars_behind(table, table.time_column)) is not None:
        return table.time_column, bars.delay_ns
    culprit = _first_without(table, lambda node: bool(node.clocks))
    if culprit.kind is Kind.CHANGES:
        raise _changes_error(culprit)
    if culprit.lineage.keys is None:
        raise QueryError(
            f"process hands rows over in the order of the clock, and no column of {culprit.label} holds the clock's"
            " time. Keep the source's time column as it is."
        )
    raise QueryError(
        f"A handler gets each row at its time on the clock, and the rows of {culprit.label} may come or change after"
        f" that. {_USE_ON_OUTPUTS} Or use one that keeps to the clock: aj in place of where_in, sessions or window_join"
        " over the source's time column, or bars with lateness that only where, update or view follow."
    )


def _first_without(table: Node, quality: Callable[[Node], bool]) -> Node:
    """The operator at which the table lost a quality that the tables before it have."""
    while (parent := next((each for each in table.timed_by if not quality(each)), None)) is not None:
        table = parent
    return table


def _changes_error(table: Node) -> QueryError:
    return QueryError(
        f"A handler sees each row once, and the rows of {table.label} can change or leave. Give process the"
        " table that it is made from, and keep what you need of it in the handler."
    )
