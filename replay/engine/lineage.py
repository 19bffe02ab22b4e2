"""Where an operator's rows and columns come from. It tells whether a query can be split among workers by a key."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto


class Ids(Enum):
    """How an operator numbers its rows, which decides their order."""

    KEPT = auto()
    """Each row has the id of its row in the first parent. A group has that of its first row."""
    RENUMBERED = auto()
    """Rows of the first parent's change in the same cycle, in their order, with ids that count up from 0."""
    MERGED = auto()
    """The rows of all parents, by time and then by parent."""
    NEW = auto()
    """Rows that no parent has: those of a source, or ones that the operator makes up."""


@dataclass(frozen=True)
class Lineage:
    copies: Mapping[str, str]
    """For each column that holds a parent's values unchanged, that column. Of a join, only the left table's."""
    keys: Sequence[Sequence[str]] | None
    """The keys that rows must share to affect each other, each as its column in every parent.

    It is empty if any rows can affect each other, and None if none can.
    """
    ids: Ids
    is_presumed: bool = False
    """Whether user code makes the rows, so that `copies` holds only as far as it is checked."""


def unchanged(columns: Iterable[str]) -> dict[str, str]:
    """The `copies` of an operator that passes these columns on."""
    return {name: name for name in columns}


def grouped_by(columns: Iterable[str]) -> list[tuple[str]]:
    """The `keys` of an operator with one parent."""
    return [(name,) for name in columns]
