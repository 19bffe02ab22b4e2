"""How a command ends when it does not succeed: one line, and an exit code that says why."""

import errno
import io
import linecache
import os
import sys
import traceback
from enum import IntEnum
from pathlib import Path
from typing import Any

import click

from replay.engine.origin import source_line
from replay.errors import ReplayError, SettingError


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    TOO_SLOW = 3
    NO_ESTIMATE = 4
    INTERRUPTED = 130


class Failure(click.ClickException):
    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(" ".join(filter(None, map(str.strip, message.splitlines()))))
        self.exit_code = int(code)  # type: ignore[misc]


def is_closed_pipe(error: OSError) -> bool:
    """Windows reports one as an invalid argument, which for a file would come with its name."""
    is_from_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or is_from_windows


def discard_output() -> None:
    """Python would complain when it flushes a closed pipe on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # many code pages have no × or µ
            sys.stdout.reconfigure(errors="backslashreplace")
        # A quoted glob is one table, so click must not expand it as it does on Windows.
        return super().main(*arguments, **{"windows_expand_args": False, **options})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise Failure("Interrupted.", Exit.INTERRUPTED) from None
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            raise Failure(f"{error.format_message()} See '{command} --help'.", Exit.USAGE) from None
        except SettingError as error:
            raise Failure(str(error), Exit.USAGE) from None
        except (ReplayError, OSError) as error:
            if isinstance(error, OSError) and is_closed_pipe(error):
                raise BrokenPipeError(errno.EPIPE, str(error)) from None  # click ends quietly on this
            raise Failure(str(error)) from None


def located(error: BaseException, file: Path) -> Failure:
    """An error of a query, with the line of its file that led to it."""
    is_ours = isinstance(error, ReplayError)
    message = str(error) if is_ours else f"{type(error).__name__}: {error}"
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == str(file)]
    if isinstance(error, SyntaxError) and error.filename == str(file) and error.lineno:
        message, lines = f"{type(error).__name__}: {error.msg}", [error.lineno]
    notes = getattr(error, "__notes__", [])
    # The line takes the place of the note that says where the step was declared. Others say where rows were left.
    message = " ".join([message, *(note for note in notes if not (lines and ", declared at " in note))])
    if not lines:
        return Failure(f"{file}: {message}" if isinstance(error, SyntaxError) else message)
    linecache.checkcache(str(file))
    return Failure(f"{file}:{lines[-1]}: {source_line(str(file), lines[-1])} -> {message}")
