"""`update` and `view`: columns worked out from each row. A formula sees the columns of those before it."""

from collections.abc import Mapping, Sequence

import polars as pl

from replay.engine.change import Change
from replay.engine.inputs import calls_python
from replay.engine.lineage import Ids, Lineage
from replay.engine.node import Node, Tick
from replay.engine.rows.batch import Batch
from replay.engine.rows.row_wise import RowWise, columns_read, copied_column
from replay.errors import QueryError
from replay.formulas import Formula, compile_columns
from replay.times.ticks import nanos_per_tick

_SOME_MILLIS = pl.Series([1_000_000_007_123, 1_705_320_061_457])
"""Times on no round boundary, on which to try a formula."""


class Update(Node):
    passes_rows_at_once = True

    def __init__(
        self,
        label: str,
        parent: Node,
        formulas: Sequence[Formula],
        params: Mapping[str, object] | None,
        *,
        keep_others: bool,
    ) -> None:
        super().__init__(label, parent)
        sample = pl.DataFrame(schema=parent.visible)
        # Formulas that do not read each other share a stage, which is one call into polars.
        stages: list[dict[str, pl.Expr]] = [{}]
        schemas = [sample.schema]
        copy_of: dict[str, str | None] = {name: name for name in sample.columns}
        times_of = dict(copy_of)
        named: dict[str, None] = {}
        self.shifts: dict[str, tuple[str, int]] = {}
        """For each column that is a parent's datetime column plus a constant: that column, and the least shift."""
        for formula in formulas:
            for expression in compile_columns(formula, sample.schema, params):
                outputs = sample.select(expression).columns
                if outputs in ([], [copied_column(expression)]):
                    named.update(dict.fromkeys(outputs))  # a column that is only listed needs no work
                    continue
                if not stages[-1].keys().isdisjoint([*columns_read(expression, sample.schema), *outputs]):
                    stages.append({})
                    schemas.append(sample.schema)
                stages[-1].update(dict.fromkeys(outputs, expression))
                self.shifts = {name: shift for name, shift in self.shifts.items() if name not in outputs}
                if (shift := _shift(expression, sample.schema)) and (original := copy_of[shift[0]]):
                    self.shifts[outputs[0]] = original, shift[1]
                copy_of.update(_copies(expression, outputs, copy_of))
                if parent.bar_ends:
                    shown = _times_shown(expression, sample.schema)
                    times_of.update({name: times_of.get(shown.get(name, "")) for name in outputs})
                named.update(dict.fromkeys(outputs))
                sample = sample.with_columns(expression)

        names = sample.columns if keep_others else list(named)
        if not names:
            raise QueryError("view needs at least one column. Name the columns to keep.")
        self._stages = [
            RowWise(list({id(each): each for each in stage.values()}.values()), schema)
            for stage, schema in zip(stages, schemas, strict=True)
        ]
        # A sorted table's hidden columns stay last, so its columns are put in order as a view's are.
        self._keeps_batch = keep_others and not parent.hidden
        schema = {name: sample.schema[name] for name in names}
        time = parent.time_column
        if time is not None and not isinstance(schema.get(time), pl.Datetime):
            time = next((name for name in names if copy_of[name] == time), None)
        self.declare(
            schema=schema | parent.hidden,
            kind=parent.kind,
            order=parent.order,
            time_column=time,
            clocks=frozenset(name for name in names if copy_of[name] in parent.clocks),
            bar_ends=parent.bar_ends_in({name: times_of.get(name) for name in names}),
            timed_by=[parent],
            backlog=None,
            is_history=parent.is_history,
            lineage=Lineage({name: old for name in names if (old := copy_of[name])}, keys=None, ids=Ids.KEPT),
            runs_every_cycle=False,
            can_retry=True,
            cost_follows_batch=not calls_python(each for stage in stages for each in stage.values()),
            path="row by row",
        )

    def compute(self, tick: Tick) -> Change:
        change = self.incoming
        rows = change.rows
        for stage in self._stages:
            rows = rows.beside(stage.columns(rows))
        if not self._keeps_batch:
            rows = Batch.of_columns({name: rows.column(name) for name in self.schema}, rows.length)
        return change.with_rows(rows)


def _copies(expression: pl.Expr, outputs: list[str], copy_of: dict[str, str | None]) -> dict[str, str | None]:
    """For each output, the parent's column that it is an unchanged copy of."""
    if expression.meta.is_column_selection():
        return {name: copy_of.get(name) for name in outputs}
    original = copied_column(expression)
    return dict.fromkeys(outputs, copy_of[original] if original else None)


def _shift(expression: pl.Expr, schema: pl.Schema) -> tuple[str, int] | None:
    """The column and the least nanoseconds added, if the expression only moves a datetime by a constant."""
    bare = expression.meta.undo_aliases()
    operands = bare.meta.pop(schema=schema)[::-1]
    if len(operands) != 2 or len(names := bare.meta.root_names()) != 1 or bare.meta.has_multiple_outputs():
        return None
    (name,), (first, second) = names, operands
    is_sum, dtype = bare.meta.eq(first + second), schema[name]
    is_moved = copied_column(first) and (is_sum or bare.meta.eq(first - second))
    if dtype != pl.Datetime or not (is_moved or (is_sum and copied_column(second))) or calls_python([bare]):
        return None
    moved = pl.Series(name, [0]).cast(dtype).to_frame().select(bare).to_series()
    if moved.dtype != pl.Datetime or moved.has_nulls():
        return None
    # polars rounds the times down if the duration has a coarser unit.
    rounding_ns = max(nanos_per_tick(moved.dtype) - nanos_per_tick(dtype), 0)
    return name, moved.to_physical().item() * nanos_per_tick(moved.dtype) - rounding_ns


def _times_shown(expression: pl.Expr, schema: pl.Schema) -> dict[str, str]:
    """For each output that only shows a datetime column in another zone or unit, or as it is, that column."""
    if len(set(expression.meta.root_names())) > 1 or calls_python([expression]):
        return {}
    names = [name for name, dtype in schema.items() if dtype == pl.Datetime]
    given = [
        pl.Series(name, _SOME_MILLIS + 1013 * number).cast(pl.Datetime("ms")).cast(schema[name])
        for number, name in enumerate(names)
    ]
    try:
        found = pl.DataFrame(schema=schema).clear(len(_SOME_MILLIS)).with_columns(given).select(expression)
    except pl.exceptions.PolarsError:
        return {}
    return {
        after.name: before.name
        for after in found.select(pl.selectors.datetime())
        for before in given
        if any(read(before).equals(read(after)) for read in (_instants, _wall_times))
    }


def _instants(times: pl.Series) -> pl.Series:
    return times.dt.epoch("ms")


def _wall_times(times: pl.Series) -> pl.Series:
    return _instants(times.dt.replace_time_zone(None))
