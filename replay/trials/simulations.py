"""Builds the user's query afresh for each trial."""

import logging
from collections.abc import Callable
from typing import Any

from replay.run.opened import Opened
from replay.simulation import AutoTuningSimulation, QueryFunction
from replay.sources.feed import Feed
from replay.sources.recording import Recording
from replay.sources.volume import Copier, VolumeFeed

Build = Callable[..., "TrialSimulation"]
"""From the sources that are open already, and the options."""


class _WithoutWarnings(logging.LoggerAdapter[logging.Logger]):
    """The first trial has given them already."""

    def warning(self, *message: Any, **options: Any) -> None:
        pass


class TrialSimulation(AutoTuningSimulation):
    """Its sinks leave no files, its tables' volume can change as it runs, and its sources are opened only once."""

    def __init__(self, query: QueryFunction, opened: Opened[Recording], **options: Any) -> None:
        if opened:
            options["logger"] = _WithoutWarnings(options.get("logger") or logging.getLogger("replay"))
        options.update(tuning="lookahead", progress=False)  # stepping by events would cut a bridge's steps short
        super().__init__(**options)
        self.loop, self.tables, self._opened = self._loop, list[VolumeFeed](), opened
        self.loop.query.keeps_files = False
        self._returned = self._build(query)  # a table keeps its rows only while it is held, and that work must count

    def has_new_keys(self, table: int) -> bool:
        return any(name in self.tables[table].recording.schema for name in self.settings.new_keys)

    def _open(self, source: Any, ts_column: str | tuple[str, str], **options: Any) -> Recording:
        return self._opened.once(len(self.tables), super()._open, source, ts_column, options)

    def _at_volume(self, feed: Feed, own_volume: float | None) -> VolumeFeed:
        copier = Copier(feed.recording.name, self.settings.new_keys)
        self.tables.append(VolumeFeed(feed, copier, self.settings.volume if own_volume is None else own_volume))
        return self.tables[-1]
