"""Connects to Ray, or starts one on this machine that neither listens to any other nor calls one."""

import builtins
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil

from replay.errors import SettingError
from replay.run.interrupts import on_main_thread

_ENVIRONMENT = {
    # Despite its name, this is what keeps Ray to loopback on any system. Otherwise it finds the node's address by
    # aiming a socket at a public one, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # By default workers give way to every other process, which would make them look slower than one process.
    "RAY_worker_niceness": "0",
}
_CONSTANTS: dict[str, Any] = {
    "ENABLE_RAY_CLUSTER": False,  # the first of those above, which this process has read already
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # it would copy the working folder, and install packages anew
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # it would stay in the user's process for good
}
NO_TPUS = {"TPU": 0}
"""A node that finds a TPU asks the cloud's metadata service about it."""
_EXIT_SECONDS = 5


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        remedy = "Install it with"
        if sys.version_info[:2] > (3, 14):
            remedy = "It has no build for this Python, so make an environment with Python 3.14, and there run"
        raise SettingError(f"Workers need Ray. {remedy}: pip install 'table-replay[ray]'") from error
    return ray


@contextmanager
def kept_to_loopback() -> Iterator[None]:
    """For the nodes that are started inside it."""
    import_ray()
    with ExitStack() as patches:
        patches.enter_context(patch.dict(os.environ, _ENVIRONMENT))
        patches.enter_context(patch.multiple("ray._private.ray_constants", **_CONSTANTS))
        # With the dashboard and usage reports both off, Ray still starts the dashboard's process, and that asks the
        # clouds' metadata addresses where it is. No option prevents it. The monitor only serves an autoscaler.
        for method in ("start_api_server", "start_monitor"):
            patches.enter_context(patch(f"ray._private.node.Node.{method}"))
        yield


@contextmanager
def connected(workers: int) -> Iterator[Any]:
    """Ray itself. A connection of the user's stays as it is; any other, and any Ray that is started, ends with it."""
    ray = import_ray()
    if ray.is_initialized():
        yield ray
        return
    on_sigterm, before = signal.getsignal(signal.SIGTERM), set(psutil.Process().children())
    started: list[psutil.Process] = []
    own_print = builtins.print  # Ray replaces it for good once a worker has printed
    try:
        if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            ray.init(logging_level=logging.ERROR)
        else:
            with kept_to_loopback():
                options = {"include_dashboard": False, "resources": dict(NO_TPUS), "logging_level": logging.ERROR}
                ray.init("local", num_cpus=workers, **options)
            started = list(set(psutil.Process().children()) - before)
        yield ray
    finally:
        processes = [each for process in started for each in _with_descendants(process)]
        ray.shutdown(wait_for_processes=True)
        end_processes(processes)
        builtins.print = own_print
        if on_main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


def _with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if any(f"{os.sep}ray{os.sep}" in argument for argument in process.cmdline()):  # not another thread's child
            return [process, *process.children(recursive=True)]
    return []


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    await_end(processes)


def await_end(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE  # an orphan may never be reaped
    except psutil.NoSuchProcess:
        return False
