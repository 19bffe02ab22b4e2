"""A table's rows so far. It lives as long as somebody holds the table, and no longer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np
import polars as pl

from replay.engine.change import Change, Kind
from replay.engine.jit import Array, positions
from replay.engine.node import Node
from replay.engine.rows.batch import Batch, KeptText, concat_batches
from replay.engine.rows.column import column_of_numbers
from replay.engine.rows.numbers import HIGHEST
from replay.engine.rows.order import HIDDEN
from replay.engine.state.by_id import RowsById
from replay.engine.state.parked import ParkedRows
from replay.outputs.spill import Spilled, SpillFile

_ID = HIDDEN + "id"
_SMALL_BATCH_ROWS = 1024
ARRANGED_FOR_PREVIEW = 10_000


class Page(Protocol):
    """Consecutive rows of a history, wherever they are kept."""

    @property
    def length(self) -> int: ...

    def frame(self) -> pl.DataFrame: ...

    def tail(self, rows: int) -> Page: ...


@dataclass(frozen=True)
class Contents:
    """A table at one moment. Taking it is quick; the work is in reading it, which needs no lock."""

    node: Node
    pages: list[Page]
    open_ids: Array | None
    """The ids of the last rows, which are not final, unless the table only appends."""
    length: int

    def as_change(self) -> Change:
        """All the rows, as one change from an empty table."""
        frame = self._frame()
        if self.open_ids is None:
            return Change(Batch.of_frame(frame.slice(frame.height - self.length)), 0)
        ids = frame.drop_in_place(_ID).to_numpy()
        change = Change(Batch.of_frame(frame), ids, np.arange(len(ids)) < len(ids) - len(self.open_ids))
        return change.take(np.argsort(ids, kind="stable")[len(ids) - self.length :].astype(np.int32), self.node.schema)

    def frame(self, like: Node) -> pl.DataFrame:
        """The rows in the order of `like`, which is this table or its reverse."""
        change = self.as_change()
        if like.order.keys:
            rows = Batch.of_frame(change.rows.frame().rechunk())  # one chunk sorts and gathers much faster
            return like.shown(rows)[like.order.arrange(rows, change.ids)]
        frame = like.shown(change.rows)
        return frame.reverse() if like.order.ids_descend else frame

    def preview(self, like: Node, rows: int) -> pl.DataFrame:
        """The first rows of a sorted or reversed table, and the last rows of any other."""
        shown = self._leaders(like, rows) if like.order.keys else self._latest(rows)
        frame = shown.frame(like)
        return frame.head(rows) if like.order.keys or like.order.ids_descend else frame.tail(rows)

    def _latest(self, rows: int) -> Contents:
        wanted = min(self.length, rows)
        if self.open_ids is not None:  # the pages of open rows are in no order, so all are needed
            wanted = len(self.open_ids) + max(rows, ARRANGED_FOR_PREVIEW)
        pages: list[Page] = []
        for page in reversed(self.pages):
            if (missing := wanted - sum(each.length for each in pages)) > 0 or not pages:
                pages.insert(0, page.tail(min(missing, page.length)))
        return Contents(self.node, pages, self.open_ids, min(self.length, sum(page.length for page in pages)))

    def _leaders(self, like: Node, rows: int) -> Contents:
        """The rows that come first within each of the pages, which are read one at a time."""
        # `keep_rows` hides some rows, but then the table is small enough to read whole.
        if self.length < sum(page.length for page in self.pages):
            return self
        leaders: list[Page] = []
        for page in self.pages:
            batch = Batch.of_frame(page.frame())
            ids = np.arange(batch.length) if self.open_ids is None else batch.series(_ID).to_numpy()
            best = np.sort(like.order.arrange(batch, ids, rows))
            leaders.append(Batch.of_frame(batch.frame()[best]))
        return Contents(self.node, leaders, self.open_ids, sum(page.length for page in leaders))

    def _frame(self) -> pl.DataFrame:
        frames = [page.frame() for page in self.pages]
        return pl.concat(frames, rechunk=False) if frames else pl.DataFrame(schema=self.node.schema)


class History:
    """Final rows go in a log, which can be spilled. Rows that may change are parked or held by id."""

    def __init__(self, node: Node, keep_rows: int | None) -> None:
        self.node = node
        self.reread: Callable[[int], pl.DataFrame] | None = None
        """For a source: reads its first rows again, which saves spilling them."""
        self.is_shared = False
        """Whether the rows are a frame's that is held anyway."""
        self.bytes_held = 0
        self._keep_rows = keep_rows
        self._spilled: list[Spilled] = []
        self._held: list[Batch] = []
        self._recent: list[Batch] = []
        self._final_rows = 0
        self._open = None if node.kind is Kind.APPENDS else RowsById(node.schema)
        self._parked = ParkedRows(node.schema)
        self._file: SpillFile | None = None
        self._text = KeptText(node.schema)

    @property
    def rows_seen(self) -> int:
        return self._final_rows + (0 if self._open is None else len(self._open) + self._parked.rows)

    def __len__(self) -> int:
        return self.rows_seen if self._keep_rows is None else min(self.rows_seen, self._keep_rows)

    def apply(self, change: Change) -> None:
        held = self._open
        if held is None:
            self._recent.append(change.rows)
            self._final_rows += change.rows.length
            return
        if len(change.removed):
            self._unpark(held, int(change.removed.min()))
            held.discard(change.removed)
        for part in change.parts:
            self._put(held, part, change.rows.length)

    def _unpark(self, held: RowsById, lowest_id: int) -> None:
        for woken in self._parked.pop_from(lowest_id):
            held.put(woken.ids, woken.rows)

    def _put(self, held: RowsById, change: Change, among: int) -> None:
        """The rows may be a view of columns with `among` rows. They are copied unless they are most of those."""
        first_id, length = change.first_id, change.rows.length
        if self._parked.rows:
            self._unpark(held, int(change.ids.min(initial=HIGHEST)) if first_id is None else first_id)
        is_new = first_id is not None and first_id > held.slots.highest_id
        if change.is_all_open:
            if not (is_new and 2 * length > among and self._parked.try_push(change)):
                held.put(change.ids, change.rows)
            return
        if not change.is_all_final:
            is_open = ~change.final
            rows = positions(is_open)
            if 2 * (leading := rows.item(0)) > among >= _SMALL_BATCH_ROWS:
                self._put(held, change.slice(0, leading), among)
                self._put(held, change.slice(leading, length), among)
                return
            held.put(change.ids_at(rows), change.rows, rows)
        if not change.is_all_final or 2 * length <= among:
            change = change.take(positions(change.final), self.node.schema)
        ids = change.ids
        if not is_new:
            held.discard(ids)
        self._recent.append(_with_ids(change.rows, ids))
        self._final_rows += len(ids)

    def contents(self, most_open_rows: int | None = None) -> Contents:
        """`most_open_rows` saves a preview from copying them all. It has no effect if the table is sorted."""
        pages: list[Page] = [*self._spilled, *self._held, *self._recent]
        if self._open is None:
            return Contents(self.node, pages, None, len(self))
        most = None if self.node.order.keys else most_open_rows
        slots = self._open.slots.in_use(most)
        still_open = [*self._parked.last(most), Change(self._open.store.take(slots), self._open.slots.ids[slots])]
        ids = [change.ids for change in still_open]
        pages += [_with_ids(change.rows, each) for change, each in zip(still_open, ids, strict=True)]
        return Contents(self.node, pages, np.concatenate(ids), len(self))

    def tidy(self) -> None:
        """Join up small batches, count the bytes, and forget rows beyond `keep_rows`."""
        if not self._recent:
            return
        joined: list[Batch] = []
        for is_small, run in groupby(self._recent, lambda batch: self.is_shared or batch.length < _SMALL_BATCH_ROWS):
            batches = list(run)
            joined += [concat_batches(batches)] if is_small and not self.is_shared else _adjoined(batches)
        self._held, self._recent = self._held + joined, []
        if not self.is_shared:
            self._held = self._text.trimmed(self._held, joined)
            self.bytes_held += joined[-1].bytes_per_row() * sum(batch.length for batch in joined)
        if self._keep_rows is not None:
            self._forget(self._keep_rows)

    def _forget(self, keep_rows: int) -> None:
        self.bytes_held = 0
        surplus = sum(batch.length for batch in self._held) - keep_rows
        if self._open is None:
            while self._held and self._held[0].length <= surplus:
                surplus -= self._held.pop(0).length
        elif surplus > keep_rows:
            frame = pl.concat([batch.frame() for batch in self._held])
            self._held = [Batch.of_frame(frame.top_k(keep_rows, by=_ID))]

    def spill(self) -> Callable[[], None]:
        """Write the held rows out. The function returned frees them, and must be called under the lock."""
        length = sum(batch.length for batch in self._held)
        if self.reread is not None:
            length += sum(page.length for page in self._spilled)
            spilled = [Spilled(length, partial(self.reread, length))]
        else:
            self._file = self._file or SpillFile()
            frames = (batch.frame() for batch in self._held)
            spilled = [*self._spilled, *map(self._file.add, frames)]

        def release() -> None:
            self._spilled, self._held, self.bytes_held = spilled, [], 0

        return release


def _with_ids(rows: Batch, ids: Array) -> Batch:
    return rows.beside({_ID: column_of_numbers(pl.Int64(), ids)})


def _adjoined(batches: list[Batch]) -> list[Batch]:
    """The batches, with plain ranges of one block joined, which copies nothing."""
    if any(batch.added for batch in batches):
        return batches
    return [concat_batches(list(run)) for _, run in groupby(batches, lambda batch: batch.block)]
