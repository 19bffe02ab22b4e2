"""Sessions, filled bars, window joins and statistics, as the loops that a polars user would write.

Each carries over only what the next batch needs. Those for window joins give a row once, when its window has
passed, and so do less than replay, which also keeps the waiting rows up to date.
"""

from datetime import timedelta

import polars as pl

from benchmarks.peers.polars_loops import COMBINED, PARTIAL, UNCHECKED, after, finished

TIME, X, Y = pl.col("Timestamp"), pl.col("BidSize"), pl.col("AskSize")


def _since(rows, time):
    return rows.slice(rows["Timestamp"].search_sorted(time, side="right"))


def sessions(batches, keys):
    """An open session goes into the next batch as one row, at its last time."""
    gap, still_open, parts = timedelta(seconds=10), None, []
    as_sessions = {"Start": TIME, "N": pl.lit(1, pl.Int64), "Volume": X, "High": "Bid", "Value": pl.col("Bid") * X}
    run = (TIME.diff() > gap).fill_null(False).cum_sum().over(keys)
    for batch in batches:
        rows = after(still_open, batch.select(*keys, TIME, **as_sessions))
        runs = rows.group_by(*keys, Run=run).agg(TIME.last(), pl.col("Start").first(), *COMBINED).drop("Run")
        is_open = runs["Timestamp"] >= rows["Timestamp"][-1] - gap
        still_open = runs.filter(is_open)
        parts.append(runs.filter(~is_open))
    return [finished(pl.concat([*parts, still_open])).with_columns(TIME.dt.offset_by("10s"))]


def _closed_bars(batches, keys, end, lateness):
    """The totals of the bars that each batch closes, and last of those still open."""
    still_open = None
    for batch in batches:
        totals = after(still_open, batch.group_by(*keys, End=end).agg(**PARTIAL)).group_by(*keys, "End").agg(COMBINED)
        is_open = totals["End"] > batch["Timestamp"][-1] - lateness
        still_open = totals.filter(is_open)
        if still_open.height < totals.height:
            yield totals.filter(~is_open)
    yield still_open


def late_bars(batches, keys):
    end = pl.col("Sent").dt.truncate("1m").dt.offset_by("1m")
    return [finished(bars).rename({"End": "Sent"}) for bars in _closed_bars(batches, keys, end, timedelta(seconds=1))]


def filled_bars(batches, keys):
    end, firsts, parts = TIME.dt.offset_by("-30s").dt.truncate("1m").dt.offset_by("90s"), None, []
    for bars in _closed_bars(batches, keys, end, timedelta(0)):
        firsts = after(firsts, bars.select(*keys, First="End")).group_by(keys).min()
        grid = bars.select(pl.col("End").unique()).join(firsts, how="cross").filter(pl.col("End") >= pl.col("First"))
        filled = grid.drop("First").join(finished(bars), on=["End", *keys], how="left")
        parts.append(filled.with_columns(pl.col("N", "Volume").fill_null(0)).rename({"End": "Timestamp"}))
    return parts


def window_join(lefts, rights, keys, window):
    """A count and a sum, as the differences of running totals at the two edges."""
    (start, end), waiting, known, parts = (timedelta(seconds=each) for each in window), None, None, []
    edges = [TIME + pl.duration(seconds=each, time_unit="ns") for each in window]

    def joined(rows):
        totals = known.select(*keys, TIME, N=X.cum_count().cast(pl.Int64).over(keys), Volume=X.cum_sum().over(keys))
        before, through = (
            rows.select(*keys, edge).join_asof(totals, by=keys, **UNCHECKED)[:, -2:].fill_null(0) for edge in edges
        )
        return rows.hstack(through - before)

    for left, right in zip(lefts, rights, strict=True):
        known, waiting = after(known, right.select(*keys, TIME, X)), after(waiting, left)
        now = known["Timestamp"][-1]
        due = waiting["Timestamp"].search_sorted(now - end, side="right") if end else waiting.height
        if due:
            parts.append(joined(waiting.head(due)))
        waiting, known = waiting.slice(due), _since(known, now - end + start)
    return [*parts, joined(waiting)] if waiting.height else parts


def where_in(lefts, others, keys):
    """Rows wait for their key, and are looked at again only when there is a new one."""
    (key,), known, waiting, parts = keys, None, [], []
    for left, other in zip(lefts, others, strict=True):
        before, known = known, after(known, other.filter(pl.col("Size") > 990)[key]).unique()
        is_in = pl.col(key).is_in(known.implode())
        if before is None or len(known) > len(before):
            left, waiting = pl.concat([*waiting, left]), []
        passes = left.select(is_in).to_series()
        parts.append(left.filter(passes))
        waiting.append(left.filter(~passes).rechunk())
    return parts


def bars_of_raw_rows(batches, keys, aggs):
    """A quantile cannot be built from parts, so the open bars are worked out again from their rows."""
    end, held, parts = TIME.dt.truncate("1m").dt.offset_by("1m"), None, []
    for batch in batches:
        rows = after(held, batch.select(end, *keys, "Bid"))
        bars, latest = rows.group_by(TIME, *keys).agg(aggs), rows["Timestamp"][-1]
        held = rows.slice(rows["Timestamp"].search_sorted(latest))
        if held.height < rows.height:
            parts.append(bars.filter(latest > TIME))
    return [*parts, bars.filter(latest == TIME)]


def _correlation(total):
    """From plain sums, which is the fastest way, and exact enough for these small integers."""
    count, x, y, xx, yy, xy = total
    return (count * xy - x * y) / ((count * xx - x * x).cast(pl.Float64) * (count * yy - y * y)).sqrt()


_TERMS = [X.is_not_null().cast(pl.Int64), X, Y, X * X, Y * Y, X * Y]


def corr(batches, keys):
    state, sums = None, [term.sum().alias(str(number)) for number, term in enumerate(_TERMS)]
    for batch in batches:
        state = after(state, batch.group_by(keys).agg(sums)).group_by(keys).sum()
    return [state.select(*keys, Corr=_correlation(pl.col(str(number)).cast(pl.Float64) for number in range(6)))]


def rolling_corr(batches, keys):
    """polars has none over time. Differences of running totals are much faster than six rolling sums."""
    names, known, parts = [str(number) for number in range(6)], None, []
    terms = [term.alias(name) for name, term in zip(names, _TERMS, strict=True)]
    corr = pl.when(pl.col("0") > 1).then(_correlation(map(pl.col, names))).alias("Corr")
    for batch in batches:
        known = after(known, batch.select(*keys, TIME, *terms))
        totals = known.with_columns(pl.col(names).cum_sum().over(keys))
        starts = batch.select(*keys, TIME.dt.offset_by("-1m"))
        before = starts.join_asof(totals, by=keys, **UNCHECKED).select(names).fill_null(0)
        parts.append(batch.hstack((totals.select(names).tail(batch.height) - before).select(corr)))
        known = _since(known, known["Timestamp"][-1] - timedelta(minutes=1))
    return parts
