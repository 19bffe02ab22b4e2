"""The order of a table's rows: by hidden sort columns, if any, and then by id.

Order belongs to the table and not to its changes. That is why `reverse` costs nothing per cycle, and why
an operator that does not care about order runs as fast after `reverse` or `sort` as before.
"""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import polars as pl
import pyarrow as pa

from replay.engine.jit import Array, first_positions
from replay.engine.rows.batch import Batch

HIDDEN = "\x1f"
"""Starts the names of columns that users never see."""

_STREAMED_FROM_ROWS = 500_000
"""The streaming engine of polars sorts many rows faster, but takes half a millisecond to start."""
_serials = count()


def hidden_name() -> str:
    return f"{HIDDEN}{next(_serials)}"


@dataclass(frozen=True)
class SortKey:
    column: str
    descending: bool = False
    nulls_last: bool = False
    holds_ids: bool = False
    """Whether the values are row ids, which mean nothing to another worker."""


@dataclass(frozen=True)
class Order:
    keys: tuple[SortKey, ...] = ()
    ids_descend: bool = False

    @property
    def is_by_arrival(self) -> bool:
        return not self.keys and not self.ids_descend

    def reversed(self) -> Order:
        keys = (replace(key, descending=not key.descending, nulls_last=not key.nulls_last) for key in self.keys)
        return Order(tuple(keys), not self.ids_descend)

    def arrange(self, rows: Batch, ids: Array, limit: int | None = None) -> Array:
        """The positions of the rows in this order; only the first `limit` of them, if given."""
        signed_ids = -ids if self.ids_descend else ids
        if not self.keys:
            return np.argsort(signed_ids, kind="stable")[:limit].astype(np.int32)
        keys, columns = list(self.keys), [rows.series(key.column) for key in self.keys]
        # A stable sort by fewer columns is faster, and rows mostly come in the order of their ids.
        is_in_id_order = limit is None and bool((signed_ids[1:] > signed_ids[:-1]).all())
        if not is_in_id_order:
            keys.append(SortKey("id"))
            columns.append(pl.Series("id", pa.array(signed_ids)))
        ranked = (
            pl.DataFrame([*columns, pl.Series("row", pa.array(first_positions(len(ids))))])
            .lazy()
            .sort(
                [key.column for key in keys],
                descending=[key.descending for key in keys],
                nulls_last=[key.nulls_last for key in keys],
                maintain_order=is_in_id_order,
            )
        )
        ranked = (ranked if limit is None else ranked.head(limit)).select("row")
        return ranked.collect(engine="streaming" if len(ids) > _STREAMED_FROM_ROWS else "in-memory")["row"].to_numpy()
