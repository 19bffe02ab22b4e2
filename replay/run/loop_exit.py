"""Tells how the caller left a `for` loop over `sim.cycles()`, from CPython's bytecode."""

import dis
import inspect


def is_left_by_break() -> bool:
    """Whether the `for` statement that is closing the calling generator was left by `break` or `return`.

    A generator is told the same when the body raises. Only the caller's instruction differs: `break` and `return`
    pop the iterator themselves. Anything else counts as a failure, which is the safe side.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("replay."):
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
