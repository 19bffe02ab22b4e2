"""A tap that records rows only while a logging level is on."""

import logging

import polars as pl

from replay.engine.node import Node
from replay.results.outlets import Outlet
from replay.results.sinks import Sink


class Trace(Outlet):
    """Records to a file if it has a sink, and otherwise to the logger."""

    def __init__(self, label: str, node: Node, sink: Sink | None, logger: logging.Logger, level: int) -> None:
        super().__init__(label, node)
        self._sink, self._logger, self._level = sink, logger, level

    def is_idle(self) -> bool:
        return not self._logger.isEnabledFor(self._level)

    def deliver(self, frame: pl.DataFrame) -> None:
        if self._sink is None:
            self._logger.log(self._level, "%d rows at %s\n%s", frame.height, self.origin, frame)
        else:
            self._sink.deliver(frame)

    def flush(self) -> None:
        if self._sink is not None and self.calls:
            self._sink.flush()
