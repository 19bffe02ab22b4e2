"""Where the clock starts and where it stops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replay.clock.data_clock import is_stray_gap
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.times.durations import NANOS_PER_DAY
from replay.times.instants import format_instant

_MOST_STRAY_ROWS = 1000
_SHORTEST_STRAY_GAP_NS = 30 * NANOS_PER_DAY  # no rule, here or in the clock, takes a shorter gap for one


@dataclass(frozen=True)
class Span:
    origin: int
    end: int
    stray_gaps: list[tuple[int, int]]
    """The gaps after a few rows that are far earlier than the rest. Starting past them breaks no step bound."""


def span_of(feeds: Sequence[Feed], start: int | None, end: int | None, longest_step: int, tuning: str) -> Span:
    """The feeds must have read their first rows."""
    recordings = [feed.recording for feed in feeds]
    first = min((each.first_ns for each in recordings if each.first_ns is not None), default=None)
    last = max((each.last_ns for each in recordings if each.last_ns is not None), default=None)
    if first is None or last is None:
        moment = (end or 0) if start is None else start
        return Span(moment, moment, [])
    origin, strays = first, []
    if start is not None and start >= first:
        origin = start
    else:
        strays = _leading_strays(feeds, last, longest_step)
        if strays and tuning != "event":
            origin = strays[-1][1]
    if end is not None and last >= origin and any(each.passes_end for each in recordings):
        last = end
    return Span(origin, max(last, origin), strays)


def empty_window_notes(
    recordings: Sequence[Recording], start: int | None, end: int | None, zone: str | None
) -> list[str]:
    """A sentence if `start` and `end` leave nothing to replay, or leave a table no rows at all.

    The recordings must stop at `end`. One that lies wholly before `start` is no mistake if others have rows to replay,
    since a join may look its history up.
    """
    lasts = [each.last_ns for each in recordings if each.last_ns is not None]
    has_rows = bool(lasts) and (start is None or max(lasts) >= start)
    empty = [repr(each.name) for each in recordings if not (has_rows and each.rows)]
    if not empty or (start is None and end is None):
        return []
    bounds = {"at or after start": start, "at or before end": end}
    window = " and ".join(f"{side} ({format_instant(at, zone)})" for side, at in bounds.items() if at is not None)
    note = f"No row of {' or '.join(empty)} lies {window}."
    if lasts and not has_rows:
        note += f" The last one before that is at {format_instant(max(lasts), zone)}."
    if end is not None and format_instant(end, zone)[11:19] == "00:00:00":
        note += " A date alone means the midnight at which it begins."
    return [f"{note} Widen the window."]


def _leading_strays(feeds: Sequence[Feed], last: int, longest_step: int) -> list[tuple[int, int]]:
    times = np.sort(np.concatenate([feed.times_ahead(_MOST_STRAY_ROWS) for feed in feeds]))
    times = times[: min(_MOST_STRAY_ROWS, len(times) // 2 + 1)]
    few = sum(feed.recording.rows for feed in feeds) // 100
    long_gaps = (np.diff(times).view(np.uint64) > _SHORTEST_STRAY_GAP_NS).nonzero()[0].tolist()
    return [
        (early, late)
        for row, early, late in ((row, times.item(row), times.item(row + 1)) for row in long_gaps)
        if is_stray_gap(late - early, longest_step) or (row < few and late - early > 20 * (last - late))
    ]
