"""Each operator as the loop that a polars user would write. All take batches and return the result's parts.

The benchmarks compare each loop's result with replay's, so neither side can win by doing less.
"""

import math
from datetime import timedelta
from functools import partial

import polars as pl

PER_SECOND = {"us": 10**6, "ns": 10**9}
UNCHECKED = {"on": "Timestamp", "check_sortedness": False}


def each(function):
    return lambda batches: [function(batch) for batch in batches]


def after(state, batch):
    return batch if state is None else pl.concat([state, batch])


def aj(lefts, rights, columns, keys):
    latest, parts = None, []
    for left, right in zip(lefts, rights, strict=True):
        known = after(latest, right.select(*keys, "Timestamp", *columns))
        parts.append(left.join_asof(known, by=keys, **UNCHECKED))
        latest = known.group_by(keys).last()
    return parts


def late_aj(lefts, rights, keys, joined="Price"):
    """On a column that lags the clock by at most a second. It gives a row once, when no match can come any more."""
    left_held = right_held = None
    parts = []

    def join(left, right):
        return left.sort("Sent").join_asof(right, on="Sent", by=keys, check_sortedness=False)

    for left, right in zip(lefts, rights, strict=True):
        left_held = after(left_held, left).rechunk()  # or empty chunks pile up
        right_held = after(right_held, right.select(*keys, "Sent", joined)).sort("Sent", maintain_order=True)
        if left.height:
            is_due = pl.col("Sent") < left["Timestamp"][-1] - timedelta(seconds=1)
            parts.append(join(left_held.filter(is_due), right_held))
            latest = right_held.filter(is_due).group_by(keys).last()
            left_held, right_held = left_held.filter(~is_due), pl.concat([latest, right_held.filter(~is_due)])
    return [*parts, join(left_held, right_held.sort("Sent", maintain_order=True))]


def raj(lefts, rights, keys):
    waiting, parts = None, []
    for left, right in zip(lefts, rights, strict=True):
        right = right.select(*keys, "Timestamp", "Bid", "Ask")
        joined = after(waiting, left).join_asof(right, by=keys, strategy="forward", **UNCHECKED)
        is_waiting = joined[:, -1].is_null()
        parts.append(joined.filter(~is_waiting))
        waiting = joined.filter(is_waiting)[:, : left.width].rechunk()
    return [*parts, joined.filter(is_waiting)]


def last_by(batches, keys):
    state = None
    for batch in batches:
        state = after(state, batch).group_by(keys).last().select(batch.columns)
    return [state]


def _with_new_keys(state, batch, keys):
    new = batch if state is None else batch.join(state, on=keys, how="anti", maintain_order="left")
    return state if state is not None and new.is_empty() else after(state, new.unique(keys, keep="first"))


def first_by(batches, keys):
    state = None
    for batch in batches:
        state = _with_new_keys(state, batch, keys)
    return [state]


def join_first(batches, keys):
    state, parts = None, []
    for batch in batches:
        state = _with_new_keys(state, batch.select(*keys, Open="Bid"), keys)
        parts.append(batch.join(state, on=keys, how="left", maintain_order="left"))
    return parts


PARTIAL = {
    "N": pl.len().cast(pl.Int64),
    "Volume": pl.col("BidSize").sum(),
    "High": pl.col("Bid").max(),
    "Value": (pl.col("Bid") * pl.col("BidSize")).sum(),
}
COMBINED = [pl.col("N", "Volume").sum(), pl.col("High").max(), pl.col("Value").sum()]


def finished(totals):
    return totals.with_columns(Value=pl.col("Value") / pl.col("Volume")).rename({"Value": "Vwap"})


def agg_by(batches, keys):
    state = None
    for batch in batches:
        state = after(state, batch.group_by(keys).agg(**PARTIAL)).group_by(keys).agg(COMBINED)
    return [finished(state)]


def bars(batches, keys):
    end = pl.col("Timestamp").dt.truncate("1m").dt.offset_by("1m")
    still_open, parts = None, []
    for batch in batches:
        totals = after(still_open, batch.group_by(end, *keys).agg(**PARTIAL)).group_by("Timestamp", *keys).agg(COMBINED)
        is_open = totals["Timestamp"] == totals["Timestamp"].max()
        still_open = totals.filter(is_open)
        if still_open.height < totals.height:
            parts.append(finished(totals.filter(~is_open)))
    return [*parts, finished(still_open)]


def _carrying(name, source, expression):
    """A running column whose last value per key is all that the next batch needs."""

    def loop(batches, keys):
        carried, parts = None, []
        for batch in batches:
            rows = after(carried, batch.select(*keys, "Timestamp", pl.col(source).alias(name)))
            rows = rows.with_columns(expression(pl.col(name)).over(keys))
            parts.append(batch.with_columns(rows[name].tail(batch.height)))
            carried = rows.group_by(keys).last()
        return parts

    return loop


fill = _carrying("Filled", "Bid", pl.Expr.forward_fill)
cum_sum = _carrying("Total", "BidSize", pl.Expr.cum_sum)
ema = _carrying("Ema", "Bid", lambda value: value.ewm_mean_by("Timestamp", half_life=f"{round(1e10 * math.log(2))}ns"))


def rolling(batches, keys, expression):
    """A column over the last minute of each key."""
    window, parts, by_key = None, [], expression.over(keys)
    columns = list(dict.fromkeys([*keys, "Timestamp", *expression.meta.root_names()]))
    for batch in batches:
        rows = after(window, batch.select(columns))
        parts.append(batch.with_columns(rows.select(by_key).to_series().tail(batch.height)))
        ticks, minute = rows["Timestamp"].to_physical(), 60 * PER_SECOND[rows["Timestamp"].dtype.time_unit]
        window = rows.slice(ticks.search_sorted(ticks[-1] - minute)) if rows.height else rows
    return parts


rolling_sum = partial(rolling, expression=pl.col("BidSize").rolling_sum_by("Timestamp", "1m").alias("Total"))


def top(batches):
    best = None
    for batch in batches:
        best = after(best, batch).top_k(10, by=["Bid", "Timestamp"], reverse=[False, True])
    return [best]


def head(batches):
    first = None
    for batch in batches:
        first = after(first, batch).head(10) if first is None or first.height < 10 else first
    return [first]


def tail(batches):
    last = None
    for batch in batches:
        last = after(last, batch).tail(10)
    return [last]


def sort(batches):
    return [pl.concat(list(batches)).sort("Price", maintain_order=True)]


def merge(firsts, seconds):
    return [one.merge_sorted(other, "Timestamp") for one, other in zip(firsts, seconds, strict=True)]
