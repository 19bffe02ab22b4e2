"""Stops the tuner from shrinking batches when that does not shorten cycles.

Some work is done once for a batch, whatever its size: going over rows that are not final, or a call to a server.
The cost model takes such work for a cost per row if empty cycles are spared it, or if it grows during the run.
Ever smaller batches then repeat it ever more often. So when rows have become dearer, other sizes are tried.
"""

from enum import Enum, auto

_FACTOR = 4
"""How many times smaller or larger a batch on trial is."""
_CHANGE = 1.5
"""The change in time per row that calls for a trial."""
_STILL_SLOW, _SMALLER_TRIALS = 0.7, 2
"""Work is mostly per batch if so many smaller batches in a row each take this share of the time."""
_TOO_FEW_TO_SHRINK, _OVERRUNS = 64, 4
"""After so many cycles that miss the target with no more rows than this, larger batches are tried at once."""
_SHORTEST_REST, _LONGEST_REST = 2, 64
"""The cycles between trials, which double while trials find nothing."""


class _Trial(Enum):
    NONE = auto()
    SMALLER = auto()
    LARGER = auto()


class BatchFloor:
    def __init__(self, target_ns: int) -> None:
        self.least_rows = 0
        """The batch whose rows take as long as the work per batch, which keeps a run within twice its least time."""
        self.trial_rows = 0
        """The size that the next batch must have for a trial, if any."""
        self._target_ns = target_ns
        self._trial = _Trial.NONE
        self._rows = self._nanos = 0
        """The cycle that those on trial are compared with."""
        self._usual_nanos_per_row = float("inf")
        self._slow_trials = self._overruns = self._rest_left = 0
        self._rest = _SHORTEST_REST

    def observe(self, rows: int, nanos: int, was_limited: bool) -> None:
        """Take in a cycle. `was_limited` says that a longer step would have been allowed but for its cost."""
        if not rows:
            return
        if self._trial is _Trial.SMALLER:
            self._after_smaller(rows, nanos)
        elif self._trial is _Trial.LARGER:
            self._after_larger(rows, nanos)
        elif was_limited and nanos > self._target_ns / 2:
            self._watch(rows, nanos)

    def _watch(self, rows: int, nanos: int) -> None:
        change = nanos / rows / self._usual_nanos_per_row
        if not self.least_rows:
            self._usual_nanos_per_row = min(self._usual_nanos_per_row, nanos / rows)
        self._rest_left -= 1
        if self._rest_left > 0:
            return
        self._rows, self._nanos = rows, nanos
        if rows <= _TOO_FEW_TO_SHRINK and nanos > self._target_ns and not self.least_rows:
            self._overruns += 1
            if self._overruns >= _OVERRUNS:
                self._trial, self.trial_rows = _Trial.LARGER, rows * _FACTOR
        elif change > _CHANGE or (self.least_rows and change < 1 / _CHANGE):
            self._trial, self.trial_rows = _Trial.SMALLER, max(rows // _FACTOR, 1)

    def _after_smaller(self, rows: int, nanos: int) -> None:
        self._slow_trials += 1
        if 2 * rows > self._rows:  # the shortest step, or rows with equal times, allowed no smaller batch
            self._conclude(self._rows, self._nanos, self.least_rows)
        elif nanos < _STILL_SLOW * self._nanos:
            self._conclude(self._rows, self._nanos, self._break_even(rows, nanos))
        elif self._slow_trials >= _SMALLER_TRIALS:
            self._trial, self.trial_rows = _Trial.LARGER, self._rows * _FACTOR
            self._rows, self._nanos = rows, nanos

    def _after_larger(self, rows: int, nanos: int) -> None:
        enough = self._break_even(rows, nanos)
        # A batch well short of the trial's size has met the longest step, or rows that cannot be split.
        if enough > _CHANGE * rows and 2 * rows > self.trial_rows:
            self.trial_rows = int(min(enough, _FACTOR * self.trial_rows))
        else:
            self._conclude(rows, nanos, min(enough, self.trial_rows))

    def _break_even(self, rows: int, nanos: int) -> float:
        """The batch size for `least_rows`, by the line through two cycles. 0 if the target can be met anyway."""
        per_row = (nanos - self._nanos) / ((rows - self._rows) or 1)
        if per_row <= 0:
            return _FACTOR * max(rows, self._rows)
        per_batch = nanos - per_row * rows
        return per_batch / per_row if per_batch > self._target_ns / 2 else 0

    def _conclude(self, rows: int, nanos: int, least_rows: float) -> None:
        """End the trial, of which `rows` and `nanos` were the largest cycle."""
        self.least_rows, self._usual_nanos_per_row = int(min(least_rows, _FACTOR * rows)), nanos / rows
        self._rest_left = self._rest = _SHORTEST_REST if self.least_rows else min(2 * self._rest, _LONGEST_REST)
        self._trial, self.trial_rows, self._slow_trials, self._overruns = _Trial.NONE, 0, 0, 0
