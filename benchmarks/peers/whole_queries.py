"""The whole queries as a polars user would write them: once over all rows, and as a loop over the batches.

A loop works out the current result in every cycle that brings it rows, as replay does.
"""

from datetime import timedelta

import polars as pl

from benchmarks.peers.polars_loops import UNCHECKED, after, late_aj

TIME, PRICE, SIZE, MID = pl.col("Timestamp"), pl.col("Price"), pl.col("Size"), pl.col("Mid")
MIDS = ["Timestamp", "Sym", ((pl.col("Bid") + pl.col("Ask")) / 2).alias("Mid")]
LATER = TIME.dt.offset_by("5s").alias("Later")
SPREAD = 2 * (PRICE - MID).abs()
MARKOUT = (PRICE - MID).sign() * (pl.col("MidLater") - PRICE)
SUMS = {
    "Volume": SIZE.sum(),
    "Spread": (SPREAD * SIZE).sum(),
    "Weight": SIZE.filter(MID.is_not_null()).sum(),
    "Markout": MARKOUT.sum(),
    "Count": MARKOUT.count(),
}


def _marked(rows, mids):
    later = mids.rename({"Timestamp": "Later", "Mid": "MidLater"})
    return rows.join_asof(later, by="Sym", **UNCHECKED | {"on": "Later"})


def _ranked_costs(sums):
    means = pl.col("Spread") / pl.col("Weight"), pl.col("Markout") / pl.col("Count")
    return sums.select("Sym", "Volume", *means).top_k(5, by="Volume")


def costs(quotes, trades):
    mids = quotes.lazy().select(MIDS)
    rows = trades.lazy().join_asof(mids, by="Sym", **UNCHECKED).with_columns(LATER)
    return _ranked_costs(_marked(rows, mids).group_by("Sym").agg(**SUMS)).collect()


class _Markouts:
    """Holds rows until a later time has been seen than theirs, and the last mid of each symbol."""

    def __init__(self):
        self.latest = self.waiting = None

    def known(self, quotes):
        mids = after(self.latest, quotes.select(MIDS))
        self.latest = mids.group_by("Sym").last().select(mids.columns) if quotes.height else mids
        return mids

    def settled_and_open(self, rows, mids, now):
        marked = _marked(after(self.waiting, rows.with_columns(LATER)), mids)
        due = marked["Later"].to_physical().search_sorted(now)
        self.waiting = marked[due:, :-1].rechunk()
        return marked[:due], marked[due:]


def _last_tick(*batches):
    return max(batch["Timestamp"].to_physical()[-1] for batch in batches if batch.height)


def costs_loop(quote_batches, trade_batches):
    markouts, sums = _Markouts(), None
    for quotes, trades in zip(quote_batches, trade_batches, strict=True):
        if quotes.height or trades.height:
            mids = markouts.known(quotes)
            rows = trades.join_asof(mids, by="Sym", **UNCHECKED)
            settled, still_open = markouts.settled_and_open(rows, mids, _last_tick(quotes, trades))
            if settled.height:
                sums = after(sums, settled.group_by("Sym").agg(**SUMS)).group_by("Sym").sum()
            ranking = _ranked_costs(after(sums, still_open.group_by("Sym").agg(**SUMS)).group_by("Sym").sum())
    return ranking


BAR_END, CLOSE = TIME.dt.truncate("1m").dt.offset_by("1m"), pl.col("Close")
MOMENTUM = CLOSE.tail(3).mean() / CLOSE.tail(20).mean() - 1


def _closes(trades):
    return trades.group_by(BAR_END, "Sym", maintain_order=True).agg(Close=PRICE.last())


def _leaders(bars):
    return bars.group_by("Sym").agg(Momentum=MOMENTUM).top_k(10, by="Momentum")


def ranking(trades):
    return _leaders(_closes(trades.lazy())).collect()


