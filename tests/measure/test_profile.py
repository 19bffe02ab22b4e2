import pytest
from helpers import counting, stepping

from replay.testing import ManualTimer

MS = 10**6


def costing(timer, nanos):
    return lambda batch: timer.advance(nanos(batch)) or batch


def test_the_slow_operator_of_ten_tops_the_profile():
    timer = ManualTimer()
    sim = stepping("10s", timer=timer)
    table = sim.add_table(counting(1000)).update("Key=N % 7").where("N >= 100")
    table = table.map_batches(costing(timer, lambda batch: MS * len(batch)))
    slow = table.map_batches(costing(timer, lambda batch: 7 * MS * len(batch)))
    last = slow.update_by("Sum=cum_sum(N)", "Key").aj(table, "Key,Timestamp", "M=N").last_by("Key").sort("N").head(3)
    last.subscribe(costing(timer, lambda batch: 20 * MS))
    sim.run()
    profile = sim.profile()
    top = profile.iloc[0]
    assert len(profile) == 11
    assert top["Code"].startswith("slow = table.map_batches")
    assert (top["Calls"], top["RowsIn"], top["RowsOut"], top["Nanos"]) == (91, 900, 900, 6300 * MS)
    assert top["Share"] == pytest.approx(6300 / (7200 + 91 * 20))
    assert profile["Nanos"].sum() == sim.statistics["CycleNanos"].sum()
    assert profile.set_index("Label")["StateBytes"]["last_by(Key)"] > 0
    assert last.columns == ["Key", "Timestamp", "N", "Sum", "M"]


def test_a_burst_of_short_cycles_pushes_out_neither_the_rest_nor_the_slowest():
    timer = ManualTimer()
    sim = stepping(timer=timer)

    def cost(batch):
        row = batch["N"][-1]
        return 900 * MS if row == 2500 else 10 * MS if row <= 1500 else 1000

    sim.add_table(counting(5000)).subscribe(costing(timer, cost))
    sim.run()
    over_time = sim.profile("time")
    spent = over_time[over_time["Label"].str.startswith("subscribe")]
    assert 400 <= len(spent) <= 1000
    assert (spent["Cycle"] < 1500).sum() >= 400
    assert spent["Nanos"].sum() == sim.statistics["CycleNanos"].sum()
    assert spent["Nanos"].cumsum().tolist() == spent["ElapsedNanos"].tolist()
    slowest = sim.profile("slowest")
    assert slowest.loc[1, ["Cycle", "CycleNanos", "Nanos"]].tolist() == [2499, 900 * MS, 900 * MS]
