"""A command that runs in the foreground, and must not outlive this process's right to run it."""

import asyncio
import contextlib
import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial

import psutil

from raftctl.runner import libc
from raftctl.runner.exits import await_exit

_POLL = 0.005
_ORPHANED = signal.SIGRTMIN
_FOR_THE_COMMAND = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


class Tethered:
    """It stays in this process's group, so that it keeps the terminal.

    Its parent is a guard: this module, run as a program. If this process is killed, the guard kills the command and
    all that it has started, which the kernel alone would not.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        libc.adopt_orphans()  # So that what the command leaves behind can still be found.
        reading, writing = os.pipe()
        guard = [sys.executable, "-P", __file__, str(os.getpid()), str(writing), *command]
        with open(reading, "rb") as report:
            with open(writing, "wb"):
                self._process = subprocess.Popen(guard, env=env, pass_fds=[writing])
            pid_or_error = int(report.read() or -errno.ECHILD)
        if pid_or_error < 0:
            self._process.wait()
            raise OSError(-pid_or_error, os.strerror(-pid_or_error))
        self._command = pid_or_error

    async def wait(self) -> int:
        """Its exit code, or 128 plus the signal that ended it."""
        await await_exit(self._process.pid)
        return _as_a_shell_would(self._process.wait())

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._command, number)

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


def _as_a_shell_would(code: int) -> int:
    return code if code >= 0 else 128 - code


def _signal_on_death_of(parent: int, number: int) -> None:
    libc.signal_on_parents_death(number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _kill_everything(*_: object) -> None:
    while _signal_descendants(signal.SIGKILL):
        time.sleep(_POLL)
    os._exit(128 + signal.SIGKILL)


def _guard(parent: int, report: int, command: Sequence[str]) -> int:
    """Write the command's process ID, or minus the error number, to `report`. Returns the command's exit code."""
    for number in _FOR_THE_COMMAND:
        if signal.getsignal(number) is not signal.SIG_IGN:  # Unlike a handler, ignoring would be inherited.
            signal.signal(number, lambda *_: None)
    libc.adopt_orphans()
    signal.signal(_ORPHANED, _kill_everything)
    _signal_on_death_of(parent, _ORPHANED)
    with open(report, "w") as pipe:
        try:
            child = subprocess.Popen(command, preexec_fn=partial(_signal_on_death_of, os.getpid(), signal.SIGKILL))
        except OSError as error:
            print(-(error.errno or errno.EINVAL), file=pipe)
            return 1
        print(child.pid, file=pipe)
    while (ended := os.wait())[0] != child.pid:
        pass
    return _as_a_shell_would(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    os._exit(_guard(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
