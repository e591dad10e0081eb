"""Hands each task to a supervisor: to one that has just finished another task, or else to a new one.

New supervisors come from the fork server (`supervisor/forking.py`). The daemon keeps a channel to a supervisor only
while its tasks are short. A supervisor whose channel is closed runs its task to the end, and then exits.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from raftctl.runner.supervisor import protocol
from statemachine.runtime.concurrency import Signal, settle

SHORT_TASK = 0.05
"""The seconds within which a task must end for its supervisor to be given another."""
IDLE_TIMEOUT = 1.0
"""The seconds for which a supervisor is kept with no task."""
_LONGEST_MESSAGE = 16
_INHERITED = ("PATH", "HOME", "TZ", "LANG", "LANGUAGE")
_PACKAGES = Path(__file__).parents[2]
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from raftctl.runner.supervisor.forking import serve; serve(int(sys.argv[2]))"
)


def inherited_environment() -> dict[str, str]:
    """Return the daemon's environment variables that tasks inherit. The others may hold secrets."""
    return {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}


class _Handover(NamedTuple):
    """What waits for a supervisor's messages about its task."""

    finished: "asyncio.Future[bool]"
    on_exit: Callable[[], None]


class Spawner:
    """The daemon's channels to the fork server and to reusable supervisors. The server is started again if it dies."""

    def __init__(self) -> None:
        self._idle: list[socket.socket] = []
        self._busy: dict[socket.socket, _Handover] = {}
        self._timers: dict[socket.socket, asyncio.TimerHandle] = {}
        """For each open channel, the timer that closes it."""
        self._changed, self._queue = Signal(), asyncio.Lock()
        self._least_window = self._window = 2 * len(os.sched_getaffinity(0))
        """How many supervisors may have tasks that could still be short, before a task waits for one of them.

        It grows with each task that turns out to be long, so that many of those start almost at once.
        """
        self.waiting = 0
        """The number of tasks that are waiting for a supervisor."""
        self._start()

    def close(self) -> None:
        """Close every channel. The server exits once it has handled the pending requests, and tasks run on."""
        for channel in list(self._timers):
            self._dismiss(channel)
        self._stop()

    @contextlib.asynccontextmanager
    async def queued(self) -> AsyncIterator[None]:
        """Wait, in order of arrival, until a supervisor is idle or another is worth forking. Call `spawn` inside."""
        self.waiting += 1
        try:
            async with self._queue:
                await self._changed.until(lambda: self._idle or len(self._busy) < self._window)
                yield
        finally:
            self.waiting -= 1

    async def spawn(
        self, directory: Path, lock: int, listener: socket.socket, on_exit: Callable[[], None]
    ) -> "asyncio.Future[bool]":
        """Pass a task's directory, its lock and its listening socket to a supervisor.

        Returns a future that is true once the supervisor has finished with the task or is gone, and false if that has
        not happened within `SHORT_TASK` seconds. Until then, `on_exit` is called if the task's processes are gone.
        """
        path, descriptors = os.fsencode(directory), [lock, listener.fileno()]
        self._loop = asyncio.get_running_loop()
        channel = self._send_to_idle(path, descriptors) or await self._fork(path, descriptors)
        self._busy[channel] = _Handover(self._loop.create_future(), on_exit)
        self._dismiss_after(channel, SHORT_TASK)
        return self._busy[channel].finished

    def _send_to_idle(self, path: bytes, descriptors: list[int]) -> socket.socket | None:
        """Send a request to the supervisor that became idle last, so that any that are not needed time out."""
        while self._idle:
            with contextlib.suppress(OSError):
                socket.send_fds(self._idle[-1], [path], descriptors)
                return self._idle.pop()
            self._dismiss(self._idle[-1])
        return None

    async def _fork(self, path: bytes, descriptors: list[int]) -> socket.socket:
        """Send a request to the fork server, and return the channel to the new supervisor."""
        channel, theirs = _socket_pair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(channel)
            while True:
                if self._process.poll() is not None:
                    self._stop()
                    self._start()
                with contextlib.suppress(BlockingIOError):
                    socket.send_fds(self._socket, [path], [*descriptors, theirs.fileno()])
                    break
                await asyncio.sleep(0.005)
            on_error.pop_all()
        self._loop.add_reader(channel.fileno(), self._receive, channel)
        return channel

    def _receive(self, channel: socket.socket) -> None:
        """Take a supervisor's next message, or notice that it is gone."""
        try:
            message = channel.recv(_LONGEST_MESSAGE)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        if message == protocol.EXITED and channel in self._busy:
            self._busy[channel].on_exit()
            return
        if handover := self._busy.pop(channel, None):
            settle(handover.finished, True)
        if handover and message == protocol.IDLE:
            self._window = self._least_window
            self._idle.append(channel)
            self._dismiss_after(channel, IDLE_TIMEOUT)
            self._changed.fire()
        else:
            self._dismiss(channel)

    def _dismiss_after(self, channel: socket.socket, delay: float) -> None:
        if timer := self._timers.get(channel):
            timer.cancel()
        self._timers[channel] = self._loop.call_later(delay, self._dismiss, channel)

    def _dismiss(self, channel: socket.socket) -> None:
        """Close a supervisor's channel, so that it exits as soon as it has no task."""
        timer, handover = self._timers.pop(channel), self._busy.pop(channel, None)
        if channel in self._idle:
            self._idle.remove(channel)
        if not self._loop.is_closed():
            timer.cancel()
            self._loop.remove_reader(channel.fileno())
            if handover:
                settle(handover.finished, False)
                self._window += 2
            self._changed.fire()
        channel.close()

    def _start(self) -> None:
        self._socket, theirs = _socket_pair()
        python = [sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode]
        with theirs:
            self._process = subprocess.Popen(
                [*python, "-c", _PROGRAM, _PACKAGES, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=inherited_environment(),
                start_new_session=True,
            )

    def _stop(self) -> None:
        self._socket.close()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return the daemon's end of a new channel, which does not block, and the other end."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs
