"""What Ray runs. It imports polars only once it has told it how many threads are this worker's to use."""

import io
import os
import pickle
import socket
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

from replay.workers.failures import WorkerFailure


class Actor:
    def __init__(self, number: int, folder: str, import_path: list[str]) -> None:
        """Relative paths and imports are to mean what they mean to the driver."""
        with suppress(OSError):  # on another machine
            os.chdir(folder)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._number = number

    def place(self) -> tuple[str, int]:
        """The machine, and the process's id on it."""
        return socket.gethostname(), os.getpid()

    def start(self, workers_on_machine: int) -> None:
        os.environ.setdefault("POLARS_MAX_THREADS", str(max((os.cpu_count() or 1) // workers_on_machine, 1)))
        from replay.workers.worker import Worker

        self._worker = Worker(self._number)

    def load(self, packed_query: Any) -> None:
        self._answer("load", packed_query.opened)

    def call(self, request: bytes) -> bytes:
        """Ray passes bytes on as they are, which is much faster than its way with other objects."""
        return self._answer(*pickle.loads(request))

    def _answer(self, method: str, *arguments: object) -> bytes:
        """The method's result, and what it printed. Ray would pass that on late, or not at all before it ends."""
        from replay.workers.packing import dumps

        with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
            try:
                return dumps((getattr(self._worker, method)(*arguments), output.getvalue(), errors.getvalue()))
            except BaseException as error:
                failure = WorkerFailure.of(error, self._number, dumps)
                failure.args += (output.getvalue(), errors.getvalue())
                raise failure from None
