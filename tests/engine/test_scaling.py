"""A cycle's work follows its batch, not the history or the number of keys.

Work is counted, not timed: as the array elements that pass through the stores and indexes of the engine.
"""

import numpy as np
import polars as pl
import pytest
from helpers import stepping

from replay.engine.state.groups import GroupFinder
from replay.engine.state.store import ColumnStore

ON_SENT = ("Key,Sent", "Other=N")
QUERIES = {
    "aj": lambda table: table.aj(table, "Key,Timestamp", "Other=N").reverse(),
    "raj, then agg_by": lambda table: table.raj(table, "Key,Timestamp<Timestamp", "Next=N").agg_by("sum(Next)"),
    "aj off the clock, then agg_by": lambda table: table.aj(table, *ON_SENT).agg_by("max(Other)", "Key"),
    "aj off the clock, then last_by": lambda table: table.aj(table, *ON_SENT).last_by("Key"),
    "aj off the clock, then tail": lambda table: table.aj(table, *ON_SENT).tail(5),
    "aj off the clock, then update_by": lambda table: table.aj(table, *ON_SENT).update_by(
        ["cum_sum(Other)", "rolling_max(N, '1s')"], "Key"
    ),
    "aj of last_by": lambda table: table.aj(table.last_by("Key"), "Key,Timestamp", "Other=N"),
    "bars, then update_by": lambda table: table.bars("3s", "sum(N)", "Key").update_by("ema(N, '9s')", "Key"),
    "sort, then last_by": lambda table: table.sort("Sent").last_by("Key"),
    "sort, then head": lambda table: table.sort("N", descending=True).head(5),
    "reverse, then agg_by": lambda table: table.reverse().agg_by(["first(N)", "avg(Sent)"], "Key"),
}


@pytest.mark.parametrize("name", QUERIES)
def test_late_cycles_do_no_more_work_than_early_ones(name, monkeypatch):
    work = [0]

    def counted(original):
        def method(self, elements, *others):
            work[-1] += len(elements)
            return original(self, elements, *others)

        return method

    for owner, method in [(ColumnStore, "pick"), (ColumnStore, "take"), (ColumnStore, "put"), (GroupFinder, "ends")]:
        monkeypatch.setattr(owner, method, counted(getattr(owner, method)))

    rows, rng = np.arange(8000), np.random.default_rng(0)
    times = {"Timestamp": rows * 50, "Sent": rows * 50 - rng.integers(0, 400, len(rows))}
    frame = pl.DataFrame({**times, "N": rows, "Key": rng.integers(0, 3, len(rows))})
    sim = stepping("2s")
    result = QUERIES[name](sim.add_table(frame.cast(dict.fromkeys(times, pl.Datetime("ms")))))
    for _ in sim.cycles():
        work.append(0)
    assert len(result)
    assert 0 < np.median(work[-40:]) <= 1.5 * np.median(work[10:50])
