"""Times queries in Deephaven: `deephaven_worker.py FOLDER JOBS MOST_SECONDS`. Needs Java 25 and JAVA_HOME.

It gets every advantage: tables are in memory before the timing starts, rows are released by count (its
cheapest release), cycles follow each other without a pause, and the better of two runs counts.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

from deephaven_server import Server


def queries():
    from deephaven import agg, merge, updateby

    on = ["Sym", "Timestamp"]
    totals = [
        agg.count_("N"),
        agg.sum_("Volume=BidSize"),
        agg.max_("High=Bid"),
        agg.weighted_avg("BidSize", "Vwap=Bid"),
    ]

    def costs(q, t):
        mids = q().view(["Timestamp", "Sym", "Mid=(Bid + Ask)/2"])
        means = [agg.sum_("Volume=Size"), agg.weighted_avg("Size", "Spread"), agg.avg("Markout")]
        marked = (
            t()
            .aj(mids, on, "Mid")
            .update_view(["Spread=2*abs(Price - Mid)", "Later=Timestamp + 5 * SECOND"])
            .aj(mids, ["Sym", "Later>=Timestamp"], "MidLater=Mid")
            .update_view("Markout=signum(Price - Mid) * (MidLater - Price)")
        )
        return marked.agg_by(means, "Sym").sort_descending("Volume").head(5)

    def ranking(q, t):
        bars = t().update_view("End=upperBin(Timestamp, MINUTE)").agg_by(agg.last("Close=Price"), ["End", "Sym"])
        means = [updateby.rolling_avg_tick("Fast=Close", 3), updateby.rolling_avg_tick("Slow=Close", 20)]
        latest = bars.update_by(means, "Sym").view(["Sym", "Momentum=Fast/Slow - 1"]).last_by("Sym")
        return latest.sort_descending("Momentum").head(10)

    def off_the_clock(q, t):
        return t().aj(q(), ["Sym", "Sent"], "Bid").view(["Sym", "Edge=Price - Bid"]).sum_by("Sym")

    return {
        **{query.__name__: query for query in (costs, ranking, off_the_clock)},
        "quotes.aj(trades)": lambda q, t: q().aj(t(), on, ["Price", "Size", "TradeTime=Timestamp"]).reverse(),
        "trades.aj(quotes)": lambda q, t: t().aj(q(), on, ["Bid", "Ask", "QuoteTime=Timestamp"]).reverse(),
        "raj": lambda q, t: t().raj(q(), on, ["Bid", "Ask"]),
        "last_by": lambda q, t: q().last_by("Sym"),
        "first_by": lambda q, t: q().first_by("Sym"),
        "agg_by": lambda q, t: q().agg_by(totals, "Sym"),
        "bars": lambda q, t: q().update_view("End=upperBin(Timestamp, MINUTE)").agg_by(totals, ["End", "Sym"]),
        "fill": lambda q, t: q().update_by(updateby.forward_fill("Filled=Bid"), "Sym"),
        "cum_sum": lambda q, t: q().update_by(updateby.cum_sum("Total=BidSize"), "Sym"),
        "ema": lambda q, t: q().update_by(updateby.ema_time("Timestamp", "PT10S", "Ema=Bid"), "Sym"),
        "rolling_sum": lambda q, t: q().update_by(
            updateby.rolling_sum_time("Timestamp", "Total=BidSize", "PT1M"), "Sym"
        ),
        "tail": lambda q, t: q().tail(10),
        "sort": lambda q, t: t().sort("Price"),
        "where": lambda q, t: q().where("BidSize > 500"),
        "update": lambda q, t: q().update("Mid=(Bid + Ask)/2"),
        "view": lambda q, t: q().select(["Sym", "Spread=Ask - Bid"]),
        "merge": lambda q, t: merge([t(), t()]).sort("Timestamp"),
    }


def run_once(query, tables, cycles, most_seconds):
    import jpy
    from deephaven.execution_context import get_exec_ctx
    from deephaven.liveness_scope import liveness_scope
    from deephaven.table import Table
    from deephaven.update_graph import exclusive_lock

    filter_type = jpy.get_type("io.deephaven.engine.table.impl.select.IncrementalReleaseFilter")
    graph, ticking = get_exec_ctx().update_graph, []

    def opener(whole):
        def open_table():
            gate = filter_type(0, whole.size // cycles + 1)
            ticking.append((gate, Table(whole.j_table.where(gate)), whole.size))
            return ticking[-1][1]

        return open_table

    with liveness_scope():
        with exclusive_lock(graph):
            result = query(*map(opener, tables))
            began = time.perf_counter()
            for gate, _, _ in ticking:
                gate.start()
        while any(table.size < rows for _, table, rows in ticking):
            if time.perf_counter() - began > most_seconds:
                with exclusive_lock(graph):
                    return math.inf
            time.sleep(0.005)
        with exclusive_lock(graph):
            elapsed = time.perf_counter() - began
        if result.is_failed or not result.size:
            raise RuntimeError("The query failed.")
    return elapsed


def main():
    folder, jobs, most_seconds = Path(sys.argv[1]), json.loads(sys.argv[2]), float(sys.argv[3])
    options = ["-Xmx12g", "-DPeriodicUpdateGraph.targetCycleDurationMillis=0"]
    Server(host="127.0.0.1", port=10078, jvm_args=options).start()
    from deephaven import parquet

    tables = [parquet.read(str(folder / f"{name}.parquet")).select() for name in ("quotes", "trades")]
    known = queries()
    best = []
    for name, cycles in jobs:
        first = run_once(known[name], tables, cycles, most_seconds)
        is_short = first < most_seconds / 2  # a long run has warmed the JVM by itself
        best.append(min(first, run_once(known[name], tables, cycles, most_seconds)) if is_short else first)
    (folder / "seconds.json").write_text(json.dumps(best))
    os._exit(0)  # the server's threads never end


if __name__ == "__main__":
    main()
