"""Each operator on a day, and on the first tenth of it in the same steps."""

from dataclasses import replace
from functools import partial

from benchmarks.common import best_of, fixed_step, header, row, seconds
from benchmarks.shapes import CYCLES, ROWS, shape_jobs


def main(*names):
    header("Operator", f"{ROWS // 10**6}M rows", f"{10 * ROWS // 10**6}M rows", "Factor")
    for job, cycles in shape_jobs(10 * ROWS, cycles=10 * CYCLES, only=names):
        tenth = replace(job, frames=tuple(frame.head(frame.height // 10) for frame in job.frames))
        one, ten = (best_of(partial(each.replayed, fixed_step(job.frames, cycles)[1])) for each in (tenth, job))
        row(f"`{job.name}`", seconds(one), seconds(ten), f"{ten / one:.1f}")
