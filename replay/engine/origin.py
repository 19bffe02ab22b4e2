"""The line of the user's code that declared something."""

import inspect
import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


def caller() -> Origin:
    """The innermost line on the stack that is not this package's."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "replay":
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Origin(file, line, linecache.getline(file, line).strip())
