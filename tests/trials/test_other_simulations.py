"""A table that is left over from an earlier notebook cell would not be measured."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
from helpers import counting

import replay
from replay.testing import ManualTimer

USES = {
    "a subscriber": lambda old: [old.subscribe(len)].clear(),
    "an operator": lambda old: [old.head(1)].clear(),
    "a process": lambda old: replay.process({old: lambda row, ctx: None}, outputs={}),
    "returned": lambda old: old,
    "returned in a list": lambda old: [old],
    "returned by name": lambda old: {"old": old},
    "returned in a view": lambda old: {"old": old}.values(),
    "returned deep down": lambda old: {"all": [SimpleNamespace(old=(old,))]},
    "returned in a dataclass": lambda old: make_dataclass("Tables", ["old"])([old]),
    "returned in a list that holds itself": lambda old: (tables := [[old]]).insert(0, tables) or tables,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_is_refused(use):
    old = replay.AutoTuningSimulation().add_table(counting(5))

    def query(sim):
        sim.add_table(counting(5))
        return use(old)

    with pytest.raises(replay.QueryError, match="table of another simulation"):
        replay.capacity(query)
    assert old.head(2).to_polars().is_empty()  # outside the trials it is usable again


def test_a_query_may_run_a_simulation_of_its_own_for_reference_data():
    def query(sim):
        own = replay.AutoTuningSimulation(progress=False)
        first = own.add_table(counting(5)).head(2)
        own.run()
        return sim.add_table(counting(5)).where_in(first.to_polars(), "N")

    assert replay.capacity(query, timer=ManualTimer(), time_limit="1s").keeps_up
