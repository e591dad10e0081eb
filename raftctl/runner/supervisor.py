"""The spawner, and the supervisors that it forks. It runs as a script, and imports little, so that forks are cheap.

For each task, the daemon sends a directory with two descriptors: that directory's lock, already held, and its socket,
already listening. So from before the fork until the supervisor's exit, whoever finds the lock held can connect.

In the directory, the supervisor reads `launch` and creates `claim`, atomically and durably, before it starts the
payload. When the payload has ended, it writes the result into `claim`.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import sys
import time
import warnings  # noqa: F401 - `os.execvpe` needs it, and would import it anew for each task

VERSION = 1
LAUNCH, CLAIM, CRASH, SOCKET, WORK = "launch", "claim", "crash", "socket", "work"
STREAMS = ("stdout", "stderr")
STOP = b"stop\n"

_PR_SET_PDEATHSIG = 1
_READ_SIZE = 2**16
_DRAIN_READS = 32
"""Enough for the largest pipe. A process that has left the task's group could keep one full for ever."""

_prctl = ctypes.CDLL(None).prctl


class Capture:
    """Copies a pipe into a file, up to a limit. What does not fit, or can't be written, is read and dropped."""

    def __init__(self, name: str, limit: int) -> None:
        self.name, self.cut = name, False
        self.pipe, self.inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        self._file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._size, self._limit = 0, limit

    def pump(self) -> bool:
        """Returns whether there was anything to read."""
        try:
            data = os.read(self.pipe, _READ_SIZE)
        except BlockingIOError:
            return False
        if data and not self.cut:
            written = 0
            with contextlib.suppress(OSError):
                written = os.write(self._file, data[: self._limit - self._size])
            self._size += written
            self.cut = written < len(data)
        return bool(data)

    def finish(self) -> None:
        for _ in range(_DRAIN_READS):
            if not self.pump():
                break
        try:
            if self._size:
                os.fsync(self._file)
        except OSError:
            self.cut = True


class Supervisor:
    def __init__(self, listener: socket.socket) -> None:
        with open(LAUNCH, "rb") as file:
            self._launch = json.load(file)
        self._listener = listener
        self._captures = [Capture(name, self._launch["output_limit"]) for name in STREAMS]
        self._daemons: dict[int, socket.socket] = {}
        self._ending: str | None = None
        self._deadline: float | None = None
        self._pid = 0

    def run(self) -> None:
        claim = os.open(CLAIM, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with contextlib.suppress(OSError):  # Room for the result, in case the payload fills the disk.
            os.write(claim, b" " * 512)
        _sync_directory(".")
        _sync_directory("..")
        error = self._start_payload()
        exit_code = self._wait_for_payload()
        for capture in self._captures:
            capture.finish()
        result = {
            "pid": None if error else self._pid,
            "exit_code": exit_code,
            "ending": self._ending,
            "error": error,
            "cut": [capture.name for capture in self._captures if capture.cut],
        }
        os.pwrite(claim, json.dumps(result).encode(), 0)
        os.fsync(claim)

    def _start_payload(self) -> str | None:
        """Returns why the command could not be run, if it could not."""
        complaints, complain = os.pipe()
        parent, lifeline = os.getpid(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._become_payload(parent, lifeline, complain)
        os.close(complain)
        if timeout := self._launch["timeout"]:
            self._deadline = time.monotonic() + timeout
        with open(complaints, "rb") as pipe:
            return pipe.read().decode(errors="replace") or None

    def _become_payload(self, parent: int, lifeline: tuple[int, int], complain: int) -> None:
        command, exit_code = self._launch["command"], 126
        try:
            os.setpgid(0, 0)
            _die_with_supervisor(lifeline)
            if os.getppid() != parent:
                return
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            for descriptor, capture in enumerate(self._captures, 1):
                os.dup2(capture.inlet, descriptor)
            os.chdir(WORK)
            os.execvpe(command[0], command, self._launch["env"])
        except (OSError, ValueError) as error:
            missing = isinstance(error, FileNotFoundError)
            exit_code = 127 if missing else 126
            cause = "command not found" if missing else getattr(error, "strerror", error)
            os.write(complain, f"cannot run {command[0][:200]}: {cause}".encode(errors="replace"))
        finally:
            os._exit(exit_code)

    def _wait_for_payload(self) -> int:
        """The payload is reaped last, so its ID can't be given to another process while it may still be signalled."""
        exited = os.pidfd_open(self._pid)
        pipes = {capture.pipe: capture for capture in self._captures}
        while True:
            wait = None if self._deadline is None else min(3600, max(0, self._deadline - time.monotonic()))
            ready, _, _ = select.select([exited, self._listener.fileno(), *pipes, *self._daemons], [], [], wait)
            if exited in ready:
                break
            for descriptor in ready:
                if descriptor in pipes:
                    pipes[descriptor].pump()
                elif descriptor in self._daemons:
                    self._hear(descriptor)
                else:
                    self._greet()
            if self._deadline is not None and time.monotonic() >= self._deadline:
                self._on_deadline()
        self._signal(signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return code if code >= 0 else 128 - code

    def _greet(self) -> None:
        with contextlib.suppress(OSError):
            daemon, _ = self._listener.accept()
            self._daemons[daemon.fileno()] = daemon
            daemon.sendall(
                json.dumps({"version": VERSION, "task": self._launch["task"], "pid": self._pid}).encode() + b"\n"
            )

    def _hear(self, descriptor: int) -> None:
        try:
            message = self._daemons[descriptor].recv(64)
        except OSError:
            message = b""
        if not message:
            self._daemons.pop(descriptor).close()
        elif STOP in message:
            self._begin_ending("stopped")

    def _on_deadline(self) -> None:
        if self._ending is None:
            self._begin_ending("timed out")
        else:
            self._signal(signal.SIGKILL)
            self._deadline = None

    def _begin_ending(self, why: str) -> None:
        if self._ending is None:
            self._ending, self._deadline = why, time.monotonic() + self._launch["grace"]
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._pid, number)
        if number == signal.SIGKILL:  # It may have left its group.
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)


def _die_with_supervisor(lifeline: tuple[int, int]) -> None:
    """Have the kernel kill this process, and the rest of its group, however the supervisor ends.

    The parent-death signal reaches only this process. For the group there is a pipe that only the supervisor keeps:
    whichever end its exit closes first, the other end's owner is signalled.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for end in lifeline:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    os.fsync(descriptor)
    os.close(descriptor)


def _supervise(directory: bytes, listener: int) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.chdir(directory)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The daemon's stderr may be a pipe that someone waits on.
        Supervisor(socket.socket(fileno=listener)).run()
    except Exception as error:
        with contextlib.suppress(OSError), open(CRASH, "w") as file:
            file.write(str(error))
    finally:
        os._exit(0)


def serve(daemon: socket.socket) -> None:
    """Fork a supervisor for each request, until the daemon has gone."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:  # As by `nohup`, or a shell's `&`. Tasks would inherit that.
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        directory, descriptors, _, _ = socket.recv_fds(daemon, 2**13, 2)
        if not directory:
            return
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        with contextlib.suppress(OSError):  # If the fork fails, the daemon finds the task unclaimed.
            if os.fork() == 0:
                daemon.close()
                _supervise(directory, descriptors[1])
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
