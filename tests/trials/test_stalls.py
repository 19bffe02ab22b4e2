from types import SimpleNamespace

import numpy as np
import pytest

from replay.measure.costs import Load, Stall
from replay.trials.stalls import _follow_the_batch, _scaling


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


class Run:
    """Its stalls are given as milliseconds, and thousands of rows in the batch and before it."""

    def __init__(self, volume, *stalls):
        millis, rows, rows_before = np.array(stalls, float).T[:, :, None]
        ends = np.arange(len(stalls))
        self.load, self.reached = Load(volume=volume), len(stalls)
        self.samples = SimpleNamespace(
            end=ends,
            step_nanos=millis * 1e6,
            step_rows=rows * 1000,
            step_calls_before=ends[:, None] ** 2 * 7.0 + 1,
            step_rows_before=rows_before * 1000,
        )
        self.stalls = [Stall(0, end - 1, end, each * 1e6, volume) for end, each in zip(ends, millis[:, 0], strict=True)]


RECORDED = Run(1, (351, 0.01, 529), (310, 0.01, 396), (229, 0.01, 131), (194, 0.01, 263))
RISING = Run(2, (376, 32, 903), (334, 32, 688), (333, 32, 516), (329, 32, 387), (293, 32, 258), (222, 32, 129))
LONGER = Run(4.7, (480, 65, 1467), (362, 32, 1164))
NO_LONGER = Run(4.2, (256, 131, 603), (230, 131, 775))


@pytest.mark.parametrize(("earlier", "follows"), [([RISING], True), ([LONGER], True), ([], False)])
def test_a_last_run_that_missed_the_long_pauses_does_not_overrule_earlier_ones(earlier, follows):
    _, power = _scaling({run: run.stalls for run in [RECORDED, *earlier, NO_LONGER]}, 0)
    assert bool(power) is follows
