import pytest
from workloads import evenly

import replay
from replay.testing import assert_step_invariant


@pytest.mark.parametrize("steps", [[], "1s", 5])
def test_steps_that_would_check_nothing_are_refused(steps):
    with pytest.raises(replay.SettingError, match="steps as a list"):
        assert_step_invariant(lambda sim: sim.add_table(evenly(3)), steps)


def test_the_query_must_return_only_tables():
    with pytest.raises(replay.QueryError, match="must return the table"):
        assert_step_invariant(lambda sim: [sim.add_table(evenly(3)), None])
