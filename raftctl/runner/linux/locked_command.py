"""A command that runs in the foreground, and must not outlive this process's right to run it."""

import asyncio
import contextlib
import errno
import io
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import psutil

from raftctl.runner.linux import libc
from raftctl.runner.linux.exits import await_readable

_POLL = 0.005
_SEARCH = 1.0  # How long the guard looks for a process to kill. What is left then is another user's.
_KILL_ALL = signal.SIGRTMIN
_AWAITED = _KILL_ALL, signal.SIGCHLD
_FOR_THE_COMMAND = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


class LockedCommand:
    """It stays in this process's group, so that it keeps the terminal.

    Its parent is a guard: this module, run as a program. If this process is killed, the guard kills the command and
    all that it has started, which the kernel alone would not. So it stays for as long as any of those does.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        libc.adopt_orphans()  # So that what the command leaves behind can still be found.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the kernel throws exit codes away.
        reading, writing = os.pipe()
        self._reports = io.FileIO(reading)
        guard = [sys.executable, "-P", __file__, str(os.getpid()), str(writing), *command]
        with open(writing, "wb"):
            self._guard = subprocess.Popen(guard, env=env, pass_fds=[writing])
        pid_or_error = int(self._reports.readline() or -errno.ECHILD)
        if pid_or_error < 0:
            self._reports.close()
            self._guard.wait()
            raise OSError(-pid_or_error, os.strerror(-pid_or_error))
        self._command: int | None = pid_or_error

    async def wait(self) -> int:
        """Its exit code, or 128 plus the signal that ended it."""
        await await_readable(self._reports.fileno())
        self._command = None
        return _as_a_shell_would(int(self._reports.readline() or self._guard.wait()))

    def send_signal(self, number: int) -> None:
        if self._command is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._command, number)

    async def end(self, grace: float) -> None:
        """SIGTERM to all that is left of it, and SIGKILL to what is still there after `grace`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        _signal_descendants(signal.SIGTERM)
        while loop.time() < deadline and _signal_descendants(0, sparing=self._guard.pid):
            await asyncio.sleep(_POLL)
        self._guard.send_signal(_KILL_ALL)
        self._guard.send_signal(signal.SIGCONT)
        while _signal_descendants(signal.SIGKILL, sparing=self._guard.pid) or self._guard.poll() is None:
            await asyncio.sleep(_POLL)
        self._reports.close()


def _signal_descendants(number: int, sparing: int | None = None) -> bool:
    """Returns whether any was alive to be signalled. One whose main thread has exited shows as a zombie."""
    found = False
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid != sparing and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                process.send_signal(number)
                found = True
    return found


def _as_a_shell_would(code: int) -> int:
    return code if code >= 0 else 128 - code


def _signal_on_death_of(parent: int, number: int) -> None:
    libc.signal_on_parents_death(number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _tell(report: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # A killed parent's files are closed before its death is signalled.
        os.write(report, b"%d\n" % number)


def _reap(command: int, report: int) -> bool:
    """Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                _tell(report, os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _kill_all(command: int, report: int) -> None:
    """A look at the processes misses one that is forked meanwhile, so only having no child shows that all are dead."""
    last_found = time.monotonic()
    while _reap(command, report):
        began = time.monotonic()
        if _signal_descendants(signal.SIGKILL):
            last_found = time.monotonic()
        elif began > last_found + _SEARCH:
            return
        time.sleep(_POLL)


def _guard(parent: int, report: int, command: Sequence[str]) -> None:
    """Write two lines to `report`: the command's process ID, or minus the error number, and then its exit code."""
    for number in _FOR_THE_COMMAND:
        if signal.getsignal(number) is not signal.SIG_IGN:  # Unlike a handler, ignoring would be inherited.
            signal.signal(number, lambda *_: None)
    libc.adopt_orphans()
    # A handler would not do: Python runs none for a signal that comes just before a call that blocks.
    mask, guard = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED), os.getpid()
    _signal_on_death_of(parent, _KILL_ALL)
    if _KILL_ALL in signal.sigpending():
        return

    def prepare() -> None:
        _signal_on_death_of(guard, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = subprocess.Popen(command, preexec_fn=prepare)
    except OSError as error:
        _tell(report, -(error.errno or errno.EINVAL))
        return
    _tell(report, child.pid)
    while signal.sigwait(_AWAITED) != _KILL_ALL:
        if not _reap(child.pid, report):
            return
    _kill_all(child.pid, report)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)
