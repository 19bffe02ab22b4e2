"""Open rows that stay in the batches in which they came, since most rows that may change never do."""

from collections.abc import Mapping

import polars as pl

from replay.engine.change import Change
from replay.engine.rows.batch import Batch, KeptText

_PARKED_FROM_ROWS = 1024


class ParkedRows:
    """A stack of batches, in order of id. Whoever needs a row takes it off with all later ones, and holds them."""

    def __init__(self, schema: Mapping[str, pl.DataType]) -> None:
        self.rows = 0
        self._batches: list[Batch] = []
        self._ids: list[range] = []
        """Of each batch as it came. Its last rows may have been taken off since."""
        self._text = KeptText(schema)

    def try_push(self, change: Change) -> bool:
        """Park the rows if they are many, and have consecutive ids. Those must be above all that are parked."""
        first_id, rows = change.first_id, change.rows
        if first_id is None or rows.length < _PARKED_FROM_ROWS:
            return False
        self._batches.append(rows)
        self._batches = self._text.trimmed(self._batches, [rows])
        self._ids.append(range(first_id, first_id + rows.length))
        self.rows += rows.length
        return True

    def pop_from(self, lowest_id: int) -> list[Change]:
        """Take off at least the rows from this id on, and return them in order."""
        popped = []
        while self._ids and (kept := lowest_id - self._ids[-1].start) < self._batches[-1].length:
            change = Change(self._batches.pop(), self._ids[-1].start)
            if 2 * kept > len(self._ids[-1]):  # fewer rows would keep too much of their batch alive
                self._batches.append(change.slice(0, kept).rows)
                change = change.slice(kept, change.rows.length)
            else:
                self._ids.pop()
            self.rows -= change.rows.length
            popped.append(change)
        return popped[::-1]

    def last(self, rows: int | None) -> list[Change]:
        """So many of the last rows, or all."""
        changes, missing = [], self.rows if rows is None else rows
        for batch, ids in zip(reversed(self._batches), reversed(self._ids), strict=True):
            if missing <= 0:
                break
            changes.append(Change(batch, ids.start).slice(max(batch.length - missing, 0), batch.length))
            missing -= batch.length
        return changes[::-1]

    def state_bytes(self) -> int:
        return self.rows * self._batches[-1].bytes_per_row() if self.rows else 0
