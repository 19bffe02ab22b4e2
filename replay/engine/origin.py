"""The line of the user's code that declared something."""

import inspect
import linecache
import re
import sys
from dataclasses import dataclass

_LIBRARY = re.compile(r"replay(\.(?!cli\.demo$).*)?")
_SECRET = re.compile(
    r"""(["'][\w.-]*(?:password|passphrase|secret|pem|-token|sasl\.\w+\.config)\b|\.send_to\(|config=\{).*""",
    re.IGNORECASE,
)
"""Where a secret may follow: a setting or flag that names one, a command's arguments, and a client's settings."""


@dataclass(frozen=True)
class Origin:
    place: str
    code: str

    def __str__(self) -> str:
        return self.place + (f": {self.code}" if self.code else "")


def place_of(file: str, line: int | None) -> str:
    """`query.py:12`, or `Cell In[3], line 12` in place of a notebook kernel's temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f"{' '.join(cell)}, line {line}" if cell else f"{file}:{line}"


def caller() -> Origin:
    """The innermost line on the stack that is not this package's. The demo's query stands for a user's."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and _LIBRARY.fullmatch(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Origin(place_of(file, line), source_line(file, line))


def source_line(file: str, line: int) -> str:
    """Cut short before a secret, since it goes into errors, profiles and reports."""
    return _SECRET.sub(r"\1 ...", linecache.getline(file, line).strip())
