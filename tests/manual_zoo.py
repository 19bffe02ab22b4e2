"""Queries on the manual timer whose costs are not of the model's own form, and paced runs to check verdicts by."""

import math

import numpy as np
from workloads import MS, at_nanos

import replay
from replay.testing import ManualTimer

SECOND = 1000 * MS


def bursty(seconds, rate=20, bursts=((0.31, 400), (0.62, 900), (0.9, 300)), seed=0):
    """Random arrivals, with bursts of a quarter of a second at these shares of the way."""
    rng = np.random.default_rng(seed)
    times = [[0], rng.random(seconds * rate) * seconds]
    times += [share * seconds + rng.random(rows) / 4 for share, rows in bursts]
    return at_nanos(np.sort(np.concatenate(times)) * SECOND)


class Calls:
    """What a cost may depend on."""

    def __init__(self):
        self.rows = self.rows_before = self.calls_before = self.time = self.time_before = 0

    def crosses(self, every):
        return self.time // every > self.time_before // every

    def reaches(self, time):
        return self.time_before < time <= self.time


def charging(rows, cost, timer):
    def query(sim):
        call = Calls()

        def charge(batch):
            call.times = batch.to_series().to_physical()
            call.rows, call.time = len(batch), call.times[-1]
            timer.advance(cost(call))
            call.rows_before, call.calls_before = call.rows_before + call.rows, call.calls_before + 1
            call.time_before = call.time

        return sim.add_table(rows).subscribe(charge)

    return query


def verdict_of(rows, cost, **options):
    timer = ManualTimer()
    return replay.capacity(charging(rows, cost, timer), timer=timer, **options)


def first_failure(rows, cost, max_lag=SECOND, **load):
    """In seconds, by a plain paced run of the whole recording; None if it keeps up."""
    timer = ManualTimer()
    sim = replay.AutoTuningSimulation(timer=timer, keep_rows=0, **{"speed": 1, **load})
    charging(rows, cost, timer)(sim)
    log = sim.view.log
    while sim.step():
        if log.last_nanos_and_lag()[1] > max_lag:
            return sim.view.clock_ns / SECOND
    return None


def usual(call):
    return 2 * MS + 30_000 * call.rows


def noisy(cost, spread):
    """Each call's time is off by a seeded factor, whose log has this standard deviation."""
    rng = np.random.default_rng(1)
    return lambda call: cost(call) * rng.lognormal(0, spread)


def outgrowing(items, cache):
    """A pass over the items takes three times as long once they no longer fit."""
    return items * (3 if items > cache else 1)


COSTS = {
    "n log n": lambda call: MS + 10_000 * call.rows * math.log2(call.rows + 1),
    "pages": lambda call: 3 * MS * math.ceil(call.rows / 64),
    "square of the batch": lambda call: 2 * MS + 15 * call.rows**2,
    "batch to the power 1.4": lambda call: 2 * MS + 5000 * call.rows**1.4,
    "slower than the cycle": lambda call: 130 * MS + 50_000 * call.rows,
    "grows with rows": lambda call: usual(call) + 3000 * call.rows_before,
    "grows with the root of rows": lambda call: usual(call) + 600_000 * call.rows_before**0.5,
    "each row reads all before": lambda call: usual(call) + 2 * call.rows * call.rows_before,
    "grows with calls": lambda call: usual(call) + 150_000 * call.calls_before,
    "grows with calls squared": lambda call: usual(call) + 15 * call.calls_before**2,
    "refit on all rows": lambda call: usual(call) + 10_000 * call.rows_before * call.crosses(60 * SECOND),
    "steady refit": lambda call: usual(call) + 500 * MS * call.crosses(47 * SECOND),
    "short stall": lambda call: usual(call) + 800 * MS * call.reaches(270 * SECOND),
    "long stall": lambda call: usual(call) + 3 * SECOND * call.reaches(270 * SECOND),
    "stall at a row": lambda call: usual(call) + 3 * SECOND * (call.rows_before < 900 <= call.rows_before + call.rows),
    "pauses": lambda call: usual(call) + 200 * MS * (call.rows_before % 3000 + call.rows >= 3000),
    "flushes": lambda call: usual(call) + 200_000 * 100 * ((call.rows_before % 100 + call.rows) // 100),
    "too slow for a burst": lambda call: 2 * MS + 1_800_000 * call.rows,
    "too slow for anything": lambda call: 1500 * MS,
}

WORSENING = {
    "a square beneath the line": lambda call: usual(call) + 2000 * call.rows_before + 0.01 * call.rows_before**2,
    "rows outgrow a cache": lambda call: usual(call) + 3000 * outgrowing(call.rows_before, 40_000),
    "noisy power of the rows": noisy(lambda call: usual(call) + 100 * call.rows_before**1.3, 0.2),
    "noisy, and each row reads all before": noisy(COSTS["each row reads all before"], 0.2),
    "noisy square of the calls": noisy(
        lambda call: usual(call) + (50_000 + 40 * call.calls_before) * call.calls_before, 0.2
    ),
    "refit to the power 1.4": lambda call: usual(call) + 200 * call.rows_before**1.4 * call.crosses(60 * SECOND),
    "noisy refit": noisy(COSTS["refit on all rows"], 0.3),
}
"""Costs that grow with the history, and whose fit to a short history is too low for a long one."""
