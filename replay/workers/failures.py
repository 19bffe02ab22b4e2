"""Carries an exception from a worker to the driver, with its type, its causes and its traceback."""

import ast
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

Frames = list[tuple[str, int, str]]


class WorkerFailure(Exception):
    """Its arguments are the worker's number and, for the error and each of its causes, a pickle and the frames."""

    @classmethod
    def of(cls, error: BaseException, worker: int, dumps: Callable[[object], bytes]) -> WorkerFailure:
        chain: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and cause not in chain:
            chain.append(cause)
            cause = cause.__cause__ if cause.__suppress_context__ else cause.__context__
        return cls(worker, [(_pickled(each, dumps), _frames(each)) for each in chain])

    def error(self) -> BaseException:
        worker, chain, *_ = self.args
        cause: BaseException | None = None
        for pickled, frames in reversed(chain):
            error: BaseException = pickle.loads(pickled)
            error.__cause__, cause = cause, error.with_traceback(_traceback(frames))
        error.add_note(f"On worker {worker}.")
        return error


def _pickled(error: BaseException, dumps: Callable[[object], bytes]) -> bytes:
    with suppress(Exception):
        if str(pickle.loads(pickled := dumps(error))) == str(error):
            return pickled
    stand_in = RuntimeError(f"{type(error).__name__}: {error}")  # one whose constructor pickle cannot call
    stand_in.__notes__ = getattr(error, "__notes__", [])
    return dumps(stand_in)


def _frames(error: BaseException) -> Frames:
    return [
        (frame.f_code.co_filename, line or 1, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _traceback(frames: Frames) -> TracebackType | None:
    """A real traceback rather than text, since only the driver has the source of a notebook's cells."""
    result = None
    for file, line, name in reversed(frames):
        tree = ast.parse("raise KeyError")
        for node in ast.walk(tree):  # with no columns, or the wrong part of the line would be underlined
            vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
        try:
            exec(compile(tree, file, "exec").replace(co_name=name), {})
        except KeyError as raised:
            inner = raised.__traceback__ and raised.__traceback__.tb_next
            assert inner is not None
            result = TracebackType(result, inner.tb_frame, inner.tb_lasti, line)
    return result
