"""`Table`, in parts: reading it, sending its rows out, and building on it."""

from replay.table.operations import Table, merge

__all__ = ["Table", "merge"]
