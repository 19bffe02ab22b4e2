"""Every operator on every shape of input, and every way in and out, each beside its fastest peer."""

import tempfile
from pathlib import Path

from benchmarks.common import header, row, seconds, times_faster
from benchmarks.interfaces import ways_in, ways_out
from benchmarks.shapes import SHAPES, jobs_of

WORST_LISTED = 25


def operator_cases(names):
    shapes = [shape for shape in SHAPES if shape in names]
    operators = set(names) - set(shapes)
    for shape in shapes or SHAPES:
        for job, cycles in jobs_of(shape):
            if not operators or job.name in operators:
                ours, peers = job.time(cycles, repeats=3)
                yield job.name, shape, ours, min(peers.values())


def print_matrix(cases):
    ratios = {(operator, shape): times_faster(ours, theirs)[:-1] for operator, shape, ours, theirs in cases}
    operators, shapes = (list(dict.fromkeys(each)) for each in zip(*ratios, strict=True))
    for part in (operators[: len(operators) // 2], operators[len(operators) // 2 :]):
        header("Input", *(f"`{operator}`" for operator in part))
        for shape in shapes:
            row(shape, *(ratios.get((operator, shape), "") for operator in part))


def print_worst_first(title, cases):
    header(title, "replay", "Fastest peer", "Ratio")
    for name, ours, theirs in sorted(cases, key=lambda case: case[2] / case[1])[:WORST_LISTED]:
        row(name, seconds(ours), seconds(theirs), times_faster(ours, theirs))


def main(*names):
    """`names` are shapes and operators, or "interfaces" and then any of those."""
    if names[:1] != ("interfaces",):
        cases = list(operator_cases(names))
        print_matrix(cases)
        print_worst_first("The worst", [(f"`{operator}`, {shape}", *times) for operator, shape, *times in cases])
    if names[:1] in ((), ("interfaces",)):

        def is_wanted(name):
            return not names[1:] or name.strip("`") in names

        with tempfile.TemporaryDirectory() as folder:
            print_worst_first("`aj`", [*ways_in(Path(folder), is_wanted), *ways_out(Path(folder), is_wanted)])
