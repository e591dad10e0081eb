"""Runs the command of `raftctl lock`, and makes sure that none of its processes outlives the holder of the lock.

The holder starts a guard process, which is this module run as a program, and the guard starts the command. If the
holder is killed, the guard kills the command and all of its descendants, which the kernel alone would not do. So the
guard stays for as long as any of them is alive.
"""

import asyncio
import contextlib
import errno
import io
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from raftctl.runner.linux import libc, processes
from raftctl.runner.linux.async_io import await_readable

_POLL = 0.005
_SEARCH_TIMEOUT = 1.0
"""The seconds for which the guard process keeps looking for a descendant that it can kill.

Any descendant that is left after that belongs to another user.
"""
_KILL_ALL = signal.SIGRTMIN
_AWAITED = _KILL_ALL, signal.SIGCHLD
_COMMAND_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM


class LockedCommand:
    """A running command and its guard. The command stays in this process's group, so that it keeps the terminal."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        libc.adopt_orphans()  # So that what the command leaves behind can still be found.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While SIGCHLD is ignored, the kernel discards exit codes.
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
        """Wait for the command to exit, and return its exit code, or 128 plus the signal that ended it."""
        await await_readable(self._reports.fileno())
        self._command = None
        return processes.shell_exit_code(int(self._reports.readline() or self._guard.wait()))

    def send_signal(self, number: int) -> None:
        if self._command is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._command, number)

    async def end(self, grace: float) -> None:
        """Send SIGTERM to the command and its descendants, and SIGKILL to those that remain after `grace` seconds."""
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
    """Signal the live descendants of this process, except `sparing`, and return whether there were any.

    Zombies do not count: the holder adopts orphans but never reaps them, so it would wait for ever. This uses no
    pidfds, so `raftctl lock` also works where they are not available.
    """
    found, ours = False, list(processes.walk([os.getpid()], processes.snapshot()))
    for pid in ours[1:]:
        with contextlib.suppress(OSError):
            if pid != sparing and not processes.is_zombie(pid) and processes.parent_of(pid) in ours:
                os.kill(pid, number)
                found = True
    return found


def _signal_on_death_of(parent: int, number: int) -> None:
    libc.signal_on_parents_death(number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def _write_report(report: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # A killed parent's files are closed before its death is signalled.
        os.write(report, b"%d\n" % number)


def _kill_all(on_exit: Callable[[int, int], None]) -> None:
    """Kill descendants until this process has no child left. One walk alone can miss a process that is being forked."""
    last_found = time.monotonic()
    while processes.reap(on_exit):
        began = time.monotonic()
        if _signal_descendants(signal.SIGKILL):
            last_found = time.monotonic()
        elif began > last_found + _SEARCH_TIMEOUT:
            return
        time.sleep(_POLL)


def _guard(parent: int, report: int, command: Sequence[str]) -> None:
    """Run the command as its guard process, until it and its descendants have exited or the parent dies.

    The guard writes two lines to the descriptor `report`: the command's process ID, or minus the error number, and
    later its exit code.
    """
    for number in _COMMAND_SIGNALS:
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

    def on_exit(pid: int, exit_code: int) -> None:
        if pid == child.pid:
            _write_report(report, exit_code)

    try:
        child = subprocess.Popen(command, preexec_fn=prepare)
    except OSError as error:
        _write_report(report, -(error.errno or errno.EINVAL))
        return
    _write_report(report, child.pid)
    while signal.sigwait(_AWAITED) != _KILL_ALL:
        if not processes.reap(on_exit):
            return
    _kill_all(on_exit)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)
