from types import SimpleNamespace

import numpy as np

from replay.measure.costs import Stall
from replay.trials.stalls import _follow_the_batch


def follow_the_batch(rows, rows_before, millis):
    ends, column = np.arange(len(rows)), lambda values: np.array(values, float)[:, None]
    samples = SimpleNamespace(
        end=ends, step_rows=column(rows), step_calls_before=column(ends), step_rows_before=column(rows_before)
    )
    stalls = [Stall(0, end - 1, end, each * 1e6) for end, each in zip(ends, millis, strict=True)]
    return _follow_the_batch(SimpleNamespace(samples=samples), stalls, 0)


def test_pauses_that_lengthen_are_not_put_down_to_batches_that_grow_too():
    rows, rows_before = [5e4, 9e4, 6e4, 2e5, 1.5e5, 2.5e5], [1e5, 4e5, 5e5, 2e6, 2.2e6, 4e6]
    assert not follow_the_batch(rows, rows_before, [120, 180, 170, 400, 390, 600])


def test_flushes_follow_the_batch():
    rows = [4e4, 2e5, 1e4, 3e5, 6e4, 1e5]
    assert follow_the_batch(rows, np.cumsum(rows) - rows, [42, 190, 11, 310, 57, 104])
