"""The line of the user's code that declared something."""

import inspect
import linecache
import re
from dataclasses import dataclass

_LIBRARY = re.compile(r"replay(\.(?!cli\.demo$).*)?")


@dataclass(frozen=True)
class Origin:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.code}" if self.code else "")


def caller() -> Origin:
    """The innermost line on the stack that is not this package's. The demo's query stands for a user's."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and _LIBRARY.fullmatch(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Origin(file, line, linecache.getline(file, line).strip())
