"""The fluent API. Each method normalises its arguments and hands them to an operator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from replay.engine.node import Node
from replay.engine.operators.groups.aggregate import Aggregate, whole_rows
from replay.engine.operators.groups.bars import Bars
from replay.engine.operators.joins.choice import live_join
from replay.engine.operators.joins.join_spec import Names, join_spec
from replay.engine.operators.joins.lookup_join import LookupJoin, described
from replay.engine.operators.rows.limit import limit
from replay.engine.operators.rows.map_batches import MapBatches
from replay.engine.operators.rows.merge import Merge
from replay.engine.operators.rows.ordering import Reverse, Sort
from replay.engine.operators.rows.update import Update
from replay.engine.operators.rows.where import Where
from replay.engine.operators.windows.update_by import UpdateBy
from replay.errors import QueryError
from replay.formulas import Call, Formula, compile_call, compile_condition, parse_names
from replay.outputs.coroutines import Awaiting
from replay.outputs.formats import Format
from replay.outputs.user_function import BatchFunction, name_of
from replay.run.settings import positive_duration
from replay.sources.opening import Source, paths_of, read_whole
from replay.table.labels import flattened, label_of
from replay.table.outputs import Outputs
from replay.times.durations import Duration

Formulas: TypeAlias = Formula | Iterable[Formula]
Params: TypeAlias = Mapping[str, object] | None


class Table(Outputs):
    """A live table. After every cycle it equals its query run in batch over the rows released so far."""

    def _derived(self, build: Callable[[], Node], *others: "Table") -> "Table":
        for other in others:
            if not isinstance(other, Table):
                raise QueryError(f"Expected a live table, but got {type(other).__name__}. Add it with add_table first.")
            if other._query is not self._query:
                raise QueryError(
                    "These tables belong to different simulations. Add both to one, so they share a clock."
                )
        with self._query.between_cycles():
            node = build()
            return Table(self._query, node, self._query.add(node, [each._history for each in (self, *others)]))

    def _calls(self, formulas: Formulas, params: Params) -> list[Call]:
        return [compile_call(each, self._node.visible, params) for each in flattened([formulas])]

    def _names(self, names: Names | None) -> list[str]:
        return parse_names(names, self._node.visible)

    def where(self, *conditions: Formulas, params: Params = None) -> "Table":
        """The rows for which every condition is true, as in `where("Size >= 100", "Sym != `IBM`")`."""
        compiled = [compile_condition(each, self._node.visible, params) for each in flattened(conditions)]
        return self._derived(lambda: Where(label_of("where", *conditions), self._node, compiled))

    def update(self, *formulas: Formulas, params: Params = None) -> "Table":
        """Add or replace columns, as in `update("Mid=(Bid + Ask)/2")`. A formula sees those before it."""
        label, flat = label_of("update", *formulas), flattened(formulas)
        return self._derived(lambda: Update(label, self._node, flat, params, keep_others=True))

    def view(self, *columns: Formulas, params: Params = None) -> "Table":
        """Only the given columns, which may be renamed or computed as in `update`."""
        label, flat = label_of("view", *columns), flattened(columns)
        return self._derived(lambda: Update(label, self._node, flat, params, keep_others=False))

    def aj(
        self,
        right: "Table",
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> "Table":
        """Give each row the last right row at or before its time, as in `aj(quotes, "Sym,Timestamp", "Bid,Ask")`.

        The last of `on` is the as-of match, which `>` makes strict; the others are keys. `"New=Old"` in `joins`
        renames. A match further back than `tolerance` is no match, and no match gives nulls. For a match on
        another column than the right table's clock, `lateness` promises how far behind that column can be, which
        saves holding every left row.
        """
        return self._join(label_of("aj", on), right, on, joins, forward=False, tolerance=tolerance, lateness=lateness)

    def raj(
        self,
        right: "Table",
        on: Names,
        joins: Names | None = None,
        *,
        tolerance: Duration | float | None = None,
        lateness: Duration | None = None,
    ) -> "Table":
        """Give each row the first right row at or after its time. It shows nulls until that row is released."""
        return self._join(label_of("raj", on), right, on, joins, forward=True, tolerance=tolerance, lateness=lateness)

    def natural_join(self, right: "Table | Source", on: Names, joins: Names | None = None) -> "Table":
        """Give each row the one right row with its key. `right` is a frame, a file or a live table."""
        label = label_of("natural_join", on)
        if isinstance(right, Table):
            return self._join(label, right, on, joins)
        frame = read_whole(right)
        self._query.add_source_paths(paths_of(right))
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)
        frame = self._query.copy_lookup(frame, spec.right_key_names)
        spec = join_spec(self._node, described(frame), on, joins, self._query.readers)  # the keys may have widened
        return self._derived(lambda: LookupJoin(label, self._node, frame, spec))

    def _join(self, label: str, right: "Table", on: Names, joins: Names | None, **as_of: Any) -> "Table":
        def build() -> Node:
            sides = self._node, right._node
            return live_join(label, *sides, join_spec(*sides, on, joins, self._query.readers, **as_of))

        return self._derived(build, right)

    def last_by(self, by: Names | None = None) -> "Table":
        """The last row of each key, with the keys first and in order of first appearance."""
        return self._aggregated(label_of("last_by", by), whole_rows(self._node, self._names(by), "last"), by)

    def first_by(self, by: Names | None = None) -> "Table":
        """The first row of each key, with the keys first."""
        return self._aggregated(label_of("first_by", by), whole_rows(self._node, self._names(by), "first"), by)

    def agg_by(self, aggs: Formulas, by: Names | None = None, *, params: Params = None) -> "Table":
        """One row per key, as in `agg_by(["Volume=sum(Size)", "Vwap=wavg(Price, Size)", "N=count()"], "Sym")`."""
        return self._aggregated(label_of("agg_by", aggs, by), self._calls(aggs, params), by)

    def _aggregated(self, label: str, calls: list[Call], by: Names | None) -> "Table":
        return self._derived(lambda: Aggregate(label, self._node, calls, self._names(by), self._query.readers))

    def bars(
        self,
        period: Duration,
        aggs: Formulas,
        by: Names | None = None,
        *,
        time: str | None = None,
        params: Params = None,
    ) -> "Table":
        """Aggregates per key and bucket `[start, end)`. The time column holds `end`."""
        label, calls = label_of("bars", period, aggs, by), self._calls(aggs, params)
        period_ns, keys = positive_duration(period, "period"), self._names(by)
        return self._derived(lambda: Bars(label, self._node, period_ns, calls, keys, time, self._query.readers))

    def update_by(
        self, ops: Formulas, by: Names | None = None, *, time: str | None = None, params: Params = None
    ) -> "Table":
        """Running and rolling columns per key, as in `update_by(["Bid=fill(Bid)", "Ema=ema(Bid, '10s')"], "Sym")`."""
        label, calls, keys = label_of("update_by", ops, by), self._calls(ops, params), self._names(by)
        return self._derived(lambda: UpdateBy(label, self._node, calls, keys, time, self._query.readers))

    def reverse(self) -> "Table":
        """The same rows, last first."""
        return Table(self._query, Reverse("reverse()", self._node), self._history)

    def sort(self, by: Names, descending: bool | Sequence[bool] = False) -> "Table":
        """The rows in a stable order of the given columns, with nulls first."""
        names = self._names(by)
        flags = list(map(bool, descending)) if isinstance(descending, Iterable) else [bool(descending)] * len(names)
        return self._derived(lambda: Sort(label_of("sort", by), self._node, names, flags))

    def head(self, n: int) -> "Table":
        """The first `n` rows."""
        return self._derived(lambda: limit(label_of("head", n), self._node, n, from_end=False))

    def tail(self, n: int) -> "Table":
        """The last `n` rows."""
        return self._derived(lambda: limit(label_of("tail", n), self._node, n, from_end=True))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        *,
        format: Format = "polars",
        schema: Mapping[str, Any] | None = None,
        keeps_time: bool = True,
    ) -> "Table":
        """Pass each cycle's rows through `fn`, which returns a frame.

        `fn` is called once now, on an empty batch, unless `schema` declares its output. Pass
        `keeps_time=False` if it changes the time column.
        """
        label = label_of("map_batches", name_of(fn))
        function = BatchFunction(
            name_of(fn), partial(self._query.interrupts.guarded, Awaiting(fn)), format, self._node.visible
        )
        output, converts = function.output_schema(schema), format == "pandas" or schema is not None
        options = {"keeps_time": keeps_time, "converts": converts, "is_guess": schema is None}
        return self._derived(lambda: MapBatches(label, self._node, function, output, **options))


def merge(*tables: Table | Sequence[Table]) -> Table:
    """The rows of tables that have the same columns, interleaved by time."""
    flat = [each for item in tables for each in (item if isinstance(item, list | tuple) else [item])]
    if not flat or not isinstance(flat[0], Table):
        raise QueryError("merge needs live tables, as in merge(trades, more_trades).")
    live: list[Table] = flat  # type: ignore[assignment]
    return live[0]._derived(lambda: Merge("merge()", [each._node for each in live]), *live[1:])
