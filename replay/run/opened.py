"""Saves opening the same sources again, for a query that is built many times."""

import os
from collections.abc import Callable, Mapping
from typing import Any


class Opened[T]:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str, T]] = {}
        """For each table by its position: the source, the other arguments of `add_table`, and what they opened."""

    def __bool__(self) -> bool:
        return bool(self._known)

    def once(
        self, position: int, open: Callable[..., T], source: object, ts_column: object, options: Mapping[str, Any]
    ) -> T:
        arguments = repr((ts_column, {**options, "window": None}))
        earlier_source, earlier_arguments, opened = self._known.get(position, (None, None, None))
        is_path = isinstance(source, str | os.PathLike | list | tuple) and type(source) is type(earlier_source)
        is_same = source == earlier_source if is_path else source is earlier_source
        if opened is None or not is_same or arguments != earlier_arguments:
            opened = open(source, ts_column, **options)
            self._known[position] = source, arguments, opened
        return opened
