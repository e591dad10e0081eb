"""A command that runs in the foreground, and must not outlive this process's right to run it."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL = 0.005


class Tethered:
    """It stays in this process's group, so that it keeps the terminal. It is killed if this process is."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def tether() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(128 + signal.SIGKILL)

        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # So that what it leaves behind can still be found.
        self._process = subprocess.Popen(command, env=env, preexec_fn=tether)

    async def wait(self) -> int:
        """Its exit code, or 128 plus the signal that ended it."""
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        descriptor = os.pidfd_open(self._process.pid)
        loop.add_reader(descriptor, exited.set)
        try:
            await exited.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def end(self, grace: float) -> None:
        """SIGTERM to all that is left of it, and SIGKILL to what is still there after `grace`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        _signal_descendants(signal.SIGTERM)
        while _signal_descendants(signal.SIGKILL if loop.time() >= deadline else 0):
            await asyncio.sleep(_POLL)
        self._process.poll()


def _signal_descendants(number: int) -> bool:
    """Returns whether any was alive to be signalled."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                found = True
    return found
