"""One property harness for every operator.

`Both` builds a query twice: on live tables, and as a plain polars function of the rows released so far.
`check` compares the two after every cycle, for the last table and for each table on the way to it. It also
checks that rows become final as soon as they are due and stay so, and that no history is handed over.
"""

import math
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from unittest import mock

import numpy as np
import polars as pl

import replay
from replay.engine import change
from replay.engine.change import Kind
from replay.engine.operators.groups import aggregate as grouping
from replay.engine.operators.joins import indexed_join, left_rows, reach
from replay.engine.state import deadlines, dictionary, key_log, parked
from replay.outputs import history
from replay.sources import feed
from replay.testing import ManualTimer, assert_same_rows

SECOND = 10**9
START = 1_700_000_000 * SECOND
CLOCKS = ("Timestamp", "Timestamp")
SYMBOLS = ["A", "B", None, "C", "a symbol too long to be inline", "", "D", "a symbol too long to be inlined"]


def random_table(rng, prefix, rows=None, unit="ns"):
    """Rows with tied times, gaps, null keys and values, NaN, and keys that first appear late."""
    rows = rng.choice([0, 1, 25, 40, 60, 60]) if rows is None else rows
    seconds = np.cumsum([rng.choice([0, 0, 1, 1, 2, 7]) for _ in range(rows)], dtype=np.int64)
    times = pl.Series(START + seconds * SECOND).cast(pl.Datetime("ns", "UTC")).dt.cast_time_unit(unit)

    def sometimes(value, share=0.15):
        return None if rng.random() < share else value

    symbols = SYMBOLS[: rng.choice([4, 8])]
    columns = {
        "Sym": pl.Series([rng.choice(symbols[: 2 + row // 5]) for row in range(rows)], dtype=pl.String),
        "Venue": pl.Series([sometimes(rng.randrange(2)) for _ in range(rows)], dtype=pl.Int32),
        f"{prefix}Int": pl.Series([sometimes(rng.randrange(-5, 9)) for _ in range(rows)], dtype=pl.Int64),
        f"{prefix}Real": pl.Series(
            [sometimes(math.nan if rng.random() < 0.04 else rng.randrange(64) / 4) for _ in range(rows)],
            dtype=pl.Float64,
        ),
        f"{prefix}Text": pl.Series([sometimes("x" * rng.choice([1, 2, 3, 20])) for _ in range(rows)], dtype=pl.String),
        f"{prefix}Sent": pl.Series(
            [sometimes(START + (int(second) + rng.randrange(-6, 4)) * SECOND, 0.05) for second in seconds],
            dtype=pl.Int64,
        ).cast(pl.Datetime("ns", "UTC")),
    }
    return pl.DataFrame({"Timestamp": times, **columns})


def _is_missing(value):
    return value is None or value != value


def joined(left, right, keys, joins, as_of=None, *, forward=False, strict=False, tolerance=None):
    """A join by brute force."""

    def plain(frame, names):
        physical = [
            pl.col(name).dt.epoch("ns") if frame.schema[name] == pl.Datetime else pl.col(name) for name in names
        ]
        return (
            frame.select(each.alias(str(n)) for n, each in enumerate(physical)).rows() if names else [()] * len(frame)
        )

    right_rows = list(zip(plain(right, keys), plain(right, as_of[1:] if as_of else []), strict=True))
    picks = []
    for key, value in zip(plain(left, keys), plain(left, as_of[:1] if as_of else []), strict=True):
        candidates = []
        for row, (other_key, other) in enumerate(right_rows):
            if other_key != key or (as_of and (_is_missing(value[0]) or _is_missing(other[0]))):
                continue
            distance = 0 if not as_of else (other[0] - value[0] if forward else value[0] - other[0])
            if (distance > 0 or (distance == 0 and not strict)) and (tolerance is None or distance <= tolerance):
                candidates.append((distance, row if forward else -row, row))
        picks.append(min(candidates)[2] if candidates else None)
    index = pl.Series(picks, dtype=pl.UInt32)
    return left.hstack([right[old].gather(index).alias(new) for new, old in joins.items()])


def aggregate(function, column=None, weight=None):
    """`weight` is the second argument, of any function that has one."""
    value = pl.col(column or "")
    if function == "quantile":
        return value.quantile(weight, "linear")
    if function == "corr":
        return pl.corr(value.cast(pl.Float64), pl.col(weight).cast(pl.Float64))
    if function == "wavg":
        both = value.is_not_null() & pl.col(weight).is_not_null()
        return pl.when(both.any()).then((value * pl.col(weight)).sum() / pl.col(weight).filter(both).sum())
    if function in ("count", "count_distinct"):
        return (value.n_unique() if function != "count" else value.count() if column else pl.len()).cast(pl.Int64)
    return getattr(value, {"avg": "mean"}.get(function, function))()


def grouped(frame, by, expressions):
    return frame.with_columns(_all=0).group_by(*by, "_all", maintain_order=True).agg(expressions).drop("_all")


def filled(bars, by, empty, period, last):
    """The bars, with `empty` for each bucket up to `last` in which a key that has begun has none."""
    bars = bars.sort("_end", maintain_order=True, nulls_last=True).with_columns(_key=0)
    is_within, keys = (pl.col("_end") <= last).fill_null(False), [*by, "_key"]
    firsts = bars.filter(is_within).unique(keys, keep="first", maintain_order=True).with_row_index("_rank")
    grid = firsts.select("_rank", pl.int_ranges("_end", last + 1, period), *keys).explode("_end", empty_as_null=False)
    real = grid.join(bars, on=["_end", *keys], nulls_equal=True)
    gaps = grid.join(bars, on=["_end", *keys], nulls_equal=True, how="anti").join(empty, how="cross")
    inside = pl.concat([real, gaps.select(real.columns).cast(real.schema)]).sort("_end", "_rank")
    return pl.concat([inside.select(bars.columns), bars.filter(~is_within)]).drop("_key")


def _ema(values, times, decay):
    average = last = None
    results = []
    for value, time in zip(values, times, strict=True):
        if not _is_missing(value):
            kept = 0 if average is None else math.exp(-((time - last) if isinstance(decay, int) else 1) / decay)
            average, last = value if average is None else kept * average + (1 - kept) * value, time
        results.append(None if value is None else math.nan if average is None else average)
    return results


def windowed(group, function, column, arguments, time):
    """One `update_by` function over one group. The last argument is a number of rows or a timedelta."""
    values, (*second, length) = group[column], arguments or [1]
    simple = {"fill": values.forward_fill, "lag": lambda: values.shift(length), "delta": lambda: values.diff(length)}
    if function in simple or function.startswith("cum_"):
        return simple[function]() if function in simple else getattr(values, function)()
    is_timed = isinstance(length, timedelta)
    times = group[time].dt.epoch("ns") if is_timed else pl.Series(range(len(group)), dtype=pl.Int64)
    width = int(length.total_seconds()) * SECOND if is_timed else length
    if function == "ema":
        order = [
            row for row in np.argsort(times.fill_null(0).to_numpy(), kind="stable").tolist() if times[row] is not None
        ]
        found = _ema(values.gather(order), times.gather(order), width if is_timed else float(width))
        return pl.Series([dict(zip(order, found, strict=True)).get(row) for row in range(len(group))], dtype=pl.Float64)
    name = function.removeprefix("rolling_")
    others = {"other": group[second[0]]} if name == "corr" else {}
    result = aggregate(name, "value", *(others or second))
    if others:  # unlike its aggregate, polars' rolling_corr has no value for one pair
        result = pl.when((pl.col("value") + pl.col("other")).count() > 1).then(result)
    if name in ("min", "max") and values.dtype.is_float():  # unlike its aggregates, polars' windows keep NaN
        result = pl.when(pl.col("value").is_nan().any()).then(math.nan).otherwise(result)
    rows = pl.DataFrame({"row": range(len(group)), "now": times}, schema={"row": pl.Int64, "now": pl.Int64})
    pairs = rows.join(pl.DataFrame({"then": times, "value": values, **others}), how="cross")
    windows = pairs.filter(pl.col("then").is_between(pl.col("now") - width, "now", closed="right"))
    return rows.join(windows.group_by("row").agg(out=result), on="row", how="left", maintain_order="left")["out"]


def _call(name, function, *arguments):
    spelt = [f"'{int(each.total_seconds())}s'" if isinstance(each, timedelta) else str(each) for each in arguments]
    return f"{name}={function}({', '.join(spelt)})"


def _nanos(column):
    return pl.col(column).dt.epoch("ns")


class Both:
    """A live table, and what is expected of it.

    `due` gives the rows that must be final by now, if the table settles. `frontier` gives the time up to which that
    is all of them. `bar_ends` names the columns that hold the end of a bar. A table `is_dated` if its `Timestamp`
    tells whether a row is history.
    """

    def __init__(self, run, table, batch, text, *, due, frontier, bar_ends, is_dated):
        self.run, self.table, self.node, self.text = run, table, table._node, text
        self.expected, self._due, self.frontier = map(run.once_a_cycle, (batch, due, frontier))
        self.bar_ends, self.is_dated = bar_ends & set(table.columns), is_dated and "Timestamp" in table.columns
        self.were_final = Counter()
        self.closes_after = None  # the `lateness` of bars, by which bars of them close too
        run.tables.append(self)

    def due(self):
        if self.node.kind is Kind.CHANGES:
            return self.expected().clear()
        return self.expected() if self.node.kind is Kind.APPENDS or self.run.has_ended else self._due()

    def marked_final(self):
        """The rows that the engine says are final, in the table's order."""
        change = self.run.sim._query.contents(self.table._history).as_change()
        order = self.node.order.arrange(change.rows, change.ids)
        return self.node.shown(change.rows)[order[change.final[order]]]

    def then(self, method, batch, *arguments, facts=None, **options):
        """Unless `facts` says otherwise, the operation works row by row, so a final row gives final rows."""
        live = [each.table if isinstance(each, Both) else each for each in arguments]
        shown = ", ".join([*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())])
        table = getattr(self.table, method)(*live, **options)
        row_wise = {
            "batch": lambda: batch(self.expected()),
            "due": lambda: batch(self.due()),
            "frontier": self.frontier,
            "bar_ends": self.bar_ends,
            "is_dated": self.is_dated,
        }
        return Both(self.run, table, text=f"{self.text}.{method}({shown})", **row_wise | (facts or {}))

    def __repr__(self):
        return self.text

    def where(self, condition):
        return self.then("where", lambda frame: frame.filter(condition), condition)

    def update(self, expression):
        return self.then("update", lambda frame: frame.with_columns(expression), expression)

    def view(self, *columns):
        return self.then("view", lambda frame: frame.select(columns), *columns)

    def map_batches(self, function, **options):
        facts = {"batch": lambda: function(self.marked_final())} if self.node.kind is Kind.SETTLES else {}
        return self.then("map_batches", function, function, facts=facts, **options)

    def final(self):
        def batch():
            return self.expected() if self.run.has_ended or self.node.kind is Kind.APPENDS else self.marked_final()

        return self.then("final", None, facts={"batch": batch, "due": batch})

    def reverse(self):
        return self.then("reverse", pl.DataFrame.reverse)

    def sort(self, by, descending=False):
        return self.then(
            "sort", lambda frame: frame.sort(by, descending=descending, maintain_order=True), by, descending
        )

    def head(self, rows):
        return self.then("head", lambda frame: frame.head(rows), rows)

    def tail(self, rows):
        return self.then("tail", lambda frame: frame.tail(rows), rows)

    def last_by(self, by):
        return self.then("last_by", lambda frame: grouped(frame, by, pl.all().last()), by, facts={"is_dated": False})

    def first_by(self, by):
        return self.then("first_by", lambda frame: grouped(frame, by, pl.all().first()), by)

    def agg_by(self, aggs, by):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        formulas = [_call(name, *call) for name, call in aggs.items()]
        return self.then("agg_by", lambda frame: grouped(frame, by, expressions), formulas, by)

    def bars(self, seconds, aggs, by, time="Timestamp", *, offset=0, fill=False, lateness=None):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        period, shift, dtype = seconds * SECOND, offset * SECOND, self.table.schema[time]
        delay = 0 if time in self.node.clocks else lateness or self.closes_after

        def end_of(nanos):
            return (nanos - shift) // period * period + period + shift

        def as_time(nanos):
            return nanos.cast(pl.Datetime("ns", "UTC")).cast(dtype).alias(time)

        def batch(frame):
            ended = frame.with_columns(_end=end_of(_nanos(time) - (time in self.bar_ends)))
            bars = grouped(ended, ["_end", *by], expressions)
            if fill:
                last = bars["_end"].max() if delay is None else end_of(self.run.clock)
                bars = filled(bars, by, frame.clear().select(expressions), period, last or 0)
            return bars.select(as_time(pl.col("_end")), pl.exclude("_end"))

        def due():
            return result.expected().filter(delay is not None and _nanos(time) <= self.frontier() - delay * SECOND)

        facts = {"due": due, "bar_ends": {time}, "is_dated": self.is_dated and time == "Timestamp"}
        formulas = [_call(name, *call) for name, call in aggs.items()]
        options = {"offset": f"{offset}s", "fill": fill, "lateness": lateness and f"{lateness}s"}
        result = self.then("bars", batch, f"{seconds}s", formulas, by, time=time, facts=facts, **options)
        result.closes_after = delay or None
        return result

    def sessions(self, seconds, aggs, by, time="Timestamp"):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        gap, at = timedelta(seconds=seconds), pl.col(time)

        def batch(frame):
            rows = frame.drop_nulls(time).sort(time, maintain_order=True).with_row_index("_row").with_columns(_key=0)
            rows = rows.with_columns(_run=(at.diff() > gap).fill_null(True).cum_sum().over(*by, "_key"))
            ends = [at.first().alias("Start"), at.last().dt.offset_by(f"{seconds}s"), pl.col("_row").last()]
            return grouped(rows, [*by, "_run"], ends + expressions).sort("_row").select(time, *by, "Start", *aggs)

        def due():
            return result.expected().filter(time in self.node.clocks and _nanos(time) <= self.frontier())

        facts = {
            "due": due,
            "bar_ends": {"Start"} if time in self.bar_ends else set(),
            "is_dated": self.is_dated and time == "Timestamp",
        }
        formulas = [_call(name, *call) for name, call in aggs.items()]
        result = self.then("sessions", batch, f"{seconds}s", formulas, by, time=time, facts=facts)
        return result

    def update_by(self, ops, by, time=None):
        def batch(frame):
            groups = frame.with_row_index("_row").with_columns(_all=0).partition_by(*by, "_all")
            parts = [
                group.with_columns(
                    windowed(group, function, column, rest, time or "Timestamp").alias(name)
                    for name, (function, column, *rest) in ops.items()
                )
                for group in groups or [frame.with_row_index("_row").with_columns(_all=0)]
            ]
            return pl.concat(parts).sort("_row").drop("_row", "_all")

        def due():
            return result.expected().filter(_nanos(min(self.node.clocks)) <= self.frontier())

        formulas = [_call(name, *call) for name, call in ops.items()]
        result = self.then("update_by", batch, formulas, by, time=time, facts={"due": due})
        return result

    def aj(self, right, keys, joins, as_of=CLOCKS, *, forward=False, strict=False, tolerance=None, **promises):
        is_time = self.table.schema[as_of[0]] == pl.Datetime
        scaled = tolerance * SECOND if is_time and tolerance is not None else tolerance
        match = as_of[0] + ("<" if forward else ">") + ("" if strict else "=") + as_of[1]

        def batch(frame):
            return joined(frame, right.expected(), keys, joins, as_of, forward=forward, strict=strict, tolerance=scaled)

        def is_decided(frame):
            """Whether the right table is complete as far as each row's match can reach."""
            complete = right.frontier() - int(promises.get("lateness", "0s").removesuffix("s")) * SECOND
            found = joined(frame, right.expected(), keys, {"_at": as_of[1]}, as_of, forward=True, strict=strict)
            last = pl.min_horizontal(_nanos("_at"), _nanos(as_of[0]) + scaled if scaled is not None else None)
            reach = last if forward else _nanos(as_of[0])
            return found.select(pl.col(as_of[0]).is_null() | (reach <= complete).fill_null(False)).to_series()

        def frontier():
            waiting = self.due().filter(~is_decided(self.due())) if result.node.kind is Kind.SETTLES else []
            oldest = [waiting.select(_nanos(name).min()).item() - 1 for name in result.node.clocks if len(waiting)]
            return min([self.frontier(), *oldest])

        facts = {
            "due": lambda: batch(self.due().filter(is_decided(self.due()))),
            "frontier": frontier,
            "bar_ends": self.bar_ends | {new for new, old in joins.items() if old in right.bar_ends},
        }
        result = self.then(
            "raj" if forward else "aj",
            batch,
            right,
            [*keys, match],
            [f"{new}={old}" for new, old in joins.items()],
            tolerance=f"{tolerance}s" if is_time and tolerance is not None else tolerance,
            facts=facts,
            **promises,
        )
        return result

    def natural_join(self, right, keys, joins):
        def batch(frame):
            return joined(frame, right.expected() if isinstance(right, Both) else right, keys, joins)

        return self.then("natural_join", batch, right, keys, [f"{new}={old}" for new, old in joins.items()])

    def window_join(self, right, keys, window, aggs, times=CLOCKS):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        start, end = (each * SECOND for each in window)

        def batch(frame):
            rows = frame.select(*keys, _at=_nanos(times[0]), _key=0).with_row_index("_row")
            others = right.expected().sort(times[1], maintain_order=True).with_columns(_then=_nanos(times[1]), _key=0)
            pairs = rows.join(others, on=[*keys, "_key"], nulls_equal=True, maintain_order="left_right")
            within = pairs.filter((pl.col("_then") - pl.col("_at")).is_between(start, end, closed="right"))
            found = within.group_by("_row").agg(expressions)
            empty = rows.join(found, on="_row", how="anti").join(others.clear().select(expressions), how="cross")
            return frame.hstack(pl.concat([found, empty.select(found.columns)]).sort("_row").drop("_row"))

        def is_complete():
            return (_nanos(times[0]) + end <= right.frontier()).fill_null(True)

        def frontier():
            waiting = self.expected().filter(~is_complete()) if result.node.clocks else []
            return min(self.frontier(), waiting.select(_nanos(times[0]).min()).item() - 1 if len(waiting) else math.inf)

        facts = {"due": lambda: batch(self.due().filter(is_complete())), "frontier": frontier}
        on = (
            keys
            if times == CLOCKS and self.node.time_column == right.node.time_column == times[0]
            else [*keys, "=".join(times)]
        )
        formulas = [_call(name, *call) for name, call in aggs.items()]
        result = self.then("window_join", batch, right, on, [f"{each}s" for each in window], formulas, facts=facts)
        return result

    def where_in(self, other, keys, *, wanted=True):
        def batch(frame):
            known = (other.expected() if isinstance(other, Both) else other).with_columns(_key=0)
            options = {"how": "semi" if wanted else "anti", "nulls_equal": True, "maintain_order": "left"}
            return frame.with_columns(_key=0).join(known, on=[*keys, "_key"], **options).drop("_key")

        return self.then("where_in" if wanted else "where_not_in", batch, other, keys)

    def merge(self, *others):
        tables = self, *others
        return Both(
            self.run,
            replay.merge(*(each.table for each in tables)),
            lambda: pl.concat([each.expected() for each in tables]).sort("Timestamp", maintain_order=True),
            f"merge({', '.join(map(repr, tables))})",
            due=lambda: pl.concat([each.due() for each in tables]),
            frontier=lambda: min(each.frontier() for each in tables),
            bar_ends=self.bar_ends,
            is_dated=all(each.is_dated for each in tables),
        )


class Run:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.start = START + self.rng.choice([4, 10, 23]) * SECOND if self.rng.random() < 0.35 else None
        self.sim = replay.AutoTuningSimulation(
            timer=ManualTimer(),
            memory_budget=self.rng.choice([0, None]),
            start=self.start and datetime.fromtimestamp(self.start // SECOND, UTC),
        )
        self.tables, self.clock, self.has_ended = [], -1, False

    def once_a_cycle(self, function):
        cached = lru_cache(1)(lambda clock: function())
        return lambda: cached(self.clock)

    def source(self, frame, name):
        def released():
            return frame.filter(_nanos("Timestamp") <= self.clock)

        chunks = list(frame.iter_slices(self.rng.choice([4, 15, 100]))) or [frame]
        table = self.sim.add_table(pl.concat(chunks, rechunk=False), name=name)
        return Both(
            self, table, released, name, due=released, frontier=lambda: self.clock, bar_ends=set(), is_dated=True
        )

    def step(self):
        step = self.rng.choice([SECOND // 2, SECOND, 3 * SECOND, 8 * SECOND, 20 * SECOND, 40 * SECOND])
        self.sim.set_minimum_step_nanos(1).set_maximum_step_nanos(step).set_minimum_step_nanos(step)
        if not self.sim.step():
            return False
        statistics = self.sim.get_statistics_table().to_polars()
        self.clock, self.has_ended = statistics["DataTimestamp"].dt.epoch("ns")[-1], statistics["Complete"][-1]
        if self.rng.random() < 0.3:  # these few rows would never set off the housekeeping
            self.sim._query.tidy(self.rng.choice([0, 1 << 30]))
        return True

    def compare(self):
        for each in self.tables:
            actual, context = each.table.to_polars(), f"{each} at {(self.clock - START) / SECOND} s: "
            assert_same_rows(actual, each.expected(), context, atol=1e-7)
            assert len(each.table) == actual.height
            if each.node.kind is not Kind.APPENDS:
                final = _multiset(each.marked_final())
                assert each.were_final <= final, f"{context}a final row has changed or left"
                assert _multiset(each.due()) <= final, f"{context}a row that is due is not final"
                each.were_final = final


def _multiset(frame):
    rows = frame.with_columns(pl.selectors.float().round(6)).rows()
    return Counter(repr([0 if value == 0 else value for value in row]) for row in rows)  # -0.0 is 0.0


def _history_of(result):
    """The batch answer just before `start`."""
    run = result.run
    if run.start is None:
        return Counter()
    run.clock = run.start - 1
    return _multiset(result.expected())


def _check_deliveries(result, batches):
    final, start, kind = result.table.to_polars(), result.run.start, result.node.kind
    delivered, history = pl.concat([final.clear(), *batches]), _history_of(result)
    if start is not None and result.is_dated:
        is_later = _nanos("Timestamp") >= start + ("Timestamp" in result.bar_ends)
        assert delivered.filter(~is_later).is_empty(), f"{result}: a subscriber got history"
        final = final.filter(is_later)
    got, wanted = _multiset(delivered), _multiset(final)
    if kind is Kind.APPENDS:
        assert got + history == _multiset(result.table.to_polars()), (
            f"{result}: a subscriber did not get each new row once"
        )
    elif start is not None and not result.is_dated:
        assert kind is Kind.CHANGES or got <= wanted, f"{result}: a subscriber got rows that are not final"
    elif kind is Kind.SETTLES:
        assert got == wanted, f"{result}: a subscriber did not get each final row once"
    else:
        assert set(wanted) <= set(got) | set(history), f"{result}: a subscriber missed rows"


@mock.patch.object(feed, "_SMALLEST_FRAME_ROWS", 1)  # so that each chunk is a block, as in a large file
@mock.patch.object(dictionary, "_CROWDED_FROM_CODES", 3)  # so that these few keys are freed and reused
@mock.patch.multiple(indexed_join, _PRUNED_FROM_ROWS=0, _FEW_ROWS=3)
@mock.patch.object(left_rows, "_INDEXED_FROM_ROWS", 4)
@mock.patch.object(reach, "_ROWS_PER_ZONE", 2)
@mock.patch.object(change, "_LARGE_FROM_ROWS", 6)
@mock.patch.object(history, "_SMALL_BATCH_ROWS", 6)
@mock.patch.object(parked, "_PARKED_FROM_ROWS", 3)
@mock.patch.multiple(grouping, _THINNED_FROM_ROWS=4, _SPARE_FINAL_ROWS=2)
@mock.patch.object(key_log, "_SPARE_ROWS", 0)
@mock.patch.object(deadlines, "_SWEPT_FROM_IDS", 0)
def check(query, seed):
    """Hold `query(left, right)` to its batch answer. It is sometimes built after the run has begun."""
    run = Run(seed)
    rng = run.rng
    left = run.source(random_table(rng, "L"), "left")
    right = run.source(random_table(rng, "R", unit=rng.choice(["ns", "us"])), "right")
    is_late = rng.random() < 0.2
    if is_late:
        for _ in range(rng.randrange(1, 12)):
            run.step()
    result, batches = query(left, right), []
    result.table.subscribe(batches.append)
    run.compare()
    while run.step():
        run.compare()
    if not is_late:
        _check_deliveries(result, batches)
