"""Runs the command of `raftctl lock`, and makes sure that none of its processes outlives the holder of the lock.

The holder starts a guard process, which is this module run as a program, and the guard starts the command. If the
holder is killed, the guard kills the command and all of its descendants, which the kernel alone would not do. So the
guard stays for as long as any of them is alive.

All three are in one process group, and the kernel does not say whether a signal was sent to a process or to its group.
So the holder asks the guard to pass on each signal that it gets. If the guard got that signal too, it was sent to the
group, the command has it already, and the guard does nothing.
"""

import asyncio
import contextlib
import ctypes
import errno
import io
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from raftctl.runner.linux import libc, processes
from raftctl.runner.linux.async_io import await_readable

_POLL = 0.005
_SEARCH_TIMEOUT = 1.0
"""The seconds for which the guard process keeps looking for a descendant that it can kill.

Any descendant that is left after that belongs to another user.
"""
_KILL_ALL = signal.SIGRTMIN
FORWARDED = tuple(
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "ABRT", "WINCH", "URG", "PWR", "VTALRM", "PROF")
)
"""The signals that the holder passes on to the command."""
_REQUESTS = {_KILL_ALL + 1 + index: number for index, number in enumerate(FORWARDED)}
"""The real-time signals, which are queued and never merged, with which the holder asks for each to be passed on."""
_AWAITED = _KILL_ALL, signal.SIGCHLD, *FORWARDED, *_REQUESTS
_SENDER_DELAY = 0.05
"""The seconds that the guard waits for its own copy of a signal, since systemd signals processes one at a time."""
_REQUEST_DELAY = 2.0
"""The seconds within which the holder's request follows the guard's own copy of a signal."""
_GUARD_NAME = b"lock-guard"


def original_environment() -> dict[str, str]:
    """Return the environment that this process was given. In the C locale, Python adds LC_CTYPE to `os.environ`."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if name and equals}


def _inherited_descriptors() -> Iterator[int]:
    """Yield the descriptors that this process was given. Those that Python opens are not inheritable."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The one that listed the folder is closed.
            if os.get_inheritable(descriptor):
                yield descriptor


class LockedCommand:
    """A running command and its guard. The command stays in this process's group, so that it keeps the terminal."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        libc.adopt_orphans()  # So that what the command leaves behind can still be found.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While SIGCHLD is ignored, the kernel discards exit codes.
        reading, writing = os.pipe()
        self._reports = io.FileIO(reading)
        guard = [sys.executable, "-P", __file__, str(os.getpid()), str(writing), *command]
        with open(writing, "wb"):
            self._guard = subprocess.Popen(guard, env=env, pass_fds=[writing, *_inherited_descriptors()])
        pid_or_error = int(self._reports.readline() or -errno.ECHILD)
        if pid_or_error < 0:
            self._reports.close()
            self._guard.wait()
            raise OSError(-pid_or_error, os.strerror(-pid_or_error))

    async def wait(self) -> int:
        """Wait for the command to exit, and return its exit code, or 128 plus the signal that ended it."""
        await await_readable(self._reports.fileno())
        return processes.shell_exit_code(int(self._reports.readline() or self._guard.wait()))

    def forward(self, number: int) -> None:
        """Pass on a signal that this process got, unless it was sent to the whole group."""
        self._guard.send_signal(next(request for request, each in _REQUESTS.items() if each == number))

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


def _rename() -> None:
    """Change this process's name and command line, so that `pkill` does not take it for raftctl or for the command.

    A signal that reached both the holder and the guard would be taken for one that the command has too.
    """
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if start:
        ctypes.memmove(start, _GUARD_NAME.ljust(end - start, b"\0"), end - start)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_bytes(_GUARD_NAME)


def _start(command: Sequence[str], prepare: Callable[[], None]) -> "subprocess.Popen[bytes]":
    """Start the command as `execvp` would, which gives a script that has no `#!` line to the shell."""
    try:
        return subprocess.Popen(command, preexec_fn=prepare, close_fds=False, env=original_environment())
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _start(["/bin/sh", "-c", 'exec "$@"', "sh", *command], prepare)


def _got_own_copy(number: int, times: list[float]) -> bool:
    """Return whether the guard has just got this signal too, and use that copy up. `times` are those it has taken."""
    times[:] = [at for at in times if at > time.monotonic() - _REQUEST_DELAY]
    if times:
        del times[0]
        return True
    return signal.sigtimedwait([number], _SENDER_DELAY) is not None


def _guard(parent: int, report: int, command: Sequence[str]) -> None:
    """Run the command as its guard process, until it and its descendants have exited or the parent dies.

    The guard writes two lines to the descriptor `report`: the command's process ID, or minus the error number, and
    later its exit code.
    """
    os.set_inheritable(report, False)
    libc.adopt_orphans()
    # A handler would not do: Python runs none for a signal that comes just before a call that blocks.
    mask, guard = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED), os.getpid()
    _rename()
    _signal_on_death_of(parent, _KILL_ALL)
    if _KILL_ALL in signal.sigpending():
        return

    def prepare() -> None:
        _signal_on_death_of(guard, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def on_exit(pid: int, exit_code: int) -> None:
        if pid == child.pid:
            child.returncode = exit_code  # Its ID may now be reused, so it must not be signalled.
            _write_report(report, exit_code)

    while signal.sigtimedwait(FORWARDED, 0):  # The command has missed these, so they must be passed on.
        pass
    try:
        child = _start(command, prepare)
    except OSError as error:
        _write_report(report, -(error.errno or errno.EINVAL))
        return
    _write_report(report, child.pid)
    copies: dict[int, list[float]] = defaultdict(list)
    while (number := signal.sigwait(_AWAITED)) != _KILL_ALL:
        if number in FORWARDED:
            copies[number].append(time.monotonic())
        elif wanted := _REQUESTS.get(number):
            if not _got_own_copy(wanted, copies[wanted]) and child.returncode is None:
                with contextlib.suppress(PermissionError):
                    os.kill(child.pid, wanted)
        elif not processes.reap(on_exit):
            return
    _kill_all(on_exit)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)
