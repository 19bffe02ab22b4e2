"""One property harness for every operator.

`Both` builds a query twice: on live tables, and as a plain polars function of the rows released so far.
`check` compares the two after every cycle, for the last table and for each table on the way to it.
"""

import math
import random
from datetime import timedelta
from unittest import mock

import numpy as np
import polars as pl

import replay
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
    value = pl.col(column or "")
    if function == "wavg":
        both = value.is_not_null() & pl.col(weight).is_not_null()
        return pl.when(both.any()).then((value * pl.col(weight)).sum() / pl.col(weight).filter(both).sum())
    if function in ("count", "count_distinct"):
        return (value.n_unique() if function != "count" else value.count() if column else pl.len()).cast(pl.Int64)
    return getattr(value, {"avg": "mean"}.get(function, function))()


def grouped(frame, by, expressions):
    return frame.with_columns(_all=0).group_by(*by, "_all", maintain_order=True).agg(expressions).drop("_all")


def _ema(values, times, decay):
    average = last = None
    results = []
    for value, time in zip(values, times, strict=True):
        if value is not None:
            kept = 0 if average is None else math.exp(-((time - last) if isinstance(decay, int) else 1) / decay)
            average, last = value if average is None else kept * average + (1 - kept) * value, time
        results.append(None if value is None else average)
    return results


def windowed(group, function, column, length, time):
    """One `update_by` function over one group. `length` is a number of rows or a timedelta."""
    values = group[column]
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
    result = aggregate(name, "value")
    if name in ("min", "max") and values.dtype.is_float():  # unlike its aggregates, polars' windows keep NaN
        result = pl.when(pl.col("value").is_nan().any()).then(math.nan).otherwise(result)
    rows = pl.DataFrame({"row": range(len(group)), "now": times}, schema={"row": pl.Int64, "now": pl.Int64})
    pairs = rows.join(pl.DataFrame({"then": times, "value": values}), how="cross")
    windows = pairs.filter(pl.col("then").is_between(pl.col("now") - width, "now", closed="right"))
    return rows.join(windows.group_by("row").agg(out=result), on="row", how="left", maintain_order="left")["out"]


def _call(name, function, *arguments):
    spelt = [f"'{int(each.total_seconds())}s'" if isinstance(each, timedelta) else str(each) for each in arguments]
    return f"{name}={function}({', '.join(spelt)})"


