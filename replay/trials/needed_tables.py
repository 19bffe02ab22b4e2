"""Finds the tables whose history a search must not skip.

A search jumps to the stretches that it paces. If a filter or a join lets rows through only because of earlier ones,
the steps after it would then get too few, and the query would pass at a volume that it cannot take.
"""

import numpy as np

from replay.engine.jit import Array
from replay.measure.costs import Load
from replay.trials.bench import Bench
from replay.trials.result import Result

_CYCLES = 3
"""So many are run again: the busiest of each part of the reference trial."""
_MOST_LOST = 0.03
"""The share of the work that a jump may lose, which is the resolution of the search."""


def find_needed_tables(bench: Bench, reference: Result) -> None:
    """Keep more tables, the smallest first, until a jump loses none of the work that a trial with history had."""
    paced = np.flatnonzero(reference.samples.is_paced)
    if not (bench.has_operators and len(paced)):
        return
    rows = reference.samples.rows.sum(axis=1)
    busiest = np.array([part[rows[part].argmax()] for part in np.array_split(paced, min(_CYCLES, len(paced)))])
    for table in bench.table_rows.argsort(kind="stable").tolist():
        if table not in bench.kept_tables:
            if _share_lost(bench, reference, busiest) <= _MOST_LOST:
                return
            bench.needed_tables.add(table)


def _share_lost(bench: Bench, reference: Result, cycles: Array) -> float:
    """Of the time of these cycles. Each step's time counts as far as the step lacks rows after a jump."""
    samples = reference.samples
    found = _rows_after_jumps(bench, reference.load, samples.start[cycles], samples.end[cycles])
    expected, nanos = samples.step_rows[cycles], samples.step_nanos[cycles]
    lost = nanos * np.maximum(expected - found, 0) / np.maximum(expected, 1)
    # A step that is seldom called, as when bars close, is charged as a stall whether or not it gets its rows.
    regular = [step for step, cost in bench.step_costs.items() if not cost.is_seldom_called]
    return float(lost[:, regular].sum() / max(nanos.sum(), 1))


def _rows_after_jumps(bench: Bench, load: Load, starts: Array, ends: Array) -> Array:
    """Cycles × steps: the rows in a fresh trial, which has had only the kept tables and each stretch's lead-in."""
    rows, jumping_ns = [], 0.0
    # A search loads the rows before the run's start without their copies, so new keys have no history.
    with bench.trial(load, preload_volume=0 if bench.has_new_keys else 1) as trial:
        for start, end in zip(starts, ends, strict=True):
            effort_ns = trial.effort_ns
            bench.bridge(trial, 0).to(start - bench.max_lag_ns // 2)
            jumping_ns += trial.effort_ns - effort_ns
            trial.step_to(start, 1)
            before = [step.rows_in for step in trial.steps]
            trial.step_to(end, 1)
            rows.append(np.subtract([step.rows_in for step in trial.steps], before))
    bench.results.pop()
    bench.jump_ns = jumping_ns * bench.end / max(ends[-1], 1)
    return np.array(rows)
