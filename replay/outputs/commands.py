"""A program that reads JSON Lines on standard input, and answers each with one line."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO

import psutil

from replay.errors import OutputError, SettingError
from replay.outputs.sending import Parcel, Sender
from replay.times.durations import NANOS_PER_SECOND, format_duration

_READ_BYTES = 1 << 20
_IDLE_SECONDS, _LONGEST_START_SECONDS, _EXIT_SECONDS = 0.03, 5, 1
_ONE_LINE = "It must write exactly one line for each row, and flush it, as print(..., flush=True) does."


def checked_command(command: Sequence[str | os.PathLike[str]]) -> list[str]:
    is_list = isinstance(command, list | tuple) and all(isinstance(each, str | os.PathLike) for each in command)
    if not (is_list and command):
        # The command is not quoted, since it may hold a password.
        raise SettingError(
            "Give the command as a list of strings, such as ['python', 'consumer.py']. No shell runs it."
        )
    arguments = [os.fspath(each) for each in command]
    if shutil.which(arguments[0]) is None:
        raise OutputError(f"Cannot run {arguments[0]!r}: there is no such program, or it is not executable.")
    return arguments


def program_name(arguments: Sequence[str]) -> str:
    """The program and its script. Further arguments are left out, since one may be a password."""
    scripts = [each for each in arguments[1:3] if os.path.isfile(each)]
    return shlex.join(Path(each).name for each in [arguments[0], *scripts[:1]])


class _Process:
    """One run of the program, with a thread for each pipe, so that neither side can block the other."""

    def __init__(self, arguments: list[str], answered: int, now: Callable[[], int], wakeup: threading.Event) -> None:
        self.answered, self.last_error_line, self.has_ended = answered, "", False
        self.input: SimpleQueue[memoryview | None] = SimpleQueue()
        self.unanswered: deque[Parcel] = deque()
        self._now, self._wakeup, self._parent, self._is_killed = now, wakeup, os.getpid(), False
        # In a session of its own it does not get the terminal's Ctrl-C, after which the run may go on.
        self.popen = popen = subprocess.Popen(
            arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
        pipes = ((self._write, popen.stdin), (self._count, popen.stdout), (self._pass_on_errors, popen.stderr))
        self._threads = [threading.Thread(target=work, args=[pipe], daemon=True) for work, pipe in pipes]
        for thread in self._threads:
            thread.start()

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # the reader finds out why
            while (unwritten := self.input.get()) is not None:
                while unwritten:
                    unwritten = unwritten[pipe.write(unwritten) :]

    def _count(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(_READ_BYTES):
                self.answered += chunk.count(b"\n")
                waiting = self.unanswered
                while waiting and waiting[0].rows_before + waiting[0].rows <= self.answered:
                    waiting.popleft().done_at = self._now()
                    self._wakeup.set()
        self.has_ended = True
        self._wakeup.set()

    def _pass_on_errors(self, pipe: IO[bytes]) -> None:
        with pipe:
            while text := pipe.read(_READ_BYTES).decode(errors="replace"):
                self.last_error_line = text.strip().rpartition("\n")[2][-300:] or self.last_error_line
                sys.stderr.write(text)

    def await_start(self, check: Callable[[], None]) -> None:
        """Wait until it is idle, since a live program would have started before its feed."""
        deadline, before = time.monotonic() + _LONGEST_START_SECONDS, None
        with suppress(psutil.Error):
            while time.monotonic() < deadline and not self.has_ended:
                family = self._family()
                used = [sum(each.cpu_times()[:2]) for each in family]
                if used == before and not {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP} & _states(family):
                    return
                before = used
                check()
                time.sleep(_IDLE_SECONDS)

    def _family(self) -> list[psutil.Process]:
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def exit_code(self, seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
            self._threads[1].join(_EXIT_SECONDS)  # a child of the program may be passing its last lines on
            self._kill_family()
            for thread in self._threads[1:]:
                thread.join(_EXIT_SECONDS)
        return self.popen.returncode

    def _kill_family(self) -> None:
        """Children that outlive the program are orphans, which only its process group still reaches."""
        if self._is_killed:  # the number may be another process's by now
            return
        self._is_killed = True
        with suppress(psutil.Error):
            for each in self._family() if self.popen.returncode is None else ():
                each.kill()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def kill(self) -> None:
        if os.getpid() != self._parent:  # a forked child is leaving
            return
        self.input.put(None)
        if self.exit_code(_EXIT_SECONDS) is None:  # the end of its input is its chance to save its work
            self._kill_family()
            self.exit_code(_EXIT_SECONDS)


def _states(family: list[psutil.Process]) -> set[str]:
    """Only Linux tells a process that waits for a core from one that waits for input."""
    return {each.status() for each in family} if psutil.LINUX else set()


class CommandSender(Sender):
    def __init__(self, arguments: list[str], now: Callable[[], int], timeout_ns: int) -> None:
        super().__init__(program_name(arguments), now, timeout_ns)
        self._arguments = arguments
        self._kill: Callable[[], object] = lambda: None

    def _connect(self, check: Callable[[], None]) -> None:
        self._kill()
        try:
            self._process = _Process(self._arguments, self.confirmed, self.now, self.wakeup)
        except OSError as error:
            self.fail(f"Cannot run {self.name}: {error.strerror}.")
        self._kill = weakref.finalize(self, self._process.kill)
        self._process.await_start(check)
        for parcel in self.pending:
            if parcel.rows_before + parcel.rows > self.confirmed:
                parcel.done_at = None
                self._transmit(parcel, max(self.confirmed - parcel.rows_before, 0))

    def _transmit(self, parcel: Parcel, skipped_rows: int = 0) -> None:
        text = bytes(parcel.payload).split(b"\n", skipped_rows)[-1] if skipped_rows else parcel.payload
        self._process.unanswered.append(parcel)
        self._process.input.put(memoryview(text))

    def _poll(self) -> None:
        if self._process.popen.poll() is not None:  # its children may be holding its output open
            self._process.exit_code(0)
        has_ended, answered = self._process.has_ended, self._process.answered
        if answered > self.sent:
            self._give_up(f"{self.name} wrote more lines than it was sent. {_ONE_LINE} Other text goes to stderr.")
        self.confirmed = answered
        if has_ended and answered < self.sent:
            code = self._process.exit_code(_EXIT_SECONDS)
            self._give_up(f"{self._ending(code)}{'' if code else f' {_ONE_LINE}'}")

    def _ending(self, code: int | None) -> str:
        how = "closed its output" if code is None else f"exited with code {code}"
        how = f"was killed by signal {-code}" if code is not None and code < 0 else how
        said = self._process.last_error_line
        return f"{self.name} {how}{f', after saying: {said.rstrip(".")}' if said else ''}."

    def _give_up(self, cause: str) -> None:
        self.close()
        self.fail(cause)

    def _why_silent(self) -> str:
        self.close()
        return f"{_ONE_LINE} If it is only slow, raise the timeout."

    def end_input(self) -> None:
        self._process.input.put(None)

    def finish(self) -> None:
        self.end_input()
        code = self._process.exit_code(self.timeout_ns / NANOS_PER_SECOND)
        self._poll()
        if code is None:
            self._give_up(f"{self.name} did not exit within {format_duration(self.timeout_ns)} of its input's end.")
        if code:
            self._give_up(self._ending(code))
        self.close()

    def close(self) -> None:
        self._kill()
        super().close()
