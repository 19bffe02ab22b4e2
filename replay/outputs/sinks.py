"""Outlets that write files: always, or only while a logging level is on."""

import logging

import polars as pl

from replay.engine.node import Node
from replay.outputs.outlets import Outlet
from replay.outputs.output_files import OutputFile


class Sink(Outlet):
    def __init__(self, label: str, node: Node, file: OutputFile) -> None:
        super().__init__(label, node)
        self.file = file

    def deliver(self, frame: pl.DataFrame) -> None:
        self.file.add(frame)

    def state_bytes(self) -> int:
        return super().state_bytes() + self.file.buffered_bytes


class Trace(Outlet):
    """Records to a file if it has one, and otherwise to the logger."""

    def __init__(self, label: str, node: Node, file: OutputFile | None, logger: logging.Logger, level: int) -> None:
        super().__init__(label, node)
        self._file, self._logger, self._level = file, logger, level
        if file is not None:
            file.needs_rows = True

    def is_idle(self) -> bool:
        return not self._logger.isEnabledFor(self._level)

    def deliver(self, frame: pl.DataFrame) -> None:
        if self._file is None:
            self._logger.log(self._level, "%d rows at %s\n%s", frame.height, self.origin, frame)
        else:
            self._file.add(frame)
