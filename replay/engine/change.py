"""The one model of change that every operator reads and writes.

Every row has an id. A change puts rows (new ones, or new values under an id seen before) and removes
ids. A row marked final never changes or leaves again, so whoever follows may forget it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import accumulate

import numpy as np

from replay.engine.jit import NO_INTS, Array
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, concat_columns, take

_LARGE_FROM_ROWS = 4096
"""Copying fewer rows costs less than the calls that it takes to avoid it."""


class Kind(IntEnum):
    """What a table promises about its changes. A higher kind promises less."""

    APPENDS = 0
    """Rows arrive final, and their ids count up from 0."""
    SETTLES = 1
    """Rows may change for a while, and all are final when the data ends."""
    CHANGES = 2
    """Rows may change or leave at any time."""


class Change:
    """`removed` may name ids that the table does not hold, but none that `rows` puts."""

    __slots__ = ("_final", "_ids", "removed", "rows")

    def __init__(self, rows: Batch, ids: Array | int, final: Array | bool = True, removed: Array = NO_INTS) -> None:
        """`ids` may be the first of consecutive ids, and `final` one flag for all rows."""
        self.rows = rows
        self._ids = ids
        self._final = final
        self.removed = removed

    @property
    def ids(self) -> Array:
        ids = self._ids
        return np.arange(ids, ids + self.rows.length) if isinstance(ids, int) else ids

    @property
    def final(self) -> Array:
        final = self._final
        return np.full(self.rows.length, final) if isinstance(final, bool) else final

    @property
    def is_all_final(self) -> bool:
        return self._final if isinstance(self._final, bool) else np.count_nonzero(self._final) == self.rows.length

    @property
    def is_all_open(self) -> bool:
        return not (self._final if isinstance(self._final, bool) else np.count_nonzero(self._final))

    @property
    def first_id(self) -> int | None:
        """The first id, if the ids are known to be consecutive."""
        return self._ids if isinstance(self._ids, int) else None

    @property
    def parts(self) -> Sequence[Change]:
        """The rows that this change puts, in pieces. Reading those can save a copy. Their `removed` means nothing."""
        return (self,)

    def with_rows(self, rows: Batch) -> Change:
        """The same change, with other values for its rows."""
        return Change(rows, self._ids, self._final, self.removed)

    def with_final(self, final: Array | bool) -> Change:
        return Change(self.rows, self._ids, final, self.removed)

    def slice(self, start: int, stop: int) -> Change:
        """A range of the rows that this change puts, without a copy."""
        ids = self._ids + start if isinstance(self._ids, int) else self._ids[start:stop]
        final = self._final if isinstance(self._final, bool) else self._final[start:stop]
        return Change(_sliced(self.rows, start, stop), ids, final)

    def ids_at(self, rows: Array) -> Array:
        return rows + np.int64(self._ids) if isinstance(self._ids, int) else take(self._ids, rows)

    def take(self, rows: Array, names: Collection[str]) -> Change:
        """Some of the rows that this change puts."""
        final = self._final if isinstance(self._final, bool) else take(self._final, rows)
        return Change(self.rows.take(rows, names), self.ids_at(rows), final)


def _sliced(rows: Batch, start: int, stop: int) -> Batch:
    added = {name: column.slice(start, stop) for name, column in rows.added.items()}
    return (
        Batch(rows.block, rows.start + start, rows.start + stop, added)
        if rows.block
        else Batch.of_columns(added, stop - start)
    )


class _ConcatenatedColumns(Mapping[str, Column]):
    """Each column is copied together when it is first read."""

    def __init__(self, batches: Sequence[Batch], names: Collection[str]) -> None:
        self._batches = batches
        self._columns: dict[str, Column | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Column:
        if (column := self._columns[name]) is None:
            column = self._columns[name] = concat_columns([batch.column(name) for batch in self._batches])
        return column

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class _Concatenated(Change):
    def __init__(self, parts: Sequence[Change], rows: Batch, removed: Array) -> None:
        self._parts, self.rows, self.removed = parts, rows, removed

    @cached_property
    def _ids(self) -> Array:  # type: ignore[override]
        return np.concatenate([part.ids for part in self._parts])

    @cached_property
    def _final(self) -> Array:  # type: ignore[override]
        return np.concatenate([part.final for part in self._parts])

    @property
    def parts(self) -> Sequence[Change]:
        return self._parts

    def with_rows(self, rows: Batch) -> Change:
        stops = accumulate(part.rows.length for part in self._parts)
        parts = [
            part.with_rows(_sliced(rows, stop - part.rows.length, stop))
            for part, stop in zip(self._parts, stops, strict=True)
        ]
        return _Concatenated(parts, rows, self.removed)


def concat_changes(changes: Sequence[Change], names: Collection[str]) -> Change:
    """One change from several that concern different ids."""
    if len(changes) == 1:
        return changes[0]
    batches = [change.rows for change in changes]
    length = sum([batch.length for batch in batches])
    removed = np.concatenate([change.removed for change in changes])
    if length >= _LARGE_FROM_ROWS:
        return _Concatenated(changes, Batch.of_columns(_ConcatenatedColumns(batches, names), length), removed)
    return Change(
        Batch.of_columns({name: concat_columns([batch.column(name) for batch in batches]) for name in names}, length),
        np.concatenate([change.ids for change in changes]),
        np.concatenate([change.final for change in changes]),
        removed,
    )


class RowCounter:
    """Gives final rows new ids that count up from 0. Those of history come first."""

    __slots__ = ("_history_rows", "rows")

    def __init__(self) -> None:
        self.rows = self._history_rows = 0

    def appended(self, rows: Batch, is_history: bool) -> Change | None:
        first = self.rows
        self.rows = first + rows.length
        if is_history:
            self._history_rows = self.rows
        return Change(rows, first) if rows.length else None

    def is_history(self, ids: Array) -> Array:
        return ids < self._history_rows


def never_history(ids: Array) -> Array:
    """For rows that sum up others: a change to one after `start` is new, whenever the row first appeared."""
    return np.zeros(len(ids), np.bool_)