def ranking_loop(trade_batches):
    closed = still_open = None
    for trades in trade_batches:
        if trades.height:
            bars = after(still_open, _closes(trades)).group_by("Timestamp", "Sym", maintain_order=True).last()
            first_open = bars["Timestamp"].to_physical().search_sorted(_last_tick(bars))
            still_open = bars[first_open:]
            if first_open:
                closed = after(closed, bars[:first_open]).group_by("Sym").tail(20).select(bars.columns)
            leaders = _leaders(after(closed, still_open))
    return leaders


GAIN = {"Fills": pl.len().cast(pl.Int64), "Gain": (pl.col("MidLater") - PRICE).sum()}


def _fills(quotes, trades, bids):
    """Joins the bid, and is filled by each trade at or below it."""
    quoted = quotes.select("Timestamp", "Sym", Price="Bid", IsTrade=False)
    events = quoted.merge_sorted(trades.select("Timestamp", "Sym", "Price", IsTrade=True), "Timestamp")
    filled, prices = [], []
    for row, (sym, price, is_trade) in enumerate(zip(*(each.to_list() for each in events[:, 1:]), strict=True)):
        if not is_trade:
            if price is not None:
                bids[sym] = price
        elif price <= bids.get(sym, 0):
            filled.append(row)
            prices.append(bids.pop(sym))
    return events[filled, :2].with_columns(Price=pl.Series(prices, dtype=pl.Float64))


def strategy(quotes, trades):
    return _marked(_fills(quotes, trades, {}).with_columns(LATER), quotes.select(MIDS)).group_by("Sym").agg(**GAIN)


def strategy_loop(quote_batches, trade_batches):
    markouts, bids, sums = _Markouts(), {}, None
    for quotes, trades in zip(quote_batches, trade_batches, strict=True):
        if quotes.height or trades.height:
            fills, mids = _fills(quotes, trades, bids), markouts.known(quotes)
            settled, still_open = markouts.settled_and_open(fills, mids, _last_tick(quotes, trades))
            if settled.height:
                sums = after(sums, settled.group_by("Sym").agg(**GAIN)).group_by("Sym").sum()
            result = after(sums, still_open.group_by("Sym").agg(**GAIN)).group_by("Sym").sum()
    return result


GAP = timedelta(seconds=30)
READINGS = ["Sym", TIME.alias("Start"), "Timestamp", pl.lit(1, pl.Int64).alias("N"), PRICE.alias("Peak")]


def _sessions(parts):
    number = (pl.col("Start") - TIME.shift() > GAP).fill_null(False).cum_sum().over("Sym").alias("Number")
    totals = pl.col("Start").first(), TIME.last(), pl.col("N").sum(), pl.col("Peak").max()
    return parts.with_columns(number).group_by("Sym", "Number").agg(totals).drop("Number")


def _alerts(sessions):
    return sessions.filter(pl.col("Peak") > 140).select("Sym", "Start", "N", "Peak")


def sessions(readings):
    return _alerts(_sessions(readings.lazy().select(READINGS))).collect()


def sessions_loop(reading_batches):
    still_open, alerts = None, []
    for readings in reading_batches:
        if readings.height:
            found = _sessions(after(still_open, readings.select(READINGS)))
            is_open = found["Timestamp"] >= readings["Timestamp"][-1] - GAP
            still_open = found.filter(is_open)
            alerts.append(_alerts(found.filter(~is_open)))
    return pl.concat([*alerts, _alerts(still_open)])


def off_the_clock(quotes, trades):
    right = quotes.lazy().select("Sym", "Sent", "Bid").sort("Sent", maintain_order=True)
    joined = trades.lazy().sort("Sent").join_asof(right, by="Sym", **UNCHECKED | {"on": "Sent"})
    return _edges([joined]).collect()


def _edges(parts):
    return (
        pl.concat([part.group_by("Sym").agg(Edge=(PRICE - pl.col("Bid")).sum()) for part in parts])
        .group_by("Sym")
        .sum()
    )


def off_the_clock_loop(quote_batches, trade_batches):
    """Unlike the other loops, it leaves out the rows that can still change."""
    return _edges(late_aj(trade_batches, quote_batches, ["Sym"], "Bid"))
