"""`replay.process`: the user's own stateful code as part of a query."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from replay.engine.operators.process.admission import due_time
from replay.engine.operators.process.context import Context
from replay.engine.operators.process.dispatch import Process
from replay.engine.operators.rows.on_clock import TIME
from replay.errors import QueryError, short_repr
from replay.outputs.user_function import name_of
from replay.sources.opening import require_plain_names
from replay.table.operations import Table

_EXAMPLE = "as in outputs={'orders': {'Sym': pl.String, 'Price': pl.Float64}}"


def process(
    handlers: Mapping[Table, Callable[[Any, Context], object]],
    *,
    outputs: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Table]:
    """Call your own functions for each row of some tables, in time order, and return what they emit as live tables.

    A handler is called as `handler(row, ctx)`. `row` is a named tuple, whose times and durations are integer
    nanoseconds. `ctx` has `now`, `warming_up`, `emit(output, **values)`, `call_after(delay, fn, *args)` and
    `call_at(time, fn, *args)`. The last two return a timer, which has `cancel()`.

    Args:
        handlers: A function for each table. Among equal times, the tables take their turns in this order, and then
            the timers fire. A table must not change, nor hold values from its future as a `raj` does.
        outputs: For each table to emit to, its columns and their polars types. Each also gets a `Timestamp`, which is
            `ctx.now` at the emit.

    Example:
        >>> sim = replay.AutoTuningSimulation()
        >>> rows = {"Timestamp": ["09:30", "09:31", "09:36"], "Sym": ["A", "B", "A"], "Size": [10, 20, 30]}
        >>> trades = sim.add_table(pl.DataFrame(rows), date="2024-03-01")
        >>> def on_trade(row, ctx):
        ...     ctx.call_after("2m", lambda ctx: ctx.emit("hedges", Sym=row.Sym, Size=-row.Size))
        >>> tables = replay.process({trades: on_trade}, outputs={"hedges": {"Sym": pl.String, "Size": pl.Int64}})
        >>> _ = sim.run()
        >>> [(f"{time:%H:%M}", sym, size) for time, sym, size in tables["hedges"].to_polars().rows()]
        [('09:32', 'A', -10), ('09:33', 'B', -20)]
    """
    if not (isinstance(handlers, Mapping) and handlers and all(isinstance(table, Table) for table in handlers)):
        raise QueryError("process needs a function for each live table, as in process({quotes: on_quote}).")
    first = next(iter(handlers))
    first._require_same_simulation(handlers)
    for handler in handlers.values():
        _require_handler(handler)
    if not isinstance(outputs, Mapping | None):
        raise QueryError(f"outputs must give each output's columns, {_EXAMPLE}.")
    query = first._query
    zone: str | None = first.schema[due_time(first._node)[0]].time_zone  # type: ignore[attr-defined]
    schemas = {name: _columns_of(name, columns, zone) for name, columns in (outputs or {}).items()}
    with query.between_cycles():
        node = Process(
            [(table._node, each) for table, each in handlers.items()], schemas, zone, query.now, query.interrupts
        )
        histories = query.add_process(node, [table._history for table in handlers])
    return {history.node.label: Table(query, history.node, history) for history in histories}


def _require_handler(handler: Callable[..., object]) -> None:
    if not callable(handler):
        raise QueryError(f"A handler is a function that takes a row and ctx, but got {short_repr(handler)}.")
    name = name_of(handler)
    if inspect.iscoroutinefunction(handler):
        raise QueryError(f"{name} is async, and a handler cannot wait. Use def, and ctx.call_after for a delay.")
    try:
        inspect.signature(handler).bind("row", "ctx")
    except TypeError:
        raise QueryError(f"A handler is called with a row and ctx. Define it as {name}(row, ctx).") from None
    except ValueError:  # a built-in function need not have a signature
        pass


def _in_full(dtype: Any, zone: str | None) -> Any:
    """A bare `pl.Datetime` or `pl.Duration` holds what handlers count in."""
    bare = [
        (pl.Datetime, pl.Datetime("ns", zone)),
        (pl.Duration, pl.Duration("ns")),
        (pl.Categorical, pl.Categorical()),
    ]
    return next((full for kind, full in bare if dtype is kind), dtype)


def _columns_of(output: str, columns: Mapping[str, Any], zone: str | None) -> pl.Schema:
    try:
        if not (isinstance(columns, Mapping) and all(isinstance(name, str) for name in (output, *columns))):
            raise TypeError(f"{short_repr(output)} has {short_repr(columns)}")
        schema = pl.Schema({name: _in_full(dtype, zone) for name, dtype in columns.items()})
    except (TypeError, ValueError) as error:
        raise QueryError(f"outputs must map each output's columns to polars types, {_EXAMPLE}: {error}") from error
    if TIME in schema:
        raise QueryError(f"Every output gets {TIME!r} from ctx.now. Leave it out of {output!r}, or use another name.")
    require_plain_names(schema)
    return schema
