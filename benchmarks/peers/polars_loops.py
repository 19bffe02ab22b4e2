"""Each operator as the loop that a polars user would write. All take batches and return the result's parts.

The benchmarks compare every result with replay's, so neither side can win by doing less.
"""

import math

import polars as pl

UNCHECKED = {"on": "Timestamp", "check_sortedness": False}


def each(function):
    return lambda batches: [function(batch) for batch in batches]


def _after(state, batch):
    return batch if state is None else pl.concat([state, batch])


def aj(lefts, rights, columns, keys=("Sym",)):
    latest, parts = None, []
    for left, right in zip(lefts, rights, strict=True):
        known = _after(latest, right.select(*keys, "Timestamp", *columns))
        parts.append(left.join_asof(known, by=keys, **UNCHECKED))
        latest = known.group_by(keys).last()
    return parts


def raj(lefts, rights, columns):
    waiting, parts = None, []
    for left, right in zip(lefts, rights, strict=True):
        right = right.select("Sym", "Timestamp", *columns)
        joined = _after(waiting, left).join_asof(right, by="Sym", strategy="forward", **UNCHECKED)
        is_waiting = joined[:, -1].is_null()
        parts.append(joined.filter(~is_waiting))
        waiting = joined.filter(is_waiting)[:, : left.width]
    return [*parts, joined.filter(is_waiting)]


def last_by(batches, keys=("Sym",)):
    state = None
    for batch in batches:
        state = _after(state, batch).group_by(keys).last().select(batch.columns)
    return [state]


def first_by(batches):
    state = None
    for batch in batches:
        new = batch if state is None else batch.join(state, on="Sym", how="anti", maintain_order="left")
        state = _after(state, new.unique("Sym", keep="first"))
    return [state]


PARTIAL = {
    "N": pl.len().cast(pl.Int64),
    "Volume": pl.col("BidSize").sum(),
    "High": pl.col("Bid").max(),
    "Value": (pl.col("Bid") * pl.col("BidSize")).sum(),
}
COMBINED = [pl.col("N", "Volume").sum(), pl.col("High").max(), pl.col("Value").sum()]


def _finished(totals):
    return totals.with_columns(Value=pl.col("Value") / pl.col("Volume")).rename({"Value": "Vwap"})


def agg_by(batches, keys=("Sym",)):
    state = None
    for batch in batches:
        state = _after(state, batch.group_by(keys).agg(**PARTIAL)).group_by(keys).agg(COMBINED)
    return [_finished(state)]


def bars(batches):
    end = pl.col("Timestamp").dt.truncate("1m") + pl.duration(minutes=1, time_unit="ns")
    still_open, parts = None, []
    for batch in batches:
        totals = (
            _after(still_open, batch.group_by(end, "Sym").agg(**PARTIAL)).group_by("Timestamp", "Sym").agg(COMBINED)
        )
        is_open = totals["Timestamp"] == totals["Timestamp"].max()
        still_open = totals.filter(is_open)
        if still_open.height < totals.height:
            parts.append(_finished(totals.filter(~is_open)))
    return [*parts, _finished(still_open)]


def _carrying(name, source, expression):
    """A running column whose last value per key is all that the next batch needs."""

    def loop(batches):
        carried, parts = None, []
        for batch in batches:
            rows = _after(carried, batch.select("Sym", "Timestamp", pl.col(source).alias(name)))
            rows = rows.with_columns(expression(pl.col(name)).over("Sym"))
            parts.append(batch.with_columns(rows[name].tail(batch.height)))
            carried = rows.group_by("Sym").last()
        return parts

    return loop


fill = _carrying("Filled", "Bid", pl.Expr.forward_fill)
cum_sum = _carrying("Total", "BidSize", pl.Expr.cum_sum)
ema = _carrying("Ema", "Bid", lambda value: value.ewm_mean_by("Timestamp", half_life=f"{round(1e10 * math.log(2))}ns"))


def rolling_sum(batches):
    window, parts = None, []
    total = pl.col("BidSize").rolling_sum_by("Timestamp", "1m").over("Sym")
    for batch in batches:
        rows = _after(window, batch.select("Sym", "Timestamp", "BidSize"))
        parts.append(batch.with_columns(Total=rows.select(total).to_series().tail(batch.height)))
        ticks = rows["Timestamp"].to_physical()
        window = rows.slice(ticks.search_sorted(ticks[-1] - 60 * 10**9))
    return parts


def top(batches):
    best = None
    for batch in batches:
        best = _after(best, batch).top_k(10, by=["Bid", "Timestamp"], reverse=[False, True])
    return [best]


def tail(batches):
    last = None
    for batch in batches:
        last = _after(last, batch).tail(10)
    return [last]


def sort(batches):
    return [pl.concat(list(batches)).sort("Price", maintain_order=True)]


def merge(firsts, seconds):
    return [one.merge_sorted(other, "Timestamp") for one, other in zip(firsts, seconds, strict=True)]