class Both:
    def __init__(self, run, table, batch, text):
        self.run, self.table, self.text = run, table, text
        self._batch, self._cached = batch, (None, None)
        run.tables.append(self)

    def expected(self):
        if self._cached[0] != self.run.clock:
            self._cached = self.run.clock, self._batch()
        return self._cached[1]

    def then(self, method, batch, *arguments, **options):
        live = [each.table if isinstance(each, Both) else each for each in arguments]
        shown = ", ".join([*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())])
        table = getattr(self.table, method)(*live, **options)
        return Both(self.run, table, lambda: batch(self.expected()), f"{self.text}.{method}({shown})")

    def __repr__(self):
        return self.text

    def where(self, condition):
        return self.then("where", lambda frame: frame.filter(condition), condition)

    def update(self, expression):
        return self.then("update", lambda frame: frame.with_columns(expression), expression)

    def view(self, *columns):
        return self.then("view", lambda frame: frame.select(columns), *columns)

    def map_batches(self, function, **options):
        return self.then("map_batches", function, function, **options)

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
        return self.then("last_by", lambda frame: grouped(frame, by, pl.all().last()), by)

    def first_by(self, by):
        return self.then("first_by", lambda frame: grouped(frame, by, pl.all().first()), by)

    def agg_by(self, aggs, by):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        formulas = [_call(name, *call) for name, call in aggs.items()]
        return self.then("agg_by", lambda frame: grouped(frame, by, expressions), formulas, by)

    def bars(self, seconds, aggs, by, time="Timestamp"):
        expressions = [aggregate(*call).alias(name) for name, call in aggs.items()]
        end = pl.col(time).dt.truncate(f"{seconds}s").dt.offset_by(f"{seconds}s").alias("_end")

        def batch(frame):
            return grouped(frame.with_columns(end), ["_end", *by], expressions).rename({"_end": time})

        return self.then(
            "bars", batch, f"{seconds}s", [_call(name, *call) for name, call in aggs.items()], by, time=time
        )

    def update_by(self, ops, by, time=None):
        def batch(frame):
            groups = frame.with_row_index("_row").with_columns(_all=0).partition_by(*by, "_all")
            parts = [
                group.with_columns(
                    windowed(group, function, column, *(length or [1]), time or "Timestamp").alias(name)
                    for name, (function, column, *length) in ops.items()
                )
                for group in groups or [frame.with_row_index("_row").with_columns(_all=0)]
            ]
            return pl.concat(parts).sort("_row").drop("_row", "_all")

        return self.then("update_by", batch, [_call(name, *call) for name, call in ops.items()], by, time=time)

    def aj(self, right, keys, joins, as_of=CLOCKS, *, forward=False, strict=False, tolerance=None, **promises):
        is_time = self.table.schema[as_of[0]] == pl.Datetime
        scaled = tolerance * SECOND if is_time and tolerance is not None else tolerance
        match = as_of[0] + ("<" if forward else ">") + ("" if strict else "=") + as_of[1]

        def batch(frame):
            return joined(frame, right.expected(), keys, joins, as_of, forward=forward, strict=strict, tolerance=scaled)

        return self.then(
            "raj" if forward else "aj",
            batch,
            right,
            [*keys, match],
            [f"{new}={old}" for new, old in joins.items()],
            tolerance=f"{tolerance}s" if is_time and tolerance is not None else tolerance,
            **promises,
        )

    def natural_join(self, right, keys, joins):
        def batch(frame):
            return joined(frame, right.expected() if isinstance(right, Both) else right, keys, joins)

        return self.then("natural_join", batch, right, keys, [f"{new}={old}" for new, old in joins.items()])

    def merge(self, *others):
        def batch():
            return pl.concat([each.expected() for each in (self, *others)]).sort("Timestamp", maintain_order=True)

        table = replay.merge(self.table, *(each.table for each in others))
        return Both(self.run, table, batch, f"merge({self}, {', '.join(map(repr, others))})")


class Run:
    def __init__(self, seed, **options):
        self.rng = random.Random(seed)
        self.sim = replay.AutoTuningSimulation(timer=ManualTimer(), memory_budget=self.rng.choice([0, None]), **options)
        self.tables, self.clock = [], -1

    def source(self, frame, name):
        def released():
            return frame.filter(pl.col("Timestamp").dt.epoch("ns") <= self.clock)

        chunks = list(frame.iter_slices(self.rng.choice([4, 15, 100]))) or [frame]
        return Both(self, self.sim.add_table(pl.concat(chunks, rechunk=False), name=name), released, name)

    def step(self):
        step = self.rng.choice([SECOND // 2, SECOND, 3 * SECOND, 8 * SECOND, 20 * SECOND, 40 * SECOND])
        self.sim.set_minimum_step_nanos(1).set_maximum_step_nanos(step).set_minimum_step_nanos(step)
        if not self.sim.step():
            return False
        self.clock = self.sim.get_statistics_table().to_polars()["DataTimestamp"].dt.epoch("ns")[-1]
        if self.rng.random() < 0.3:  # these few rows would never set off the housekeeping
            self.sim._query.tidy(self.rng.choice([0, 1 << 30]))
        return True

    def compare(self):
        for each in self.tables:
            actual = each.table.to_polars()
            assert_same_rows(actual, each.expected(), f"{each} at {(self.clock - START) / SECOND} s: ", atol=1e-7)
            assert len(each.table) == actual.height


def _multiset(frame):
    return sorted(map(repr, frame.with_columns(pl.selectors.float().round(6) + 0.0).rows()))


@mock.patch.object(feed, "_SMALLEST_BLOCK_ROWS", 1)  # so that each chunk is a block, as in a large file
def check(query, seed):
    """Hold invariants 1 and 2 for `query(left, right)`, which is sometimes built after the run has begun."""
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
        final = result.table.to_polars()
        delivered = _multiset(pl.concat([final.clear(), *batches]))
        if "[changes" in result.table.explain().splitlines()[0]:
            assert set(_multiset(final)) <= set(delivered), f"{result}: a subscriber missed rows"
        else:
            assert delivered == _multiset(final), f"{result}: a subscriber did not get each final row once"
