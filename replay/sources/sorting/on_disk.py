"""Sorting segments that overlap too much to be held together: the first half of an external merge sort."""

from collections.abc import Sequence
from itertools import accumulate, groupby

import polars as pl

from replay.sources.sorting.merge import Segment, bounds_ns, in_time_order
from replay.sources.spool import Loader, Spool

_LEAST_SEGMENT_ROWS = 1024


def cut_on_disk(segments: Sequence[Segment], time_column: str, rows_held: int) -> list[Segment]:
    """The same rows in temporary segments so short that merging them holds about `rows_held` rows."""
    spool, cut = Spool(on_disk=True), list[Segment]()
    loaders: list[Loader] = []
    ends = list(accumulate(segment.rows for segment in segments))
    # The merge holds one short segment of each stretch that is sorted here.
    short_rows = max(rows_held // (ends[-1] // rows_held + 1), min(_LEAST_SEGMENT_ROWS, rows_held))
    for _, stretch in groupby(zip(segments, ends, strict=True), lambda pair: (pair[1] - 1) // rows_held):
        frame = in_time_order(pl.concat(segment.read(segment.span) for segment, _ in stretch), time_column)
        for rows in frame.iter_slices(short_rows):
            span = range(len(loaders), len(loaders) + 1)
            loaders.append(spool.keep(rows))
            cut.append(Segment(lambda span: loaders[span.start](), span, rows.height, *bounds_ns(rows[time_column])))
        del frame, rows
    return cut
